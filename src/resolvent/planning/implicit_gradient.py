"""The implicit gradient of `solve`. The run is not recorded; autograd differentiates one step at its fixed point.

The method that ran may have no step that autograd can trace. In that case a differentiable method is selected here,
and a short run from the solution finds that method's state.
"""

import math
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from resolvent.backend.arrays import get_epsilon, sample_normal_like
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.bounds import Bound
from resolvent.fixedpoint.implicit import Linearisation
from resolvent.fixedpoint.iteration import Iteration, State
from resolvent.fixedpoint.result import Result
from resolvent.functions.function import Function
from resolvent.mismatch.forward_backward import Preconditioned
from resolvent.mismatch.plan import MismatchPlan
from resolvent.operators.linear import find_unmatched
from resolvent.operators.norms import compute_max_ritz_value, iterate_lanczos
from resolvent.planning.planner import create_plan, resolve_scheme
from resolvent.planning.variable_spec import VariableSpec, as_initial_point
from resolvent.schemes.admm.scheme import ADMM
from resolvent.schemes.forward_backward import ProximalGradient
from resolvent.schemes.primal_dual.chambolle_pock import ChambollePock
from resolvent.schemes.primal_dual.condat_vu import CondatVu, CondatVuIteration
from resolvent.schemes.scheme import Problem, Scheme, UnsuitableError

if TYPE_CHECKING:
    from resolvent.planning.solver import Solver


def solve_with_gradient(solver: "Solver", function: Function, spec: VariableSpec) -> Result:
    """Minimise `function` without recording, and attach the implicit gradient to the solution."""
    with disable_gradients():
        result = solver.minimise_objective(function)
    if result.interrupted:
        return result
    x = as_initial_point(function, result.x)
    problem = Problem(spec.terms, spec.get_initial_point(x))
    operators = (node for term in spec.terms for node in term.operator.walk())
    if find_unmatched(operators) or isinstance(solver.method, Preconditioned):
        iteration = MismatchPlan(problem, None if solver.method == "auto" else resolve_scheme(solver.method)).iteration
        iteration.restore_parameters(result.state.parameters)
        state = result.state.arrays
        tol = solver.tol
    else:
        iteration, state = _find_differentiable_fixed_point(solver, function, problem, result)
        # A relative objective error of tol corresponds to a relative distance of about √tol.
        tol = 0.3 * math.sqrt(solver.tol)
    linearisation = Linearisation(iteration, state, spec.compute_template)
    has_moved = norm(linearisation.solution - problem.x0) > max(30 * tol, 1e3 * get_epsilon(x)) * norm(x)
    if has_moved and result.converged and not problem.is_convex:
        raise ValueError(
            f"the point that {result.method} found is not a fixed point of {iteration.name}, so it has no implicit "
            f"gradient. Use method={iteration.name!r}"
        )
    return replace(result, x=spec.convert_to_output(linearisation.attach_gradient(x, tol, solver.max_iter)))


def _find_differentiable_fixed_point(
    solver: "Solver", function: Function, problem: Problem, result: Result
) -> tuple[Iteration, State]:
    """Return a stationary iteration with exact steps, and its state at the solution in `result`."""
    if result.method != "admm" and problem.splitting.smooth and not problem.splitting.composite:
        return _create_forward_backward(problem, result), (problem.x0,)
    scheme, iteration = _select_splitting_method(problem)
    shapes = [array.shape for array in iteration.create_initial_state()]
    can_resume = result.state.method == iteration.name and shapes == [array.shape for array in result.state.arrays]
    resumed = result if can_resume else None
    with disable_gradients():
        state_solver = type(solver)(method=scheme, tol=solver.tol, x0=result.x, real=solver.real, resume=resumed)
        final_state = replace(state_solver, max_iter=solver.max_iter).minimise_objective(function).state
    if isinstance(iteration, CondatVuIteration) and not iteration.smooth.known_bound:
        iteration.nu = _estimate_curvature(problem)
    iteration.restore_parameters(final_state.parameters)
    return iteration, final_state.arrays


def _select_splitting_method(problem: Problem) -> tuple[Scheme, Iteration]:
    for scheme in ADMM(), ChambollePock(accelerate=False), CondatVu():
        try:
            return scheme, create_plan(problem, scheme, 0.0).iteration
        except UnsuitableError:
            continue
    raise ValueError(
        "no method with a fixed step supports this objective, so it has no implicit gradient; use gradient='unrolled'"
    )


def _create_forward_backward(problem: Problem, result: Result) -> Iteration:
    splitting = problem.splitting
    assert splitting.smooth is not None
    lipschitz = splitting.smooth.lipschitz(problem.x0)
    nu = (lipschitz.value if lipschitz else _estimate_curvature(problem)) or 1 / problem.estimate_default_step()
    if splitting.simple and not splitting.simple.convex:
        # A step longer than the run's might reach a different stationary point.
        rho = splitting.simple.weak_convexity
        if result.method in ("forward-backward", "fista"):
            nu = max(nu, 1 / result.state.parameters[0])
        else:
            nu = max(nu, 2 * rho if rho < math.inf else 10 * nu)
    return ProximalGradient("forward-backward", problem, splitting, 1 / nu, Bound(nu, "estimated"))


def _estimate_curvature(problem: Problem) -> float:
    """Estimate the largest eigenvalue of the smooth part's Hessian at the solution, with a margin of 10 %."""
    smooth = problem.splitting.smooth
    x = problem.x0
    assert smooth is not None
    with disable_gradients():
        *_, tridiagonal = islice(iterate_lanczos(smooth._create_hessian_product(x), sample_normal_like(x.shape, x)), 10)
    return 1.1 * compute_max_ritz_value(*tridiagonal)
