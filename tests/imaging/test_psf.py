"""Point-spread functions."""

import numpy as np
import pytest

import resolvent as rv
from resolvent.imaging.psf import prepare_psf

PSF = rv.motion_psf(9, 30)


def test_even_sized_psf_causes_no_shift():
    y = np.array([0, 0, 0.1, 0.2, 0.3, 0.4, 0, 0])
    assert np.allclose(rv.deblur(y, [1, 2, 3, 4], boundary="periodic", weight=0).x, np.eye(8)[4], atol=1e-4)


def test_psf_orientation_trimming_and_origin():
    streak = rv.motion_psf(9, 45)
    assert streak[0, -2:].sum() > 0 == streak[0, 0]
    assert np.allclose(rv.motion_psf(5), np.ones((1, 5)) / 5)
    assert np.allclose(prepare_psf(np.pad(7 * PSF, 10)), PSF)
    shifted = prepare_psf(rv.gaussian_psf(2, 1), origin=[6.6])
    assert shifted @ (np.arange(len(shifted)) - len(shifted) // 2) == pytest.approx(1.4, abs=1e-3)
