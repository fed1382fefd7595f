"""Magnetic resonance imaging."""

import math
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np

from resolvent.backend.arrays import Array, Shape, cast, convert_like, is_double, is_gradient_tracked, to_numpy
from resolvent.backend.autograd import make_gradient_carrier
from resolvent.backend.types import ArrayLike, NumericArray, ScalarOrArray
from resolvent.backend.validation import as_constant_numpy, as_finite
from resolvent.fixedpoint.notes import Note, NoteKind
from resolvent.imaging.measurements import as_measurements
from resolvent.imaging.mri.coils import (
    apply_coil_matrix,
    compute_whitening_matrix,
    estimate_coil_maps,
    extract_noise_samples,
)
from resolvent.imaging.mri.model import MRIModel
from resolvent.imaging.priors import PriorChoice
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import SolverOptions, TaskInput, TaskSpec
from resolvent.imaging.task import solve_task
from resolvent.operators.filters.gradient import Spacing, as_axes
from resolvent.operators.transforms.fourier import Sense, broadcast_mask

# The width, in k-space samples, of the Gaussian window that extracts the smooth phase of the image.
_PHASE_WINDOW_WIDTH = 6


@dataclass(frozen=True, kw_only=True)
class MRIResult(Restoration):
    """The result of `mri`: a `Restoration` with the coil sensitivity maps.

    Parameters
    ----------
    x, converged, iterations, objective, gap, residual, method, guarantee, history, state : object
        See `Result`.
    outcome, notes, weight, error_bound, feasible, points, interrupted, missing_gap_reason : object
        See `Result`.
    noise, cautions, _fit : object
        See `Restoration`.
    coils : ndarray
        The maps that were passed or estimated, with the shape of the k-space.

    Examples
    --------
    >>> import resolvent as rv
    >>> kspace = rv.Fourier((8, 8))(np.pad(np.ones((4, 4)), 2))
    >>> rv.mri(kspace, weight=0.01, tol=1e-2).coils.shape
    (8, 8)
    """

    coils: np.ndarray = field(repr=False)


@dataclass(frozen=True)
class _KSpaceLayout:
    """Converts between the user's k-space layout and complex NumPy arrays of shape (coil, [slice,] row, column)."""

    shape: Shape
    coil_axis: int
    is_double: bool

    @classmethod
    def from_kspace(cls, kspace: Array, channel_axis: int | None) -> "_KSpaceLayout":
        shape = tuple(kspace.shape)
        if not 2 <= kspace.ndim <= 4:
            raise ValueError(
                f"k-space must be (row, column), (coil, row, column) or (slice, coil, row, column), got shape {shape}"
            )
        if kspace.ndim == 2:
            return cls(shape, 0, is_double(kspace))
        (coil_axis,) = as_axes(-3 if channel_axis is None else channel_axis, kspace.ndim, "channel_axis")
        return cls(shape, coil_axis, is_double(kspace))

    def to_coils_first(self, array: Array, name: str) -> np.ndarray:
        array = to_numpy(array)
        if array.shape != self.shape:
            raise ValueError(f"{name} must have the shape of the k-space, {self.shape}, got {array.shape}")
        array = array[None] if array.ndim == 2 else np.moveaxis(array, self.coil_axis, 0)
        return np.ascontiguousarray(cast(array, double=self.is_double, complex_=True))

    def to_user(self, array: np.ndarray) -> np.ndarray:
        return array[0] if len(self.shape) == 2 else np.moveaxis(array, 0, self.coil_axis)


