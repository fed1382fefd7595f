"""Fused, multithreaded elementwise operations for large NumPy arrays, with array-API fallbacks for all other inputs."""

import contextvars
import math
from collections.abc import Callable

import numpy as np

from resolvent.backend.arrays import Array, clip
from resolvent.backend.cpu.buffer_pool import empty_like
from resolvent.backend.cpu.jit import is_kernel_compatible, jit_kernel
from resolvent.backend.cpu.thread_pool import GRAIN_SIZE, run_elementwise, run_parallel, split_range

# Entries per block: few enough that temporaries stay in cache, and enough to amortise switching the GIL.
_BLOCK_SIZE = 2**16


@jit_kernel
def _clip_kernel(start: int, stop: int, out: Array, x: Array, lower: float, upper: float, fraction: float) -> None:
    """Write x + fraction·(clip(x) − x) to `out` if fraction > 0, and x + fraction·clip(x) otherwise."""
    out, x = out[start:stop], x[start:stop]
    low, high = x.dtype.type(lower), x.dtype.type(upper)
    factor = x.dtype.type(fraction)
    for i in range(x.size):
        clipped = low if x[i] < low else x[i]
        clipped = high if clipped > high else clipped
        out[i] = clipped if fraction == 1 else x[i] + factor * (clipped - x[i] if fraction > 0 else clipped)


def apply_elementwise_kernel(kernel: Callable[..., None], x: np.ndarray, *args: Array) -> np.ndarray:
    """Return a new array like `x`, filled by `kernel(start, stop, out, x, *args)` with `out` and `x` flattened."""
    out = empty_like(x)
    run_elementwise(kernel, out.ravel(), x.ravel(), *args)
    return out


def move_towards_clipped(x: Array, lower: Array = None, upper: Array = None, fraction: Array = 1.0) -> Array:
    """Return x + fraction·(clip(x, lower, upper) − x), which is the clipped array by default."""
    low = -math.inf if lower is None else lower
    high = math.inf if upper is None else upper
    has_float_arguments = type(low) is type(high) is type(fraction) is float
    if has_float_arguments and fraction > 0 and lower is not upper and is_kernel_compatible(x):
        return apply_elementwise_kernel(_clip_kernel, x, low, high, fraction)
    clipped = clip(x, lower, upper)
    return clipped if type(fraction) is float and fraction == 1 else interpolate_linearly(x, clipped, fraction)


def subtract_clipped(x: Array, lower: Array, upper: Array, fraction: Array = 1.0) -> Array:
    """Return x − fraction·clip(x, lower, upper), for fraction ≥ 0."""
    if type(lower) is type(upper) is type(fraction) is float and is_kernel_compatible(x):
        return apply_elementwise_kernel(_clip_kernel, x, lower, upper, -fraction)
    clipped = clip(x, lower, upper)
    return x - (clipped if type(fraction) is float and fraction == 1 else fraction * clipped)


@jit_kernel
def _interpolate_kernel(start: int, stop: int, out: Array, x: Array, y: Array, fraction: float) -> None:
    out, x, y = out[start:stop], x[start:stop], y[start:stop]
    factor = x.dtype.type(fraction)
    for i in range(x.size):
        out[i] = x[i] + factor * (y[i] - x[i])


def interpolate_linearly(x: Array, y: Array, fraction: Array) -> Array:
    """Return x + fraction·(y − x). Rounding would bias the equivalent weighted sum if x and y are large and close."""
    if not (type(fraction) is float and is_kernel_compatible(x, y) and x.shape == y.shape):
        return x + fraction * (y - x)
    return apply_elementwise_kernel(_interpolate_kernel, x, y.ravel(), fraction)


def _has_common_layout(x: np.ndarray, operands: tuple) -> bool:
    """Return whether `x` is C-contiguous, and every operand is a number or a C-contiguous array of the same shape."""
    arrays = (value for value in (x, *operands) if not isinstance(value, int | float | complex))
    return all(type(array) is np.ndarray and array.shape == x.shape and array.flags.c_contiguous for array in arrays)


def _slice_operand(value: Array, start: int, stop: int) -> Array:
    return value.ravel()[start:stop] if type(value) is np.ndarray else value


def _multiply_range(start: int, stop: int, factor: Array, x: np.ndarray, out: np.ndarray) -> None:
    np.multiply(_slice_operand(factor, start, stop), _slice_operand(x, start, stop), _slice_operand(out, start, stop))


def multiply_elementwise(factor: Array, x: Array) -> Array:
    """Return factor·x, using all threads for a large NumPy array."""
    if type(x) is not np.ndarray or x.size < 4 * GRAIN_SIZE or not _has_common_layout(x, (factor,)):
        return factor * x
    out = np.empty(x.shape, np.result_type(factor, x))
    run_parallel(_multiply_range, split_range(x.size, x.size), factor, x, out)
    return out


def apply_blockwise(formula: Callable[..., Array], x: Array, *operands: Array) -> Array:
    """Return `formula(x, *operands)`, evaluated in parallel on cache-sized blocks.

    `formula` must be elementwise and preserve the dtype of `x`. Blocking pays off if it creates many temporaries.
    """
    if type(x) is not np.ndarray or x.size < 2 * _BLOCK_SIZE or not _has_common_layout(x, operands):
        return formula(x, *operands)
    out = empty_like(x)
    block_count = x.size // _BLOCK_SIZE
    # The context carries the caller's `np.errstate` to the worker threads.
    context = contextvars.copy_context()

    def process_blocks(start_block: int, stop_block: int) -> None:
        for block in range(start_block, stop_block):
            start, stop = x.size * block // block_count, x.size * (block + 1) // block_count
            arguments = (_slice_operand(value, start, stop) for value in (x, *operands))
            out.ravel()[start:stop] = context.copy().run(formula, *arguments)

    run_parallel(process_blocks, split_range(block_count, 16 * x.size))
    return out
