"""Checkpoints of tiled runs."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import resolvent as rv
from resolvent.distributed import tiled
from resolvent.distributed.tiling import runner
from resolvent.distributed.tiling.checkpoint import TileCheckpoint

STORED = Path(__file__).parents[1] / "stored" / "version1"
STEPS = np.repeat([0.0, 1.0, 0.5], 30) + 0.1 * np.cos(np.arange(90.0) ** 2)


def add_noise(x, level=0.05):
    return (x + np.random.default_rng(1).normal(0, level, x.shape)).astype(np.float32)


def save_random_denoiser(path, seed):
    import torch

    torch.manual_seed(seed)
    rv.nn.save_denoiser(rv.nn.SimpleCNN(depth=2, width=4).eval(), path)


def test_interrupted_run_keeps_its_tiles_and_resumes(tmp_path, monkeypatch):
    calls = []
    solve = runner._solve_tile
    output = tmp_path / "out.zarr"

    def raise_at_third_tile(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return solve(*arguments)

    monkeypatch.setattr(runner, "_solve_tile", raise_at_third_tile)
    with pytest.raises(KeyboardInterrupt, match="2 of 3 tiles are kept"):
        tiled(rv.denoise, STEPS, output=output, tile=30)
    assert not output.exists()
    for y, options, message in (STEPS + 1, {}, "data"), (STEPS, {"weight": 1}, "weight"), (STEPS, {"tile": 9}, "tile"):
        with pytest.raises(ValueError, match=f"differs in `{message}`"):
            tiled(rv.denoise, y, output=output, **options)
    result = tiled(rv.denoise, STEPS, output=output)
    assert len(calls) == 4
    assert np.array_equal(result.x, tiled(rv.denoise, STEPS, tile=30).x)
    assert [path.name for path in tmp_path.iterdir()] == ["out.zarr"]


@pytest.mark.parametrize("has_checksum", [True, False])
def test_checkpoint_rejects_a_retrained_denoiser(tmp_path, photograph, has_checksum):
    path = tmp_path / "mine.safetensors"
    checkpoint = TileCheckpoint(tmp_path / "run")
    run = partial(
        tiled, rv.denoise, add_noise(photograph[:24, :48]), prior=str(path), tile=24, checkpoint=checkpoint.directory
    )
    save_random_denoiser(path, 0)
    first = run()
    if not has_checksum:
        checkpoint.write_plan({name: value for name, value in checkpoint.read_plan().items() if name != "denoiser"})
    assert np.array_equal((resumed := run()).x, first.x)
    assert "Resumed with 2" in resumed.explain()
    save_random_denoiser(path, 1)
    with pytest.raises(
        ValueError, match=r"differs in `prior` from this run; delete it or pass a different checkpoint path$"
    ):
        run()


def test_denoiser_changed_during_the_run_raises(tmp_path, photograph, monkeypatch):
    save_random_denoiser(path := tmp_path / "mine.safetensors", 0)
    monkeypatch.setattr(TileCheckpoint, "write_tile", lambda *_: save_random_denoiser(path, 1))
    with pytest.raises(ValueError, match="changed during the run"):
        tiled(rv.denoise, add_noise(photograph[:24, :48]), prior=path, tile=24)


@pytest.mark.parametrize(
    "prior", [lambda c: rv.Denoiser(lambda x: c * x), lambda c: rv.L1(y=c)], ids=["denoiser", "function"]
)
def test_checkpoint_distinguishes_priors_with_the_same_repr(tmp_path, prior):
    run = partial(tiled, rv.denoise, STEPS, weight=0.5, tile=30, checkpoint=tmp_path / "run")
    run(prior=prior(0.5))
    assert "Resumed with 3" in run(prior=prior(0.5)).explain()
    with pytest.raises(ValueError, match="differs in `prior`"):
        run(prior=prior(0.6))


def test_version_1_checkpoint_is_resumed(tmp_path):
    y = np.round(STEPS, 3)
    result = tiled(rv.denoise, y, weight=0.2, checkpoint=shutil.copytree(STORED, tmp_path / "run"))
    assert "Resumed with 2 finished tiles" in result.explain()
    assert result.tiles == 3
    assert result.x == pytest.approx(rv.denoise(y, weight=0.2).x, abs=0.01)


def test_default_options_do_not_change_the_fingerprint(tmp_path):
    directory = shutil.copytree(STORED, tmp_path / "run")
    run = partial(tiled, rv.denoise, np.round(STEPS, 3), weight=0.2, checkpoint=directory)
    with pytest.raises(ValueError, match="differs in `certify`"):
        run(certify=True)
    assert "Resumed with 2 finished tiles" in run(certify=None, prior="tv", loss="gaussian", tol=None).explain()
