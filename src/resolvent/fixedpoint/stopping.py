"""Stopping rules, which turn an assessment into a relative error that is compared with `tol`."""

import math

from resolvent.backend.arrays import get_epsilon, is_double
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.bounds import Bound
from resolvent.fixedpoint.iteration import Assessment

# An error counts as progress if it is below this fraction of the best one so far.
_PROGRESS_RATIO = 0.8
# A constant residual indicates an infeasible or unbounded problem only after this many steps.
_MIN_STEPS_FOR_DIVERGENCE = 3000


def compute_relative_error(error: float, scale: float) -> float:
    """Return `error` / `scale`: 0 for an error of at most 0, and infinity for an infinite error or a scale of 0."""
    if error <= 0:
        return 0.0
    return error / scale if scale > 0 and error != math.inf else math.inf


class StoppingRule:
    """Tracks the assessments of a run. A subclass defines the error."""

    treats_stall_as_unconverged = True
    """Whether a residual that has stopped decreasing counts as far from the solution, however small it is."""

    rounding_error_scale = 1.0
    """The ratio of the norm of x to that of the state, where the state holds only differences of x."""

    stops_on_single_precision_plateau = False
    """Whether a long plateau in float32 is a stall, for a caller that can continue in float64."""

    def __init__(self, tol: float) -> None:
        self.tol = as_positive(tol, "tol", or_zero=True)
        self._residuals: list[tuple[int, float]] = []
        self._best_iteration = 0
        self._best_error = math.inf
        self.stall_reason: str | None = None
        """Why more steps cannot help, if that is so."""
        self.is_at_rounding_level = False
        self._has_plateau = False

    def compute_error(self, iteration: int, assessment: Assessment) -> float:
        raise NotImplementedError

    def describe_error(self, error: float, assessment: Assessment) -> str:
        raise NotImplementedError

    def compute_gap(self, assessment: Assessment) -> float | None:
        """Return a proved bound on the relative objective error, if there is one."""
        return None

    def record_assessment(self, iteration: int, assessment: Assessment) -> None:
        """Update the record of progress with a scheduled convergence check."""
        error = self.compute_error(iteration, assessment)
        if error < _PROGRESS_RATIO * self._best_error or not self._residuals:
            self._best_iteration = iteration
            self._best_error = error
        self._has_plateau = self.tol > 0 and iteration > 1.5 * self._best_iteration + 50
        if assessment.has_residual or not is_double(assessment.x):
            rounding = self.rounding_error_scale * self.estimate_rounding_residual(assessment)
            self.is_at_rounding_level = assessment.residual <= rounding
        else:
            # The gap of an accelerated method oscillates, so a plateau far above the precision is not due to rounding.
            self.is_at_rounding_level = error < math.sqrt(get_epsilon(assessment.x))
        if self.stops_on_single_precision_plateau and not is_double(assessment.x):
            self.is_at_rounding_level |= iteration > 2 * self._best_iteration + 100
        self.stall_reason = self._find_stall_reason(iteration, assessment)
        self._residuals.append((iteration, assessment.residual))

    def estimate_rounding_residual(self, assessment: Assessment) -> float:
        """Return the fixed-point residual that rounding errors alone may leave."""
        return 300 * get_epsilon(assessment.x) * assessment.size

    def _find_stall_reason(self, iteration: int, assessment: Assessment) -> str | None:
        if self._has_plateau and self.is_at_rounding_level:
            return "rounding errors stopped all progress"
        if iteration <= _MIN_STEPS_FOR_DIVERGENCE or not assessment.has_residual:
            return None
        recent = [residual for step, residual in self._residuals if step >= iteration / 2]
        if recent and all(math.isclose(residual, assessment.residual, rel_tol=1e-7) for residual in recent):
            return "the steps no longer shrink, as when a problem is infeasible or unbounded"
        return None

    def estimate_distance(self, iteration: int, assessment: Assessment) -> float:
        """Return the distance to the limit if the residual keeps its rate of decay.

        The number of steps still to come, `horizon`, is limited to a range around the number already taken.
        """
        residual = assessment.residual
        earlier_checks = [check for check in self._residuals if check[0] <= 0.8 * iteration]
        horizon = 100.0 + iteration
        is_flat = True
        if earlier_checks and residual:
            earlier_step, earlier_residual = earlier_checks[-1]
            is_flat = math.isclose(earlier_residual, residual, rel_tol=0.03)
            decay = math.log(earlier_residual / residual) if earlier_residual > residual else 0.0
            # After a tenfold decrease the measured rate is more reliable.
            min_horizon = iteration / (4 if decay < math.log(10) else 10)
            time_constant = compute_relative_error(iteration - earlier_step, decay)
            horizon = min(max(time_constant, min_horizon), 100.0 + 10 * iteration)
        distance = assessment.acceleration_gain * residual * horizon
        # A residual that is small only because the step size is small says nothing about the distance.
        if self.treats_stall_as_unconverged and is_flat and residual > self.estimate_rounding_residual(assessment):
            return max(distance, assessment.size)
        return distance


