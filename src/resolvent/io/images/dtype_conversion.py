"""Conversion of a solution to the input's dtype, or to the closest dtype that the output format supports."""

from dataclasses import replace

import numpy as np

from resolvent.io.images.formats import DICOM, Format
from resolvent.io.images.image import Image


def require_storable(source: Image, file_format: Format, is_series: bool = False) -> None:
    """Raise ValueError if `file_format` cannot store an image like `source`. Call it before solving."""
    if file_format is DICOM and "dicom" not in source.metadata:
        raise ValueError("DICOM is written only from DICOM slices in the same planes; use a .nii or .tif output")
    if file_format is DICOM and len(source.metadata["dicom"]) > 1 and not is_series:
        raise ValueError("a DICOM series is written to a directory; use an output without a suffix, or .nii or .tif")
    if source.data.dtype.kind == "c" and not file_format.supports_complex:
        raise ValueError(f"{file_format.name} cannot store complex numbers; use .npy, .mat or .h5")
    shape = source.data.shape
    channel_axis = source.channel_axis
    is_grey_or_rgb = len(shape) == 2 if channel_axis is None else len(shape) == 3 and shape[channel_axis] in (1, 3)
    if file_format.widest_dtype and (not is_grey_or_rgb or source.data.dtype.kind == "c"):
        raise ValueError(
            f"{file_format.name} stores one 2-D grey or RGB image, not {source.data.dtype} of shape {shape}; "
            "use .tif or .npy"
        )


def convert_for_storage(x: np.ndarray, source: Image, file_format: Format) -> tuple[Image, list[str]]:
    """Return the solution `x` as an image with the metadata of `source`, and notes on any lossy conversion."""
    source_dtype = source.data.dtype.newbyteorder("=")
    alpha = source.alpha
    notes = []
    if alpha is not None and not file_format.supports_alpha:
        alpha = None
        notes.append(f"{file_format.name} does not support transparency, so the alpha channel was dropped.")
    if file_format.widest_dtype:
        dtype: np.dtype = np.dtype(np.uint8 if source_dtype == np.uint8 else file_format.widest_dtype)
        offset, gain = _compute_grey_level_mapping(x, source.data, dtype)
        if (offset, gain) != (0, 1):
            x = (x - offset) * gain
            alpha = None if alpha is None else alpha * gain
            white = offset + np.iinfo(dtype).max / gain
            notes.append(f"{file_format.name} cannot store these units: it has {offset:g} as 0 and {white:g} as white.")
    else:
        dtype = source_dtype if source_dtype.kind in "iu" else x.dtype
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        min_value, max_value = float(x.min()), float(x.max())
        if round(min_value) < limits.min or round(max_value) > limits.max:
            overflow = f"The solution spans {min_value:.6g} to {max_value:.6g}, beyond the range of {dtype}"
            if file_format.widest_dtype:
                clipped_count = np.count_nonzero(x < limits.min - 0.5) + np.count_nonzero(x >= limits.max + 0.5)
                percentage = 100 * clipped_count / x.size
                notes.append(f"{overflow}: {percentage:.3g} % of the samples were clipped; .tif preserves them.")
                x = x.clip(limits.min, limits.max)
            else:
                dtype = x.dtype
                notes.append(f"{overflow}, so it was stored as {dtype}.")
    return replace(source, data=round_to_dtype(x, dtype), alpha=None if alpha is None else alpha.astype(dtype)), notes


def round_to_dtype(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast `x` to `dtype`, rounding to the nearest integer if necessary. The values must be in the range of `dtype`."""
    if dtype.kind in "iu":
        return np.rint(x, out=np.empty(x.shape, dtype), casting="unsafe")
    return x.astype(dtype, copy=False)


def _compute_grey_level_mapping(x: np.ndarray, measured: np.ndarray, dtype: np.dtype) -> tuple[float, float]:
    """Return (offset, gain) such that `(x - offset) * gain` is in the grey levels of `dtype`."""
    white = np.iinfo(dtype).max
    if measured.dtype.kind == "u" and measured.dtype.itemsize <= 2:
        return 0.0, min(1.0, white / np.iinfo(measured.dtype).max)
    min_value, max_value = float(np.nanmin(measured)), float(np.nanmax(measured))
    if measured.dtype.kind in "iu" and min_value >= 0 and max_value <= white:
        return 0.0, 1.0
    # Floats in this range are assumed to be a noisy image on [0, 1], and keep that scale.
    if min_value > -0.5 and 0.1 < max_value < 1.5:
        return 0.0, float(white)
    black = min(float(x.min()), 0.0)
    return black, white / (float(x.max()) - black or 1.0)
