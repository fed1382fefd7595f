"""Activation functions of neural networks, each as the prox of a convex potential."""

import math
from collections.abc import Callable
from functools import partial

from resolvent.backend.arrays import (
    Array,
    clip,
    detach_array,
    get_epsilon,
    get_namespace,
    is_double,
    is_gradient_tracked,
    is_on_device,
    is_tensor,
    needs_gradient,
)
from resolvent.backend.autograd import make_gradient_carrier
from resolvent.backend.constant import Constant
from resolvent.backend.elementwise import apply_blockwise
from resolvent.backend.scalars import is_known_below
from resolvent.backend.validation import as_finite, as_positive
from resolvent.backend.vectors import norm, sum_entries
from resolvent.functions.constraints.balls import Simplex
from resolvent.functions.constraints.sets import Box, Set
from resolvent.functions.function import Function
from resolvent.functions.losses.classical import compute_x_log_y, sigmoid
from resolvent.functions.thresholding import compute_ball_scaling, safe_sqrt

_SQUASH_RADIUS = 8 / (3 * math.sqrt(3))
_DEFAULT_PARAMETERS = {"capped_relu": 6.0, "leaky_relu": 0.01, "elu": 1.0}


def _compute_activation_prox(activate: Callable[[Array], Array], x: Array, step: Array) -> Array:
    """Return the prox at any `step` of the potential whose prox at step 1 is R = `activate`.

    It is R(a) for the a that solves step·a + (1 − step)·R(a) = x.
    """
    if isinstance(step, float) and step == 1:
        return activate(x)
    a = _solve_by_bisection(activate, detach_array(x), detach_array(step))
    if is_gradient_tracked(x) or is_gradient_tracked(step):
        import torch

        # A Newton step from the root leaves the value unchanged and supplies the implicit derivative.
        leaf = a.clone().requires_grad_()
        (derivative,) = torch.autograd.grad(activate(leaf).sum(), leaf)
        residual = step * a + (1 - step) * activate(a) - x
        a = a - make_gradient_carrier(residual) / detach_array(step + (1 - step) * derivative)
    return activate(a)


def _solve_by_bisection(activate: Callable[[Array], Array], x: Array, step: Array) -> Array:
    """Solve step·a + (1 − step)·R(a) = x. The slope of the left side lies between `step` and 1, which brackets a."""
    xp = get_namespace(x)
    offset = x - (1 - step) * activate(0 * x)
    middle = (offset + offset / step) / 2
    half_width = abs(offset - offset / step) / 2
    # On a device the stopping test is skipped, so every iteration runs.
    max_iterations = (90 if is_double(x) else 60) if is_on_device(x) else 200
    for iteration in range(max_iterations):
        half_width = half_width / 2
        middle = middle - half_width * xp.sign(step * middle + (1 - step) * activate(middle) - x)
        if iteration % 4 == 3 and is_known_below(half_width / (abs(middle) + (middle == 0)), get_epsilon(x)):
            break
    return middle


class _ElementwisePotential(Function):
    """The potential of an activation that acts on each entry. `arguments` are those of the call to `activation`."""

    separable = True
    real_only = True

    def __init__(
        self, arguments: tuple, activate: Callable[[Array], Array], potential: Callable[[Array], Array], domain: Box
    ) -> None:
        self._arguments = arguments
        self._activate = activate
        self._potential = potential
        self._domain = domain

    def __reduce__(self) -> tuple:
        """Pickle the call to `activation`, because the formulas are closures."""
        return activation, self._arguments

    def nearest(self, x: Array) -> Array:
        return self._domain.nearest(x)

    def _value(self, x: Array) -> float:
        return sum_entries(self._potential(x))

    def _prox(self, x: Array, step: Array) -> Array:
        return apply_blockwise(partial(_compute_activation_prox, self._activate), x, step)

    def __repr__(self) -> str:
        return f"activation({self._arguments[0]!r})"


