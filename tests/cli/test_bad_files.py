"""Every command on corrupt arrays, corrupt files, extreme option values and unwritable directories."""

import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from invalid_inputs import CORRUPTIONS, corrupt_array, is_finite, sample_cases
from networks import build_model, create_perceptron

import resolvent as rv
from resolvent.io.images.chunked_output import write_zarr
from resolvent.io.images.formats import get_format, read_image
from resolvent.io.images.image import Image
from resolvent.jobs import sparsify_job

RNG = np.random.default_rng(0)
IMAGE = np.kron(RNG.random((2, 2)), np.ones((8, 9))) + 0.5 + 0.05 * RNG.standard_normal((16, 18))
KSPACE = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(IMAGE)))
SAMPLES = RNG.standard_normal((20, 10))
TRAIN = "train clean -o out/x.safetensors --method convex --steps 1 --patch 16 --filters 2 --batch 1"
SPARSIFY = (
    "sparsify networks:create_perceptron samples.npy --weights dense.safetensors -o out/x.safetensors --sparsity 0.5"
)
# Each command line, and the file that it reads.
COMMANDS = {
    "denoise": ("denoise in.npy -o out/x.npy", "in.npy"),
    "png": ("denoise in.npy -o out/x.png", "in.npy"),
    "report": ("denoise in.npy -o out/x.npy --report out/r.html", "in.npy"),
    "prior": ("denoise in.npy -o out/x.npy --prior certified", "in.npy"),
    "deblur": ("deblur in.npy --psf psf.npy -o out/x.npy", "psf.npy"),
    "inpaint": ("inpaint in.npy --known mask.npy -o out/x.npy", "mask.npy"),
    "upscale": ("upscale in.npy -o out/x.npy", "in.npy"),
    "ct": ("ct in.npy -o out/x.npy", "in.npy"),
    "angles": ("ct in.npy --angles angles.npy -o out/x.npy", "angles.npy"),
    "mri": ("mri k.npy -o out/x.npy", "k.npy"),
    "tile": ("denoise in.npy -o out/x.h5 --tile 9 --overlap 4", "in.npy"),
    "checkpoint": ("denoise in.npy -o out/x.npy --checkpoint out/run.npz", "in.npy"),
    "fit": ("fit table.npz -o out/x.csv --folds 2", "table.npz"),
    "train": (TRAIN, "clean/a.npy"),
    "sparsify": (SPARSIFY, "samples.npy"),
}
ARRAYS = {
    "in.npy": IMAGE,
    "clean/a.npy": IMAGE,
    "psf.npy": np.ones((3, 3)),
    "mask.npy": 1.0 * (RNG.random(IMAGE.shape) < 0.8),
    "angles.npy": np.arange(16) * 180 / 16,
    "k.npy": KSPACE,
    "samples.npy": SAMPLES,
    "table.npz": SAMPLES[:, :3],
}
SUFFIXES = ".png", ".jpg", ".tif", ".npy", ".npz", ".h5", ".mat", ".fits", ".nii", ".nii.gz"


def save_array(name, array):
    np.savez(name, X=array, y=SAMPLES[:, 0] + SAMPLES[:, 5]) if name.endswith(".npz") else np.save(name, array)


@pytest.fixture(autouse=True)
def create_input_files(run_command, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sparsify_job, "measure_latency", lambda models, batch: rv.nn.measure_latency(models, batch, 0))
    Path("clean").mkdir()
    Path("out").mkdir()
    safetensors.torch.save_file(build_model(create_perceptron).state_dict(), "dense.safetensors")
    for name, array in ARRAYS.items():
        save_array(name, array)


def reject_constant(name):
    raise AssertionError(f"{name} is not JSON")


def run_and_check_outputs(run_command, command_line):
    """Return (status, stderr), after checking that the command prints one error line or writes only finite values."""
    limit = "" if command_line.startswith(("train", "sparsify")) or "--max-iter" in command_line else " --max-iter 30"
    status, stdout, stderr = run_command(f"{command_line}{limit} --json")
    assert status in (0, 2, 3)
    assert not list(Path().rglob("*.part"))
    if status == 2:
        assert f"\n{stderr}".count("\nerror:") == 1
        assert stderr.splitlines()[-1].startswith("error:")
        return status, stderr
    summary = json.loads(stdout, parse_constant=reject_constant)
    assert summary.get("converged", not status) == (not status)
    if (output := Path(summary["output"])).suffix == ".safetensors":
        assert is_finite(list(safetensors.torch.load_file(output).values()))
    elif output.suffix == ".csv":
        assert is_finite(np.loadtxt(output, delimiter=",", skiprows=1, usecols=1))
    else:
        assert is_finite(read_image(output).data)
    return status, stderr


