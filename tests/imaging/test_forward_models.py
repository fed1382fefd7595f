"""Inpainting and upscaling, and the priors and losses that all tasks share."""

from functools import partial

import cvxpy as cp
import numpy as np
import oracles
import pytest
import torch
from oracles import compute_psnr

import resolvent as rv
from resolvent.functions.losses.transmission import Transmission
from resolvent.imaging.phantom import ellipses
from resolvent.schemes.primal_dual.fused_chambolle_pock import FusedChambollePock
from resolvent.schemes.scheme import Problem

PSF = np.outer([1, 3, 2], [2, 4, 3, 1]) / 60
TASKS = {
    "denoise": (rv.denoise, lambda x: x),
    "deblur": (partial(rv.deblur, psf=PSF), lambda x: oracles.convolve_directly(x, PSF, "reflect")),
    "inpaint": (rv.inpaint, lambda x: np.where(np.random.default_rng(1).random(x.shape) < 0.6, x, np.nan)),
    "upscale": (partial(rv.upscale, factor=2), lambda x: rv.Downsample(x.shape, 2)(x)),
    "upscale by psf": (
        partial(rv.upscale, factor=2, psf=PSF),
        lambda x: oracles.convolve_directly(x, PSF, "reflect")[::2, ::2],
    ),
}
every_task = pytest.mark.parametrize(("task", "apply_forward_model"), TASKS.values(), ids=TASKS)
every_model = pytest.mark.parametrize(
    "options", [{}, {"prior": "wavelet"}, {"loss": "poisson"}], ids=["tv", "wavelet", "poisson"]
)


@pytest.mark.parametrize("shape", [(19, 20), (45, 47)])
def test_inpainting_matches_cvxpy(shape, rng):
    y = rng.random(shape)
    known = rng.random(shape) < 0.5
    result = rv.inpaint(np.where(known, y, np.inf), known, weight=0.05, tol=1e-6)
    x = cp.Variable(y.size)
    optimum = oracles.compute_minimum(
        cp.sum_squares((x - y.ravel())[known.ravel()]) / 2 + 0.05 * oracles.build_tv_expression(x, y.shape)
    )
    assert np.sum((result.x - y)[known] ** 2) / 2 + 0.05 * oracles.compute_tv(result.x) == pytest.approx(
        optimum, rel=1e-6
    )


@pytest.mark.parametrize(
    ("shape", "is_l1"), [((50, 47), False), ((50, 47), True), ((3, 30, 31), False), ((2, 9, 12, 13), False)]
)
def test_fused_chambolle_pock_step_matches_reference(shape, is_l1, rng, force_multiple_chunks):
    known = rng.random(shape) < 0.5
    problem = rv.SquaredL2(rng.random(shape) * known) @ rv.Mask(known) + rv.Box(0.2, 0.9)
    problem = 0.07 * rv.L1(rng.random(shape)) if is_l1 else problem
    problem += 0.05 * rv.TV(channel_axis=0 if len(shape) > 2 else None)
    fused = FusedChambollePock.try_create(Problem(problem.terms(shape), rng.random(shape)))
    state = fused.create_initial_state()
    ((norm, gradient),) = fused.splitting.composite
    x, dual, extrapolated = (array.copy() for array in state)
    for _ in range(3):
        state = fused.step_with_relaxation(state, False, 1.7)[0]
        dual += 1.7 * (norm.conjugate_prox(dual + fused.sigmas[0] * gradient(extrapolated), fused.sigmas[0]) - dual)
        updated = fused.splitting.prox(x - fused.tau * gradient.H(dual), fused.tau)
        x, extrapolated = x + 1.7 * (updated - x), 2 * updated - x
    assert all(map(np.allclose, state, (x, dual, extrapolated)))
    assert rv.solve(problem, tol=1e-5).objective == pytest.approx(rv.solve(problem, method="admm").objective, rel=1e-5)


