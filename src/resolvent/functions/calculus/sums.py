"""Sums of functions, and the rules that give some sums a direct prox or a conjugate in closed form."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np

from resolvent.backend.arrays import Array, Shape, clip, get_namespace, is_complex, is_double, is_on_device
from resolvent.backend.elementwise import interpolate_linearly, move_towards_clipped, multiply_elementwise
from resolvent.fixedpoint.bounds import Bound, sum_bounds
from resolvent.functions.calculus.scaling import split_weight
from resolvent.functions.calculus.sum_conjugates import (
    BlockRule,
    ConjugateRule,
    HomogeneousRule,
    LinearShiftRule,
    PiecewiseQuadraticRule,
    StronglyConvexRule,
)
from resolvent.functions.constraints.affine import Linear
from resolvent.functions.function import CALCULUS, Function, Pointwise, Term, get_common_shape
from resolvent.functions.manifolds import Intersection, Manifold, Preimage
from resolvent.operators.selection import Selection

# A placeholder argument, for querying the structure of a function without data.
_PROBE = np.zeros(1)
# An `ndim` for `get_group_norm` that exceeds every axis index in use.
_ANY_NDIM = 32


def _select_tighter_bound(first: Array, second: Array, *, lower: bool) -> Array:
    """Return the tighter of two lower bounds or of two upper bounds. Each is a float, an array or None."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, float):
        first, second = second, first
    if isinstance(first, float):
        return max(first, second) if lower else min(first, second)
    return clip(first, lower=second) if lower else clip(first, upper=second)


def _is_zero(value: Array) -> bool:
    return isinstance(value, float) and value == 0


def _is_positive(value: Array) -> bool:
    return value > 0 if isinstance(value, float) else bool((value > 0).all())


def _get_l1_weight(function: Function) -> float | None:
    """Return c if `function` is c·‖x‖₁, and None otherwise."""
    groups = function.get_group_norm(_ANY_NDIM)
    return groups.weight if groups is not None and groups.axes == 0 else None


def add_pointwise_forms(first: Pointwise, second: Pointwise) -> Pointwise:
    """Return the form of the sum of two bounded diagonal quadratics."""
    lower = _select_tighter_bound(first.lower, second.lower, lower=True)
    upper = _select_tighter_bound(first.upper, second.upper, lower=False)
    if lower is not None and upper is not None:
        # On a device this check would synchronise at every step, and the form on the host has already passed it.
        is_empty = not (is_on_device(lower) or is_on_device(upper)) and lower > upper
        if is_empty if isinstance(is_empty, bool) else get_namespace(is_empty).any(is_empty):
            raise ValueError("the problem is infeasible: its bounds contradict each other (lower > upper)")
    if _is_zero(first.curvature) or _is_zero(second.curvature):
        return (second if _is_zero(first.curvature) else first)._replace(lower=lower, upper=upper)
    curvature = first.curvature + second.curvature
    center = (first.curvature * first.center + second.curvature * second.center) / (curvature + (curvature == 0))
    return Pointwise(curvature, center, lower, upper)