# The corruptions that each command must reject. It must solve all others, with status 0 or 3.
NO_DATA = {"all nan", "empty", "number", "text"}
NON_FINITE = {"nan", "inf"}
OVERFLOW = {"largest", "largest single"}
WRONG_RANK = {"lower rank", "higher rank"}
TOO_SHORT = {"one entry", "one row"}
HUGE = {"huge", "huge single", "spike"}
# A single NaN in an image is a missing measurement, which is valid.
INVALID_IMAGE = NO_DATA | OVERFLOW | {"inf", "subnormal"}
REJECTED_CORRUPTIONS = {
    **dict.fromkeys(["denoise", "report", "upscale", "tile", "checkpoint"], INVALID_IMAGE),
    **dict.fromkeys(["png", "ct"], INVALID_IMAGE | WRONG_RANK | {"complex"}),
    "prior": INVALID_IMAGE | {"lower rank"},
    "deblur": NO_DATA | NON_FINITE | WRONG_RANK | {"zero", "negative", "largest", "complex"},
    "inpaint": NO_DATA | {"zero", "higher rank"},
    "angles": INVALID_IMAGE | NON_FINITE | WRONG_RANK | TOO_SHORT | HUGE | {"complex"},
    "mri": INVALID_IMAGE | {"zero", "lower rank", "huge single"},
    "fit": NO_DATA | NON_FINITE | WRONG_RANK | TOO_SHORT | {"largest", "subnormal", "complex"},
    "train": NO_DATA | NON_FINITE | TOO_SHORT | {"lower rank", "complex"},
    "sparsify": NO_DATA | NON_FINITE | OVERFLOW | HUGE | {"one entry", "lower rank", "complex"},
}


@pytest.mark.parametrize(("command", "corruption"), sample_cases(50, COMMANDS, CORRUPTIONS))
def test_corrupt_array_is_rejected_or_solved(run_command, command, corruption):
    command_line, name = COMMANDS[command]
    save_array(name, corrupt_array(ARRAYS[name], corruption))
    status, _ = run_and_check_outputs(run_command, command_line)
    if corruption in REJECTED_CORRUPTIONS[command]:
        assert status == 2
        assert not list(Path("out").glob("x.*"))
    else:
        assert status in (0, 3)


def corrupt_file(path, corruption):
    content = bytearray(path.read_bytes())
    rng = np.random.default_rng(zlib.crc32(corruption.encode()))
    if corruption.startswith("cut"):
        content = content[: int(float(corruption[4:]) * len(content))]
    else:
        for index in rng.integers(min(len(content), 200) if corruption.startswith("head") else len(content), size=3):
            content[index] ^= 1 << rng.integers(8)
    path.write_bytes(content)


FILE_CORRUPTIONS = "cut 0", "cut 0.01", "cut 0.3", "cut 0.9", "head 1", "head 2", "head 3", "body 1", "body 2"


@pytest.mark.parametrize(("suffix", "corruption"), sample_cases(30, SUFFIXES, FILE_CORRUPTIONS))
def test_corrupt_image_file_is_rejected_or_solved(run_command, suffix, corruption):
    with (path := Path(f"a{suffix}")).open("w+b") as file:
        get_format(path).write(file, Image((150 * IMAGE).astype(np.uint8), "YX"))
    corrupt_file(path, corruption)
    status, stderr = run_and_check_outputs(run_command, f"denoise {path} -o out/x{suffix}")
    assert (status == 2 and str(path) in stderr) or corruption not in FILE_CORRUPTIONS[:3]


# The command that creates a file, that file, and the command that reads it if that differs.
STORED_FILES = {
    "table": (None, "table.npz", COMMANDS["fit"][0]),
    "compressed table": (None, "t.csv.gz", "fit t.csv.gz --target c0 -o out/x.csv --folds 2"),
    "samples": (None, "table.npz", SPARSIFY.replace("samples.npy", "table.npz")),
    "weights": (None, "dense.safetensors", SPARSIFY),
    "denoiser": (None, "d.safetensors", "denoise in.npy -o out/x.npy --prior d.safetensors"),
    "checkpoint": (COMMANDS["checkpoint"][0], "out/run.npz", None),
    **{
        name: (
            "denoise in.npy -o out/x.npy --tile 16,9 --overlap 4 --checkpoint run --tol 1e-2 --max-iter 999",
            f"run/{name}",
            None,
        )
        for name in ("plan.npz", "tile-0-0.npy", "tile-0-0.json")
    },
    "zarr": (None, "a.zarr/zarr.json", "denoise a.zarr -o out/x.npy"),
    "zarr chunk": (None, "a.zarr/c/0/0", "denoise a.zarr -o out/x.npy"),
}


