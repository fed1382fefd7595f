"""Pixel-driven and filtered back-projection."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, convert_like, embed_in_zeros
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.cuda.stencils import Stencil
from resolvent.backend.fft.bases import find_fast_length
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.filters.convolution import Convolution
from resolvent.operators.host import HostOperator
from resolvent.operators.norms import bound_nonnegative_norm
from resolvent.operators.tomography import projection_kernels as kernels
from resolvent.operators.tomography.geometry import ScanGeometry, apply_per_plane
from resolvent.operators.tomography.projection_stencils import create_pixel_stencil

# Apodisation windows, as functions of the frequency in cycles per bin.
_WINDOWS: dict[str, Callable[[np.ndarray], Array]] = {
    "ramp": np.ones_like,
    "shepp-logan": np.sinc,
    "cosine": lambda f: np.cos(np.pi * f),
    "hamming": lambda f: 0.54 + 0.46 * np.cos(2 * np.pi * f),
    "hann": lambda f: 0.5 + 0.5 * np.cos(2 * np.pi * f),
}


class PixelDriven(HostOperator):
    """The pixel-driven back-projector, which maps a sinogram to an image.

    Each view is weighted by the density of its rays or, with `for_fbp`, by the distance weights of filtered
    back-projection. `margin` adds bins on both sides of the detector.
    """

    def __init__(self, geometry: ScanGeometry, *, for_fbp: bool = False, margin: int = 0) -> None:
        self.input_shape = (*geometry.output_shape[:-1], geometry.detectors + 2 * margin)
        self.output_shape = geometry.input_shape
        self._angles = geometry.angles
        self._kernel_geometry = geometry.inverse_source_distance, geometry.pitch, geometry.center + margin, for_fbp
        self._gains = (
            1.0 if for_fbp else np.hypot(1, geometry.offsets * geometry.inverse_source_distance) / geometry.pitch
        )
        self._plane_work = 4 * len(self._angles) * math.prod(self.output_shape[-2:])
        self.cost_per_apply = self._plane_work * math.prod(self.output_shape[:-2])

    def _apply_host_forward(self, x: np.ndarray) -> np.ndarray:
        return apply_per_plane(self._backproject_plane, x, self.output_shape, self._plane_work)

    def _apply_host_adjoint(self, y: np.ndarray) -> np.ndarray:
        return apply_per_plane(self._project_plane, y, self.input_shape, self._plane_work)

    def _backproject_plane(self, image: np.ndarray, sinogram: np.ndarray, work: int) -> None:
        padded = np.zeros((len(sinogram), sinogram.shape[1] + 3), sinogram.dtype)
        padded[:, 1:-2] = sinogram * self._gains
        run_parallel(
            kernels.gather_pixels, split_range(len(image), work), image, padded, self._angles, self._kernel_geometry
        )

    def _project_plane(self, sinogram: np.ndarray, image: np.ndarray, work: int) -> None:
        padded = np.zeros((len(sinogram), sinogram.shape[1] + 3), sinogram.dtype)
        run_parallel(
            kernels.scatter_pixels, split_range(len(padded), work), padded, image, self._angles, self._kernel_geometry
        )
        sinogram[...] = padded[:, 1:-2] * self._gains

    @cached_property
    def _device_parts(self) -> tuple[Stencil, Constant]:
        stencil = create_pixel_stencil(
            self.output_shape[-2:], self._angles, self._kernel_geometry, self.input_shape[-1] + 3
        )
        return stencil, Constant(self._gains, "the gains")

    def _apply_on_device(self, x: Array, adjoint: bool) -> Array:
        stencil, gains = self._device_parts
        shape = (*self.input_shape[:-1], self.input_shape[-1] + 3)
        if adjoint:
            padded = stencil.apply(x.reshape(-1, math.prod(self.output_shape[-2:])), adjoint=True)
            return padded.view(shape)[..., 1:-2] * gains.to_match(x)
        padded = embed_in_zeros(x * gains.to_match(x), shape, (*[slice(None)] * (x.ndim - 1), slice(1, -2)))
        return stencil.apply(padded.view(-1, stencil.source_size)).view(self.output_shape)

    @cached_property
    def exact_norm(self) -> Bound:  # type: ignore[override]
        return bound_nonnegative_norm(self)


def compute_view_weights(angles: np.ndarray, period: float) -> np.ndarray:
    """Return the angular interval that each view represents. A missing wedge is not assigned to its neighbours."""
    order = np.argsort(angles % period, kind="stable")
    intervals = np.diff((angles % period)[order], append=(angles % period).min() + period)
    distinct = np.sort(intervals[intervals > 1e-6])
    if len(distinct) > 1 and distinct[-1] > 4 * distinct[-2]:
        intervals[intervals.argmax()] = distinct[-2]
    return ((intervals + np.roll(intervals, 1)) / 2)[np.argsort(order)]


def _compute_ray_weights(geometry: ScanGeometry) -> np.ndarray:
    """Return ray weights that sum to the same value for every line, however often the scan measures that line."""
    angles = geometry.angles[:, None]
    fan_angles = np.arctan(geometry.offsets * geometry.inverse_source_distance)
    if not geometry.inverse_source_distance:
        return compute_view_weights(geometry.angles, math.pi)[:, None]
    view_weights = compute_view_weights(geometry.angles, math.tau)
    ordered = np.sort(geometry.angles % math.tau)
    arc = view_weights.sum()
    if arc > math.tau - 1e-6:
        return view_weights[:, None] * np.cos(fan_angles) / 2
    intervals = np.diff(ordered, prepend=ordered[-1] - math.tau)
    scan_start = ordered[intervals.argmax()] - (arc - math.tau + intervals.max()) / 2

    def compute_taper(view: np.ndarray) -> np.ndarray:
        """Taper the ends of a short scan, so that the ramp filter meets no discontinuity in the weights."""
        angle_in_scan = (view - scan_start) % math.tau
        return np.sin(np.pi / 2 * np.clip(np.minimum(angle_in_scan, arc - angle_in_scan) / 0.5, 0, 1)) ** 2

    direct_taper = compute_taper(angles)
    opposite_taper = compute_taper(angles + math.pi - 2 * fan_angles)
    return view_weights[:, None] * np.cos(fan_angles) * direct_taper / np.maximum(direct_taper + opposite_taper, 1e-300)


def _compute_ramp_filter(half_width: int, window: str) -> np.ndarray:
    """Return the taps of the band-limited ramp filter at offsets up to ±`half_width`.

    The filter is defined in space, because sampling the ramp in frequency would bias the image mean.
    """
    size = find_fast_length(2 * half_width + 64)
    distance = np.minimum(np.arange(size), size - np.arange(size))
    taps = np.where(distance % 2, -1 / (np.pi * np.maximum(distance, 1)) ** 2, 0.25 * (distance == 0))
    taps = np.fft.irfft(np.fft.rfft(taps) * _WINDOWS[window](np.fft.rfftfreq(size)), size)
    return taps[np.arange(-half_width, half_width + 1)]


def reconstruct_fbp(geometry: ScanGeometry, sinogram: Array, window: str) -> Array:
    """Reconstruct an image from a validated `sinogram` by filtered back-projection."""
    if window not in _WINDOWS:
        raise ValueError(f"window must be one of {', '.join(_WINDOWS)}, got {window!r}")
    # The filtered views extend beyond the detector. Without those tails, the image corners would not reconstruct to
    # zero.
    radius = math.hypot(*geometry.input_shape[-2:]) / 2
    projected_radius = radius / math.sqrt(max(1 - (radius * geometry.inverse_source_distance) ** 2, 0.1))
    margin = max(0, math.ceil((projected_radius - min(abs(geometry.offsets[[0, -1]]))) / geometry.pitch))
    back_projector = PixelDriven(geometry, for_fbp=True, margin=margin)
    weighted = sinogram * convert_like(_compute_ray_weights(geometry), sinogram)
    padded = embed_in_zeros(
        weighted, back_projector.input_shape, (*[slice(None)] * (sinogram.ndim - 1), slice(margin, -margin))
    )
    taps = _compute_ramp_filter(geometry.detectors + margin - 1, window) / geometry.pitch
    ramp_filter = Convolution(taps.reshape(*[1] * (sinogram.ndim - 1), -1), back_projector.input_shape, "zero")
    return back_projector(ramp_filter(padded))
