"""The sublevel set of a function, as a constraint."""

import math
from functools import cache

from resolvent.backend.arrays import Array, Shape, get_epsilon, is_gradient_tracked, is_tensor
from resolvent.backend.autograd import make_gradient_carrier
from resolvent.backend.scalars import defer_host_sync
from resolvent.backend.validation import as_constant_numpy
from resolvent.backend.vectors import norm
from resolvent.functions.calculus.sums import Sum
from resolvent.functions.constraints.sets import Set
from resolvent.functions.function import Function, Term
from resolvent.functions.prox_solvers.iterative_prox import compute_iterative_prox
from resolvent.functions.prox_solvers.splitting import as_function
from resolvent.operators.diagonal import Identity
from resolvent.operators.selection import unknowns
from resolvent.operators.stack import Stack

# The search for a bracket changes ln(step) by this increment, at most this many times in each direction.
_LOG_STEP_INCREMENT = 3
_MAX_BRACKET_ITERATIONS = 40


class AtMost(Set):
    """The constraint f(x) ≤ eps.

    `AtMost(rv.L2(y) @ A, eps)` is ‖Ax − y‖ ≤ eps. With `SquaredL2` instead of `L2`, the bound applies to ½‖Ax − y‖².

    Parameters
    ----------
    f : Function
        The function to bound.
    eps : float
        The finite upper bound, in the units of f(x).

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.AtMost(rv.L1(), 2.0).prox([3.0, 1.0])
    array([2., 0.])
    """

    def __init__(self, f: Function, eps: float) -> None:
        if not isinstance(f, Function):
            raise TypeError(f"AtMost takes a function as f, got {f!r}")
        eps = float(as_constant_numpy(eps, "eps")) if is_tensor(eps) else eps
        if not math.isfinite(eps):
            raise ValueError(f"eps must be finite, got {eps}")
        self.function = f
        self.level = float(eps)
        self.parts = (f,)
        self.shape = f.shape
        self.real_only = f.real_only
        self.sign_symmetric = f.sign_symmetric
        self.convex = f.convex
        self._closed_form = f.get_sublevel_set(self.level)

    @property
    def has_prox(self) -> bool:
        return self.function.has_prox

    def terms(self, shape: Shape) -> list[Term]:
        if self.has_prox:
            return [Term(self._closed_form or self, Identity(shape))]
        terms = self.function.terms(shape)
        if len(terms) > 1:
            outputs = unknowns(*(term.operator.output_shape for term in terms))
            joint = Sum([as_function(Term(term.function, output)) for term, output in zip(terms, outputs)])
            terms = [Term(joint, Stack([term.operator for term in terms]))]
        ((function, operator),) = terms
        return [Term(function.get_sublevel_set(self.level) or AtMost(function, self.level), operator)]

    def evaluate_at_projection(self, x: Array) -> tuple[float, float]:
        if self.has_prox:
            return super().evaluate_at_projection(x)
        (term,) = self.terms(tuple(x.shape))
        return as_function(term).evaluate_at_projection(x)

    def _prox(self, x: Array, step: Array) -> Array:
        return self.nearest(x) if self.has_prox else compute_iterative_prox(self, x, step)

    def _evaluate_conjugate(self, v: Array) -> float:
        return self._closed_form._evaluate_conjugate(v) if self._closed_form else super()._evaluate_conjugate(v)

    def _project_onto_conjugate_domain(self, v: Array) -> Array | None:
        return self._closed_form._project_onto_conjugate_domain(v) if self._closed_form else None

    def nearest(self, x: Array) -> Array:
        """Project `x` by finding the step at which the prox of f has the value `level`."""
        import scipy.optimize

        f = self.function
        if self._closed_form or not self.has_prox:
            return self._closed_form.nearest(x) if self._closed_form else None
        in_domain = x if (projected := f.nearest(x)) is None else projected
        value = f._value(in_domain)
        if value <= self.level:
            return in_domain + 0

        @cache
        def compute_excess(log_step: float) -> float:
            return f._value(f._prox(x, math.exp(log_step))) - self.level

        low = high = math.log((norm(x) ** 2 or 1.0) / (value - self.level)) if value < math.inf else 0.0
        for _ in range(_MAX_BRACKET_ITERATIONS):
            if compute_excess(low) >= 0:
                break
            low, high = low - _LOG_STEP_INCREMENT, low
        for _ in range(_MAX_BRACKET_ITERATIONS):
            if (excess := compute_excess(high)) <= 0:
                break
            low, high = high, high + _LOG_STEP_INCREMENT
        else:
            if excess > 1e-12 * (abs(self.level) + min(abs(value), 1e300)):
                raise ValueError(f"the problem is infeasible: the minimum of {f!r} exceeds eps={self.level:g}")
        if not (low < high and excess <= 0 <= compute_excess(low)):
            return f._prox(x, math.exp(high))
        step = math.exp(scipy.optimize.brentq(compute_excess, low, high, xtol=max(1e-14, get_epsilon(x))))
        point = f._prox(x, step)
        return self._attach_implicit_gradient(point, x, step) if is_gradient_tracked(point) else point

    def _attach_implicit_gradient(self, point: Array, x: Array, step: float) -> Array:
        """Return `point` with a derivative in which the step varies so that f stays at `level`."""
        import torch

        f = self.function
        step_tensor = x.new_full((), step, dtype=x.real.dtype).requires_grad_()
        with defer_host_sync():
            (derivative,) = torch.autograd.grad(f._value(f._prox(x, step_tensor)), step_tensor, retain_graph=True)
            return f._prox(x, step - make_gradient_carrier(f._value(point)) / derivative)

    def __repr__(self) -> str:
        return f"AtMost({self.function!r}, {self.level:g})"
