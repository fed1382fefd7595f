"""The jobs of the `commands` suite: input files, the Resolvent command, and an equivalent scikit-image script."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import scipy.ndimage
import skimage.data
import skimage.io
import skimage.transform

from resolvent.imaging.phantom import ellipses

_SCRIPT = """
import glob, os
import numpy as np
import skimage as ski

for source in sorted(glob.glob({sources!r})):
    stored = ski.io.imread(source)
    y = ski.util.img_as_float32(stored)
    axis = -1 if y.shape[-1] == 3 else None
    {body}
    if stored.dtype.kind == "u":
        x = np.rint(x.clip(0, 1) * np.iinfo(stored.dtype).max).astype(stored.dtype)
    ski.io.imsave(source.replace("in", "out"), x, check_contrast=False)
"""
_SCRIPT_BODIES = {
    "denoise": "x = ski.restoration.denoise_tv_chambolle("
    "y, ski.restoration.estimate_sigma(y, average_sigmas=True, channel_axis=axis), channel_axis=axis)",
    # The symmetric padding prevents ringing at the image borders.
    "deblur": "psf = ski.filters.gaussian(np.pad([[1.0]], 6), 1.6); "
    "x = ski.restoration.richardson_lucy(np.pad(y, 32, 'symmetric'), psf, 20)[32:-32, 32:-32]",
    "inpaint": "x = ski.restoration.inpaint_biharmonic(y, ski.io.imread('holes.png') > 0)",
    "upscale": "x = ski.transform.rescale(y, 2, order=3)",
    "ct": "x = ski.transform.iradon(y.T, circle=True)",
}
_NETWORK = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    stages = [(nn.Conv2d(max(3, n // 2 * (n > 16)), n, 3, 2, 1), nn.BatchNorm2d(n), nn.ReLU()) for n in (16, 32, 64)]
    return nn.Sequential(*sum(stages, ()), nn.Flatten(), nn.Linear(1024, 10))
"""


class Job(NamedTuple):
    command: str
    truth: np.ndarray | None = None
    """The ground truth of the first output, with values in [0, 1]."""
    script: str | None = None
    output: str = ""
    """The path of the first output, relative to the job's directory."""


def _create_image(shape):
    """Return a mosaic of photographs, in colour or greyscale. A 3-D shape without a colour axis gives nested blobs."""
    if len(shape) == 3 and shape[2] != 3:
        field = scipy.ndimage.gaussian_filter(np.random.default_rng(1).standard_normal(shape, np.float32), 5)
        return 0.2 + 0.2 * np.digitize(field / field.std(), [-0.8, 0, 0.8]).astype(np.float32)
    strip = np.hstack([getattr(skimage.data, name)()[:400] for name in ("coffee", "astronaut", "rocket")])
    mosaic = np.pad(strip, [(0, shape[0]), (0, shape[1]), (0, 0)], "symmetric")[: shape[0], : shape[1]]
    return (mosaic if len(shape) == 3 else mosaic.mean(-1)).astype(np.float32) / 255


def _add_noise(x, noise_level, seed=0):
    return x + noise_level * np.random.default_rng(seed).standard_normal(x.shape, np.float32)


def _save_image(path, y):
    dtype = np.uint16 if path.suffix == ".tif" else np.uint8
    pixels = np.rint(y.clip(0, 1) * np.iinfo(dtype).max).astype(dtype)
    if path.suffix == ".jpg":
        PIL.Image.fromarray(pixels).save(path, quality=95)
    else:
        skimage.io.imsave(path, pixels, check_contrast=False)


def _prepare_image_job(task, shape, suffix, directory, options=""):
    truth = _create_image(shape)
    match task:
        case "denoise":
            y = _add_noise(truth, 0.05)
        case "deblur":
            y = _add_noise(scipy.ndimage.gaussian_filter(truth, 1.6), 0.01)
            options = f"--psf gaussian:1.6 {options}"
        case "inpaint":
            missing = scipy.ndimage.binary_dilation(np.random.default_rng(2).random(shape) < 0.004, iterations=3)
            _save_image(directory / "holes.png", missing * 1.0)
            y = truth * ~missing
            options = "--missing holes.png"
        case "upscale":
            y = _add_noise(skimage.transform.downscale_local_mean(truth, 2), 0.01)
    _save_image(directory / f"in{suffix}", y)
    script = None if "--report" in options else _SCRIPT.format(sources=f"in{suffix}", body=_SCRIPT_BODIES[task])
    return Job(f"{task} in{suffix} -o out{suffix} {options}", truth, script, f"out{suffix}")


