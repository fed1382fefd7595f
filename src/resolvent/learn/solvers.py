"""Solvers for one training problem along a sequence of alphas, each warm-started from the previous solution."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import ObjectiveError, compute_relative_error
from resolvent.functions.profiles.profile import Profile
from resolvent.learn.barrier.solver import BarrierProblem, can_use_barrier, estimate_barrier_cost, reduce_least_squares
from resolvent.learn.barrier.terms import BarrierTerm, GroupNormTerm, NonNegativeTerm
from resolvent.schemes.working_set.blocks import BlockPenalty, select_weights
from resolvent.schemes.working_set.concave import ConcaveIteration, compute_initial_derivatives
from resolvent.schemes.working_set.datafits import Datafit, QuadraticDatafit
from resolvent.schemes.working_set.gram_path import can_use_gram_path, solve_gram_path
from resolvent.schemes.working_set.iteration import WorkingSetIteration

# Relative errors are measured against at least this fraction of the objective at w = 0.
OBJECTIVE_FLOOR = 1e-10
_MAX_STEPS_BEFORE_FALLBACK = 60
# An estimate of the relative error is not checked by the barrier method if even its worst case is below this value.
_TRUSTED_ESTIMATE_ERROR = 1e-10


def estimate_gap(relative_error: float, objective: float, floor: float, is_reliable: bool) -> float:
    """Convert the error estimate of a run to a gap. Far from convergence, only the lower bound 0 is reliable."""
    return relative_error * max(objective, floor) if is_reliable or relative_error < 1e-8 else objective


class Solution(NamedTuple):
    features: np.ndarray
    """The indices of the features whose coefficients can be non-zero."""
    values: np.ndarray
    """Their coefficients, of shape (len(features), n_targets)."""
    intercept: np.ndarray
    objective: float
    gap: Any
    """The duality gap in the units of the objective; one per target if the targets are independent."""
    iterations: int
    failure: str | None
    """The warning message if the run did not converge."""

    @classmethod
    def from_run(
        cls, run: Run, floor: float, features: np.ndarray, values: np.ndarray, intercept: np.ndarray
    ) -> "Solution":
        """Create the solution of a run whose stopping rule has the objective floor `floor`."""
        objective = run.last.objective or 0.0
        is_converged = run.status == "converged"
        if run.last.lower is None:
            gap = estimate_gap(run.error, objective, floor, is_converged)
        else:
            gap = max(objective - run.last.lower, 0.0)
        failure = None if is_converged else run.describe_outcome()
        return cls(features, values, intercept, objective, gap, run.total_steps, failure)

    def compute_relative_gap(self, floor: float) -> float:
        """Return `gap` divided by the lower bound on the minimum, or by `floor` if that is larger."""
        return compute_relative_error(self.gap, max(self.objective - self.gap, floor))


def build_dense_solutions(
    datafit: QuadraticDatafit, coefs: np.ndarray, objectives: np.ndarray, gaps: np.ndarray, iterations: int
) -> list[Solution]:
    """Wrap converged coefficients of shape (n_alphas, n_features, n_targets)."""
    features = np.arange(datafit.design.n_features)
    rows = zip(coefs, datafit.compute_intercept(coefs), objectives.tolist(), gaps.tolist())
    return [Solution(features, *row, iterations, None) for row in rows]


def stack_coefs(solutions: Sequence[Solution], n_features: int, dtype: Any = float) -> np.ndarray:
    """Return the coefficients as a dense array of shape (len(solutions), n_features, n_targets)."""
    coefs = np.zeros((len(solutions), n_features, solutions[0].values.shape[1]), dtype)
    for coef, solution in zip(coefs, solutions):
        coef[solution.features] = solution.values
    return coefs


def merge_targets(solutions: Sequence[Solution]) -> Solution:
    """Combine the solutions of single targets into one solution with a column per target."""
    if len(solutions) == 1:
        return solutions[0]
    features = np.unique(np.concatenate([solution.features for solution in solutions]))
    values = np.zeros((len(features), len(solutions)))
    for target, solution in enumerate(solutions):
        values[np.searchsorted(features, solution.features), target] = solution.values[:, 0]
    return Solution(
        features,
        values,
        intercept=np.concatenate([solution.intercept for solution in solutions]),
        objective=sum(solution.objective for solution in solutions),
        gap=np.array([solution.gap for solution in solutions]),
        iterations=max(solution.iterations for solution in solutions),
        failure=next((solution.failure for solution in solutions if solution.failure), None),
    )


class SolverOptions(NamedTuple):
    tol: float
    max_iter: int
    solve_count: int
    """The number of alphas that will be solved for."""


class PathSolver:
    datafit: Datafit
    options: SolverOptions
    penalty_lipschitz = 0.0
    """The Lipschitz constant of the penalty in the l1 norm; 0 if rounding w only causes a relative change of it."""

    @property
    def objective_floor(self) -> float:
        return OBJECTIVE_FLOOR * self.datafit.value_at_zero

    def compute_alpha_max(self) -> float:
        """Return the smallest alpha for which the penalty of the solution is zero."""
        raise NotImplementedError

    def compute_penalty(self, alpha: float, features: np.ndarray, values: np.ndarray) -> float:
        """Return the penalty at `alpha` of the coefficients whose rows `features` are `values`."""
        raise NotImplementedError

    def solve_alpha(self, alpha: float) -> Solution:
        raise NotImplementedError

    def solve_path(self, alphas: np.ndarray) -> list[Solution]:
        return [self.solve_alpha(alpha) for alpha in alphas.tolist()]


class BarrierFallback:
    """Solves a small problem again by the barrier method, after a faster method has failed to certify it."""

    def __init__(self, datafit: QuadraticDatafit) -> None:
        self._datafit = datafit

    @cached_property
    def _reduced_problem(self) -> tuple[np.ndarray, np.ndarray]:
        return reduce_least_squares(self._datafit)

    def improve_solution(
        self,
        previous: Solution,
        options: SolverOptions,
        terms: Sequence[BarrierTerm],
        ridge: np.ndarray | None = None,
    ) -> Solution:
        """Return the barrier solution, or `previous` if that is at least as good."""
        datafit = self._datafit
        floor = OBJECTIVE_FLOOR * datafit.value_at_zero
        remaining_steps = options.max_iter - previous.iterations
        if remaining_steps <= 0:
            return previous
        problem = BarrierProblem(*self._reduced_problem, terms, ridge)
        with np.errstate(all="ignore"):
            result = problem.minimise_objective(options.tol, floor, remaining_steps)
        steps = previous.iterations + result.steps
        values = result.w.reshape(datafit.design.n_features, -1)
        intercept = datafit.compute_intercept(values)
        solution = Solution(np.arange(len(values)), values, intercept, result.objective, result.gap, steps, None)
        if solution.compute_relative_gap(floor) <= options.tol:
            return solution
        previous_objective = problem.compute_objective(stack_coefs([previous], len(values)).ravel())
        if not result.objective < previous_objective - options.tol * max(previous_objective, floor):
            # The barrier method has not refuted the error estimate of `previous`, and it provides a lower bound.
            if not previous.failure:
                return previous
            gap = previous_objective - (result.objective - result.gap)
            if previous_objective < result.objective:
                solution = previous._replace(objective=previous_objective, gap=gap, iterations=steps, failure=None)
        if (error := solution.compute_relative_gap(floor)) <= options.tol:
            return solution
        cause = "max_iter was reached" if result.steps >= remaining_steps else "rounding errors stopped all progress"
        return solution._replace(
            failure=f"Not converged after {steps} iterations, as {cause}: the relative objective error is at most "
            f"{error:.2g}; tol is {options.tol:g}."
        )


class BlockSolver(PathSolver):
    """Solves for a block penalty with the working-set iteration, which `rv.solve` also uses."""

    def __init__(
        self,
        datafit: Datafit,
        penalty: BlockPenalty,
        options: SolverOptions,
        initial_coefs: np.ndarray | None,
        create_profile: Callable[[float], Profile] | None = None,
    ) -> None:
        """`create_profile(alpha)` returns the concave function that replaces alpha times the norm of each block."""
        self.datafit = datafit
        self.options = options
        self._penalty = penalty
        self._create_profile = create_profile
        if initial_coefs is None:
            self._w = np.zeros((datafit.design.n_features, datafit.n_targets))
        else:
            self._w = np.array(initial_coefs, float, order="C")
        self._iteration = (
            ConcaveIteration(datafit, penalty, self._w, options.solve_count, create_profile)
            if create_profile
            else WorkingSetIteration(datafit, penalty, 1.0, self._w, options.solve_count)
        )
        self._fallback = None
        if isinstance(datafit, QuadraticDatafit) and not create_profile and can_use_barrier(datafit):
            self._fallback = BarrierFallback(datafit)
            self._iteration.max_step_cost = estimate_barrier_cost(self._w.size) / 10

    def compute_penalty(self, alpha: float, features: np.ndarray, values: np.ndarray) -> float:
        w = np.zeros(self._w.shape)
        w[features] = values
        norms = self._penalty.compute_norms(w)
        norm_terms = self._create_profile(max(alpha, 1e-100))(norms) if self._create_profile else alpha * norms
        return float((self._penalty.l1 * norm_terms + alpha / 2 * self._penalty.l2 * norms**2).sum())

    def compute_alpha_max(self) -> float:
        l1 = self._penalty.l1
        if not l1.any():
            raise ValueError("without an l1 part no alpha makes all coefficients zero: pass alphas as a list")
        gradient = self.datafit.gradient_at_zero
        if not l1.all():
            # The gradient is needed at the optimum of the unpenalised features.
            self._run_working_sets(1e100, self.options.max_iter)
            gradient = self.datafit.compute_gradient()
        alpha_max = float((self._penalty.compute_gradient_norms(gradient) * (l1 > 0) / (l1 + (l1 == 0))).max())
        if self._create_profile:
            return alpha_max / compute_initial_derivatives(self._create_profile(1.0))[1]
        return alpha_max

    def solve_alpha(self, alpha: float) -> Solution:
        max_iter = self.options.max_iter
        run = self._run_working_sets(alpha, min(max_iter, _MAX_STEPS_BEFORE_FALLBACK) if self._fallback else max_iter)
        features = self._iteration.features
        intercept = self.datafit.get_unshifted_intercept(self._w)
        solution = Solution.from_run(run, self.objective_floor, features, self._w[features], intercept)
        if self._create_profile or (run.last.lower is not None and not solution.failure):
            return solution
        if not solution.failure:
            worst_case = solution._replace(gap=max(solution.gap, self._iteration.worst_case_error))
            error = worst_case.compute_relative_gap(self.objective_floor)
            if error <= self.options.tol:
                return worst_case
            if error <= _TRUSTED_ESTIMATE_ERROR:
                return solution
        return self._solve_by_barrier(alpha, solution) if self._fallback else solution

    def _run_working_sets(self, alpha: float, max_iter: int) -> Run:
        self._iteration.set_weight(alpha)
        rule = ObjectiveError(self.options.tol, self.objective_floor, never_negative=True)
        return Run.create(self._iteration, rule, self._w).take_steps(max_iter)

    def _solve_by_barrier(self, alpha: float, previous: Solution) -> Solution:
        assert self._fallback is not None
        n_features, n_targets = self._w.shape
        blocks = np.arange(self._penalty.count_blocks(n_features))
        features, starts = self._penalty.expand_blocks(blocks)
        labels = blocks.repeat(np.diff(starts))[np.argsort(features)].repeat(n_targets)
        terms: list[BarrierTerm] = [GroupNormTerm(labels, alpha * select_weights(self._penalty.l1, blocks))]
        if self._penalty.positive:
            terms.append(NonNegativeTerm(self._w.size))
        ridge = alpha * select_weights(self._penalty.l2, labels)
        return self._fallback.improve_solution(previous, self.options, terms, ridge)

    def solve_path(self, alphas: np.ndarray) -> list[Solution]:
        datafit = self.datafit
        if self._create_profile or not isinstance(datafit, QuadraticDatafit):
            return super().solve_path(alphas)
        if not can_use_gram_path(datafit, self._penalty, alphas):
            return super().solve_path(alphas)
        coefs, objectives, gaps = solve_gram_path(
            datafit, self._penalty, np.array(alphas), self.options.tol, self._iteration.max_step_cost
        )
        if len(coefs):
            self._w[:] = coefs[-1]
        return build_dense_solutions(datafit, coefs, objectives, gaps, 1) + super().solve_path(alphas[len(coefs) :])


class BestEffortSolver(PathSolver):
    """Runs `solver`, whose tolerance is below `tol`, and reports a failure only if the solution misses `tol` too."""

    def __init__(self, solver: PathSolver, tol: float) -> None:
        self.datafit = solver.datafit
        self.options = solver.options
        self.penalty_lipschitz = solver.penalty_lipschitz
        self._solver = solver
        self._tol = tol

    def compute_penalty(self, alpha: float, features: np.ndarray, values: np.ndarray) -> float:
        return self._solver.compute_penalty(alpha, features, values)

    def solve_alpha(self, alpha: float) -> Solution:
        self._solver.options = self.options
        solution = self._solver.solve_alpha(alpha)
        is_accurate = solution.compute_relative_gap(self.objective_floor) <= self._tol
        return solution._replace(failure=None) if is_accurate else solution


class PerTargetSolver(PathSolver):
    """Solves independent problems, one per target, at the same alphas."""

    def __init__(self, solvers: Sequence[PathSolver]) -> None:
        self._solvers = solvers

    def compute_alpha_max(self) -> float:
        return max(solver.compute_alpha_max() for solver in self._solvers)

    def solve_alpha(self, alpha: float) -> Solution:
        return merge_targets([solver.solve_alpha(alpha) for solver in self._solvers])

    def solve_path(self, alphas: np.ndarray) -> list[Solution]:
        return list(map(merge_targets, zip(*(solver.solve_path(alphas) for solver in self._solvers))))
