"""The automatic weight in denoising and deblurring."""

import io
from functools import partial

import numpy as np
import oracles
import PIL.Image
import pytest
import skimage.data
from oracles import compute_psnr

import resolvent as rv

PSF = rv.motion_psf(9, 30)


def simulate_measurement(x, noise, psf=None, seed=0):
    y = x if psf is None else oracles.convolve_directly(x, psf, "reflect")
    return (y + noise * np.random.default_rng(seed).normal(size=y.shape)).astype(np.float32)


@pytest.mark.parametrize("noise", [0.01, 0.1])
@pytest.mark.parametrize("psf", [None, PSF])
def test_automatic_weight_is_near_optimal(photograph, noise, psf):
    y = simulate_measurement(photograph, noise, psf)
    task = rv.denoise if psf is None else partial(rv.deblur, psf=psf)
    result = task(y)
    optimum = max(
        compute_psnr(task(y, weight=result.weight * factor).x, photograph) for factor in (0.4, 0.6, 0.8, 1.3, 1.7, 2.5)
    )
    assert compute_psnr(result.x, photograph) > optimum - 0.3


def test_automatic_weight_accounts_for_jpeg(photograph):
    file = io.BytesIO()
    PIL.Image.fromarray(np.uint8(255 * simulate_measurement(photograph, 0.01, PSF).clip(0, 1) + 0.5)).save(
        file, "JPEG", quality=75
    )
    y = np.asarray(PIL.Image.open(file))
    optimum = max(compute_psnr(rv.deblur(y, PSF, weight=weight).x / 255, photograph) for weight in (0.2, 0.4, 0.8, 1.6))
    assert compute_psnr(rv.deblur(y, PSF).x / 255, photograph) > optimum - 1


def test_automatic_weight_accounts_for_model_error(photograph, rng):
    y = simulate_measurement(photograph, 0.001, rv.gaussian_psf(2)) + np.where(
        rng.random(photograph.shape) < 0.002, 0.3, 0
    )
    result = rv.deblur(y, rv.gaussian_psf(2))
    assert result.noise > 3 * rv.estimate_noise(y)
    assert compute_psnr(result.x, photograph) > compute_psnr(y, photograph)


def test_weight_from_sampled_patches_is_near_optimal():
    truth = skimage.data.camera().repeat(2, 0)[:900] / 255
    y = simulate_measurement(truth, 0.02, PSF)
    result = rv.deblur(y, PSF, tol=1e-3)
    alternatives = (rv.deblur(y, PSF, weight=result.weight * factor, tol=1e-3) for factor in (0.6, 1.6))
    assert compute_psnr(result.x, truth) > max(compute_psnr(alternative.x, truth) for alternative in alternatives) - 0.3
