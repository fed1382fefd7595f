"""`resolvent sparsify`."""

import json
import sys
import types
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
from networks import (
    Residual,
    Text,
    build_model,
    compute_output_distance,
    create_perceptron,
    generate_samples,
    get_zero_mask,
    has_same_state,
)

import resolvent as rv
from resolvent.jobs import sparsify_job
from resolvent.nn.sparsity.data.preprocessing import Preprocessing

IMAGES = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
MODEL = "sparsify networks:Residual --weights dense.safetensors -o out.safetensors"


@pytest.fixture(autouse=True)
def create_input_files(run_command, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sparsify_job, "measure_latency", lambda models, batch: rv.nn.measure_latency(models, batch, 0))
    safetensors.torch.save_file(build_model(Residual).state_dict(), "dense.safetensors")
    np.savez_compressed("data.npz", labels=np.arange(40), images=IMAGES)


@pytest.fixture
def captured_inputs(monkeypatch):
    """The model and the samples that reach `sparsify`, which then stops."""
    captured = []

    def capture_inputs(model, batches, *_, **options):
        captured[:] = model, torch.cat(list(batches))
        raise OSError("seen")

    monkeypatch.setattr(sparsify_job, "sparsify_with_report", capture_inputs)
    return captured


def load_model(factory, path="out.safetensors"):
    model = factory().eval()
    model.load_state_dict(safetensors.torch.load_file(path))
    return model


def has_same_samples(first, second, atol=1e-6):
    first, second = (torch.as_tensor(item).double().flatten(1) for item in (first, second))
    return first.shape == second.shape and torch.cdist(first, second, p=np.inf).min(1).values.max() <= atol


def write_image_directory(images=IMAGES):
    for index, image in enumerate(images):
        Path(f"photos [1]/{index % 2}").mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(image).save(f"photos [1]/{index % 2}/{index}.{'PNG' if index % 3 else 'tif'}")
    Path("photos [1]/labels.csv").touch()
    Path("photos [1]/._0.png").touch()


def test_weights_export_and_report_are_written(run_command):
    status, stdout, _ = run_command(
        f"{MODEL} data.npz --sparsity 0.6 --export small.safetensors --report report.json --json"
    )
    summary = json.loads(stdout)
    sparse = load_model(Residual)
    exported = Residual()
    exported.load_state_dict(rv.nn.load_sparse("small.safetensors"))
    assert status == 0
    assert has_same_state(sparse, exported)
    assert summary["sparsity"] == pytest.approx(get_zero_mask(sparse).double().mean())
    assert 0.6 <= summary["sparsity"] < 0.601
    assert (
        compute_output_distance(build_model(Residual), sparse, torch.tensor(IMAGES / 255).float().movedim(-1, 1)) < 0.8
    )
    assert [summary["dense_bytes"], summary["export_bytes"]] == [
        Path(f"{name}.safetensors").stat().st_size for name in ("out", "small")
    ]
    assert summary["sparse_seconds"] > 0
    assert json.loads(Path("report.json").read_text())["layers"] == summary["layers"]
    assert not Path("out.safetensors.checkpoint").exists()


def test_factory_file_with_token_inputs(run_command):
    Path("mine.py").write_text("import networks\ndef trained():\n    return networks.build_model(networks.Text)")
    np.save("tokens.npy", np.asfortranarray(generate_samples(Text, 64).numpy().astype(">u2")))
    status, stdout, _ = run_command(
        "sparsify mine.py:trained tokens.npy -o out.safetensors --skip attention --sparsity 0.5"
    )
    assert status == 0
    assert "encoder.linear1" in stdout
    assert "Latency of 64 samples" in stdout
    assert has_same_state(load_model(Text).attention, build_model(Text).attention)


def test_repeated_command_resumes(run_command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sparsify_job, "write_atomically", lambda _: Path("missing/file").touch())
        assert run_command(f"{MODEL} data.npz")[0] == 2
        assert not Path("out.safetensors").exists()
    assert "differs in `sparsity`" in run_command(f"{MODEL} data.npz --sparsity 0.5")[2]
    monkeypatch.setattr("resolvent.nn.sparsity.solvers.layer_solver.LayerSolver", None)
    assert run_command(f"{MODEL} data.npz")[0] == 0
    assert get_zero_mask(load_model(Residual)).double().mean() >= 0.9


def test_unconverged_result_is_written_with_status_3(run_command, monkeypatch):
    monkeypatch.setitem(
        sys.modules["resolvent.nn.sparsity.recipe"].METHODS, "sis", rv.nn.Recipe("graph", 0, max_iter=2)
    )
    status, _, stderr = run_command(f"{MODEL} data.npz --method sis --eta 0.01")
    assert status == 3
    assert "max_iter" in stderr
    assert Path("out.safetensors").exists()


