"""Least squares plus a norm for a batch of alphas, by Douglas-Rachford steps in the eigenbasis of the Gram matrix."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.schemes.working_set.datafits import EPSILON

BatchProx = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""The prox of the norm for a batch of points, with one step size per point."""
_RELAXATION = 1.7
_PENALTY_UPDATE_STEPS = 2, 5, 10, 20, 40, 80


class DiagonalisedLoss(NamedTuple):
    """value_at_zero + Σ (eigenvalues·t²/2 − correlations·t), where t = w @ eigenvectors and w has a row per target."""

    eigenvalues: np.ndarray
    """Positive and increasing."""
    eigenvectors: np.ndarray | None
    """None if the norm is invariant under the change of basis, so that t itself is the unknown."""
    correlations: np.ndarray
    value_at_zero: float

    def change_basis(self, w: np.ndarray, inverse: bool = False) -> np.ndarray:
        if self.eigenvectors is None:
            return w
        basis = self.eigenvectors.T if inverse else self.eigenvectors
        return (w.reshape(-1, len(self.eigenvalues)) @ basis).reshape(w.shape)


def _compute_batch_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(first.reshape(len(first), -1), second.reshape(len(first), -1))


class StackedIteration(Iteration):
    """An alpha leaves the batch once its duality gap is within `tol`. Until then its entry of `gaps` is infinite.

    The prox gives a point w and a subgradient s at w. With e = ∇f(w) + s and the Gram matrix G, the gap is e·G⁻¹e/2.
    """

    name = "douglas-rachford"
    stationary = False
    assessment_cost = 0.0
    first_check_step = 1

    def __init__(self, loss: DiagonalisedLoss, prox: BatchProx, alphas: np.ndarray, x0: np.ndarray) -> None:
        self._loss = loss
        self._prox = prox
        self._alphas = alphas
        self._x0 = x0
        self.coefs = np.zeros((len(alphas), *x0.shape))
        self.objectives = np.zeros(len(alphas))
        self.gaps = np.full(len(alphas), math.inf)
        self._active = np.arange(len(alphas))
        self._step_count = 0
        self._mean_curvature = math.exp(np.log(loss.eigenvalues).mean())
        self._penalties = np.full((len(alphas), 1, 1), self._mean_curvature)

    def create_initial_state(self) -> State:
        loss = self._loss
        gradient = loss.change_basis(loss.eigenvalues * loss.change_basis(self._x0) - loss.correlations, inverse=True)
        return (self._x0 - gradient / self._penalties,)

    def step(self, z: State, assess: bool) -> Step:
        (v,) = z
        loss = self._loss
        active = self._active
        penalties = self._penalties
        w = self._prox(v, self._alphas[active] / penalties[:, 0, 0])
        subgradient = penalties * (v - w)
        t = loss.change_basis(w)
        gradient = loss.eigenvalues * t - loss.correlations
        squared_norms = _compute_batch_dots(w, w)
        residual = gradient + loss.change_basis(subgradient)
        losses = loss.value_at_zero + _compute_batch_dots(gradient - loss.correlations, t) / 2
        objectives = losses + _compute_batch_dots(subgradient, w)
        rounding_errors = 16 * EPSILON * (2 * loss.value_at_zero + loss.eigenvalues[-1] * squared_norms)
        gaps = _compute_batch_dots(residual, residual / loss.eigenvalues) / 2 + rounding_errors
        self._step_count += 1
        if self._step_count in _PENALTY_UPDATE_STEPS:
            penalties = self._balance_penalties(_compute_batch_dots(subgradient, subgradient), squared_norms)
            v = w + subgradient / penalties
        v = v - _RELAXATION * loss.change_basis(residual / (loss.eigenvalues + penalties), inverse=True)
        is_converged = gaps <= self.tol * (objectives - gaps)
        self.coefs[active] = w
        self.objectives[active] = objectives
        self.gaps[active[is_converged]] = gaps[is_converged]
        self._active = active[~is_converged]
        self._penalties = penalties[~is_converged]
        worst = int((gaps / objectives).argmax())
        lower = max(objectives[worst] - gaps[worst], 0.0)
        return (v[~is_converged],), Assessment(w[worst], objective=objectives[worst], lower=lower)

    def _balance_penalties(self, dual_squares: np.ndarray, primal_squares: np.ndarray) -> np.ndarray:
        """Return ‖s‖/‖w‖ for each alpha, or its geometric mean with the mean curvature if that is larger."""
        ratios = np.sqrt(dual_squares / (primal_squares + 1e-100 * dual_squares + 1e-300))
        penalties = np.sqrt(ratios * np.maximum(ratios, self._mean_curvature))
        return np.clip(penalties, self._loss.eigenvalues[0], self._loss.eigenvalues[-1])[:, None, None]
