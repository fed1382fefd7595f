"""The ordered rules of ``method="auto"``. The manual's table of methods is generated from `RULES`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from resolvent.functions.prox_solvers.accelerated_iteration import AcceleratedIteration
from resolvent.functions.prox_solvers.dual_iteration import DualIteration
from resolvent.linalg.cholesky import FactorisedLeastSquares
from resolvent.operators.diagonal import Identity
from resolvent.operators.filters.gradient import Gradient
from resolvent.planning.nonconvex import plan_nonconvex
from resolvent.planning.reweighted_l1 import ReweightedL1Iteration, supports_reweighting
from resolvent.planning.selection.cost_model import (
    SECONDS_PER_ENTRY,
    SECONDS_PER_OPERATION,
    SECONDS_PER_TERM,
    estimate_step_seconds,
)
from resolvent.planning.selection.plan import Plan, PlanRequest
from resolvent.planning.selection.tv1d_rewriting import use_direct_tv1d
from resolvent.schemes.admm.formulation import Formulation, build_factorised_formulation, build_spectral_formulation
from resolvent.schemes.admm.iteration import ADMMIteration
from resolvent.schemes.admm.scheme import ADMM
from resolvent.schemes.augmented_lagrangian import AugmentedLagrangianIteration
from resolvent.schemes.douglas_rachford import DouglasRachford, split_into_two_proxes
from resolvent.schemes.forward_backward import FISTA
from resolvent.schemes.newton.scheme import Newton, has_exact_steps
from resolvent.schemes.primal_dual.chambolle_pock import ChambollePock
from resolvent.schemes.primal_dual.condat_vu import CondatVu
from resolvent.schemes.primal_dual.fused_chambolle_pock import FusedChambollePock
from resolvent.schemes.scheme import SMALL_PROBLEM_SIZE, Problem
from resolvent.schemes.working_set.problem_matching import create_working_set_iteration

# With bounds alone about half of all columns stay in use, too many for working sets on a larger matrix.
_MAX_SIZE_FOR_BOUNDS_ONLY = 500
_MAX_TOL_FOR_LOW_RANK_NEWTON = 1e-8
_MIN_TOL_FOR_SMALL_FUSED_DENOISING = 1e-4
_MAX_SMALL_IMAGE_SIZE = 2000
# Up to this many unknowns a factorisation is preferred to transforms.
_MAX_SIZE_TO_FACTORISE_FIRST = 300
_TYPICAL_ADMM_STEPS = 100
_MAX_FUSED_STEPS = 3000
_MAX_MULTIPLIER_STEPS = 30
_MAX_NONCONVEX_ADMM_STEPS = 500
# Anderson acceleration makes about this many passes over the state in each step.
_ANDERSON_PASSES = 40


@dataclass(frozen=True)
class Rule:
    """A named condition on a sum, and the method for it."""

    name: str
    condition: str
    """Completes "The sum ...", in the manual."""
    method: str
    try_plan: Callable[[PlanRequest], Plan | None]
    """Returns None if the condition does not hold."""


def apply_rules(request: PlanRequest, rules: Sequence[Rule]) -> Plan:
    """Return the plan of the first rule whose condition holds."""
    return next(plan for rule in rules if (plan := rule.try_plan(request)))


def _plan_nonconvex_sum(request: PlanRequest) -> Plan | None:
    problem, solve_convex = request.problem, request.solve_convex
    if problem.is_convex:
        return None
    if not (solve_convex and problem.splitting.composite and supports_reweighting(problem)):
        return Plan(*plan_nonconvex(problem, None))

    def plan_reweighting(problem: Problem) -> Plan:
        iteration = ReweightedL1Iteration(problem, solve_convex)
        return Plan(iteration, "because ADMM may not converge on a profile with kinks")

    # Reweighting needs a feasible start, which the convex surrogate of a nonconvex constraint does not give.
    if problem.size <= SMALL_PROBLEM_SIZE and all(f.convex or not f.is_constraint for f, _ in problem.terms):
        return plan_reweighting(problem)
    return Plan(*plan_nonconvex(problem, None), _MAX_NONCONVEX_ADMM_STEPS, plan_reweighting)


def _plan_sparse_regression(request: PlanRequest) -> Plan | None:
    needs_l1 = request.problem.size > _MAX_SIZE_FOR_BOUNDS_ONLY
    if not (request.allows_newton and (iteration := create_working_set_iteration(request.problem, needs_l1))):
        return None
    return Plan(iteration, "because it is a regression on a matrix, whose solution uses few columns")


def _plan_basis_pursuit(request: PlanRequest) -> Plan | None:
    if not (request.allows_newton and (iteration := AugmentedLagrangianIteration.try_create(request.problem))):
        return None

    def plan_fallback(problem: Problem) -> Plan:
        return apply_rules(PlanRequest(problem, request.tol, allows_newton=False), RULES)

    reason = "because the sparsest solution of equations uses few columns"
    return Plan(iteration, reason, _MAX_MULTIPLIER_STEPS, plan_fallback)


def _plan_low_rank(request: PlanRequest) -> Plan | None:
    if not (request.allows_newton and request.tol <= _MAX_TOL_FOR_LOW_RANK_NEWTON and has_exact_steps(request.problem)):
        return None
    reason = "because the tolerance is tight and exact steps at a fixed rank are cheap"
    return Plan(Newton().create_iteration(request.problem), reason)


def _plan_gradient_only_term(request: PlanRequest) -> Plan | None:
    problem = request.problem
    if all(term.function.has_prox for term in problem.terms):
        return None
    if problem.splitting.composite:
        reason = "because one term offers only its gradient and another has an operator"
        return Plan(CondatVu().create_iteration(problem), reason)
    return Plan(FISTA().create_iteration(problem), "because a term offers only its gradient")


def _plan_single_prox(request: PlanRequest) -> Plan | None:
    splitting = request.strongly_convex_splitting
    if splitting is None or splitting.composite:
        return None
    iteration = DualIteration(splitting, request.direct_problem.objective, request.problem.x0)
    return Plan(iteration, "because the whole sum has a direct prox")


def _plan_fused_denoising(request: PlanRequest) -> Plan | None:
    splitting, problem = request.strongly_convex_splitting, request.direct_problem
    if splitting is None or (problem.size <= SMALL_PROBLEM_SIZE and request.tol < _MIN_TOL_FOR_SMALL_FUSED_DENOISING):
        return None
    iteration = AcceleratedIteration(splitting, problem.objective, problem.x0)
    reason = "because the sum is strongly convex and a whole step is one compiled pass"
    return Plan(iteration, reason) if iteration.fused else None


def _plan_two_proxes(request: PlanRequest) -> Plan | None:
    problem = request.direct_problem
    if not all(part is None or part.has_prox for part in split_into_two_proxes(problem)):
        return None
    plan = Plan(DouglasRachford().create_iteration(problem), "because the sum is two direct proxes")
    return _add_acceleration(problem, plan)


def _plan_fused_total_variation(request: PlanRequest) -> Plan | None:
    if request.problem.size <= _MAX_SMALL_IMAGE_SIZE or request.strongly_convex_splitting:
        return None
    if not (iteration := FusedChambollePock.try_create(request.problem)):
        return None

    def plan_fallback(problem: Problem) -> Plan:
        # Local steps fill wide regions of missing pixels slowly.
        return Plan(ADMM().create_iteration(problem), "because its transforms reach across wide holes")

    return Plan(iteration, "because a whole step is one compiled pass", _MAX_FUSED_STEPS, plan_fallback)


def _plan_nonsmooth_image(request: PlanRequest) -> Plan | None:
    problem = request.problem
    if problem.size <= _MAX_SMALL_IMAGE_SIZE or problem.x0.ndim == 1:
        return None
    if any(f.has_grad or not isinstance(operator, Identity | Gradient) for f, operator in problem.terms):
        return None
    reason = "because without a smooth term transforms cost more than they save"
    return Plan(ChambollePock().create_iteration(problem), reason)


def _plan_large_transforms(request: PlanRequest) -> Plan | None:
    return _plan_transforms(request) if request.problem.size > _MAX_SIZE_TO_FACTORISE_FIRST else None


def _plan_small_transforms(request: PlanRequest) -> Plan | None:
    return _plan_transforms(request) if request.problem.size <= _MAX_SIZE_TO_FACTORISE_FIRST else None


def _plan_transforms(request: PlanRequest) -> Plan | None:
    formulation = build_spectral_formulation(request.problem)
    return _create_admm_plan(request.problem, formulation) if formulation else None


def _plan_factorisation(request: PlanRequest) -> Plan | None:
    problem = request.direct_problem
    formulation = build_factorised_formulation(problem)
    if not (formulation and isinstance(formulation.system, FactorisedLeastSquares)):
        return None
    operations, entries = formulation.system.estimate_cost()
    step_seconds = estimate_step_seconds(problem)
    admm_step_seconds = SECONDS_PER_ENTRY * entries + step_seconds
    equivalent_steps = int(
        (SECONDS_PER_OPERATION * operations + _TYPICAL_ADMM_STEPS * admm_step_seconds) / step_seconds
    )
    if equivalent_steps < 2 * _TYPICAL_ADMM_STEPS:
        return _create_admm_plan(problem, formulation)

    def plan_fallback(problem: Problem) -> Plan:
        problem = use_direct_tv1d(problem)
        formulation = build_factorised_formulation(problem)
        assert formulation is not None
        return _create_admm_plan(problem, formulation)

    # Matrix-free steps often converge before ADMM would, so they run first for as long as ADMM would take.
    matrix_free = apply_rules(request, _MATRIX_FREE_RULES)
    return Plan(matrix_free.iteration, matrix_free.reason, equivalent_steps, plan_fallback)


def _plan_strongly_convex(request: PlanRequest) -> Plan | None:
    problem = request.direct_problem
    if not (splitting := request.strongly_convex_splitting):
        return None
    return Plan(AcceleratedIteration(splitting, problem.objective, problem.x0), "because the sum is strongly convex")


def _plan_smooth_plus_prox(request: PlanRequest) -> Plan | None:
    problem = request.direct_problem
    if not problem.splitting.smooth or problem.splitting.composite:
        return None
    return Plan(FISTA().create_iteration(problem), "because the sum is a smooth part plus a direct prox")


def _plan_general_sum(request: PlanRequest) -> Plan:
    problem = request.direct_problem
    reason = "because it needs only the operators, their adjoints and the proxes"
    return _add_acceleration(problem, Plan(ChambollePock().create_iteration(problem), reason))


def _create_admm_plan(problem: Problem, formulation: Formulation) -> Plan:
    plan = Plan(ADMMIteration(problem, formulation), "because the operators allow an exact x-step")
    return _add_acceleration(problem, plan)


def _add_acceleration(problem: Problem, plan: Plan) -> Plan:
    """Prefer Anderson acceleration where it costs little compared with a step."""
    state_size = sum(math.prod(term.operator.output_shape) for term in problem.terms)
    step_seconds = estimate_step_seconds(problem)
    is_cheap = (
        state_size <= SMALL_PROBLEM_SIZE // 2 or _ANDERSON_PASSES * SECONDS_PER_ENTRY * state_size < 0.3 * step_seconds
    )
    if is_cheap and not problem.is_unrolled:
        plan.iteration.preferred_acceleration = "anderson"
        # It helps only in the slow final phase of a long run, and doubles the cost of the cheapest steps.
        has_cheapest_steps = step_seconds < 4 * SECONDS_PER_TERM and len(plan.iteration.get_metric_weights() or ()) == 1
        plan.iteration.acceleration_delay = 500 if has_cheapest_steps else 50
    return plan


_MATRIX_FREE_RULES = (
    Rule(
        "strongly convex",
        "has a `SquaredL2` of the unknown itself",
        "accelerated Chambolle-Pock",
        _plan_strongly_convex,
    ),
    Rule("smooth plus prox", "is a smooth part plus a direct prox", "FISTA", _plan_smooth_plus_prox),
    Rule("general", "is anything else", "Chambolle-Pock", _plan_general_sum),
)

RULES = (
    Rule(
        "nonconvex",
        "is not convex",
        "[monotone FISTA, ADMM or reweighted l1](robust.md#what-is-guaranteed)",
        _plan_nonconvex_sum,
    ),
    Rule(
        "sparse regression",
        "is least squares or a logistic loss of a real matrix, with an l1 or group penalty, or with x ≥ 0 and at most "
        f"{_MAX_SIZE_FOR_BOUNDS_ONLY} unknowns",
        "[Newton's method on working sets](#newtons-method)",
        _plan_sparse_regression,
    ),
    Rule(
        "basis pursuit",
        "is an l1 or group norm, with or without x ≥ 0, subject to Ax = y for a wide real matrix",
        f"the method of multipliers, whose steps are sparse regressions; after {_MAX_MULTIPLIER_STEPS} steps a later "
        "rule takes over",
        _plan_basis_pursuit,
    ),
    Rule(
        "low rank",
        "is least squares plus a nuclear norm, with at most 400 unknowns and `tol` of at most "
        f"{_MAX_TOL_FOR_LOW_RANK_NEWTON:g}",
        "Newton's method",
        _plan_low_rank,
    ),
    Rule(
        "gradient only",
        "has a term with a gradient but no prox",
        "FISTA; Condat-Vũ if another term needs a dual variable",
        _plan_gradient_only_term,
    ),
    Rule("one prox", "has one direct prox, as 1-D TV denoising does", "that prox", _plan_single_prox),
    Rule(
        "fused denoising",
        f"is TV denoising, with over {SMALL_PROBLEM_SIZE} pixels or `tol` of at least "
        f"{_MIN_TOL_FOR_SMALL_FUSED_DENOISING:g}",
        "accelerated Chambolle-Pock, one compiled pass per step",
        _plan_fused_denoising,
    ),
    Rule("two proxes", "is two direct proxes", "Douglas-Rachford", _plan_two_proxes),
    Rule(
        "fused total variation",
        f"is total variation with missing pixels or an l1 loss, on over {_MAX_SMALL_IMAGE_SIZE} pixels",
        f"Chambolle-Pock, one compiled pass per step; ADMM takes over after {_MAX_FUSED_STEPS} steps",
        _plan_fused_total_variation,
    ),
    Rule(
        "nonsmooth image",
        f"is over {_MAX_SMALL_IMAGE_SIZE} pixels with gradients as the only operators and no smooth term",
        "Chambolle-Pock",
        _plan_nonsmooth_image,
    ),
    Rule(
        "transforms",
        f"has only convolutions and gradients as operators and over {_MAX_SIZE_TO_FACTORISE_FIRST} unknowns; or has a "
        "projector, a NUFFT, or `Sense` with a term such as TV, and over 1000 unknowns",
        "ADMM by Fourier or cosine transforms; with a [linearised x-step](operators.md#how-solve-uses-them) in the "
        "second case",
        _plan_large_transforms,
    ),
    Rule(
        "factorisation",
        "has matrices with at most 5000 rows or columns, or with a narrow band",
        "ADMM by a Cholesky factorisation; if the factorisation is expensive, one of the last three rules runs first "
        "for about as long as ADMM would take",
        _plan_factorisation,
    ),
    Rule(
        "small transforms",
        "has only convolutions and gradients as operators",
        "ADMM by Fourier or cosine transforms",
        _plan_small_transforms,
    ),
    *_MATRIX_FREE_RULES,
)
