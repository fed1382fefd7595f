"""Interior-point variables of the rows that lie in second-order cones."""

import numpy as np


class ConeRows:
    """Slacks s and multipliers λ in a product of cones {(t, w): ‖w‖ ≤ t}, with Nesterov-Todd scaling.

    The rows of each cone are contiguous, with t first. The dual variables of the rows are −λ. The methods match those
    of `ScalarRows`.

    References
    ----------
    Vandenberghe, "The CVXOPT linear and quadratic cone program solvers", 2010.
    """

    def __init__(self, sizes: np.ndarray, z: np.ndarray, margins: np.ndarray, mu: float) -> None:
        """Start on the central path for `mu`, at least one margin inside each cone."""
        self._heads = np.cumsum(sizes) - sizes
        self._labels = np.repeat(np.arange(len(sizes)), sizes)
        self._identity = np.zeros(len(z))
        self._identity[self._heads] = 1.0
        self._reflection = 2 * self._identity - 1
        self.degree = len(sizes)
        self._slacks = z.copy()
        margin = np.exp(self._sum_over_cones(np.log(margins)) / sizes)
        self._slacks[self._heads] = np.maximum(z[self._heads], self._compute_tail_norms(z) + margin)
        self._multipliers = (
            mu * self._reflection * self._slacks / self._compute_determinants(self._slacks)[self._labels]
        )

    @property
    def duals(self) -> np.ndarray:
        return -self._multipliers

    def _sum_over_cones(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._heads)

    def _compute_tail_norms(self, vector: np.ndarray) -> np.ndarray:
        return np.sqrt(self._sum_over_cones((1 - self._identity) * vector**2))

    def _compute_determinants(self, vector: np.ndarray) -> np.ndarray:
        """Return t² − ‖w‖² for each cone."""
        tail_norms = self._compute_tail_norms(vector)
        return (vector[self._heads] - tail_norms) * (vector[self._heads] + tail_norms)

    def _multiply_jordan(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        product = first[self._heads][self._labels] * second + second[self._heads][self._labels] * first
        product[self._heads] = self._sum_over_cones(first * second)
        return product

    def _divide_jordan(self, vector: np.ndarray, divisor: np.ndarray) -> np.ndarray:
        heads = self._sum_over_cones(self._reflection * divisor * vector) / self._compute_determinants(divisor)
        quotient = (vector - heads[self._labels] * divisor) / divisor[self._heads][self._labels]
        quotient[self._heads] = heads
        return quotient

    def _apply_boost(self, direction: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Apply the hyperbolic rotation that maps each cone's axis to `direction`, whose determinant is 1."""
        axis = (direction + self._identity) / np.sqrt(1 + direction[self._heads])[self._labels]
        products = self._sum_over_cones((axis * rows.T).T)
        return (axis * products[self._labels].T - self._reflection * rows.T).T

    def _apply_scaling(self, vector: np.ndarray) -> np.ndarray:
        return self._scale * self._apply_boost(self._scaling_point, vector)

    def compute_complementarity(self, step: tuple[np.ndarray, ...] | None = None, length: float = 0.0) -> float:
        if step is None:
            return float(self._slacks @ self._multipliers)
        return float((self._multipliers + length * step[0]) @ (self._slacks + length * step[1]))

    def linearise_equations(self, z: np.ndarray, mu: float) -> None:
        """Compute the residual, and the scaling W with Wλ = W⁻¹s, whose square is the D of the Newton equations."""
        self._residual = z - self._slacks
        slack_norms = np.sqrt(self._compute_determinants(self._slacks))[self._labels]
        multiplier_norms = np.sqrt(self._compute_determinants(self._multipliers))[self._labels]
        slacks, multipliers = self._slacks / slack_norms, self._multipliers / multiplier_norms
        normaliser = np.sqrt(2 + 2 * self._sum_over_cones(slacks * multipliers))[self._labels]
        self._scaling_point = (slacks + self._reflection * multipliers) / normaliser
        self._scale = np.sqrt(slack_norms / multiplier_norms)
        self._scaled = self._apply_scaling(self._multipliers)

    def scale_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return W⁻¹ times a vector or a matrix."""
        return (self._apply_boost(self._reflection * self._scaling_point, rows).T / self._scale).T

    def compute_right_side(self, mu: float, predictor: tuple[np.ndarray, ...] | None) -> np.ndarray:
        target = mu * self._identity
        if predictor is not None:
            target = target - self._multiply_jordan(self._apply_scaling(predictor[0]), self.scale_rows(predictor[1]))
        return self._residual + self._slacks - self._apply_scaling(self._divide_jordan(target, self._scaled))

    def complete_step(self, dual_change: np.ndarray, row_change: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the changes of the multipliers and of the slacks."""
        return -dual_change, row_change + self._residual

    def compute_shrink_rate(self, step: tuple[np.ndarray, ...]) -> float:
        """Return the reciprocal of the step length at which a slack or a multiplier leaves its cone."""
        rate = 0.0
        for vector, change in zip((self._multipliers, self._slacks), step):
            norms = np.sqrt(self._compute_determinants(vector))[self._labels]
            relative = self._apply_boost(self._reflection * vector / norms, change / norms)
            rate = max(rate, float((self._compute_tail_norms(relative) - relative[self._heads]).max()))
        return rate

    def apply_step(self, step: tuple[np.ndarray, ...], length: float) -> None:
        self._multipliers = self._multipliers + length * step[0]
        self._slacks = self._slacks + length * step[1]

    def project_duals(self, duals: np.ndarray) -> np.ndarray:
        """Return duals inside the cones, with each w shortened to at most its t."""
        heads = np.maximum(-duals[self._heads], 0.0)
        tail_norms = self._compute_tail_norms(duals)
        factors = np.where(tail_norms > heads, heads / np.where(tail_norms > 0, tail_norms, 1.0), 1.0)
        projected = factors[self._labels] * duals
        projected[self._heads] = -heads
        return projected

    def compute_conjugate_value(self, duals: np.ndarray) -> float:
        return 0.0
