"""Multithreaded products of a real sparse matrix with a vector.

A line is a row of a CSR matrix or a column of a CSC matrix.
"""

import operator
from functools import reduce
from typing import Any

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_inline_scalar, jit_kernel
from resolvent.backend.cpu.thread_pool import GRAIN_SIZE, run_parallel, split_range

# With fewer non-zero entries, SciPy's product is as fast.
MIN_NONZERO_COUNT = 2**16


@jit_inline_scalar
def _multiply_entry(entry: int, indices: Array, data: Array, x: Array) -> float:
    return data[np.uintp(entry)] * x[np.uintp(indices[np.uintp(entry)])]


@jit_inline_scalar
def _sum_line_products(first: int, last: int, indices: Array, data: Array, x: Array) -> float:
    # Four independent accumulators hide the latency of the additions.
    a = b = c = d = x.dtype.type(0)
    unrolled_end = last - (last - first) % 4
    for entry in range(first, unrolled_end, 4):
        a = a + _multiply_entry(entry, indices, data, x)
        b = b + _multiply_entry(entry + 1, indices, data, x)
        c = c + _multiply_entry(entry + 2, indices, data, x)
        d = d + _multiply_entry(entry + 3, indices, data, x)
    for entry in range(unrolled_end, last):
        a += _multiply_entry(entry, indices, data, x)
    return (a + b) + (c + d)


@jit_kernel
def _multiply_csr(start: int, stop: int, out: Array, indptr: Array, indices: Array, data: Array, x: Array) -> None:
    for line in range(start, stop):
        out[line] = _sum_line_products(indptr[line], indptr[line + 1], indices, data, x)


@jit_kernel
def _multiply_csc(start: int, stop: int, size: int, indptr: Array, indices: Array, data: Array, x: Array) -> Array:
    out = np.zeros(size, x.dtype)
    for line in range(start, stop):
        value = x[line]
        for entry in range(np.uintp(indptr[line]), np.uintp(indptr[line + 1])):
            out[np.uintp(indices[entry])] += data[entry] * value
    return out


def multiply_sparse(matrix: Any, x: np.ndarray) -> np.ndarray:
    """Return ``matrix @ x`` for a CSR or CSC matrix with the dtype of `x`."""
    arrays = (matrix.indptr, matrix.indices, matrix.data, x)
    size = matrix.shape[0]
    if matrix.format == "csr":
        out = np.empty(size, x.dtype)
        run_parallel(_multiply_csr, split_range(size, 4 * matrix.nnz), out, *arrays)
        return out
    # Each thread accumulates into a private output vector. Limit the thread count so that this costs less than the
    # thread's part of the product.
    work = min(4 * matrix.nnz, 2 * GRAIN_SIZE * matrix.nnz // size)
    return reduce(operator.iadd, run_parallel(_multiply_csc, split_range(len(x), work), size, *arrays))
