"""The Newton direction on a manifold by a Cholesky factorisation, for small problems with a constant Hessian."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg.lapack import dpotrs

from resolvent.backend.arrays import Array, is_complex
from resolvent.backend.cpu.blas_threads import use_single_blas_thread
from resolvent.backend.vectors import norm
from resolvent.functions.function import Function, Term
from resolvent.functions.manifolds import Manifold

# Up to this number of unknowns, the Hessian of a quadratic is stored as a dense matrix.
_MAX_DENSE_HESSIAN_SIZE = 400


def has_small_constant_hessian(terms: Sequence[Term], x: Array) -> bool:
    """Return whether the smooth `terms` are quadratic, and `x` is a small real NumPy array."""
    if not isinstance(x, np.ndarray) or x.size > _MAX_DENSE_HESSIAN_SIZE or is_complex(x):
        return False
    return all(term.function.get_pointwise_form(x) for term in terms if term.function.has_grad)


def build_dense_hessian(smooth: Function, x: np.ndarray) -> np.ndarray:
    """Return the Hessian of `smooth` at `x` as a float64 matrix of shape (x.size, x.size)."""
    unit_vectors = np.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
    return np.array(list(map(smooth._create_hessian_product(x), unit_vectors)), float).reshape(x.size, -1)


@use_single_blas_thread()
def compute_factorised_direction(
    manifold: Manifold,
    basis: np.ndarray,
    dense_hessian: np.ndarray,
    gradient: Array,
    riemannian_gradient: Array,
    damping: float,
) -> Array:
    """Solve the Newton system in the coordinates of the tangent `basis`, or return zero if that fails.

    `dense_hessian` and `gradient` are the Euclidean derivatives of ℓ. The Riemannian Hessian is shifted by
    `damping`·‖riemannian_gradient‖/‖x‖, and the shift is increased until the matrix is positive definite.
    """
    rows = basis.reshape(len(basis), -1)
    hessian = (rows @ dense_hessian + manifold.curvature(basis, gradient).reshape(rows.shape)) @ rows.T
    shift_scale = norm(riemannian_gradient) / norm(manifold.point)
    rhs = -rows @ riemannian_gradient.ravel()
    shift = damping * shift_scale
    for _ in range(40):
        try:
            lower_factor = np.linalg.cholesky(hessian + shift * np.eye(len(rows)))
            coefficients, _ = dpotrs(lower_factor.T, rhs)
            return (coefficients @ rows).reshape(riemannian_gradient.shape).astype(riemannian_gradient.dtype)
        except np.linalg.LinAlgError:
            shift = max(10 * shift, shift_scale, 1e-14 * abs(hessian).max())
    return 0 * riemannian_gradient
