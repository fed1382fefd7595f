"""Line integrals through an image, or through each slice of a stack."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, Shape, cast, is_complex, is_on_device, zeros
from resolvent.backend.cpu.buffer_pool import allocate_aligned_zeros
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.fft.bases import SpectralBasis
from resolvent.backend.types import ArrayLike, NumericArray
from resolvent.backend.validation import as_constant_numpy, as_finite, as_positive, as_shape
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.host import HostOperator
from resolvent.operators.linear import LinearOperator, validate_input
from resolvent.operators.norms import bound_nonnegative_norm, estimate_envelope_scale
from resolvent.operators.tomography import projection_kernels as kernels
from resolvent.operators.tomography.back_projection import PixelDriven, reconstruct_fbp
from resolvent.operators.tomography.geometry import apply_per_plane
from resolvent.operators.tomography.projection_stencils import FanRays, ParallelRays


def as_angles(angles: Array) -> np.ndarray:
    """Validate `angles` and return them as a float64 vector, in radians."""
    values = as_constant_numpy(angles, "angles")
    if values.ndim == 0 or values.size != max(values.shape) or is_complex(values):
        raise ValueError(f"angles must be a vector with one real angle per view, got shape {values.shape}")
    values = values.astype(float).ravel()
    # Helical or repeated scans span a few revolutions. A span of more than ten suggests that the angles are in degrees.
    if np.ptp(values) > 20 * math.pi:
        raise ValueError(f"angles must be in radians, but they span {np.ptp(values):g}; convert them with np.deg2rad")
    return values


class Projector(HostOperator):
    """Base class of the parallel-beam and fan-beam projectors.

    Rays sample either the image rows or, if `transposed`, the columns; both are called lines. A subclass implements
    projection and back-projection for the rays of one orientation. `pitch` is the bin width at the rotation axis, in
    pixels.
    """

    inverse_source_distance = 0.0
    """The reciprocal of the distance from the source to the rotation axis; 0 for a parallel beam."""
    _sample_cost = 1.0
    """The cost of one sample on one ray, relative to one element of a simple elementwise pass."""

    def __init__(self, shape: Shape, angles: Array, detectors: int | None, center: float | None, pitch: float) -> None:
        self.input_shape = as_shape(shape)
        self.angles = as_angles(angles)
        self.pitch = pitch
        if len(self.input_shape) < 2:
            raise ValueError(f"shape must be that of an image or a stack of images, got {self.input_shape}")
        (self.detectors,) = as_shape(self.input_shape[-1] if detectors is None else detectors, "detectors")
        self.center = (self.detectors - 1) / 2 if center is None else float(as_finite(center, "center"))
        self.output_shape = (*self.input_shape[:-2], len(self.angles), self.detectors)
        self.cost_per_apply = self._sample_cost * len(self.angles) * math.prod(self.input_shape)
        self.envelope_axes = len(self.input_shape) - 2, len(self.input_shape) - 1
        self._envelope_scales: dict[type, Bound] = {}
        self._plane_work = int(self.cost_per_apply / math.prod(self.input_shape[:-2]))

    @property
    def offsets(self) -> np.ndarray:
        """The signed distance of each bin from the central ray, in pixels at the rotation axis."""
        return (np.arange(self.detectors) - self.center) * self.pitch

    def _get_line_shape(self, transposed: bool) -> Shape:
        """Return the number of lines and the number of pixels per line."""
        return self.input_shape[-2:][:: -1 if transposed else 1]

    def _allocate_lines(self, transposed: bool, like: np.ndarray) -> np.ndarray:
        count, length = self._get_line_shape(transposed)
        return allocate_aligned_zeros(
            (count + -count % kernels.GROUP_SIZE, kernels.LEFT_PADDING + length + kernels.RIGHT_PADDING), like
        )

    def _project_lines(self, sinogram: np.ndarray, lines: np.ndarray, transposed: bool, work: int) -> None:
        raise NotImplementedError

    def _backproject_lines(self, lines: np.ndarray, sinogram: np.ndarray, transposed: bool, work: int) -> None:
        raise NotImplementedError

    def _apply_host_forward(self, x: np.ndarray) -> np.ndarray:
        return apply_per_plane(self._project_plane, x, self.output_shape, self._plane_work)

    def _apply_host_adjoint(self, y: np.ndarray) -> np.ndarray:
        return apply_per_plane(self._backproject_plane, y, self.input_shape, self._plane_work)

    def _project_plane(self, sinogram: np.ndarray, image: np.ndarray, work: int) -> None:
        for transposed in False, True:
            lines = self._allocate_lines(transposed, image)
            ranges = split_range(self._get_line_shape(transposed)[0], min(work, 4 * image.size))
            run_parallel(kernels.load_lines, ranges, lines, image, transposed)
            self._project_lines(sinogram, lines, transposed, work)

    def _backproject_plane(self, image: np.ndarray, sinogram: np.ndarray, work: int) -> None:
        rows = self._allocate_lines(False, image)
        columns = self._allocate_lines(True, image)
        self._backproject_lines(rows, sinogram, False, work)
        self._backproject_lines(columns, sinogram, True, work)
        run_parallel(kernels.merge_lines, split_range(len(image), min(work, 4 * image.size)), image, rows, columns)

    def _create_device_rays(self, transposed: bool) -> ParallelRays | FanRays | None:
        """Create the device implementation for the rays of one orientation, or return None if there are none."""
        raise NotImplementedError

    @cached_property
    def _device_rays_by_orientation(self) -> dict[bool, ParallelRays | FanRays]:
        return {transposed: rays for transposed in (False, True) if (rays := self._create_device_rays(transposed))}

    def _apply_on_device(self, x: Array, adjoint: bool) -> Array:
        out = zeros(self.input_shape if adjoint else self.output_shape, x)
        image, sinogram = (out, x) if adjoint else (x, out)
        planes = image.reshape(-1, *self.input_shape[-2:])
        sinogram = sinogram.reshape(len(planes), -1)
        for transposed, rays in self._device_rays_by_orientation.items():
            lines = planes.mT if transposed else planes
            if adjoint:
                lines += rays.backproject_lines(sinogram[:, rays.rays.to_match(x)]).view(lines.shape)
            else:
                sinogram[:, rays.rays.to_match(x)] = rays.project_lines(lines)
        return out

    def with_shape(self, shape: Shape, views: Array = slice(None), extra_bins: int = 0) -> "Projector":
        """Create a projector with the same scan geometry for another image shape.

        Parameters
        ----------
        shape : tuple of int
            Shape of the image or stack.
        views : slice or array_like, optional
            Index of the views to keep. Default: all.
        extra_bins : int, default 0
            Number of bins to add on each side of the detector.

        Returns
        -------
        Projector
            A projector of the same class.
        """
        raise NotImplementedError

    @property
    def _plane_projector(self) -> "Projector":
        return self if len(self.input_shape) == 2 else self.with_shape(self.input_shape[-2:])

    @cached_property
    def exact_norm(self) -> Bound:  # type: ignore[override]
        return bound_nonnegative_norm(self) if len(self.input_shape) == 2 else self._plane_projector.exact_norm

    def get_norm_bound(self, like: Array = None) -> Bound:
        if is_on_device(like) and "exact_norm" not in vars(self):
            self.exact_norm = bound_nonnegative_norm(self._plane_projector, like)
        return super().get_norm_bound(like)

    def get_normal_envelope(self, basis: SpectralBasis, like: Array) -> tuple[Array, Bound]:
        # With many views, A*A has a 1/frequency response. Above the frequency at which the views no longer overlap,
        # each view contributes its chord length.
        plane = self.input_shape[-2:]
        side = max(self.input_shape[-2:])
        radius = np.hypot(*map(basis.get_frequencies, self.envelope_axes))
        envelope = np.hypot(2 * len(self.angles) / (radius + 2 / side), side * np.exp(-(radius**2) / 8))
        if type(basis) not in self._envelope_scales:
            plane_basis = replace(basis, shape=plane, axes=(0, 1))
            plane_projector = self._plane_projector
            template = cast(zeros((1,), like), double=False)
            scale = estimate_envelope_scale(
                plane_projector, plane_basis, envelope.reshape(envelope.shape[-2:]), template
            )
            self._envelope_scales[type(basis)] = scale
        return envelope, self._envelope_scales[type(basis)]

    def pixel_driven(self) -> LinearOperator:
        """Create the back-projector that interpolates each view at the pixel centres.

        Returns
        -------
        LinearOperator
            An operator from sinograms to images. It approximates the adjoint `H`, but is not equal to it.
        """
        return PixelDriven(self)

    def fbp(self, sinogram: ArrayLike, window: str = "ramp") -> NumericArray:
        """Reconstruct an image by filtered back-projection.

        Parameters
        ----------
        sinogram : array_like
            Line integrals, of shape `output_shape`.
        window : {"ramp", "shepp-logan", "cosine", "hamming", "hann"}, default "ramp"
            Apodisation of the ramp filter.

        Returns
        -------
        ndarray or torch.Tensor
            The reconstruction, of shape `input_shape`.
        """
        return reconstruct_fbp(self, validate_input(sinogram, self.output_shape, self.H), window)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.angles)} views x {self.detectors} bins)"


class Radon(Projector):
    """The parallel-beam projector.

    Bin d of the view at angle θ integrates along the line x·cos θ + y·sin θ = (d - center)·spacing, where x points
    right and y up from the image centre, at index (n - 1)/2. Path lengths are in pixels. The output has shape
    ``(*shape[:-2], len(angles), detectors)``.

    Parameters
    ----------
    shape : tuple of int
        Shape of the image. Axes before the last two index the slices of a stack.
    angles : array_like
        Angle of each view, in radians.
    detectors : int, optional
        Number of detector bins. Default: ``shape[-1]``.
    center : float, optional
        Position of the rotation axis on the detector, in bins. Default: ``(detectors - 1) / 2``.
    spacing : float, default 1.0
        Width of a bin, in pixels.

    References
    ----------
    P. M. Joseph, "An improved algorithm for reprojecting rays through pixel images", IEEE Transactions on Medical
    Imaging 1(3), 1982.

    Examples
    --------
    >>> Radon((2, 2), [0.0, np.pi / 2])([[1.0, 2.0], [3.0, 4.0]]).round(9)
    array([[4., 6.],
           [7., 3.]])
    """

    _sample_cost = 0.25

    def __init__(
        self,
        shape: Shape,
        angles: ArrayLike,
        detectors: int | None = None,
        center: float | None = None,
        spacing: float = 1.0,
    ) -> None:
        super().__init__(shape, angles, detectors, center, as_positive(spacing, "spacing"))
        self._views = [self._compute_view_geometry(transposed) for transposed in (False, True)]

    def with_shape(self, shape: Shape, views: Array = slice(None), extra_bins: int = 0) -> "Radon":
        return Radon(shape, self.angles[views], self.detectors + 2 * extra_bins, self.center + extra_bins, self.pitch)

    def _compute_view_geometry(self, transposed: bool) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the indices of the views of one orientation, their geometry table, and the length of their sums."""
        cosines = np.cos(self.angles)
        sines = np.sin(self.angles)
        count, length = self._get_line_shape(transposed)
        views = np.flatnonzero((abs(cosines) < abs(sines)) == transposed)
        along, across = (-sines[views], cosines[views]) if transposed else (cosines[views], -sines[views])
        middle = length - 1 + 2 * (count // 2 + kernels.LEFT_PADDING)
        geometry = [across / along, middle + 2 * self.offsets[0] / along, 2 * self.pitch / along, 1 / abs(along)]
        return views, np.stack(geometry, axis=1), count + length + 2 * kernels.LEFT_PADDING + kernels.RIGHT_PADDING

    def _create_device_rays(self, transposed: bool) -> ParallelRays | None:
        views, geometry, sum_length = self._views[transposed]
        return (
            ParallelRays(views, geometry, sum_length, self._get_line_shape(transposed), self.detectors)
            if len(views)
            else None
        )

    def _project_lines(self, sinogram: np.ndarray, lines: np.ndarray, transposed: bool, work: int) -> None:
        views, geometry, sum_length = self._views[transposed]
        count = self._get_line_shape(transposed)[0]
        if len(views):
            run_parallel(
                kernels.project_parallel,
                split_range(len(views), work),
                sinogram,
                lines,
                count,
                views,
                geometry,
                sum_length,
            )

    def _backproject_lines(self, lines: np.ndarray, sinogram: np.ndarray, transposed: bool, work: int) -> None:
        views, geometry, sum_length = self._views[transposed]
        count = self._get_line_shape(transposed)[0]
        if len(views):
            sums = np.empty((len(views), 2, sum_length), sinogram.dtype)
            run_parallel(
                kernels.scatter_bins,
                split_range(len(views), min(work, 10 * sums.size)),
                sums,
                sinogram,
                views,
                geometry,
            )
            run_parallel(kernels.backproject_parallel, split_range(count, work), lines, count, sums, geometry)


class FanBeam(Projector):
    """The fan-beam projector, from a point source to a flat detector.

    The coordinates and the output shape are those of `Radon`. At angle 0, the source is below the image centre and the
    detector is above it.

    Parameters
    ----------
    shape : tuple of int
        Shape of the image. Axes before the last two index the slices of a stack.
    angles : array_like
        Angle of each view, in radians.
    source_distance : float
        Distance from the source to the rotation axis, in pixels. It must exceed half the image diagonal.
    detector_distance : float, default 0.0
        Distance from the rotation axis to the detector, in pixels.
    detectors : int, optional
        Number of detector bins. Default: ``shape[-1]``.
    center : float, optional
        Position of the central ray on the detector, in bins. Default: ``(detectors - 1) / 2``.
    spacing : float, optional
        Width of a bin, in pixels. Default: the magnified width of a pixel at the rotation axis.

    References
    ----------
    A. C. Kak and M. Slaney, "Principles of Computerized Tomographic Imaging", IEEE Press, 1988.

    Examples
    --------
    >>> FanBeam((8, 8), [0.0, 1.0, 2.0], source_distance=20, detectors=12).output_shape
    (3, 12)
    """

    _sample_cost = 3.0

    def __init__(
        self,
        shape: Shape,
        angles: ArrayLike,
        source_distance: float,
        detector_distance: float = 0.0,
        detectors: int | None = None,
        center: float | None = None,
        spacing: float | None = None,
    ) -> None:
        self.source_distance = as_positive(source_distance, "source_distance")
        magnification = 1 + as_positive(detector_distance, "detector_distance", or_zero=True) / self.source_distance
        pitch = 1.0 if spacing is None else as_positive(spacing, "spacing") / magnification
        super().__init__(shape, angles, detectors, center, pitch)
        if self.source_distance <= (radius := math.hypot(*self.input_shape[-2:]) / 2):
            raise ValueError(f"source_distance={source_distance:g} is inside the image, whose radius is {radius:.4g}")
        self.inverse_source_distance = 1 / self.source_distance
        self._rays = [self._compute_ray_geometry(transposed) for transposed in (False, True)]

    def with_shape(self, shape: Shape, views: Array = slice(None), extra_bins: int = 0) -> "FanBeam":
        bins = self.detectors + 2 * extra_bins
        center = self.center + extra_bins
        return FanBeam(shape, self.angles[views], self.source_distance, 0.0, bins, center, self.pitch)

    def _compute_ray_geometry(self, transposed: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices of the rays of one orientation, their traversal table, and their path length per line."""
        fan_angles = np.arctan(self.offsets * self.inverse_source_distance)
        count, length = self._get_line_shape(transposed)
        # Each fan ray equals a parallel-beam ray with a different angle and offset.
        angles = np.subtract.outer(self.angles, fan_angles).ravel()
        cosines = np.cos(angles)
        sines = np.sin(angles)
        rays = np.flatnonzero((abs(cosines) < abs(sines)) == transposed)
        along, across = (-sines[rays], cosines[rays]) if transposed else (cosines[rays], -sines[rays])
        step = -across / along
        origin = self.source_distance * np.sin(fan_angles)[rays % self.detectors] / along
        origin += (length - 1) / 2 - step * (count - 1) / 2
        ends = np.sort([(edge - origin) / np.where(abs(step) < 1e-9, 1e-9, step) for edge in (-1, length)], axis=0)
        fixed_point = np.rint(2.0**32 * np.array([origin + kernels.LEFT_PADDING, step]))
        traversals = np.concatenate([fixed_point, np.ceil(ends).clip(0, count)]).T.astype(np.int64, order="C")
        return rays, traversals, 1 / abs(along)

    def _create_device_rays(self, transposed: bool) -> FanRays | None:
        rays, traversals, path_lengths = self._rays[transposed]
        return FanRays(rays, traversals, path_lengths, self._get_line_shape(transposed)) if len(rays) else None

    def _project_lines(self, sinogram: np.ndarray, lines: np.ndarray, transposed: bool, work: int) -> None:
        rays, traversals, path_lengths = self._rays[transposed]
        if len(rays):
            sums = np.zeros(len(rays), lines.dtype)
            run_parallel(kernels.project_rays, split_range(len(rays), work), sums, lines, traversals)
            sinogram.ravel()[rays] = sums * path_lengths

    def _backproject_lines(self, lines: np.ndarray, sinogram: np.ndarray, transposed: bool, work: int) -> None:
        rays, traversals, path_lengths = self._rays[transposed]
        values = (sinogram.ravel()[rays] * path_lengths).astype(lines.dtype)
        run_parallel(
            kernels.backproject_rays, split_range(self._get_line_shape(transposed)[0], work), lines, values, traversals
        )
