"""Conversion of the files and options of ct and mri into a `TaskSpec`."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from resolvent.backend.validation import as_finite
from resolvent.imaging.ct.reconstruction import CTSpec
from resolvent.imaging.mri.reconstruction import MRISpec
from resolvent.io.images.formats import get_format_suffix, read_image, read_stack
from resolvent.io.images.image import Image, wrap_read_errors
from resolvent.io.images.scans import KSpace, Projections, has_dataset, read_exchange, read_fastmri
from resolvent.jobs.imaging_inputs import PreparedTask

_NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Angles without a unit that span less than this are in radians, since no scan covers only a few degrees.
_MAX_RADIAN_SPAN = 2.1 * math.pi


def _parse_slice(text: str | None, option: str) -> slice:
    """Parse Python's START:STOP:STEP, or one index, as a slice. None selects everything."""
    if not re.fullmatch(r"(-?\d+)?(:(-?\d+)?(:([1-9]\d*)?)?)?", text or ""):
        raise ValueError(f"--{option} takes an index or START:STOP:STEP, not {text!r}")
    parts = [int(part) if part else None for part in (text or ":").split(":")]
    if len(parts) > 1:
        return slice(*parts)
    index = parts[0] or 0
    return slice(index, None if index == -1 else index + 1)


def _create_output_template(slice_count: int, dtype: type, metadata: dict[str, Any] | None = None) -> Image:
    """Return a small image with the axes and dtype of the output, whose size is not known yet."""
    axes = "ZYX" if slice_count > 1 else "YX"
    return Image(np.zeros((2,) * len(axes), dtype), axes, metadata=metadata or {})


def _read_angle_file(path: Path) -> np.ndarray:
    if get_format_suffix(path) or not path.is_file():
        return read_image(path).data
    with wrap_read_errors(path, "a list of angles"):
        return np.array(re.findall(r'[^\s,"]+', path.read_text("utf-8-sig")), float)


def _resolve_angles(spec: str | None, scan: Projections, notes: list[str]) -> np.ndarray:
    """Return the angles in radians, from --angles or else from the scan. Assumptions are appended to `notes`."""
    view_count = scan.data.shape[1]
    if span := re.fullmatch(rf"\s*({_NUMBER_PATTERN})\s*:\s*({_NUMBER_PATTERN})\s*", spec or ""):
        start, stop = map(float, span.groups())
        if not math.isfinite(stop - start):
            raise ValueError(f"--angles must be finite, not {spec!r}")
        return np.radians(np.linspace(start, stop, view_count, endpoint=False))
    if spec is not None:
        angles = _read_angle_file(Path(spec))
        unit = ""
    elif scan.angles is not None:
        angles = scan.angles
        unit = scan.unit.lower()
    else:
        notes.append("No angles were specified, so the views are assumed to be evenly spaced over [0°, 180°).")
        return np.linspace(0, math.pi, view_count, endpoint=False)
    angles = as_finite(np.ravel(angles), "the list of angles")
    if np.iscomplexobj(angles):
        raise ValueError(f"the angles must be real, not {angles.dtype}")
    angles = angles.astype(float)
    if len(angles) != view_count:
        raise ValueError(f"there are {len(angles)} angles, but {view_count} views; see --angles and --layout")
    if not unit.startswith(("deg", "rad")) and np.ptp(angles) < _MAX_RADIAN_SPAN:
        notes.append(f"The angles span only {np.ptp(angles):.3g}, so they are read as radians.")
        return angles
    return angles if unit.startswith("rad") else np.radians(angles)


def _select_rows(data: np.ndarray, is_projection_layout: bool, rows: slice) -> np.ndarray:
    """Return the detector rows `rows` with the axes (row, frame, detector). A 2-D array is one row."""
    if data.ndim == 2:
        data = np.asarray(data)[None]
    elif is_projection_layout:
        data = data.swapaxes(0, 1)
    if not len(data[rows]):
        raise ValueError(f"--rows selects none of the {len(data)} rows")
    return data[rows]


def _load_calibration_field(spec: str, is_projection_layout: bool, rows: slice) -> Any:
    """Return --flat or --dark: a number, or frames in the layout of the data. One detector image is one frame."""
    if re.fullmatch(_NUMBER_PATTERN, spec):
        return float(spec)
    frames = np.atleast_2d(read_image(Path(spec)).data)
    if frames.ndim == 2 and is_projection_layout:
        frames = frames[None]
    return _select_rows(frames, is_projection_layout, rows)


def _read_ct_array(files: Sequence[Path], layout: str | None, lazily: bool) -> np.ndarray:
    image = read_stack(files, lazily)
    if image.data.ndim not in (2, 3) or image.channel_axis is not None:
        raise ValueError(f"a sinogram must be grey with 2 or 3 axes, but {files[0]} has shape {image.data.shape}")
    if image.data.ndim == 3 and layout is None:
        raise ValueError(
            f"{files[0]} has shape {image.data.shape}: pass --layout sinograms for (row, angle, detector) "
            "or --layout projections for (angle, row, detector)"
        )
    return image.data


