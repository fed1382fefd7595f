import contextlib
import os
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import resolvent as rv
from resolvent.backend.cuda import stencils


def compare_under_simulator():
    from numba import cuda

    from resolvent.backend.cuda import stencil_kernels

    # The simulator works on NumPy arrays and does not support external streams.
    cuda.as_cuda_array = lambda tensor, sync: tensor.numpy()
    cuda.external_stream = lambda handle: cuda.stream()
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=0)
    stencils.KERNEL_DEVICES = {"cpu"}
    stencil_kernels._THREADS_PER_BLOCK = 16

    angles = [0.3, 2.0]
    sample_normal = np.random.default_rng(0).normal
    fan = rv.FanBeam((2, 4, 3), angles, 9, 2)
    for A in rv.Radon((3, 4), angles, 5, center=2.2), fan, fan.pixel_driven(), rv.NUFFT(5, sample_normal(size=3)):
        for apply, adjoint in (A, False), (A.H, True):
            x = sample_normal(size=apply.input_shape)
            assert np.allclose(A._apply_on_device(torch.tensor(x), adjoint), apply(x), atol=1e-10), apply
    print(sum(stencils._kernel_validity.values()), "of", len(stencils._kernel_validity), "kernels ran")


def test_cuda_kernels_match_cpu_kernels_under_simulator():
    # Numba reads this variable at import, so the comparison runs in a subprocess.
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert process.stdout == "10 of 10 kernels ran\n", process.stderr


@pytest.mark.parametrize("launch", [lambda *_: None, lambda *_: 1 / 0], ids=["wrong", "raising"])
def test_a_faulty_kernel_is_not_used(launch, simulated, monkeypatch, caplog, rng):
    kernels = types.SimpleNamespace(launch_stencil_kernel=launch, is_available=lambda: True)
    for name, value in (
        ("KERNEL_DEVICES", {simulated.name}),
        ("_kernel_validity", {}),
        ("_import_kernels", lambda: kernels),
    ):
        monkeypatch.setattr(stencils, name, value)
    A = rv.FanBeam((5, 6), [0.3, 2.0], 12)
    x = rng.random((5, 6))
    assert np.allclose(simulated.to_numpy(A(simulated(x))), A(x))
    assert caplog.text.count("A CUDA kernel cannot be used") == 1


@pytest.mark.parametrize("block", [7, 100])
def test_pytorch_fallback_is_independent_of_block_size(block, simulated, monkeypatch, rng):
    monkeypatch.setattr(stencils, "_BLOCK_SIZE", block)
    A = rv.FanBeam((5, 6), [0.3, 2.0, 2.1], 12).pixel_driven()
    x = rng.random((3, 6))
    assert np.allclose(simulated.to_numpy(A.normal(simulated(x))), A.normal(x))


if __name__ == "__main__":
    compare_under_simulator()
