"""The Fourier and cosine transforms, and Cartesian MRI with several coils."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np

from resolvent.backend.arrays import Array, Shape, compute_squared_modulus, conjugate, is_tensor, to_numpy
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.jit import jit_kernel
from resolvent.backend.cpu.thread_pool import GRAIN_SIZE, THREAD_COUNT, run_parallel, split_range
from resolvent.backend.fft.axis_transforms import AxisTransform
from resolvent.backend.fft.bases import CosineBasis, FourierBasis, SpectralBasis, limit_blas_threads
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_finite, as_shape
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.diagonal import as_boolean_mask
from resolvent.operators.filters.gradient import as_axes
from resolvent.operators.linear import LinearOperator


def _resolve_axes(axes: Sequence[int] | None, shape: Shape) -> tuple[int, ...]:
    return tuple(range(len(shape))) if axes is None else tuple(sorted(as_axes(axes, len(shape), "axes")))


class _OrthonormalTransform(LinearOperator):
    gram_scale = frame_scale = min_singular_value_bound = 1.0

    def __init__(self, basis: SpectralBasis) -> None:
        self._transform = basis
        self.input_shape = basis.shape
        self.output_shape = basis.shape

    def _forward(self, x: Array) -> Array:
        return self._transform.forward(x)

    def _adjoint(self, y: Array) -> Array:
        return self._transform.inverse(y, preserve_input=True)


def _create_centred_basis(shape: Shape, axes: tuple[int, ...]) -> FourierBasis:
    return FourierBasis(shape, axes, real=False, centred=True, norm="ortho")


class Fourier(_OrthonormalTransform):
    """The orthonormal, centred discrete Fourier transform.

    The origin and the zero frequency are at index ``size // 2``. For undersampling, use ``Mask(sampled) @
    Fourier(shape)``.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input and the output.
    axes : sequence of int, optional
        Axes to transform. Default: all.

    Examples
    --------
    >>> abs(Fourier(4)([1.0, 1.0, 1.0, 1.0])).round(9)
    array([0., 0., 2., 0.])
    """

    _makes_complex = True

    def __init__(self, shape: Shape | int, axes: Sequence[int] | None = None) -> None:
        shape = as_shape(shape)
        super().__init__(_create_centred_basis(shape, _resolve_axes(axes, shape)))


class DCT(_OrthonormalTransform):
    """The orthonormal discrete cosine transform of type II.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input and the output.
    axes : sequence of int, optional
        Axes to transform. Default: all.

    Examples
    --------
    >>> abs(DCT(4)([1.0, 1.0, 1.0, 1.0])).round(9)
    array([2., 0., 0., 0.])
    """

    def __init__(self, shape: Shape | int, axes: Sequence[int] | None = None) -> None:
        shape = as_shape(shape)
        super().__init__(CosineBasis(shape, _resolve_axes(axes, shape), norm="ortho"))


@jit_kernel
def _add_conjugate_product(total: Array, coil: Array, coil_image: Array) -> None:
    for i in range(len(total)):
        total[i] += np.conj(coil[i]) * coil_image[i]


def map_coil_ranges(
    task: Callable[[int, int], Array], maps: np.ndarray, transforms: Sequence[AxisTransform] | None = None
) -> list[Array]:
    """Call `task(start, stop)` on one range of coils per thread, and return the results.

    Processing one coil at a time keeps its data in cache. `transforms` are the axis transforms that `task` applies;
    None stands for a non-uniform transform, which costs far more.
    """
    with limit_blas_threads(transforms or (), maps[0]):
        return run_parallel(task, split_range(len(maps), (200 if transforms is None else 30) * maps.size))


def sum_over_coils(
    maps: np.ndarray, get_coil_image: Callable[[int], np.ndarray], transforms: Sequence[AxisTransform] | None = None
) -> np.ndarray:
    """Return the sum over i of ``conj(maps[i]) * get_coil_image(i)``; see `map_coil_ranges` for `transforms`."""

    def sum_coil_range(start: int, stop: int) -> np.ndarray:
        total = np.zeros(maps.shape[1:], maps.dtype.char.upper())
        for coil_index in range(start, stop):
            _add_conjugate_product(total.ravel(), maps[coil_index].ravel(), get_coil_image(coil_index).ravel())
        return total

    return reduce(operator.iadd, map_coil_ranges(sum_coil_range, maps, transforms))


def filter_coil_images(x: Array, maps: Array, response: Array, axes: tuple[int, ...]) -> Array:
    """Return the sum over the coils of ``conj(map) * filter(map * x)``.

    The filter is circular along `axes`, with the frequency response `response`. If that is longer than `x`, then `x` is
    padded with zeros.
    """
    sizes = [response.shape[axis] for axis in axes]
    window = tuple(map(slice, x.shape))
    if is_tensor(x):
        import torch

        dims = [axis + 1 for axis in axes]
        filtered = torch.fft.ifftn(torch.fft.fftn(maps * x, sizes, dims) * response, dim=dims) if axes else maps * x
        return (maps.conj() * filtered[(slice(None), *window)] * (1 if axes else response)).sum(0)

    forward_transforms, inverse_transforms = (
        [AxisTransform(name, *axis_and_size) for axis_and_size in zip(axes, sizes)] for name in ("fft", "ifft")
    )

    def filter_coil_image(coil_index: int) -> np.ndarray:
        coil_image = np.multiply(maps[coil_index], x, dtype=x.dtype.char.upper())
        # Transforming one axis at a time skips the lines that contain only padding.
        for transform in forward_transforms:
            coil_image = transform(coil_image, overwrite=True)
        coil_image *= response
        for transform in reversed(inverse_transforms):
            coil_image = transform(coil_image, overwrite=True)[
                (slice(None),) * transform.axis + (window[transform.axis],)
            ]
        return coil_image

    return sum_over_coils(maps, filter_coil_image, forward_transforms)


class Sense(LinearOperator):
    """The multi-coil Cartesian MRI operator, ``x -> mask * Fourier(coils * x)``.

    The output has the shape of `coils`.

    Parameters
    ----------
    coils : array_like
        Coil sensitivity maps, of shape ``(n_coils, *image_shape)``.
    mask : array_like of bool, optional
        Sampled k-space positions; it must broadcast to ``image_shape``. Default: all.
    axes : sequence of int, optional
        Image axes to transform; the others can index slices. Default: all.

    References
    ----------
    K. P. Pruessmann, M. Weiger, M. B. Scheidegger and P. Boesiger, "SENSE: sensitivity encoding for fast MRI", Magnetic
    Resonance in Medicine 42(5), 1999.

    Examples
    --------
    >>> Sense(np.ones((2, 4, 4)))(np.ones((4, 4))).shape
    (2, 4, 4)
    """

    _makes_complex = has_fast_normal = True

    def __init__(self, coils: ArrayLike, mask: ArrayLike | None = None, axes: Sequence[int] | None = None) -> None:
        self.coils = Constant(as_finite(coils, "coils"), "coils")
        if self.coils.shape is None or len(self.coils.shape) < 2:
            raise ValueError(f"coils must have shape (coil, *image), got {self.coils.shape or ()}")
        self.output_shape = self.coils.shape
        self.input_shape = self.coils.shape[1:]
        self.constants = (self.coils,)
        self._axes = _resolve_axes(axes, self.input_shape)
        self._batched_basis = _create_centred_basis(self.output_shape, tuple(axis + 1 for axis in self._axes))
        self._single_coil_basis = _create_centred_basis(self.input_shape, self._axes).serial
        boolean_mask = broadcast_mask(True if mask is None else mask, self.input_shape)
        # A*A needs no transform on an axis along which the mask is constant.
        for axis in range(boolean_mask.ndim):
            boolean_mask = (
                boolean_mask.take([0], axis) if np.all(boolean_mask == boolean_mask.take([0], axis)) else boolean_mask
            )
        self._mask = Constant(boolean_mask, "the mask")
        self._masked_axes = tuple(a for a in self._axes if boolean_mask.shape[a] > 1)
        self._response = Constant(np.fft.ifftshift(boolean_mask, self._masked_axes), "the mask")
        self.cost_per_apply = 10 * math.prod(self.output_shape)

    def _forward(self, x: Array) -> Array:
        coils = self.coils.to_match(x)
        mask = self._mask.to_match(x)
        if self._should_batch_coils(x):
            return self._batched_basis.forward(coils * x) * mask
        out = np.empty(self.output_shape, x.dtype.char.upper())

        def transform_coil_range(start: int, stop: int) -> None:
            for coil_index in range(start, stop):
                np.multiply(self._single_coil_basis.forward(coils[coil_index] * x), mask, out=out[coil_index])

        map_coil_ranges(transform_coil_range, coils, self._single_coil_basis.axis_transforms[0])
        return out

    def _adjoint(self, y: Array) -> Array:
        coils = self.coils.to_match(y)
        mask = self._mask.to_match(y)
        if self._should_batch_coils(y):
            return (conjugate(coils) * self._batched_basis.inverse(y * mask)).sum(0)
        return sum_over_coils(
            coils,
            lambda coil_index: self._single_coil_basis.inverse(y[coil_index] * mask),
            self._single_coil_basis.axis_transforms[1],
        )

    def _should_batch_coils(self, x: Array) -> bool:
        """Return whether one batched transform is faster than dividing the coils among threads."""
        return is_tensor(x) or len(self.coils.value) < THREAD_COUNT or math.prod(self.output_shape) < GRAIN_SIZE

    def normal(self, x: Array) -> Array:
        return filter_coil_images(x, self.coils.to_match(x), self._response.to_match(x), self._masked_axes)

    @cached_property
    def _max_coil_power(self) -> float:
        """The maximum over the pixels of Σ|coil|², with a margin for rounding. It bounds ‖A‖²."""
        return float(compute_squared_modulus(to_numpy(self.coils.value)).sum(axis=0).max()) * (1 + 1e-6)

    def get_analytic_norm_bound(self) -> Bound:
        return Bound(math.sqrt(self._max_coil_power))

    def get_normal_envelope(self, basis: SpectralBasis, like: Array) -> tuple[Array, Bound]:
        return 1.0, Bound(self._max_coil_power)

    def __repr__(self) -> str:
        return f"Sense({self.output_shape[0]} coils)"


def broadcast_mask(mask: Array, shape: Shape) -> np.ndarray:
    """Return `mask` as a Boolean array of `shape`."""
    boolean_mask = as_boolean_mask(mask)
    try:
        return np.broadcast_to(boolean_mask, shape)
    except ValueError:
        raise ValueError(f"the mask has shape {boolean_mask.shape}, which does not broadcast to {shape}") from None
