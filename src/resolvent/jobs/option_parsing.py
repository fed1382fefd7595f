"""Parsing of command-line option values, and loading of the images, PSFs and masks that they name."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from resolvent.backend.validation import as_float
from resolvent.imaging.psf import gaussian_psf, motion_psf
from resolvent.io.images.formats import read_image, read_stack
from resolvent.io.images.image import Image, get_spatial_axes

_PSF_FORMULA = re.compile(r"\s*(gaussian|motion)\s*:", re.IGNORECASE)
# The order in which axes are assumed to be absent from a PSF or mask of fewer dimensions. Other letters have rank 1.
_MISSING_AXIS_RANKS = {"T": 0, "Z": 2, "Y": 3, "X": 4}


def parse_number_list(text: str, option: str) -> list[float]:
    """Parse comma-separated numbers. `option` is the option's name, for the error message."""
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise ValueError(f"--{option.replace('_', '-')} takes numbers separated by commas, not {text!r}") from None


def parse_integer_list(text: str, option: str) -> list[int]:
    """Parse comma-separated integers. `option` is the option's name, for the error message."""
    numbers = parse_number_list(text, option)
    if not all(number.is_integer() for number in numbers):
        raise ValueError(f"--{option} takes integers, not {text!r}")
    return list(map(int, numbers))


def _parse_channel_axis(text: str | None, shape: tuple[int, ...], path: Path) -> int | None:
    """Return the non-negative channel axis that --channel-axis specifies, or None for no channel axis."""
    ndim = len(shape)
    if text is None:
        if ndim > 2 and (candidates := [axis for axis in (-1, 0) if shape[axis] in (3, 4)]):
            raise ValueError(
                f"{path} has shape {shape}, which may be a colour image or a volume: "
                f"pass --channel-axis {candidates[0]} or --channel-axis none"
            )
        return None
    if text.lower() == "none":
        return None
    if not (re.fullmatch(r"-?\d+", text) and ndim > 1 and -ndim <= int(text) < ndim):
        raise ValueError(f"--channel-axis must be 'none' or an axis of the shape {shape}, not {text!r}")
    return int(text) % ndim


def load_image(files: Sequence[Path], channel_axis: str | None = None, lazily: bool = False) -> Image:
    """Read an image and name its axes. `channel_axis`, an integer or "none", overrides the file's axes."""
    image = read_stack(files, lazily)
    if channel_axis is None and image.axes is not None:
        return image
    axis = _parse_channel_axis(channel_axis, image.data.shape, files[0])
    if image.axes is not None and axis == image.channel_axis:
        return image
    spatial_ndim = image.data.ndim - (axis is not None)
    letters = list("YX".rjust(spatial_ndim, "Q")[-spatial_ndim:])
    if axis is not None:
        letters.insert(axis, "C")
    # The TIFF metadata describes the original axes, so it is dropped.
    metadata = {key: value for key, value in image.metadata.items() if key != "tiff"}
    return Image(image.data, "".join(letters), metadata=metadata)


def load_psf(spec: str, image: Image) -> np.ndarray:
    """Return the PSF from a file, "gaussian:WIDTH[,…]" or "motion:LENGTH[,DEGREES]", with the image's spatial axes."""
    axes = get_spatial_axes(image)
    psf = _create_psf(spec, len(axes.replace("T", ""))) if _PSF_FORMULA.match(spec) else _read_psf(spec)
    if psf.ndim > len(axes):
        psf = np.squeeze(psf)
    if psf.ndim > len(axes):
        raise ValueError(f"the PSF has shape {psf.shape}, but the image has only {len(axes)} spatial axes")
    if psf.ndim == 1 < len(axes):
        raise ValueError(f"the PSF has shape {psf.shape}, which gives it no direction: save it as a row or a column")
    # A PSF with fewer axes blurs each plane or frame separately.
    return _insert_missing_axes(psf, axes)


def load_mask(path: Path, image: Image) -> np.ndarray:
    """Return a boolean mask that is True where the file exceeds half of its maximum magnitude."""
    mask = read_image(path)
    levels = np.nan_to_num(abs(as_float(mask.data, "the mask")))
    if mask.channel_axis is not None:
        levels = levels.max(axis=mask.channel_axis)
    return _insert_missing_axes(levels > levels.max() / 2, get_spatial_axes(image))


def _insert_missing_axes(array: np.ndarray, axes: str) -> np.ndarray:
    """Insert axes of length 1 until `array` has one axis per letter of `axes`: time first, then depth."""
    indices = sorted(range(len(axes)), key=lambda index: _MISSING_AXIS_RANKS.get(axes[index], 1))
    return np.expand_dims(array, tuple(indices[: max(len(axes) - array.ndim, 0)]))


def _read_psf(spec: str) -> np.ndarray:
    """Read a PSF file. A colour file is accepted if all of its channels are equal."""
    path = Path(spec)
    if not path.suffix:
        raise ValueError(f"--psf must be a file, gaussian:WIDTH or motion:LENGTH,DEGREES, not {spec!r}")
    kernel = read_image(path)
    if kernel.channel_axis is None:
        return kernel.data
    channels = np.moveaxis(kernel.data, kernel.channel_axis, 0)
    if np.any(channels != channels[0]):
        raise ValueError(f"the PSF {path} differs between colours; deblur each channel separately, or use a grey PSF")
    return channels[0]


def _create_psf(spec: str, ndim: int) -> np.ndarray:
    name, _, argument_text = (part.strip() for part in spec.lower().partition(":"))
    try:
        arguments = [float(number) for number in argument_text.split(",")]
    except ValueError:
        arguments = []
    if not 1 <= len(arguments) <= (ndim if name == "gaussian" else 2):
        syntax = "gaussian:WIDTH, with one width or one per axis" if name == "gaussian" else "motion:LENGTH,DEGREES"
        raise ValueError(f"cannot parse --psf {spec}: expected {syntax}")
    if name == "motion":
        return motion_psf(*arguments)
    return gaussian_psf(arguments[0] if len(arguments) == 1 else arguments, ndim)