class _SoftmaxPotential(Function):
    real_only = True

    def nearest(self, x: Array) -> Array:
        return Simplex(axis=-1).nearest(x)

    def _value(self, x: Array) -> float:
        return sum_entries(compute_x_log_y(x, x) - x * x / 2)

    def _prox(self, x: Array, step: float) -> Array:
        """Solve the equation of `_compute_activation_prox` by Newton's method with a backtracking line search."""
        xp = get_namespace(x)

        def sum_rows(values: Array) -> Array:
            return xp.sum(values, axis=-1, keepdims=True)

        def evaluate_equation(a: Array) -> tuple[Array, Array]:
            """Return softmax(a) and the residual of the equation."""
            powers = xp.exp(a - xp.max(a, axis=-1, keepdims=True))
            p = powers / sum_rows(powers)
            return p, step * a + (1 - step) * p - x

        def solve_newton_system(p: Array, residual: Array) -> Array:
            """Apply the inverse of the Jacobian, which is diagonal plus rank one in each row."""
            diagonal = step + (1 - step) * p
            coupling = (1 - step) * sum_rows(p * residual / diagonal) / (step * sum_rows(p / diagonal))
            return (residual + coupling * p) / diagonal

        if isinstance(step, float) and step == 1:
            return evaluate_equation(x)[0]
        a = (x - (1 - step) * self.nearest(x)) / step
        p, residual = evaluate_equation(a)
        for _ in range(200):
            if not (residual_norm := norm(residual)):
                break
            direction = solve_newton_system(p, residual)
            for halving_count in range(40):
                trial = a - 0.5**halving_count * direction
                trial_p, trial_residual = evaluate_equation(trial)
                if norm(trial_residual) < residual_norm:
                    a, p, residual = trial, trial_p, trial_residual
                    break
            else:
                break
        if not is_gradient_tracked(a):
            return p
        # The derivative is that of one more full Newton step.
        return evaluate_equation(a - make_gradient_carrier(solve_newton_system(p, residual)))[0]

    def __repr__(self) -> str:
        return "activation('softmax')"


class _SquashPotential(Function):
    real_only = True

    def _compute_norms(self, x: Array) -> Array:
        return safe_sqrt(get_namespace(x).sum(x * x, axis=-1, keepdims=True))

    def nearest(self, x: Array) -> Array:
        return x * compute_ball_scaling(self._compute_norms(x), _SQUASH_RADIUS)

    def _value(self, x: Array) -> float:
        xp = get_namespace(x)
        t = self._compute_norms(x)
        slack = clip(_SQUASH_RADIUS - t, lower=0.0)
        return sum_entries(_SQUASH_RADIUS * xp.atan2(xp.sqrt(t), xp.sqrt(slack)) - xp.sqrt(t * slack) - t * t / 2)

    def _prox(self, x: Array, step: float) -> Array:
        norms = self._compute_norms(x)
        new_norms = _compute_activation_prox(lambda r: _SQUASH_RADIUS * r * r / (1 + r * r), norms, step)
        return x * new_norms / (norms + (norms == 0))

    def __repr__(self) -> str:
        return "activation('squash')"


def _compute_negative_entropy(p: Array, q: Array) -> Array:
    return compute_x_log_y(p, p) + compute_x_log_y(q, q)


