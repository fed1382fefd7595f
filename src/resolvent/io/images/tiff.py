"""Reading and writing of TIFF files, with the axes and voxel sizes of ImageJ and OME."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from resolvent.io.images.image import Image, require_within_limit

_METRES_PER_UNIT = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "µm": 1e-6, "um": 1e-6, "nm": 1e-9, "Å": 1e-10}
# These ImageJ entries are derived from the data, so they are not copied to the output.
_DERIVED_IMAGEJ_KEYS = "ImageJ", "images", "channels", "slices", "frames", "hyperstack", "min", "max", "Ranges"


@contextmanager
def _raise_on_logged_corruption() -> Iterator[None]:
    """Raise ValueError if tifffile logs corruption in this thread.

    tifffile only logs a broken chain of pages and returns the readable ones, which would look like a complete stack.
    """
    messages: list[str] = []
    thread_id = threading.get_ident()

    def capture_record(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread_id:
            return True
        if record.levelno >= logging.ERROR or any(word in record.getMessage() for word in ("missing", "reshape")):
            messages.append(record.getMessage())
        return False

    tifffile.logger().addFilter(capture_record)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(capture_record)
    if messages:
        raise ValueError(f"it is truncated or damaged ({messages[0]})")


def read_tiff(path: Path) -> Image:
    """Read the full-resolution series of a file. Several series of one shape are stacked along a new axis Q."""
    with _raise_on_logged_corruption(), tifffile.TiffFile(path) as file:
        stacks = [series for series in file.series if not series.keyframe.is_reduced]
        if len({(series.shape, series.axes, series.dtype) for series in stacks}) != 1:
            raise ValueError(f"it contains {len(stacks)} images that do not form one stack")
        page = stacks[0].keyframe
        require_within_limit((len(stacks), *stacks[0].shape))
        require_within_limit(page.chunks, "each of its tiles has")
        data = np.stack([series.asarray() for series in stacks]) if len(stacks) > 1 else stacks[0].asarray()
        axes = ("Q" if len(stacks) > 1 else "") + stacks[0].axes
        spacing, options = _read_calibration(file, page)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and not file.is_imagej:
            data = (page.colormap.T[data] >> 8).astype(np.uint8)
            axes += "S"
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            options["photometric"] = "miniswhite"
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED
    if "C" in axes and "S" in axes:
        raise ValueError(f"its axes, {axes}, have both channels and colour samples; save one channel at a time")
    if "S" in axes and data.shape[axes.index("S")] - has_alpha == 3:
        options["photometric"] = "rgb"
    axes = axes.replace("S", "C")
    alpha = None
    if has_alpha:
        data, alpha = np.split(data, [-1], axis=axes.index("C"))
    return Image(data, axes, alpha, spacing, {"tiff": options})


def _read_calibration(file: tifffile.TiffFile, page: Any) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the voxel size by axis, and the arguments of `tifffile.imwrite` that preserve the file's metadata."""
    options: dict[str, Any] = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
    if page.iccprofile:
        options["iccprofile"] = page.iccprofile
    if file.is_ome:
        images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (images[0] if isinstance(images, list) else images)["Pixels"]
        sizes = {key: value for key, value in pixels.items() if key.startswith(("PhysicalSize", "TimeIncrement"))}
        spacing = {
            axis: sizes[f"PhysicalSize{axis}"] * _METRES_PER_UNIT.get(sizes.get(f"PhysicalSize{axis}Unit", "µm"), 1e-6)
            for axis in "ZYX"
            if f"PhysicalSize{axis}" in sizes
        }
        return spacing, options | {"ome": True, "metadata": sizes}
    spacing = {axis: 1 / resolution for axis, resolution in zip("XY", page.resolution) if resolution > 0}
    if file.is_imagej:
        metadata = {key: value for key, value in file.imagej_metadata.items() if key not in _DERIVED_IMAGEJ_KEYS}
        if metadata.get("spacing"):
            spacing["Z"] = abs(metadata["spacing"])
        return spacing, options | {"imagej": True, "metadata": metadata}
    if page.description and not file.is_shaped:
        options["description"] = page.description
    return spacing, options


def write_tiff(file: IO[bytes], image: Image) -> None:
    data = np.atleast_2d(image.with_alpha())
    options = dict(image.metadata.get("tiff", {}))
    axes = image.axes or ""
    if image.alpha is not None and image.channel_axis is None:
        axes += "C"
    is_rgb = axes == "YXC" and image.data.shape[2:] == (3,) and not image.metadata.get("tiff")
    options.setdefault("photometric", "rgb" if is_rgb else "minisblack")
    if options["photometric"] == "rgb" or image.alpha is not None or axes.endswith("C"):
        axes = axes.replace("C", "S")
        options["planarconfig"] = "contig" if axes.endswith("S") else "separate"
    if image.alpha is not None:
        options["extrasamples"] = ["unassalpha"]
    if icc_profile := image.metadata.get("pillow", {}).get("icc_profile"):
        options["iccprofile"] = icc_profile
    # ImageJ's variant supports only uint8, uint16, int16 and float32, and colour only in uint8.
    if data.dtype.char not in ("B" if "S" in axes else "BHhf"):
        options.pop("imagej", None)
    options["metadata"] = options.get("metadata", {}) | ({"axes": axes} if len(axes) == data.ndim else {})
    tifffile.imwrite(file, data, **options)
