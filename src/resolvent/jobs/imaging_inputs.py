"""Conversion of the files and options of denoise, deblur, inpaint and upscale into a `TaskSpec`."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from resolvent.imaging.deblurring import DeblurSpec
from resolvent.imaging.denoising import DenoiseSpec
from resolvent.imaging.inpainting import InpaintSpec
from resolvent.imaging.spec import TaskSpec
from resolvent.imaging.upscaling import UpscaleSpec
from resolvent.io.images.image import Image, compute_relative_spacing, require_within_limit
from resolvent.io.images.upscaled_metadata import upscale_metadata
from resolvent.jobs.option_parsing import load_image, load_mask, load_psf, parse_number_list


@dataclass(frozen=True)
class PreparedTask:
    """A task whose inputs have been read, and the information that is needed to store its solution."""

    spec: TaskSpec
    output_template: Image
    """An image with the axes, dtype and metadata of the output. Its shape may differ."""
    label: str
    """The description of the task in the report's heading, such as "denoised"."""
    postprocess: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Converts the solution to the array that is stored."""
    notes: list[str] = field(default_factory=list)


def _load_input(files: Sequence[Path], command_options: dict[str, Any]) -> tuple[Image, dict[str, Any]]:
    """Return the image and the task's options, with the channel axis and the default spacing of the image."""
    options = dict(command_options)
    image = load_image(files, options.pop("channel_axis", None), options.pop("lazily", False))
    return image, {"channel_axis": image.channel_axis, "spacing": compute_relative_spacing(image)} | options


def prepare_denoise(files: Sequence[Path], **command_options: Any) -> PreparedTask:
    image, options = _load_input(files, command_options)
    return PreparedTask(DenoiseSpec(image.data, options), image, "denoised")


def prepare_deblur(files: Sequence[Path], psf: str, **command_options: Any) -> PreparedTask:
    image, options = _load_input(files, command_options)
    return PreparedTask(DeblurSpec(image.data, options | {"psf": load_psf(psf, image)}), image, "deblurred")


def prepare_inpaint(
    files: Sequence[Path], known: str | None = None, missing: str | None = None, **command_options: Any
) -> PreparedTask:
    """Take the known pixels from the mask file `known` or `missing`, else from the alpha channel, else from NaN."""
    image, options = _load_input(files, command_options)
    if known and missing:
        raise ValueError("pass --known or --missing, not both")
    is_known = None
    if known:
        is_known = load_mask(Path(known), image)
    elif missing:
        is_known = ~load_mask(Path(missing), image)
    elif image.alpha is not None and not image.alpha.all():
        is_known = image.alpha[..., 0] > 0 if image.channel_axis is None else image.alpha > 0
        image = replace(image, alpha=None)
    elif isinstance(image.data, np.ndarray) and not np.isnan(image.data).any():
        raise ValueError("nothing is marked as missing: pass --missing or --known, or use NaN or transparency")
    return PreparedTask(InpaintSpec(image.data, options | {"known": is_known}), image, "inpainted")


def _parse_factors(text: str, axes: str) -> list[int]:
    """Return the upscaling factor of each axis. Channel and time axes get 1."""
    requested = parse_number_list(text, "factor")
    scaled_axes = [index for index, axis in enumerate(axes) if axis not in "CT"]
    are_positive_integers = all(1 <= factor < math.inf and factor.is_integer() for factor in requested)
    if len(requested) not in (1, len(scaled_axes)) or not are_positive_integers:
        raise ValueError(
            f"--factor takes one positive integer, or one for each of {len(scaled_axes)} axes, not {text!r}"
        )
    factors_by_axis = dict(zip(scaled_axes, map(int, requested * len(scaled_axes))))
    return [factors_by_axis.get(index, 1) for index in range(len(axes))]


def prepare_upscale(files: Sequence[Path], factor: str, psf: str | None = None, **command_options: Any) -> PreparedTask:
    image, options = _load_input(files, command_options)
    axes = image.axes or ""
    factors = _parse_factors(factor, axes)
    if isinstance(image.data, np.ndarray):
        require_within_limit(tuple(map(operator.mul, image.data.shape, factors)), "the upscaled image would have")
    output_template = upscale_metadata(image, factors, is_centred=psf is None)
    if "spacing" not in command_options:
        options["spacing"] = compute_relative_spacing(output_template)
    options["factor"] = [axis_factor for axis_factor, axis in zip(factors, axes) if axis != "C"]
    options["psf"] = None if psf is None else load_psf(psf, image)
    return PreparedTask(UpscaleSpec(image.data, options), output_template, "upscaled")
