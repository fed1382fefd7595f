"""The linear equations of one interior-point step.

NumPy factorises, and only SciPy's single-threaded routines substitute, so that their two thread pools never compete.
"""

import numpy as np

# Below this reciprocal condition number of the factor, the normal equations lose too many digits.
_MIN_CHOLESKY_RCOND = 1e-6
# A column is dependent if its distance from the span of the others is below this fraction of its norm.
_RANK_TOLERANCE = 1e-13


def factorise_gram(gram: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the upper Cholesky factor and its reciprocal condition number in the 1-norm, which is 0 on failure."""
    from scipy.linalg.lapack import get_lapack_funcs

    if not gram.size:
        return gram, 1.0
    try:
        factor = np.linalg.cholesky(gram).conj().T
    except np.linalg.LinAlgError:
        return gram, 0.0
    return factor, float(get_lapack_funcs("trcon", (factor,))(factor)[0])


class NewtonSystem:
    """Solves ``w − B·d = a`` and ``Bᵀ·w = b`` for a matrix B with independent columns, which it overwrites.

    It uses the normal equations where B is well conditioned, and otherwise a QR factorisation, which stays accurate
    when the norms of the rows differ by many orders of magnitude.
    """

    def __init__(self, matrix: np.ndarray) -> None:
        from scipy.linalg.blas import dtrsv

        self._substitute = dtrsv
        self._column_norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
        self._matrix = np.divide(matrix, self._column_norms, out=matrix)
        self._basis: np.ndarray | None = None
        self._triangle, rcond = factorise_gram(matrix.T @ matrix)
        if not rcond > _MIN_CHOLESKY_RCOND:
            # Householder reflections keep the small rows accurate if the largest rows come first.
            order = np.argsort(-np.einsum("ij,ij->i", matrix, matrix))
            basis, triangle = np.linalg.qr(matrix[order])
            self._triangle = np.asfortranarray(triangle)
            self._basis = np.empty_like(basis)
            self._basis[order] = basis

    def solve_equations(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (w, d), after one step of iterative refinement."""
        if not len(b):
            return a, b
        b = b / self._column_norms
        w, d = self._solve_once(a, b)
        w_change, d_change = self._solve_once(a - w + self._matrix @ d, b - self._matrix.T @ w)
        return w + w_change, (d + d_change) / self._column_norms

    def _solve_once(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._basis is None:
            d = self._substitute(self._triangle, self._substitute(self._triangle, b - self._matrix.T @ a, trans=1))
            return a + self._matrix @ d, d
        coordinates = self._substitute(self._triangle, b, trans=1) - self._basis.T @ a
        return a + self._basis @ coordinates, self._substitute(self._triangle, coordinates)


def find_independent_columns(matrix: np.ndarray) -> np.ndarray:
    """Return the indices of a largest set of columns that are linearly independent to rounding error."""
    is_nonzero = matrix != 0
    if is_nonzero[is_nonzero.sum(axis=1) == 1].any(axis=0).all():
        return np.arange(matrix.shape[1])
    if not is_nonzero.any():
        return np.arange(0)
    for axis in 1, 0:
        norms = np.linalg.norm(matrix, axis=axis, keepdims=True)
        matrix = matrix / np.where(norms > 0, norms, 1.0)
    if factorise_gram(matrix.T @ matrix)[1] > _MIN_CHOLESKY_RCOND:
        return np.arange(matrix.shape[1])
    from scipy.linalg import qr

    triangle, order = qr(matrix, mode="r", pivoting=True, check_finite=False)
    return np.sort(order[: np.count_nonzero(abs(np.diag(triangle)) > _RANK_TOLERANCE)])
