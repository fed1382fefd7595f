"""The centre of rotation and the stripes of a sinogram."""

import numpy as np
import pytest

import resolvent as rv
from resolvent.imaging.ct.center_of_rotation import find_center
from resolvent.imaging.ct.preprocessing import estimate_stripes
from resolvent.imaging.phantom import SHEPP_LOGAN_ELLIPSES, project_ellipses

SMALL_PHANTOM = [(value, *(0.7 * size for size in sizes), degrees) for value, *sizes, degrees in SHEPP_LOGAN_ELLIPSES]
LARGE_PHANTOM = [(value, *(1.7 * size for size in sizes), degrees) for value, *sizes, degrees in SHEPP_LOGAN_ELLIPSES]


def make_angles(count, angular_range=np.pi):
    return np.arange(count) * angular_range / count


@pytest.mark.parametrize(
    ("A", "shapes"),
    [
        (rv.Radon((128, 128), make_angles(180), center=70.3), SMALL_PHANTOM),
        (rv.Radon((128, 128), make_angles(16), center=55.6), SMALL_PHANTOM),
        (rv.Radon((128, 128), make_angles(40), center=64.0), SHEPP_LOGAN_ELLIPSES),
        (rv.Radon((128, 128), make_angles(180), center=60.4), LARGE_PHANTOM),
        (rv.Radon((128, 128), make_angles(121, 2 * np.pi), center=20.7), SHEPP_LOGAN_ELLIPSES),
        (rv.FanBeam((128, 128), make_angles(120, 2 * np.pi), 200, center=68.2), SHEPP_LOGAN_ELLIPSES),
        (rv.FanBeam((128, 128), make_angles(120, 1.3 * np.pi), 200, center=59.9), SMALL_PHANTOM),
    ],
    ids=["dense", "sparse", "half a bin", "truncated", "offset", "fan", "short fan"],
)
def test_center_of_rotation_is_estimated(A, shapes, rng):
    y = project_ellipses(A, shapes) + 0.2 * rng.normal(size=A.output_shape)
    assert find_center(y, A.angles, A.inverse_source_distance)[0] == pytest.approx(A.center, abs=0.3)


def test_stripes_are_detected_but_centred_cylinder_is_kept(rng):
    A = rv.Radon((256, 256), make_angles(90))
    offsets = 0.3 * rng.normal(size=256)
    offsets[[40, 170]] = 9, -6
    y = project_ellipses(A, [(1, 0.8, 0.8, 0, 0, 0), *SMALL_PHANTOM[2:]])
    estimate = estimate_stripes(y + offsets)[0]
    assert list(np.flatnonzero(np.isnan(estimate))) == [40, 170]
    assert np.nanstd(estimate - offsets) < 0.2
    assert abs(estimate_stripes(y)).max() < 1e-3 * y.max()
