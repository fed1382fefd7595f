"""Lower bounds on the minimum, from a dual-feasible point near a scheme's dual variables."""

import math
from collections.abc import Sequence
from itertools import islice

from resolvent.backend.arrays import Array, max_abs, sample_normal_like
from resolvent.backend.vectors import add_scaled, dot, norm
from resolvent.certificates.conjugates import evaluate_conjugate, has_conjugate_formula
from resolvent.certificates.convex_sets import ConvexSet
from resolvent.certificates.dual_objective import DualObjective
from resolvent.certificates.restoration import Block, FeasibilityRestorer, FeasiblePoint, Points
from resolvent.functions.function import Function, Term
from resolvent.operators.filters.gradient import Gradient

# How freely a dual variable moves, relative to that of a smooth loss, whose changes cost only second order in the
# gap. These values took the fewest steps on the imaging tasks.
_GRADIENT_WEIGHT = 3.0
_NORM_WEIGHT = 0.1
_BOUND_WEIGHT = 0.03
_FIRST_BATCH_SIZE = 8
# A bound's multiplier below this fraction of the dual variables' size is zero, up to single-precision rounding.
_INACTIVE_FRACTION = 1e-6
_MIN_CG_STEPS = 300
# No bounded domain contains the correction for a dual variable of this size.
_LARGE_DUAL = 1e30


