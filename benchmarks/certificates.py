"""Iteration counts of the imaging tasks with and without `certify=True`, on 128 x 128 images."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.ndimage
import skimage.data
import skimage.transform

import resolvent as rv

SIZE = 128


def create_tasks() -> dict[str, Callable[..., rv.Result]]:
    """Return each task with seeded measurements and a fixed weight."""
    rng = np.random.default_rng(0)
    shape = SIZE, SIZE
    image = skimage.transform.resize(skimage.data.camera() / 255, shape)
    phantom = skimage.transform.resize(skimage.data.shepp_logan_phantom(), shape)
    taps = np.exp(-(np.arange(-4, 5) ** 2) / (2 * 1.5**2))
    psf = np.outer(taps, taps) / taps.sum() ** 2
    blurred = scipy.ndimage.convolve(image, psf)
    y = (blurred + 0.01 * rng.standard_normal(shape)).clip(0)
    counts = rng.poisson(200 * blurred).astype(float)
    noisy = image + 0.03 * rng.standard_normal(shape)
    angles = np.linspace(0, np.pi, 40, endpoint=False)
    sinogram = rv.Radon(shape, angles)(phantom) + 0.2 * rng.standard_normal((len(angles), SIZE))
    rows, columns = np.mgrid[:SIZE, :SIZE] / SIZE
    corners = [(0, 0), (0, 1), (1, 0), (1, 1)]
    coils = np.array([np.exp(-2.5 * ((rows - a) ** 2 + (columns - b) ** 2) + 2j * a * columns) for a, b in corners])
    coils /= np.linalg.norm(coils, axis=0)
    mask = (rng.random((SIZE, 1)) < 0.3) | (abs(rows - 0.5) < 0.04)
    noise = rng.standard_normal(coils.shape) + 1j * rng.standard_normal(coils.shape)
    kspace = rv.Sense(coils, mask)(phantom + 0j) + 0.01 * mask * noise
    deblur = partial(rv.deblur, y, psf, weight=1e-3)
    return {
        "deblur, unknown boundary": deblur,
        "deblur, periodic": partial(deblur, boundary="periodic"),
        "deblur, reflect": partial(deblur, boundary="reflect"),
        "deblur, wavelet prior": partial(deblur, prior="wavelet"),
        "deblur, Poisson loss": partial(rv.deblur, counts, psf, loss="poisson", weight=0.02),
        "inpaint, 60 % missing": partial(rv.inpaint, noisy, rng.random(shape) < 0.4, weight=0.02),
        "upscale by 2": partial(rv.upscale, y[::2, ::2], 2, weight=1e-3),
        "CT, 40 views": partial(rv.ct, sinogram, angles, weight=0.5),
        "MRI, 4 coils": partial(rv.mri, kspace, mask, coils, weight=3e-3),
        "MRI, wavelet prior": partial(rv.mri, kspace, mask, coils, prior="wavelet", weight=3e-3),
        "denoise": partial(rv.denoise, noisy, weight=0.03),
    }


def main() -> None:
    print("| task | iterations | with `certify=True` | projection steps | gap |")
    print("| --- | --- | --- | --- | --- |")
    for name, task in create_tasks().items():
        plain = task(certify=False)
        certified = task(certify=True)
        match = re.search(r"(\d+) projection steps", certified.notes[-1])
        projection_count = match[1] if match else 0
        print(f"| {name} | {plain.iterations} | {certified.iterations} | {projection_count} | {certified.gap:.1e} |")


if __name__ == "__main__":
    main()
