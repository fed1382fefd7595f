"""DICOM files and series of slices. Values are in the modality's units, such as Hounsfield units."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from resolvent.backend.optional_dependencies import import_optional
from resolvent.io.images.image import Image, require_within_limit

# These tags describe the stored values, so they are invalid for new pixel data.
_STALE_TAGS = "SmallestImagePixelValue", "LargestImagePixelValue", "ModalityLUTSequence", "PixelPaddingValue"
_EXPLICIT_VR_LITTLE_ENDIAN = "1.2.840.10008.1.2.1"
# The largest deviation of a step between slices from the mean step, relative to the mean step.
_SLICE_STEP_TOLERANCE = 0.1


def is_dicom(path: Path) -> bool:
    """Check the file's signature, because scanners write files without a suffix."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_series_uid(path: Path) -> str | None:
    """Return the series UID of a slice, or None if the file has several frames or no position."""
    header = import_optional("pydicom", "formats").dcmread(path, stop_before_pixels=True)
    is_slice = "ImagePositionPatient" in header and int(header.get("NumberOfFrames") or 1) == 1
    return str(header.get("SeriesInstanceUID", "")) if is_slice else None


def _get_functional_group(header: Any, group_name: str) -> Any:
    """Return the dataset with the tags of `group_name`: a nested one in a multi-frame file, otherwise `header`."""
    items = [*header.get("SharedFunctionalGroupsSequence", []), *header.get("PerFrameFunctionalGroupsSequence", [])]
    groups = [item[group_name][0] for item in items if group_name in item]
    if any(group != groups[0] for group in groups):
        raise ValueError(f"its frames differ in their {group_name}; convert it to single frames or to NIfTI")
    return groups[0] if groups else header


def _get_slope_and_intercept(header: Any) -> tuple[float, float]:
    group = _get_functional_group(header, "PixelValueTransformationSequence")
    return float(group.get("RescaleSlope") or 1), float(group.get("RescaleIntercept") or 0)


def _pop_pixels(header: Any) -> np.ndarray:
    """Remove the pixel data from `header`, and return it in the modality's units."""
    if header.get("PhotometricInterpretation") == "PALETTE COLOR" or "ModalityLUTSequence" in header:
        raise ValueError("its values are mapped by a look-up table, which is not supported")
    stored = header.pixel_array
    slope, intercept = _get_slope_and_intercept(header)
    del header.PixelData
    return stored if (slope, intercept) == (1, 0) else stored * np.float32(slope) + np.float32(intercept)


def _get_directions(header: Any) -> np.ndarray:
    """Return a (3, 3) matrix whose rows are the X, Y and slice-normal directions in patient coordinates."""
    orientation = np.array(header.get("ImageOrientationPatient") or [1, 0, 0, 0, 1, 0], float)
    x_direction, y_direction = np.reshape(orientation, (2, 3))
    return np.array([x_direction, y_direction, np.cross(x_direction, y_direction)])


def _compute_slice_step(headers: list[Any]) -> np.ndarray:
    """Return the mean displacement between sorted slices, which must be parallel, of one size and evenly spaced."""
    steps = np.diff(np.array([header.ImagePositionPatient for header in headers], float), axis=0)
    mean_step = steps.mean(axis=0)
    geometries = {(header.Rows, header.Columns, *_get_directions(header).round(3).flat) for header in headers}
    if len(geometries) > 1 or not abs(steps - mean_step).max() < _SLICE_STEP_TOLERANCE * np.linalg.norm(mean_step):
        raise ValueError("its slices are not parallel and evenly spaced; a slice may be missing or repeated")
    return mean_step


