"""Validation and layout of the measurements of an imaging task."""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np

from resolvent.backend.arrays import Array, copy, get_namespace, is_double, max_abs
from resolvent.backend.validation import as_float, require_magnitude
from resolvent.operators.filters.gradient import Spacing, as_axes

# Above this magnitude, sums over an image overflow in float32.
_MAX_FLOAT32_MAGNITUDE = 1e32


class ChannelLayout(NamedTuple):
    """The index of the channel axis in the user's arrays and in the solver's; both are None without channels."""

    user_axis: int | None
    solver_axis: int | None

    def to_solver(self, image: Array) -> Array:
        return _move_axis(image, self.user_axis, self.solver_axis)

    def to_user(self, image: Array) -> Array:
        return _move_axis(image, self.solver_axis, self.user_axis)


def _move_axis(image: Array, source: int | None, destination: int | None) -> Array:
    return image if source == destination else copy(get_namespace(image).moveaxis(image, source, destination))


def as_measurements(y: object, name: str = "the image") -> tuple[Array, bool]:
    """Validate `y`, and return it as floats together with whether it has missing values (NaN)."""
    y = as_float(y, name)
    if y.ndim == 0 or 0 in y.shape:
        raise ValueError(f"{name} is empty or a single number: its shape is {tuple(y.shape)}")
    xp = get_namespace(y)
    magnitude = max_abs(y)
    has_missing = not math.isfinite(magnitude)
    if has_missing:
        if xp.isinf(y).any():
            raise ValueError(f"{name} contains infinity; use NaN to mark a missing measurement")
        is_missing = xp.isnan(y)
        if is_missing.all():
            raise ValueError(f"{name} is all NaN, so it has no measurement")
        magnitude = max_abs(xp.where(is_missing, 0, y))
    if magnitude > _MAX_FLOAT32_MAGNITUDE and not is_double(y):
        raise ValueError(
            f"{name} reaches {magnitude:.3g}, too near float32's limit: rescale it, or set fill values to NaN"
        )
    require_magnitude(magnitude, name)
    return y, has_missing


def as_channel_axis(channel_axis: int | None, ndim: int) -> int | None:
    """Validate `channel_axis` for an array with `ndim` axes, and return it as a non-negative index."""
    return None if channel_axis is None else as_axes(channel_axis, ndim, "channel_axis")[0]


def resolve_spacing(spacing: Spacing, ndim: int, channel_axis: int | None) -> dict[int, float]:
    """Validate `spacing`, and return the pixel size along each regularised axis.

    The channel axis and the axes with infinite spacing are omitted.
    """
    spatial_axes = [axis for axis in range(ndim) if axis != channel_axis]
    sizes = np.ravel(1.0 if spacing is None else spacing).tolist()
    if len(sizes) not in (1, len(spatial_axes)):
        raise ValueError(f"spacing has {len(sizes)} values, but the image has {len(spatial_axes)} spatial axes")
    if not all(isinstance(size, Real) and float(size) > 0 for size in sizes):
        raise ValueError(f"spacing must be positive, got {spacing!r}")
    return {axis: size for axis, size in zip(spatial_axes, sizes * len(spatial_axes)) if size != math.inf}
