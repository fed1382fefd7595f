"""The planner's input and output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from resolvent.fixedpoint.iteration import Iteration
from resolvent.functions.prox_solvers.dual_iteration import find_strongly_convex_splitting
from resolvent.functions.prox_solvers.splitting import Splitting
from resolvent.planning.reweighted_l1 import ConvexSolver
from resolvent.planning.selection.tv1d_rewriting import use_direct_tv1d
from resolvent.schemes.scheme import Problem


@dataclass(frozen=True)
class Plan:
    iteration: Iteration
    reason: str
    max_steps_before_fallback: int | None = None
    """After this many steps without convergence, `fallback` takes over from the point reached."""
    fallback: Callable[[Problem], "Plan"] | None = None


@dataclass
class PlanRequest:
    """A problem to plan, with the analyses that several rules share."""

    problem: Problem
    tol: float
    allows_newton: bool = True
    """False if the user sets a relaxation or an acceleration, which Newton's method cannot take."""
    solve_convex: ConvexSolver | None = None

    @cached_property
    def direct_problem(self) -> Problem:
        """The problem with one-dimensional total variation as a direct prox."""
        return use_direct_tv1d(self.problem)

    @cached_property
    def strongly_convex_splitting(self) -> Splitting | None:
        return find_strongly_convex_splitting(self.direct_problem.terms, self.problem.x0)
