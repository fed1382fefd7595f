"""Sparsification of one layer according to a recipe, for a number of nonzero weights or for a tolerance."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from resolvent.nn.sparsity.recipe import Recipe, SolverName
from resolvent.nn.sparsity.solvers.gram import GramSolver, compute_l1_weights
from resolvent.nn.sparsity.solvers.graph_form import GraphSolver
from resolvent.nn.sparsity.solvers.problem import LayerProblem
from resolvent.nn.sparsity.solvers.subgradient import SubgradientSolver

# The secant search aims at the middle of the interval of accepted ratios, [_MIN_RATIO, 1].
_MIN_RATIO = 0.97
_TARGET_RATIO = 0.985


class Solution(NamedTuple):
    theta: Tensor
    eta: float
    """The requested tolerance, or else the one that corresponds to the requested number of weights."""
    violation: float
    """The largest amount by which a mini-batch's error per sample exceeds its tolerance."""
    converged: bool = True

    @property
    def nonzeros(self) -> int:
        return int(self.theta[:, :-1].count_nonzero())


class _Trial(NamedTuple):
    ratio: float
    """The achieved value divided by its limit."""
    solution: Solution


def _run_secant_search(run_trial: Callable[[float], _Trial], x: float, max_trials: int) -> list[_Trial]:
    """Search for an `x` > 0 at which a ratio that decreases in `x` is just below 1, and return all trials.

    The secant steps are taken on logarithmic scales and safeguarded by bisection.
    """
    trials = []
    slope = 1.0
    lower, upper = 0.0, math.inf
    previous_x = None
    previous_log_error = 0.0
    for _ in range(max_trials):
        trials.append(run_trial(x))
        ratio = trials[-1].ratio
        if _MIN_RATIO <= ratio <= 1:
            break
        lower, upper = (x, upper) if ratio > 1 else (lower, x)
        log_error = math.log(max(ratio, 1e-2) / _TARGET_RATIO)
        if previous_x is not None and x != previous_x:
            slope = min(max((previous_log_error - log_error) / math.log(x / previous_x), 0.2), 50.0)
        previous_x = x
        previous_log_error = log_error
        x *= math.exp(min(max(log_error / slope, -2.0), 2.0))
        if not lower < x < upper:
            x = math.sqrt(lower * upper)
    return trials


def _prune_by_magnitude(theta: Tensor, scales: Tensor, count: int) -> Tensor:
    """Set all weights to zero except the `count` with the largest magnitude times `scales`."""
    magnitudes = (theta[:, :-1] * scales).abs().flatten()
    mask = torch.zeros_like(magnitudes).index_fill_(0, magnitudes.topk(count).indices, 1)
    return torch.column_stack([theta[:, :-1] * mask.view(len(theta), -1), theta[:, -1]])


def _compute_violation(batch_errors: Tensor, tolerances: Tensor | float) -> float:
    return max(float((batch_errors - tolerances).max()), 0.0)


