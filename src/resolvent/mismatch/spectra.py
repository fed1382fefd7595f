"""Estimated bounds on the extreme eigenvalues of a self-adjoint map, from matrix-vector products only."""

import math
from collections.abc import Callable

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.operators.norms import iterate_lanczos

LinearMap = Callable[[Array], Array]

_MAX_STEPS = 1500
# Safety margins, relative to the eigenvalue itself and to the eigenvalue of largest modulus.
_RELATIVE_MARGIN = 1e-5
_ABSOLUTE_MARGIN = 1e-8


def _compute_extreme_ritz_value(diagonal: list[float], off_diagonal: list[float], highest: bool) -> tuple[float, float]:
    """Return the highest or lowest Ritz value, and the distance from it within which an eigenvalue lies."""
    from scipy.linalg import eigh_tridiagonal

    index = (len(diagonal) - 1) * highest
    values, vectors = eigh_tridiagonal(diagonal, off_diagonal[:-1], select="i", select_range=(index, index))
    return float(values[0]), abs(off_diagonal[-1] * float(vectors[-1, 0]))


def bound_spectrum(
    apply_symmetric: LinearMap, start: Array, accuracy: float = _RELATIVE_MARGIN, both_ends: bool = True
) -> list[float]:
    """Return a lower bound on the smallest eigenvalue and an upper bound on the largest.

    Ritz values lie inside the spectrum, so each is moved outwards by its residual and a margin. Unless `both_ends` is
    true, only the upper bound is iterated to convergence.
    """
    bounds = [0.0, 0.0]
    is_converged = [not both_ends, False]
    next_check_step = 1.0
    for diagonal, off_diagonal in iterate_lanczos(apply_symmetric, start):
        if not math.isfinite(diagonal[-1] + off_diagonal[-1]):
            raise ValueError("the operators return NaN or infinity on finite input")
        if len(diagonal) < next_check_step and off_diagonal[-1] > _ABSOLUTE_MARGIN * np.abs(diagonal).max():
            continue
        next_check_step = min(1.05 * len(diagonal) + 1, _MAX_STEPS)
        pairs = [_compute_extreme_ritz_value(diagonal, off_diagonal, highest) for highest in (False, True)]
        scale = max(abs(value) for value, _ in pairs)
        for end, (value, residual) in enumerate(pairs):
            margin = max(accuracy * abs(value), _ABSOLUTE_MARGIN * scale)
            direction = 2 * end - 1
            if not is_converged[end] or direction * (value - bounds[end]) > 0:
                bounds[end] = value + direction * (residual + 2 * margin)
                is_converged[end] = residual <= margin
        if (is_converged[1] and (is_converged[0] or not both_ends)) or len(diagonal) >= _MAX_STEPS:
            break
    return bounds
