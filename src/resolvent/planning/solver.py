"""The options of a solve, and the dispatch to the kind of run that its sum needs."""

import math
import os
import time
from dataclasses import dataclass, replace

from resolvent.backend.arrays import Array, copy, detach_array
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import norm
from resolvent.certificates.iteration import explain_missing_gap
from resolvent.fixedpoint.acceleration import wrap_iteration
from resolvent.fixedpoint.fixed_point import DEFAULT_MAX_ITER
from resolvent.fixedpoint.implicit import GradientMode, is_implicit
from resolvent.fixedpoint.iteration import Acceleration
from resolvent.fixedpoint.loop import Callback, Run
from resolvent.fixedpoint.relaxation import Relaxation
from resolvent.fixedpoint.result import Result
from resolvent.fixedpoint.run_monitor import RunMonitor
from resolvent.fixedpoint.stopping import DistanceError
from resolvent.functions.function import Function
from resolvent.mismatch.forward_backward import Preconditioned, UnmatchedForwardBackward
from resolvent.mismatch.plan import MismatchPlan
from resolvent.operators.linear import find_unmatched
from resolvent.planning.implicit_gradient import solve_with_gradient
from resolvent.planning.minimisation import Minimisation, describe_problem
from resolvent.planning.planner import resolve_scheme
from resolvent.planning.plug_and_play.run import solve_plug_and_play
from resolvent.planning.variable_spec import VariableSpec, as_initial_point
from resolvent.schemes.plug_and_play import DenoiserTerm
from resolvent.schemes.scheme import Problem, Scheme


@dataclass(frozen=True)
class Solver:
    """The options of `solve`, and some that only the package's own callers set."""

    method: str | Scheme = "auto"
    tol: float = 1e-6
    max_iter: int = DEFAULT_MAX_ITER
    x0: Array = None
    real: bool = False
    certify: bool | None = None
    gradient: GradientMode = "implicit"
    relaxation: Relaxation | None = None
    acceleration: Acceleration = "auto"
    resume: Result | None = None
    callback: Callback | None = None
    progress: bool = False
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: float = 60.0
    monitor: RunMonitor | None = None
    """Handles Ctrl-C and checkpoints, for the run that the user waits for."""
    x0_is_from_data: bool = False
    """Whether `x0` was computed from the data, and so has the scale of the solution."""

    is_trial: bool = False
    """Whether the result only serves to select a parameter or an initial point, and so needs no verification."""

    @property
    def has_custom_wrappers(self) -> bool:
        """Whether the user set a relaxation or an acceleration, which only first-order methods take."""
        return self.relaxation not in (None, 1) or self.acceleration not in ("auto", "none")

    def minimise_objective(self, function: Function) -> Result:
        """Minimise `function`, without a warning if the run does not converge."""
        if not isinstance(function, Function):
            raise TypeError(f"solve takes a function or a sum of them, not {type(function).__name__}")
        if self.certify not in (None, True, False):
            raise TypeError(f"certify must be True, False or None, not {self.certify!r}")
        start_time = time.perf_counter()
        x0 = as_initial_point(function, self.x0)
        if x0 is None and self.resume is not None and function.shape is None:
            x0 = self.resume.x
        x0 = detach_array(x0) if is_implicit(self.gradient) else x0
        tol = as_positive(self.tol, "tol", or_zero=True)
        spec = VariableSpec.from_function(function, x0, tol, self.real, allow_unmatched=True)
        if denoisers := [term.function for term in spec.terms if isinstance(term.function, DenoiserTerm)]:
            return self._add_missing_gap_reason(solve_plug_and_play(self, spec, denoisers[0], x0), spec)
        if spec.is_tracked and is_implicit(self.gradient):
            return solve_with_gradient(self, function, spec)

        problem = Problem(spec.terms, spec.get_initial_point(x0))
        if not (x0 is None or self.x0_is_from_data or self.resume):
            with disable_gradients():
                problem.initial_distance = norm(problem.x0 - spec.get_initial_point(None))
        operators = (node for part in function.walk() for operator in part.operators for node in operator.walk())
        if find_unmatched(operators) or isinstance(self.method, Preconditioned):
            return self._add_missing_gap_reason(self._find_fixed_point(spec, problem), spec)

        needs_start = not problem.is_convex and x0 is None and not self.resume
        if surrogate := function.get_convex_surrogate() if needs_start else None:
            # From an arbitrary start, a nonconvex sum ends in a poor local minimum.
            with disable_gradients():
                start = (
                    Solver(tol=max(tol, 1e-3), max_iter=1000, real=self.real, is_trial=True)
                    .minimise_objective(surrogate)
                    .x
                )
            problem = Problem(spec.terms, spec.get_initial_point(as_initial_point(function, start)))
        minimisation = Minimisation(self, spec, problem, start_time)
        if surrogate:
            minimisation.notes.append(f"Start: the minimiser of the convex {surrogate!r}.")
        return minimisation.compute_result()

    @staticmethod
    def solve_convex(function: Function, tol: float, x0: Array) -> Result:
        """Solve a convex subproblem of a nonconvex method."""
        return Solver(tol=tol, x0=x0, certify=False).minimise_objective(function)

    def wrap_callback(self, spec: VariableSpec) -> Callback | None:
        """Return the callback, adapted to receive iterates in the form in which the solution is returned."""
        callback = self.callback
        return callback and (lambda snapshot: callback(replace(snapshot, x=spec.convert_to_output(snapshot.x))))

    def _add_missing_gap_reason(self, result: Result, spec: VariableSpec) -> Result:
        """Add to the result of a fixed-point search the reason why ``certify=True`` had no effect."""
        if not self.certify:
            return result
        reason = explain_missing_gap(spec.terms) or "No duality gap exists, because the preconditioner moves the limit."
        return replace(result, missing_gap_reason=reason)

    def _find_fixed_point(self, spec: VariableSpec, problem: Problem) -> Result:
        """Solve with an unmatched adjoint. There is no objective, so `tol` is the relative distance to the limit."""
        if not problem.is_convex:
            raise ValueError("an unmatched adjoint or preconditioner needs convex terms")
        plan = MismatchPlan(problem, None if self.method == "auto" else resolve_scheme(self.method))
        iteration = wrap_iteration(plan.iteration, self.relaxation, self.acceleration, problem.x0)
        # A primal-dual method measures its state in its own metric, whose first weight is that of x.
        is_euclidean = isinstance(plan.iteration, UnmatchedForwardBackward)
        weight = 1.0 if is_euclidean else (iteration.get_metric_weights() or [1.0])[0]
        rule = DistanceError(self.tol, 1e-3 * math.sqrt(weight) * norm(problem.x0))
        run = Run.create(iteration, rule, problem.x0, self.resume.state if self.resume else None)
        run.monitor = self.monitor
        run.take_steps(self.max_iter, self.wrap_callback(spec), self.progress)
        notes = describe_problem(spec, iteration.name, plan.reason)
        result = plan.build_result(run, run.last.x, spec.output_template, notes)
        return replace(result, x=spec.convert_to_output(copy(result.x)))