@pytest.mark.parametrize(("kind", "corruption"), sample_cases(25, STORED_FILES, FILE_CORRUPTIONS))
def test_corrupt_stored_file_is_rejected_or_solved(run_command, kind, corruption):
    setup_command, name, read_command = STORED_FILES[kind]
    np.savetxt("t.csv.gz", SAMPLES[:, :3], delimiter=",", header="c0,c1,c2", comments="")
    np.savez_compressed("table.npz", X=SAMPLES, y=SAMPLES[:, 0])
    shutil.copy(Path(rv.nn.__file__).parent / "denoising/shipped/certified.safetensors", "d.safetensors")
    if "zarr" in kind:
        write_zarr(Path("a.zarr"), Image(IMAGE, "YX"))
    if setup_command:
        run_and_check_outputs(run_command, setup_command)
    corrupt_file(Path(name), corruption)
    status, stderr = run_and_check_outputs(run_command, read_command or setup_command)
    assert (status == 2 and Path(name).parts[0] in stderr) or not corruption.startswith("cut")


WRITING_COMMANDS = [
    *(COMMANDS[name][0] for name in ("report", "tile", "checkpoint", "fit", "train", "sparsify")),
    *(f"denoise in.npy -o out/x{suffix}" for suffix in (*SUFFIXES, ".zarr")),
    "denoise in.npy -o out/x.zarr --tile 9 --overlap 4",
]


@pytest.fixture
def call_with_size_limit():
    """Return a function that runs `call(*arguments)` while no file can grow beyond `size` bytes."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def call_with_limit(size, call, *arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            return call(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return call_with_limit


def read_outputs():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:the checkpoint")
@pytest.mark.parametrize("command_line", WRITING_COMMANDS)
def test_full_disk_preserves_existing_outputs(run_command, call_with_size_limit, command_line):
    assert run_and_check_outputs(run_command, command_line)[0] != 2
    before = read_outputs()
    # Some writers ignore a failure in their last block.
    for size in 100, max(len(item) for path, item in before.items() if path.name != "run.npz") - 10:
        status, stderr = call_with_size_limit(size, run_and_check_outputs, run_command, command_line)
        assert status == 2
        assert "cannot write" in stderr
        assert before.items() <= read_outputs().items()


@pytest.mark.parametrize("command_line", [*WRITING_COMMANDS, "denoise clean -o out"])
def test_read_only_directory_is_rejected(run_command, monkeypatch, command_line):
    monkeypatch.setattr(os, "access", lambda path, mode, **_: mode != os.W_OK)
    status, stderr = run_and_check_outputs(run_command, command_line)
    assert status == 2
    assert "permission denied" in stderr
    assert not read_outputs()


def test_pytorch_out_of_memory_is_reported_in_one_line(run_command, monkeypatch):
    monkeypatch.setattr(
        "resolvent.nn.denoising.training.loop._run_training_loop", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "more memory" in run_and_check_outputs(run_command, TRAIN)[1]


LONG_INTEGER = "9" * 25
LARGE_VALUES = {"1e9", "1e300", LONG_INTEGER}
EXTREME_VALUES = "nan", "inf", "-1", "0", "1e-300", "1e9", "1e300", LONG_INTEGER
# The extreme values that each option must accept. It must reject all others.
ACCEPTED_VALUES = {
    "denoise --weight": {"0", "1e9", LONG_INTEGER},
    "denoise --noise": {"0", "1e9", LONG_INTEGER},
    "denoise --background": {"-1", "0", "1e-300", "1e9", LONG_INTEGER},
    "denoise --spacing": {"1e9", LONG_INTEGER},
    "denoise --tol": {"0", "1e-300", *LARGE_VALUES},
    "denoise --tile": LARGE_VALUES,
    "denoise --overlap": {"0", *LARGE_VALUES},
    "denoise --channel-axis": {"-1", "0"},
    "upscale --factor": set(),
    "deblur --psf-origin": set(),
    "ct --center": {"0", "1e-300"},
    "ct --size": set(),
    "ct --flat": {"1e-300", *LARGE_VALUES},
    "ct --bin-width": set(),
    "ct --source-distance": LARGE_VALUES,
    "ct --rows": {"-1", "0"},
    "mri --coil-axis": {"-1", "0"},
    "fit --l1-ratio": {"1e-300"},
    "fit --tol": {"inf", "0", "1e-300", *LARGE_VALUES},
    "fit --folds": set(),
    "fit --seed": {"0"},
    "train --rate": {"1e-300", "1e9"},
    "train --seed": {"0"},
    "train --size": set(),
    "train --batch": set(),
    "sparsify --sparsity": {"0", "1e-300"},
    "sparsify --samples": {LONG_INTEGER},
    "sparsify --batch-size": {LONG_INTEGER},
    "sparsify --size": set(),
}


@pytest.mark.parametrize(("option", "value"), sample_cases(40, ACCEPTED_VALUES, EXTREME_VALUES))
def test_extreme_option_value_is_rejected_or_solved(run_command, option, value):
    command, flag = option.split()
    status, _ = run_and_check_outputs(run_command, f"{COMMANDS[command][0]} {flag} {value}")
    assert status in ((0, 3) if value in ACCEPTED_VALUES[option] else (2,))


def test_infinite_angle_range_is_rejected(run_command):
    assert "--angles must be finite" in run_and_check_outputs(run_command, f"{COMMANDS['ct'][0]} --angles 0:1e999")[1]
