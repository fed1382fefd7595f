"""Penalty terms with their logarithmic barriers, as functions of the flattened coefficients w.

A norm weight·‖z‖ is smoothed to the minimum over t of weight·t − μ·ln(t² − ‖z‖²). Up to a constant, that is
s − μ·ln(μ + s) with s = √(μ² + weight²·‖z‖²). Divided by μ, it is self-concordant.
"""

import math

import numpy as np


def _sum_smoothed_norms(weighted_norms: np.ndarray, mu: float) -> float:
    roots = np.hypot(mu, weighted_norms)
    return float((roots - mu * np.log1p(roots / mu)).sum())


def _remove_coordinates(basis: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return the columns of `basis` that are zero at `coordinates`."""
    return basis[:, ~basis[coordinates].any(0)]


class BarrierTerm:
    """A term of the penalty. Its magnitudes are zero exactly where it is not differentiable."""

    degree: int
    """The barrier parameter: on the central path, the term contributes at most degree·μ to the duality gap."""
    weights: np.ndarray | float

    def compute_magnitudes(self, w: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def compute_value(self, w: np.ndarray) -> float:
        return float((self.weights * self.compute_magnitudes(w)).sum())

    def compute_smoothed_value(self, w: np.ndarray, mu: float) -> float:
        return _sum_smoothed_norms(self.weights * self.compute_magnitudes(w), mu)

    def compute_derivatives(self, w: np.ndarray, mu: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient of the smoothed term, and a matrix B such that BᵀB is its Hessian."""
        raise NotImplementedError

    def restrict_basis(self, basis: np.ndarray, w: np.ndarray, is_zero: np.ndarray) -> np.ndarray:
        """Return a basis of a subspace of `basis`, near `w`, on which the magnitudes `is_zero` are zero."""
        raise NotImplementedError


class GroupNormTerm(BarrierTerm):
    """Σ weights[g]·‖w[labels == g]‖."""

    def __init__(self, labels: np.ndarray, weights: np.ndarray) -> None:
        self.weights = weights
        self.degree = 2 * int(np.count_nonzero(weights))
        self._labels = labels
        self._is_same_group = labels[:, None] == labels

    def compute_magnitudes(self, w: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(self._labels, w * w, len(np.atleast_1d(self.weights))))

    def compute_derivatives(self, w: np.ndarray, mu: float) -> tuple[np.ndarray, np.ndarray]:
        norms = self.compute_magnitudes(w)
        roots = np.hypot(mu, self.weights * norms)[self._labels]
        tangential_roots = np.asarray(self.weights)[self._labels] / np.sqrt(mu + roots)
        radial = w / np.maximum(norms, 1e-300)[self._labels]
        projector = np.outer(radial, radial) * self._is_same_group
        factor = np.eye(len(w)) - projector + np.sqrt(mu / roots)[:, None] * projector
        return tangential_roots**2 * w, tangential_roots[:, None] * factor

    def restrict_basis(self, basis: np.ndarray, w: np.ndarray, is_zero: np.ndarray) -> np.ndarray:
        return _remove_coordinates(basis, (is_zero & (self.weights > 0))[self._labels])


class DifferenceTerm(BarrierTerm):
    """weight·Σ|w[j + 1] − w[j]|. It must precede the other terms, because it replaces the basis."""

    def __init__(self, weight: float, size: int) -> None:
        self.weights = weight
        self.degree = 2 * (size - 1)
        self._differences = np.diff(np.eye(size), axis=0)

    def compute_magnitudes(self, w: np.ndarray) -> np.ndarray:
        return abs(np.diff(w))

    def compute_derivatives(self, w: np.ndarray, mu: float) -> tuple[np.ndarray, np.ndarray]:
        differences = np.diff(w)
        roots = np.hypot(mu, self.weights * differences)
        secants = self.weights**2 / (mu + roots)
        factor = np.sqrt(secants * mu / roots)[:, None] * self._differences
        return (secants * differences) @ self._differences, factor

    def restrict_basis(self, basis: np.ndarray, w: np.ndarray, is_zero: np.ndarray) -> np.ndarray:
        run_labels = np.concatenate([[0], np.cumsum(~is_zero)])
        return (run_labels[:, None] == np.arange(run_labels[-1] + 1)).astype(float)


class NuclearNormTerm(BarrierTerm):
    """weight times the sum of the singular values of w.reshape(shape)."""

    def __init__(self, weight: float, shape: tuple[int, ...]) -> None:
        self.weights = weight
        self.degree = 2 * min(shape)
        indices = np.arange(math.prod(shape)).reshape(shape)
        # w[_indices] is the matrix or its transpose, whichever is tall.
        self._indices = indices if shape[0] >= shape[1] else indices.T

    def compute_magnitudes(self, w: np.ndarray) -> np.ndarray:
        return np.linalg.svd(w[self._indices], compute_uv=False)

    def _build_rank_one_basis(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the array whose entry [i, j] is the outer product of left[i] and right[j], flattened like w."""
        basis = np.empty((len(left), len(right), self._indices.size))
        basis[:, :, self._indices] = left[:, None, :, None] * right[None, :, None, :]
        return basis

    def compute_derivatives(self, w: np.ndarray, mu: float) -> tuple[np.ndarray, np.ndarray]:
        left, values, right = np.linalg.svd(w[self._indices])
        rank = len(values)
        denominators = mu + np.hypot(mu, self.weights * values)
        dual_values = self.weights * values / denominators
        # 1 − dual_values², without cancellation.
        margins = 2 * mu / denominators
        # In the singular basis, the Hessian is diagonal on the symmetric part, the skew part and the remaining rows.
        numerators = self.weights**2 * np.outer(margins, margins) / mu
        symmetric = np.sqrt(numerators / (2 + 2 * np.outer(dual_values, dual_values)))
        skew = np.sqrt(numerators / (np.add.outer(margins, margins) + np.subtract.outer(dual_values, dual_values) ** 2))
        basis = self._build_rank_one_basis(left.T, right)
        square = basis[:rank]
        transposed = square.swapaxes(0, 1)
        gradient = (self.weights * dual_values) @ square[np.arange(rank), np.arange(rank)]
        factor = basis * (self.weights / np.sqrt(denominators))[:, None]
        factor[:rank] = (symmetric[:, :, None] * (square + transposed) + skew[:, :, None] * (square - transposed)) / 2
        return gradient, factor.reshape(len(w), len(w))

    def restrict_basis(self, basis: np.ndarray, w: np.ndarray, is_zero: np.ndarray) -> np.ndarray:
        right = np.linalg.svd(w[self._indices], full_matrices=False)[2]
        return self._build_rank_one_basis(np.eye(len(self._indices)), right[~is_zero]).reshape(-1, len(w)).T


class NonNegativeTerm(BarrierTerm):
    """The constraint w ≥ 0, with the barrier −μ·Σ ln w."""

    weights = 0.0

    def __init__(self, size: int) -> None:
        self.degree = size

    def compute_magnitudes(self, w: np.ndarray) -> np.ndarray:
        return w

    def compute_smoothed_value(self, w: np.ndarray, mu: float) -> float:
        return -mu * float(np.log(w).sum()) if w.min() > 0 else math.inf

    def compute_derivatives(self, w: np.ndarray, mu: float) -> tuple[np.ndarray, np.ndarray]:
        return -mu / w, np.diag(math.sqrt(mu) / w)

    def restrict_basis(self, basis: np.ndarray, w: np.ndarray, is_zero: np.ndarray) -> np.ndarray:
        return _remove_coordinates(basis, is_zero)
