"""Linear functions, half-spaces and affine sets."""

import math
from typing import Any

import numpy as np

from resolvent.backend.arrays import Array, compute_squared_modulus, conjugate, convert_like, detach_array, is_tensor
from resolvent.backend.autograd import make_gradient_carrier
from resolvent.backend.constant import Constant
from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.validation import as_constant_numpy, as_finite
from resolvent.backend.vectors import add_scaled, dot, norm
from resolvent.functions.constraints.balls import L2Ball
from resolvent.functions.constraints.sets import Set
from resolvent.functions.function import Function, Term, dot_with_constant
from resolvent.operators.matrix import Matrix, as_dense, to_double_precision


class Linear(Function):
    """The linear function Re⟨c, x⟩.

    Parameters
    ----------
    c : float or array_like
        The coefficients: a scalar, or an array with the shape of `x`.

    Examples
    --------
    >>> Linear([1.0, 2.0])([3.0, 4.0])
    11.0
    """

    separable = True
    smoothness = 0.0

    def __init__(self, c: ScalarOrArray) -> None:
        self.c = Constant(c, "c")
        self.constants = (self.c,)
        self.shape = self.c.shape

    def _value(self, x: Array) -> float:
        return dot_with_constant(x, self.c)

    def _grad(self, x: Array) -> Array:
        return self.c.to_match(x) + 0 * x

    def _prox(self, x: Array, step: Array) -> Array:
        return add_scaled(1, x, -step, self.c.to_match(x)) if type(step) is float else x - step * self.c.to_match(x)

    def _evaluate_conjugate(self, v: Array) -> float:
        return 0.0

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return self._grad(v)


class HalfSpace(Set):
    """The constraint Re⟨normal, x⟩ ≤ offset.

    Parameters
    ----------
    normal : array_like
        The non-zero outward normal, with the shape of `x`. It need not have unit length.
    offset : float, default 0
        The finite upper bound.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> HalfSpace([1.0, 1.0], 2.0).prox([3.0, 1.0])
    array([2., 0.])
    """

    def __init__(self, normal: ArrayLike, offset: float = 0.0) -> None:
        direction = as_finite(normal, "normal")
        offset = float(as_constant_numpy(offset, "offset")) if is_tensor(offset) else offset
        if not direction.ndim or not norm(direction) or not math.isfinite(offset):
            raise ValueError(
                "HalfSpace needs a non-zero array as its normal and a finite offset, "
                f"got a normal of shape {tuple(direction.shape)} and norm {norm(direction):g}, and offset={offset}"
            )
        self._normal = Constant(direction, "normal")
        self._offset = float(offset)
        self._squared_norm = dot(direction, direction)
        self.constants = (self._normal,)
        self.shape = self._normal.shape

    def _compute_excess(self, x: Array, offset: float) -> Array:
        """Return the least t ≥ 0 for which Re⟨normal, x − t·normal⟩ ≤ `offset`."""
        normal = self._normal.to_match(x)
        if is_tensor(x):
            excess = ((conjugate(normal) * x).sum().real - offset) / compute_squared_modulus(normal).sum()
            return excess * (excess > 0)
        return max((dot(x, normal) - offset) / self._squared_norm, 0.0)

    def nearest(self, x: Array) -> Array:
        return add_scaled(1, x, -self._compute_excess(x, self._offset), self._normal.to_match(x))

    def _evaluate_conjugate(self, v: Array) -> float:
        return self._offset * float(detach_array(self._compute_excess(v, 0.0)))

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return self._compute_excess(v, 0.0) * self._normal.to_match(v)


class AffineSet(Set):
    """The constraint Ax = b, for a matrix that is converted to dense form and factorised once.

    For a large or matrix-free operator, write `rv.L2Ball(0, b) @ A` instead.

    Parameters
    ----------
    A : array_like or sparse matrix
        The matrix, of shape (m, n). Its rows may be linearly dependent.
    b : float or array_like
        The right-hand side: a scalar, or an array of shape (m,).

    Raises
    ------
    ValueError
        If the equations have no solution.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> AffineSet([[1.0, 1.0]], [2.0]).prox([0.0, 0.0])
    array([1., 1.])
    """

    def __init__(self, A: Any, b: ScalarOrArray) -> None:
        matrix = as_constant_numpy(as_dense(A), "A")
        rhs = Constant(b, "b")
        if matrix.ndim != 2 or rhs.shape not in (None, matrix.shape[:1]):
            raise ValueError(
                f"AffineSet needs a matrix and one b per row, got A of shape {matrix.shape} and b of shape {rhs.shape}"
            )
        row_norms = np.linalg.norm(to_double_precision(matrix), axis=1)
        row_norms[row_norms == 0] = 1
        matrix = matrix / row_norms[:, None]
        target = rhs.host / row_norms
        rows, coordinates = _orthonormalise_rows(matrix, target)
        solution = rows.conj().T @ coordinates
        if norm(matrix @ solution - target) > 1e-6 * norm(target):
            raise ValueError("the problem is infeasible: no x satisfies Ax = b")
        if rhs.is_learned:
            pseudoinverse = Matrix(np.linalg.pinv(matrix) / row_norms)
            carrier = make_gradient_carrier(rhs.original_value).expand(len(matrix))
            solution = convert_like(solution, rhs.original_value) + pseudoinverse(carrier)
        self._rows = Matrix(rows)
        self._solution = Constant(solution, "the solution of Ax = b")
        self.data = (rhs,)
        self.constants = self._rows.constants
        self.shape = matrix.shape[1:]

    def as_equations(self) -> Term:
        """Express the constraint as equations with orthonormal rows.

        Returns
        -------
        Term
            The indicator of the point c, composed with the matrix Q, such that Qx = c is equivalent to Ax = b.
        """
        return Term(L2Ball(0, self._rows(self._solution.host)), self._rows)

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return self._rows.adjoint(self._rows(v))

    def nearest(self, x: Array) -> Array:
        return x - self._project_onto_conjugate_domain(x) + self._solution.to_match(x)

    def _evaluate_conjugate(self, v: Array) -> float:
        return dot_with_constant(v, self._solution)


def _orthonormalise_rows(matrix: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Q with orthonormal rows and c such that Qx = c gives the least-squares solutions of matrix·x = target."""
    if 0 < 2 * len(matrix) <= matrix.shape[1]:
        # Cholesky squares the condition number, but is several times faster than the SVD on well-conditioned rows.
        try:
            inverse = np.linalg.inv(np.linalg.cholesky(matrix @ matrix.conj().T))
            if np.linalg.norm(inverse, axis=0).max() < 10:
                return inverse @ matrix, inverse @ target
        except np.linalg.LinAlgError:
            pass
    left, values, rows = np.linalg.svd(matrix, full_matrices=False)
    is_nonzero = values > 1e-13 * values[0]
    if not is_nonzero.any():
        return 0 * matrix[:1], 0 * target[:1]
    return rows[is_nonzero], left[:, is_nonzero].conj().T @ target / values[is_nonzero]
