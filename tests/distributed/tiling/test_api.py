"""Tiled runs, compared with untiled ones."""

import threading

import h5py
import numcodecs
import numpy as np
import pytest
import scipy.ndimage
import zarr

import resolvent as rv
from resolvent.distributed import tiled
from resolvent.distributed.tiling import tiled_problem
from resolvent.distributed.tiling.checkpoint import TileCheckpoint
from resolvent.distributed.tiling.tile_task import TileTask
from resolvent.imaging.phantom import ellipses

PSF = rv.gaussian_psf(1.0)
STEPS = np.repeat([0.0, 1.0, 0.5], 30) + 0.1 * np.cos(np.arange(90.0) ** 2)


def compute_psnr(x, truth):
    return -10 * np.log10(np.mean((np.asarray(x) - truth) ** 2))


def add_noise(x, level=0.05):
    return (x + np.random.default_rng(1).normal(0, level, x.shape)).astype(np.float32)


def assert_matches_untiled(blended, untiled, truth):
    assert blended.tiles > 1
    assert blended.converged
    assert blended.x.dtype == untiled.x.dtype
    assert abs(compute_psnr(blended.x, truth) - compute_psnr(untiled.x, truth)) < 0.05
    assert compute_psnr(blended.x, untiled.x) > compute_psnr(untiled.x, truth) + 20


def test_tiled_result_has_one_weight_and_no_guarantee(photograph):
    blended = tiled(rv.denoise, add_noise(photograph), tile=64)
    untiled = rv.denoise(add_noise(photograph))
    assert_matches_untiled(blended, untiled, photograph)
    assert (blended.weight, blended.tiles, blended.guarantee.kind, blended.gap) == (untiled.weight, 6, "none", None)
    assert "Tiled: 6 tiles" in blended.explain()
    assert "not proved" in blended.cautions[0]
    assert 0 < blended.seam < 2e-3
    assert abs(blended.x - untiled.x).max() < 1 / 255


@pytest.mark.parametrize("boundary", ["unknown", "periodic", "reflect", "zero"])
def test_boundary_condition_applies_only_at_the_frame(boundary, photograph):
    mode = {"periodic": "wrap", "zero": "constant"}.get(boundary, "reflect")
    y = add_noise(scipy.ndimage.convolve(photograph, PSF, mode=mode), 0.01)
    options = {"boundary": boundary, "weight": 1e-3, "tol": 1e-3}
    blended = tiled(rv.deblur, y, PSF, tile=(128, 50), overlap=20, **options)
    assert_matches_untiled(blended, rv.deblur(y, PSF, **options), photograph)


def test_tiled_wavelet_prior_matches_untiled(photograph):
    y = add_noise(truth := np.tile(photograph[:32, :128], (1, 7)))
    options = {"prior": "wavelet", "weight": 0.06}
    assert_matches_untiled(tiled(rv.denoise, y, tile=450, **options), rv.denoise(y, **options), truth)


def test_upscaling_and_inpainting_in_colour(photograph, rng):
    truth = np.stack([photograph[:48], photograph[48:96]], axis=-1)
    small = add_noise(truth.reshape(24, 2, 80, 2, 2).mean((1, 3)), 0.01)
    known = rng.random(truth.shape[:2]) < 0.6
    options = {"channel_axis": -1, "weight": 0.004}
    assert_matches_untiled(
        tiled(rv.upscale, small, 2, tile=30, overlap=12, **options), rv.upscale(small, 2, **options), truth
    )
    assert_matches_untiled(
        tiled(rv.inpaint, truth, known, tile=64, **options), rv.inpaint(truth, known, **options), truth
    )


def test_tiles_use_the_same_constraint_noise_and_contrast(photograph, monkeypatch):
    y = add_noise(photograph[:32], 0.01).clip(0)
    tile_options = []
    solve = TileTask.solve
    y[0, 0] = -0.01
    monkeypatch.setattr(
        TileTask, "solve", lambda task, *a, **k: tile_options.append(task.spec.options) or solve(task, *a, **k)
    )
    tiled(rv.deblur, y, PSF, tile=80, loss="cauchy", prior="invex-tv", tol=0.05)
    first, second = tile_options
    assert first["nonnegative"] is False
    assert first["contrast"] > 0.5
    assert all(first[name] == second[name] for name in ("nonnegative", "noise", "contrast", "weight"))


