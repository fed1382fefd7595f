"""Affine maps with derived constants, for network layers and linear monotone operators."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.constant import Constant
from resolvent.backend.types import NumericArray, ScalarOrArray
from resolvent.fixedpoint.bounds import Bound
from resolvent.fixedpoint.maps import Map
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import OperatorLike, as_dense, as_operator, to_double_precision
from resolvent.operators.selection import Layout

# Maximum number of rows for which the eigenvalues of the symmetric part are computed.
_MAX_DENSE_SIZE = 1000


def _get_small_square_matrix(operator: LinearOperator) -> np.ndarray | None:
    is_small = operator.input_shape == operator.output_shape and math.prod(operator.input_shape) <= _MAX_DENSE_SIZE
    matrix = operator.matrix() if is_small else None
    return None if matrix is None else to_double_precision(as_dense(matrix))


def affine_map(A: OperatorLike, offset: ScalarOrArray = 0.0) -> Map:
    """Create the map ``x -> A x + offset``.

    Its Lipschitz constant is ‖A‖. A square matrix of at most 1000 rows is also tested for monotonicity and
    cocoercivity.

    Parameters
    ----------
    A : LinearOperator or matrix
        Linear part.
    offset : scalar or array_like, default 0.0
        Constant part. An array must have the output shape of `A`.

    Returns
    -------
    Map
        The map, with the constants that could be derived.

    Examples
    --------
    >>> affine_map([[2.0, 0.0], [0.0, 1.0]], 1.0)(np.ones(2))
    array([3., 2.])
    """
    operator = as_operator(A)
    shift = Constant(offset, "offset")
    if shift.shape not in (None, operator.output_shape):
        raise ValueError(f"offset has shape {shift.shape}, but {operator!r} returns shape {operator.output_shape}")
    norm = operator.get_norm_bound()
    matrix = _get_small_square_matrix(operator)
    monotone = cocoercive = None
    if matrix is not None and norm.value:
        symmetric = (matrix + matrix.conj().T) / 2
        tolerance = 1e-13 * norm.value
        eigenvalues = np.linalg.eigvalsh(symmetric)
        monotone = Bound(0.0) if eigenvalues[0] >= -tolerance else None
        if monotone and np.abs(matrix - symmetric).max() <= tolerance:
            cocoercive = Bound(1 / eigenvalues[-1])
        elif eigenvalues[0] > tolerance:
            cocoercive = Bound(1 / np.linalg.eigvalsh(matrix.conj().T @ np.linalg.solve(symmetric, matrix))[-1])
    return Map(
        lambda x: (y := operator(x)) + shift.to_match(y), lipschitz=norm, monotone=monotone, cocoercive=cocoercive
    )


def skew_map(A: OperatorLike) -> Map:
    """Create the skew-symmetric map ``(x, v) -> (A* v, -A x)``.

    The map is monotone and ‖A‖-Lipschitz, but never cocoercive.

    Parameters
    ----------
    A : LinearOperator or matrix
        Operator that couples the primal variable x and the dual variable v.

    Returns
    -------
    Map
        A map on the vector that concatenates the flattened x and v.

    Examples
    --------
    >>> skew_map([[2.0]])(np.array([1.0, 3.0]))
    array([ 6., -2.])
    """
    operator = as_operator(A)
    layout = Layout((operator.input_shape, operator.output_shape))

    def apply_skew(z: Array) -> Array:
        x, v = layout.split(z)
        return layout.join([operator.adjoint(v), -operator(x)])

    return Map(apply_skew, lipschitz=operator.get_norm_bound(), monotone=Bound(0.0, operator.basis))


def linear_resolvent(A: OperatorLike, offset: ScalarOrArray = 0.0) -> Callable[[NumericArray, float], NumericArray]:
    """Create the resolvent of the monotone map ``x -> A x + offset``.

    Parameters
    ----------
    A : LinearOperator or matrix
        Square matrix of at most 1000 rows, with ``A + A*`` positive semidefinite.
    offset : scalar or array_like, default 0.0
        Constant part of the map.

    Returns
    -------
    callable
        A function of ``(x, step)`` that returns the solution p of ``p + step * (A p + offset) = x``.

    Raises
    ------
    ValueError
        If `A` is not a small, square, monotone matrix, or if it requires a gradient.

    References
    ----------
    H. H. Bauschke and P. L. Combettes, "Convex Analysis and Monotone Operator Theory in Hilbert Spaces", second
    edition, Springer, 2017.

    Examples
    --------
    >>> linear_resolvent([[1.0]])(np.array([4.0]), 1.0)
    array([2.])
    """
    matrix = _get_small_square_matrix(as_operator(A))
    shift = Constant(offset, "offset")
    if as_operator(A).is_learned:
        raise ValueError("linear_resolvent computes no gradient with respect to A; pass A.detach()")
    if matrix is None or not (affine_map(A, offset).monotone or not matrix.any()):
        raise ValueError(
            f"linear_resolvent requires a square matrix A of at most {_MAX_DENSE_SIZE} rows "
            f"with A + A* positive semidefinite, got {as_operator(A)!r}"
        )
    invert = lru_cache(1)(lambda step: as_operator(np.linalg.inv(np.eye(len(matrix)) + step * matrix)))
    return lambda x, step: invert(step)(x - step * shift.to_match(x))
