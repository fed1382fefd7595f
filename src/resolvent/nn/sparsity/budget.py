"""Allocation of the nonzero weights to the layers, such that all have the same marginal effect on the outputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from resolvent.nn.sparsity.sensitivity import Sensitivity
from resolvent.nn.sparsity.solvers.gram import GramSolver
from resolvent.nn.sparsity.solvers.problem import LayerProblem

_TRIAL_DENSITIES = 0.8, 0.55, 0.35, 0.2, 0.1, 0.04, 0.012, 0.003
_DENSITY_GRID = np.geomspace(1e-4, 1, 2000)


class ErrorCurve(NamedTuple):
    """The errors of one layer at each density of `_DENSITY_GRID`."""

    weight_count: int
    output_error: np.ndarray
    """The squared change of the network's outputs, per sample."""
    eta: np.ndarray
    """The squared inclusion error of the layer, per sample."""


@torch.no_grad()
def measure_curve(problem: LayerProblem, sensitivity: Sensitivity) -> ErrorCurve:
    """Estimate a layer's error curve by short solves on `sensitivity.trial_units`."""
    weight_count = problem.teacher[:, :-1].numel()
    unit_count = len(problem.teacher)
    trial_units = sensitivity.trial_units
    if len(trial_units) < unit_count:
        problem = problem.select_units(trial_units)
    solver = GramSolver(problem, sensitivity.unit_importance[trial_units])
    output_errors = []
    etas = []
    for density in _TRIAL_DENSITIES:
        theta = solver.run_trial(round(density * solver.scales.numel()))
        change = torch.column_stack(problem.split_theta(theta - problem.teacher))
        output_errors.append(sensitivity.estimate_output_error(change))
        etas.append(problem.average_errors(problem.compute_batch_errors(theta)) * unit_count / len(trial_units))
    return ErrorCurve(weight_count, _interpolate_errors(np.array(output_errors)), _interpolate_errors(np.array(etas)))


def _interpolate_errors(errors: np.ndarray) -> np.ndarray:
    """Interpolate `errors` at the trial densities to the grid, linearly on logarithmic scales."""
    if not errors.any():
        return np.zeros_like(_DENSITY_GRID)
    log_errors = np.log(np.maximum.accumulate(np.maximum(errors, 1e-300)))[::-1]
    interpolated = np.exp(np.interp(np.log(_DENSITY_GRID), np.log(_TRIAL_DENSITIES[::-1]), log_errors))
    # The error must keep rising below the sparsest trial; otherwise removing the remaining weights would cost nothing.
    sparse_tail = np.maximum(_TRIAL_DENSITIES[-1] / _DENSITY_GRID, 1.0) ** 0.25
    # Near density 1, the error is proportional to the cube of the fraction of removed weights.
    dense_tail = np.minimum((1 - _DENSITY_GRID) / (1 - _TRIAL_DENSITIES[0]), 1.0) ** 3
    return interpolated * sparse_tail * dense_tail


def fill_zero_sensitivities(curves: Sequence[ErrorCurve]) -> list[ErrorCurve]:
    """Treat a layer that no gradient reaches, as before a rounding or an argmax, like the most sensitive one."""
    max_error = max(curve.output_error[0] for curve in curves) or 1.0
    return [
        curve._replace(output_error=curve.eta * max_error / curve.eta[0])
        if curve.eta[0] and not curve.output_error[0]
        else curve
        for curve in curves
    ]


def _minimise_lagrangian(curves: Sequence[ErrorCurve], multiplier: float) -> list[int]:
    """Return for each layer the grid index that minimises output error + multiplier·nonzeros."""
    return [int(np.argmin(curve.output_error + multiplier * curve.weight_count * _DENSITY_GRID)) for curve in curves]


def _search_multiplier(
    curves: Sequence[ErrorCurve], is_too_dense: Callable[[list[int]], bool]
) -> tuple[list[int], list[int]]:
    """Return the grid indices just below and just above the multiplier at which `is_too_dense` becomes False."""
    log_lower, log_upper = -700.0, 200.0
    for _ in range(50):
        log_middle = (log_lower + log_upper) / 2
        if is_too_dense(_minimise_lagrangian(curves, np.exp(log_middle))):
            log_lower = log_middle
        else:
            log_upper = log_middle
    return _minimise_lagrangian(curves, np.exp(log_lower)), _minimise_lagrangian(curves, np.exp(log_upper))


def allocate_weight_budget(curves: Sequence[ErrorCurve], total: int) -> list[int]:
    """Return the number of nonzero weights of each layer. The numbers sum to `total`."""
    sizes = np.array([curve.weight_count for curve in curves])
    bracket = _search_multiplier(curves, lambda indices: sizes @ _DENSITY_GRID[indices] > total)
    upper, lower = (sizes * _DENSITY_GRID[indices] for indices in bracket)
    if not lower.sum() <= total <= upper.sum():
        upper, lower = (sizes, lower) if lower.sum() <= total else (upper, 0 * sizes)
    fractional_counts = lower + (upper - lower) * (total - lower.sum()) / ((upper - lower).sum() or 1.0)
    # Round by the largest remainder method.
    counts = np.floor(fractional_counts).astype(int)
    counts[np.argsort(counts - fractional_counts)[: total - counts.sum()]] += 1
    return np.minimum(counts, sizes).tolist()


def allocate_tolerances(curves: Sequence[ErrorCurve], eta: float) -> tuple[list[int], list[float]]:
    """Return an estimate of each layer's number of nonzero weights, and its tolerance. The largest one is `eta`."""

    def get_etas(indices: list[int]) -> np.ndarray:
        return np.array([curve.eta[index] for curve, index in zip(curves, indices)])

    _, indices = _search_multiplier(curves, lambda indices: get_etas(indices).max() < eta)
    etas = get_etas(indices)
    ratios = np.maximum(etas / etas.max(), 1e-9) if etas.any() else np.ones(len(curves))
    counts = [round(curve.weight_count * _DENSITY_GRID[index]) for curve, index in zip(curves, indices)]
    return counts, (eta * ratios).tolist()
