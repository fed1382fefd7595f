"""`certify=True` in the imaging tasks: the gap is never below the true error."""

import warnings
from functools import partial

import numpy as np
import pytest
import scipy.ndimage
import torch

import resolvent as rv

SIZE = 48
RNG = np.random.default_rng(0)
ROWS, COLUMNS = np.mgrid[:SIZE, :SIZE] / SIZE
RADIUS = np.hypot(ROWS - 0.5, COLUMNS - 0.5)
IMAGE = (RADIUS < 0.4) * (0.3 + 0.4 * COLUMNS) + 0.4 * (abs(ROWS - 0.45) < 0.1) * (abs(COLUMNS - 0.5) < 0.2)
NOISE = RNG.standard_normal(IMAGE.shape)
PSF = np.outer([1, 4, 6, 3, 1], [1, 3, 6, 4, 1]) / 225
BLURRED = (scipy.ndimage.convolve(IMAGE, PSF) + 0.02 * NOISE).clip(0)
COUNTS = RNG.poisson(50 * scipy.ndimage.convolve(IMAGE, PSF)).astype(float)
KNOWN = RNG.random(IMAGE.shape) < 0.5
ANGLES = np.linspace(0, np.pi, 20, endpoint=False)
SINOGRAM = rv.Radon(IMAGE.shape, ANGLES)(IMAGE) + 0.2 * RNG.standard_normal((len(ANGLES), SIZE))
PHOTONS = RNG.poisson(1e4 * np.exp(-SINOGRAM / 15)).astype(float)
COILS = np.array([np.exp(-((ROWS - a) ** 2) - (COLUMNS - b) ** 2 + 1j * a * COLUMNS) for a, b in [(0, 0), (1, 1)]])
SAMPLED = (RNG.random(IMAGE.shape) < 0.4) | (RADIUS < 0.1)
KSPACE = rv.Sense(COILS, SAMPLED)(IMAGE + 0.02 * NOISE + 0j)

TASKS = {
    **{
        f"deblur, {boundary}": partial(rv.deblur, BLURRED, PSF, boundary=boundary, weight=5e-3)
        for boundary in ("unknown", "periodic", "reflect", "zero")
    },
    "deblur, signed": partial(rv.deblur, BLURRED, PSF, weight=5e-3, nonnegative=False),
    "deblur, poisson": partial(rv.deblur, COUNTS, PSF, loss="poisson", weight=0.05),
    "deblur, wavelet": partial(rv.deblur, BLURRED, PSF, prior="wavelet", boundary="periodic", weight=1e-2),
    "deblur, colour": partial(rv.deblur, np.stack([BLURRED, BLURRED.T], -1), PSF, channel_axis=-1, weight=5e-3),
    "inpaint": partial(rv.inpaint, IMAGE + 0.03 * NOISE, KNOWN, weight=0.02),
    "inpaint, wavelet": partial(rv.inpaint, IMAGE + 0.03 * NOISE, KNOWN, prior="wavelet", weight=0.02),
    "upscale": partial(rv.upscale, BLURRED[::2, ::2], 2, weight=5e-3),
    "ct": partial(rv.ct, SINOGRAM, ANGLES, weight=0.5),
    "ct, poisson": partial(rv.ct, PHOTONS, ANGLES, flat=np.full(SIZE, 1e4), loss="poisson", weight=200.0),
    "mri": partial(rv.mri, KSPACE, SAMPLED, COILS, weight=5e-3),
    "mri, nonnegative": partial(rv.mri, KSPACE, SAMPLED, COILS, weight=5e-3, nonnegative=True),
    "mri, wavelet": partial(rv.mri, KSPACE, SAMPLED, COILS, prior="wavelet", weight=1e-2),
    "denoise": partial(rv.denoise, IMAGE + 0.05 * NOISE, weight=0.05),
    "denoise, l1": partial(rv.denoise, IMAGE + 0.05 * NOISE, loss="l1", weight=0.7),
}


def compute_reference_objective(task):
    """Return the objective of a long run without a certificate, which is an upper bound on the minimum."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rv.ConvergenceWarning)
        return task(tol=1e-8, max_iter=2500, certify=False).objective


@pytest.mark.parametrize("name", TASKS)
def test_the_gap_bounds_the_error_at_every_iteration(name):
    snapshots = []
    result = TASKS[name](certify=True, callback=snapshots.append)
    minimum = compute_reference_objective(TASKS[name])
    assert result.converged
    assert result.guarantee.accuracy == "certified"
    assert result.gap <= 1e-4
    assert result.iterations < 1500
    assert len(snapshots) == result.iterations
    for snapshot in snapshots:
        assert snapshot.objective / minimum - 1 <= snapshot.residual


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_the_gap_describes_the_returned_single_precision_image(convert):
    y, psf = BLURRED.astype(np.float32), PSF.astype(np.float32)
    blur = rv.Convolution(psf, y.shape, "periodic")
    result = rv.solve(rv.SquaredL2(convert(y)) @ blur + 5e-3 * rv.TV() + rv.NonNegative(), tol=1e-4, certify=True)
    function = rv.SquaredL2(y.astype(float)) @ blur + 5e-3 * rv.TV() + rv.NonNegative()
    x = np.asarray(result.x)
    assert x.dtype == np.float32
    assert result.objective == pytest.approx(function(x.astype(float)), rel=1e-12)
    assert result.objective / compute_reference_objective(partial(rv.solve, function)) - 1 <= result.gap <= 1e-4


def test_single_precision_continues_in_double_until_the_gap_closes():
    result = rv.deblur((BLURRED + 100).astype(np.float32), PSF, weight=1e-3, certify=True)
    assert result.x.dtype == np.float32
    assert result.gap <= 1e-4


def test_a_large_offset_does_not_change_the_certified_minimum():
    expected = rv.deblur(BLURRED, PSF, weight=1e-3, nonnegative=False, certify=True)
    result = rv.deblur(BLURRED + 3e4, PSF, weight=1e-3, certify=True)
    assert result.objective == pytest.approx(expected.objective, rel=1e-4)


def test_a_callback_does_not_change_the_run():
    result = TASKS["deblur, periodic"](certify=True)
    observed = TASKS["deblur, periodic"](certify=True, callback=lambda snapshot: None)
    assert (observed.iterations, observed.gap) == (result.iterations, result.gap)


def test_a_short_run_has_a_gap_and_can_be_resumed():
    with pytest.warns(rv.ConvergenceWarning):
        short = TASKS["deblur, periodic"](certify=True, max_iter=15)
    result = TASKS["deblur, periodic"](certify=True, resume=short)
    assert result.gap <= 1e-4 < short.objective / result.objective - 1 <= short.gap


@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
def test_a_certified_solution_is_differentiable(gradient):
    y = torch.tensor(BLURRED + 1, requires_grad=True)
    result = rv.deblur(y, PSF, boundary="periodic", weight=5e-3, tol=1e-3, gradient=gradient, certify=True)
    result.x.sum().backward()
    assert result.gap <= 1e-3
    assert y.grad.mean().item() == pytest.approx(1, abs=0.05)


def test_a_nonuniform_fourier_transform_is_certified():
    pytest.importorskip("finufft")
    sampling = rv.NUFFT(IMAGE.shape, np.random.default_rng(1).uniform(-SIZE / 2, SIZE / 2, (1500, 2)))
    task = partial(rv.solve, rv.SquaredL2(sampling(IMAGE)) @ sampling + 0.02 * rv.TV())
    result = task(tol=1e-4, certify=True)
    assert result.objective / task(tol=1e-6, certify=False).objective - 1 <= result.gap <= 1e-4
