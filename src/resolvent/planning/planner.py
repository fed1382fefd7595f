"""Creating the plan for a named method, a scheme object or ``method="auto"``."""

from resolvent.backend.arrays import is_on_device
from resolvent.planning.nonconvex import plan_nonconvex
from resolvent.planning.reweighted_l1 import ConvexSolver
from resolvent.planning.selection.plan import Plan, PlanRequest
from resolvent.planning.selection.rules import RULES, apply_rules
from resolvent.planning.selection.tv1d_rewriting import use_direct_tv1d, use_tv1d_differences
from resolvent.schemes.admm.scheme import ADMM
from resolvent.schemes.douglas_rachford import DavisYin, DouglasRachford, PeacemanRachford
from resolvent.schemes.dual_forward_backward import DualForwardBackward
from resolvent.schemes.forward_backward import FISTA, ForwardBackward
from resolvent.schemes.gradient import GradientDescent, ProximalPoint
from resolvent.schemes.newton.scheme import Newton
from resolvent.schemes.primal_dual.chambolle_pock import ChambollePock
from resolvent.schemes.primal_dual.condat_vu import CondatVu
from resolvent.schemes.primal_dual.loris_verhoeven import LorisVerhoeven
from resolvent.schemes.scheme import Problem, Scheme
from resolvent.schemes.tseng import CombettesPesquet, Tseng

SCHEMES: dict[str, type[Scheme]] = {
    scheme.name: scheme
    for scheme in (
        *(GradientDescent, ProximalPoint, ForwardBackward, FISTA, Tseng, DualForwardBackward),
        *(DouglasRachford, PeacemanRachford, DavisYin, ADMM),
        *(ChambollePock, CondatVu, LorisVerhoeven, CombettesPesquet, Newton),
    )
}


def resolve_scheme(method: str | Scheme) -> Scheme:
    """Return the scheme object for a name, with self-tuned steps. A scheme object is returned unchanged."""
    if isinstance(method, Scheme):
        return method
    if method not in SCHEMES:
        raise ValueError(f"method must be a scheme object or one of auto, {', '.join(SCHEMES)}, not {method!r}")
    return SCHEMES[method]()


def create_plan(
    problem: Problem,
    method: str | Scheme,
    tol: float,
    allows_newton: bool = True,
    solve_convex: ConvexSolver | None = None,
) -> Plan:
    """Return the plan for `method`. See `PlanRequest` for the other parameters."""
    scheme = None if method == "auto" else resolve_scheme(method)
    if is_on_device(problem.x0) and not isinstance(scheme, Newton):
        problem = use_tv1d_differences(problem)
    if scheme is None:
        return apply_rules(PlanRequest(problem, tol, allows_newton, solve_convex), RULES)
    if not problem.is_convex:
        return Plan(*plan_nonconvex(problem, scheme))
    problem = use_direct_tv1d(problem) if isinstance(scheme, Newton) else problem
    return Plan(scheme.create_iteration(problem), "as asked")
