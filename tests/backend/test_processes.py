"""Solves in threads and child processes, the kernel cache, and the modules that an import loads."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import resolvent as rv


def restore_image(seed):
    y = np.random.default_rng(seed).random((300, 400), np.float32)
    return rv.denoise(y, weight=0.1).x + rv.deblur(y, rv.gaussian_psf(1), weight=0.01, tol=1e-2).x


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=200)


def test_concurrent_solves_match_serial():
    expected = list(map(restore_image, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(restore_image, range(4)), expected))


@pytest.mark.parametrize("start_method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_child_process_matches_parent(start_method):
    y = np.random.default_rng(0).random((400, 400), np.float32)
    expected = rv.deblur(y, rv.gaussian_psf(1), weight=0.01, tol=1e-2)
    torch.ones(500, 500).matmul(torch.ones(500, 500))
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        actual = pool.apply_async(rv.deblur, (y, rv.gaussian_psf(1)), {"weight": 0.01, "tol": 1e-2}).get(120)
    assert np.array_equal(actual.x, expected.x)


def test_second_process_loads_kernels_from_cache():
    code = """
import numpy as np, resolvent as rv
from numba.core import event
y = np.random.default_rng(0).random((90, 100), np.float32)
with event.install_recorder("numba:compile") as compilations:
    rv.denoise(y), rv.deblur(y, rv.gaussian_psf(1))
print(len(compilations.buffer))
"""
    run_python(code)
    assert run_python(code).stdout.strip() == "0"


def test_import_defers_large_dependencies():
    loaded = run_python("import sys, resolvent, resolvent.cli.app; print(*sys.modules)").stdout.split()
    assert not {"numba", "torch", "scipy", "matplotlib"} & set(loaded)
