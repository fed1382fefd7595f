"""Denoisers as the prior of an imaging task."""

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
import torch

import resolvent as rv

PSF = rv.motion_psf(7, 30)


def compute_psnr(x, truth):
    return -10 * np.log10(np.mean(abs(x - truth) ** 2))


def add_noise(y, level=0.01):
    return (y + level * np.random.default_rng(0).standard_normal(y.shape)).astype(np.float32)


def blur_image(x, level=0.01):
    return add_noise(scipy.ndimage.convolve(x, PSF, mode="nearest"), level)


@pytest.fixture(scope="module")
def portrait():
    return (skimage.data.astronaut()[40:232:2, 130:322:2].mean(-1) / 255).astype(np.float32)


def run_ct(x, **options):
    angles = np.linspace(0, np.pi, 60, endpoint=False)
    disc = np.hypot(*np.mgrid[-47.5:48, -47.5:48]) < 46
    return rv.ct(add_noise(rv.Radon(x.shape, angles)(x * disc), 0.5), angles, 47.5, **options), x * disc


def run_mri(x, **options):
    lines = (np.random.default_rng(0).random(96) < 0.4) | (abs(np.arange(96) - 48) < 8)
    return rv.mri(rv.Fourier(x.shape)(add_noise(x, 0.02) * np.exp(0.7j)) * lines, **options), x * np.exp(0.7j)


