import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st

import resolvent as rv
from resolvent.backend.arrays import sample_normal_like

shapes = st.lists(st.integers(1, 21), min_size=1, max_size=3).map(tuple)


def sample_complex_normal(shape, seed=0):
    return sample_normal_like(shape, np.zeros(1, complex), seed)


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize("name", ["haar", "db2", "db3", "sym8", "coif1", "bior2.2"])
def test_wavelets_match_pywavelets(name, rng, force_multiple_chunks):
    x = rng.normal(size=(32, 48))
    expected = pywt.coeffs_to_array(pywt.wavedecn(x, name, "periodization", level=3))[0]
    assert np.allclose(rv.Wavelet(x.shape, name, 3)(x), expected)
    bands = pywt.swtn(x, name, 2, trim_approx=True)
    energies = [np.sum(bands[0] ** 2) / 16, *(np.sum(b**2) / 4**j for j in (2, 1) for b in bands[3 - j].values())]
    assert np.allclose(np.sum(rv.UndecimatedWavelet(x.shape, name, 2)(x) ** 2, axis=(1, 2)), energies)


@given(shapes, st.sampled_from(["haar", "db2", "sym8"]), st.sampled_from([rv.Wavelet, rv.UndecimatedWavelet]))
def test_wavelets_are_tight_at_any_size_and_a_constant_has_no_details(shape, name, kind):
    W = kind(shape, name, max(1, int(np.log2(max(shape)))))
    x = sample_complex_normal(shape)
    original = x.copy()
    assert np.allclose(W.H(W(x)), x, atol=1e-10)
    assert np.array_equal(x, original)
    assert np.allclose(W(np.ones(shape))[W.details], 0, atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "axes", "name", "levels"),
    [
        ((5003,), None, "sym8", 5),
        ((67, 71), None, "db2", 6),
        ((3, 40, 41), None, "sym4", 3),
        ((70, 3, 33), [0], "bior2.2", 2),
    ],
)
@pytest.mark.parametrize("factor", [1, 1 + 2j])
def test_undecimated_direct_summation_matches_fft(shape, axes, name, levels, factor, rng, force_multiple_chunks):
    W = rv.UndecimatedWavelet(shape, name, levels, axes)
    for apply, size in (W, W.input_shape), (W.H, W.output_shape):
        x = factor * rng.standard_normal(size)
        assert np.allclose(apply(x), apply(torch.tensor(x, requires_grad=True)).detach(), atol=1e-11)
