"""Decimated and undecimated wavelet transforms, with periodic filters."""

import math
import operator
from collections.abc import Sequence
from functools import cache, cached_property, reduce
from itertools import product

import numpy as np

from resolvent.backend.arrays import (
    Array,
    Shape,
    conjugate,
    convert_like,
    copy,
    get_namespace,
    is_complex,
    is_double,
    is_tensor,
)
from resolvent.backend.constant import Constant, DeviceCachedArray
from resolvent.backend.cpu.jit import MIN_KERNEL_SIZE
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.fft.bases import FourierBasis
from resolvent.backend.validation import as_shape
from resolvent.backend.vectors import add_scaled
from resolvent.operators.filters.direct_convolution import Correlation
from resolvent.operators.filters.gradient import as_axes
from resolvent.operators.host import HostOperator
from resolvent.operators.linear import LinearOperator
from resolvent.operators.transforms import wavelet_kernels as kernels


@cache
def _load_filters(name: str) -> tuple[np.ndarray, bool]:
    """Return the low-pass and high-pass analysis filters of the wavelet `name`, and whether they are orthogonal."""
    import pywt

    if name not in pywt.wavelist(kind="discrete"):
        raise ValueError(f"wavelet must be one of PyWavelets' names, such as haar, db4, sym8 or bior2.2, got {name!r}")
    filters = np.array(pywt.Wavelet(name).filter_bank[:2])
    low = filters[0]
    signs = (-1.0) ** np.arange(filters.shape[1])
    shifts = [np.eye(len(low), k=k) + np.eye(len(low), k=-k) for k in range(0, len(low), 2)]
    defects = [low @ shift @ low / 2 - (k == 0) for k, shift in enumerate(shifts)] + [signs @ low]
    if not pywt.Wavelet(name).orthogonal or max(map(abs, defects)) > 1e-9:
        return filters, False
    # The Symlet coefficients are tabulated to about 1e-12. One Newton step makes them orthogonal to machine precision.
    low = low - np.linalg.lstsq(np.array([*(shift @ low for shift in shifts), signs]), defects, rcond=1e-5)[0]
    return np.array([low, -signs * low[::-1]]), True


def _resolve_axes_and_levels(
    shape: Shape, axes: Sequence[int] | None, levels: int | None, taps: int
) -> tuple[list[int], int]:
    """Return the requested axes that are longer than 1, and the validated or default number of levels."""
    transformed_axes = [
        a for a in (range(len(shape)) if axes is None else as_axes(axes, len(shape), "axes")) if shape[a] > 1
    ]
    longest = max((shape[axis] for axis in transformed_axes), default=1)
    if levels is None:
        return sorted(transformed_axes), max(1, int(math.log2(longest / (taps - 1))))
    max_levels = max(1, math.ceil(math.log2(longest)))
    if not 1 <= operator.index(levels) <= max_levels:
        raise ValueError(f"levels must lie between 1 and {max_levels} for shape {shape}, got {levels}")
    return sorted(transformed_axes), levels


