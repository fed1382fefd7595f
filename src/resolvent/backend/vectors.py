"""Fused linear combinations, and reductions that accumulate in float64."""

import math

import numpy as np

from resolvent.backend.arrays import Array, cast, conjugate, get_namespace, is_tensor
from resolvent.backend.cpu.buffer_pool import empty_like
from resolvent.backend.cpu.jit import MIN_KERNEL_SIZE, is_kernel_compatible, jit_kernel
from resolvent.backend.cpu.thread_pool import run_elementwise
from resolvent.backend.scalars import Scalar, to_python_scalar


@jit_kernel
def _add_scaled_kernel(start: int, stop: int, out: Array, a: float, x: Array, b: float, y: Array) -> None:
    out, x, y = out[start:stop], x[start:stop], y[start:stop]
    x_factor, y_factor = x.dtype.type(a), x.dtype.type(b)
    for i in range(out.size):
        out[i] = x_factor * x[i] + y_factor * y[i]


@jit_kernel
def _add_scaled_in_place_kernel(start: int, stop: int, x: Array, a: float, b: float, y: Array) -> None:
    # A separate kernel, because the compiler's vectorised loop is skipped when the output aliases an input.
    x, y = x[start:stop], y[start:stop]
    x_factor, y_factor = x.dtype.type(a), x.dtype.type(b)
    for i in range(x.size):
        x[i] = x_factor * x[i] + y_factor * y[i]


@jit_kernel
def _add_scaled3_kernel(start: int, stop: int, x: Array, a: float, b: float, y: Array, c: float, z: Array) -> None:
    x, y, z = x[start:stop], y[start:stop], z[start:stop]
    for i in range(x.size):
        x[i] = a * x[i] + b * y[i] + c * z[i]


@jit_kernel
def _compute_dot_kernel(start: int, stop: int, x: Array, y: Array) -> float:
    x, y = x[start:stop], y[start:stop]
    total = 0.0
    for i in range(x.size):
        total += np.float64(x[i]) * np.float64(y[i])
    return total


@jit_kernel
def _compute_squared_distance_kernel(start: int, stop: int, x: Array, y: Array) -> float:
    x, y = x[start:stop], y[start:stop]
    total = 0.0
    for i in range(x.size):
        total += np.float64(x[i] - y[i]) ** 2
    return total


def can_view_as_real(x: Array, *others: Array) -> bool:
    """Return whether all arguments are large, contiguous, complex NumPy arrays of one shape and dtype."""
    if type(x) is not np.ndarray or x.dtype.kind != "c" or x.size < MIN_KERNEL_SIZE:
        return False
    arrays = x, *others
    return all(type(y) is np.ndarray and (y.dtype, y.shape) == (x.dtype, x.shape) and y.flags.carray for y in arrays)


def view_as_real(x: np.ndarray) -> np.ndarray:
    """View a complex array as interleaved real and imaginary parts, which doubles the length of the last axis."""
    return x.view(x.dtype.char.lower())


def add_scaled(a: float, x: Array, b: Scalar, y: Array, *, reuse: bool = False) -> Array:
    """Return a·x + b·y. If `reuse` is True, the result may overwrite `x`."""
    if not (is_kernel_compatible(x, y) and x.shape == y.shape) or isinstance(b, complex):
        if is_tensor(x) and is_tensor(y) and not isinstance(b, complex):
            x = x if a == 1 else a * x
            return x.addcmul(y, b) if is_tensor(b) else x.add(y, alpha=b)
        if can_view_as_real(x, y) and not isinstance(b, complex):
            return add_scaled(a, view_as_real(x), b, view_as_real(y), reuse=reuse).view(x.dtype)
        if b == -1:
            return (x if a == 1 else a * x) - y
        return (x if a == 1 else a * x) + (y if b == 1 else b * y)
    if reuse:
        run_elementwise(_add_scaled_in_place_kernel, x.ravel(), float(a), float(b), y.ravel())
        return x
    out = empty_like(x)
    run_elementwise(_add_scaled_kernel, out.ravel(), float(a), x.ravel(), float(b), y.ravel())
    return out


def add_scaled3(a: float, x: Array, b: float, y: Array, c: float, z: Array) -> Array:
    """Return a·x + b·y + c·z. The result may overwrite `x`."""
    if not is_kernel_compatible(x, y, z):
        if can_view_as_real(x, y, z):
            return add_scaled3(a, view_as_real(x), b, view_as_real(y), c, view_as_real(z)).view(x.dtype)
        return add_scaled(1, add_scaled(a, x, b, y), c, z) if is_tensor(x) else a * x + b * y + c * z
    scalar_type = x.dtype.type
    run_elementwise(
        _add_scaled3_kernel, x.ravel(), scalar_type(a), scalar_type(b), y.ravel(), scalar_type(c), z.ravel()
    )
    return x


def dot(x: Array, y: Array) -> float:
    """Return the real inner product Re⟨x, y⟩."""
    # From 10,000 entries on, BLAS would start its threads, which compete with the package's thread pool.
    if type(x) is type(y) is np.ndarray and x.size < 10_000 and x.dtype.char == y.dtype.char == "d":
        return float(np.vdot(x, y))
    if is_kernel_compatible(x, y):
        return float(sum(run_elementwise(_compute_dot_kernel, x.ravel(), y.ravel())))
    if can_view_as_real(x, y):
        return dot(view_as_real(x), view_as_real(y))
    if is_tensor(x):
        return sum_entries((conjugate(cast(x, double=True)) * y).real)
    return float(np.vdot(x if x.dtype == np.float64 else cast(x, double=True), y).real)


def norm(x: Array) -> float:
    square = dot(x, x)
    return math.sqrt(square) if type(square) is float else square**0.5


def compute_squared_distance(x: Array, y: Array) -> float:
    if is_kernel_compatible(x, y) and x.shape == y.shape:
        return float(sum(run_elementwise(_compute_squared_distance_kernel, x.ravel(), y.ravel())))
    difference = x - y
    return dot(difference, difference)


def sum_entries(x: Array) -> float:
    """Return the sum of all entries of a real array."""
    summed = x.sum(dtype=get_namespace(x).float64)
    return to_python_scalar(summed) if is_tensor(summed) else float(summed)
