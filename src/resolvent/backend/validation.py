"""Validation and conversion of arguments. In every function, `name` identifies the argument in error messages."""

import numbers
import operator
from typing import Any

import numpy as np

from resolvent.backend.arrays import WORKING_DTYPES, Array, Shape, is_gradient_tracked, is_tensor, max_abs, to_numpy

# Data is squared and summed, so its range is narrower than that of a scale parameter, which is only squared.
_MIN_MAGNITUDE = 1e-100
_MAX_MAGNITUDE = 1e100
_MIN_SCALE = 1e-150
_MAX_SCALE = 1e150


def as_float(x: object, name: str) -> Array:
    """Convert `x` to single or double precision and native byte order, without rescaling.

    Single precision is used if it represents the dtype of `x` exactly. Masked entries become NaN.
    """
    if type(x) is np.ndarray and x.dtype in WORKING_DTYPES:
        return x
    if is_tensor(x):
        tensor: Array = x
        if tensor.is_complex():
            return tensor
        if tensor.is_floating_point():
            return tensor if tensor.dtype.itemsize >= 4 else tensor.float()
        return tensor.float() if tensor.dtype.itemsize <= 2 else tensor.double()
    array = np.asarray(x)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must be an array of numbers, not {type(x).__name__} of {array.dtype}")
    single, double = ("complex64", "complex128") if array.dtype.kind == "c" else ("float32", "float64")
    array = array.astype(single if np.can_cast(array.dtype, single) else double, copy=False)
    return np.where(x.mask, np.nan, array) if isinstance(x, np.ma.MaskedArray) else array


def as_finite(x: object, name: str) -> Array:
    """Convert `x` as `as_float` does, and reject empty arrays, NaN, infinity and magnitudes above 1e100."""
    array = as_float(x, name)
    if 0 in array.shape:
        raise ValueError(f"{name} is empty: its shape is {tuple(array.shape)}")
    if not np.isfinite(magnitude := max_abs(array)):
        raise ValueError(f"{name} contains NaN or infinity")
    require_magnitude(max(magnitude, 1.0), name)
    return array


def as_constant_numpy(x: object, name: str) -> np.ndarray:
    """Convert `x` to a finite NumPy array. A tensor that autograd tracks is rejected, as its gradient would be lost."""
    if is_gradient_tracked(x):
        raise ValueError(f"no gradient is taken with respect to {name} here; pass it with .detach()")
    return to_numpy(as_finite(x, name))


def require_magnitude(magnitude: float, name: str) -> None:
    """Raise ValueError unless `magnitude` is zero or can safely be squared in double precision."""
    if magnitude and not _MIN_MAGNITUDE <= magnitude <= _MAX_MAGNITUDE:
        raise ValueError(f"{name} of magnitude {magnitude:.3g} would overflow or underflow when squared: rescale it")


def as_shape(shape: Any, name: str = "shape") -> Shape:
    """Convert an integer or a sequence of integers to a non-empty tuple of positive sizes."""
    try:
        sizes = tuple(map(operator.index, (shape,) if isinstance(shape, numbers.Integral) else shape))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a tuple of integers, not {shape!r}") from None
    if not sizes or min(sizes) < 1:
        raise ValueError(f"{name} needs at least one axis and sizes of at least 1, not {sizes}")
    return sizes


def as_positive(value: Any, name: str, *, or_zero: bool = False) -> float:
    """Convert a real number to a finite float that is positive, or nonnegative if `or_zero`."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
    number = float(value)
    if not (0 < number < np.inf or (or_zero and number == 0)):
        raise ValueError(f"{name} must be finite and {'at least' if or_zero else 'above'} 0, not {number:g}")
    return number


def as_scale(value: Any, name: str, *, or_zero: bool = False) -> float:
    """Convert `value` as `as_positive` does, and require that it can safely be squared and used as a divisor."""
    number = as_positive(value, name, or_zero=or_zero)
    if number and not _MIN_SCALE <= number <= _MAX_SCALE:
        raise ValueError(f"{name} must lie between {_MIN_SCALE:g} and {_MAX_SCALE:g}, not {number:g}")
    return number


def as_count(value: Any, name: str) -> int:
    """Convert `value` to an integer of at least 1."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if count < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")
    return count
