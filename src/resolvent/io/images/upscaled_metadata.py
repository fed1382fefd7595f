"""Conversion of an image's metadata to a finer grid, preserving its world coordinates."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from resolvent.io.images.image import Image


def upscale_metadata(image: Image, factors: list[int], is_centred: bool) -> Image:
    """Return `image` with the alpha, spacing and metadata of the upscaled image. `data` is unchanged.

    `factors` has one entry per axis. A coarse pixel lies at the centre of its block of fine pixels if `is_centred`,
    and otherwise at the first pixel of the block.
    """
    metadata = copy.deepcopy(image.metadata)
    axis_factors = dict.fromkeys("XYZ", 1) | dict(zip(image.axes or "", factors))
    # The position of the first fine pixel, in coarse pixels.
    offsets = {axis: (1 / factor - 1) / 2 * is_centred for axis, factor in axis_factors.items()}
    alpha = image.alpha
    if alpha is not None:
        for axis_index, factor in enumerate(factors):
            alpha = alpha.repeat(factor, axis_index)
    if "affine" in metadata:
        fine_to_coarse = np.diag([*(1 / axis_factors[axis] for axis in "XYZ"), 1.0])
        fine_to_coarse[:3, 3] = [offsets[axis] for axis in "XYZ"]
        metadata["affine"] = metadata["affine"] @ fine_to_coarse
    _upscale_resolution(metadata, axis_factors)
    if "fits" in metadata:
        _upscale_fits_header(metadata["fits"][1], factors[::-1], is_centred)
    # DICOM headers are dropped if the slices change or if they describe a multi-frame file.
    headers = metadata.pop("dicom", {})
    is_multi_frame = any("SharedFunctionalGroupsSequence" in header for header in headers.values())
    if headers and axis_factors["Z"] == 1 and not is_multi_frame:
        for header in headers.values():
            _upscale_dicom_header(header, axis_factors, offsets)
        metadata["dicom"] = headers
    spacing = {axis: size / axis_factors.get(axis, 1) for axis, size in image.spacing.items()}
    return replace(image, alpha=alpha, spacing=spacing, metadata=metadata)


def _upscale_resolution(metadata: dict[str, Any], axis_factors: dict[str, int]) -> None:
    """Update the PNG, JPEG and TIFF resolutions and the ImageJ and OME voxel sizes in place."""
    for options, key in (metadata.get("pillow", {}), "dpi"), (metadata.get("tiff", {}), "resolution"):
        if key in options:
            options[key] = tuple(resolution * axis_factors[axis] for resolution, axis in zip(options[key], "XY"))
    sizes = metadata.get("tiff", {}).get("metadata", {})
    for key, axis in {"spacing": "Z", **{f"PhysicalSize{axis}": axis for axis in "XYZ"}}.items():
        if key in sizes:
            sizes[key] /= axis_factors[axis]


def _upscale_fits_header(header: Any, factors: list[int], is_centred: bool) -> None:
    """Update the WCS keywords in place. `factors` is in FITS axis order, the reverse of NumPy's."""
    axis_numbers = range(1, len(factors) + 1)
    has_pc_matrix = any(f"PC{i}_{j}" in header for i in axis_numbers for j in axis_numbers)
    for j, factor in zip(axis_numbers, factors):
        if f"CRPIX{j}" in header:
            header[f"CRPIX{j}"] = (header[f"CRPIX{j}"] - 1) * factor + 1 + (factor - 1) / 2 * is_centred
        scale_keys = [f"{name}{i}_{j}" for name in ("CD", "PC") for i in axis_numbers]
        if has_pc_matrix:
            header.setdefault(f"PC{j}_{j}", 1.0)
        else:
            scale_keys.append(f"CDELT{j}")
        for key in scale_keys:
            if key in header:
                header[key] /= factor
    # The SIP distortion coefficients A_p_q and B_p_q are expressed in coarse pixels.
    for key in [key for key in header if key.startswith(("A_", "B_", "AP_", "BP_"))]:
        p, _, q = key.partition("_")[2].partition("_")
        if p.isdecimal() and q.isdecimal():
            header[key] *= factors[key[0] == "B"] / (factors[0] ** int(p) * factors[1] ** int(q))


def _upscale_dicom_header(header: Any, axis_factors: dict[str, int], offsets: dict[str, float]) -> None:
    if not header.get("PixelSpacing"):
        return
    y_spacing, x_spacing = map(float, header.PixelSpacing)
    header.PixelSpacing = [f"{y_spacing / axis_factors['Y']:.8g}", f"{x_spacing / axis_factors['X']:.8g}"]
    if "ImagePositionPatient" in header and "ImageOrientationPatient" in header:
        directions = np.array(header.ImageOrientationPatient, float).reshape(2, 3)
        shift = [offsets["X"] * x_spacing, offsets["Y"] * y_spacing] @ directions
        header.ImagePositionPatient = [f"{x:.8g}" for x in np.array(header.ImagePositionPatient, float) + shift]
