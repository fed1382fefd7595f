"""Images, PSFs and masks as the options name them."""

import numpy as np
import tifffile
from sample_images import GREY, load_image, save_image

import resolvent as rv


def test_time_frames_are_restored_independently(run_command):
    tifffile.imwrite("in.tif", np.stack([GREY, 255 - GREY]), imagej=True, metadata={"axes": "TYX"})
    assert run_command("deblur in.tif --psf gaussian:1 -o out.npy --weight 5")[0] == 0
    assert abs(np.load("out.npy")[0] - rv.deblur(GREY, rv.gaussian_psf(1), weight=5).x).mean() < 0.1


def test_grey_rgb_and_padded_psf_files_are_equivalent(run_command):
    save_image("in.tif", GREY.astype(np.float32))
    psf = np.uint8([[0, 40, 0, 9], [30, 255, 70, 0]])
    save_image("grey.png", psf)
    save_image("rgb.png", np.dstack([psf] * 3))
    save_image("wide.npy", np.pad(psf / 7, [(23, 23), (26, 26)]))
    for name in "grey.png", "rgb.png", "wide.npy":
        assert run_command(f"deblur in.tif --psf {name} -o out.tif --weight 1")[0] == 0
        assert np.allclose(load_image("out.tif"), rv.deblur(GREY, psf, weight=1).x, atol=1e-2)
