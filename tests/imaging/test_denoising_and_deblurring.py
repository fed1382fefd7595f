"""Denoising and deblurring."""

import tracemalloc
from functools import partial

import cvxpy as cp
import numpy as np
import oracles
import pytest
import skimage.data
import torch
from oracles import compute_psnr

import resolvent as rv

PSF = rv.motion_psf(9, 30)
denoise_and_deblur = pytest.mark.parametrize(
    "task", [rv.denoise, partial(rv.deblur, psf=PSF)], ids=["denoise", "deblur"]
)


def simulate_measurement(x, noise, psf=None, seed=0):
    y = x if psf is None else oracles.convolve_directly(x, psf, "reflect")
    return (y + noise * np.random.default_rng(seed).normal(size=y.shape)).astype(np.float32)


def test_deblurring_objective_matches_cvxpy(rng):
    y = rng.random((8, 9))
    psf = rng.random((3, 4))
    blur = oracles.build_dense_matrix(lambda u: oracles.convolve_directly(u, psf / psf.sum(), "valid"), (10, 12))
    x = cp.Variable(120)
    optimum = oracles.compute_minimum(
        cp.sum_squares(blur @ x - y.ravel()) / 2 + 0.003 * oracles.build_tv_expression(x, (10, 12)), [x >= 0]
    )
    result = rv.deblur(y, psf, weight=0.003, tol=1e-8)
    assert result.objective == pytest.approx(optimum, rel=1e-7)
    assert "x ≥ 0" in result.explain()
    assert np.allclose(result.x, x.value.reshape(10, 12)[1:-1, 1:-2], atol=1e-3)


@pytest.mark.parametrize("boundary", ["unknown", "periodic", "reflect", "zero"])
@pytest.mark.parametrize(("psf", "noise", "weight"), [(PSF, 0.01, 1e-3), (rv.gaussian_psf(1.5), 0.003, 2e-4)])
def test_objective_error_is_below_tol(photograph, boundary, psf, noise, weight):
    y = simulate_measurement(photograph, noise, psf).clip(0)
    result = rv.deblur(y, psf, weight=weight, boundary=boundary)
    refined = rv.deblur(y, psf, weight=weight, boundary=boundary, tol=1e-5, resume=result)
    assert refined.iterations > result.iterations
    assert result.objective <= refined.objective * (1 + 0.9e-4)


def test_unknown_boundary_avoids_ringing():
    truth = skimage.data.camera()[100:260, 150:310] / 255
    y = simulate_measurement(truth, 0.005, PSF)[16:-16, 16:-16]
    truth = truth[16:-16, 16:-16]
    unknown, periodic = (
        compute_psnr(rv.deblur(y, PSF, weight=4e-4, boundary=b).x, truth) for b in ("unknown", "periodic")
    )
    assert unknown > compute_psnr(y, truth) + 6
    assert unknown > periodic + 6


@pytest.mark.parametrize("weight", [None, 0.01])
@pytest.mark.parametrize("side", [16, 90])
def test_deblurring_a_constant_adds_no_border(weight, side):
    assert np.allclose(rv.deblur(np.full((side, side), 0.5, np.float32), np.ones((5, 5)), weight=weight).x, 0.5)


@denoise_and_deblur
@pytest.mark.parametrize("weight", [None, 5])
@pytest.mark.parametrize("level", [0, 1000])
def test_integer_input_is_not_rescaled(task, weight, level):
    result = task(np.full((40, 40), level, np.uint16), weight=weight)
    assert result.x.dtype == np.float32
    assert np.allclose(result.x, level)


@denoise_and_deblur
@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e6, 1e20])
def test_solution_is_scale_equivariant(task, scale, photograph):
    y = simulate_measurement(photograph, 0.03, PSF).clip(0)
    reference = task(y)
    scaled = task(y * np.float32(scale))
    assert scaled.weight / scale == pytest.approx(reference.weight, rel=1e-2)
    assert scaled.x.dtype == np.float32
    assert np.allclose(scaled.x / np.float32(scale), reference.x, atol=2e-3)
    assert scaled.iterations == pytest.approx(reference.iterations, abs=3)


@denoise_and_deblur
def test_channel_axis_position_does_not_change_result(task):
    truth = skimage.data.astronaut()[60:130, 180:260] / 255
    y = simulate_measurement(truth, 0.05, None if task is rv.denoise else PSF[..., None])
    channels_last = task(y, channel_axis=-1)
    channels_first = task(np.moveaxis(y, -1, 0), channel_axis=0)
    assert np.allclose(channels_last.x, np.moveaxis(channels_first.x, 0, -1))
    assert compute_psnr(channels_last.x, truth) > compute_psnr(y, truth) + 2.5
    custom = task(y, channel_axis=-1, prior=rv.TV(channel_axis=-1), weight=channels_last.weight)
    assert custom.objective == pytest.approx(channels_last.objective, rel=2e-4)
    assert channels_last.misfit().shape == y.shape


