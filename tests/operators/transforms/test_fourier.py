import pickle

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st

import resolvent as rv
from resolvent.backend.arrays import sample_normal_like
from resolvent.backend.fft.bases import CosineBasis, FourierBasis

shapes = st.lists(st.integers(1, 21), min_size=1, max_size=3).map(tuple)


def sample_complex_normal(shape, seed=0):
    return sample_normal_like(shape, np.zeros(1, complex), seed)


def compute_centred_fft(x, axes=None):
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(x, axes), axes=axes, norm="ortho"), axes)


@given(shapes)
def test_fourier_and_cosine_match_their_definitions(shape):
    x = sample_complex_normal(shape)
    assert np.allclose(rv.Fourier(shape)(x), compute_centred_fft(x))
    assert np.allclose(rv.DCT(shape, axes=[0])(x), scipy.fft.dct(x, axis=0, norm="ortho"))


@pytest.mark.parametrize("mask_shape", [(1,), (7,), (6, 1), (6, 7)])
def test_sense_and_its_fast_normal(mask_shape, rng, force_multiple_chunks):
    coils = sample_complex_normal((3, 6, 7))
    x = sample_complex_normal((6, 7), 1)
    mask = rng.random(mask_shape) < 0.7
    A = rv.Sense(coils, mask)
    assert np.allclose(A(x), mask * compute_centred_fft(coils * x, (1, 2)))
    assert np.allclose(A.normal(x), A.H(A(x)))
    assert np.allclose(A.normal(torch.tensor(x)), A.normal(x))


@pytest.mark.parametrize("shape", [(9,), (6, 7), (4, 3, 5)])
def test_nufft_is_the_direct_sum_and_its_normal_is_toeplitz(shape, rng):
    points = rng.uniform(-6, 6, (30, len(shape)))
    x = sample_complex_normal(shape)
    coils = sample_complex_normal((2, *shape), 1)
    positions = (np.indices(shape).reshape(len(shape), -1).T - np.array(shape) // 2) / shape
    waves = np.exp(-2j * np.pi * points @ positions.T) / np.sqrt(x.size)
    A = rv.NUFFT(shape, points, coils)
    assert np.allclose(A(x), (coils * x).reshape(2, -1) @ waves.T, atol=1e-9)
    assert np.allclose(A.normal(x), A.H(A(x)), atol=1e-8)
    assert np.allclose(A.normal(torch.tensor(x)), A.normal(x))


@pytest.mark.parametrize("shape", [(31, 37), (17, 3, 19), (67, 134), (19, 23, 29), (709, 13), (1418, 6), (8209,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_lengths_with_large_prime_factors(shape, dtype, monkeypatch):
    monkeypatch.setattr("resolvent.backend.fft.bases.GRAIN_SIZE", 2**15)
    z = sample_complex_normal(shape)
    axes = tuple(range(len(shape)))
    x = (z if dtype is np.complex128 else z.real).astype(dtype)
    tol = 2e-5 if dtype is np.float32 else 1e-12
    x.flags.writeable = False
    cases = [
        (rv.DCT(shape), rv.DCT(shape).H, scipy.fft.dctn(x, norm="ortho")),
        (rv.Fourier(shape), rv.Fourier(shape).H, compute_centred_fft(x)),
        ((cosines := CosineBasis(shape, axes)).forward, cosines.inverse, scipy.fft.dctn(x)),
    ]
    if np.isrealobj(x):
        cases.append(((half := FourierBasis(shape, axes, real=True)).forward, half.inverse, scipy.fft.rfftn(x)))
    for forward, inverse, expected in cases:
        actual = forward(x)
        assert actual.dtype == expected.dtype
        assert actual.flags.c_contiguous
        assert abs(actual - expected).max() < tol * abs(expected).max()
        assert abs(inverse(actual) - x).max() < tol


@pytest.mark.parametrize("count", [1, 5])
def test_threaded_mri_operators_match_their_definitions(count, rng, force_multiple_chunks, monkeypatch):
    monkeypatch.setattr("resolvent.operators.transforms.nufft.THREAD_COUNT", 2)
    monkeypatch.setattr("resolvent.operators.transforms.fourier.GRAIN_SIZE", 64)
    coils = sample_complex_normal((count, 67, 134))
    x = sample_complex_normal((67, 134), 1)
    mask = rng.random((67, 134)) < 0.1
    expected = mask * compute_centred_fft(coils * x, (1, 2))
    cartesian = rv.Sense(coils, mask)
    nufft = rv.NUFFT(x.shape, np.argwhere(mask) - [33, 67], coils)
    assert np.allclose(cartesian(x), expected)
    assert np.allclose(nufft(x), expected[:, mask])
    for A in cartesian, pickle.loads(pickle.dumps(nufft)):
        assert np.allclose(A.H(A(x)), cartesian.normal(x))
        assert np.allclose(A.normal(x), cartesian.normal(x))
