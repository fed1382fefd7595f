"""The barrier method, with Newton steps from QR factorisations.

It forms no Gram matrix and is invariant under the scaling of columns, so it handles mixed units and condition
numbers up to about 1e9. Its lower bound comes from the Newton decrement (Nesterov, "Introductory Lectures on Convex
Optimization", theorem 4.2.7), which stays accurate where rounding errors hide the feasibility of a dual point.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from resolvent.learn.barrier.terms import BarrierTerm, NonNegativeTerm
from resolvent.operators.matrix import as_dense
from resolvent.schemes.working_set.datafits import EPSILON, QuadraticDatafit
from resolvent.schemes.working_set.quadratic_model import CALL_COST, estimate_matmul_cost

MAX_BARRIER_UNKNOWNS = 300
_BATCH_ROWS = 4096
_MU_REDUCTION = 0.1
# A point counts as central if its Newton decrement is below this value.
_MAX_DECREMENT = 0.1
_MAX_CENTRING_STEPS = 60
# Relative to the column norms. Unpenalised directions with smaller singular values are treated as null directions.
_RANK_RTOL = 1e-11
# Zeros are recognised from the last two central points, which needs a small gap whatever the requested tolerance.
_MAX_TOL = 1e-11
_MIN_TOL = 1e-13


def can_use_barrier(datafit: QuadraticDatafit) -> bool:
    is_small = datafit.design.n_features * datafit.n_targets <= MAX_BARRIER_UNKNOWNS
    return is_small and not datafit.design.is_remote and datafit.value_at_zero > 0


def estimate_barrier_cost(size: int) -> float:
    """Return the cost of a typical solve with `size` unknowns, in the units of `quadratic_model`."""
    return 80 * (10 * CALL_COST + estimate_matmul_cost(16 * size**3))


def reduce_least_squares(datafit: QuadraticDatafit) -> tuple[np.ndarray, np.ndarray]:
    """Return A and y with few rows, such that ½‖Aw − y‖² is the loss of the flattened coefficients w."""
    design = datafit.design
    factor = np.empty((0, design.n_features + datafit.n_targets))
    for first in range(0, design.n_samples, _BATCH_ROWS):
        rows = slice(first, first + _BATCH_ROWS)
        batch = np.hstack([as_dense(design.matrix[rows]) - datafit.means, datafit.y.T[rows]])
        factor = np.linalg.qr(np.vstack([factor, np.sqrt(datafit.curvature[rows, None]) * batch]), mode="r")
    return np.kron(factor[:, : design.n_features], np.eye(datafit.n_targets)), factor[:, design.n_features :].ravel()


class BarrierResult(NamedTuple):
    w: np.ndarray
    objective: float
    gap: float
    steps: int


class _CentralPoint(NamedTuple):
    w: np.ndarray
    factor: np.ndarray
    """The upper triangular R for which RᵀR is the Hessian at `w`."""
    lower: float
    """A lower bound on the minimum."""


class BarrierProblem:
    """Minimises ½‖Aw − y‖² + Σ ridge·w²/2 + the sum of `terms`."""

    def __init__(
        self, A: np.ndarray, y: np.ndarray, terms: Sequence[BarrierTerm], ridge: np.ndarray | None = None
    ) -> None:
        if ridge is not None and ridge.any():
            A = np.vstack([A, np.diag(np.sqrt(ridge))])
            y = np.concatenate([y, np.zeros(len(ridge))])
        self._A = A
        self._y = y
        self._terms = terms
        self._degree = sum(term.degree for term in terms)
        self._column_norms = np.linalg.norm(A, axis=0)
        self._is_nonnegative = any(isinstance(term, NonNegativeTerm) for term in terms)
        self._steps = 0

    def compute_objective(self, w: np.ndarray) -> float:
        residual = self._A @ w - self._y
        return float(residual @ residual) / 2 + sum(term.compute_value(w) for term in self._terms)

    def minimise_objective(self, tol: float, floor: float, max_iter: int) -> BarrierResult:
        """Follow the central path. `tol` is relative to the larger of the objective and `floor`."""
        target = min(max(tol / 4, _MIN_TOL), _MAX_TOL)
        mu = float(self._y @ self._y) / max(self._degree, 1)
        w = self._create_initial_point(mu)
        points: list[_CentralPoint] = []
        while point := self._find_central_point(w, mu, max_iter):
            points = [*points[-1:], point]
            if mu * max(self._degree, 1) <= target * max(point.lower, floor):
                break
            mu *= _MU_REDUCTION
            # The central path becomes linear in μ.
            w = point.w
            predicted = w + _MU_REDUCTION * (w - points[0].w)
            w = predicted if self._compute_change(w, predicted - w, mu) < 0 else w
        lower = max([0.0, *(point.lower for point in points)])
        if len(points) == 2:
            w = self._identify_structure(points[0], points[1], lower + tol / 2 * max(lower, floor))
        objective = self.compute_objective(w)
        magnitude = float(self._column_norms @ abs(w) + np.linalg.norm(self._y))
        gap = max(objective - lower, 0.0) + 8 * EPSILON * objective + (8 * EPSILON * magnitude) ** 2
        return BarrierResult(w, objective, gap, self._steps)

    def _create_initial_point(self, mu: float) -> np.ndarray:
        size = len(self._column_norms)
        if not self._is_nonnegative:
            return np.zeros(size)
        # At this point, each coordinate changes the loss and the penalty by about μ at most.
        weights = sum(term.compute_value(np.ones(size)) for term in self._terms) / size
        return 1 / np.maximum(self._column_norms / math.sqrt(mu) + weights / mu, 1e-100)

    def _compute_change(self, w: np.ndarray, displacement: np.ndarray, mu: float) -> float:
        """Return the change of the smoothed objective from `w` to w + displacement."""
        product = self._A @ displacement
        change = float(product @ (self._A @ w - self._y + product / 2))
        for term in self._terms:
            change += term.compute_smoothed_value(w + displacement, mu) - term.compute_smoothed_value(w, mu)
        return change

    def _compute_newton_step(self, w: np.ndarray, mu: float) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the Newton direction, the decrement of the smoothed objective over μ, and the Hessian's factor."""
        gradient = (self._A @ w - self._y) @ self._A
        blocks = [self._A]
        for term in self._terms:
            term_gradient, term_factor = term.compute_derivatives(w, mu)
            gradient += term_gradient
            blocks.append(term_factor)
        is_unpenalised = ~np.any([block.any(0) for block in blocks[1:]], axis=0) if self._terms else True
        damping = np.where(is_unpenalised, _RANK_RTOL, 8 * EPSILON) * self._column_norms
        factor = np.linalg.qr(np.vstack([*blocks, np.diag(damping + 1e-150)]), mode="r")
        whitened = solve_triangular(factor, gradient, trans="T", check_finite=False)
        direction = -solve_triangular(factor, whitened, check_finite=False)
        return direction, math.sqrt(whitened @ whitened / mu), factor

    def _find_central_point(self, w: np.ndarray, mu: float, max_iter: int) -> _CentralPoint | None:
        """Take damped Newton steps from `w`. Return None if rounding errors or `max_iter` stop them."""
        for _ in range(min(_MAX_CENTRING_STEPS, max_iter - self._steps)):
            self._steps += 1
            direction, decrement, factor = self._compute_newton_step(w, mu)
            if not math.isfinite(decrement):
                return None
            if decrement < _MAX_DECREMENT:
                excess = self._degree + (decrement + math.sqrt(self._degree)) * decrement / (1 - decrement)
                return _CentralPoint(w, factor, self.compute_objective(w) - mu * excess)
            # Self-concordance guarantees a decrease at the step 1 / (1 + decrement).
            step = 1.0
            while step * (1 + decrement) > 1 and (
                self._compute_change(w, step * direction, mu) > -0.1 * step * mu * decrement**2
            ):
                step /= 2
            w = w + step * direction
        return None

    def _identify_structure(self, previous: _CentralPoint, last: _CentralPoint, max_objective: float) -> np.ndarray:
        """Return `last.w` with exact zeros, ties or rank, if that keeps the objective below `max_objective`.

        A magnitude that is zero at the solution shrinks in proportion to μ, and any other converges.
        """
        for max_ratio in 0.6, 0.2, 0.11:
            basis = np.eye(len(last.w))
            for term in self._terms:
                is_zero = term.compute_magnitudes(last.w) <= max_ratio * term.compute_magnitudes(previous.w)
                basis = term.restrict_basis(basis, last.w, is_zero)
            w = np.zeros(len(last.w))
            if basis.size:
                # Project in the metric of the Hessian, so that the other coefficients compensate.
                orthogonal, triangular = np.linalg.qr(last.factor @ basis)
                w = basis @ solve_triangular(triangular, (last.factor @ last.w) @ orthogonal, check_finite=False)
            w = np.maximum(w, 0) if self._is_nonnegative else w
            if self.compute_objective(w) <= max(max_objective, self.compute_objective(last.w)):
                return w
        return last.w