def test_weight_of_a_large_image_comes_from_a_sample(photograph, monkeypatch):
    monkeypatch.setattr(tiled_problem, "WEIGHT_SAMPLE_SIZE", 2**16)
    y = add_noise(np.tile(photograph, (5, 4)))
    result = tiled(rv.denoise, y, tile=320, tol=1e-2)
    assert "% of the data" in result.explain()
    assert result.weight == pytest.approx(rv.denoise(y, tol=1e-2).weight, rel=0.2)


def test_ct_slabs_use_the_same_center_and_weight(client):
    angles = np.arange(24) * np.pi / 24
    truth = np.stack([np.pad(ellipses(28), 2) * (10 + z) / 200 for z in range(8)])
    y = np.random.default_rng(0).poisson(1e4 * np.exp(-rv.Radon(truth.shape, angles, center=16.5)(truth)))
    flat = np.full((8, 2, 32), 1e4)
    blended = tiled(rv.ct, y, angles, flat=flat, tile=4, client=client)
    untiled = rv.ct(y, angles, flat=flat, weight=blended.weight)
    assert_matches_untiled(blended, untiled, truth)
    assert blended.center == untiled.center
    options = {"flat": 1e4, "spacing": (np.inf, 1, 1), "weight": blended.weight}
    uncoupled = tiled(rv.ct, y, angles, tile=3, client=client, **options)
    assert_matches_untiled(uncoupled, untiled := rv.ct(y, angles, **options), truth)
    assert uncoupled.overlap == (0, 0, 0)
    assert uncoupled.guarantee == untiled.guarantee


@pytest.mark.parametrize(("source", "target"), [("in.zarr", "out.h5"), ("in.h5", "out.zarr")])
def test_on_disk_run_survives_worker_loss(source, target, client, tmp_path, kill_worker, monkeypatch):
    truth = np.kron(np.random.default_rng(0).random((3, 3, 3)), np.ones((12, 13, 14)))
    zarr.save_array(tmp_path / "in.zarr", y := add_noise(truth))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["entry/volume"] = y.astype(">f4")
    plan = TileCheckpoint.write_plan
    if target == "out.zarr":
        monkeypatch.setattr(
            TileCheckpoint, "write_plan", lambda *a: (plan(*a), threading.Timer(0.05, kill_worker).start())
        )
    result = tiled(rv.denoise, tmp_path / source, output=tmp_path / target, tile=20, client=client, weight=0.03)
    assert_matches_untiled(result, rv.denoise(y, weight=0.03), truth)
    assert np.array_equal(result.x, tiled(rv.denoise, y, tile=20, weight=0.03).x)
    assert {path.name for path in tmp_path.iterdir()} == {"in.zarr", "in.h5", target}


def test_tensor_input_gives_tensor_output():
    import torch

    x = tiled(rv.denoise, torch.tensor(STEPS, dtype=torch.float32), tile=30, weight=0.1).x
    assert x.dtype == torch.float32
    assert x.numpy() == pytest.approx(rv.denoise(STEPS, weight=0.1).x, abs=2e-3)


def test_mask_is_read_from_a_file(tmp_path):
    with h5py.File(path := tmp_path / "in.h5", "w") as file:
        file["y"] = STEPS
        file["known"] = (known := np.arange(90) % 4 > 0)
    result = tiled(rv.inpaint, f"{path}:y", f"{path}:known", tile=30, weight=0.1)
    assert result.x == pytest.approx(rv.inpaint(STEPS, known, weight=0.1).x)


def test_ome_zarr_channel_axis_is_used(tmp_path, photograph):
    y = add_noise(np.stack([photograph, 1 - photograph]))
    root = zarr.open_group(tmp_path / "in.zarr", zarr_format=2)
    root["0"] = y
    root["1"] = y[:, ::2, ::2]
    root.attrs["multiscales"] = [
        {"axes": [{"name": name} for name in "cyx"], "datasets": [{"path": "0"}, {"path": "1"}]}
    ]
    result = tiled(rv.denoise, tmp_path / "in.zarr", output=tmp_path / "out.zarr")
    assert result.tiles == 1
    assert result.guarantee.kind == "global minimum"
    assert np.array_equal(result.x, (untiled := rv.denoise(y, channel_axis=0)).x)
    assert result.weight == untiled.weight
    assert zarr.open(tmp_path / "out.zarr").metadata.dimension_names == ("c", "y", "x")


