import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st

import resolvent as rv
from resolvent.backend.arrays import sample_normal_like


def sample_complex_normal(shape, seed=0):
    return sample_normal_like(shape, np.zeros(1, complex), seed)


@given(st.data(), st.integers(1, 3), st.sampled_from(["periodic", "reflect", "zero", "valid"]))
def test_downsampling_matches_scipy(data, ndim, boundary):
    factors, sizes = (data.draw(st.tuples(*[st.integers(1, 4)] * ndim)) for _ in "fk")
    x, psf = sample_complex_normal(tuple(5 + f for f in factors)).real, sample_complex_normal(sizes, 1).real
    expected = oracles.convolve_directly(x, psf, boundary)[tuple(slice(None, None, f) for f in factors)]
    assert np.allclose(rv.Downsample(x.shape, factors, psf, boundary)(x), expected)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_downsampling_without_a_psf_averages_blocks(factor, rng):
    x = rng.normal(size=(12, 24))
    assert np.allclose(rv.Downsample(x.shape, factor)(x), x.reshape(-1, factor, 24 // factor, factor).mean((1, 3)))