class DualRecovery:
    """Computes lower bounds for the convex `terms`, whose unknown is of the kind of the float64 array `like`."""

    def __init__(self, terms: Sequence[Term], like: Array) -> None:
        self._terms = terms
        self._objective = DualObjective(terms, like)
        self.fixed_indices = [index for index, term in enumerate(terms) if not has_conjugate_formula(term, like)]
        """The terms whose conjugate has no formula. Their dual variables can only be scaled."""
        templates = self._objective.stationarity.output_templates
        blocks = [self._create_block(index, template) for index, template in enumerate(templates)]
        self._restorer = FeasibilityRestorer(self._objective.stationarity, blocks)
        self.projection_count = 0

    def _create_block(self, index: int, template: Array) -> Block:
        function, operator = self._terms[index]
        has_penalty = any(f.is_homogeneous and not f.is_constraint for f, _ in self._terms)
        has_loss = has_penalty and any(f.has_grad for f, _ in self._terms)
        if index in self.fixed_indices:
            return Block(ConvexSet(lambda _: None, template, is_separable=True), weight=0.0)
        domain = ConvexSet(function._project_onto_conjugate_domain, template, function.separable)
        if function.has_grad:
            if function.separable and (bound := function.lipschitz()) and not bound.value:
                # The conjugate of a linear function is finite at one point.
                return Block(domain, weight=0.0)
            return Block(domain, priority=2 if domain.is_whole_space else 1)
        priority = 0 if function.is_constraint else 1
        if isinstance(operator, Gradient):
            return Block(domain, _GRADIENT_WEIGHT, priority)
        if function.is_constraint and self._terms[index].is_direct:
            return Block(domain, _BOUND_WEIGHT if has_penalty else 1.0, priority)
        return Block(domain, _NORM_WEIGHT if has_loss else 1.0, priority)

    def can_offset_fixed_terms(self) -> bool:
        """Return whether the other terms can cancel an arbitrary dual variable of the `fixed_indices`."""
        templates = self._objective.stationarity.output_templates
        duals = [
            sample_normal_like(template.shape, template) * (_LARGE_DUAL if index in self.fixed_indices else 0.0)
            for index, template in enumerate(templates)
        ]
        feasible = self._restorer.restore_by_scaling(duals, 10 * _MIN_CG_STEPS)
        is_scalable = all(self._terms[index].function.never_negative for index in self.fixed_indices)
        return feasible is not None and (is_scalable or feasible.step == 1)

    def compute_trivial_bound(self) -> float:
        """Return the bound at the dual origin, which is the sum of the terms' separate minima."""
        stationarity = self._objective.stationarity
        origin = FeasiblePoint([0 * template for template in stationarity.output_templates], 0.0)
        lower = self._evaluate_bound(origin, stationarity.like, dict.fromkeys(self.fixed_indices, 0.0))
        return max(lower, 0.0) if all(term.function.never_negative for term in self._terms) else lower

    def compute_lower_bound(self, duals: Points, x: Array, target: float, max_projections: int) -> float:
        """Return the best lower bound from `duals`, or −inf if no feasible dual point was found.

        `x` is the current solution. Up to `max_projections` steps improve the dual point, until the bound reaches
        `target` or is no longer expected to.
        """
        duals, fixed_values = list(duals), {}
        for index in self.fixed_indices:
            function, operator = self._terms[index]
            duals[index], fixed_values[index] = _find_subgradient(function, operator(x), duals[index])
        if not all(math.isfinite(norm(dual)) for dual in duals):
            return -math.inf
        scale = self._objective.stationarity.compute_scale(duals)
        masks = [self._find_active_entries(term, dual, scale) for term, dual in zip(self._terms, duals)]
        duals = [dual if mask is None else mask * dual for dual, mask in zip(duals, masks)]
        iterates = self._restorer.iterate_projections(duals, masks)
        max_cg_steps = max(_MIN_CG_STEPS, 2 * max_projections)
        best, count = -math.inf, min(_FIRST_BATCH_SIZE, max_projections)
        duals = next(islice(iterates, count, None))
        while True:
            best = max(best, self._restore_and_evaluate(duals, x, fixed_values, target, max_cg_steps))
            if best >= target or count >= max_projections or self._estimate_bound(duals, x, fixed_values) < target:
                self.projection_count += count
                return best
            batch_size = min(count, max_projections - count)
            duals = next(islice(iterates, batch_size - 1, None))
            count += batch_size

    def _find_active_entries(self, term: Term, dual: Array, residual_scale: Array) -> Array | None:
        """Return the mask of the active entries if `term` is a bound whose other multipliers should stay zero.

        The gap grows with such a multiplier times the distance to the bound.
        """
        if not (term.function.is_constraint and term.function.separable and self._restorer.can_scale_directly):
            return None
        magnitude = max_abs(dual) + (residual_scale if term.is_direct else 0.0)
        return (abs(dual) > _INACTIVE_FRACTION * magnitude) + 0 * abs(dual)

    def _restore_and_evaluate(
        self, duals: Points, x: Array, fixed_values: dict[int, float], target: float, max_steps: int
    ) -> float:
        restorer = self._restorer
        strategies = [restorer.restore_by_scaling]
        if not self.fixed_indices:
            strategies.insert(restorer.can_scale_directly, restorer.restore_by_anchor)
            strategies.append(restorer.restore_on_face)
        for restore in strategies:
            feasible = restore(duals, max_steps)
            if feasible and feasible.step and (lower := self._evaluate_bound(feasible, x, fixed_values)) > -math.inf:
                return lower
        return -math.inf

    def _evaluate_bound(self, feasible: FeasiblePoint, x: Array, fixed_values: dict[int, float]) -> float:
        # By convexity f*(t·v) ≤ t·f*(v) + (1 − t)·f*(0), and f*(0) = −inf f is at most 0 if f is never negative.
        if feasible.step < 1 and not all(self._terms[index].function.never_negative for index in fixed_values):
            return -math.inf
        bounds = {index: feasible.step * value for index, value in fixed_values.items()}
        return self._objective.compute_lower_bound(feasible.points, x, bounds)

    def _estimate_bound(self, duals: Points, x: Array, fixed_values: dict[int, float]) -> float:
        """Return the Lagrangian at `x`, which the bound approaches as the residual of `duals` vanishes."""
        values = (
            fixed_values[index] if index in fixed_values else evaluate_conjugate(term.function, dual)
            for index, (term, dual) in enumerate(zip(self._terms, duals))
        )
        return dot(self._objective.stationarity.compute_residual(duals), x) - sum(values)


def _find_subgradient(function: Function, point: Array, estimate: Array) -> tuple[Array, float]:
    """Return an exact subgradient v near `estimate`, at a p near `point`, and f*(v) = ⟨v, p⟩ − f(p)."""
    if function.has_prox:
        step = norm(point) / (norm(estimate) or 1.0) or 1.0
        shifted = add_scaled(1, point, step, estimate)
        point = function._prox(shifted, step)
        subgradient = (shifted - point) / step
    else:
        subgradient = function._grad(point)
    return subgradient, dot(subgradient, point) - float(function._value(point))
