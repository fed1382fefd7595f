"""Numba kernels for an upper Cholesky factor R that is updated as the support changes."""

import math

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_kernel
from resolvent.schemes.working_set.records import DAMPING, HessianColumns, PenaltyArrays

# Unsigned indices let Numba omit the check for negative indices.
uint = np.uint64


@jit_kernel
def _solve_triangular(upper: Array, size: int, vector: Array, include_backward: bool) -> None:
    """Overwrite `vector` with R⁻ᵀ vector, and then with R⁻¹ times that if `include_backward`."""
    for i in range(size):
        vector[i] /= upper[i, i]
        row = upper[i, i + 1 : size]
        tail = vector[i + 1 : size]
        factor = vector[i]
        for j in range(len(row)):
            tail[j] -= factor * row[j]
    for i in range(size - 1 if include_backward else -1, -1, -1):
        row = upper[i, i + 1 : size]
        tail = vector[i + 1 : size]
        total = 0.0
        for j in range(len(row)):
            total += row[j] * tail[j]
        vector[i] = (vector[i] - total) / upper[i, i]


@jit_kernel
def solve_cholesky(upper: Array, vector: Array) -> Array:
    """Overwrite `vector` with (RᵀR)⁻¹ vector, and return it."""
    # A literal flag would make Numba compile `_solve_triangular` once for each value.
    _solve_triangular(upper, len(vector), vector, len(vector) > 0)
    return vector


@jit_kernel
def _remove_zeros(upper: Array, order: Array, size: int, w: Array) -> int:
    """Remove the coordinates where `w` is zero from R by Givens rotations, in one pass. Return the new size."""
    retained = np.flatnonzero(w[order[:size]])
    removed_count = 0
    if len(retained) == size:
        return size
    removed_rows = np.empty((size - len(retained), len(retained)))
    count = 0
    for i in range(size):
        is_retained = w[order[i]] != 0
        row = upper[count] if is_retained else removed_rows[removed_count]
        for j in range(count, len(retained)):
            row[uint(j)] = upper[i, uint(retained[j])]
        if not is_retained:
            removed_count += 1
            continue
        tail = row[count : len(retained)]
        for r in range(removed_count):
            removed_row = removed_rows[r, count:]
            radius = math.sqrt(tail[0] ** 2 + removed_row[0] ** 2)
            cosine, sine = tail[0] / radius, removed_row[0] / radius
            for j in range(len(tail)):
                tail[j], removed_row[j] = (
                    cosine * tail[j] + sine * removed_row[j],
                    cosine * removed_row[j] - sine * tail[j],
                )
        order[count] = order[i]
        count += 1
    return count


@jit_kernel
def compute_newton_direction(
    columns: HessianColumns,
    penalty: PenaltyArrays,
    gradient: Array,
    w: Array,
    product: Array,
    upper: Array,
    order: Array,
    size: int,
    ridge: Array,
) -> tuple[Array, Array]:
    """Update R to the support of `w`; return the gradient and the Newton direction there, in the new `order`.

    Before and after the call, RᵀR is the Gram matrix plus diag(ridge) on the coordinates order[:size].
    """
    size = _remove_zeros(upper, order, size, w)
    is_factorised = np.zeros(len(w), np.bool_)
    column = np.empty(len(order))
    for i in range(size):
        is_factorised[order[i]] = True
    for k in range(len(w)):
        if w[k] != 0 and not is_factorised[k]:
            products = columns.values[columns.starts[k] :]
            for i in range(size):
                column[i] = products[order[i]]
            _solve_triangular(upper, size, column, size < 0)
            pivot = products[k] + ridge[k]
            for i in range(size):
                upper[i, size] = column[i]
                pivot -= column[i] ** 2
            upper[size, size] = math.sqrt(max(pivot, 0.0) + DAMPING * products[k])
            order[size] = k
            size += 1
    face_gradient = np.empty(size)
    direction = np.empty(size)
    for i in range(size):
        k = order[i]
        face_gradient[i] = gradient[k] + product[k] + penalty.l2[k] * w[k] + math.copysign(penalty.l1[k], w[k])
        direction[i] = -face_gradient[i]
    return face_gradient, solve_cholesky(upper, direction)
