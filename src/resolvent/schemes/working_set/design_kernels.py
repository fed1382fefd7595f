"""Numba kernels that pass over a float32 or float64 matrix and accumulate in float64.

A line is a contiguous row or column. Kernels with `start` and `stop` process that chunk of a parallel loop.
"""

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_inline_scalar, jit_kernel

# Unsigned indices let Numba omit the check for negative indices.
uint = np.uint64


@jit_kernel
def correlate_lines(start: int, stop: int, lines: Array, selected: Array, vector: Array, out: Array) -> None:
    """Set out[k] = lines[selected[k]]·vector. An empty `selected` selects all lines."""
    for k in range(start, stop):
        line = lines[selected[k] if len(selected) else k]
        total = 0.0
        for i in range(len(line)):
            total += line[i] * vector[i]
        out[k] = total


@jit_kernel
def combine_lines(start: int, stop: int, lines: Array, selected: Array, factors: Array) -> Array:
    """Return Σ factors[k]·lines[selected[k]]. An empty `selected` selects all lines."""
    out = np.zeros(lines.shape[1])
    for k in range(start, stop):
        line = lines[selected[k] if len(selected) else k]
        factor = factors[k]
        if factor != 0:
            for i in range(len(line)):
                out[i] += factor * line[i]
    return out


@jit_kernel
def correlate_selected_entries(
    start: int, stop: int, lines: Array, selected: Array, factors: Array, out: Array
) -> None:
    """Set out[i] = lines[i, selected]·factors."""
    for i in range(start, stop):
        total = 0.0
        for k in range(len(selected)):
            total += lines[i, uint(selected[k])] * factors[k]
        out[i] = total


@jit_kernel
def compute_column_major_moments(
    start: int, stop: int, columns: Array, weights: Array, vector: Array, out: Array
) -> None:
    """Write the result of `Design.compute_moments` for a chunk of columns to `out`."""
    for j in range(start, stop):
        column = columns[j]
        first_moment = 0.0
        second_moment = 0.0
        product = 0.0
        for i in range(len(column)):
            entry = np.float64(column[i])
            first_moment += weights[i] * entry
            second_moment += weights[i] * entry * entry
            product += vector[i] * entry
        out[0, j] = first_moment
        out[1, j] = second_moment
        out[2, j] = product


@jit_kernel
def compute_row_major_moments(start: int, stop: int, rows: Array, weights: Array, vector: Array) -> Array:
    """Return the contribution of a chunk of rows to `Design.compute_moments`."""
    out = np.zeros((3, rows.shape[1]))
    first_moment = out[0]
    second_moment = out[1]
    product = out[2]
    for i in range(start, stop):
        row = rows[i]
        weight = weights[i]
        factor = vector[i]
        for j in range(len(row)):
            entry = np.float64(row[j])
            first_moment[j] += weight * entry
            second_moment[j] += weight * entry * entry
            product[j] += factor * entry
    return out


@jit_kernel
def copy_from_columns(
    start: int, stop: int, columns: Array, selected: Array, first: int, scale: Array, out: Array
) -> None:
    """Set out[k] = scale·columns[selected[k], first : first + len(scale)]."""
    for k in range(start, stop):
        column = columns[selected[k]][first:]
        target = out[k]
        for i in range(len(scale)):
            target[i] = scale[i] * column[i]


@jit_kernel
def copy_from_rows(start: int, stop: int, rows: Array, selected: Array, first: int, scale: Array, out: Array) -> None:
    """Do the same as `copy_from_columns` for a row-major matrix, in strips of 8 rows to write full cache lines."""
    for strip_start in range(start, stop, 8):
        for k in range(len(selected)):
            for i in range(strip_start, min(strip_start + 8, stop)):
                out[k, uint(i)] = scale[uint(i)] * rows[uint(first + i), uint(selected[k])]


@jit_inline_scalar
def _correlate_sparse_column(first: int, last: int, rows: Array, values: Array, vector: Array) -> float:
    total = 0.0
    for q in range(uint(first), uint(last)):
        total += values[q] * vector[uint(rows[q])]
    return total


@jit_kernel
def correlate_sparse_columns(
    start: int, stop: int, indptr: Array, rows: Array, values: Array, selected: Array, vector: Array, out: Array
) -> None:
    for k in range(uint(start), uint(stop)):
        j = uint(selected[k]) if len(selected) else k
        out[k] = _correlate_sparse_column(indptr[j], indptr[j + uint(1)], rows, values, vector)


@jit_kernel
def combine_sparse_columns(
    indptr: Array, rows: Array, values: Array, selected: Array, factors: Array, n_rows: int
) -> Array:
    out = np.zeros(n_rows)
    for k in range(len(selected)):
        factor = factors[k]
        if factor != 0:
            for q in range(uint(indptr[selected[k]]), uint(indptr[selected[k] + 1])):
                out[uint(rows[q])] += factor * values[q]
    return out


