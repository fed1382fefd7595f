"""`add_certificate`: an iteration whose assessments carry a true duality gap."""

import math
from collections.abc import Sequence
from dataclasses import replace

from resolvent.backend.arrays import Array, convert_like, copy, detach_array, is_double, is_gradient_tracked, zeros
from resolvent.backend.autograd import disable_gradients
from resolvent.certificates.conjugates import expand_signal_variation
from resolvent.certificates.dual_recovery import DualRecovery
from resolvent.certificates.duals import estimate_duals, to_double
from resolvent.certificates.primal_recovery import PrimalRecovery
from resolvent.fixedpoint.iteration import Assessment, Iteration, IterationWrapper, State, Step
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.functions.function import Term
from resolvent.operators.function_operator import compute_adjoint_error
from resolvent.operators.linear import find_unmatched
from resolvent.schemes.plug_and_play import DenoiserTerm
from resolvent.schemes.scheme import Problem

# An operator with a larger relative adjoint error in float64 works in lower precision internally.
_MAX_ADJOINT_ERROR = 1e-10
# Factors by which the step count grows between two error estimates, and between two bounds far from convergence.
_CHECK_GROWTH = 1.2
_EARLY_BOUND_GROWTH = 3
# The steps that may improve one dual point, as a fraction of the steps taken so far.
_PROJECTION_BUDGET = 0.75
_MIN_PROJECTION_BUDGET = 32
# A full attempt is made once the error estimate is below this fraction of `tol`.
_ATTEMPT_THRESHOLD = 0.5


def explain_missing_gap(terms: Sequence[Term]) -> str | None:
    """Return a sentence on why the sum of `terms` has no dual problem, or None if it has one."""
    for term in terms:
        if isinstance(term.function, DenoiserTerm):
            return f"No duality gap exists, because {term!r} is not the prox of a known function."
    for term in terms:
        operators = [term.operator, *(operator for node in term.function.walk() for operator in node.operators)]
        if find_unmatched(node for operator in operators for node in operator.walk()):
            return f"No duality gap exists, because {term!r} has an unmatched adjoint, so no objective is minimised."
        if not term.function.convex:
            return f"No duality gap exists, because {term!r} is not convex."
    return None


def add_certificate(iteration: Iteration, problem: Problem) -> tuple[Iteration, str | None]:
    """Return `iteration` wrapped so that a run stops only on a duality gap, and None.

    If `problem` has no computable gap, return `iteration` itself and a sentence that names the term and the reason.
    The wrapper must be the outermost one.
    """
    if reason := explain_missing_gap(problem.terms):
        return iteration, reason
    with disable_gradients():
        like = zeros(problem.x0.shape, to_double(problem.x0))
        for term in problem.terms:
            if term.operator.basis != "proved" and not (
                (error := compute_adjoint_error(term.operator, like)) <= _MAX_ADJOINT_ERROR
            ):
                return iteration, (
                    f"No duality gap can be computed, because the adjoint in {term!r} has a relative error of "
                    f"{error:.1g} on float64 arrays; the limit is {_MAX_ADJOINT_ERROR:g}."
                )
        terms = expand_signal_variation(problem.terms)
        recovery = DualRecovery(terms, like)
        if recovery.fixed_indices and not recovery.can_offset_fixed_terms():
            return iteration, (
                f"No duality gap can be computed, because the conjugate of {terms[recovery.fixed_indices[0]]!r} has "
                "no formula, and the other terms cannot make its dual variable feasible."
            )
        return CertifiedIteration(iteration, terms, recovery, PrimalRecovery(problem.terms, like)), None


