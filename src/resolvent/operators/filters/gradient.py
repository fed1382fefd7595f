"""Finite differences."""

import math
import operator
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np

from resolvent.backend.arrays import Array, Shape, convert_like, get_namespace, is_gradient_tracked, is_on_device, zeros
from resolvent.backend.cpu.buffer_pool import empty
from resolvent.backend.cpu.jit import is_kernel_compatible
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.fft.bases import CosineBasis, FourierBasis, SpectralBasis
from resolvent.backend.validation import as_scale, as_shape
from resolvent.backend.vectors import can_view_as_real, view_as_real
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.filters import gradient_kernels
from resolvent.operators.linear import LinearOperator

Spacing = float | Sequence[float] | None


def as_axes(axes: int | Sequence[int], ndim: int, name: str) -> tuple[int, ...]:
    """Return `axes` as a tuple of non-negative axis indices. `name` is the parameter name for error messages."""
    try:
        return np.lib.array_utils.normalize_axis_tuple(axes, ndim, name)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}={axes!r} does not fit an array of {ndim} axes: {error}") from None


class Gradient(LinearOperator):
    """Forward finite differences, stacked on a new first axis.

    The output has shape ``(len(axes), *shape)``.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input.
    spacing : float or sequence of float, optional
        Sample spacing by which the differences are divided, for all axes or for each of `axes`. Default: 1.
    axes : sequence of int, optional
        Axes along which to take differences, in increasing order. Default: all.
    boundary : {"reflect", "periodic"}, default "reflect"
        With "reflect", the last difference on each axis is zero. With "periodic", it wraps around to the first sample.

    Examples
    --------
    >>> Gradient(3)([1.0, 4.0, 9.0])
    array([[3., 5., 0.]])
    """

    def __init__(
        self,
        shape: Shape | int,
        spacing: Spacing = None,
        axes: Sequence[int] | None = None,
        boundary: Literal["reflect", "periodic"] = "reflect",
    ) -> None:
        shape = as_shape(shape)
        if boundary not in ("reflect", "periodic"):
            raise ValueError(f"boundary must be 'reflect' or 'periodic', got {boundary!r}")
        self.axes = tuple(range(len(shape))) if axes is None else as_axes(axes, len(shape), "axes")
        if not self.axes or list(self.axes) != sorted(self.axes):
            raise ValueError(f"axes must name at least one axis, in increasing order, got {self.axes}")
        steps = np.ravel(1.0 if spacing is None else spacing).tolist()
        if len(steps) not in (1, len(self.axes)):
            raise ValueError(f"spacing has {len(steps)} values, but there are {len(self.axes)} differenced axes")
        self.spacing = tuple(as_scale(step, "spacing") for step in steps * (len(self.axes) // len(steps)))
        self.periodic = boundary == "periodic"
        self.mixed_axes = self.axes
        self.input_shape = shape
        self.output_shape = (len(self.axes), *shape)
        sizes = [shape[axis] for axis in self.axes]
        max_frequencies = [(n // 2) / n if self.periodic else (n - 1) / (2 * n) for n in sizes]
        self.exact_norm = Bound(
            math.hypot(*(2 * math.sin(math.pi * f) / h for f, h in zip(max_frequencies, self.spacing)))
        )
        # The kernels process rows, each of which spans the last differenced axis and all later axes.
        last_axis = self.axes[-1]
        self._row_count = math.prod(shape[:last_axis])
        strides = [math.prod(shape[axis + 1 : last_axis]) for axis in self.axes[:-1]]
        self._geometry = np.array([[*strides, math.prod(shape[last_axis + 1 :])], sizes])

    def _run_kernel(self, kernel: Any, field: Array, x: Array, factor: float, *extra_arguments: Any) -> None:
        scales = np.array([factor / step for step in self.spacing], x.dtype)
        arrays = field.reshape(len(self.axes), self._row_count, -1), x.reshape(self._row_count, -1)
        run_parallel(
            kernel,
            split_range(self._row_count, field.size),
            *arrays,
            scales,
            self._geometry,
            self.periodic,
            *extra_arguments,
        )

    @cached_property
    def _real_view_gradient(self) -> "Gradient":
        """The same operator for complex arrays that are viewed as real, with a last axis of length 2."""
        return Gradient((*self.input_shape, 2), self.spacing, self.axes, "periodic" if self.periodic else "reflect")

    def _forward(self, x: Array) -> Array:
        if can_view_as_real(x):
            return self._real_view_gradient._forward(view_as_real(x[..., None])).view(x.dtype)[..., 0]
        if is_kernel_compatible(x):
            field = empty(self.output_shape, x.dtype)
            self._run_kernel(gradient_kernels.compute_differences, field, x, 1.0)
            return field
        field = zeros(self.output_shape, x)
        for component, (axis, step) in enumerate(zip(self.axes, self.spacing)):
            for current, following in self._get_neighbour_slices(axis):
                if is_on_device(x) and step == 1 and not is_gradient_tracked(x):
                    get_namespace(x).sub(x[following], x[current], out=field[(component, *current)])
                else:
                    field[(component, *current)] = (x[following] - x[current]) / step
        return field

    def _adjoint(self, y: Array) -> Array:
        if can_view_as_real(y):
            return self._real_view_gradient._adjoint(view_as_real(y[..., None])).view(y.dtype)[..., 0]
        if is_kernel_compatible(y):
            x = empty(self.input_shape, y.dtype)
            self._run_kernel(gradient_kernels.compute_adjoint_differences, y, x, 1.0)
            return x
        x = zeros(self.input_shape, y)
        for component, (axis, step) in enumerate(zip(self.axes, self.spacing)):
            for current, following in self._get_neighbour_slices(axis):
                flux = y[(component, *current)] if step == 1 else y[(component, *current)] / step
                # `x[following] += flux` would also copy the sum onto itself.
                operator.iadd(x[following], flux)
                operator.isub(x[current], flux)
        return x

    def _get_neighbour_slices(self, axis: int) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """Return pairs of indices that select entries and their successors along `axis`."""
        slice_pairs = [(slice(-1), slice(1, None))]
        if self.periodic:
            slice_pairs.append((slice(-1, None), slice(1)))
        leading = (slice(None),) * axis
        return [((*leading, current), (*leading, following)) for current, following in slice_pairs]

    def blend_in_place(self, a: float, field: Array, b: float, other: Array, c: float, x: Array) -> None:
        """Overwrite `field` with ``a * field + b * other + c * self(x)`` in one pass.

        All arrays must be real, contiguous NumPy arrays of the same dtype.

        Parameters
        ----------
        a : float
            Multiplier of `field`.
        field : ndarray
            Array of shape `output_shape`.
        b : float
            Multiplier of `other`.
        other : ndarray
            Array of shape `output_shape`.
        c : float
            Multiplier of the gradient of `x`.
        x : ndarray
            Array of shape `input_shape`.
        """
        scalar_type = x.dtype.type
        other = other.reshape(len(self.axes), self._row_count, -1)
        self._run_kernel(gradient_kernels.blend_differences, field, x, c, scalar_type(a), scalar_type(b), other)

    def get_normal_spectrum(self, basis: SpectralBasis, like: Array) -> Array | None:
        if not isinstance(basis, FourierBasis if self.periodic else CosineBasis):
            return None
        squares = ((2 * np.sin(basis.get_frequencies(a) / 2) / step) ** 2 for a, step in zip(self.axes, self.spacing))
        return reduce(get_namespace(like).add, (convert_like(square, like) for square in squares))

    def matrix(self) -> Any:
        import scipy.sparse

        size = math.prod(self.input_shape)
        index = np.arange(size).reshape(self.input_shape)
        rows = []
        columns = []
        values = []
        for component, (axis, step) in enumerate(zip(self.axes, self.spacing)):
            for current, following in self._get_neighbour_slices(axis):
                for sign, source in ((-1, current), (1, following)):
                    rows.append(component * size + index[current].ravel())
                    columns.append(index[source].ravel())
                    values.append(np.full(rows[-1].size, sign / step))
        entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
        return scipy.sparse.csr_array(entries, shape=(len(self.axes) * size, size))
