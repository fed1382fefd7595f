"""Inputs of `resolvent inpaint` and `resolvent upscale`."""

import numpy as np
import PIL.Image
import skimage.data

import resolvent as rv

RGB = skimage.data.astronaut()[80:112, 190:226]


def load_png(name):
    return np.asarray(PIL.Image.open(name))


def test_inpaint_accepts_either_mask_or_alpha(run_command, rng):
    known = rng.random(RGB.shape[:2]) < 0.7
    PIL.Image.fromarray(RGB * known[..., None]).save("in.png")
    np.save("known.npy", known)
    PIL.Image.fromarray(~known).save("holes.png")
    PIL.Image.fromarray(np.dstack([RGB, 255 * np.uint8(known)])).save("clear.png")
    expected = rv.inpaint(RGB, known, channel_axis=-1, weight=1).x
    for source in "in.png --known known.npy", "in.png --missing holes.png", "clear.png":
        assert run_command(f"inpaint {source} -o out.png --weight 1")[0] == 0
        assert np.allclose(load_png("out.png"), expected, atol=0.51)
    assert "nothing is marked" in run_command("inpaint in.png -o out.png")[2]


def test_upscale_preserves_alpha_and_physical_size(run_command):
    PIL.Image.fromarray(np.dstack([RGB, RGB[..., 0]])).save("in.png", dpi=(100, 100))
    assert run_command("upscale in.png -o out.png --factor 3 --psf gaussian:1 --weight 2 --report r.html")[0] == 0
    expected = rv.upscale(RGB, 3, rv.gaussian_psf(1), channel_axis=-1, weight=2).x.clip(0, 255)
    assert np.allclose(load_png("out.png")[..., :3], expected, atol=0.51)
    assert np.array_equal(load_png("out.png")[::3, ::3, 3], RGB[..., 0])
    assert round(PIL.Image.open("out.png").info["dpi"][0]) == 300
