"""Exit statuses, messages and reports of the imaging commands and the demo."""

import os
import pty
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import skimage.data
import tifffile
from sample_images import GREY, RGB, load_image, save_image


def test_unconverged_result_is_written_with_status_3(run_command):
    save_image("in.png", GREY)
    status, _, stderr = run_command("deblur in.png --psf motion:7,20 -o out.png --max-iter 2")
    assert status == 3
    assert "Not converged" in stderr
    assert load_image("out.png").shape == GREY.shape


def test_report_is_self_contained_and_escapes_names(run_command, tmp_path):
    save_image("<b>in.png", RGB)
    assert run_command("deblur <b>in.png --psf motion:5 -o out.png --report r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 4
    assert "<b>" not in page
    assert "&lt;b&gt;in.png" in page
    assert "global minimum" in page


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("denoise in.png -o in.png", "also an input"),
        ("denoise in.png -o link.png", "also an input"),
        ("denoise in.png -o out.png --report in.png", "also an input"),
        ("denoise in.png -o out.png --report out.png", "another output"),
        ("deblur in.png --psf zero.npy -o zero.npy", "also an input"),
        ("deblur in.png --psf zero.npy -o out.png", "all zero"),
        ("deblur in.png --psf volume.npy -o out.png", "only 2 spatial axes"),
        ("deblur in.png --psf gaussian:wide -o out.png", "gaussian:WIDTH"),
        ("deblur in.png --psf gaussian:1e9 -o out.png", "limit"),
        ("deblur in.png --psf motion:-3 -o out.png", "length"),
        ("deblur in.png --psf blurry -o out.png", "must be a file"),
        ("deblur in.png -o out.png", "--psf"),
        ("denoise infinite.npy -o out.npy", "infinity"),
        ("denoise empty.png -o out.png", "is empty"),
        ("denoise nothing.npy -o out.npy", "contains no image"),
        ("denoise pickled.npy -o out.npy", "Python objects"),
        ("denoise huge.tif -o out.tif", "limit"),
        ("denoise absent.png -o out.png", "does not exist"),
        ("denoise in.png -o nowhere/out.png", "does not exist"),
        ("denoise in.png -o out.gif", "suffix"),
        ("denoise volume.npy -o out.png", "use .tif or .npy"),
        ("denoise colour.npy -o out.npy", "--channel-axis -1"),
        ("denoise in.png -o out.png --channel-axis 5", "--channel-axis"),
        ("denoise in.png -o out.png --weight nan", "weight"),
        ("denoise in.png -o out.png --weight heavy", "--weight"),
    ],
)
def test_invalid_input_is_rejected_in_one_line_without_writing(run_command, tmp_path, command_line, message):
    arrays = {"zero": np.zeros((3, 3)), "volume": np.ones((5, 6, 7)), "infinite": np.array([[1, np.inf]])}
    for name, array in (arrays | {"nothing": np.zeros((0, 4)), "colour": RGB, "pickled": np.array([{}])}).items():
        np.save(name, array)
    save_image("in.png", GREY)
    save_image("huge.tif", GREY)
    (tmp_path / "empty.png").touch()
    os.link("in.png", "link.png")
    with tifffile.TiffFile("huge.tif", mode="r+b") as file:
        for tag in "ImageWidth", "ImageLength", "RowsPerStrip":
            file.pages[0].tags[tag].overwrite(60_000)
        file.pages[0].tags["ImageDescription"].overwrite("")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, stdout, stderr = run_command(command_line)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_failed_write_preserves_existing_output(run_command, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    save_image("in.png", GREY)
    (tmp_path / "out.png").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert run_command("denoise in.png -o out.png")[0] == 2
    assert (tmp_path / "out.png").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_progress_bar_is_shown_on_a_terminal(run_command):
    save_image("in.png", GREY)
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "resolvent", "denoise", "in.png", "-o", "out.png"]
    subprocess.run(command, stderr=slave_fd, check=True, timeout=200, env=os.environ | {"TERM": "xterm"})
    assert b"chambolle-pock" in os.read(master_fd, 10_000)


def test_demo_writes_images_and_report(run_command, tmp_path):
    status, stdout, _ = run_command("demo")
    assert status == 0
    assert stdout.count("global minimum") == 3
    assert "synthetic" in stdout
    assert len(list((tmp_path / "demo").glob("*.png"))) == 6
    assert (tmp_path / "demo" / "report.html").exists()


@pytest.mark.parametrize("weight", [175, 1000])
def test_flat_solution_converges_despite_oscillating_gap(run_command, rng, weight):
    corner = skimage.data.coffee()[:64, :64].mean(-1) + 12.75 * rng.standard_normal((64, 64), np.float32)
    save_image("in.png", np.uint8(np.rint(corner.clip(0))))
    assert run_command(f"denoise in.png -o out.png --weight {weight}")[0] == 0
    assert np.ptp(imagecodecs.imread("out.png")) <= 1