class MRISpec(TaskSpec):
    name = "mri"
    data_name = "kspace"
    positional_names = ("mask", "coils")
    keyword_names = ("whiten", "noise_scan")
    partition = None
    has_image_input = False

    def prepare_input(self) -> TaskInput:
        options = self.options
        kspace = as_measurements(self.y, "the k-space")[0]
        layout = _KSpaceLayout.from_kspace(kspace, options.get("channel_axis"))
        y, mask = self._extract_samples(kspace, layout)
        texts = [f"{mask.mean():.1%} of k-space is sampled."]

        whitening_matrix = np.eye(len(y))
        if len(y) > 1 and self._should_whiten():
            noise_scan = options.get("noise_scan")
            noise = extract_noise_samples(y, mask) if noise_scan is None else _as_noise_samples(noise_scan, len(y))
            whitening_matrix = compute_whitening_matrix(noise)
            y = apply_coil_matrix(whitening_matrix, y)
            source = "the outermost samples" if noise_scan is None else "the noise scan"
            texts.append(f"The coils' noise was whitened, using {source}.")

        is_real = bool(options.get("real") or options.get("nonnegative"))
        if options.get("coils") is not None:
            maps = layout.to_coils_first(as_constant_numpy(options["coils"], "coils"), "coils")
        elif len(y) == 1:
            maps = np.ones_like(y)
        else:
            maps = estimate_coil_maps(y, mask, whitening_matrix)
            texts.append("The coil maps were estimated from the centre of k-space (ESPIRiT).")
            if is_real:
                # Moving the image's phase into the maps leaves a real image.
                maps = maps * _estimate_smooth_phase(apply_coil_matrix(whitening_matrix, maps), y)
        notes = tuple(Note(NoteKind.PREPROCESSING, text) for text in texts)
        model = MRIModel(apply_coil_matrix(whitening_matrix, maps), mask, is_real, notes)

        measurements = convert_like(y, kspace)
        if is_gradient_tracked(kspace):
            measurements = _attach_gradient(measurements, kspace, layout.coil_axis, mask, whitening_matrix)
        # The coil axis and the background have been handled here, and the image has no channels.
        options = {**options, "channel_axis": None, "background": None, "real": is_real}
        if kspace.ndim == 4 and isinstance(options.get("prior", "tv"), str) and options.get("spacing") is None:
            options["spacing"] = math.inf, 1.0, 1.0
        return TaskInput(measurements, model, options, MRIResult, {"coils": layout.to_user(maps)})

    def _should_whiten(self) -> bool:
        if (whiten := self.options.get("whiten")) is not None:
            return bool(whiten)
        return self.options.get("coils") is None or self.options.get("noise_scan") is not None

    def _extract_samples(self, kspace: Array, layout: _KSpaceLayout) -> tuple[np.ndarray, np.ndarray]:
        """Return the k-space, coils first, without its background and zero where it is not sampled; and the mask."""
        y = layout.to_coils_first(kspace, "k-space")
        if self.options.get("background") is not None:
            background = as_constant_numpy(self.options["background"], "background")
            y = y - (y != 0) * (
                layout.to_coils_first(background, "background") if background.ndim else background.item()
            )
        if self.options.get("coils") is None and len(y) > max(min(y.shape[-2:]), 8):
            raise ValueError(f"k-space of shape {layout.shape} would have {len(y)} coils; pass channel_axis")
        mask = self.options.get("mask")
        mask = (y != 0).any(axis=0) if mask is None else broadcast_mask(mask, y.shape[1:])
        mask = mask & ~np.isnan(y).any(axis=0)
        if not mask.any(axis=(-2, -1)).all():
            raise ValueError("nothing is sampled: the k-space or the mask of a slice is all zero")
        y = np.where(mask, y, 0)
        corner_magnitude = abs(y[..., 0, 0]).sum()
        center_magnitude = abs(y[..., y.shape[-2] // 2, y.shape[-1] // 2]).sum()
        if corner_magnitude > 50 * center_magnitude + abs(y).sum() / 1e3 > 0:
            raise ValueError("the k-space has its peak at index 0, not at size // 2; centre it with np.fft.fftshift")
        return y, mask


def _as_noise_samples(noise_scan: Array, coil_count: int) -> np.ndarray:
    noise = to_numpy(as_finite(noise_scan, "noise_scan"))
    if noise.ndim < 2 or len(noise) != coil_count:
        raise ValueError(f"noise_scan must have shape ({coil_count} coils, samples), got {noise.shape}")
    return noise.reshape(coil_count, -1)


def _estimate_smooth_phase(maps: np.ndarray, kspace: np.ndarray) -> np.ndarray:
    """Return the phase of a low-resolution image, as complex numbers of unit modulus."""
    row_window, column_window = (
        np.exp(-(((np.arange(size) - size // 2) / _PHASE_WINDOW_WIDTH) ** 2)) for size in kspace.shape[-2:]
    )
    window = convert_like(np.outer(row_window, column_window), kspace)
    return np.exp(1j * np.angle(Sense(maps, axes=(-2, -1)).adjoint(kspace * window)))


def _attach_gradient(
    measurements: Array, kspace: Array, coil_axis: int, mask: np.ndarray, whitening_matrix: np.ndarray
) -> Array:
    """Make `measurements` differentiable with respect to `kspace`, treating the whitening and the maps as constants."""
    carrier = make_gradient_carrier(kspace)
    carrier = carrier[None] if kspace.ndim == 2 else carrier.moveaxis(coil_axis, 0)
    carrier = carrier * convert_like(mask + 0j, measurements)
    whitened_carrier = convert_like(whitening_matrix + 0j, measurements) @ carrier.flatten(1)
    return measurements + whitened_carrier.view(measurements.shape)


def mri(
    kspace: ArrayLike,
    mask: ArrayLike | None = None,
    coils: ArrayLike | None = None,
    *,
    whiten: bool | None = None,
    noise_scan: ArrayLike | None = None,
    prior: PriorChoice = "tv",
    weight: float | NumericArray | None = None,
    loss: str = "gaussian",
    noise: float | None = None,
    background: ScalarOrArray | None = None,
    spacing: Spacing = None,
    channel_axis: int | None = None,
    nonnegative: bool | None = None,
    contrast: float | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    certify: bool | None = None,
    **solver_options: Unpack[SolverOptions],
) -> MRIResult:
    """Reconstruct a complex image from undersampled Cartesian k-space.

    By default, minimises ``0.5 * ||mask * F(coils * x) - kspace||² + weight * TV(x)``, where `F` is the centred 2-D
    Fourier transform.

    Parameters
    ----------
    kspace : ndarray or torch.Tensor
        K-space with its zero frequency at index ``size // 2``, and shape (row, column), (coil, row, column) or
        (slice, coil, row, column).
    mask : array_like of bool, optional
        True where k-space is sampled; it is broadcast to the image's shape. Default: wherever `kspace` is neither zero
        nor NaN.
    coils : array_like, optional
        Coil sensitivity maps, with the shape of `kspace`. Default: estimated by ESPIRiT from the fully sampled centre,
        which must be at least 8 x 8.
    whiten : bool, optional
        Decorrelate the noise of the coils. Default: True unless `coils` is passed without `noise_scan`.
    noise_scan : array_like, optional
        Noise-only samples for whitening, with shape (coil, sample). Default: the outermost tenth of the samples.
    prior, weight, loss, noise, background : optional
        As in `denoise`, except that ``loss="poisson"`` does not apply to complex samples.
    spacing : float or sequence of float, optional
        Pixel size along each axis of the image. Default: 1, with the slices regularised independently.
    channel_axis : int, optional
        The coil axis. Default: the third from last.
    nonnegative : bool, optional
        Constrain `x` to be real and non-negative. Default: unconstrained.
    contrast : float, optional
        Range of the image's values, for the invex priors. Default: estimated.
    tol, max_iter, certify : optional
        Stopping criteria of the final solve, as in `denoise`.
    **solver_options
        Other options of `solve`, such as `x0`, `callback` and `checkpoint`.

    Returns
    -------
    MRIResult
        ``result.x`` has shape (row, column) or (slice, row, column). It is complex unless `nonnegative` or `real` is
        set. ``result.coils`` holds the maps used.

    Warns
    -----
    ConvergenceWarning
        If the solver stops before it reaches `tol`.

    References
    ----------
    M. Lustig, D. Donoho and J. M. Pauly, "Sparse MRI: the application of compressed sensing for rapid MR imaging",
    Magnetic Resonance in Medicine 58, 2007.

    M. Uecker et al., "ESPIRiT: an eigenvalue approach to autocalibrating parallel MRI", Magnetic Resonance in
    Medicine 71, 2014.

    Examples
    --------
    >>> import resolvent as rv
    >>> image = np.pad(np.ones((4, 4)), 2)
    >>> result = mri(rv.Fourier(image.shape)(image), weight=0.01)
    >>> bool(abs(result.x - image).max() < 0.05)
    True
    """
    result = solve_task(MRISpec.from_arguments(locals()))
    assert isinstance(result, MRIResult)
    return result
