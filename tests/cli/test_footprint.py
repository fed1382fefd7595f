"""Imports and memory use of a command."""

import subprocess
import sys
import tracemalloc

import numpy as np
import PIL.Image


def test_denoise_imports_no_unused_library(tmp_path):
    PIL.Image.fromarray(np.uint8(np.arange(64).reshape(8, 8) ** 2)).save(tmp_path / "in.png")
    command = [sys.executable, "-X", "importtime", "-m", "resolvent", "denoise", "in.png", "-o", "out.png"]
    stderr = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    loaded = {command_line.rpartition("|")[2].strip() for command_line in stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"scipy.optimize", "matplotlib", "pandas", "sklearn", "torch", "dask"}


def test_denoise_peak_memory_is_under_nine_arrays(run_command, rng):
    np.save("in.npy", y := rng.integers(256, size=(500, 600, 3), dtype=np.uint8))
    command = "denoise in.npy -o out.npy --channel-axis 2 --weight 5"
    assert run_command(command)[0] == 0
    tracemalloc.start()
    run_command(command)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9 * 4 * y.size
