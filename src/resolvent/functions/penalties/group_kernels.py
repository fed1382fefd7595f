"""Compiled kernels for sums of Euclidean norms.

Arrays have the shape (group size, group count). `mask`, if not None, selects the entries that are included.
A complex array is passed as a real view with twice the row length, and with `stride` 2 instead of 1.
"""

import math

import numpy as np

from resolvent.backend.arrays import Array, is_complex
from resolvent.backend.cpu.buffer_pool import empty_like
from resolvent.backend.cpu.jit import jit_inline, jit_kernel
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.vectors import view_as_real

_BLOCK_SIZE = 1024


@jit_inline
def _write_squared_norms(squares: Array, x: Array, mask: Array, first: int, stride: int) -> None:
    """Write the squared norms of the groups from column `first` on into `squares`."""
    squares[:] = 0
    for member in range(len(x)):
        row = x[member, first:]
        if mask is None:
            for i in range(len(squares)):
                squares[i] += row[i] * row[i]
        else:
            row_mask = mask[member, first:]
            for i in range(len(squares)):
                squares[i] += row[i] * row[i] * x.dtype.type(row_mask[i])
    for i in range(len(squares) // 2 if stride == 2 else 0):
        squares[2 * i] = squares[2 * i + 1] = squares[2 * i] + squares[2 * i + 1]


@jit_kernel
def _sum_norms(start: int, stop: int, x: Array, mask: Array, stride: int) -> float:
    buffer = np.empty(_BLOCK_SIZE, x.dtype)
    total = 0.0
    for first in range(stride * start, stride * stop, _BLOCK_SIZE):
        squares = buffer[: min(_BLOCK_SIZE, stride * stop - first)]
        _write_squared_norms(squares, x, mask, first, stride)
        for i in range(len(squares)):
            total += np.float64(np.sqrt(squares[i]))
    return total / stride


@jit_kernel
def _subtract_projection(
    start: int, stop: int, x: Array, out: Array, mask: Array, stride: int, radius: float, a: float, b: float
) -> None:
    """Write a·x − b·P(x) into `out`, where P projects each group onto the ball of this `radius`."""
    buffer = np.empty(_BLOCK_SIZE, x.dtype)
    for first in range(stride * start, stride * stop, _BLOCK_SIZE):
        factors = buffer[: min(_BLOCK_SIZE, stride * stop - first)]
        _write_squared_norms(factors, x, mask, first, stride)
        for i in range(len(factors)):
            factors[i] = b * radius / np.sqrt(factors[i]) if factors[i] > radius * radius else b
        for member in range(len(x)):
            row, out_row = x[member, first:], out[member, first:]
            if mask is None:
                for i in range(len(factors)):
                    out_row[i] = row[i] * (a - factors[i])
            else:
                row_mask = mask[member, first:]
                for i in range(len(factors)):
                    out_row[i] = row[i] * (a - factors[i] * x.dtype.type(row_mask[i]))


def reshape_to_groups(x: Array, axis_count: int) -> Array:
    """Reshape `x` to (group size, group count), for groups that span its first `axis_count` axes."""
    return x.reshape(math.prod(x.shape[:axis_count]), -1)


def sum_group_norms(x: Array, mask: Array = None) -> float:
    """Return the sum of the Euclidean norms of the columns of `x`."""
    chunks = split_range(x.shape[1], 2 * x.size)
    return float(sum(run_parallel(_sum_norms, chunks, view_as_real(x), mask, 1 + is_complex(x))))


def _run_projection_kernel(x: Array, out: Array, mask: Array, *scalars: float) -> Array:
    """Run `_subtract_projection` on all groups; `scalars` are its `radius`, `a` and `b`."""
    real = view_as_real(x)
    chunks = split_range(x.shape[1], 2 * x.size)
    run_parallel(
        _subtract_projection, chunks, real, view_as_real(out), mask, 1 + is_complex(x), *map(real.dtype.type, scalars)
    )
    return out


def shrink_groups(x: Array, out: Array, radius: float, mask: Array = None, *, reflect: bool = False) -> Array:
    """Write the prox of the group norm at step `radius` into `out`; with `reflect`, write 2·prox − x."""
    return _run_projection_kernel(x, out, mask, radius, 1, 1 + reflect)


def project_groups(x: Array, axis_count: int, radius: float) -> Array:
    """Project each group, which spans the first `axis_count` axes of an `x` of any shape, onto a ball."""
    groups = reshape_to_groups(x, axis_count)
    return _run_projection_kernel(groups, empty_like(groups), None, radius, 0, -1).reshape(x.shape)
