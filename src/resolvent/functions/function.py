"""The base class of all functions, and the records that describe a function's structure to the solvers."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from resolvent.backend.arrays import Array, Shape, cast, get_epsilon, is_complex, is_double, is_tensor
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.jit import is_kernel_compatible
from resolvent.backend.elementwise import interpolate_linearly
from resolvent.backend.numpy_interop import call_on_numpy_view
from resolvent.backend.scalars import Scalar, as_weight
from resolvent.backend.types import ArrayLike, NumericArray, ScalarOrArray
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import add_scaled, dot, norm
from resolvent.fixedpoint.bounds import Bound, Provenance, derive_bound, get_provenance, get_weakest_provenance
from resolvent.fixedpoint.maps import Map
from resolvent.functions.manifolds import Manifold
from resolvent.functions.penalties.group_kernels import project_groups
from resolvent.operators.diagonal import Identity
from resolvent.operators.linear import LinearOperator, validate_input
from resolvent.operators.matrix import as_operator

# Outside this range of steps, the squares of lengths near the step overflow or underflow in single precision.
_MIN_SINGLE_STEP = 1e-15
_MAX_SINGLE_STEP = 1e15
# A point counts as feasible if its relative distance to the domain is at most this many machine epsilons.
_DOMAIN_TOLERANCE = 300


class Pointwise(NamedTuple):
    """The function ½ Σ curvature·|x − center|² on lower ≤ x ≤ upper, up to an additive constant.

    Each field is a scalar or an array. A bound of None is absent.
    """

    curvature: Array = 0.0
    center: Array = 0.0
    lower: Array = None
    upper: Array = None

    @property
    def is_bounded(self) -> bool:
        return self.lower is not None or self.upper is not None


class GroupNorm(NamedTuple):
    """The function weight·Σ‖group‖₂, where each group spans the first `axes` axes of the array.

    If `mask` is not None, only the entries where it is non-zero are included.
    """

    weight: float
    axes: int
    mask: Array = None


class Term(NamedTuple):
    """One term of a sum: x ↦ function(operator(x))."""

    function: "Function"
    operator: LinearOperator

    @property
    def is_direct(self) -> bool:
        """Whether the operator is the identity."""
        return isinstance(self.operator, Identity)

    def __repr__(self) -> str:
        return repr(self.function) if self.is_direct else f"{self.function!r} @ {self.operator!r}"


class CalculusRegistry:
    """Implementations that a function calls but cannot import, because they are built on `Function`.

    The package's `__init__` sets every field.
    """

    add: Callable[[Sequence["Function"]], "Function"]
    compose: Callable[["Function", LinearOperator], "Function"]
    conjugate: Callable[["Function"], "Function"]
    envelope: Callable[["Function", float], "Function"]
    scale: Callable[[Scalar, "Function"], "Function"]
    translate: Callable[["Function", Array], "Function"]
    compute_iterative_prox: Callable[["Function", Array, float], Array]


CALCULUS = CalculusRegistry()


class Function:
    """Base class of the real-valued functions of an array: losses, penalties and constraints.

    A function supports `f(x)`, `f.prox(x, step)`, `f.grad(x)` and `f.conjugate()`. Functions combine as
    ``f @ A`` (composition with a linear operator), ``c * f`` and ``f + g``.

    A subclass implements `_value`, and `_prox`, `_grad` or both; none of them may modify its argument. It also
    sets the attributes that hold for it. A function is assumed to be convex unless `convex` is False.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> class SumOfSquares(Function):
    ...     def _value(self, x):
    ...         return (x**2).sum()
    ...
    ...     def _prox(self, x, step):
    ...         return x / (1 + 2 * step)
    >>> (2 * SumOfSquares()).prox([5.0, 10.0])
    array([1., 2.])
    """

    __array_ufunc__ = None
    shape: Shape | None = None
    """The shape of the argument, or None if any shape is accepted."""
    convex = True
    """Whether the function is convex."""
    strong_convexity = 0.0
    """A μ ≥ 0 for which f − μ‖·‖²/2 is convex."""
    weak_convexity = math.inf
    """For a non-convex function, a ρ for which f + ρ‖·‖²/2 is convex."""
    unit_cost: float | None = None
    """For a function built from a `Profile`, the value of one entry whose magnitude is the profile's scale."""
    smoothness: float | None = None
    """A Lipschitz constant of the gradient."""
    separable = False
    """Whether the function is a sum over entries. `_prox` must then also accept one step per entry."""
    sign_symmetric = False
    """Whether the value is unchanged when any entry changes sign."""
    is_group_norm = False
    """Whether it is a weighted sum of Euclidean norms of disjoint groups, whose prox can follow that of `L1`."""
    preserves_order = False
    """Whether its prox can be followed by that of any function that treats all entries alike, as for `TV1D`."""
    is_homogeneous = False
    """Whether f(cx) = c·f(x) for c > 0, as for norms and cones."""
    prox_cost = 1
    """The cost of the prox per entry, in passes over the array."""
    is_constraint = False
    """Whether it is the indicator of a set: zero on the set and infinite outside."""
    never_negative = False
    """Whether f(x) ≥ 0 for all x."""
    real_only = False
    """Whether complex arguments are rejected."""
    parts: tuple["Function", ...] = ()
    """The functions from which this one is built."""
    operators: tuple[LinearOperator, ...] = ()
    """The operators that this function applies itself, excluding those of its parts."""
    data: tuple[Constant, ...] = ()
    """The measurements, which determine the precision of a solution."""
    constants: tuple[Constant, ...] = ()
    """The other stored arrays, such as weights and bounds."""

    def _value(self, x: Array) -> float:
        """Return f(x) for an `x` in the domain; `nearest` handles the constraints."""
        raise NotImplementedError

    def _prox(self, x: Array, step: Array) -> Array:
        """Return the minimiser of step·f(u) + ½‖u − x‖², without modifying `x`. A subclass implements this."""
        raise TypeError(f"{self!r} has no prox; use a method that takes its gradient")

    def _grad(self, x: Array) -> Array:
        """Return the gradient at `x`, without modifying `x`. A differentiable subclass implements this."""
        raise TypeError(f"{self!r} is not differentiable; use its prox")

    def _curvature(self, x: Array) -> Array | None:
        """Return the diagonal of the Hessian at `x`, or None unless the Hessian is diagonal and known."""
        return None

    def _create_hessian_product(self, x: Array) -> Callable[[Array], Array]:
        """Return the Hessian-vector product at `x`, by central differences of the gradient if it is unknown."""
        if (diagonal := self._curvature(x)) is not None:
            return lambda v: diagonal * v

        def estimate_product(v: Array) -> Array:
            h = get_epsilon(x) ** (1 / 3) * (norm(x) or 1.0) / (norm(v) or 1.0)
            return (self._grad(x + h * v) - self._grad(x - h * v)) / (2 * h)

        return estimate_product

    def _move_towards_prox(self, x: Array, step: Array, fraction: Array) -> Array:
        """Return x + fraction·(prox(x, step) − x). A subclass may fuse the two passes."""
        return interpolate_linearly(x, self._prox(x, step), fraction)

    def _evaluate_conjugate(self, v: Array) -> float:
        """Return f*(v) for a `v` in the closure of the conjugate's domain; raise `TypeError` without a formula."""
        raise TypeError(f"the conjugate of {self!r} has a prox, but no formula for its value")

    def _project_onto_conjugate_domain(self, v: Array) -> Array | None:
        """Project `v` onto the closure of the conjugate's domain.

        None means that the domain is the whole space, or that `_evaluate_conjugate` has no formula.
        """
        return None

    def manifold(self, point: Array) -> Manifold | None:
        """Return the active manifold through an output of the prox.

        Parameters
        ----------
        point : ndarray or torch.Tensor
            An output of the prox, whose exact zeros or ties determine the manifold.

        Returns
        -------
        Manifold or None
            None if the manifold cannot be determined from `point` alone.
        """
        return None

    def identify(self, x: Array, step: float) -> Manifold | None:
        """Compute the prox of `x` and the active manifold that contains it, for ``method="newton"``.

        Parameters
        ----------
        x : ndarray or torch.Tensor
            The argument of the prox.
        step : float
            The step size of the prox.

        Returns
        -------
        Manifold or None
            A manifold whose `point` is the prox, or None if the function does not identify one.
        """
        return self.manifold(self._prox(x, step))

    def gauge(self, v: Array) -> float | None:
        """Bound the dual norm of `v`, if this function is a norm.

        Parameters
        ----------
        v : ndarray or torch.Tensor
            A dual variable, with the shape of the argument.

        Returns
        -------
        float or None
            An upper bound on the dual norm that equals 1 wherever the dual norm does, or None if unknown.
        """
        return None

    def nearest(self, x: Array) -> Array | None:
        """Project `x` onto the closure of the domain.

        Parameters
        ----------
        x : ndarray or torch.Tensor
            The point to project. It is not validated or converted.

        Returns
        -------
        ndarray or torch.Tensor or None
            The projection, or None if the domain is the whole space.
        """
        return None

    @property
    def has_prox(self) -> bool:
        """Whether the prox is exact and direct, as opposed to iterative or unavailable."""
        return type(self)._prox is not Function._prox

    @property
    def has_grad(self) -> bool:
        """Whether the function has a gradient."""
        return type(self)._grad is not Function._grad

    def lipschitz(self, like: Array = None) -> Bound | None:
        """Return a Lipschitz constant of the gradient, with its provenance.

        Parameters
        ----------
        like : ndarray or torch.Tensor, optional
            An array with the dtype and device on which to estimate operator norms, if any must be estimated.

        Returns
        -------
        Bound or None
            The constant as `value` and its provenance as `basis`, or None if no constant is known.
        """
        return None if self.smoothness is None else Bound(self.smoothness, self.own_basis)

    def get_convex_surrogate(self) -> "Function | None":
        """Return a similar convex function, whose minimiser is a good initial point.

        Returns
        -------
        Function or None
            The function itself if it is convex; None if it is non-convex and has no surrogate.
        """
        return self if self.convex else None

    def get_pointwise_form(self, like: Array) -> Pointwise | None:
        """Express the function as a diagonal quadratic with bounds, if it is one.

        Parameters
        ----------
        like : ndarray or torch.Tensor
            An array whose library, device and precision the returned arrays match.

        Returns
        -------
        Pointwise or None
            The curvature, centre and bounds, or None if the function has another form.
        """
        return None

    def get_group_norm(self, ndim: int) -> GroupNorm | None:
        """Express the function as a sum of Euclidean norms over the leading axes, if it is one.

        Parameters
        ----------
        ndim : int
            The number of axes of the argument.

        Returns
        -------
        GroupNorm or None
            The weight and the layout of the groups, or None if the function has another form.
        """
        return None

    def get_sublevel_set(self, level: float) -> "Function | None":
        """Return the constraint f(x) ≤ `level`, if its projection has a closed form.

        Parameters
        ----------
        level : float
            The upper bound on the value.

        Returns
        -------
        Function or None
            The indicator of the sublevel set, or None if it has no closed form.
        """
        return None

    def terms(self, shape: Shape) -> list[Term]:
        """Decompose the function into a sum of simple functions of linear operators.

        Parameters
        ----------
        shape : tuple of int
            The shape of the argument.

        Returns
        -------
        list of Term
            Pairs (function, operator) whose values sum to f(x).
        """
        return [Term(self, Identity(shape))]

    def __call__(self, x: ArrayLike) -> float:
        """Evaluate the function.

        Parameters
        ----------
        x : array_like
            The argument.

        Returns
        -------
        float
            The value, which is infinite if `x` is outside the domain by more than rounding error.
        """
        x = self._validate_input(x)
        value, distance = self._call_with_interop(self.evaluate_at_projection, x)
        return math.inf if distance and distance > _DOMAIN_TOLERANCE * get_epsilon(x) * norm(x) else value

    def evaluate_at_projection(self, x: Array) -> tuple[float, float]:
        """Evaluate the function at the projection of `x` onto its domain.

        Parameters
        ----------
        x : ndarray or torch.Tensor
            A point that may violate the constraints.

        Returns
        -------
        value : float
            The value at the nearest point of the domain.
        distance : float
            The Euclidean distance from `x` to that point.
        """
        projected = self.nearest(x)
        if projected is None:
            return float(self._value(x)), 0.0
        return float(self._value(projected)), norm(x - projected)

    def prox(self, x: ArrayLike, step: float = 1.0) -> NumericArray:
        """Apply the proximal operator: the minimiser over u of step·f(u) + ½‖u − x‖².

        If `has_prox` is False, the minimiser is computed iteratively where that is possible.

        Parameters
        ----------
        x : array_like
            The argument. It is not modified.
        step : float, default 1
            The positive step size.

        Returns
        -------
        ndarray or torch.Tensor
            The minimiser, with the shape, precision and device of `x`.
        """
        x = self._validate_input(x)
        if not (type(step) is float and 0 < step < math.inf):
            step = as_positive(step, "the step")
        if _MIN_SINGLE_STEP < step < _MAX_SINGLE_STEP:
            return self._call_with_interop(self._prox, x, step)
        return cast(self._call_with_interop(self._prox, cast(x, double=True), step), double=is_double(x))

    def conjugate_prox(self, v: Array, step: float) -> Array:
        """Apply the proximal operator of the conjugate, by Moreau's identity.

        Parameters
        ----------
        v : ndarray or torch.Tensor
            The dual variable. It is not validated or converted.
        step : float
            The positive step size.

        Returns
        -------
        ndarray or torch.Tensor
            The minimiser over u of ``step·f*(u) + ½‖u − v‖²``.
        """
        if is_kernel_compatible(v) and (groups := self.get_group_norm(v.ndim)) and groups.mask is None:
            return project_groups(v, groups.axes, groups.weight)
        return add_scaled(1, v, -step, self._prox(v / step, 1 / step))

    def grad(self, x: ArrayLike) -> NumericArray:
        """Compute the gradient, for the inner product Re⟨·, ·⟩.

        Parameters
        ----------
        x : array_like
            The argument.

        Returns
        -------
        ndarray or torch.Tensor
            The gradient, with the shape, precision and device of `x`.

        Raises
        ------
        TypeError
            If the function is not differentiable.
        """
        return self._call_with_interop(self._grad, self._validate_input(x))

    def _call_with_interop(self, method: Callable[..., Any], x: Array, *args: float) -> Any:
        """Call `method(x, *args)`, on a NumPy view of `x` if it is a CPU tensor and the function permits that."""
        if not isinstance(x, np.ndarray) and self._can_use_numpy_view:
            return call_on_numpy_view(method, x, *args)
        return method(x, *args)

    @cached_property
    def _can_use_numpy_view(self) -> bool:
        """Whether CPU tensors may be processed as NumPy arrays."""
        return self.basis == "proved" and not self.is_learned

    def conjugate(self) -> "Function":
        """Return the convex conjugate, v ↦ sup over x of Re⟨v, x⟩ − f(x).

        Returns
        -------
        Function
            The conjugate. Its prox follows from that of f; evaluating it raises `TypeError` without a closed form.

        Raises
        ------
        ValueError
            If the function is not convex.
        """
        return CALCULUS.conjugate(self)

    def translated(self, offset: ScalarOrArray) -> "Function":
        """Return the translation x ↦ f(x − offset).

        Parameters
        ----------
        offset : float or array_like
            A scalar, or an array with the shape of the argument.

        Returns
        -------
        Function
            The translated function.
        """
        return CALCULUS.translate(self, offset)

    def envelope(self, width: float = 1.0) -> "Function":
        """Return the Moreau envelope, x ↦ min over u of f(u) + ‖u − x‖²/(2·width).

        Parameters
        ----------
        width : float, default 1
            The positive smoothing parameter. The gradient of the envelope has the Lipschitz constant 1/width.

        Returns
        -------
        Function
            A smooth function with the same minimisers as f.

        Raises
        ------
        ValueError
            If the function is not convex or has no direct prox.
        """
        return CALCULUS.envelope(self, width)

    def prox_map(self, step: float = 1.0) -> Map:
        """Return the proximal operator as a map for `fixed_point`.

        Parameters
        ----------
        step : float, default 1
            The positive step size.

        Returns
        -------
        Map
            The map x ↦ prox(x, step), which is firmly nonexpansive if the function is convex.
        """
        contraction = Bound(1 / (1 + step * self.strong_convexity), self.basis) if self.convex else None
        averaged = derive_bound(lambda _: 0.5, contraction)
        return Map(lambda x: self.prox(x, step), lipschitz=contraction, averaged=averaged)

    def grad_map(self) -> Map:
        """Return the gradient as a map for `fixed_point`.

        Returns
        -------
        Map
            The map x ↦ grad(x), which is cocoercive if the function is convex and smooth.
        """
        bound = self.lipschitz()
        cocoercivity = derive_bound(lambda nu: 1 / nu if nu else math.inf, bound) if self.convex else None
        return Map(
            self.grad,
            lipschitz=bound,
            cocoercive=cocoercivity,
            monotone=Bound(0.0, self.basis) if self.convex else None,
        )

    def _validate_input(self, x: Array) -> Array:
        """Return `x` as a floating-point array, after checking its shape and whether it may be complex."""
        x = validate_input(x, self.shape, self)
        if self.real_only and is_complex(x):
            raise TypeError(f"{self!r} takes real values, but x has the complex dtype {x.dtype}")
        return x

    def walk(self) -> Iterator["Function"]:
        """Iterate over the expression tree in pre-order.

        Yields
        ------
        Function
            This function, then its parts recursively.
        """
        yield self
        for part in self.parts:
            yield from part.walk()

    def collect_constants(self) -> list[Constant]:
        """Collect the arrays that are stored anywhere in the expression tree.

        Returns
        -------
        list of Constant
            The data and constants of all parts, followed by the constants of all operators.
        """
        constants = [constant for node in self.walk() for constant in (*node.data, *node.constants)]
        operators = [part for node in self.walk() for operator in node.operators for part in operator.walk()]
        return constants + [constant for operator in operators for constant in operator.constants]

    @cached_property
    def is_learned(self) -> bool:
        """Whether the function stores a tensor that requires a gradient."""
        return any(constant.is_learned for constant in self.collect_constants())

    @property
    def own_basis(self) -> Provenance:
        """The provenance of this function's stated properties, excluding its parts and operators."""
        return get_provenance(self)

    @property
    def basis(self) -> Provenance:
        """The weakest provenance among the stated properties of all parts and operators."""
        operators = (operator.basis for node in self.walk() for operator in node.operators)
        return get_weakest_provenance(*(node.own_basis for node in self.walk()), *operators)

    def __add__(self, other: "Function") -> "Function":
        return CALCULUS.add([self, other]) if isinstance(other, Function) else NotImplemented

    def __radd__(self, other: object) -> "Function":
        # The built-in sum starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __rmul__(self, weight: Scalar) -> "Function":
        if not (isinstance(weight, numbers.Real) or (is_tensor(weight) and math.prod(weight.shape) == 1)):
            raise TypeError(
                f"only a real number multiplies {self!r}, got {type(weight).__name__}; "
                "for one weight per entry use weights= or rv.Diagonal"
            )
        return CALCULUS.scale(as_weight(weight, f"the weight of {self!r}"), self)

    def __mul__(self, other: object) -> "Function":
        raise TypeError("f * c is ambiguous: write c * f to weight a function, or f @ A to compose it")

    def __matmul__(self, operator: Any) -> "Function":
        # If the function takes a matrix, a matrix operator acts on each of its columns.
        column_count = self.shape[1] if self.shape and len(self.shape) == 2 else None
        return CALCULUS.compose(self, as_operator(operator, column_count))

    def __repr__(self) -> str:
        return type(self).__name__


def dot_with_constant(v: Array, constant: Constant) -> float:
    """Return Re⟨v, constant⟩, where a scalar constant is broadcast to the shape of `v`."""
    values = constant.to_match(v)
    return 0.0 if constant.is_zero else dot(v, values if constant.shape else values + 0 * v)


def get_common_shape(owner: object, *shapes: Shape | None) -> Shape | None:
    """Return the one shape among `shapes` that is not None. `owner` names their source in the error message."""
    distinct_shapes = set(shapes) - {None}
    if len(distinct_shapes) > 1:
        raise ValueError(f"the shapes in {owner} disagree: {' and '.join(sorted(map(str, distinct_shapes)))}")
    return distinct_shapes.pop() if distinct_shapes else None
