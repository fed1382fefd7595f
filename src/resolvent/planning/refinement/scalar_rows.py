"""Interior-point variables of the rows that have a scalar function."""

import numpy as np

from resolvent.functions.losses.classical import compute_x_log_y
from resolvent.planning.refinement.conic_model import ScalarConjugates

# An equation gets this multiple of the largest weight of any other row, or of an active inequality.
_EQUATION_WEIGHT = 1e4


class ScalarRows:
    """The dual variables v of the rows z, with a distance and a slack for each finite bound on v.

    The central path is z = (φ*)′(v) + Σ sign·slack, with distance·slack = μ at each bound. The sign is +1 at an upper
    bound and −1 at a lower one. Distances are variables of their own, since upper − v would cancel.
    """

    def __init__(self, conjugates: ScalarConjugates, z: np.ndarray, margins: np.ndarray, mu: float) -> None:
        """Start on the central path for `mu`, with no slack of a constraint below its row's margin."""
        self._conjugates = conjugates
        lower, upper, quadratic, entropy, logarithmic = conjugates
        has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
        self._rows = np.concatenate([np.flatnonzero(has_upper), np.flatnonzero(has_lower)])
        self._signs = np.where(np.arange(len(self._rows)) < has_upper.sum(), 1.0, -1.0)
        self._bounds = np.where(self._signs > 0, upper[self._rows], lower[self._rows])
        self._widths = (upper - lower)[self._rows]
        self._entropy_bounds = np.flatnonzero(entropy[self._rows])
        self._extra_targets = logarithmic[self._rows]
        self._is_equation = ~(has_lower | has_upper) & (quadratic == 0)
        self._margins = margins
        self._initial_mu = mu
        self.degree = len(self._rows)

        outward = self._signs * z[self._rows]
        one_sided = (mu + self._extra_targets) / np.maximum(outward, margins[self._rows])
        # This solves z = μ/(upper − v) − μ/(v − lower), in the form that does not cancel.
        spread = np.where(np.isfinite(self._widths), outward * self._widths / (2 * mu), 0.0)
        root = np.hypot(1.0, spread)
        two_sided = self._widths / (1 + np.where(spread > 0, root + spread, 1 / (root + abs(spread))))
        self._distances = np.where(np.isfinite(self._widths), two_sided, one_sided)
        self._slacks = (mu + self._extra_targets) / self._distances
        self.duals = np.where(quadratic > 0, z / np.where(quadratic > 0, quadratic, 1.0), 0.0)
        self._synchronise_duals()

    def _synchronise_duals(self) -> None:
        """Recompute each bounded dual variable from its nearer bound, which keeps it inside its interval."""
        is_nearer = self._distances <= self._widths * (0.5 + 1e-9)
        self.duals[self._rows[is_nearer]] = (self._bounds - self._signs * self._distances)[is_nearer]

    def _sum_over_bounds(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._rows, values, len(self.duals))

    def compute_complementarity(self, step: tuple[np.ndarray, ...] | None = None, length: float = 0.0) -> float:
        if step is None:
            return float(abs(self._distances * self._slacks - self._extra_targets).sum())
        products = (self._distances + length * step[1]) * (self._slacks + length * step[2])
        return float(abs(products - self._extra_targets).sum())

    def linearise_equations(self, z: np.ndarray, mu: float) -> None:
        """Compute the residual and the diagonal D of the Newton equations D·Δv − Δz = right-hand side."""
        derivatives = self._slacks.copy()
        curvatures = self._slacks / self._distances
        derivatives[self._entropy_bounds] -= np.log(self._distances[self._entropy_bounds])
        curvatures[self._entropy_bounds] += 1 / self._distances[self._entropy_bounds]
        quadratic = self._conjugates.quadratic
        self._residual = z - quadratic * self.duals - self._sum_over_bounds(self._signs * derivatives)
        diagonal = quadratic + self._sum_over_bounds(curvatures)
        if self._is_equation.any():
            dual_size = max(float(abs(self.duals * self._margins).max()), mu)
            relative_diagonal = (diagonal / self._margins**2)[~self._is_equation]
            smallest = relative_diagonal.min(initial=mu / dual_size**2)
            # If all dual variables tend to zero, only a growing weight removes the equations' residuals.
            smallest *= min(max(1e6 * mu / self._initial_mu, 1e-10), 1.0)
            diagonal[self._is_equation] = smallest * self._margins[self._is_equation] ** 2 / _EQUATION_WEIGHT
        self._inverse_root = 1 / np.sqrt(diagonal)

    def scale_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return D^(−1/2) times a vector or a matrix."""
        return (self._inverse_root * rows.T).T

    def compute_right_side(self, mu: float, predictor: tuple[np.ndarray, ...] | None) -> np.ndarray:
        targets = mu + self._extra_targets - (0.0 if predictor is None else predictor[1] * predictor[2])
        self._slack_change = targets / self._distances - self._slacks
        return self._residual - self._sum_over_bounds(self._signs * self._slack_change)

    def complete_step(self, dual_change: np.ndarray, row_change: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the changes of the duals, the distances and the slacks."""
        distance_change = -self._signs * dual_change[self._rows]
        return dual_change, distance_change, self._slack_change - self._slacks / self._distances * distance_change

    def compute_shrink_rate(self, step: tuple[np.ndarray, ...]) -> float:
        """Return the reciprocal of the step length at which a distance or a slack reaches zero."""
        return -float(min((step[1] / self._distances).min(initial=0.0), (step[2] / self._slacks).min(initial=0.0)))

    def apply_step(self, step: tuple[np.ndarray, ...], length: float) -> None:
        self.duals = self.duals + length * step[0]
        self._distances = self._distances + length * step[1]
        self._slacks = self._slacks + length * step[2]
        self._synchronise_duals()

    def project_duals(self, duals: np.ndarray) -> np.ndarray:
        return np.clip(duals, self._conjugates.lower, self._conjugates.upper)

    def compute_conjugate_value(self, duals: np.ndarray) -> float:
        lower, upper, quadratic, entropy, logarithmic = self._conjugates
        value = float(quadratic @ duals**2) / 2
        if (rows := np.flatnonzero(entropy)).size:
            fractions = np.array([upper[rows] - duals[rows], duals[rows] - lower[rows]]) / entropy[rows]
            value += float((entropy[rows] * compute_x_log_y(fractions, fractions)).sum())
        if (rows := np.flatnonzero(logarithmic)).size:
            value -= float(compute_x_log_y(logarithmic[rows], 1 - duals[rows] / upper[rows]).sum())
        return value
