"""The distribution of the data over an operator's singular values, and the rules that select a weight from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from scipy.optimize import brentq, minimize_scalar

Rule = Literal["gcv", "discrepancy", "l-curve"]
RULES = get_args(Rule)
_BIN_COUNT = 3000


def _bin_eigenvalues(eigenvalues: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge nearly equal eigenvalues and add their masses, so that the cost of a rule is independent of the size."""
    if len(eigenvalues) <= _BIN_COUNT:
        return eigenvalues, masses
    bins = (np.log(eigenvalues.max() / eigenvalues) * (_BIN_COUNT / 40)).astype(np.intp)
    totals = np.bincount(bins, masses)
    is_used = totals > 0
    return np.bincount(bins, masses * eigenvalues)[is_used] / totals[is_used], totals[is_used]


@dataclass(frozen=True)
class Spectrum:
    eigenvalues: np.ndarray
    """The positive eigenvalues of AA*."""
    energies: np.ndarray
    """The squared norm of the component of y along each eigenvector."""
    residual_energy: float
    """The squared norm of the component of y outside the range of A."""
    density: tuple[np.ndarray, np.ndarray]
    """Eigenvalues and their multiplicities, from which traces are computed."""
    measurement_count: int
    min_weight: float
    """The smallest weight for which this description is accurate."""

    @classmethod
    def create(
        cls,
        eigenvalues: np.ndarray,
        energies: np.ndarray,
        total_energy: float,
        measurement_count: int,
        density: tuple | None = None,
    ) -> "Spectrum":
        """Discard the eigenvalues at the rounding level and bin the others. `total_energy` is ‖y‖²."""
        cutoff = 1e-14 * eigenvalues.max()
        if not cutoff > 0:
            raise ValueError("the operator is zero, so no weight can be chosen")
        nodes, multiplicities = density or (eigenvalues, np.ones(len(eigenvalues)))
        is_positive = eigenvalues > cutoff
        residual_energy = total_energy - float(energies[is_positive].sum())
        return cls(
            *_bin_eigenvalues(eigenvalues[is_positive], energies[is_positive]),
            residual_energy=residual_energy * (residual_energy > 1e-13 * total_energy),
            density=_bin_eigenvalues(nodes[nodes > cutoff], multiplicities[nodes > cutoff]),
            measurement_count=measurement_count,
            min_weight=max(100 * cutoff, 1e-6 * eigenvalues[is_positive].min()),
        )

    def _sum_inverse_powers(self, weights: np.ndarray | float, power: int, masses: np.ndarray) -> np.ndarray:
        """Return Σ masses / (weight + eigenvalues)^power for each weight."""
        return np.add.outer(weights, self.eigenvalues) ** -power @ masses

    def compute_squared_residual(self, weights: np.ndarray | float) -> np.ndarray:
        """Return ‖Ax − y‖² at the solution for each weight."""
        return self.residual_energy + weights**2 * self._sum_inverse_powers(weights, 2, self.energies)

    def compute_gcv_score(self, weights: np.ndarray | float) -> np.ndarray:
        nodes, multiplicities = self.density
        nullity = max(self.measurement_count - multiplicities.sum(), 0.0)
        degrees_of_freedom = nullity + weights * (1 / np.add.outer(weights, nodes) @ multiplicities)
        return self.measurement_count * self.compute_squared_residual(weights) / degrees_of_freedom**2

    def compute_l_curve_curvature(self, weights: np.ndarray | float) -> np.ndarray:
        """Return the curvature of the curve (ln‖Ax − y‖², ln‖x‖²) at each weight."""
        adjoint_energies = self.energies * self.eigenvalues
        squared_norm = self._sum_inverse_powers(weights, 2, adjoint_energies)
        norm_decay_rate = 2 * self._sum_inverse_powers(weights, 3, adjoint_energies)
        slope = self.compute_squared_residual(weights) / (weights * squared_norm)
        return slope * (slope * squared_norm / (weights * norm_decay_rate) - slope - 1) / (1 + slope**2) ** 1.5

    def select_weight(self, rule: Rule, noise: float | None = None) -> float:
        max_weight = 1e6 * self.eigenvalues.max() if len(self.eigenvalues) else 1.0
        if not self.energies.any():
            return max_weight
        if rule == "discrepancy":
            assert noise is not None
            return self._solve_discrepancy(self.measurement_count * noise**2, max_weight)
        if rule == "gcv":
            # With about as many unknowns as measurements, noise creates spurious minima at tiny weights.
            rtol = 1 / math.sqrt(self.measurement_count)
            return _find_last_minimum(self.compute_gcv_score, self.min_weight, max_weight, rtol)
        min_weight = max(self.min_weight, self.eigenvalues.min() / 10)
        return _find_last_minimum(lambda w: -self.compute_l_curve_curvature(w), min_weight, max_weight / 1e6)

    def _solve_discrepancy(self, squared_residual: float, max_weight: float) -> float:
        """Return the weight from `min_weight` to `max_weight` whose ‖Ax − y‖² is closest to `squared_residual`."""
        if self.compute_squared_residual(max_weight) <= squared_residual:
            return max_weight
        if self.compute_squared_residual(self.min_weight) >= squared_residual:
            return self.min_weight
        bracket = math.log(self.min_weight), math.log(max_weight)
        return math.exp(brentq(lambda log: self.compute_squared_residual(math.exp(log)) - squared_residual, *bracket))


def _find_last_minimum(score: Callable[[Any], Any], min_weight: float, max_weight: float, rtol: float = 0.0) -> float:
    """Return the largest weight at which `score` has a local minimum within `rtol` of its global minimum."""
    logs = np.linspace(math.log(min_weight), math.log(max_weight), 120)
    scores = np.pad(score(np.exp(logs)), 1, constant_values=np.inf)
    is_local_minimum = (scores[1:-1] < scores[:-2]) & (scores[1:-1] <= scores[2:])
    best = np.flatnonzero(is_local_minimum & (scores[1:-1] <= scores.min() + rtol * abs(scores.min())))[-1]
    bounds = logs[max(best - 1, 0)], logs[min(best + 1, len(logs) - 1)]
    return math.exp(minimize_scalar(lambda log: score(math.exp(log)), bounds=bounds, method="bounded").x)
