"""PNG, JPEG, TIFF and .npy files, through the commands that read and write them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pytest
import tifffile
from sample_images import GREY, RGB, load_image, save_image

import resolvent as rv
from resolvent.io.images.tiff import _raise_on_logged_corruption


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        *(
            (suffix, data)
            for suffix in ("PNG", "tif")
            for data in (GREY, RGB, GREY * np.uint16(200), RGB * np.uint16(200))
        ),
        ("tiff", GREY / np.float32(255)),
        ("npy", GREY.astype(">f8")),
        ("npy", GREY.astype(np.int16) - 100),
    ],
)
def test_output_preserves_dtype_and_units(run_command, suffix, data):
    save_image(f"in.{suffix}", data)
    status, stdout, _ = run_command(f"denoise in.{suffix} -o out.{suffix} --json")
    summary = json.loads(stdout)
    expected = rv.denoise(data, channel_axis=-1 if data.ndim == 3 else None)
    written = load_image(f"out.{suffix}")
    assert status == 0
    assert summary["weight"] == pytest.approx(expected.weight)
    assert summary["converged"]
    assert written.dtype == data.dtype.newbyteorder("=")
    assert np.allclose(written, expected.x, atol=0.501 if data.dtype.kind in "iu" else 1e-6)


def test_jpeg_orientation_is_applied_and_metadata_preserved(run_command):
    exif = PIL.Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Maker"})
    PIL.Image.fromarray(RGB).save("in.jpg", exif=exif, quality=98, dpi=(300, 300))
    for name in "out.jpeg", "out.png":
        assert run_command(f"denoise in.jpg -o {name} --weight 1")[0] == 0
        with PIL.Image.open(name) as pillow_image:
            assert dict(pillow_image.getexif()) == {0x010F: "Maker"}
            assert round(pillow_image.info["dpi"][0]) == 300
            assert abs(np.asarray(pillow_image) - np.rot90(RGB, -1).astype(float)).mean() < 4


@pytest.mark.parametrize("output", ["out.png", "out.tif"])
@pytest.mark.parametrize("colours", [GREY, RGB])
def test_alpha_is_preserved(run_command, colours, output):
    save_image("in.png", np.dstack([colours, GREY[::-1]]))
    assert run_command(f"denoise in.png -o {output} --weight 9")[0] == 0
    assert run_command(f"denoise {output} -o again.png --weight 0")[0] == 0
    assert np.array_equal(load_image("again.png")[..., -1], GREY[::-1])


def test_palette_is_expanded_and_text_preserved(run_command):
    text = PIL.PngImagePlugin.PngInfo()
    text.add_text("Title", "Ångström")
    pillow_image = PIL.Image.fromarray(RGB).quantize(64)
    pillow_image.save("in.png", pnginfo=text)
    assert run_command("denoise in.png -o out.png --weight 0")[0] == 0
    with PIL.Image.open("out.png") as written:
        assert np.array_equal(written, pillow_image.convert("RGB"))
        assert written.text == {"Title": "Ångström"}


@pytest.mark.parametrize("variant", ["imagej", "ome"])
def test_tiff_axes_and_voxel_sizes_are_read_and_preserved(run_command, rng, variant):
    volume = rng.integers(0, 1000, (3, 2, 20, 24), np.uint16)
    sizes = (
        {"spacing": 0.4, "unit": "um"}
        if variant == "imagej"
        else {f"PhysicalSize{a}": 0.1 for a in "XY"} | {"PhysicalSizeZ": 0.4}
    )
    tifffile.imwrite("in.tif", volume, resolution=(10, 10), metadata={"axes": "ZCYX"} | sizes, **{variant: True})
    assert run_command("denoise in.tif -o out.tif --weight 100 --report r.html")[0] == 0
    with tifffile.TiffFile("out.tif") as file:
        assert np.allclose(
            file.asarray(), rv.denoise(volume, weight=100, channel_axis=1, spacing=(4, 1, 1)).x, atol=0.51
        )
        assert file.series[0].axes == "ZCYX"
        assert file.pages[0].resolution == (10, 10)
        assert (
            file.imagej_metadata["spacing"] == 0.4
            if variant == "imagej"
            else 'PhysicalSizeZ="0.4"' in file.ome_metadata
        )


def test_overflow_is_stored_as_float_or_reported(run_command):
    star = np.pad(rv.gaussian_psf(1.5), 10)
    save_image("in.png", np.uint8(250 * star / star.max()))
    assert "stored as float32" in run_command("deblur in.png --psf GAUSSIAN:1.5 -o out.tif --weight 0.1")[2]
    assert load_image("out.tif").max() > 1000
    assert "clipped" in run_command("deblur in.png --psf gaussian:1.5 -o out.png --weight 0.1")[2]
    assert load_image("out.png").max() == 255


def test_floats_are_mapped_to_grey_levels_with_a_note(run_command):
    save_image("in.npy", GREY / 255)
    assert "1 as white" in run_command("denoise in.npy -o out.png --weight 0")[2]
    assert np.array_equal(load_image("out.png"), GREY * np.uint16(257))


@pytest.mark.parametrize("name", ["in.png", "in.jpg", "in.npy", "in.tif", "plain.tif", "imagej.tif"])
@pytest.mark.parametrize("fraction", [0.001, 0.05, 0.3, 0.5, 0.9])
def test_truncated_files_are_rejected(run_command, tmp_path, name, fraction):
    stack = np.stack([GREY] * 6)
    if name in ("plain.tif", "imagej.tif"):
        tifffile.imwrite(name, stack, imagej=name == "imagej.tif", metadata=None if name == "plain.tif" else {})
    else:
        save_image(name, stack if name == "in.tif" else GREY)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(fraction * len(content)) + 1])
    status, _, stderr = run_command(f"denoise {name} -o out.tif")
    assert (status, stderr.count("\n")) == (2, 1)
    assert name in stderr
    assert not (tmp_path / "out.tif").exists()


def test_tiff_corruption_is_attributed_to_its_own_thread():
    with _raise_on_logged_corruption(), ThreadPoolExecutor(1) as pool:

        def log_corruption():
            with _raise_on_logged_corruption():
                tifffile.logger().error("invalid page offset")

        assert "damaged" in str(pool.submit(log_corruption).exception())


def test_pillow_pixel_limit_is_bypassed_and_left_set(run_command, monkeypatch):
    save_image("in.png", GREY)
    assert PIL.Image.MAX_IMAGE_PIXELS
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    assert run_command("denoise in.png -o out.png --weight 1")[0] == 0
