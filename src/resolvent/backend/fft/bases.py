"""The Fourier and cosine bases, in which convolutions and differences are diagonal."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
import scipy.fft

from resolvent.backend.arrays import Array, Shape, get_namespace, is_complex, is_tensor
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.blas_threads import use_single_blas_thread
from resolvent.backend.cpu.buffer_pool import empty
from resolvent.backend.cpu.thread_pool import GRAIN_SIZE, THREAD_COUNT, run_parallel, split_range
from resolvent.backend.fft.axis_transforms import MIN_LARGE_ARRAY_SIZE, AxisTransform, TransformName

# Elements per call: few enough that the temporary arrays stay in cache and need no fresh pages.
_BLOCK_SIZE = 2**18
_MIN_SLAB_THICKNESS = 16
# An array up to this size fits in the cache, so `transform_all` gives it to a single thread.
_MAX_CACHED_BYTES = 2**23


def find_fast_length(min_length: int) -> int:
    """Return the smallest length of at least `min_length` for which a real FFT is fast."""
    return int(scipy.fft.next_fast_len(min_length, real=True))


def reshape_along_axis(axis: int, ndim: int, vector: Array) -> Array:
    """Reshape `vector` so that it broadcasts along `axis` of an array with `ndim` axes."""
    return vector.reshape([-1 if other == axis else 1 for other in range(ndim)])


def limit_blas_threads(transforms: Sequence[AxisTransform], x: np.ndarray) -> AbstractContextManager:
    """Return a context that limits BLAS to one thread if any of `transforms` multiplies `x` by matrices.

    BLAS threads busy-wait after a product, and would occupy the cores that the thread pool needs.
    """
    return use_single_blas_thread() if any(transform.uses_matrices(x) for transform in transforms) else nullcontext()


def _apply_sequentially(
    transforms: Sequence[AxisTransform], x: np.ndarray, overwrite: bool, workspace: np.ndarray | None = None
) -> np.ndarray:
    for transform in transforms:
        x = transform(x, overwrite, workspace if transform is transforms[-1] else None)
        overwrite = True
    return x


def _apply_in_slabs(transforms: Sequence[AxisTransform], x: np.ndarray, overwrite: bool) -> np.ndarray:
    """Apply `transforms` in parallel to slabs of `x`, split along an axis that is not transformed.

    SciPy's `workers` option is not used, because its threads are often scheduled on one core.
    """
    shape = list(x.shape)
    dtype = x.dtype
    for transform in transforms:
        shape[transform.axis] = transform.output_length
        dtype = transform.get_output_dtype(dtype)
    free_axes = [axis for axis in range(x.ndim) if all(axis != transform.axis for transform in transforms)]
    axis = max(free_axes, key=lambda axis: min(x.shape[axis], 2 * _MIN_SLAB_THICKNESS))
    is_in_place = overwrite and x.flags.c_contiguous and (list(x.shape), x.dtype) == (shape, dtype)
    out = x if is_in_place else empty(tuple(shape), dtype)
    thickness = max(_MIN_SLAB_THICKNESS, _BLOCK_SIZE * x.shape[axis] // x.size // 2 * 2)
    leading = (slice(None),) * axis

    def transform_slabs(start: int, stop: int) -> None:
        for slab_start in range(start, stop, thickness):
            index = (*leading, slice(slab_start, min(slab_start + thickness, stop)))
            transformed = _apply_sequentially(transforms, x[index], overwrite, out[index])
            if transformed.base is None or not np.may_share_memory(transformed, out):
                out[index] = transformed

    run_parallel(transform_slabs, split_range(x.shape[axis], 3 * x.nbytes // 2))
    return out


@dataclass(frozen=True)
class SpectralBasis:
    """A separable transform over `axes` of arrays of `shape`. `norm` has the same meaning as in `scipy.fft`."""

    shape: Shape
    axes: tuple[int, ...]
    threaded: bool = field(default=True, kw_only=True)
    norm: str = field(default="backward", kw_only=True)

    def forward(self, x: Array) -> Array:
        if not self.axes:
            return x + 0
        if is_tensor(x):
            return self._transform_tensor(x, False)
        return self._transform_numpy(self.axis_transforms[0], x, False)

    def inverse(self, spectrum: Array, *, preserve_input: bool = False) -> Array:
        """Apply the inverse transform. It may overwrite `spectrum` unless `preserve_input` is True."""
        if not self.axes:
            return spectrum
        if is_tensor(spectrum):
            return self._transform_tensor(spectrum, True)
        return self._transform_numpy(self.axis_transforms[1], spectrum, not preserve_input)

    def get_frequencies(self, axis: int) -> np.ndarray:
        """Return the frequencies along `axis` in radians per sample, shaped to broadcast against a spectrum."""
        raise NotImplementedError

    def _create_axis_transform(self, axis: int, inverse: bool) -> AxisTransform:
        raise NotImplementedError

    def _transform_tensor(self, x: Array, inverse: bool) -> Array:
        raise NotImplementedError

    @cached_property
    def axis_transforms(self) -> tuple[list[AxisTransform], list[AxisTransform]]:
        """The one-axis transforms of `forward` and those of `inverse`, in the order of application."""
        forward = [self._create_axis_transform(axis, False) for axis in self.axes[::-1]]
        inverse = [self._create_axis_transform(axis, True) for axis in self.axes]
        return forward, inverse

    def _transform_numpy(self, transforms: list[AxisTransform], x: np.ndarray, overwrite: bool) -> np.ndarray:
        if x.size < MIN_LARGE_ARRAY_SIZE:
            return np.ascontiguousarray(_apply_sequentially(transforms, x, overwrite))
        with limit_blas_threads(transforms, x):
            if not self._is_threaded(x):
                return np.ascontiguousarray(_apply_sequentially(transforms, x, overwrite))
            # The first axis is transformed in a separate pass, so that the other pass can be split along it.
            split = 1 if transforms[0].axis == self.axes[0] else -1
            for group in filter(None, (transforms[:split], transforms[split:])):
                x = _apply_in_slabs(group, x, overwrite)
                overwrite = True
            return x

    def transform_all(self, transform: Callable[[Array], Array], arrays: list[Array]) -> list[Array]:
        """Apply `transform`, which is `self.forward` or `self.inverse`, to all `arrays`.

        Arrays that fit in the cache are transformed concurrently, by one thread per array.
        """
        first = arrays[0]
        is_cache_sized = isinstance(first, np.ndarray) and GRAIN_SIZE // 2 <= first.nbytes <= _MAX_CACHED_BYTES
        if len(arrays) == 1 or not is_cache_sized:
            return list(map(transform, arrays))
        if THREAD_COUNT == 1 or (2 * len(arrays) < THREAD_COUNT and self._is_threaded(first)):
            return list(map(transform, arrays))
        serial_transform = getattr(self.serial, transform.__name__)
        chunks = [(index, index + 1) for index in range(len(arrays))]
        with limit_blas_threads(self.axis_transforms[0], first):
            return run_parallel(lambda index, _: serial_transform(arrays[index]), chunks)

    @cached_property
    def serial(self) -> "SpectralBasis":
        """The same basis without threading, for use inside a job of the thread pool."""
        return replace(self, threaded=False)

    def _is_threaded(self, x: np.ndarray) -> bool:
        return self.threaded and x.ndim > 1 and x.nbytes >= 3 * GRAIN_SIZE


@dataclass(frozen=True)
class FourierBasis(SpectralBasis):
    """The DFT. If `real`, the last axis stores half the spectrum. If `centred`, both origins are at `size // 2`."""

    real: bool
    centred: bool = False

    def _create_axis_transform(self, axis: int, inverse: bool) -> AxisTransform:
        names: tuple[TransformName, TransformName] = (
            ("rfft", "irfft") if self.real and axis == self.axes[-1] else ("fft", "ifft")
        )
        return AxisTransform(names[inverse], axis, self.shape[axis], self.norm, self.centred)

    def _transform_tensor(self, x: Array, inverse: bool) -> Array:
        fft = get_namespace(x).fft
        transform = ((fft.fftn, fft.ifftn), (fft.rfftn, fft.irfftn))[self.real][inverse]
        x = fft.ifftshift(x, axes=self.axes) if self.centred else x
        x = transform(x, s=[self.shape[axis] for axis in self.axes], axes=self.axes, norm=self.norm)
        return fft.fftshift(x, axes=self.axes) if self.centred else x

    def get_frequencies(self, axis: int) -> np.ndarray:
        size = self.shape[axis]
        count = size // 2 + 1 if self.real and axis == self.axes[-1] else size
        return reshape_along_axis(
            axis, len(self.shape), (np.arange(count) - size // 2 * self.centred) * (2 * np.pi / size)
        )


@dataclass(frozen=True)
class CosineBasis(SpectralBasis):
    """The DCT-II."""

    def _create_axis_transform(self, axis: int, inverse: bool) -> AxisTransform:
        return AxisTransform("idct" if inverse else "dct", axis, self.shape[axis], self.norm)

    def get_frequencies(self, axis: int) -> np.ndarray:
        size = self.shape[axis]
        return reshape_along_axis(axis, len(self.shape), np.arange(size) * (np.pi / size))

    def _transform_tensor(self, x: Array, inverse: bool) -> Array:
        # PyTorch has no DCT, so it is computed from the FFT of the mirrored array.
        if is_complex(x):
            return self._transform_tensor(x.real, inverse) + 1j * self._transform_tensor(x.imag, inverse)
        xp = get_namespace(x)
        for axis in self.axes:
            size = self.shape[axis]
            phases = _get_half_sample_phases(self._create_axis_transform(axis, inverse), len(self.shape)).to_match(x)
            if inverse:
                x = xp.fft.irfft(x * phases, n=2 * size, axis=axis).narrow(axis, 0, size)
            else:
                mirrored = xp.concat([x, xp.flip(x, axis=axis)], axis=axis)
                x = (xp.fft.rfft(mirrored, axis=axis).narrow(axis, 0, size) * phases).real
        return x


@cache
def _get_half_sample_phases(transform: AxisTransform, ndim: int) -> Constant:
    return Constant(reshape_along_axis(transform.axis, ndim, transform.compute_half_sample_phases()), "the phases")
