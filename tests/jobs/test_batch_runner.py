"""Batches of input files."""

import json
from pathlib import Path

import PIL.Image
import skimage.data
import tifffile

RGB = skimage.data.astronaut()[80:112, 190:226]


def test_invalid_file_does_not_stop_batch(run_command):
    Path("in").mkdir()
    Path("in/notes.txt").write_text("no image")
    Path("in/2.png").write_text("broken")
    PIL.Image.fromarray(RGB).save("in/1.png")
    PIL.Image.fromarray(RGB).save("in/10.JPG")
    status, stdout, stderr = run_command("denoise in -o out --weight 3 --json --report r.html")
    assert status == 2
    assert stderr.count("\n") == 1
    assert "2.png" in stderr
    assert [("error" in json.loads(command_line)) for command_line in stdout.splitlines()] == [False, True, False]
    assert {path.name for path in Path("out").iterdir()} == {"1.png", "10.JPG"}
    assert Path("r.html").read_text().count("<h1>") == 2


def test_batch_overwrites_neither_inputs_nor_earlier_outputs(run_command):
    PIL.Image.fromarray(RGB).save("a.png")
    PIL.Image.fromarray(RGB[:9]).save("a.jpg")
    before = Path("a.png").read_bytes()
    status, _, stderr = run_command("denoise a.png a.jpg -o out --suffix tif --weight 3")
    assert status == 2
    assert "another input" in stderr
    assert tifffile.imread("out/a.tif").shape == RGB.shape
    assert run_command("denoise a.jpg a.png -o . --suffix .png --weight 3")[2].count("also an input") == 2
    assert Path("a.png").read_bytes() == before
    assert "need a directory" in run_command("denoise a.png a.jpg -o b.png")[2]
    assert run_command("deblur a.png a.jpg -o out --psf gaussian:1 --max-iter 2")[0] == 3
