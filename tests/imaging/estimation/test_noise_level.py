"""Estimation of the noise level."""

import numpy as np
import pytest
import scipy.ndimage

import resolvent as rv
from resolvent.imaging.phantom import ellipses


@pytest.fixture
def texture(rng):
    """An image with fine texture in every 8 x 8 block, and small constant regions."""
    grain = scipy.ndimage.gaussian_filter(rng.normal(size=(90, 90)), 0.5)
    return 0.5 + 0.1 * grain * np.kron(rng.random((18, 18)) > 0.15, np.ones((5, 5)))


def test_fine_texture_is_not_estimated_as_noise(texture, rng):
    y = texture + 0.005 * rng.normal(size=texture.shape)
    assert np.linalg.norm(rv.denoise(y).x - texture) < 1.03 * np.linalg.norm(y - texture)


def test_noise_free_mask_is_ignored(rng):
    grain = 0.1 * scipy.ndimage.gaussian_filter(rng.normal(size=(200, 200)), 0.6)
    disc = np.hypot(*np.indices(grain.shape) - 99.5) < 90
    assert rv.estimate_noise(grain * disc) == pytest.approx(rv.estimate_noise(grain), rel=0.2)


@pytest.mark.parametrize("shape", [(3000,), (120, 130), (20, 30, 40)])
def test_white_noise_estimate_in_one_to_three_dimensions(rng, shape):
    ramp = np.indices(shape).sum(axis=0) // 60
    assert rv.estimate_noise(ramp + 0.1 * rng.normal(size=shape)) == pytest.approx(0.1, rel=0.12)


def test_photon_noise_is_averaged(rng):
    rate = np.linspace(5, 500, 200) + np.zeros((200, 1))
    assert rv.estimate_noise(rng.poisson(rate)) == pytest.approx(np.sqrt(rate.mean()), rel=0.15)


@pytest.mark.parametrize("known_fraction", [0.2, 0.6])
def test_noise_estimate_with_missing_pixels(known_fraction, rng):
    y = ellipses(128) + 0.05 * rng.normal(size=(128, 128))
    assert rv.estimate_noise(np.where(rng.random(y.shape) < known_fraction, y, np.nan)) == pytest.approx(0.05, rel=0.2)
