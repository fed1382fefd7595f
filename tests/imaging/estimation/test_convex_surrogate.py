"""Robust losses and invex priors in the imaging tasks."""

import numpy as np
import pytest
from oracles import compute_psnr

import resolvent as rv

PSF = rv.gaussian_psf(1.2)


def add_impulse_noise(y, rng, fraction=0.1):
    return np.where(rng.random(y.shape) < fraction, rng.integers(2, size=y.shape) * y.max(), y).astype(y.dtype)


@pytest.fixture
def truth(photograph):
    return photograph[:72, 40:120]


def add_gaussian_noise(y, rng, level=0.01):
    return y + level * rng.standard_normal(y.shape, np.float32)


def test_cauchy_loss_deblurs_with_impulse_noise(truth, rng):
    blurred = add_gaussian_noise(rv.Convolution(PSF, truth.shape, boundary="reflect")(truth), rng)
    y = add_impulse_noise(blurred, rng)
    psnrs = {loss: compute_psnr(rv.deblur(y, PSF, loss=loss).x, truth) for loss in ("gaussian", "l1", "cauchy")}
    assert psnrs["cauchy"] > max(
        psnrs["gaussian"] + 5, psnrs["l1"], compute_psnr(rv.deblur(blurred, PSF).x, truth) - 1.5
    )
    assert rv.deblur(1e4 * y, PSF, loss="cauchy").x / 1e4 == pytest.approx(rv.deblur(y, PSF, loss="cauchy").x, abs=0.02)


@pytest.mark.parametrize("loss", ["l1", "huber", "cauchy", "geman-mcclure", "welsch", "barron", "log-fractional"])
def test_every_robust_loss_removes_outliers_from_a_colour_image(loss, truth, rng):
    clean = np.stack([truth, truth**2, 1 - truth], -1)
    y = add_impulse_noise(add_gaussian_noise(clean, rng, 0.02), rng, 0.05)
    result = rv.denoise(y, loss=loss, channel_axis=-1)
    assert result.noise == pytest.approx(0.02, rel=0.3)
    assert result.x.dtype == np.float32
    assert compute_psnr(result.x, clean) > compute_psnr(y, clean) + 8


@pytest.mark.parametrize("task", ["inpaint", "upscale", "ct", "mri"])
def test_other_tasks_accept_robust_loss_and_invex_prior(task, truth, rng):
    truth = truth[:48, :48]
    angles = np.linspace(0, np.pi, 60, endpoint=False)
    known = rng.random((48, 48)) < 0.7
    if task == "ct":
        truth = truth * (np.hypot(*np.indices(truth.shape) - 23.5) < 21).astype(np.float32)
    measure, restore = {
        "inpaint": (lambda: truth, lambda y, **options: rv.inpaint(y, known, **options)),
        "upscale": (lambda: truth.reshape(24, 2, 24, 2).mean((1, 3)), lambda y, **options: rv.upscale(y, 2, **options)),
        "ct": (lambda: rv.Radon(truth.shape, angles)(truth), lambda y, **options: rv.ct(y, angles, 23.5, **options)),
        "mri": (lambda: rv.Fourier(truth.shape)(truth), rv.mri),
    }[task]
    y = add_gaussian_noise(measure(), rng)
    corrupted = y + (rng.random(y.shape) < 0.02) * min(abs(y).max(), 10 if task == "ct" else 2)
    gaussian, robust = (compute_psnr(abs(restore(corrupted, loss=loss).x), truth) for loss in ("gaussian", "cauchy"))
    assert robust > gaussian + 2
    assert compute_psnr(abs(restore(y, prior="invex-tv").x), truth) > compute_psnr(abs(restore(y).x), truth) - 1


@pytest.mark.parametrize("prior", ["invex-tv", "quasi-invex-tv", "lp-tv", rv.TV(profile=rv.Fractional())], ids=repr)
def test_invex_priors_preserve_edge_height(prior, rng):
    clean = np.zeros((64, 64), np.float32)
    clean[10:18, 10:18] = clean[30:50, 35:41] = 1
    y = add_gaussian_noise(clean, rng, 0.15)
    result = rv.denoise(y, prior=prior)
    assert compute_psnr(result.x, clean) > compute_psnr(rv.denoise(y).x, clean) + 0.5
    assert result.guarantee.kind == "stationary point"


def test_small_invex_weight_gives_a_global_minimum(truth, rng):
    result = rv.denoise(add_gaussian_noise(truth, rng, 0.03), prior="invex-tv")
    assert str(result.guarantee) == "estimated global minimum"
    assert result.guarantee.basis == "proved"
    assert "The sum is convex" in result.explain()


def test_constant_image_is_preserved():
    assert rv.deblur(np.full((16, 16), 1000, np.uint16), PSF, loss="cauchy", prior="lp-tv").x == pytest.approx(
        1000, rel=1e-4
    )
