"""Solving a small convex problem by the interior-point method, with a duality gap."""

import math
from dataclasses import dataclass, replace

import numpy as np

from resolvent.backend.arrays import Array, cast, detach_array, get_epsilon, is_complex, to_numpy
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.planning.refinement.dense_sum import DenseSum
from resolvent.planning.refinement.interior_point import InteriorPoint
from resolvent.schemes.scheme import Problem

METHOD_NAME = "interior-point"
_MAX_STEPS = 100
# The last steps gain two digits each, and separate the zeros from the other entries.
_TARGET_GAP = 1e-11
_FEASIBILITY_TOLERANCE = 1e-11
# The method ends once rounding errors have kept the gap from halving for this many full-length steps.
_MAX_STEPS_WITHOUT_PROGRESS = 5
_MAX_ITERATE_GROWTH = 1e15
_FLOOR_RATIO = 1e-7


@dataclass(frozen=True)
class Refinement:
    """What the interior-point method found."""

    best: Assessment | None
    """The feasible point with the lowest objective, as a float64 NumPy array."""
    lower_bound: float | None
    gap: float
    """The relative duality gap of `best`, or infinity."""
    initial_infeasibility: float
    """The violation of the constraints at the point that was refined, in a measure that does not depend on units."""
    step_count: int


def refine_solution(problem: Problem, x: Array, rule: ObjectiveError, is_single: bool) -> Refinement:
    """Solve `problem` in float64, to the accuracy of `rule` or better.

    The method starts from `x`, which selects among minimisers that differ by a null vector. If that fails, as after
    a diverging run, it starts from zero. With `is_single`, candidates are rounded to float32. A linear term is zero at
    the origin and so gives no floor; the floor of `rule` is then raised to one from the term's slope.
    """
    x = cast(to_numpy(detach_array(x)), double=True)
    dense_sum = DenseSum(problem.terms, x.shape, is_complex(x))
    never_negative = all(term.function.never_negative for term in problem.terms)
    lower_bound = 0.0 if never_negative else None
    attempts: list[Refinement] = []
    with np.errstate(all="ignore"):
        infeasibility = dense_sum.assess_point(x).infeasibility
        for start in x, np.zeros_like(x):
            iteration = _InteriorPointIteration(dense_sum, start, is_single, lower_bound, rule.tol)
            if not (rule.floor and never_negative):
                rule.floor = max(rule.floor, iteration.floor)
            inner_rule = ObjectiveError(min(rule.tol, _TARGET_GAP), rule.floor)
            inner_rule.avoids_floor = True
            step_count = Run.create(iteration, inner_rule, start).take_steps(_MAX_STEPS).steps
            lower_bound = iteration.lower_bound
            best = iteration.get_sparse_solution(rule.tol)
            gap = math.inf
            if best and lower_bound is not None:
                best = replace(best, lower=lower_bound)
                gap = rule.compute_error(step_count, best)
                # A bound above the objective shows that the point is only almost feasible, in an empty set.
                if lower_bound - (best.objective or 0.0) > rule.tol * max(abs(lower_bound), rule.floor):
                    best, gap = None, math.inf
            attempts.append(Refinement(best, lower_bound, gap, infeasibility, step_count))
            if gap <= rule.tol:
                break
    return min(attempts, key=lambda attempt: (attempt.gap, attempt.best is None))


class _InteriorPointIteration(Iteration):
    """Steps an `InteriorPoint`, and keeps its best feasible point and its best lower bound."""

    name = METHOD_NAME
    stationary = False
    assessment_cost = 0.0
    first_check_step = 1

    def __init__(
        self, dense_sum: DenseSum, x: np.ndarray, is_single: bool, lower_bound: float | None, tol: float
    ) -> None:
        self._dense_sum = dense_sum
        self._is_single = is_single
        self._feasibility_tolerance = 2 * get_epsilon(np.zeros(1, np.float32)) if is_single else _FEASIBILITY_TOLERANCE
        # A point that counts as feasible violates no constraint by more than tol times the size of the data.
        self._max_growth = max(tol / self._feasibility_tolerance, 1.0)
        scales = (abs(dense_sum.assess_point(point).objective or 0.0) for point in (x, 0 * x))
        self._method = InteriorPoint(dense_sum.build_model(x), max(filter(math.isfinite, scales), default=0.0))
        self.floor = _FLOOR_RATIO * self._method.mu
        self.lower_bound = lower_bound
        self._best: Assessment | None = None
        self._iterates: list[tuple[float, np.ndarray]] = []
        """The complementarity and the unknown after each step."""
        self._best_gap = math.inf
        self._steps_without_progress = 0

    def create_initial_state(self) -> State:
        return ()

    def _assess_candidate(self, x: np.ndarray) -> Assessment:
        x = cast(cast(x, double=False), double=True) if self._is_single else x
        assessment = self._dense_sum.assess_point(self._dense_sum.clip_to_bounds(x), self._max_growth)
        if assessment.infeasibility <= self._feasibility_tolerance:
            assessment.infeasibility = 0.0
        return assessment

    def step(self, z: State, assess: bool) -> Step:
        method = self._method
        has_diverged = not abs(method.point).max() < _MAX_ITERATE_GROWTH * method.length_scale
        if (
            has_diverged
            or self._steps_without_progress >= _MAX_STEPS_WITHOUT_PROGRESS
            or not (length := method.take_step())
        ):
            # The loop ends a run at a residual that is not finite.
            return z, Assessment(method.point, residual=math.nan)
        x = self._dense_sum.to_unknown(method.point)
        complementarity = method.complementarity
        self._iterates.append((complementarity, x))
        current = self._assess_candidate(x)
        objective = current.objective or 0.0
        if not current.infeasibility and objective <= (self._best.objective or 0.0 if self._best else 1e300):
            self._best = current
        is_near_solution = complementarity <= 1e-2 * max(abs(objective), self.floor)
        if is_near_solution and (bound := method.compute_lower_bound()) is not None:
            self.lower_bound = bound if self.lower_bound is None else max(bound, self.lower_bound)
        if self._best is None or self.lower_bound is None:
            return z, replace(current, slack=math.inf)
        gap = (self._best.objective or 0.0) - self.lower_bound
        is_at_rounding_level = complementarity < 1e-3 * gap and method.remaining_infeasibility < 1e-10 and length > 0.1
        self._steps_without_progress = (self._steps_without_progress + is_at_rounding_level) * (
            gap > self._best_gap / 2
        )
        self._best_gap = min(gap, self._best_gap)
        return z, replace(self._best, lower=self.lower_bound)

    def get_sparse_solution(self, tol: float) -> Assessment | None:
        """Return the best point, with the entries that vanish along the central path set to zero.

        Such entries shrink with the complementarity, or with its square root at a degenerate solution.
        """
        best = self._best
        if best is None:
            return None
        complementarity, x = self._iterates[-1]
        earlier = [point for value, point in self._iterates if value >= 1e3 * complementarity]
        if not earlier:
            return best
        objective = best.objective or 0.0
        is_vanishing = abs(x) < 0.1 * abs(earlier[-1])
        candidate = self._assess_candidate(np.where(is_vanishing, 0, best.x))
        is_feasible = candidate.infeasibility <= min(tol, 1e-9)
        if is_feasible and (candidate.objective or 0.0) <= objective + 0.1 * tol * abs(objective):
            return replace(candidate, infeasibility=0.0)
        return best