def _write_tiles(directory, count, size, noise):
    (directory / "in").mkdir()
    tiles = (
        _create_image((2 * size, count // 2 * size)).reshape(2, size, -1, size).swapaxes(1, 2).reshape(-1, size, size)
    )
    for index, tile in enumerate(tiles):
        _save_image(directory / "in" / f"{index}.png", _add_noise(tile, noise, index))
    return tiles


def _prepare_batch_job(count, size, directory):
    (directory / "out").mkdir()
    truth = _write_tiles(directory, count, size, 0.05)[0]
    return Job("denoise in -o out", truth, _SCRIPT.format(sources="in/*", body=_SCRIPT_BODIES["denoise"]), "out/0.png")


def _prepare_ct_job(size, view_count, directory):
    """`size` must be odd, so that both libraries use the same centre of rotation."""
    truth = ellipses(size)
    sinogram = skimage.transform.radon(truth, np.arange(view_count) * 180 / view_count).T
    skimage.io.imsave(directory / "in.tif", _add_noise(sinogram.astype(np.float32), size / 256), check_contrast=False)
    return Job("ct in.tif -o out.tif", truth, _SCRIPT.format(sources="in.tif", body=_SCRIPT_BODIES["ct"]), "out.tif")


def _prepare_mri_job(size, directory):
    grid = np.linspace(-1, 1, size)
    coil_positions = np.exp(2j * np.pi * np.arange(8) / 8)[:, None, None]
    coils = coil_positions * np.exp(-(abs(grid + 1j * grid[:, None] - coil_positions) ** 2) / 2)
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(coils * ellipses(size), (1, 2)), norm="ortho"), (1, 2))
    mask = (np.arange(size) % 3 == 0) | (abs(np.arange(size) - size // 2) <= 12)
    np.save(
        directory / "in.npy",
        ((_add_noise(kspace.real, 0.01) + 1j * _add_noise(kspace.imag, 0.01, 1)) * mask).astype("F"),
    )
    return Job("mri in.npy -o out.tif")


def _prepare_training_job(steps, directory):
    _write_tiles(directory, 16, 180, 0.0)
    return Job(f"train in -o out.safetensors --steps {steps}")


def _prepare_sparsify_job(sample_count, directory):
    (directory / "network.py").write_text(_NETWORK)
    patches = _create_image((32, 32 * sample_count, 3)).reshape(32, sample_count, 32, 3).swapaxes(0, 1)
    np.save(directory / "in.npy", np.uint8(255 * _add_noise(patches, 0.02).clip(0, 1)))
    return Job("sparsify network.py:build in.npy -o out.safetensors")


def _create_image_entry(task, title, shape, suffix, options=""):
    return f"{task}, {title}", partial(_prepare_image_job, task, shape, suffix, options=options)


_PHOTOGRAPH_SHAPE = 4000, 6000, 3
JOBS: dict[str, Callable[[Path], Job]] = dict(
    [
        _create_image_entry("denoise", "64² PNG", (64, 64), ".png"),
        _create_image_entry("denoise", "600 x 800 colour PNG", (600, 800, 3), ".png"),
        _create_image_entry(
            "denoise", "600 x 800 colour PNG, with a report", (600, 800, 3), ".png", "--report out.html"
        ),
        _create_image_entry("denoise", "24-megapixel colour JPEG", _PHOTOGRAPH_SHAPE, ".jpg"),
        _create_image_entry("denoise", "24-megapixel colour 16-bit TIFF", _PHOTOGRAPH_SHAPE, ".tif"),
        _create_image_entry("denoise", "100 x 256 x 256 16-bit TIFF", (100, 256, 256), ".tif"),
        ("denoise, 300 PNGs of 128²", partial(_prepare_batch_job, 300, 128)),
        _create_image_entry("deblur", "64² PNG", (64, 64), ".png"),
        _create_image_entry("deblur", "600 x 800 PNG", (600, 800), ".png"),
        _create_image_entry("deblur", "2000 x 3000 PNG", (2000, 3000), ".png"),
        _create_image_entry("inpaint", "64² PNG", (64, 64), ".png"),
        _create_image_entry("inpaint", "600 x 800 PNG", (600, 800), ".png"),
        _create_image_entry("inpaint", "1500 x 2000 PNG", (1500, 2000), ".png"),
        _create_image_entry("upscale", "to 64² PNG", (64, 64), ".png"),
        _create_image_entry("upscale", "to 600 x 800 PNG", (600, 800), ".png"),
        _create_image_entry("upscale", "to 1500 x 2000 PNG", (1500, 2000), ".png"),
        ("ct, 63² from 45 views", partial(_prepare_ct_job, 63, 45)),
        ("ct, 255² from 180 views", partial(_prepare_ct_job, 255, 180)),
        ("ct, 511² from 360 views", partial(_prepare_ct_job, 511, 360)),
        ("mri, 64², 8 coils", partial(_prepare_mri_job, 64)),
        ("mri, 320², 8 coils", partial(_prepare_mri_job, 320)),
        ("mri, 640², 8 coils", partial(_prepare_mri_job, 640)),
        ("train, 10 steps", partial(_prepare_training_job, 10)),
        ("train, 60 steps", partial(_prepare_training_job, 60)),
        ("sparsify, 34,000 weights, 64 samples", partial(_prepare_sparsify_job, 64)),
        ("sparsify, 34,000 weights, 4096 samples", partial(_prepare_sparsify_job, 4096)),
        ("demo", lambda directory: Job("demo -o out")),
    ]
)