def activation(name: str, parameter: float | None = None) -> Function:
    """Return the convex potential whose prox at step 1 is a given activation function.

    Parameters
    ----------
    name : str
        One of "relu", "capped_relu", "leaky_relu", "elu", "sigmoid", "tanh" and "elliot", which act on each entry,
        or "softmax" and "squash", which act along the last axis.
    parameter : float, optional
        The cap of "capped_relu" (default 6), the slope of "leaky_relu" (in (0, 1], default 0.01) or the scale of
        "elu" (in (0, 1], default 1). The other activations have no parameter.

    Returns
    -------
    Function
        The potential, which takes real arrays of any shape.

    Raises
    ------
    ValueError
        If the activation is unknown or is not a prox, as for GELU and SiLU.

    References
    ----------
    P. L. Combettes and J.-C. Pesquet, "Deep neural network structures solving variational inequalities",
    Set-Valued and Variational Analysis, 2020.

    Examples
    --------
    >>> activation("leaky_relu", 0.1).prox([-2.0, 3.0])
    array([-0.2,  3. ])
    """
    name = name.lower()
    if parameter is not None and name not in _DEFAULT_PARAMETERS:
        raise TypeError(f"the activation {name!r} has no parameter, got parameter={parameter}")
    s = as_positive(_DEFAULT_PARAMETERS.get(name, 1.0) if parameter is None else parameter, f"the parameter of {name}")
    if s > 1 and name != "capped_relu":
        raise ValueError(f"{name} with parameter={s:g} is steeper than 1, so it is not a prox")
    potentials: dict[str, Function] = {
        "relu": Box(0),
        "capped_relu": Box(0, s),
        "softmax": _SoftmaxPotential(),
        "squash": _SquashPotential(),
    }
    # Each entry is (activation, potential, domain of the potential).
    formulas: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array], Box]] = {
        "leaky_relu": (lambda a: clip(a, lower=s * a), lambda y: (1 / s - 1) * clip(y, upper=0.0) ** 2 / 2, Box()),
        "elu": (
            lambda a: clip(a, lower=0.0) + s * get_namespace(a).expm1(clip(a, upper=0.0)),
            lambda y: compute_x_log_y((n := clip(y, upper=0.0)) + s, 1 + n / s) - n - n * n / 2,
            Box(-s),
        ),
        "sigmoid": (sigmoid, lambda y: _compute_negative_entropy(y, 1 - y) - y * y / 2, Box(0, 1)),
        "tanh": (
            lambda a: get_namespace(a).tanh(a),
            lambda y: (_compute_negative_entropy(1 + y, 1 - y) - y * y) / 2,
            Box(-1, 1),
        ),
        "elliot": (
            lambda a: a / (1 + abs(a)),
            lambda y: -abs(y) - compute_x_log_y(1.0, 1 - abs(y)) - y * y / 2,
            Box(-1, 1),
        ),
    }
    if name not in potentials and name not in formulas:
        raise ValueError(f"{name!r} is not among {', '.join([*potentials, *formulas])}; GELU and SiLU are not proxes")
    return potentials[name] if name in potentials else _ElementwisePotential((name, parameter), *formulas[name])


class ActivationPreimage(Set):
    """The set of arrays on which an activation has the same output as on `inputs`.

    If the activation is constant outside `linear_range`, a saturated entry may take any value beyond that end of
    the range. If it `is_shift_invariant`, a constant may be added to each row. Otherwise the set is one point.
    """

    real_only = True

    def __init__(
        self, inputs: Array, linear_range: tuple[float, float] | None = None, is_shift_invariant: bool = False
    ) -> None:
        self.shape = tuple(inputs.shape)
        self.constants = (Constant(inputs, "inputs"),) if needs_gradient(inputs) else ()
        self.is_point = linear_range is None and not is_shift_invariant
        self._inputs = inputs
        self._is_shift_invariant = is_shift_invariant
        self._can_use_numpy_view = not is_tensor(inputs)
        self._bounds = None
        if linear_range:
            xp = get_namespace(inputs)
            outputs = clip(inputs, *linear_range)
            self._bounds = (
                xp.where(outputs == linear_range[0], -math.inf, outputs),
                xp.where(outputs == linear_range[1], math.inf, outputs),
            )

    @property
    def saturated(self) -> Array:
        """A mask of the entries of `inputs` at which the activation is constant."""
        lower, upper = self._bounds or (self._inputs, self._inputs)
        return lower < upper

    def nearest(self, x: Array) -> Array:
        if self._bounds:
            return clip(x, *self._bounds)
        if self._is_shift_invariant:
            return self._inputs + get_namespace(x).mean(x - self._inputs, axis=-1, keepdims=True)
        return self._inputs


def compute_preimage(inputs: Array, name: str | None, parameter: float | None = None) -> ActivationPreimage:
    """Return the set of all a with R(a) = R(inputs), for the activation R called `name`; None is the identity.

    With y = R(inputs), the distance from a to this set equals that from a − y to ∂φ(y). The set is built from
    `inputs` rather than y, because rounding makes R impossible to invert where it saturates.

    >>> import numpy as np
    >>> compute_preimage([2.0, -1.0], "relu").nearest(np.array([0.0, -5.0]))
    array([ 2., -5.])
    """
    inputs = as_finite(inputs, "inputs")
    potential = activation(name, parameter) if name else None
    if isinstance(potential, Box):
        return ActivationPreimage(inputs, linear_range=(potential.lower.value, potential.upper.value))
    return ActivationPreimage(inputs, is_shift_invariant=isinstance(potential, _SoftmaxPotential))