@pytest.mark.parametrize("boundary", ["unknown", "periodic", "reflect", "zero", None])
def test_upscaling_matches_cvxpy(boundary, rng):
    y = rng.random((9, 7))
    shape = (19, 22) if boundary == "unknown" else (18, 21)

    def apply_forward_model(x):
        if boundary is None:
            return x.reshape(9, 2, 7, 3).mean(axis=(1, 3))
        return oracles.convolve_directly(x, PSF, "valid" if boundary == "unknown" else boundary)[::2, ::3]

    result = rv.upscale(y, (2, 3), boundary and PSF, boundary=boundary or "unknown", weight=0.01, tol=1e-6)
    x = cp.Variable(np.prod(shape))
    misfit = oracles.build_dense_matrix(apply_forward_model, shape) @ x - y.ravel()
    optimum = oracles.compute_minimum(
        cp.sum_squares(misfit) / 2 + 0.01 * oracles.build_tv_expression(x, shape), [x >= 0]
    )
    assert result.objective == pytest.approx(optimum, rel=2e-6)
    assert "folded" in result.explain()
    frame = x.value.reshape(shape)[1:, 1:] if boundary == "unknown" else x.value.reshape(shape)
    assert result.x.shape == (18, 21)
    assert abs(result.x - frame).mean() < 0.01


@every_task
@pytest.mark.parametrize("prior", ["tv", "wavelet"])
def test_constant_offset_adds_few_iterations(task, apply_forward_model, prior, rng):
    y = apply_forward_model(ellipses(48).astype(float))
    y += 0.02 * rng.normal(size=y.shape)
    options = {"prior": prior, "weight": 0.01} | ({} if np.isnan(y).any() else {"nonnegative": False})
    reference, with_offset = (task(y + level, **options) for level in (0, 100))
    assert with_offset.iterations < 3 * reference.iterations + 20
    assert with_offset.objective == pytest.approx(reference.objective, 3e-4)


@every_task
@every_model
def test_constant_image_is_preserved(task, apply_forward_model, options):
    y = apply_forward_model(np.full((22, 26), 1000.0))
    x = task(y.astype(np.float32 if np.isnan(y).any() else np.uint16) if y.min() == 1000 else y, **options).x
    assert x.shape == (22, 26)
    assert np.allclose(x, 1000, atol=0.4)


@every_task
@every_model
def test_automatic_weight_is_near_optimal(task, apply_forward_model, options, photograph, rng):
    truth = 100 * photograph[:96, :96]
    clean = apply_forward_model(truth)
    noisy = rng.poisson(np.nan_to_num(clean)) if "loss" in options else 5 * rng.normal(size=clean.shape) + clean
    run = partial(task, np.float32(noisy + 0 * clean), tol=1e-3, **options)
    result = run()
    alternative_psnrs = [compute_psnr(run(weight=result.weight * factor).x, truth) for factor in (1 / 3, 3)]
    assert compute_psnr(result.x, truth) > max(alternative_psnrs) - 0.7
    assert result.x.dtype == np.float32


@every_task
def test_channels_tensors_and_x0(task, apply_forward_model, rng):
    y = np.stack([apply_forward_model(rng.random((12, 14))) for _ in "rgb"], axis=-1)
    reference = task(y, channel_axis=-1, weight=0.02)
    from_tensor = task(
        torch.tensor(y).permute(2, 0, 1), channel_axis=0, weight=0.02, x0=np.moveaxis(reference.x, -1, 0)
    )
    assert reference.x.shape == reference.naive().shape == (12, 14, 3)
    assert reference.misfit().shape == y.shape
    assert isinstance(from_tensor.x, torch.Tensor)
    assert from_tensor.objective == pytest.approx(reference.objective, rel=2e-4)