def test_all_data_formats_give_identical_samples(run_command, captured_inputs):
    planes = np.moveaxis(IMAGES, -1, 1)
    expected = (planes / 255 - np.array([0.1, 0.2, 0.3])[:, None, None]) / 0.5
    write_image_directory()
    np.savez("forms.npz", deep=planes * np.uint16(257), floats=IMAGES / 255, ready=expected)
    scaled = "--mean", "0.1,0.2,0.3", "--std", "0.5"
    for data in ["photos [1]"], ["data.npz"], ["forms.npz", "--key", "deep"], ["forms.npz", "--key", "floats"]:
        assert "seen" in run_command([*MODEL.split(), *data, *scaled])[2]
        assert has_same_samples(expected, captured_inputs[1])
    assert "seen" in run_command(f"{MODEL} forms.npz --key ready")[2]
    assert has_same_samples(expected, captured_inputs[1])
    assert "seen" in run_command(f"{MODEL} data.npz --samples 7")[2]
    assert len(captured_inputs[1]) == 7


def test_crop_and_resize_match_pillow(photograph):
    actual = Preprocessing(channels=3, size=(32,), crop=0.75)(photograph, "")
    expected = PIL.Image.fromarray(photograph[16:112, 32:128]).resize((32, 32), PIL.Image.Resampling.BICUBIC)
    assert actual.shape == (3, 32, 32)
    assert np.allclose(actual, np.asarray(expected), atol=1e-5)
    grey = np.asarray(PIL.Image.fromarray(IMAGES[0]).convert("L"))
    assert np.allclose(255 * Preprocessing(channels=1)(IMAGES[0], ""), grey, atol=0.51)


def test_timm_model_supplies_preprocessing(run_command, captured_inputs, monkeypatch):
    def create_model(name, pretrained=False):
        assert (name, pretrained) == ("tiny.in1k", True)
        model = Residual()
        model.pretrained_cfg = {"input_size": (3, 4, 4), "mean": (0.5,) * 3, "std": (0.25,) * 3, "crop_pct": 0.5}
        return model

    monkeypatch.setitem(sys.modules, "timm", types.SimpleNamespace(create_model=create_model))
    for name in "timm:tiny.in1k", "timm/tiny.in1k":
        assert "seen" in run_command(f"sparsify {name} data.npz -o out.safetensors")[2]
        assert has_same_samples(np.moveaxis(IMAGES[:, 2:6, 2:6], -1, 1) / 255 * 4 - 2, captured_inputs[1], atol=1e-5)


def test_data_parallel_weights_are_loaded(run_command, captured_inputs):
    safetensors.torch.save_file(torch.nn.DataParallel(build_model(Residual)).state_dict(), "dense.safetensors")
    assert "seen" in run_command(f"{MODEL} data.npz")[2]
    assert has_same_state(captured_inputs[0], build_model(Residual))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (f"{MODEL} missing.npz", "does not exist"),
        (f"{MODEL} empty", "holds no images"),
        (f"{MODEL} mixed", "--size resizes"),
        (f"{MODEL} cut.npz", "cannot read cut.npz"),
        (f"{MODEL} odd.npz", "among its arrays: objects, holes"),
        (f"{MODEL} odd.npz --key objects", "Python objects"),
        (f"{MODEL} odd.npz --key holes", "sample 2 of odd.npz contains NaN"),
        (f"{MODEL} odd.npz --key holes --size 8", "apply to"),
        (f"{MODEL} data.npz --key labels", "shape (40,)"),
        (f"{MODEL} data.npz --mean 0.1,0.2", "each of the 3 channels"),
        (f"{MODEL} data.npz --std 0", "above 0"),
        (f"{MODEL} data.npz --size 8x8", "--size takes"),
        (f"{MODEL} data.npz --sparsity 90", "below 1"),
        (f"{MODEL} data.npz --batch-size 0", "--batch-size"),
        (f"{MODEL} data.npz --device abacus", "'abacus' is not a PyTorch device"),
        (f"{MODEL} data.npz --export dense.safetensors", "also an input"),
        (f"{MODEL} data.npz --export small.pt", "suffix"),
        (f"{MODEL} data.npz --weights pickled.pt", "pickled weights are never opened"),
        (
            f"{MODEL.replace('Residual', 'create_perceptron')} data.npz",
            "does not fit networks:create_perceptron: it lacks 0.weight",
        ),
        ("sparsify networks:Residual data.npz -o out.safetensors", "random weights"),
        ("sparsify networks:absent data.npz -o out.safetensors", "no function or class 'absent'"),
        ("sparsify absent:model data.npz -o out.safetensors", "No module named 'absent'"),
        ("sparsify builtins:dict data.npz -o out.safetensors", "must return a torch.nn.Module"),
        ("sparsify resnet50 data.npz -o out.safetensors", "pip install timm"),
    ],
)
def test_invalid_input_is_rejected_in_one_line_without_writing(run_command, monkeypatch, command_line, message):
    monkeypatch.setitem(sys.modules, "timm", None)
    Path("empty").mkdir()
    Path("mixed").mkdir()
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:-99])
    for side in 6, 8:
        PIL.Image.fromarray(IMAGES[0, :side]).save(f"mixed/{side}.png")
    np.savez("odd.npz", objects=np.array([[None]]), holes=[[1.0], [2.0], [np.nan]])
    torch.save(build_model(create_perceptron).state_dict(), "pickled.pt")
    before = sorted(Path().rglob("*"))
    status, stdout, stderr = run_command(command_line)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert sorted(Path().rglob("*")) == before
