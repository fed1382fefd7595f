"""One minimisation: the planned method, its successors, and the verification of the result."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from resolvent.backend.arrays import cast, convert_like, copy, is_double
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.validation import as_count
from resolvent.certificates.iteration import add_certificate
from resolvent.fixedpoint.acceleration import wrap_iteration
from resolvent.fixedpoint.bounds import get_provenance, get_weakest_provenance
from resolvent.fixedpoint.iteration import Assessment
from resolvent.fixedpoint.loop import CannotResumeError, Run
from resolvent.fixedpoint.result import Checkpoint, Result
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.planning.accuracy.equilibration import RescaledIteration, find_equilibration, rescale_problem
from resolvent.planning.accuracy.postprocessing import has_several_structured_terms, restore_structure
from resolvent.planning.accuracy.precision import reassess_in_double
from resolvent.planning.accuracy.stopping_rule import create_objective_rule
from resolvent.planning.convexity import certify_convexity, classify_solution
from resolvent.planning.planner import SCHEMES, create_plan
from resolvent.planning.refinement.verification import Verifier
from resolvent.planning.selection.plan import Plan
from resolvent.planning.variable_spec import VariableSpec
from resolvent.schemes.scheme import Problem, Scheme, UnsuitableError
from resolvent.schemes.working_set.iteration import WorkingSetIteration

if TYPE_CHECKING:
    from resolvent.planning.solver import Solver

# If postprocessing or rounding takes a solution out of `tol`, the run continues with its tolerance divided by this.
_TIGHTENING_FACTOR = 4.0
_MAX_TIGHTENINGS = 4
_NO_FEASIBLE_PAIR = "No duality gap was obtained, because the run ended without a feasible primal and dual point."


class Minimisation:
    """The state of one call of `solve` on a sum that has an objective."""

    _run: Run
    _rule: ObjectiveError

    def __init__(self, solver: "Solver", spec: VariableSpec, problem: Problem, start_time: float) -> None:
        self._solver = solver
        self._spec = spec
        self._problem = problem
        self._convexity = certify_convexity(problem)
        self._verifier = Verifier(problem, solver, is_single=not is_double(spec.output_template))
        self._tightenings = 0
        checkpoint = solver.resume.state if solver.resume else None
        self._plan = self._create_plan(checkpoint)
        self.notes = describe_problem(spec, self._plan.iteration.name, self._plan.reason)
        self._start_run(checkpoint, solver.resume.iterations if solver.resume else 0)
        self._run.start_time = start_time
        self._end_step = self._run.total_steps + as_count(solver.max_iter, "max_iter")

    def compute_result(self) -> Result:
        """Iterate until the result is final, and return it."""
        callback = self._solver.wrap_callback(self._spec)
        while True:
            limits = [self._end_step, self._fallback_step, self._verifier.get_takeover_step(self._run.total_steps)]
            self._run.take_steps(int(min(limits)) - self._run.total_steps, callback, self._solver.progress)
            if not self._prepare_continuation():
                return self._build_result()

    def _prepare_continuation(self) -> bool:
        """Examine the end of a stretch of steps. Return whether more steps follow."""
        run = self._run
        has_steps_left = run.total_steps < self._end_step
        is_single = not is_double(self._spec.compute_template)
        is_stalled = run.status == "stalled" and run.rule.is_at_rounding_level
        if is_stalled and is_single and has_steps_left:
            self._restart_in_double()
            return True
        if self._verifier.verify_run(run, self._rule, has_steps_left):
            self.notes += self._verifier.notes
            return False
        if run.status == "max_iter_reached" and has_steps_left:
            if run.total_steps >= self._fallback_step:
                self._start_fallback()
            return True
        if self._solver.is_trial:
            return False
        is_converged = run.status == "converged"
        error = run.error
        self._finalise_solution()
        if not is_converged or run.status == "converged" or not has_steps_left:
            return False
        if is_single:
            self._restart_in_double()
            return True
        if run.status == "precision_limited" and run.error - error >= self._solver.tol:
            return False
        self._tightenings += 1
        self._rule.tol = run.iteration.tol = self._solver.tol / _TIGHTENING_FACTOR**self._tightenings
        return self._tightenings <= _MAX_TIGHTENINGS

    def _finalise_solution(self) -> None:
        """Replace the last assessment by that of the point that is returned, and test its accuracy again."""
        run, solver = self._run, self._solver
        original = run.last
        needs_structure = solver.method != "auto" or has_several_structured_terms(self._problem.terms)
        # A tightened run may end early with an error that is within the user's `tol`.
        is_accurate = run.status == "converged" or (self._tightenings > 0 and run.error <= solver.tol)
        if is_accurate and needs_structure and self._problem.is_convex and not self._problem.is_unrolled:
            with disable_gradients():
                run.last = self._restore_structure(run.last)
        if not is_double(self._spec.output_template):
            run.last = reassess_in_double(self._problem, run.last)
        self._rule.tol = solver.tol
        if run.last is not original:
            run.error = self._rule.compute_error(run.steps, run.last)
        if is_accurate and run.error <= solver.tol:
            run.status = "converged"
        elif is_accurate:
            run.status = "stalled" if is_double(self._spec.output_template) else "precision_limited"
            self._rule.stall_reason = "projecting x onto the domains of its terms loses accuracy"

    def _restore_structure(self, assessment: Assessment) -> Assessment:
        if self._scales is None:
            return restore_structure(self._problem, assessment, self._solver.tol)
        scales = convert_like(self._scales, assessment.x.real)
        rescaled = replace(assessment, x=assessment.x / scales)
        restored = restore_structure(self._iterated_problem, rescaled, self._solver.tol)
        return assessment if restored is rescaled else replace(restored, x=restored.x * scales)

    def _restart_in_double(self) -> None:
        run = self._run
        self._spec = replace(self._spec, compute_template=cast(self._spec.compute_template, double=True))
        self._problem = Problem(self._spec.terms, self._spec.get_initial_point(run.last.x))
        self._plan = self._create_plan(run.checkpoint)
        self.notes.append(f"Single precision stalled at step {run.total_steps}, so the run went on in double.")
        self._replace_run(run.checkpoint)

    def _start_fallback(self) -> None:
        assert self._plan.fallback is not None
        self._problem = Problem(self._spec.terms, self._run.last.x)
        self._iterated_problem = self._problem if self._scales is None else rescale_problem(self._problem, self._scales)
        self._plan = self._plan.fallback(self._iterated_problem)
        name, reason = self._plan.iteration.name, self._plan.reason
        self.notes.append(f"After {self._run.total_steps} steps {name} took over, {reason}.")
        self._replace_run(None)

    def _create_plan(self, checkpoint: Checkpoint | None) -> Plan:
        """Return the plan, for the equilibrated problem if that differs and the method can take it."""
        self._scales: np.ndarray | None = None
        self._iterated_problem = self._problem
        plan = self._plan_problem(self._problem, checkpoint)
        # Working sets do not depend on units, and a user's step sizes or a gradient refer to the original ones.
        is_fixed = isinstance(self._solver.method, Scheme) or not self._verifier.is_constant
        if not (is_fixed or isinstance(plan.iteration, WorkingSetIteration)):
            scales = find_equilibration(self._problem)
            if scales is not None:
                rescaled = rescale_problem(self._problem, scales)
                try:
                    plan = self._plan_problem(rescaled, checkpoint)
                except UnsuitableError:
                    return plan
                self._scales, self._iterated_problem = scales, rescaled
        return plan

    def _plan_problem(self, problem: Problem, checkpoint: Checkpoint | None) -> Plan:
        """Return the plan. A resumed run keeps its method even where the planner would now start with another."""
        solver = self._solver
        plan = create_plan(problem, solver.method, solver.tol, not solver.has_custom_wrappers, solver.solve_convex)
        if checkpoint is None or solver.method != "auto" or checkpoint.method == plan.iteration.name:
            return plan
        if plan.fallback and (fallback := plan.fallback(problem)).iteration.name == checkpoint.method:
            return fallback
        if checkpoint.method not in SCHEMES:
            raise CannotResumeError(f"cannot resume {checkpoint.method} on this problem; pass x0=result.x instead")
        return replace(create_plan(problem, checkpoint.method, solver.tol), reason="as in the run that it resumes")

    def _start_run(self, checkpoint: Checkpoint | None, total_steps: int) -> None:
        """Create the run of the current plan, which continues the step count from `total_steps`."""
        solver, plan, problem = self._solver, self._plan, self._iterated_problem
        self._rule = create_objective_rule(
            solver.tol, self._spec, self._problem, plan.iteration, is_convex=self._convexity is not None
        )
        self._rule.known_lower_bound = self._verifier.lower_bound
        iteration = wrap_iteration(
            plan.iteration, solver.relaxation, solver.acceleration, problem.x0, problem.can_capture_graph
        )
        self._missing_gap_reason = None
        if (solver.certify or self._has_conflicting_units) and not self._verifier.will_certify:
            iteration, self._missing_gap_reason = add_certificate(iteration, problem)
        if self._scales is not None:
            iteration = RescaledIteration(iteration, self._scales)
        self._run = Run.create(iteration, self._rule, self._problem.x0, checkpoint)
        self._run.monitor = solver.monitor
        self._run.previous_steps = total_steps - self._run.steps
        self._fallback_step = total_steps + (plan.max_steps_before_fallback or math.inf)

    @property
    def _has_conflicting_units(self) -> bool:
        """Whether equilibration has put a term that couples the unknowns into unequal units.

        No scaling then suits all terms, and only a duality gap is reliable.
        """
        if self._scales is None or self._verifier.lower_bound is not None:
            return False
        return sum(not (term.is_direct and term.function.separable) for term in self._problem.terms) > 1

    def _replace_run(self, checkpoint: Checkpoint | None) -> None:
        previous = self._run
        self._start_run(checkpoint, previous.total_steps)
        self._run.start_time = previous.start_time
        self._run.history = previous.history

    def _build_result(self) -> Result:
        run, solver, spec = self._run, self._solver, self._spec
        self._rule.tol = solver.tol
        run.last.x = spec.convert_to_output(copy(run.last.x) if run.last.x is self._problem.x0 else run.last.x)
        provenances = [basis for term in spec.terms for basis in (term.function.basis, term.operator.basis)]
        if isinstance(solver.method, Scheme):
            provenances.append(get_provenance(solver.method))
        run.iteration.basis = get_weakest_provenance(run.iteration.basis, *provenances, self._convexity or "proved")
        kind, reasons = classify_solution(
            self._problem, self._convexity, run.last.objective, spec.compute_objective_floor, solver.tol
        )
        result = run.build_result(kind, [*self.notes, *reasons])
        if solver.certify and result.gap is None:
            result = replace(result, missing_gap_reason=self._missing_gap_reason or _NO_FEASIBLE_PAIR)
        return replace(result, method=self._verifier.method_name) if self._verifier.method_name else result


def describe_problem(spec: VariableSpec, method: str, reason: str) -> list[str]:
    """Return the first two notes of a result."""
    return [
        f"Problem: minimise {' + '.join(map(repr, spec.terms))} over an array of shape {spec.shape}.",
        f"Method: {method}, {reason}.",
    ]