class ObjectiveError(StoppingRule):
    """The relative objective error: a duality gap where there is a lower bound, and otherwise an estimate.

    The estimate is F(x) − F* ≤ slack + residual·‖z − z*‖, in which only the distance is extrapolated.

    Parameters
    ----------
    tol : float
        The relative error at which a run has converged.
    floor : float
        Replaces the optimum in the relative error where the optimum is near zero. If 0, it is taken from the iterates.
    margin : float
        Multiplies the estimated distance.
    caution : float
        In [0, 1]; moves the estimated distance geometrically towards the norm of the state.
    never_negative : bool
        Whether 0 is a lower bound on the objective.
    """

    avoids_floor = False
    """Whether the floor applies only to an objective of at most ``tol * floor``, or once float64 progress has ended."""

    known_lower_bound: float | None = None
    """A lower bound on the optimum from outside the iteration."""

    def __init__(
        self, tol: float, floor: float, margin: float = 1.0, caution: float = 0.0, never_negative: bool = False
    ) -> None:
        super().__init__(tol)
        self.floor = floor
        self._margin = margin
        self._caution = caution
        self._never_negative = never_negative
        self._learns_floor = not floor

    def get_lower_bound(self, assessment: Assessment) -> float | None:
        """Return the best lower bound on the optimum."""
        if assessment.lower is None or self.known_lower_bound is None:
            return self.known_lower_bound if assessment.lower is None else assessment.lower
        return max(assessment.lower, self.known_lower_bound)

    def _divide_by_scale(self, excess: float, optimum_size: float, assessment: Assessment) -> float:
        """Return `excess` relative to the size of the optimum, or to the floor where that replaces it."""
        error = compute_relative_error(excess, optimum_size)
        if not self.avoids_floor:
            return min(error, compute_relative_error(excess, self.floor))
        if error <= self.tol:
            return error
        objective_size = abs(assessment.objective or 0.0)
        has_ended = (self._has_plateau or self.is_at_rounding_level) and is_double(assessment.x)
        if not (has_ended and objective_size <= self.floor):
            excess = max(excess, objective_size)
        return min(error, compute_relative_error(excess, self.floor))

    def compute_gap(self, assessment: Assessment) -> float | None:
        lower = self.get_lower_bound(assessment)
        if lower is None or assessment.objective is None or assessment.infeasibility:
            return None
        return self._divide_by_scale(assessment.objective - lower, self._bound_optimum_size(assessment), assessment)

    def _bound_optimum_size(self, assessment: Assessment) -> float:
        """Return a lower bound on |F*| where there is a gap, and otherwise the size of the objective."""
        lower, objective = self.get_lower_bound(assessment), assessment.objective or 0.0
        return abs(objective) if lower is None or assessment.infeasibility else max(lower, -objective, 0.0)

    def compute_error(self, iteration: int, assessment: Assessment) -> float:
        if assessment.objective == math.inf:
            return math.inf
        if (gap := self.compute_gap(assessment)) is not None:
            return gap
        distance = self._margin * self.estimate_distance(iteration, assessment)
        if 0 < distance < assessment.size:
            distance *= (assessment.size / distance) ** self._caution
        lower, objective = self.get_lower_bound(assessment), assessment.objective or 0.0
        slack = assessment.slack if lower is None else abs(objective - lower)
        excess = slack + assessment.residual * distance
        if self._never_negative and assessment.objective is not None and objective <= self.floor:
            excess = min(excess, objective)
        return max(self._divide_by_scale(excess, abs(objective), assessment), assessment.infeasibility)

    def record_assessment(self, iteration: int, assessment: Assessment) -> None:
        super().record_assessment(iteration, assessment)
        # A problem without data has only its own iterates to give a scale.
        if self._learns_floor and math.isfinite(assessment.objective or 0.0):
            self.floor = max(self.floor, 1e-10 * abs(assessment.objective or 0.0))

    def describe_error(self, error: float, assessment: Assessment) -> str:
        if self.compute_gap(assessment) is None:
            text = f"the estimated relative objective error is {error:.2g} (an estimate, not a bound)"
        else:
            text = f"the duality gap proves a relative objective error of at most {error:.2g}"
        if self._bound_optimum_size(assessment) < self.floor < math.inf:
            text += f", where the floor {self.floor:.2g} replaces an optimum that is near zero"
        return text


class DistanceError(StoppingRule):
    """The relative distance to a fixed point: a bound for a contraction, and otherwise an estimate.

    `floor` replaces the norm of a fixed point that is near zero. `contraction` is the map's Lipschitz constant, if
    that is below 1.
    """

    def __init__(self, tol: float, floor: float, contraction: Bound | None = None) -> None:
        super().__init__(tol)
        self.floor = floor
        self._contraction = contraction

    def compute_distance_bound(self, assessment: Assessment) -> float | None:
        """Return a bound on the distance from Tz to the fixed point, including the rounding error of Tz."""
        if self._contraction is None:
            return None
        factor = self._contraction.value
        return (factor * assessment.residual + 2 * get_epsilon(assessment.x) * assessment.size) / (1 - factor)

    def compute_error(self, iteration: int, assessment: Assessment) -> float:
        bound = self.compute_distance_bound(assessment)
        distance = self.estimate_distance(iteration, assessment) if bound is None else bound
        return compute_relative_error(distance, max(assessment.size, self.floor))

    def describe_error(self, error: float, assessment: Assessment) -> str:
        text = f"{error:.2g}"
        if assessment.size < self.floor:
            text += f" of the floor {self.floor:.2g}, which counts as zero beside x0"
        if self._contraction:
            return f"the relative distance to the fixed point is at most {text}"
        return f"the estimated relative distance to a fixed point is {text} (an estimate, not a bound)"