TASKS = {
    "denoise": lambda x, **options: (rv.denoise(add_noise(x, 0.05), **options), x),
    "deblur": lambda x, **options: (rv.deblur(blur_image(x), PSF, **options), x),
    "inpaint": lambda x, **options: (rv.inpaint(x, add_noise(0 * x) > 0, **options), x),
    "upscale": lambda x, **options: (rv.upscale(add_noise(x.reshape(48, 2, 48, 2).mean((1, 3))), 2, **options), x),
    "ct": run_ct,
    "mri": run_mri,
    "poisson": lambda x, **options: (
        rv.denoise(np.random.default_rng(0).poisson(50 * x), loss="poisson", **options),
        50 * x,
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_shipped_priors_work_in_every_task(task, portrait):
    results = {prior: TASKS[task](portrait, prior=prior) for prior in ("tv", "learned", "certified", "realsn")}
    scores = {prior: compute_psnr(result.x, truth) for prior, (result, truth) in results.items()}
    assert scores["learned"] > scores["tv"] + 0.2
    assert scores["certified"] > scores["tv"] - (0.8 if task == "ct" else 0.2)
    assert scores["realsn"] > scores["tv"] - 3
    assert str(results["learned"][0].guarantee) == "estimated fixed point (estimated constants)"
    assert results["certified"][0].guarantee.kind == "fixed point"
    assert results["realsn"][0].guarantee.kind == ("fixed point" if task == "denoise" else "none")


@pytest.mark.parametrize("level", [0.005, 0.1])
def test_denoiser_strength_follows_the_noise(level, portrait):
    tv, learned = (rv.deblur(blur_image(portrait, level), PSF, prior=prior).x for prior in ("tv", "learned"))
    assert compute_psnr(learned, portrait) > compute_psnr(tv, portrait) + 0.3


@pytest.mark.parametrize("prior", ["learned", "certified", "realsn"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0.0), (4096.0, 30_000.0)])
def test_solution_is_affine_equivariant(prior, scale, offset, portrait):
    y = add_noise(portrait[:48, :48], 0.05).astype(float)
    expected = rv.denoise(y, prior=prior).x
    assert (rv.denoise(scale * y + offset, prior=prior).x - offset) / scale == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("prior", ["learned", "certified"])
def test_colour_network_is_used_in_any_layout(prior):
    clean = skimage.data.astronaut()[60:124, 180:250] / 255
    y = add_noise(clean, 0.05)
    channels_last = rv.denoise(y, prior=prior, channel_axis=-1)
    assert compute_psnr(channels_last.x, clean) > compute_psnr(rv.denoise(y, channel_axis=-1).x, clean) + 1
    module = rv.nn.load_denoiser(prior, channels=3)
    assert rv.denoise(y, prior=module, channel_axis=2).x == pytest.approx(channels_last.x, abs=3e-3)
    with pytest.raises(ValueError, match="pass channel_axis"):
        rv.denoise(y[..., 0], prior=module)


def test_infinite_spacing_denoises_planes_separately(portrait):
    y = add_noise(np.stack([portrait[:30, :31], portrait[40:70, 40:71]], -1), 0.05)
    options = {"prior": "certified", "weight": 0.03, "noise": 0.05, "tol": 1e-4}
    expected = rv.denoise(y[..., 1], **options).x
    assert rv.denoise(y, spacing=(1, 1, np.inf), **options).x[..., 1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("is_named", [True, False])
def test_volume_blurred_across_planes_is_sharpened(rng, is_named):
    volume = 0.5 + 0.25 * np.sign(scipy.ndimage.gaussian_filter(rng.normal(size=(12, 16, 16)), 2.5))
    y = add_noise(scipy.ndimage.gaussian_filter(volume, 0.8), 0.015)
    prior = "learned" if is_named else rv.nn.load_denoiser("learned")
    result = rv.deblur(y, rv.gaussian_psf(0.8, 3), boundary="reflect", prior=prior, tol=0.05)
    assert compute_psnr(result.x, volume) > compute_psnr(y, volume) + 2
    assert result.guarantee.kind == "fixed point"


@pytest.mark.parametrize("prior", ["learned", "certified", "realsn"])
@pytest.mark.parametrize("shape", [(1, 9), (3, 2), (20, 17)])
def test_constant_image_is_preserved(prior, shape):
    assert rv.denoise(np.full(shape, 1000, np.uint16), prior=prior).x == pytest.approx(1000, abs=0.01)


def test_robust_loss_with_learned_prior(portrait):
    y = np.where(np.random.default_rng(1).random(portrait.shape) < 0.05, 1, blur_image(portrait))
    tv, learned = (rv.deblur(y, PSF, loss="cauchy", prior=prior) for prior in ("tv", "learned"))
    assert compute_psnr(learned.x, portrait) > compute_psnr(tv.x, portrait)
    assert learned.guarantee.kind == "none"


def test_any_callable_is_accepted_as_prior(portrait):
    y = add_noise(portrait, 0.1)
    levels = set()

    def smooth_with_sigma(x, sigma):
        levels.add(sigma)
        return scipy.ndimage.gaussian_filter(x, 10 * sigma)

    result = rv.denoise(y, prior=smooth_with_sigma)
    assert compute_psnr(result.x, portrait) > 23
    assert result.guarantee.kind == "none"
    assert 0.05 < min(levels) < 0.2
    assert rv.denoise(y, prior=lambda x: x / 2, weight=4.0).x == pytest.approx(y / 5, abs=2e-3)


@pytest.mark.parametrize("prior", ["learned", "certified"])
def test_tensor_input_gives_the_same_image(prior, portrait, device):
    y = blur_image(portrait)[:40, :40]
    options = {"prior": prior, "weight": 1e-3, "noise": 0.01}
    assert device.to_numpy(rv.deblur(device(y), PSF, **options).x) == pytest.approx(
        rv.deblur(y, PSF, **options).x, abs=0.01
    )


def test_distance_to_fixed_point_is_below_tol(portrait):
    y = blur_image(portrait)[:64, :64]
    options = {"prior": "certified", "weight": 1e-3, "noise": 0.01}
    approximate, exact = (rv.deblur(y, PSF, tol=tol, **options).x for tol in (5e-3, 2e-4))
    assert np.linalg.norm(approximate - exact) < 5e-3 * np.linalg.norm(exact - exact.mean())


@pytest.mark.parametrize("prior", ["learned", "certified"])
def test_gradient_passes_through_both_runs(prior, portrait):
    network = rv.nn.load_denoiser(prior).double()
    y = torch.tensor(add_noise(portrait[:12, :12], 0.02), dtype=torch.float64)
    direction = torch.from_numpy(add_noise(np.zeros((12, 12)), 1.0)).double()

    def compute_loss(y):
        return (direction * rv.solve(0.1 * rv.SquaredL2(y), denoiser=network, tol=1e-10).x).sum()

    (gradient,) = torch.autograd.grad(compute_loss(y.requires_grad_()), y)
    higher, lower = (compute_loss(y.detach() + step * direction.T) for step in (1e-6, -1e-6))
    assert (gradient * direction.T).sum().item() == pytest.approx((higher - lower).item() / 2e-6, rel=2e-3)


def test_invalid_input_is_rejected(portrait):
    with pytest.raises(ValueError, match="needs two spatial axes"):
        rv.denoise(portrait[0], prior="learned")
    with pytest.raises(ValueError, match="weight above 0"):
        rv.denoise(portrait, prior="learned", weight=0)
    with pytest.raises(ValueError, match="'learned', 'certified', 'realsn'"):
        rv.denoise(portrait, prior="lerned")
