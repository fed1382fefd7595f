"""Checking the end of a first-order run against the interior-point method."""

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from resolvent.backend.arrays import convert_like
from resolvent.backend.autograd import disable_gradients
from resolvent.fixedpoint.iteration import Assessment
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.functions.prox_solvers.splitting import as_function
from resolvent.operators.matrix import Matrix
from resolvent.planning.refinement.conic_terms import has_conic_form
from resolvent.planning.refinement.iteration import METHOD_NAME, Refinement, refine_solution
from resolvent.planning.refinement.policy import SMALL_SIZE, estimate_refinement_seconds, is_estimate_unreliable
from resolvent.planning.selection.cost_model import estimate_step_seconds
from resolvent.schemes.scheme import Problem

if TYPE_CHECKING:
    from resolvent.planning.solver import Solver

# The first-order method runs for this multiple of the interior-point method's time before that takes over.
_TAKEOVER_TIME_RATIO = 3.0


class Verifier:
    """Runs the interior-point method at most once for a solve, and applies its findings to the run.

    With ``method="auto"`` its solution replaces that of the run. Any other method only receives its lower bound, and
    continues until that proves its own accuracy.
    """

    def __init__(self, problem: Problem, solver: "Solver", is_single: bool) -> None:
        self._problem = problem
        self._solver = solver
        self._is_single = is_single
        self._may_replace = (solver.method == "auto" and not solver.has_custom_wrappers) or bool(solver.certify)
        self._has_run = False
        self.lower_bound: float | None = None
        self.method_name: str | None = None
        """The name of the interior-point method, if it succeeded where the run had not."""
        self.notes: list[str] = []

    @cached_property
    def is_constant(self) -> bool:
        """Whether autograd follows nothing in the problem."""
        return not (self._problem.is_unrolled or any(as_function(term).is_learned for term in self._problem.terms))

    @cached_property
    def _equivalent_steps(self) -> float | None:
        """The time of the interior-point method in first-order steps, or None if it does not apply."""
        problem = self._problem
        needs_accuracy = self._solver.tol > 0 and not self._solver.is_trial
        seconds = estimate_refinement_seconds(problem) if problem.is_convex and needs_accuracy else None
        if seconds is None or problem.is_unrolled or not has_conic_form(problem.terms):
            return None
        operators = [node for term in problem.terms for node in term.operator.walk()]
        has_matrix = any(isinstance(operator, Matrix) for operator in operators)
        accepts_numpy = all(operator.input_template is None for operator in operators)
        if not accepts_numpy or not (has_matrix or problem.size <= SMALL_SIZE):
            return None
        return seconds / estimate_step_seconds(problem)

    @cached_property
    def _is_estimate_unreliable(self) -> bool:
        return is_estimate_unreliable(self._problem)

    @property
    def will_certify(self) -> bool:
        return self._equivalent_steps is not None and not self._has_run

    def get_takeover_step(self, total_steps: int) -> float:
        """Return the step at which the interior-point method takes over from a run that has not converged."""
        if not (self._may_replace and self.will_certify):
            return math.inf
        return max(math.ceil(_TAKEOVER_TIME_RATIO * (self._equivalent_steps or 0.0)), total_steps + 1)

    def _is_needed(self, run: Run, has_steps_left: bool) -> bool:
        if run.status == "converged" and run.rule.compute_gap(run.last) is not None:
            return False
        if not self.will_certify:
            return False
        if run.status == "converged":
            is_cheap = self._problem.size <= SMALL_SIZE and (self._equivalent_steps or 0.0) <= run.total_steps
            is_requested = is_cheap and self._may_replace if self._solver.certify is None else self._solver.certify
            return is_requested or (run.last.lower is None and self._is_estimate_unreliable)
        is_due = has_steps_left and run.total_steps >= self.get_takeover_step(0)
        return self._may_replace and (
            run.status in ("stalled", "diverged") or (run.status == "max_iter_reached" and is_due)
        )

    def verify_run(self, run: Run, rule: ObjectiveError, has_steps_left: bool) -> bool:
        """Update the status of `run` if a verification is needed. Return whether its result is then final."""
        if not self._is_needed(run, has_steps_left):
            return False
        self._has_run = True
        try:
            with disable_gradients():
                refinement = refine_solution(self._problem, run.last.x, rule, self._is_single)
        except KeyboardInterrupt:
            if run.monitor is None:
                raise
            run.monitor.interrupted = True
            run.status = "interrupted"
            return False
        if not (refinement.best and refinement.gap <= rule.tol):
            return self._handle_failure(run, rule, refinement)
        if not self._may_replace:
            return self._resume_with_bound(run, rule, refinement)
        has_converged = run.status == "converged"
        self.method_name = None if has_converged else METHOD_NAME
        action = "certified and refined the solution" if has_converged else "took over"
        self.notes = [f"After step {run.total_steps}, {refinement.step_count} interior-point steps {action}."]
        _replace_solution(run, rule, refinement.best)
        run.status = "converged"
        return True

    def _resume_with_bound(self, run: Run, rule: ObjectiveError, refinement: Refinement) -> bool:
        """Judge the run's own iterates by the lower bound from now on. The result is not final."""
        self.lower_bound = rule.known_lower_bound = refinement.lower_bound
        if run.status == "converged":
            run.error = max(rule.compute_error(run.steps, run.last), refinement.initial_infeasibility)
            run.status = "converged" if run.error <= rule.tol else "max_iter_reached"
        return False

    def _handle_failure(self, run: Run, rule: ObjectiveError, refinement: Refinement) -> bool:
        """Let the run go on if nothing contradicts it. Otherwise end it as not converged, with the cause."""
        best, objective = refinement.best, run.last.objective or 0.0
        if best is None and refinement.initial_infeasibility <= rule.tol and refinement.lower_bound is not None:
            return self._resume_with_bound(run, rule, refinement)
        if best is None:
            run.status, run.error = "stalled", math.inf
            rule.stall_reason = "an interior-point method found no feasible point, so the problem may be infeasible"
            run.last = replace(run.last, infeasibility=max(run.last.infeasibility, refinement.initial_infeasibility))
            return True
        is_beaten = (best.objective or 0.0) < objective - rule.tol * max(abs(objective), rule.floor)
        if not (is_beaten or self._is_estimate_unreliable):
            return False
        if refinement.lower_bound is None:
            run.status, run.error = "stalled", math.inf
            rule.stall_reason = "an interior-point method found no lower bound, so the problem may be unbounded"
            return True
        is_worse = refinement.initial_infeasibility <= rule.tol and objective < (best.objective or 0.0)
        if not self._may_replace or (is_worse and run.status != "diverged" and not self._is_single):
            return self._resume_with_bound(run, rule, refinement)
        run.status = "precision_limited" if self._is_single else "stalled"
        rule.stall_reason = "rounding errors stopped all progress"
        self.method_name = METHOD_NAME
        _replace_solution(run, rule, best)
        return True


def _replace_solution(run: Run, rule: ObjectiveError, assessment: Assessment) -> None:
    run.error = rule.compute_error(run.steps, assessment)
    run.last = replace(assessment, x=convert_like(assessment.x, run.last.x))