class CertifiedIteration(IterationWrapper):
    """Adds the best lower bound found so far to the assessments of `inner`, and leaves its steps unchanged.

    Bounds are computed on a schedule of the wrapper's own, so that a callback does not change the run. An assessment
    without a gap has infinite `slack`, and so cannot end the run as converged.
    """

    def __init__(self, inner: Iteration, terms: Sequence[Term], dual: DualRecovery, primal: PrimalRecovery) -> None:
        super().__init__(inner)
        self.stationary = False
        self.overwrites_state = inner.overwrites_state
        self._terms = terms
        self._dual = dual
        self._primal = primal
        self._estimator = ObjectiveError(0.0, 0.0)
        self._steps = 0
        self._next_check = self._next_early_bound = inner.first_check_step
        self._bound_count = 0
        self._lower = dual.compute_trivial_bound()
        self._best: tuple[Array, float] | None = None
        """The feasible point with the lowest objective at a check, and that objective."""

    def step(self, z: State, assess: bool) -> Step:
        self._steps += 1
        self.inner.tol = self.tol
        is_check = self._steps >= self._next_check
        z, assessment = self.inner.step(z, assess or is_check)
        if is_check:
            self._next_check = math.ceil(_CHECK_GROWTH * self._steps)
        if assessment is None or not _is_finite(assessment):
            return z, assessment
        if _has_gap(assessment):
            return z, self._refine_objective(assessment) if assess else None
        if is_check or self._has_reached_rounding(assessment):
            self._update_bounds(assessment)
        return z, self._attach_gap(assessment) if assess else None

    def adapt_step_sizes(self, z: State, steps: int) -> State | None:
        # A resumed run counts on from the steps that it took before.
        self._steps = steps
        return self.inner.adapt_step_sizes(z, steps)

    def _refine_objective(self, assessment: Assessment) -> Assessment:
        """Return `assessment`, which has the scheme's own gap, with its objective evaluated in double precision."""
        if is_double(assessment.x):
            return assessment
        with disable_gradients():
            objective = self._primal.evaluate_objective(assessment.x)
        # A fused step leaves a constant out of both its objective and its bound.
        is_same = objective is not None and math.isclose(objective, assessment.objective or 0.0, rel_tol=1e-5)
        return replace(assessment, objective=objective) if is_same else assessment

    def _has_reached_rounding(self, assessment: Assessment) -> bool:
        """Return whether the loop might end the run as stalled before the next check sees the final iterate."""
        if self._estimator.is_at_rounding_level or not is_double(assessment.x):
            return False
        return assessment.residual <= self._estimator.estimate_rounding_residual(assessment)

    def _update_bounds(self, assessment: Assessment) -> None:
        """Improve the lower bound and the feasible point: with effort if the error estimate is below `tol`."""
        is_promising = self._estimator.compute_error(self._steps, assessment) <= _ATTEMPT_THRESHOLD * self.tol
        self._estimator.record_assessment(self._steps, assessment)
        is_promising = is_promising or self._estimator.is_at_rounding_level
        if not (is_promising or self._steps >= self._next_early_bound):
            return
        self._next_early_bound = _EARLY_BOUND_GROWTH * self._steps
        budget = max(_MIN_PROJECTION_BUDGET, int(_PROJECTION_BUDGET * self._steps)) if is_promising else 0
        with disable_gradients():
            feasible = self._primal.find_feasible_point(detach_array(assessment.x), budget)
            if feasible and feasible[1] < (self._best[1] if self._best else math.inf):
                self._best = copy(feasible[0]), feasible[1]
            objective = self._best[1] if self._best else assessment.objective or 0.0
            target = objective - self.tol * abs(objective) / (1 + self.tol)
            if self._lower < target:
                duals = estimate_duals(self._terms, assessment)
                lower = self._dual.compute_lower_bound(duals, to_double(assessment.x), target, budget)
                self._lower = max(self._lower, lower)
                self._bound_count += 1

    def _attach_gap(self, assessment: Assessment) -> Assessment:
        """Return `assessment` for the better of its own point, if that is feasible, and the best one so far."""
        x = assessment.x
        with disable_gradients():
            objective = self._primal.evaluate_objective(x)
        if self._best and (objective is None or self._best[1] < objective):
            best, objective = self._best
            x = x + (convert_like(best, x) - detach_array(x)) if is_gradient_tracked(x) else best
        if objective is None or self._lower == -math.inf:
            return replace(assessment, lower=None, slack=math.inf)
        return replace(assessment, x=x, objective=objective, lower=self._lower, infeasibility=0.0)

    def describe(self) -> list[str]:
        if not self._bound_count:
            return self.inner.describe()
        if self._best is None:
            note = "no gap was obtained, because no point was found that satisfies all constraints to rounding."
        elif self._lower == -math.inf:
            note = "no gap was obtained, because no dual-feasible point was found; the sum may be unbounded below."
        else:
            note = (
                f"the minimum is at least {self._lower:.10g}, the best of {self._bound_count} dual bounds, which "
                f"took {self._dual.projection_count} projection steps."
            )
        return [*self.inner.describe(), f"Certificate: {note}"]


def _has_gap(assessment: Assessment) -> bool:
    return assessment.lower is not None and assessment.lower > -math.inf and not assessment.infeasibility


def _is_finite(assessment: Assessment) -> bool:
    """Return whether the step has not diverged, which the loop reports."""
    return math.isfinite(assessment.residual) and not math.isnan(assessment.objective or 0.0)
