"""The ridge problem solved by orthogonal factorisations, for matrices whose Gram matrix loses too many digits."""

import math

import numpy as np
import scipy.linalg

from resolvent.backend.arrays import Array, convert_like, to_numpy
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step

_EPSILON = 2.0**-52


class OrthogonalIteration(Iteration):
    """Iterative refinement with a QR factorisation, in a basis of the numerical row space of A.

    The rank is that of A with unit columns, so the units of the unknowns do not affect it. With weight 0, the
    iterates converge to the minimum-norm solution.
    """

    name = "direct"
    stationary = False
    assessment_cost = 0.0
    first_check_step = 1

    def __init__(self, A: np.ndarray, y: Array, weight: float, like: Array) -> None:
        """`like` has the shape and type of the solution."""
        self._A = A
        self._y = to_numpy(y).reshape(len(A), -1)
        self._weight = weight
        self._like = like
        self._column_norms = norms = np.linalg.norm(A, axis=0)
        left, values, _ = np.linalg.svd(A / (norms + (norms == 0)), full_matrices=False)
        self._range_adjoint = left[:, values > 8 * _EPSILON * max(A.shape) * values[0]].conj().T
        reduced = self._range_adjoint @ A
        # With sorted rows and column pivoting, Householder QR is accurate for each row, whatever its scale.
        order = np.argsort(-norms)
        self._row_space = scipy.linalg.qr(reduced.conj().T[order], mode="economic", pivoting=True)[0][np.argsort(order)]
        stacked = np.vstack([reduced @ self._row_space, math.sqrt(weight) * np.eye(len(reduced))])
        self._orthogonal, self._triangular = np.linalg.qr(stacked)

    def create_initial_state(self) -> State:
        return (np.zeros((self._A.shape[1], self._y.shape[1])),)

    def _project_residual(self, x: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the coordinates of the residual that a step can remove, and the objective."""
        residual = self._y - self._A @ x
        penalty_residual = -math.sqrt(self._weight) * (self._row_space.conj().T @ x)
        coordinates = self._orthogonal.conj().T @ np.vstack([self._range_adjoint @ residual, penalty_residual])
        return coordinates, float(np.linalg.norm(residual) ** 2 + self._weight * np.linalg.norm(x) ** 2) / 2

    def step(self, z: State, assess: bool) -> Step:
        (x,) = z
        x = x + self._row_space @ scipy.linalg.solve_triangular(self._triangular, self._project_residual(x)[0])
        coordinates, objective = self._project_residual(x)
        rounding_error = 2 * _EPSILON * float(np.linalg.norm(self._column_norms @ abs(x)))
        # This is twice the exact error, as a margin for the rounding errors of the factorisation.
        error = float(np.linalg.norm(coordinates)) ** 2 + rounding_error**2
        lower = max(objective * (1 - 1e-15) - error, 0.0)
        return (x,), Assessment(convert_like(x.reshape(self._like.shape), self._like), objective=objective, lower=lower)

    def describe(self) -> list[str]:
        return ["Steps: the normal equations lost too many digits, so a QR factorisation of A replaced them."]
