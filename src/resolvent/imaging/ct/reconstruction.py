"""Computed tomography."""

from dataclasses import dataclass
from typing import Unpack

import numpy as np

from resolvent.backend.arrays import Array, convert_like, is_complex, is_gradient_tracked, to_numpy
from resolvent.backend.autograd import make_gradient_carrier
from resolvent.backend.types import ArrayLike, NumericArray, ScalarOrArray
from resolvent.backend.validation import as_constant_numpy, as_finite
from resolvent.fixedpoint.notes import Note, NoteKind
from resolvent.imaging.ct.geometry import ScanGeometry
from resolvent.imaging.ct.model import CTModel
from resolvent.imaging.ct.preprocessing import compute_line_integrals, estimate_stripes
from resolvent.imaging.forward_model import fill_missing_values
from resolvent.imaging.measurements import as_channel_axis, as_measurements
from resolvent.imaging.priors import PriorChoice
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import SolverOptions, TaskInput, TaskSpec
from resolvent.imaging.task import solve_task
from resolvent.operators.filters.gradient import Spacing


@dataclass(frozen=True, kw_only=True)
class CTResult(Restoration):
    """The result of `ct`: a `Restoration` with the centre of rotation.

    Parameters
    ----------
    x, converged, iterations, objective, gap, residual, method, guarantee, history, state : object
        See `Result`.
    outcome, notes, weight, error_bound, feasible, points, interrupted, missing_gap_reason : object
        See `Result`.
    noise, cautions, _fit : object
        See `Restoration`.
    center : float
        The centre of rotation that was used, as a detector bin index.

    Examples
    --------
    >>> import resolvent as rv
    >>> A = rv.Radon((8, 8), np.arange(6) * np.pi / 6)
    >>> rv.ct(A(np.pad(np.ones((4, 4)), 2)), A.angles, weight=0.1, tol=1e-2).center
    3.5
    """

    center: float


class CTSpec(TaskSpec):
    name = "ct"
    data_name = "sinogram"
    positional_names = ("angles", "center")
    keyword_names = (
        *("flat", "dark", "remove_stripes"),
        *("size", "wide", "margin"),
        *("source_distance", "detector_distance", "bin_width"),
    )
    required_names = ("angles",)
    partition = "slabs"
    has_image_input = False

    def prepare_input(self) -> TaskInput:
        options = self.options
        raw_sinogram = as_measurements(self.y, "the sinogram")[0]
        channel_axis = as_channel_axis(options.get("channel_axis"), raw_sinogram.ndim)
        # Preprocessing runs in NumPy, with the channels first.
        y = np.moveaxis(to_numpy(raw_sinogram), channel_axis or 0, 0)
        geometry = ScanGeometry.from_options(options, y.shape)
        self._validate_layout(y, len(geometry.angles), channel_axis)

        line_integrals, photons, notes = _convert_counts(y, options.get("flat"), options.get("dark"))
        is_transmission = photons is not None
        removes_stripes = is_transmission if options.get("remove_stripes") is None else options["remove_stripes"]
        y, stripe_notes = _remove_stripes(line_integrals) if removes_stripes else (line_integrals, [])

        mean_slice = _compute_mean_slice(y, options.get("background"), channel_axis)
        center, center_notes = geometry.resolve_center(options.get("center"), mean_slice)
        size = geometry.resolve_size(options.get("size"))
        margin, margin_notes = geometry.resolve_margin(
            options.get("margin"), options.get("wide"), mean_slice, center, size
        )
        projector = geometry.create_projector(size + 2 * margin, center)
        model = CTModel(projector, margin, photons, (*notes, *stripe_notes, *center_notes, *margin_notes))

        is_emission = options.get("loss") == "poisson" and not is_transmission
        if is_emission:
            # A count in a ray that misses the image would have zero likelihood for every x.
            y = np.where(projector(np.ones(projector.input_shape, np.float32)) > 1e-3, y, np.nan)
        measurements = raw_sinogram
        if is_transmission or removes_stripes or is_emission:
            measurements = convert_like(np.moveaxis(y, 0, channel_axis or 0), raw_sinogram)
            if is_gradient_tracked(raw_sinogram):
                # The stripes are treated as constants. The derivative of a line integral is −1/(counts − dark).
                derivative = np.nan_to_num(np.ones_like(y) if photons is None else -np.exp(line_integrals) / photons)
                derivative = convert_like(np.moveaxis(derivative, 0, channel_axis or 0), raw_sinogram)
                measurements = measurements + make_gradient_carrier(raw_sinogram) * derivative
        return TaskInput(measurements, model, options, CTResult, {"center": float(center)})

    def _validate_layout(self, y: np.ndarray, angle_count: int, channel_axis: int | None) -> None:
        if y.ndim < 2 or y.shape[-2] != angle_count or is_complex(y):
            hint = "; transpose it" if angle_count in y.shape and not is_complex(y) else ""
            raise ValueError(
                f"the sinogram must be real with shape (..., {angle_count} angles, detector), "
                f"got {y.dtype} of shape {y.shape}{hint}"
            )
        has_custom_prior = not isinstance(self.options.get("prior", "tv"), str)
        if channel_axis and (self.options.get("flat") is not None or has_custom_prior):
            raise ValueError(f"channel_axis must be 0 with a flat field or a prior of your own, got {channel_axis}")


