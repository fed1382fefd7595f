"""Rounding of float64 solutions to float32, with duality gaps that describe the rounded coefficients."""

import math

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_kernel
from resolvent.learn.solvers import PathSolver, Solution
from resolvent.schemes.working_set.datafits import EPSILON, Datafit

_UNIT_ROUNDOFF = 2.0**-24
_SMALLEST_NORMAL = 2.0**-126
_MAX_COMPENSATING_VALUES = 50


def _round_values(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).astype(float)


def round_coefficients(
    datafit: Datafit, features: np.ndarray, values: np.ndarray, intercept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 numbers near `values` and `intercept` that preserve the mean prediction.

    If the columns have large means, rounding each number separately shifts all predictions. Here the intercept
    absorbs the shift, and then the coefficients absorb its rounding error, from the coarsest to the finest. Zeros,
    signs and ties are preserved.
    """
    rounded = _round_values(values)
    if not datafit.has_intercept:
        return rounded, intercept
    means = (datafit.means + datafit.shift)[features]
    exact_intercept = intercept - means @ (rounded - values)
    rounded_intercept = _round_values(exact_intercept)
    # Only columns whose mean exceeds their standard deviation shift the predictions more than they distort them.
    is_offset = abs(means) * math.sqrt(datafit.total_weight) > datafit.column_norms[features]
    if not is_offset.any():
        return rounded, rounded_intercept
    for column, offset in zip(rounded.T, (rounded_intercept - exact_intercept).tolist()):
        levels, labels = np.unique(column, return_inverse=True)
        sensitivities = np.bincount(labels, means)
        candidates = np.flatnonzero((levels != 0) & (sensitivities != 0) & (np.bincount(labels, ~is_offset) == 0))
        candidates = candidates[np.argsort(-abs(levels * sensitivities)[candidates])]
        for index in candidates[:: 1 + len(candidates) // _MAX_COMPENSATING_VALUES]:
            level = float(np.float32(levels[index] - offset / sensitivities[index]))
            if abs(level - levels[index]) < 0.01 * abs(levels[index]):
                offset += (level - levels[index]) * sensitivities[index]
                levels[index] = level
        column[:] = levels[labels]
    return rounded, rounded_intercept


@jit_kernel
def _bound_rounded_gaps(
    sizes: Array, features: Array, values: Array, statistics: Array, norms: Array, means: Array, intercept_norm: float
) -> Array:
    """Return bounds on the gaps of solutions after elementwise rounding, without a pass over X.

    Solution k has sizes[k] consecutive entries of `features` and rows of `values`. Row k of `statistics` holds its
    objective, its gap, the Lipschitz constant of its penalty, and its intercepts.
    """
    gaps = np.empty(len(sizes))
    first = 0
    for k in range(len(sizes)):
        prediction_bound = l1_norm = 0.0
        for column in range(3, statistics.shape[1]):
            prediction_bound += intercept_norm * abs(statistics[k, column])
        for row in range(first, first + sizes[k]):
            j = features[row]
            for target in range(values.shape[1]):
                magnitude = abs(values[row, target]) + _SMALLEST_NORMAL
                prediction_bound += (norms[j] + intercept_norm * abs(means[j])) * magnitude
                l1_norm += magnitude
        first += sizes[k]
        objective = max(statistics[k, 0], 0.0)
        distance = _UNIT_ROUNDOFF * prediction_bound
        # In the metric of `norms`, the derivatives of both losses have a norm of at most 2·√loss.
        loss_change = distance * (2 * math.sqrt(objective) + distance / 2)
        penalty_change = _UNIT_ROUNDOFF * (3 * objective + statistics[k, 2] * l1_norm)
        gaps[k] = statistics[k, 1] + loss_change + penalty_change
    return gaps


class Float32Solver(PathSolver):
    """Makes the gaps and failures of `solver` valid for its solutions after conversion to float32."""

    def __init__(self, solver: PathSolver, tol: float) -> None:
        self._solver = solver
        self._tol = tol

    def compute_alpha_max(self) -> float:
        return self._solver.compute_alpha_max()

    def solve_alpha(self, alpha: float) -> Solution:
        return self._round_path([alpha], [self._solver.solve_alpha(alpha)])[0]

    def solve_path(self, alphas: np.ndarray) -> list[Solution]:
        return self._round_path(alphas.tolist(), self._solver.solve_path(alphas))

    def _round_path(self, alphas: list[float], solutions: list[Solution]) -> list[Solution]:
        """Use an a priori bound on the effect of rounding where that is within `tol`, and otherwise evaluate it."""
        datafit = self._solver.datafit
        features, values, intercepts, objectives, gaps, _, _ = zip(*solutions)
        lipschitz_constants = np.multiply(alphas, self._solver.penalty_lipschitz)
        bounds = _bound_rounded_gaps(
            np.array(list(map(len, features))),
            np.concatenate(features),
            np.ascontiguousarray(np.concatenate(values)),
            np.column_stack([objectives, gaps, lipschitz_constants, intercepts]),
            datafit.column_norms,
            datafit.means + datafit.shift,
            math.sqrt(datafit.total_weight),
        )
        floor = self._solver.objective_floor
        return [
            Solution(*solution[:4], bound, *solution[5:])
            if bound <= self._tol * (solution.objective - solution.gap) or bound <= self._tol * floor
            else self._round_accurately(alpha, solution)
            for alpha, solution, bound in zip(alphas, solutions, bounds.tolist())
        ]

    def _round_accurately(self, alpha: float, solution: Solution) -> Solution:
        """Evaluate the rounded solution in float64. If it misses `tol`, continue the solve before giving up."""
        solver = self._solver
        floor = solver.objective_floor
        rounded = self._evaluate_rounded(alpha, solution)
        if solution.failure or rounded.compute_relative_gap(floor) <= self._tol:
            return rounded
        if solution.compute_relative_gap(floor) > self._tol / 100:
            options = solver.options
            solver.options = options._replace(tol=min(self._tol / 100, options.tol))
            refined = self._evaluate_rounded(alpha, solver.solve_alpha(alpha))
            solver.options = options
            if refined.gap < rounded.gap:
                rounded = refined._replace(iterations=solution.iterations + refined.iterations, failure=None)
        if (error := rounded.compute_relative_gap(floor)) <= self._tol:
            return rounded
        return rounded._replace(failure=describe_precision_limit(error, self._tol))

    def _evaluate_rounded(self, alpha: float, solution: Solution) -> Solution:
        solver = self._solver
        values, intercept = round_coefficients(solver.datafit, solution.features, solution.values, solution.intercept)
        loss = solver.datafit.compute_loss(solution.features, values, intercept)
        objective = loss + solver.compute_penalty(alpha, solution.features, values)
        gap = max(solution.gap + objective - solution.objective, 0.0) + 8 * EPSILON * objective
        return solution._replace(values=values, intercept=intercept, objective=objective, gap=gap)


def describe_precision_limit(error: float, tol: float) -> str:
    return (
        f"Not converged: after rounding the coefficients to float32, the relative objective error is up to "
        f"{error:.2g}; tol is {tol:g}. Pass X in float64, or increase tol."
    )