class _DecimationStage:
    """One level of the wavelet transform along one axis of `size` samples.

    If `size` is odd, the last sample is appended to the approximation, which is then rotated so that a constant input
    gives a constant approximation. The transform thus stays square and orthogonal, and the details of a constant are
    zero.
    """

    def __init__(self, filters: np.ndarray, size: int) -> None:
        half = size // 2
        taps = filters.shape[1]
        self._half = half
        self._is_odd = size % 2
        bands = np.array([np.arange(half), size - half + np.arange(half)])
        sample_indices = 2 * np.arange(half) + np.arange(2)[:, None]
        # polyphase[band, parity, shift] couples coefficient i with sample 2 * (i + shift - max_shift) + parity.
        max_shift = taps // 4 + 1
        tap_offsets = taps // 2 - np.arange(taps)
        polyphase = np.zeros((2, 2, 2 * max_shift + 1))
        polyphase[:, tap_offsets % 2, tap_offsets // 2 + max_shift] = filters
        self._banks = (
            self._build_filter_bank(polyphase, sample_indices, bands, max_shift),
            self._build_filter_bank(polyphase.transpose(1, 0, 2)[..., ::-1], bands, sample_indices, max_shift),
        )
        self._rotation_angle = math.atan(1 / math.sqrt(half)) - math.atan(1 / math.sqrt(2 * half))

    def _build_filter_bank(
        self, polyphase: np.ndarray, inputs: np.ndarray, targets: np.ndarray, max_shift: int
    ) -> tuple:
        """Return the `(sources, offsets, taps, targets)` tables of `wavelet_kernels` for a polyphase matrix."""
        sources = inputs[:, np.arange(-max_shift, self._half + max_shift) % self._half]
        phase, shift = np.nonzero(abs(polyphase).sum(axis=0))
        padding = -len(phase) % kernels.GROUP
        taps = np.ascontiguousarray(np.pad(polyphase[:, phase, shift], [(0, 0), (0, padding)]))
        return sources.ravel(), np.pad(phase * sources.shape[1] + shift, (0, padding)), taps, targets

    @cached_property
    def _device_banks(self) -> list[tuple[DeviceCachedArray, Constant, DeviceCachedArray]]:
        return [
            (
                DeviceCachedArray(sources[offsets[:, None] + np.arange(self._half)]),
                Constant(taps, "the taps"),
                DeviceCachedArray(targets),
            )
            for sources, offsets, taps, targets in self._banks
        ]

    def _apply_filters(self, x: Array, adjoint: bool) -> Array:
        if is_tensor(x):
            sources, taps, targets = (table.to_match(x) for table in self._device_banks[adjoint])
            out = x.new_empty(x.shape)
            sums = taps.to(x.dtype) @ x[:, sources].flatten(2)
            out[:, targets] = sums.view(len(x), 2, self._half, -1)
            return out
        sources, offsets, taps, targets = self._banks[adjoint]
        out = np.empty_like(x)
        if x.shape[2] >= 16:
            kernel = kernels.filter_rows
            job_count = len(x) * self._half
        else:
            kernel = kernels.filter_lines
            job_count = len(x)
        bank = (sources, offsets, taps.astype(x.real.dtype), targets)
        run_parallel(kernel, split_range(job_count, 3 * x.nbytes // 4), out, x, bank)
        return out

    def _rotate_approximation(self, coefficients: np.ndarray, angle: float) -> None:
        """Rotate `coefficients` in place, in the plane spanned by the constant approximation and the last sample."""
        approximation = coefficients[:, : self._half]
        last = coefficients[:, self._half]
        root = math.sqrt(self._half)
        constant_part = approximation.sum(axis=1) / root
        approximation += ((math.cos(angle) - 1) * constant_part - math.sin(angle) * last)[:, None] / root
        last[...] = math.sin(angle) * constant_part + math.cos(angle) * last

    def transform_axis(self, block: Array, axis: int, adjoint: bool) -> Array:
        """Apply the stage or its adjoint along `axis`. The adjoint may overwrite `block`."""
        x = block if is_tensor(block) else np.ascontiguousarray(block)
        x = x.reshape(math.prod(block.shape[:axis]), block.shape[axis], -1)
        if self._is_odd and adjoint:
            self._rotate_approximation(x, -self._rotation_angle)
        out = self._apply_filters(x, adjoint)
        if self._is_odd and adjoint:
            out[:, -1] = x[:, self._half]
        elif self._is_odd:
            out[:, self._half] = x[:, -1]
            self._rotate_approximation(out, self._rotation_angle)
        return out.reshape(block.shape)


class Wavelet(HostOperator):
    """The decimated wavelet transform with periodic boundaries.

    The coefficients fill an array of the input's shape, with the approximation in the first corner. The transform is
    orthogonal at any size for Haar, Daubechies, Symlet and Coiflet filters. If the sizes are divisible by
    ``2**levels``, it equals PyWavelets' mode "periodization".

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input and the output.
    wavelet : str, default "sym8"
        Name of a discrete wavelet in PyWavelets.
    levels : int, optional
        Number of levels. Default: ``log2(n / (filter_length - 1))`` rounded down for the longest axis n, and at least
        1.
    axes : sequence of int, optional
        Axes to transform. Default: all.

    References
    ----------
    S. Mallat, "A Wavelet Tour of Signal Processing", third edition, Academic Press, 2009.

    Examples
    --------
    >>> Wavelet(4, "haar")([1.0, 1.0, 3.0, 3.0]).round(9) + 0
    array([ 4., -2.,  0.,  0.])
    """

    supports_complex = True

    def __init__(
        self, shape: Shape | int, wavelet: str = "sym8", levels: int | None = None, axes: Sequence[int] | None = None
    ) -> None:
        self.input_shape = self.output_shape = shape = as_shape(shape)
        filters, is_orthogonal = _load_filters(wavelet)
        transformed_axes, self.levels = _resolve_axes_and_levels(shape, axes, levels, filters.shape[1])
        if is_orthogonal:
            self.gram_scale = self.frame_scale = self.min_singular_value_bound = 1.0
        self.wavelet = wavelet
        self._stages = []
        for _ in range(self.levels):
            axis_stages = {axis: _DecimationStage(filters, shape[axis]) for axis in transformed_axes if shape[axis] > 1}
            self._stages.append((tuple(map(slice, shape)), axis_stages))
            shape = tuple(size - size // 2 if axis in transformed_axes else size for axis, size in enumerate(shape))
        self._approximation = tuple(map(slice, shape))

    @property
    def details(self) -> np.ndarray:
        """A Boolean array of shape `output_shape` that is False on the approximation coefficients."""
        is_detail = np.ones(self.output_shape, bool)
        is_detail[self._approximation] = False
        return is_detail

    def by_level(self, ratio: float) -> np.ndarray:
        """Create coefficient weights that depend on the level.

        Parameters
        ----------
        ratio : float
            Factor by which the weight changes from each level to the next coarser one.

        Returns
        -------
        ndarray
            Weights of shape `output_shape`: 1 on the finest level, and 0 on the approximation.
        """
        weights = np.empty(self.output_shape, np.float32)
        for level, (window, _) in enumerate(self._stages):
            weights[window] = ratio**level
        weights[self._approximation] = 0
        return weights

    def _apply_stages(self, x: Array, adjoint: bool) -> Array:
        out = copy(x) if adjoint or not self._stages[0][1] else x
        order = -1 if adjoint else 1
        for window, axis_stages in self._stages[::order]:
            block = out[window]
            for axis, stage in list(axis_stages.items())[::order]:
                block = stage.transform_axis(block, axis, adjoint)
            if block.shape == out.shape:
                out = block
            else:
                out[window] = block
        return out

    def _apply_host_forward(self, x: np.ndarray) -> np.ndarray:
        return self._apply_stages(x, adjoint=False)

    def _apply_host_adjoint(self, y: np.ndarray) -> np.ndarray:
        return self._apply_stages(y, adjoint=True)

    def _apply_on_device(self, x: Array, adjoint: bool) -> Array:
        return self._apply_stages(x, adjoint)

    def __repr__(self) -> str:
        return f"Wavelet({self.wavelet}, {self.levels} levels)"


class UndecimatedWavelet(LinearOperator):
    """The shift-invariant (stationary) wavelet transform with periodic boundaries.

    The bands are stacked on a new first axis: the approximation, then the details from coarse to fine. With orthogonal
    filters it is a tight frame at any size: ``W* W = I``.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input.
    wavelet : str, default "sym8"
        Name of a discrete wavelet in PyWavelets.
    levels : int, optional
        Number of levels. Default: as in `Wavelet`.
    axes : sequence of int, optional
        Axes to transform. Default: all.

    References
    ----------
    S. Mallat, "A Wavelet Tour of Signal Processing", third edition, Academic Press, 2009.

    Examples
    --------
    >>> UndecimatedWavelet((8, 8), "haar", levels=2).output_shape
    (7, 8, 8)
    """

    def __init__(
        self, shape: Shape | int, wavelet: str = "sym8", levels: int | None = None, axes: Sequence[int] | None = None
    ) -> None:
        self.input_shape = shape = as_shape(shape)
        self._filters, is_orthogonal = _load_filters(wavelet)
        transformed_axes, self.levels = _resolve_axes_and_levels(shape, axes, levels, self._filters.shape[1])
        if is_orthogonal:
            self.gram_scale = self.min_singular_value_bound = 1.0
        self.wavelet = wavelet
        self._axes = tuple(transformed_axes)
        self.output_shape = (1 + self.levels * (2 ** len(transformed_axes) - 1), *shape)
        self._responses: dict[object, list[Array]] = {}

    @property
    def details(self) -> np.ndarray:
        """A Boolean array of shape `output_shape` that is False on the approximation band."""
        is_detail = np.ones(self.output_shape, bool)
        is_detail[0] = False
        return is_detail

    def _get_band_responses(self, like: Array) -> tuple[FourierBasis, list[Array]]:
        """Return the Fourier basis for arrays like `like`, and the cached frequency response of each band."""
        basis = FourierBasis(self.input_shape, self._axes, real=not is_complex(like))
        key = (basis, like.device, is_double(like))
        taps = self._filters.shape[1]
        if key not in self._responses:
            bands = [np.ones(1)]
            delays = np.arange(taps) - taps // 2
            for level in range(self.levels):
                waves = (
                    np.exp(-1j * 2**level * basis.get_frequencies(axis)[..., None] * delays) for axis in self._axes
                )
                pairs = [[wave @ coefficients / math.sqrt(2) for coefficients in self._filters] for wave in waves]
                bands[:1] = [reduce(np.multiply, choice, bands[0]) for choice in product(*pairs)]
            self._responses[key] = [convert_like(band, like) for band in bands]
        return basis, self._responses[key]

    @cached_property
    def _passes(self) -> list[list[tuple[Shape, list[Correlation], list[Correlation]]]]:
        """For each level and axis: the 3-D shape with that axis in the middle, its two filters, and their adjoints."""
        return [[self._create_dilated_filters(2**level, axis) for axis in self._axes] for level in range(self.levels)]

    def _create_dilated_filters(self, dilation: int, axis: int) -> tuple[Shape, list[Correlation], list[Correlation]]:
        size = self.input_shape[axis]
        taps = self._filters.shape[1]
        shape = math.prod(self.input_shape[:axis]), size, math.prod(self.input_shape[axis + 1 :])
        # Taps whose offsets are equal modulo the axis length are added together.
        offsets = (dilation * (taps // 2 - np.arange(taps)) + size // 2) % size - size // 2
        margins = max(-int(offsets.min()), 0), max(int(offsets.max()), 0)
        rows = [
            np.bincount(offsets + margins[0], coefficients / math.sqrt(2), sum(margins) + 1)
            for coefficients in self._filters
        ]
        forward_filters, adjoint_filters = (
            [Correlation(row[None, ::order, None], shape, [(0, 0), pair, (0, 0)], "wrap") for row in rows]
            for order, pair in ((1, margins), (-1, (margins[1], margins[0])))
        )
        return shape, forward_filters, adjoint_filters

    def _analyse_directly(self, x: np.ndarray) -> np.ndarray:
        out = np.empty(self.output_shape, x.dtype)
        count = 2 ** len(self._axes)
        for level, passes in enumerate(self._passes):
            bands = [x]
            end = len(out) - level * (count - 1)
            for shape, filters, _ in passes[:-1]:
                bands = [correlate(band.reshape(shape)) for band in bands for correlate in filters]
            # The approximation is stored temporarily in the slot of the next level's last detail band.
            shape, filters, _ = passes[-1]
            destinations = out[end - count : end]
            bands = [x.copy()] if len(passes) == 1 and level else bands
            for destination, (band, correlate) in zip(destinations, product(bands, filters)):
                correlate(band.reshape(shape), destination.reshape(shape))
            x = destinations[0]
        return out

    def _synthesise_directly(self, y: np.ndarray) -> np.ndarray:
        x = y[0]
        count = 2 ** len(self._axes) - 1
        for level, passes in enumerate(reversed(self._passes)):
            bands = [x, *y[1 + level * count : 1 + (level + 1) * count]]
            for shape, _, (low, high) in reversed(passes):
                pairs = zip(bands[::2], bands[1::2])
                bands = [add_scaled(1, low(a.reshape(shape)), 1, high(d.reshape(shape)), reuse=True) for a, d in pairs]
            (x,) = bands
        return x.reshape(self.input_shape)

    def _uses_direct_sums(self, x: Array) -> bool:
        return Correlation.supports_input(x) and math.prod(self.input_shape) >= 4 * MIN_KERNEL_SIZE and bool(self._axes)

    def _forward(self, x: Array) -> Array:
        if self._uses_direct_sums(x):
            return self._analyse_directly(x)
        basis, responses = self._get_band_responses(x)
        spectrum = basis.forward(x)
        return get_namespace(x).stack(
            basis.transform_all(basis.inverse, [response * spectrum for response in responses])
        )

    def _adjoint(self, y: Array) -> Array:
        if self._uses_direct_sums(y):
            return self._synthesise_directly(y)
        basis, responses = self._get_band_responses(y)
        spectra = basis.transform_all(basis.forward, list(y))
        return basis.inverse(sum(conjugate(response) * spectrum for response, spectrum in zip(responses, spectra)))

    def __repr__(self) -> str:
        return f"UndecimatedWavelet({self.wavelet}, {self.levels} levels)"