def prepare_ct(
    files: Sequence[Path],
    angles: str | None = None,
    rows: str | None = None,
    views: str | None = None,
    layout: str | None = None,
    lazily: bool = False,
    **options: Any,
) -> PreparedTask:
    """Read a Data Exchange file, or sinograms or projections from any image format."""
    row_selection = _parse_slice(rows, "rows")
    if layout not in (None, "sinograms", "projections"):
        raise ValueError(f"--layout must be sinograms or projections, not {layout!r}")
    notes: list[str] = []
    if len(files) == 1 and has_dataset(files[0], "exchange/data"):
        is_projection_layout = True
        scan = read_exchange(files[0], row_selection, lazily)
        if scan.flat is None and "flat" not in options:
            if scan.data.dtype.kind in "iu":
                raise ValueError(f"{files[0]} has counts but no flat field (exchange/data_white): pass --flat")
            notes.append("The file has no flat field, so its data is read as line integrals; --flat overrides this.")
            scan = scan._replace(dark=None)
    else:
        data = _read_ct_array(files, layout, lazily)
        is_projection_layout = data.ndim == 3 and layout == "projections"
        scan = Projections(_select_rows(data, is_projection_layout, row_selection))
    # A single row gives a 2-D image instead of a volume with one slice.
    row_index: Any = 0 if len(scan.data) == 1 else slice(None)
    for name, stored_field in ("flat", scan.flat), ("dark", scan.dark):
        calibration: Any = stored_field
        if name in options:
            calibration = _load_calibration_field(options[name], is_projection_layout, row_selection)
        options[name] = calibration[row_index] if np.ndim(calibration) else calibration
    view_selection = _parse_slice(views, "views")
    radians = _resolve_angles(angles, scan, notes)
    if not len(radians[view_selection]):
        raise ValueError(f"--views selects none of the {len(radians)} views")
    spec = CTSpec(scan.data[row_index, view_selection], options | {"angles": radians[view_selection]})
    return PreparedTask(spec, _create_output_template(len(scan.data), np.float32), "reconstructed", notes=notes)


def _read_complex(files: Sequence[Path]) -> np.ndarray:
    """Read an array, and convert a float array whose last axis has length 2 from (real, imaginary) to complex."""
    data = read_stack(files).data
    return data[..., 0] + 1j * data[..., 1] if data.dtype.kind == "f" and data.shape[-1] == 2 else data


def _reorder_coil_array(data: np.ndarray, coil_axis: int | None, slices: slice) -> np.ndarray:
    """Return the slices `slices` of k-space or coil maps, with the axes (slice, coil, row, column)."""
    if not 2 <= data.ndim <= 4:
        raise ValueError(f"k-space and coil maps must have the axes ([slice,] [coil,] row, column), not {data.shape}")
    if coil_axis is not None and not -data.ndim <= coil_axis < data.ndim:
        raise ValueError(f"--coil-axis must be an axis of the shape {data.shape}, not {coil_axis}")
    if coil_axis is not None and data.ndim > 2:
        data = np.moveaxis(data, coil_axis, -3)
    return data.reshape((1,) * (4 - data.ndim) + data.shape)[slices]


def _read_kspace(files: Sequence[Path], coil_axis: int | None, slices: slice) -> KSpace:
    if len(files) == 1 and has_dataset(files[0], "kspace") and coil_axis is None:
        return read_fastmri(files[0], slices)
    data = _read_complex(files)
    if data.dtype.kind != "c":
        raise ValueError(f"k-space is complex, or has a last axis of (real, imaginary), but {files[0]} is {data.dtype}")
    return KSpace(_reorder_coil_array(data, coil_axis, slices), None, {})


def _crop_mri_image(x: np.ndarray, size: tuple[int, ...] | None, keep_phase: bool) -> np.ndarray:
    """Crop the last two axes of `x` centrally to at most `size`, and take the magnitude unless `keep_phase` is set."""
    window = []
    for length, max_length in zip(x.shape[-2:], size or x.shape[-2:]):
        start = max(length - max_length, 0) // 2
        window.append(slice(start, start + max_length))
    cropped = x[..., window[0], window[1]]
    return cropped if keep_phase else abs(cropped)


def prepare_mri(
    files: Sequence[Path],
    slices: str | None = None,
    coil_axis: int | None = None,
    keep_phase: bool = False,
    **options: Any,
) -> PreparedTask:
    """Read a fastMRI file, or centred k-space from any format that stores complex numbers."""
    slice_selection = _parse_slice(slices, "slices")
    scan = _read_kspace(files, coil_axis, slice_selection)
    # A single slice gives a 2-D image instead of a volume with one slice.
    slice_index: Any = 0 if len(scan.data) == 1 else slice(None)
    if "coils" in options:
        coils = _read_complex([Path(options["coils"])])
        options["coils"] = _reorder_coil_array(coils, coil_axis, slice_selection)[slice_index]
    if "noise_scan" in options:
        options["noise_scan"] = _read_complex([Path(options["noise_scan"])])
    if "mask" in options:
        options["mask"] = read_image(Path(options["mask"])).data != 0
    metadata = {"hdf5": ("reconstruction", {"/": scan.attributes})}
    output_template = _create_output_template(len(scan.data), np.complex64 if keep_phase else np.float32, metadata)
    postprocess = partial(_crop_mri_image, size=scan.size, keep_phase=keep_phase)
    return PreparedTask(MRISpec(scan.data[slice_index], options), output_template, "reconstructed", postprocess)