class LayerSolver:
    """The solver of `problem`. `importance` weights the errors of the units where the constraints do not."""

    def __init__(self, problem: LayerProblem, recipe: Recipe, importance: Tensor | None = None) -> None:
        self._problem = problem
        self._recipe = recipe
        # A softmax couples its units, so they cannot be weighted separately.
        self._importance = None if problem.activation.name == "softmax" else importance
        self._weight_count = problem.teacher[:, :-1].numel()

    def solve_for_count(self, max_nonzeros: int) -> Solution:
        """Return a solution with at most `max_nonzeros` nonzero weights."""
        problem = self._problem
        recipe = self._recipe
        gram_solver = GramSolver(problem, self._importance)
        theta = gram_solver.select_support(max_nonzeros, recipe.reweightings)
        eta = 0.0 if recipe.solver == "gram" else float(problem.compute_batch_errors(theta).max())
        is_constrained = 0 < max_nonzeros < self._weight_count and eta != 0
        converged = True
        if is_constrained:
            theta, eta, _, converged = self._search_tolerance(max_nonzeros, eta)
            theta = _prune_by_magnitude(theta, gram_solver.scales, max_nonzeros)
        if recipe.refit:
            theta = gram_solver.refit_on_support(theta)
        batch_errors = problem.compute_batch_errors(theta)
        if not is_constrained:
            eta = problem.average_errors(batch_errors)
        return Solution(theta, eta, _compute_violation(batch_errors, eta), converged)

    def _search_tolerance(self, nonzeros: int, initial_eta: float) -> Solution:
        """Solve the constrained problem at the tolerance whose solution has closest to `nonzeros` weights."""
        # Both constrained solvers have the same problem, so the faster one does the search.
        solve_constrained = self._create_constrained_solver("graph")
        baseline_errors = torch.zeros_like(self._problem.batch_sample_counts)

        def run_trial(eta: float) -> _Trial:
            solution = solve_constrained(eta, baseline_errors)
            return _Trial(solution.nonzeros / nonzeros, solution)

        best = min(_run_secant_search(run_trial, initial_eta, 5), key=lambda trial: abs(trial.ratio - 1)).solution
        if self._recipe.solver == "graph":
            return best
        return self._create_constrained_solver(self._recipe.solver)(best.eta, baseline_errors)

    def solve_for_tolerance(self, eta: float, initial_nonzeros: int | None = None) -> Solution:
        """Return a solution whose error exceeds that of the dense weights by at most `eta` on each mini-batch.

        The error of the dense weights is zero unless the inputs come from sparsified layers.
        """
        problem = self._problem
        recipe = self._recipe
        baseline_errors = problem.compute_batch_errors(problem.teacher)
        tolerances = eta + baseline_errors
        if recipe.solver != "gram":
            solution = self._create_constrained_solver(recipe.solver)(eta, baseline_errors)
            if not recipe.refit:
                return solution
            theta = GramSolver(problem).refit_on_support(solution.theta)
            violation = _compute_violation(problem.compute_batch_errors(theta), tolerances)
            refitted = solution._replace(theta=theta, violation=violation)
            return min(refitted, solution, key=lambda candidate: candidate.violation)
        gram_solver = GramSolver(problem)

        def run_trial(nonzeros: float) -> _Trial:
            theta = gram_solver.select_support(min(round(nonzeros), self._weight_count), recipe.reweightings)
            if recipe.refit:
                theta = gram_solver.refit_on_support(theta)
            return _Trial(float((problem.compute_batch_errors(theta) / tolerances).max()), Solution(theta, eta, 0.0))

        trials = _run_secant_search(run_trial, initial_nonzeros or self._weight_count / 4, 8)
        feasible = [trial.solution for trial in trials if trial.ratio <= 1]
        return min([*feasible, Solution(problem.teacher, eta, 0.0)], key=lambda candidate: candidate.nonzeros)

    def _create_constrained_solver(self, name: SolverName) -> Callable[[float, Tensor], Solution]:
        """Return a solver of the convex problem with one constraint per mini-batch, reweighted as in the recipe."""
        problem = self._problem
        recipe = self._recipe
        solver = GraphSolver(problem) if name == "graph" else SubgradientSolver(problem, recipe.projection_steps)
        # The bias is not penalised.
        penalty_mask = torch.ones_like(problem.teacher)
        penalty_mask[:, -1] = 0

        def solve_constrained(eta: float, baseline_errors: Tensor) -> Solution:
            tolerances = eta + baseline_errors
            l1_weights = penalty_mask
            for _ in range(recipe.reweightings + 1):
                theta, run = solver.minimise_l1(l1_weights, tolerances, recipe.tol, recipe.max_iter)
                l1_weights = penalty_mask * compute_l1_weights(penalty_mask * theta)
            violation = _compute_violation(problem.compute_batch_errors(theta), tolerances)
            return Solution(theta, eta, violation, run.status == "converged")

        return solve_constrained


class LayerFit(NamedTuple):
    """The results for one layer, without its input rows. `mean` and `variance` are the statistics of weight·x."""

    solution: Solution
    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    output_error: float


@torch.no_grad()
def fit_layer(
    problem: LayerProblem, recipe: Recipe, importance: Tensor, nonzeros: int, eta: float | None, extra_nonzeros: int
) -> LayerFit:
    """Solve for `nonzeros + extra_nonzeros` weights or, if `eta` is set, for that tolerance starting at `nonzeros`."""
    solver = LayerSolver(problem, recipe, importance.to(problem.teacher))
    if eta is None:
        solution = solver.solve_for_count(nonzeros + extra_nonzeros)
    else:
        solution = solver.solve_for_tolerance(eta, nonzeros)
    weight, bias = problem.split_theta(solution.theta)
    mean = problem.compute_mean_output(weight)
    variance = problem.compute_outputs(solution.theta).var(0, correction=0)
    return LayerFit(solution, weight, bias, mean, variance, problem.compute_output_error(solution.theta))