def test_poisson_wavelet_deblurring_matches_cvxpy(rng):
    shape = (18, 20)
    x = cp.Variable(360)
    y = rng.poisson(3 * ellipses(20)[1:-1] + 1).astype(float)
    background = rng.uniform(0.1, 1, shape)
    options = {"prior": "wavelet", "loss": "poisson", "background": background, "boundary": "reflect"}
    result = rv.deblur(y, PSF, weight=0.3, tol=1e-6, **options)
    W = rv.Wavelet(shape, levels=3)
    mean = (
        oracles.build_dense_matrix(lambda u: oracles.convolve_directly(u, PSF, "reflect"), shape) @ x
        + background.ravel()
    )
    weights = np.ones(shape)
    weights[:9, :10] = 0.5**0.5
    weights[:5, :5] = 0.5
    weights[:3, :3] = 0
    details = weights.reshape(-1, 1) * oracles.build_dense_matrix(W, shape) @ x
    optimum = oracles.compute_minimum(cp.sum(cp.kl_div(y.ravel(), mean)) + 0.3 * cp.norm1(details), [x >= 0])
    assert result.objective == pytest.approx(optimum, rel=1e-5)


def test_wavelet_prior_is_bounded_in_unmeasured_regions():
    truth = 0.5 + 0.2 * np.sin(np.add.outer(np.arange(64) / 11, np.arange(64) / 17)) + 0.2 * ellipses(64)
    known = np.ones(truth.shape, bool)
    lines = (np.arange(64) % 4 == 0) | (abs(np.arange(64) - 32) < 3)
    known[22:42, 20:44] = False
    inpainted = rv.inpaint(truth, known, prior="wavelet", weight=0.005, tol=1e-3).x
    reconstructed = rv.mri(lines * rv.Fourier(truth.shape)(truth), prior="wavelet", weight=0.005, tol=1e-3).x
    assert abs(inpainted - truth).max() < 0.3
    assert abs(reconstructed - truth).max() < 0.3


def test_large_offset_switches_to_double_precision(rng):
    y = oracles.convolve_directly(ellipses(48), PSF, "reflect") + 0.01 * rng.normal(size=(48, 48))
    with_offset, reference = (
        rv.deblur(np.float32(y + offset), PSF, weight=1e-3, boundary="reflect") for offset in (-2000, 0)
    )
    assert "double" in with_offset.explain()
    assert abs(with_offset.x + 2000 - reference.x).max() < 0.02


def test_high_counts_get_the_gaussian_weight(rng):
    counts = rng.poisson(1e5 + 3000 * ellipses(64)).astype(np.float32)
    assert 0.5 < 1e5 * rv.denoise(counts, loss="poisson").weight / rv.denoise(counts).weight < 2


def test_zero_counts_give_finite_objective():
    counts = np.zeros(16)
    counts[2:5] = 1, 2, 1
    result = rv.deblur(counts, [0.25, 0.5, 0.25], loss="poisson", weight=1e-3, boundary="periodic")
    assert np.isfinite(result.objective)
    assert result.x[3] == pytest.approx(4, rel=0.02)


def test_transmission_loss_is_the_poisson_likelihood(rng):
    counts = rng.integers(1, 50, 8)
    x = rng.normal(size=8)
    loss = Transmission(y=np.log(40 / counts), weights=counts)
    assert loss(x) == pytest.approx(rv.Poisson(counts)(40 * np.exp(-x)))
    x_large = np.linspace(-1e3, 1e3, 8)
    proximal_point = loss.prox(x_large, 0.3)
    assert np.allclose(proximal_point + 0.3 * loss.grad(proximal_point), x_large)
    rv.testing.check_prox(loss, shape=8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: rv.inpaint(y, y > 9), "False everywhere"),
        (lambda y: rv.inpaint(y, np.ones((3, 3))), "known has shape"),
        (lambda y: rv.inpaint(np.dstack([y] * 3), y > 0), "channel_axis"),
        (lambda y: rv.upscale(y, 1.5), "integer"),
        (lambda y: rv.upscale(y, (2, 2, 2)), "factor has 3 values"),
        (lambda y: rv.upscale(y, 100_000), "limit"),
        (lambda y: rv.denoise(y - 2, loss="poisson"), "negative"),
        (lambda y: rv.denoise(y, loss="laplace"), "loss must be"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((6, 8)))