def test_nonconvergence_seams_and_empty_tiles_are_reported(photograph):
    y = add_noise(photograph, 0.2)
    with pytest.warns(rv.ConvergenceWarning, match="in 6 of 6 tiles"):
        assert not tiled(rv.denoise, y, tile=64, weight=0.1, max_iter=2).converged
    assert "increase the overlap" in tiled(rv.denoise, y, tile=16, overlap=1, weight=1.0, tol=1e-2).cautions[-1]
    y[:, :100] = np.nan
    incomplete = tiled(rv.denoise, y, tile=(128, 40), overlap=4, weight=0.1, tol=1e-2)
    assert np.isfinite(incomplete.x).all()
    assert "without any measurement, filled with a constant: 2" in incomplete.explain()


def test_invalid_input_is_rejected_without_changing_files(tmp_path):
    zarr.open_group(tmp_path / "group.zarr")["y"] = STEPS
    (tmp_path / "notes.zarr").mkdir()
    (tmp_path / "notes.zarr" / "thesis.txt").write_text("mine")
    zarr.create_array(tmp_path / "pickled.zarr", data=STEPS, zarr_format=2, compressors=numcodecs.Pickle())
    before = sorted(tmp_path.rglob("*"))
    for y, options, message in [
        (tmp_path / "group.zarr", {"output": tmp_path / "group.zarr"}, "contains an input"),
        (tmp_path / "group.zarr", {"output": tmp_path / "group.zarr" / "y"}, "inside the input"),
        (tmp_path / "pickled.zarr", {}, "are pickled|'pickle'"),
        (STEPS, {"output": tmp_path / "group.zarr"}, "would destroy"),
        (STEPS, {"output": tmp_path / "notes.zarr"}, "would destroy"),
        (STEPS, {"checkpoint": tmp_path / "notes.zarr"}, "empty directory"),
        (STEPS, {"output": tmp_path / "out.tif"}, "must be .zarr"),
        (tmp_path / "absent.zarr", {}, "does not exist"),
        (np.append(STEPS, np.inf), {"output": tmp_path / "out.h5", "tile": 30}, "infinity"),
        (STEPS, {"output": tmp_path / "out.h5", "tile": 30, "weight": -1}, "weight"),
        (STEPS * np.nan, {}, "no measurement"),
        (STEPS, {"tile": 0}, "at least 1"),
        (STEPS, {"x0": STEPS}, "does not support x0"),
    ]:
        with pytest.raises(ValueError, match=message):
            tiled(rv.denoise, y, **options)
    assert sorted(tmp_path.rglob("*")) == before


def test_ct_notes_and_cautions_are_stored_and_reported(tmp_path):
    y = np.zeros((6, 12, 8))
    options = {"angles": np.arange(12) * np.pi / 12, "margin": 2, "tile": 3, "checkpoint": tmp_path / "run"}
    untiled = rv.ct(y, options["angles"], margin=2)
    center_caution, margin_note = untiled.notes[:2]
    for _ in range(2):
        result = tiled(rv.ct, y, **options)
        assert center_caution in result.cautions
        assert margin_note in result.notes
        assert margin_note not in result.cautions
        assert any("All tiles use this weight" in note for note in result.notes)
        assert {type(note) for note in result.notes} == {str}


def test_accuracy_is_estimated_without_a_duality_gap():
    result = tiled(rv.denoise, STEPS, weight=0.1, certify=True)
    assert result.gap is None
    assert str(result.guarantee) == "estimated global minimum"
    assert result.missing_gap_reason in result.cautions


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((rv.mri, STEPS), {}, "task must be one of"),
        ((rv.denoise, STEPS, 0.1), {}, "at most 0 positional"),
        ((rv.denoise, STEPS), {"psf": [1, 2, 1]}, "unknown option 'psf'"),
        ((rv.deblur, STEPS), {}, "missing the required argument 'psf'"),
        ((rv.deblur, STEPS, [1, 2, 1]), {"psf": [1, 2, 1]}, "multiple values"),
    ],
)
def test_arguments_that_do_not_fit_the_task_are_rejected(arguments, options, message):
    with pytest.raises(TypeError, match=message):
        tiled(*arguments, **options)
