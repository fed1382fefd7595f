"""The demo, which restores three of scikit-image's sample photographs."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data

from resolvent.imaging.deblurring import deblur
from resolvent.imaging.denoising import denoise
from resolvent.imaging.psf import motion_psf
from resolvent.io.atomic import write_atomically
from resolvent.io.images.image import Image
from resolvent.io.images.png_jpeg import write_png
from resolvent.operators.filters.convolution import Convolution
from resolvent.report.page import ReportEntry, render_report


def create_camera_shake_psf(size: int = 21) -> np.ndarray:
    """Return a (size, size) PSF with sum 1: the histogram of a fixed, curved camera trajectory."""
    time = np.linspace(0, 1, 2000)
    trajectory = np.array([np.sin(5 * time) + 0.4 * np.sin(13 * time), 3 * time**2 - 0.5 * np.cos(7 * time)])
    trajectory -= trajectory.mean(axis=1, keepdims=True)
    extent = abs(trajectory).max()
    psf = np.histogram2d(trajectory[0], trajectory[1], bins=size, range=[(-extent, extent)] * 2)[0]
    return psf / psf.sum()


def _format_psnr_change(measured: np.ndarray, restored: np.ndarray, truth: np.ndarray) -> str:
    before, after = (-10 * np.log10(np.mean((image - truth) ** 2)) for image in (measured, restored))
    return f"{before:.1f} dB to {after:.1f} dB"


def _deblur_astronaut(rng: np.random.Generator, progress: bool) -> ReportEntry:
    psf = create_camera_shake_psf()
    original = skimage.data.astronaut().astype(np.float32) / 255
    blurred = Convolution(psf[..., None], original.shape, "valid")(original)
    blurred = np.clip(blurred + 0.01 * rng.standard_normal(blurred.shape, np.float32), 0, 1)
    result = deblur(blurred, psf, channel_axis=-1, progress=progress)
    margin = len(psf) // 2
    psnr_change = _format_psnr_change(blurred, result.x, original[margin:-margin, margin:-margin])
    return ReportEntry(f"Astronaut, synthetic camera shake and noise: {psnr_change}", blurred, result, channel_axis=2)


def _deblur_clock(progress: bool) -> ReportEntry:
    blurred = skimage.data.clock().astype(np.float32) / 255
    # The linear PSF only approximates the real motion, so the weight is larger than the noise alone would require.
    result = deblur(blurred, motion_psf(36, 2), weight=7e-4, progress=progress)
    return ReportEntry("Clock, real blur from a moving camera (motion:36,2)", blurred, result)


def _denoise_camera(rng: np.random.Generator, progress: bool) -> ReportEntry:
    original = skimage.data.camera().astype(np.float32) / 255
    noisy = original + 0.08 * rng.standard_normal(original.shape, np.float32)
    result = denoise(noisy, progress=progress)
    return ReportEntry(f"Camera, synthetic noise: {_format_psnr_change(noisy, result.x, original)}", noisy, result)


def _convert_to_uint8_image(x: np.ndarray) -> Image:
    return Image(np.rint(255 * np.clip(x, 0, 1)).astype(np.uint8), "YXC"[: x.ndim])


def write_demo(output_directory: Path, progress: bool) -> list[ReportEntry]:
    """Write NAME_before.png and NAME_after.png for each photograph, and report.html."""
    output_directory.mkdir(parents=True, exist_ok=True)
    # The demo is usually the first run, so the message about kernel compilation is shown even without a terminal.
    logging.getLogger("resolvent").setLevel(logging.INFO)
    rng = np.random.default_rng(0)
    entries = {
        "astronaut": _deblur_astronaut(rng, progress),
        "clock": _deblur_clock(progress),
        "camera": _denoise_camera(rng, progress),
    }
    image_writers = {
        output_directory / f"{name}_{stage}.png": partial(write_png, image=_convert_to_uint8_image(x))
        for name, entry in entries.items()
        for stage, x in (("before", entry.measured), ("after", entry.result.x))
    }
    page = render_report(list(entries.values()))
    write_atomically(image_writers | {output_directory / "report.html": lambda file: file.write(page)})
    return list(entries.values())
