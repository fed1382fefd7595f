import numpy as np
import oracles
import pytest
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import resolvent as rv


@given(st.data(), st.integers(1, 3), st.sampled_from(["periodic", "reflect", "zero", "valid"]))
def test_convolution_matches_scipy(data, ndim, boundary):
    shape = data.draw(st.tuples(*[st.integers(1, 7)] * ndim))
    sizes = data.draw(st.tuples(*[st.integers(1, n if boundary == "valid" else 16) for n in shape]))
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    psf = rng.normal(size=sizes)
    A = rv.Convolution(psf, shape, boundary)
    assert np.allclose(A(x), oracles.convolve_directly(x, psf, boundary))
    y = rng.normal(size=A.output_shape)
    assert np.vdot(A(x), y) == pytest.approx(np.vdot(x, A.H(y)))


def test_reflect_boundary_matches_ndimage(rng):
    x = rng.normal(size=(8, 9))
    psf = rng.normal(size=(4, 3))
    assert np.allclose(rv.Convolution(psf, x.shape, "reflect")(x), scipy.ndimage.convolve(x, psf, mode="reflect"))


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("boundary", ["periodic", "reflect", "zero"])
def test_even_kernel_does_not_shift(array, boundary):
    A = rv.Convolution([0.1, 0.2, 0.3, 0.4], 8, boundary)
    assert np.allclose(A @ array(np.eye(8)[4]), [0, 0, 0.1, 0.2, 0.3, 0.4, 0, 0])


def test_norm_of_a_box_kernel_is_its_sum():
    assert rv.Convolution(np.ones((3, 3)), (8, 8)).norm() == pytest.approx(9)
