"""Complete solves on tensors, on the CPU, on the simulated device and on CUDA where it is available."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch

import resolvent as rv
from resolvent.imaging.estimation.weight_selection import WEIGHT_SEARCH_CONFIGS
from resolvent.imaging.phantom import ellipses, ring_of_coils

RNG = np.random.default_rng(4)
SHAPE = (34, 34)
NOISY = ellipses(34).astype(float) + 0.05 * RNG.normal(size=SHAPE)
MASK = RNG.normal(size=SHAPE) > -0.5
TALL = RNG.normal(size=(30, 12))
WIDE = RNG.normal(size=(20, 120))
SPARSE = scipy.sparse.csr_array(TALL * (TALL > 0))
SIGNAL = RNG.normal(size=30)
PSF = rv.motion_psf(3, 30)
ANGLES = np.arange(12) * np.pi / 12
FAN_BEAM = rv.FanBeam(SHAPE, 2 * ANGLES, 60)
NUFFT = rv.NUFFT((12, 12), 3 * RNG.normal(size=(150, 2)))
COIL_MAPS = ring_of_coils(34, 2)
KSPACE = rv.Sense(COIL_MAPS)(NOISY)
# Each case is a function of the data that returns a `Result`, and the data.
CASES = {
    "denoise": (lambda y: rv.denoise(y, weight=0.05), NOISY),
    "channels": (lambda y: rv.denoise(y, weight=0.05, channel_axis=-1), NOISY.reshape(34, 17, 2)),
    "poisson": (lambda y: rv.denoise(y, weight=0.3, loss="poisson"), np.round(20 * abs(NOISY))),
    "wavelet prior": (lambda y: rv.deblur(y, PSF, weight=0.03, prior="wavelet", boundary="periodic"), NOISY),
    "deblur": (lambda y: rv.deblur(y, PSF, weight=0.03), abs(NOISY)),
    "reflect": (lambda y: rv.deblur(y, PSF, weight=0.03, boundary="reflect"), NOISY),
    "inpaint": (lambda y: rv.inpaint(y, MASK, weight=0.05), NOISY),
    "upscale": (lambda y: rv.upscale(y, 2, weight=0.03), NOISY[::2, ::2]),
    "ct": (lambda y: rv.ct(y, ANGLES, 16.5, weight=1.0), rv.Radon(SHAPE, ANGLES)(NOISY)),
    "fan beam": (lambda y: rv.ct(y, 2 * ANGLES, 16.5, source_distance=60, weight=1.0, wide=False), FAN_BEAM(NOISY)),
    "mri": (lambda y: rv.mri(y, MASK[0], COIL_MAPS, weight=0.03), KSPACE),
    "wavelet mri": (lambda y: rv.mri(y, MASK[0], COIL_MAPS, weight=0.03, prior="wavelet"), KSPACE),
    "invex": (lambda y: rv.denoise(y, weight=0.02, prior="invex-tv", tol=1e-3), NOISY),
    "nufft": (lambda y: rv.solve(rv.SquaredL2(y) @ NUFFT + rv.L1(), tol=1e-4), NUFFT(NOISY[::3, ::3] * 9)),
    "lasso": (lambda y: rv.solve(rv.SquaredL2(y) @ WIDE + 2 * rv.L1(), tol=1e-4), SIGNAL[:20]),
    "sparse matrix": (lambda y: rv.solve(rv.L1(y) @ SPARSE + rv.SquaredL2(), tol=1e-4), SIGNAL),
    "1d tv": (lambda y: rv.solve(rv.SquaredL2(y) + 0.5 * rv.TV1D(), tol=1e-4), SIGNAL),
    "monotone fista": (lambda y: rv.solve(rv.Cauchy(y, 3) @ TALL + 0.1 * rv.L1(), tol=1e-5), SIGNAL),
    "inertia": (lambda y: rv.solve(rv.Huber(y) @ TALL + rv.TV(), acceleration="inertia", tol=1e-4), SIGNAL),
    "anderson": (lambda y: rv.solve(rv.L1(y) @ TALL, acceleration="anderson", tol=1e-4), SIGNAL),
    "tikhonov": (lambda y: rv.tikhonov(rv.Radon(SHAPE, 2 * ANGLES), y, 20.0, tol=1e-6), FAN_BEAM(NOISY)),
    "unmatched adjoint": (
        lambda y: rv.solve(
            rv.SquaredL2(y) @ rv.as_operator(TALL).with_adjoint(TALL.T + 0.05) + 0.1 * rv.L1(), tol=1e-5
        ),
        SIGNAL,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_result_matches_numpy_without_host_transfers(name, device, host_transfers, caplog):
    solve_case, y = CASES[name]
    expected = solve_case(y)
    result = solve_case(device(y))
    assert result.objective == pytest.approx(expected.objective, rel=2e-3 if name == "invex" else 2e-4)
    assert np.linalg.norm(device.to_numpy(result.x) - expected.x) < 0.03 * np.linalg.norm(expected.x)
    assert not host_transfers
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    if device.name != "cpu":
        # A convergence check synchronises with the host, so checks are at least 8 steps apart.
        assert min(np.diff(result.history.iteration), default=8) >= 8


@pytest.mark.parametrize(
    ("run_task", "y"),
    [
        (lambda y: rv.denoise(y, tol=0.1), NOISY),
        (lambda y: rv.ct(y, ANGLES, wide=False, tol=0.1), rv.Radon((12, 12), ANGLES)(NOISY[::3, ::3])),
    ],
    ids=["denoise", "ct"],
)
def test_selected_weight_matches_numpy(run_task, y, device, monkeypatch):
    short_search = replace(WEIGHT_SEARCH_CONFIGS["projected"], powers=(-1, 1), steps=5)
    monkeypatch.setitem(WEIGHT_SEARCH_CONFIGS, "projected", short_search)
    y = y.astype(np.float32)
    expected = run_task(y)
    result = run_task(device(y))
    assert result.weight == pytest.approx(expected.weight, rel=0.25)
    assert result.x.dtype == torch.float32


def run_deconvolution(y, method, **options):
    """Return the result of 60 steps on a sparse deconvolution problem."""
    problem = rv.SquaredL2(y) @ rv.Convolution(PSF, (8, 8)) + 0.01 * rv.L1()
    with pytest.warns(rv.ConvergenceWarning):
        return rv.solve(problem, method=method, tol=0, max_iter=60, **options)


@pytest.mark.parametrize(
    ("method", "options"),
    [("fista", {}), (rv.ADMM(0.1), {}), (rv.ADMM(0.1), {"acceleration": "inertia"}), (rv.CondatVu(0.5), {})],
)
def test_graph_replay_matches_eager_execution(method, options, device, monkeypatch):
    replayed = run_deconvolution(device(NOISY[:8, :8]), method, **options)
    monkeypatch.setenv("RESOLVENT_CUDA", "plain")
    eager = run_deconvolution(device(NOISY[:8, :8]), method, **options)
    assert np.allclose(device.to_numpy(replayed.x), device.to_numpy(eager.x), rtol=0, atol=1e-13)
    assert ("CUDA graph" in replayed.explain()) == (device.name != "cpu")
    assert "CUDA graph" not in eager.explain()


@pytest.mark.parametrize("fault", ["no-op", "exception"])
def test_faulty_graph_falls_back_to_eager_execution(fault, simulated, monkeypatch, caplog):
    def replay_graph(self):
        if fault == "exception":
            raise RuntimeError("CUDA error")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay_graph)
    result = run_deconvolution(simulated(NOISY[:8, :8]), "fista")
    assert np.allclose(simulated.to_numpy(result.x), run_deconvolution(NOISY[:8, :8], "fista").x)
    assert "CUDA graph" not in result.explain()
    assert caplog.text.count("falling back to plain PyTorch") == 1


def test_custom_operator_is_called_at_every_step(simulated):
    call_count = 0

    def apply_forward(x):
        nonlocal call_count
        call_count += 1
        return x.cumsum(0)

    A = rv.Operator(apply_forward, lambda y: y.flip(0).cumsum(0).flip(0), 30, 30, norm=30)
    result = rv.solve(rv.SquaredL2(simulated(SIGNAL)) @ A + rv.L1(), method="fista", tol=1e-2)
    assert call_count > result.iterations > 30


def test_simulation_detects_mixed_devices_and_host_transfers(simulated):
    x = simulated(SIGNAL)
    with pytest.raises(RuntimeError, match="mixes"):
        x + torch.ones(30)
    for transfer_to_host in float, torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0], bool:
        with pytest.raises(AssertionError), simulated.assert_no_host_transfer():
            transfer_to_host(x[:1])


def test_step_with_a_root_search_is_not_captured(device, host_transfers):
    problem = rv.SquaredL2(device(SIGNAL)) @ TALL + rv.AtMost(rv.Huber(), 0.01)
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(problem, method="forward-backward", tol=0, max_iter=16)
    assert bool(host_transfers) == bool(device.simulation)
    assert "CUDA graph" not in result.explain()


@pytest.mark.parametrize("prior", ["certified", "learned"])
def test_plug_and_play_matches_numpy_without_host_transfers(prior, device, host_transfers):
    y = NOISY[:16, :16].astype(np.float32)
    expected = rv.deblur(y, PSF, prior=prior, weight=0.01, tol=3e-3)
    result = rv.deblur(device(y), PSF, prior=prior, weight=0.01, tol=3e-3)
    assert np.allclose(device.to_numpy(result.x), expected.x, atol=5e-3)
    assert not host_transfers