class Sum(Function):
    """The function f + g + ….

    The prox is direct for a sum of diagonal quadratics, bounds and l1 norms with at most one other compatible
    function, and for a sum that separates over several unknowns. Otherwise it is computed iteratively.
    """

    def __init__(self, functions: Sequence[Function]) -> None:
        self.parts = tuple(part for f in functions for part in (f.parts if isinstance(f, Sum) else (f,)))
        self.shape = get_common_shape(self, *(part.shape for part in self.parts))
        self.convex = all(part.convex for part in self.parts)
        self.separable = all(part.separable for part in self.parts)
        self.is_constraint = all(part.is_constraint for part in self.parts)
        self.real_only = any(part.real_only for part in self.parts)
        if nonconvex_parts := [part for part in self.parts if not part.convex]:
            self.weak_convexity = sum(part.weak_convexity for part in nonconvex_parts)
            self.unit_cost = nonconvex_parts[0].unit_cost

    def get_convex_surrogate(self) -> Function | None:
        parts = [surrogate for part in self.parts if (surrogate := part.get_convex_surrogate())]
        return Sum(parts) if len(parts) == len(self.parts) else None

    @cached_property
    def _probe(self) -> np.ndarray:
        """`_PROBE` in the precision of the data. Another precision would create a cached copy of the data."""
        arrays = [constant.value for constant in self.collect_constants() if constant.shape]
        return _PROBE.astype(np.float32) if arrays and not any(map(is_double, arrays)) else _PROBE

    @cached_property
    def _general_parts(self) -> list[Function]:
        """The parts that are neither diagonal quadratics nor bounds."""
        return [part for part in self.parts if part.get_pointwise_form(self._probe) is None]

    @cached_property
    def _scalar_form(self) -> Pointwise | None:
        """The merged form if all its fields are scalars, which makes it valid for every argument."""
        return None if self.shape or self.is_learned else self._merge_forms(_PROBE)

    def _get_merged_form(self, like: Array) -> Pointwise:
        """Return the sum of the quadratics and bounds among the parts."""
        return self._scalar_form or self._merge_forms(like)

    def _merge_forms(self, like: Array) -> Pointwise:
        forms = (part.get_pointwise_form(like) for part in self.parts if part not in self._general_parts)
        return reduce(add_pointwise_forms, (form for form in forms if form), Pointwise())

    @cached_property
    def _blocks(self) -> dict[Selection, "Sum"] | None:
        """The sum of the terms on each unknown, if there are several unknowns and no term couples two."""
        if self.shape is None or len(self.shape) > 1 or not any(node.operators for node in self.walk()):
            return None
        terms = self.terms(self.shape)
        selections = [term.operator for term in terms if isinstance(term.operator, Selection)]
        if len(selections) < len(terms) or len({selection.layout for selection in selections}) != 1:
            return None
        selection_by_index = {selection.index: selection for selection in selections}
        return {
            selection: Sum([term.function for term, operator in zip(terms, selections) if operator.index == index])
            for index, selection in selection_by_index.items()
        }

    @cached_property
    def _prox_chain(self) -> list[Function] | None:
        """The general parts, in the order in which their proxes compose to that of the sum; None if none does.

        The chain is applied after the prox of the quadratic and before the projection onto the bounds.
        """
        parts = self._general_parts
        form = self._get_merged_form(self._probe)
        if not all(part.has_prox for part in parts):
            return None
        l1_parts = [part for part in parts if _get_l1_weight(part) is not None]
        other_parts = [part for part in parts if part not in l1_parts]
        if not other_parts:
            return l1_parts
        other = other_parts[0]
        if len(other_parts) > 1 or (l1_parts and not (other.preserves_order or other.is_group_norm)):
            return None
        if not (other.separable and other.convex):
            has_scalar_bounds = all(isinstance(bound, float | None) for bound in (form.lower, form.upper))
            is_orthant = has_scalar_bounds and form.lower == 0 and form.upper is None
            can_clip = (is_orthant and other.separable and other.sign_symmetric) or (
                has_scalar_bounds and other.preserves_order
            )
            if not isinstance(form.curvature, float) or (form.is_bounded and not can_clip):
                return None
        return [other, *l1_parts] if other.preserves_order else [*l1_parts, other]

    @cached_property
    def has_prox(self) -> bool:
        return all(block.has_prox for block in self._blocks.values()) if self._blocks else self._prox_chain is not None

    @property
    def has_grad(self) -> bool:
        return all(part.has_grad for part in self.parts)

    @property
    def strong_convexity(self) -> float:  # type: ignore[override]
        return sum(part.strong_convexity for part in self.parts) if self.convex else 0.0

    def lipschitz(self, like: Array = None) -> Bound | None:
        return sum_bounds(*(part.lipschitz(like) for part in self.parts))

    def _value(self, x: Array) -> float:
        return sum(part._value(x) for part in self.parts)

    def evaluate_at_projection(self, x: Array) -> tuple[float, float]:
        values, distances = zip(*(part.evaluate_at_projection(x) for part in self.parts))
        return sum(values), max(distances)

    def nearest(self, x: Array) -> Array | None:
        # Successive projections are exact if the prox is direct: the domains are intervals, or only one is restricted.
        result = None
        for part in self.parts:
            projected = part.nearest(x if result is None else result)
            result = result if projected is None else projected
        return result

    def _grad(self, x: Array) -> Array:
        return sum(part._grad(x) for part in self.parts)

    def _prox(self, x: Array, step: Array) -> Array:
        if not self.has_prox:
            return CALCULUS.compute_iterative_prox(self, x, step)
        if self._blocks:
            out = x + 0
            for selection, block in self._blocks.items():
                out[selection.flat_slice] = block._prox(selection(x), step).reshape(-1)
            return out
        form = self._get_merged_form(x)
        if not _is_zero(form.curvature):
            damping = 1 / (1 + step * form.curvature)
            x = (
                multiply_elementwise(damping, x)
                if _is_zero(form.center)
                else interpolate_linearly(form.center, x, damping)
            )
            step = damping * step
        for part in self._prox_chain or ():
            x = part._prox(x, step)
        return move_towards_clipped(x, form.lower, form.upper)

    def _create_hessian_product(self, x: Array) -> Callable[[Array], Array]:
        products = [part._create_hessian_product(x) for part in self.parts]
        return lambda v: sum(product(v) for product in products)

    def _evaluate_conjugate(self, v: Array) -> float:
        rule = self._select_conjugate_rule(v)
        return rule.compute_value(v) if rule else super()._evaluate_conjugate(v)

    def _project_onto_conjugate_domain(self, v: Array) -> Array | None:
        rule = self._select_conjugate_rule(v)
        return rule.project_dual(v) if rule else None

    def _select_conjugate_rule(self, v: Array) -> ConjugateRule | None:
        """Return the closed form that applies to the conjugate of this sum, or None."""
        linear_parts = [part for part in self.parts if isinstance(split_weight(part)[1], Linear)]
        if linear_parts or len(self.parts) == 1:
            remainder = sum_functions([part for part in self.parts if part not in linear_parts])
            return LinearShiftRule(remainder, sum((part._grad(v) for part in linear_parts), 0.0))
        if self._blocks:
            return BlockRule(self._blocks)
        if not (self.convex and self.has_prox):
            return None
        if all(part.is_homogeneous for part in self.parts):
            return HomogeneousRule(self)
        form = self._get_merged_form(v)
        if _is_positive(form.curvature):
            return StronglyConvexRule(self, form, self._prox_chain or [])
        l1_weights = [weight for part in self._general_parts if (weight := _get_l1_weight(part)) is not None]
        if len(l1_weights) == len(self._general_parts) and not is_complex(v):
            return PiecewiseQuadraticRule(self, form, sum(l1_weights, 0.0))
        return None

    def manifold(self, point: Array) -> Manifold | None:
        # The retraction must merge segments before it clips any entry.
        manifolds = [part.manifold(point) for part in sorted(self.parts, key=lambda part: not part.preserves_order)]
        subspaces = [manifold for manifold in manifolds if manifold and manifold.free is not None]
        return Intersection(subspaces) if len(subspaces) == len(manifolds) else None

    def identify(self, x: Array, step: float) -> Manifold | None:
        if not self._blocks:
            return self.parts[0].identify(x, step) if len(self.parts) == 1 else super().identify(x, step)
        parts = [(part, L) for L, block in self._blocks.items() if (part := block.identify(L(x), step))]
        return Preimage(x, parts) if len(parts) == len(self._blocks) else None

    def gauge(self, v: Array) -> float | None:
        # The prox is v minus its projection onto the dual ball. Scaling the dual ball of any one part to contain
        # that excess gives a bound.
        excess = self._prox(v, 1.0) if all(part.is_homogeneous for part in self.parts) else None
        bounds = [] if excess is None else [part.gauge(excess) for part in self.parts]
        return min((1 + bound for bound in bounds if bound is not None), default=None)

    def get_pointwise_form(self, like: Array) -> Pointwise | None:
        return None if self._general_parts else self._get_merged_form(like)

    def terms(self, shape: Shape) -> list[Term]:
        return [term for part in self.parts for term in part.terms(shape)]

    def __repr__(self) -> str:
        return f"({' + '.join(map(repr, self.parts))})" if len(self.parts) > 1 else repr(self.parts[0])


def sum_functions(functions: Sequence[Function]) -> Function | None:
    """Return the sum of `functions`: the function itself if there is one, and None if there are none."""
    return Sum(functions) if len(functions) > 1 else next(iter(functions), None)