def test_volume_deblurring_recovers_hollow_shell():
    radius = np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0)
    shell = 1000.0 * (abs(radius - 4.5) < 1)
    psf = rv.gaussian_psf((2.5, 1.8, 1.8))[3:-3, 2:-2, 2:-2]
    y = simulate_measurement(shell, 1.0, psf / psf.sum()).clip(0)
    x = rv.deblur(y, psf, tol=1e-3).x
    assert x.min() >= 0
    assert x[12, 12, 12] / x.max() < 0.1 < 0.5 < y[12, 12, 12] / y.max()


@denoise_and_deblur
def test_missing_pixels_are_filled(task, photograph, rng):
    y = simulate_measurement(photograph, 0.02, None if task is rv.denoise else PSF)
    is_missing = rng.random(y.shape) < 0.02
    result = task(np.where(is_missing, np.float32("nan"), y))
    assert f"{is_missing.sum()} missing" in result.explain()
    assert compute_psnr(result.x, photograph) > compute_psnr(task(y).x, photograph) - 1.5
    assert np.array_equal(task(np.ma.array(y, mask=is_missing)).x, result.x)


@denoise_and_deblur
def test_dtype_and_array_type_are_preserved(task, photograph):
    y = simulate_measurement(photograph, 0.05)[:64, :67]
    expected = task(y).x
    strided_big_endian = np.asfortranarray(y.astype(">f4").repeat(2, 0))[::2]
    strided_big_endian.flags.writeable = False
    assert np.array_equal(task(strided_big_endian).x, expected)
    assert not np.shares_memory(task(y, weight=0, tol=1e-2).x, y)
    assert task(y.astype(float)).x.dtype == np.float64
    assert task(y * (1 + 1j)).x.dtype == np.complex64
    assert torch.allclose(task(torch.tensor(y)).x, torch.tensor(expected), atol=1e-3)


@pytest.mark.parametrize("shape", [(1,), (2,), (1, 1), (1, 9), (9, 1), (2, 2), (13, 7), (3, 1, 5), (3, 4, 5, 6)])
def test_degenerate_shapes_are_solved(shape, rng):
    y = rng.random(shape)
    assert rv.denoise(y).x.shape == rv.deblur(y, np.ones([min(n, 2) for n in shape])).x.shape == shape


def test_background_spacing_and_x0(photograph):
    y = simulate_measurement(photograph, 0.05)
    reference = rv.denoise(y, weight=0.05)
    assert np.allclose(rv.denoise(y + 2, weight=0.05, background=2).x, reference.x, atol=1e-3)
    assert np.allclose(rv.denoise(y, weight=0.1, spacing=2).x, reference.x, atol=1e-3)
    assert np.allclose(rv.denoise(y, weight=0.05, x0=0 * y).x, reference.x, atol=1e-2)
    frames = rv.denoise(np.stack([y, 1 - y]), weight=0.05, spacing=(np.inf, 1, 1))
    assert np.allclose(frames.x[0], reference.x, atol=1e-3)


@pytest.mark.parametrize(
    ("task", "limit"),
    [
        (rv.denoise, 20),
        (partial(rv.deblur, psf=PSF), 40),
        (partial(rv.deblur, psf=PSF, boundary="periodic"), 40),
    ],
)
def test_peak_memory_is_bounded(task, limit):
    y = simulate_measurement(skimage.data.camera() / 255, 0.02, PSF).clip(0)
    task(y[:100, :100])
    tracemalloc.start()
    task(y, tol=1e-3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / y.nbytes <= limit


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: rv.denoise(y * np.inf), "infinity"),
        (lambda y: rv.denoise(y * np.nan), "all NaN"),
        (lambda y: rv.denoise(y[:0]), "empty"),
        (lambda y: rv.denoise("picture.png"), "array of numbers"),
        (lambda y: rv.denoise(y, weight=-1), "weight"),
        (lambda y: rv.denoise(y, wieght=1), "unknown option 'wieght'"),
        (lambda y: rv.denoise(y, channel_axis=2), "channel_axis"),
        (lambda y: rv.denoise(y, prior="magic"), "prior"),
        (lambda y: rv.denoise(y, spacing=(1, 2, 3)), "spacing"),
        (lambda y: rv.deblur(y, np.zeros((3, 3))), "all zero"),
        (lambda y: rv.deblur(y, [[1, -1]]), "sum"),
        (lambda y: rv.deblur(np.stack([y] * 3, -1), PSF), "channel_axis"),
        (lambda y: rv.deblur(y[:2, :2], y), "swapped"),
        (lambda y: rv.deblur(y, PSF, boundary="valid"), "boundary"),
        (lambda y: rv.deblur(y, PSF, psf_origin=(50, 0)), "psf_origin"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((12, 12)))
