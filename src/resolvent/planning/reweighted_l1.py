"""Iteratively reweighted l1 minimisation, for concave penalties and for constraints on their level."""

import math
from collections.abc import Callable

from resolvent.backend.arrays import Array, clip, convert_like
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.iteration import Iteration, State, Step
from resolvent.fixedpoint.result import Result
from resolvent.functions.calculus.level_sets import AtMost
from resolvent.functions.calculus.scaling import split_weight
from resolvent.functions.calculus.sums import Sum
from resolvent.functions.function import Function, Term
from resolvent.functions.penalties.norms import L1
from resolvent.functions.profiles.profiled import Profiled, compute_surrogate_weight
from resolvent.functions.prox_solvers.splitting import as_function
from resolvent.schemes.scheme import Problem

type ConvexSolver = Callable[[Function, float, Array], Result]
"""`solve_convex(function, tol, x0)` minimises a convex function, and does not warn if it fails to converge."""

# The profile's derivative may be infinite at zero. This multiple of its typical value keeps an entry at zero as well.
_MAX_WEIGHT_RATIO = 100


def _find_nonsmooth_profile(function: Function) -> tuple[Profiled, float] | None:
    """Return the profile penalty in `function` or its level constraint, and its weight, if it is nonsmooth at zero."""
    weight, inner = split_weight(function.function if isinstance(function, AtMost) else function)
    return (inner, weight) if isinstance(inner, Profiled) and inner.profile.has_kink else None


def supports_reweighting(problem: Problem) -> bool:
    """Return whether every nonconvex term of `problem` can be majorised by a weighted l1 norm."""
    return all(term.function.convex or _find_nonsmooth_profile(term.function) for term in problem.terms)


class ReweightedL1Iteration(Iteration):
    """Majorisation-minimisation: every step minimises a convex upper bound that is tight at the current iterate.

    The objective therefore never increases. `solve_convex` solves the subproblems.
    """

    name = "tangents"
    stationary = False
    assessment_cost = 0.0
    first_check_step = 1

    def __init__(self, problem: Problem, solve_convex: ConvexSolver) -> None:
        problem.reject_unrolling(self.name)
        self._problem = problem
        self._solve_convex = solve_convex

    def create_initial_state(self) -> State:
        return (self._problem.x0,)

    def _build_majorant(self, term: Term, x: Array) -> Function:
        """Return `term` with its profile replaced by the tangent at `x`. A convex term is returned unchanged."""
        match = None if term.function.convex else _find_nonsmooth_profile(term.function)
        if match is None:
            return as_function(term)
        penalty, weight = match
        Lx = term.operator(x)
        derivatives = penalty.profile.slope(abs(Lx - penalty.y.to_match(Lx)))
        derivatives = clip(derivatives, upper=_MAX_WEIGHT_RATIO * compute_surrogate_weight(penalty.profile))
        tangent = L1(y=penalty.y.value, weights=penalty.weights.to_match(Lx) * derivatives)
        if not isinstance(term.function, AtMost):
            return as_function(Term(weight * tangent, term.operator))
        return AtMost(tangent, term.function.level / weight - penalty._value(Lx) + tangent._value(Lx)) @ term.operator

    def step(self, z: State, assess: bool) -> Step:
        (x,) = z
        majorant = Sum([self._build_majorant(term, x) for term in self._problem.terms])
        result = self._solve_convex(majorant, self.tol / 10, x)
        # Terms that store tensors return a tensor, even if the outer run operates on NumPy views.
        next_x = convert_like(result.x, x)
        previous = self._problem.objective.assess(x)
        assessment = self._problem.objective.assess(next_x)
        objective_change = abs((previous.objective or 0.0) - (assessment.objective or 0.0))
        assessment.slack = 3 * objective_change if result.converged else math.inf
        assessment.infeasibility = max(
            assessment.infeasibility, previous.infeasibility, 1e-3 * norm(next_x - x) / (norm(x) or 1.0)
        )
        return (next_x,), assessment

    def describe(self) -> list[str]:
        return ["Splitting: each step replaces the profile by its tangent, a weighted l1 norm, and solves that."]
