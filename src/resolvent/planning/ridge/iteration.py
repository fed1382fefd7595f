"""Preconditioned conjugate gradients for ½‖Ax − y‖² + (weight/2)‖x‖², with a bound on the objective error."""

import math
from dataclasses import replace

import numpy as np

from resolvent.backend.arrays import Array, cast, to_numpy
from resolvent.backend.scalars import defer_host_sync, select_where
from resolvent.backend.vectors import dot
from resolvent.fixedpoint.acceleration import wrap_iteration
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.linalg.conjugate_gradients import ConjugateGradientState, divide_or_zero
from resolvent.planning.ridge.orthogonal import OrthogonalIteration
from resolvent.planning.ridge.systems import RidgeSystem

# Refinement with a usable factor converges within these numbers of steps.
_MAX_REFINEMENT_STEPS = 20
_MAX_ORTHOGONAL_STEPS = 4


class _RidgeIteration(Iteration):
    """With a direct system, the initial point usually passes the first check; otherwise the steps refine it."""

    name = "conjugate-gradient"
    stationary = False

    def __init__(self, system: RidgeSystem, y: Array, weight: float) -> None:
        self._system = system
        self._y = y
        self._weight = weight
        self._residual: Array = None
        self._cg_state = ConjugateGradientState()
        self._max_curvature = 0.0
        self._best: Assessment | None = None
        if system.is_direct:
            self.name = "direct"
            self.first_check_step = 1
            self.assessment_cost = 0.0

    def create_initial_state(self) -> State:
        return (self._system.compute_initial_point(self._y, self._weight),)

    def step(self, z: State, assess: bool) -> Step:
        (x,) = z
        if self._residual is None:
            assessment = self._update_best(x)
            lower = assessment.lower
            if lower is not None and (assessment.objective or 0.0) - lower <= self.tol * lower:
                return z, assessment
        preconditioned_residual = self._system.apply_preconditioner(self._residual, self._weight)
        with defer_host_sync():
            direction = self._cg_state.update_direction(self._residual, preconditioned_residual)
            hessian_product = self._system.operator.normal(direction) + self._weight * direction
            curvature = dot(direction, hessian_product)
            rayleigh_quotient = divide_or_zero(curvature, dot(direction, direction))
            x, self._residual = self._cg_state.update_solution(x, self._residual, hessian_product, curvature)
        is_larger = rayleigh_quotient > self._max_curvature
        self._max_curvature = select_where(is_larger, rayleigh_quotient, self._max_curvature)
        return (x,), self._update_best(x) if assess else None

    def _update_best(self, x: Array) -> Assessment:
        """Assess `x`, and return the best assessment so far: at the rounding level, further steps can diverge."""
        assessment = self._assess_point(x)
        if self._best is None or _is_better(assessment, self._best):
            self._best = assessment
        return self._best

    def _assess_point(self, x: Array) -> Assessment:
        """Return the objective and its error at `x`, and recompute the residual of the system."""
        operator = self._system.operator
        weight = self._weight
        data_residual = self._y - operator(x)
        self._residual = operator.adjoint(data_residual) - weight * x
        objective = (dot(data_residual, data_residual) + weight * dot(x, x)) / 2
        squared_gradient = dot(self._residual, self._residual)
        self._max_curvature = float(self._max_curvature)
        error = squared_gradient / (2 * weight) if weight > 1e-14 * self._max_curvature else math.inf
        if error > self.tol * objective:
            error = min(error, self._system.bound_objective_error(self._residual, weight))
        if error < math.inf:
            return Assessment(x, objective=objective, lower=max(objective * (1 - 1e-15) - error, 0.0))
        # Without strong convexity there is no bound. The estimate assumes a condition number of A up to 1e6: after
        # scaling its columns to unit norm, if they are known.
        slack = squared_gradient and squared_gradient / max(1e-12 * self._max_curvature, 1e-300)
        if (diagonal := self._system.diagonal) is not None:
            squares = abs(to_numpy(self._residual)).reshape(len(diagonal), -1) ** 2
            curvatures = 1e-12 * diagonal + weight
            slack = float((squares / np.where(curvatures > 0, curvatures, np.inf)).sum())
        return Assessment(x, objective=objective, slack=slack)


def _is_better(candidate: Assessment, best: Assessment) -> bool:
    """Compare by the objective or, where rounding errors hide its difference, by the error bound."""
    objective = candidate.objective or 0.0
    best_objective = best.objective or 0.0
    if not math.isclose(objective, best_objective, rel_tol=1e-13):
        return objective < best_objective
    if candidate.lower is None or best.lower is None:
        return candidate.lower is not None or (best.lower is None and candidate.slack <= best.slack)
    return objective - candidate.lower <= best_objective - best.lower


def run_ridge(system: RidgeSystem, y: Array, weight: float, tol: float, max_iter: int) -> Run:
    """Minimise the objective to a relative error of `tol`, and return the finished run."""

    def run_iteration(iteration: Iteration, step_count: int) -> Run:
        rule = ObjectiveError(tol, 1e-10 * dot(y, y) / 2, never_negative=True)
        return Run.create(iteration, rule, y).take_steps(step_count)

    iteration = wrap_iteration(_RidgeIteration(system, y, weight), None, "none", y)
    run = run_iteration(iteration, min(max_iter, _MAX_REFINEMENT_STEPS) if system.can_materialise else max_iter)
    is_certified = run.status == "converged" and run.last.lower is not None
    if is_certified or not system.can_materialise or run.steps >= max_iter:
        return run
    orthogonal = OrthogonalIteration(system.materialise_matrix(), y, weight, run.last.x)
    final_run = run_iteration(orthogonal, min(max_iter - run.steps, _MAX_ORTHOGONAL_STEPS))
    final_run.previous_steps = run.steps
    if final_run.status == "max_iter_reached" and final_run.total_steps < max_iter:
        final_run.status = "stalled"
        final_run.rule.stall_reason = "rounding errors stopped all progress"
    return final_run


def round_run_to_float32(run: Run, system: RidgeSystem, y: Array, weight: float, tol: float) -> None:
    """Round the solution of `run` to single precision, and make its objective, error and status describe that."""
    exact = run.last
    x = cast(cast(exact.x, double=False), double=True)
    data_residual = y - system.operator(x)
    objective = (dot(data_residual, data_residual) + weight * dot(x, x)) / 2
    lower = None if exact.lower is None else min(exact.lower, objective * (1 - 1e-15))
    slack = exact.slack + max(objective - (exact.objective or 0.0), 0.0)
    run.last = replace(exact, x=x, objective=objective, lower=lower, slack=slack)
    run.rule.tol = tol
    run.error = run.rule.compute_error(run.steps, run.last)
    if run.error <= tol:
        run.status = "converged"
    elif run.status == "converged":
        run.status = "precision_limited"