def read_dicom(*paths: Path) -> Image:
    """Read one file, or the slices of a series sorted by position."""
    pydicom = import_optional("pydicom", "formats")
    headers = [pydicom.dcmread(path, defer_size=1024) for path in paths]
    first = headers[0]
    frame_count = int(first.get("NumberOfFrames") or 1)
    require_within_limit((len(headers), frame_count, first.Rows, first.Columns, first.SamplesPerPixel))
    directions = _get_directions(first)
    measures = _get_functional_group(first, "PixelMeasuresSequence")
    spacing = dict(zip("YX", map(float, measures.get("PixelSpacing") or ())))
    if len(headers) > 1:
        headers.sort(key=lambda header: float(directions[2] @ np.array(header.ImagePositionPatient, float)))
        slice_step = _compute_slice_step(headers)
        data = np.stack(list(map(_pop_pixels, headers)))
    else:
        slice_step = directions[2] * float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 1)
        data = _pop_pixels(first)
    axes = "YXC" if first.SamplesPerPixel > 1 else "YX"
    if frame_count > 1 and ("FrameTime" in first or "FrameTimeVector" in first):
        axes = "T" + axes
    elif len(headers) * frame_count > 1:
        axes = "Z" + axes
        spacing["Z"] = float(np.linalg.norm(slice_step))
    origin = np.array(headers[0].get("ImagePositionPatient") or [0, 0, 0], float)
    # The affine maps (column, row, slice) to patient coordinates. NIfTI's first two axes have the opposite sign.
    affine = np.eye(4)
    affine[:3] = np.array(
        [directions[0] * spacing.get("X", 1), directions[1] * spacing.get("Y", 1), slice_step, origin]
    ).T
    metadata = {
        "dicom": {Path(header.filename).name: header for header in headers},
        "affine": np.diag([-1, -1, 1, 1]) @ affine,
    }
    return Image(data, axes, None, spacing, metadata)


def _quantise_pixels(header: Any, data: np.ndarray) -> np.ndarray:
    """Return `data` as stored integers. If they would overflow, the slope and intercept in `header` are changed."""
    slope, intercept = _get_slope_and_intercept(header)
    stored = np.rint((data - intercept) / slope)
    if header.BitsAllocated == 8 and stored.min() >= 0 and stored.max() <= 255:
        return stored.astype(np.uint8)
    dtype = np.int16 if header.PixelRepresentation or stored.min() < 0 else np.uint16
    if stored.min() < np.iinfo(dtype).min or stored.max() > np.iinfo(dtype).max:
        # A larger slope preserves peaks that 16 bits would clip.
        group = _get_functional_group(header, "PixelValueTransformationSequence")
        group.RescaleSlope = f"{np.ptp(data) / 65000 or 1:.8g}"
        group.RescaleIntercept = f"{data.min():.8g}"
        return np.rint((data - float(group.RescaleIntercept)) / float(group.RescaleSlope)).clip(0).astype(np.uint16)
    return stored.astype(dtype)


def _write_derived_file(template: Any, data: np.ndarray, series_uid: str, file: IO[bytes]) -> None:
    header = copy.deepcopy(template)
    stored = _quantise_pixels(header, data)
    for keyword in _STALE_TAGS:
        header.pop(keyword, None)
    photometric = "RGB" if header.SamplesPerPixel > 1 else header.PhotometricInterpretation
    header.file_meta.TransferSyntaxUID = _EXPLICIT_VR_LITTLE_ENDIAN
    header.set_pixel_data(stored, photometric, 8 * stored.itemsize)
    header.SeriesInstanceUID = series_uid
    header.DerivationDescription = "Restored by Resolvent"
    header.ImageType = ["DERIVED", "SECONDARY", *np.atleast_1d(header.get("ImageType") or [])[2:].tolist()]
    import_optional("pydicom", "formats").dcmwrite(file, header, enforce_file_format=True)


def create_dicom_writers(image: Image) -> dict[str, Callable[[IO[bytes]], None]]:
    """Return, by source file name, a function that writes that slice of `image` as part of a new derived series."""
    headers = image.metadata["dicom"]
    series_uid = import_optional("pydicom.uid", "formats").generate_uid()
    slices: Sequence[np.ndarray] = list(image.data) if len(headers) > 1 else [image.data]
    return {
        name: partial(_write_derived_file, header, data, series_uid)
        for (name, header), data in zip(headers.items(), slices)
    }


def write_dicom(file: IO[bytes], image: Image) -> None:
    (write,) = create_dicom_writers(image).values()
    write(file)
