"""MRI reconstruction."""

import cvxpy as cp
import numpy as np
import oracles
import pytest
import scipy.sparse
from oracles import compute_psnr

import resolvent as rv
from resolvent.backend.arrays import sample_normal_like
from resolvent.imaging.mri.coils import compute_whitening_matrix
from resolvent.imaging.phantom import ellipses, ring_of_coils

HEAD = ellipses(63)[:, 2:-1]
MAPS = ring_of_coils(63, 6)[:, :, 2:-1]
COLUMNS = (np.arange(60) % 3 == 0) | (abs(np.arange(60) - 30) <= 8)
MIXING = np.eye(6) + 0.6 * sample_normal_like((6, 6), MAPS, 5)


def simulate_kspace(noise=0.01, seed=0):
    return (
        rv.Sense(MAPS)(HEAD) + noise * np.tensordot(MIXING, sample_normal_like(MAPS.shape, MAPS, seed), 1) / 3
    ) * COLUMNS


def test_objective_matches_cvxpy(rng):
    # One axis is fully sampled, so the oracle's matrix is sparse once that axis is transformed back.
    maps = ring_of_coils(33, 2)
    mask = rng.random(33) < 0.5
    y = rv.Sense(maps, mask)(ellipses(33).astype(float)) + 0.02 * mask * sample_normal_like(
        maps.shape, np.zeros(1, complex)
    )
    result = rv.mri(y, coils=maps, weight=0.01, nonnegative=True)
    x = cp.Variable(33 * 33)
    A = scipy.sparse.csr_array(oracles.build_dense_matrix(rv.Sense(maps, mask, axes=[1]), (33, 33)))
    target = rv.Fourier(y.shape, axes=[1]).H(y).ravel()
    misfit = cp.sum_squares(A.real @ x - target.real) + cp.sum_squares(A.imag @ x - target.imag)
    optimum = oracles.compute_minimum(misfit / 2 + 0.01 * oracles.build_tv_expression(x, (33, 33)), [x >= 0])
    assert result.objective == pytest.approx(optimum, rel=1e-4)
    assert result.x.dtype == float


@pytest.mark.parametrize("radial", [False, True])
def test_linearised_method_matches_condat_vu(radial):
    spokes = np.multiply.outer(np.exp(1j * np.arange(12) * np.pi / 12), np.arange(-18, 18))
    maps = ring_of_coils(36, 2)
    A = rv.NUFFT((36, 36), np.dstack([spokes.real, spokes.imag]), maps) if radial else rv.Sense(maps, COLUMNS[12:48])
    problem = rv.SquaredL2(A(ellipses(36) * np.exp(0.1j * np.arange(36)))) @ A + 0.02 * rv.TV()
    linearised = rv.solve(problem, tol=1e-5)
    reference = rv.solve(problem, tol=1e-5, method="condat-vu")
    assert "linearised" in linearised.explain()
    assert linearised.objective == pytest.approx(reference.objective, rel=1e-5)


@pytest.mark.parametrize("prior", ["tv", "wavelet"])
def test_defaults_recover_the_phantom_at_any_scale(prior):
    result = rv.mri(np.complex64(1e-6 * simulate_kspace()), prior=prior, tol=1e-3)
    assert result.x.dtype == np.complex64
    assert compute_psnr(1e6 * abs(result.x), HEAD) > compute_psnr(1e6 * abs(result.naive()), HEAD) + 6
    assert abs((result.coils.conj() * MAPS).sum(axis=0))[HEAD > 0.1].min() > 0.99


def test_estimated_maps_absorb_the_phase_of_a_nonnegative_image():
    assert compute_psnr(rv.mri(1j * simulate_kspace(), nonnegative=True, weight=0.002, tol=1e-3).x, HEAD) > 28


def test_whitening_decorrelates_noise():
    noise = MIXING @ sample_normal_like((6, 20_000), MIXING)
    assert np.linalg.cond(np.cov(noise)) > 20
    assert np.linalg.cond(np.cov(compute_whitening_matrix(noise) @ noise)) < 1.5


def test_slices_masks_and_coil_axes():
    y = simulate_kspace()
    options = {"weight": 0.002, "tol": 1e-3}
    single = rv.mri(y, coils=MAPS, **options).x
    with_unsampled_values = np.where(COLUMNS, y, 7)
    coils_last = rv.mri(
        np.moveaxis(with_unsampled_values, 0, -1), COLUMNS, np.moveaxis(MAPS, 0, -1), channel_axis=-1, **options
    ).x
    stack = rv.mri(np.stack([y, 1j * y]), coils=np.stack([MAPS, MAPS]), **options).x
    assert np.allclose(coils_last, single)
    assert abs(stack - [single, 1j * single]).max() < 0.03


def test_single_coil_needs_no_maps(rng):
    mask = rng.random(HEAD.shape) < 0.3
    mask[26:37, 25:36] = True
    result = rv.mri(mask * rv.Fourier(HEAD.shape)(HEAD), tol=1e-3)
    assert compute_psnr(abs(result.x), HEAD) > compute_psnr(abs(result.naive()), HEAD) + 6


def test_pixels_without_sensitivity_do_not_slow_convergence():
    has_sensitivity = np.hypot(*np.mgrid[-1:1:63j, -1.2:1.2:60j]) < 1
    result = rv.mri(simulate_kspace(), coils=MAPS * has_sensitivity, prior="wavelet", weight=0.003)
    assert result.iterations < 500
    assert abs(result.x[~has_sensitivity]).max() < 0.15


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: rv.mri(y, np.arange(60) % 2 == 0), "fully sampled centre"),
        (lambda y: rv.mri(np.fft.ifftshift(y, (1, 2))), "fftshift"),
        (lambda y: rv.mri(np.moveaxis(y, 0, -1)), "channel_axis"),
        (lambda y: rv.mri(0 * y), "nothing is sampled"),
        (lambda y: rv.mri(y, coils=MAPS[:3]), "shape of the k-space"),
        (lambda y: rv.mri(y, loss="poisson"), "complex"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(simulate_kspace())