@jit_kernel
def compute_sparse_moments(
    start: int, stop: int, indptr: Array, rows: Array, values: Array, weights: Array, vector: Array, out: Array
) -> None:
    for j in range(start, stop):
        first_moment = 0.0
        second_moment = 0.0
        product = 0.0
        for q in range(uint(indptr[j]), uint(indptr[j + 1])):
            i = uint(rows[q])
            entry = np.float64(values[q])
            first_moment += weights[i] * entry
            second_moment += weights[i] * entry * entry
            product += vector[i] * entry
        out[0, j] = first_moment
        out[1, j] = second_moment
        out[2, j] = product


@jit_kernel
def extract_sparse_columns(
    indptr: Array, rows: Array, values: Array, selected: Array, scale: Array
) -> tuple[Array, ...]:
    """Return the CSC arrays of the `selected` columns, with row i multiplied by scale[i]."""
    starts = np.zeros(len(selected) + 1, np.int64)
    for k in range(len(selected)):
        starts[k + 1] = starts[k] + indptr[selected[k] + 1] - indptr[selected[k]]
    new_rows = np.empty(starts[-1], np.uint32)
    new_values = np.empty(starts[-1])
    for k in range(len(selected)):
        position = uint(starts[k])
        for q in range(uint(indptr[selected[k]]), uint(indptr[selected[k] + 1])):
            new_rows[position] = rows[q]
            new_values[position] = scale[uint(rows[q])] * values[q]
            position += uint(1)
    return starts, new_rows, new_values


@jit_kernel
def convert_csc_to_csr(starts: Array, rows: Array, values: Array, n_rows: int) -> tuple[Array, ...]:
    """Return the CSR arrays of a matrix in CSC form. The returned `indptr` has one unused entry at its end."""
    indptr = np.zeros(n_rows + 2, np.int64)
    columns = np.empty(len(rows), np.uint32)
    entries = np.empty(len(rows))
    for row in rows:
        indptr[row + 2] += 1
    for i in range(2, len(indptr)):
        indptr[i] += indptr[i - 1]
    for j in range(len(starts) - 1):
        for q in range(uint(starts[j]), uint(starts[j + 1])):
            position = uint(indptr[rows[q] + 1])
            columns[position] = j
            entries[position] = values[q]
            indptr[rows[q] + 1] = position + uint(1)
    return indptr, columns, entries


@jit_kernel
def compute_sparse_gram(
    start: int, stop: int, indptr: Array, columns: Array, values: Array, weights: Array, n_columns: int
) -> Array:
    """Return the upper triangle of Σ weights[i]·rowᵢ rowᵢᵀ, for CSR rows with sorted indices."""
    out = np.zeros(n_columns * n_columns)
    for i in range(start, stop):
        end = uint(indptr[i + 1])
        for q in range(uint(indptr[i]), end):
            base = uint(columns[q]) * uint(n_columns)
            factor = weights[i] * values[q]
            for r in range(q, end):
                out[base + uint(columns[r])] += factor * values[r]
    return out.reshape(n_columns, n_columns)


@jit_kernel
def fill_lower_triangle(matrix: Array) -> None:
    """Copy the upper triangle to the lower triangle, in strips that fit in the cache."""
    for strip_start in range(0, len(matrix), 8):
        for j in range(strip_start, len(matrix)):
            for i in range(uint(strip_start), uint(min(strip_start + 8, j))):
                matrix[uint(j), i] = matrix[i, uint(j)]


@jit_kernel
def subtract_outer(matrix: Array, left: Array, right: Array) -> None:
    for i in range(len(left)):
        row = matrix[i]
        factor = left[i]
        for j in range(len(right)):
            row[j] -= factor * right[j]


@jit_kernel
def compute_column_sums(starts: Array, rows: Array, values: Array, scale: Array) -> tuple[Array, Array]:
    """Return the inner products of each compressed column with `scale` and with itself."""
    sums = np.empty(len(starts) - 1)
    squares = np.empty(len(starts) - 1)
    for j in range(len(sums)):
        start = uint(starts[j])
        product = 0.0
        square_sum = 0.0
        for q in range(start, uint(starts[j + 1])):
            product += values[q] * scale[uint(rows[q]) if len(rows) else q - start]
            square_sum += values[q] ** 2
        sums[j] = product
        squares[j] = square_sum
    return sums, squares


@jit_inline_scalar
def _may_be_rounded(difference: float, subtrahend: float) -> bool:
    """Apply Sterbenz's lemma: the difference of two numbers within a factor of 2 is exact."""
    return (abs(difference + difference) >= abs(subtrahend)) & (subtrahend != 0)


@jit_kernel
def try_subtract_exactly(lines: Array, shift: Array, is_column_major: bool, out: Array) -> bool:
    """Write the matrix minus the `shift` of each column to `out`; return False if an entry may be rounded."""
    inexact_count = 0
    for i in range(lines.shape[0]):
        line = lines[i]
        out_line = out[i]
        # Separate loops let the compiler vectorise both memory orders.
        if is_column_major:
            for j in range(len(line)):
                out_line[j] = line[j] - shift[i]
                inexact_count += _may_be_rounded(out_line[j], shift[i])
        else:
            for j in range(len(line)):
                out_line[j] = line[j] - shift[j]
                inexact_count += _may_be_rounded(out_line[j], shift[j])
    return inexact_count == 0
