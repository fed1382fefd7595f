"""Running plug-and-play. `tol` is the distance to the limit, relative to the limit's variation about its mean."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from resolvent.backend.arrays import Array, copy, get_epsilon, is_tensor
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.cpu.blas_threads import use_single_blas_thread
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.acceleration import wrap_iteration
from resolvent.fixedpoint.implicit import Linearisation, is_implicit
from resolvent.fixedpoint.iteration import Assessment
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.result import Checkpoint, Result
from resolvent.fixedpoint.stopping import DistanceError
from resolvent.operators.linear import find_unmatched
from resolvent.planning.plug_and_play.plan import PlugAndPlayPlan
from resolvent.planning.variable_spec import VariableSpec
from resolvent.schemes.plug_and_play import DenoiserTerm
from resolvent.schemes.scheme import Problem

if TYPE_CHECKING:
    from resolvent.planning.solver import Solver

# The defaults are looser than those of `solve`, because every step evaluates a network in single precision.
SOLVE_DEFAULTS: Mapping[str, Any] = {"tol": 1e-4, "max_iter": 2000}
# The run that computes the guide of an adaptive denoiser stops at this multiple of `tol`, or at this many steps.
_GUIDE_TOL_FACTOR = 8.0
_GUIDE_MAX_ITER = 300
# The distance estimate is doubled at this step, and inflated more before it.
_TRANSIENT_STEPS = 40


class _EquilibriumRule(DistanceError):
    """The relative distance to the equilibrium, allowing for the denoiser's precision."""

    def __init__(self, tol: float, plan: PlugAndPlayPlan) -> None:
        super().__init__(tol, 1e-3 * norm(plan.problem.x0), plan.contraction)
        self._plan = plan

    def _get_epsilon(self, assessment: Assessment) -> float:
        """Return the machine epsilon of the iterates or of the denoiser, whichever is larger."""
        like = self._plan.denoiser.like
        return get_epsilon(assessment.x) if like is None else max(get_epsilon(assessment.x), get_epsilon(like))

    def estimate_rounding_residual(self, assessment: Assessment) -> float:
        # Slowly converging components leave small residuals well above rounding, so the factor is lower than usual.
        return 30 * self._get_epsilon(assessment) * norm(assessment.x)

    def compute_distance_bound(self, assessment: Assessment) -> float | None:
        if not (self._contraction and (residual := self._plan.denoiser.facts.residual)):
            return None
        # The solution is the denoiser applied to a nonexpansive function of the state.
        rounding = 4 * self._get_epsilon(assessment) * norm(assessment.x)
        return (1 + residual.value) * (assessment.residual + rounding) / (1 - self._contraction.value)

    def estimate_distance(self, iteration: int, assessment: Assessment) -> float:
        # In the first steps the residual falls quickly although the slow components have hardly converged.
        distance = (1 + _TRANSIENT_STEPS / iteration) * super().estimate_distance(iteration, assessment)
        return distance + self._get_epsilon(assessment) * assessment.size

    def _find_stall_reason(self, iteration: int, assessment: Assessment) -> str | None:
        is_unproved = self._has_plateau and self._plan.basis is None and not self.is_at_rounding_level
        if is_unproved and self._residuals and assessment.residual >= self._residuals[len(self._residuals) // 2][1]:
            return "the steps have stopped shrinking"
        return super()._find_stall_reason(iteration, assessment)


def solve_plug_and_play(solver: "Solver", spec: VariableSpec, denoiser: DenoiserTerm, x0: Array) -> Result:
    """Find the equilibrium of `denoiser` and the other terms of `spec`."""
    if find_unmatched(node for term in spec.terms for node in term.operator.walk()) or spec.layout:
        raise ValueError("a denoiser requires one unknown, and operators with their true adjoints")
    problem = Problem(spec.terms, spec.get_initial_point(x0))
    initial_state = None
    unguided_apply = denoiser.apply
    plan = PlugAndPlayPlan(problem, denoiser, solver.method)
    notes = [
        f"Problem: find the equilibrium of {plan.data!r} and {denoiser!r} over an array of shape {spec.shape}.",
        f"Method: plug-and-play {plan.name}, {plan.reason}.",
    ]
    try:
        if denoiser.guided:
            guide_tol = _GUIDE_TOL_FACTOR * solver.tol
            guide_solver = replace(solver, tol=guide_tol, max_iter=_GUIDE_MAX_ITER, callback=None, monitor=None)
            guide_run = _run_plan(guide_solver, spec, plan, None, returns_denoiser_input=True)
            denoiser.apply = denoiser.guided(guide_run.last.x)
            initial_state = replace(guide_run.checkpoint, iterations=0)
            notes.append(
                f"A first run of {guide_run.total_steps} steps set the denoiser's strength at each pixel. "
                "It is fixed from then on, and the statements below apply to that fixed denoiser."
            )
        if solver.resume:
            initial_state = solver.resume.state
        run = _run_plan(solver, spec, plan, initial_state, returns_denoiser_input=False)
    finally:
        denoiser.apply = unguided_apply
        denoiser.last_evaluation = None
    assert isinstance(run.rule, _EquilibriumRule)
    bound = run.rule.compute_distance_bound(run.last) if run.history else None
    run.last.x = spec.convert_to_output(copy(run.last.x))
    return replace(run.build_result("fixed point" if plan.basis else "none", [*notes, *plan.notes]), error_bound=bound)


def _run_plan(
    solver: "Solver",
    spec: VariableSpec,
    plan: PlugAndPlayPlan,
    initial_state: Checkpoint | None,
    returns_denoiser_input: bool,
) -> Run:
    x0 = plan.problem.x0
    iteration = plan.create_iteration(returns_denoiser_input)
    needs_implicit_gradient = spec.is_tracked and is_implicit(solver.gradient) and is_tensor(x0)
    # After Anderson's matrix products, BLAS threads would busy-wait on the cores that the network needs next.
    blas_limit = nullcontext() if plan.denoiser.like is None or x0.ndim < 2 else use_single_blas_thread()
    with disable_gradients() if needs_implicit_gradient else nullcontext(), blas_limit:
        wrapped = wrap_iteration(iteration, solver.relaxation, solver.acceleration, x0)
        run = Run.create(wrapped, _EquilibriumRule(solver.tol, plan), x0, initial_state)
        run.monitor = solver.monitor
        run.take_steps(solver.max_iter, solver.wrap_callback(spec), solver.progress)
    if needs_implicit_gradient and run.history:
        # A new plan is needed, because the first caches products of the data that autograd did not record.
        recorded = PlugAndPlayPlan(plan.problem, plan.denoiser, plan.method).create_iteration(returns_denoiser_input)
        recorded.restore_parameters(iteration.parameters)
        run.last.x = Linearisation(recorded, run.state, x0).attach_gradient(run.last.x, solver.tol)
    return run
