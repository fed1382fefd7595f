import imagecodecs
import numpy as np
import pytest

from resolvent.report.figures import downsample_for_display, render_plane


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_large_plane_is_block_averaged(rng, channel_shape):
    plane = rng.random((4, 3200, *channel_shape), np.float32)
    expected = plane.reshape(2, 2, 1600, 2, *channel_shape).mean(axis=(1, 3))
    assert downsample_for_display(plane) == pytest.approx(expected, abs=1e-6)


def test_display_range_is_mapped_to_grey_levels():
    png = render_plane(np.array([[0.0, 2.0, 3.0, 9.0, np.nan]]), black=1.0, white=6.0)
    assert imagecodecs.png_decode(png).tolist() == [[0, 51, 102, 255, 0]]
