import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import resolvent as rv

MODES = {"periodic": "wrap", "reflect": "reflect", "zero": "constant"}
SHAPES = [
    ((1100,), (4,)),
    ((37, 41), (3, 4)),
    ((3, 400), (5, 2)),
    ((31, 29, 3), (2, 5, 1)),
    ((2, 31, 29), (1, 3, 3)),
    ((11, 12, 13), (3, 2, 3)),
    ((40, 41), (1, 1)),
    ((101, 103), (9, 10)),
    ((101, 103), (14, 15)),
    ((5, 4200), (2, 7)),
    ((9, 8, 70), (3, 4, 1)),
    ((20, 70), (3, 1)),
    ((300, 5), (1, 17)),
]


@pytest.mark.parametrize("boundary", [*MODES, "valid"])
@pytest.mark.parametrize(("shape", "size"), SHAPES)
def test_direct_summation_and_padded_fft_match_scipy(shape, size, boundary, rng, force_multiple_chunks):
    if boundary == "valid":
        size = tuple(map(min, shape, size))
    x = rng.standard_normal(shape)
    psf = rng.standard_normal(size) * (rng.random(size) < 0.9)
    A = rv.Convolution(psf, shape, boundary)
    valid = boundary == "valid"
    expected = scipy.signal.convolve(x, psf, "valid") if valid else scipy.ndimage.convolve(x, psf, mode=MODES[boundary])
    assert abs(A(x) - expected).max() < 1e-11
    assert (single := A(x.astype(np.float32))).dtype == np.float32
    assert abs(single - expected).max() < 1e-4
    assert abs(A((1 + 2j) * np.asfortranarray(x)) - (1 + 2j) * expected).max() < 1e-11
    y = rng.standard_normal(A.output_shape)
    assert np.vdot(A(x), y) == pytest.approx(np.vdot(x, A.H(y)))


def test_a_symmetric_kernel_with_reflection_is_its_own_adjoint(rng):
    A = rv.Convolution(rv.gaussian_psf(1.0), (3, 400), "reflect")
    rv.testing.check_adjoint(A)