def _convert_counts(y: np.ndarray, flat: Array, dark: Array) -> tuple[np.ndarray, np.ndarray | None, list[Note]]:
    """Return the line integrals, the incident counts and notes. Without `flat`, `y` already holds line integrals."""
    flat = as_constant_numpy(flat, "flat") if is_gradient_tracked(flat) else flat
    dark = as_constant_numpy(dark, "dark") if is_gradient_tracked(dark) else dark
    if flat is None:
        if dark is not None:
            raise ValueError("dark needs flat, but flat is None")
        return y, None, []
    line_integrals, photons = compute_line_integrals(y, flat, dark)
    invalid_count = np.isnan(line_integrals).sum() - np.isnan(y).sum()
    text = f"Rays excluded because their counts or flat field are not above the dark field: {invalid_count}."
    return line_integrals, photons, [Note(NoteKind.MISSING_DATA, text, is_caution=True)] if invalid_count else []


def _remove_stripes(y: np.ndarray) -> tuple[np.ndarray, list[Note]]:
    """Subtract the offset of each detector bin, and set faulty bins to NaN."""
    is_missing = np.isnan(y)
    offsets = estimate_stripes(fill_missing_values(y, ~is_missing) if is_missing.any() else y)
    notes = [Note(NoteKind.PREPROCESSING, f"Stripes of up to {np.nanmax(abs(offsets)):.3g} were removed.")]
    if faulty_count := np.isnan(offsets).sum():
        text = f"Detector bins excluded because they are outliers in every view: {faulty_count}."
        notes.append(Note(NoteKind.MISSING_DATA, text, is_caution=True))
    return y - offsets, notes


def _compute_mean_slice(y: np.ndarray, background: Array, channel_axis: int | None) -> np.ndarray:
    """Return the mean (angle, detector) slice of `y` without its background, with invalid rays interpolated.

    It has the slices' common centre of rotation and the support of the widest of them.
    """
    background = to_numpy(as_finite(0.0 if background is None else background, "background"))
    if channel_axis and background.ndim == y.ndim:
        background = np.moveaxis(background, channel_axis, 0)
    # A background of any other shape is rejected later, with the shared options.
    if background.shape in ((), y.shape):
        y = y - background
    slices = y.reshape(-1, *y.shape[-2:])
    valid_counts = np.isfinite(slices).sum(axis=0)
    mean_slice = np.nansum(slices, axis=0) / valid_counts.clip(1)
    return mean_slice if valid_counts.all() else fill_missing_values(mean_slice, valid_counts > 0)


def ct(
    sinogram: ArrayLike,
    angles: ArrayLike,
    center: float | None = None,
    *,
    flat: ScalarOrArray | None = None,
    dark: ScalarOrArray | None = None,
    remove_stripes: bool | None = None,
    size: int | None = None,
    wide: bool | None = None,
    margin: int | None = None,
    source_distance: float | None = None,
    detector_distance: float = 0.0,
    bin_width: float | None = None,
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
) -> CTResult:
    """Reconstruct slices from parallel-beam or fan-beam projections.

    By default, minimises ``0.5 * ||A(x) - y||² + weight * TV(x)`` subject to ``x >= 0``, where `A` is `Radon` or
    `FanBeam` and `y` holds the line integrals.

    Parameters
    ----------
    sinogram : ndarray or torch.Tensor
        Line integrals, or raw counts if `flat` is passed, with shape (angle, detector) or (slice, angle, detector).
        NaN marks an invalid ray.
    angles : array_like
        Angle of each view, in radians.
    center : float, optional
        Centre of rotation, as a detector bin index. Default: estimated from the data.
    flat : float or array_like, optional
        Flat field: a number, one value per bin, or frames stacked along the angle axis. Pass 1 for transmissions. Rays
        whose counts or flat field do not exceed the dark field are excluded.
    dark : float or array_like, optional
        Dark field, in the same forms as `flat`, which it requires. Default: 0.
    remove_stripes : bool, optional
        Subtract the constant offset of each detector bin, which causes ring artefacts. Default: True if `flat` is
        passed.
    size : int, optional
        Side length of the image, in pixels. Default: the width of the detector.
    wide : bool, optional
        Whether the object extends beyond the image, so that a larger region is reconstructed and then cropped.
        Default: detected from the data.
    margin : int, optional
        Number of pixels by which that region extends beyond each side of the image. Default: determined by `wide`.
    source_distance : float, optional
        Distance from the source to the axis of rotation, in pixels. Default: a parallel beam.
    detector_distance : float, default 0
        Distance from the axis of rotation to the detector of a fan beam, in pixels.
    bin_width : float, optional
        Width of a detector bin, in pixels. Default: the projected width of one pixel.
    prior, weight, loss, noise, background, spacing, channel_axis : optional
        As in `denoise`. ``loss="poisson"`` models transmission counts if `flat` is passed, and otherwise emission
        counts. ``spacing=(inf, 1, 1)`` reconstructs the slices independently.
    nonnegative : bool, optional
        Constrain ``x >= 0``. Default: True.
    contrast : float, optional
        Range of the image's values, for the invex priors. Default: estimated.
    tol, max_iter, certify : optional
        Stopping criteria of the final solve, as in `denoise`.
    **solver_options
        Other options of `solve`, such as `x0`, `callback` and `checkpoint`.

    Returns
    -------
    CTResult
        ``result.x`` is the attenuation per pixel length, with shape (size, size) or (slice, size, size).
        ``result.center`` is the centre of rotation used.

    Warns
    -----
    ConvergenceWarning
        If the solver stops before it reaches `tol`.

    References
    ----------
    A. C. Kak and M. Slaney, "Principles of Computerized Tomographic Imaging", IEEE Press, 1988.

    Examples
    --------
    >>> import resolvent as rv
    >>> image = np.pad(np.ones((4, 4)), 2)
    >>> A = rv.Radon(image.shape, np.arange(6) * np.pi / 6)
    >>> result = ct(A(image), A.angles, weight=0.01)
    >>> bool(abs(result.x - image).max() < 0.05)
    True
    """
    result = solve_task(CTSpec.from_arguments(locals()))
    assert isinstance(result, CTResult)
    return result
