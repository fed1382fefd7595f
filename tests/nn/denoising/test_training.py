"""Training of denoisers, and the stored formats."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import resolvent as rv
from resolvent.nn.denoising.training import loop, losses
from resolvent.nn.denoising.training.simulation import simulate_problems

SMALL_BATCHES = {"patch": 16, "batch": 2}
RECIPES = {
    "adaptive": {"depth": 2, "width": 16, "filters": 4},
    "ridge": {"method": "convex", "filters": 2, "size": 3},
    "realsn": {"method": "realsn", "width": 16, "depth": 3},
    "dncnn": {"network": "dncnn", "width": 4, "depth": 3},
}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("images")
    Image.fromarray(skimage.data.astronaut()[100:140, 200:240]).save(image_directory / "a.PNG")
    Image.fromarray(skimage.data.astronaut()[300:340, 100:130]).save(image_directory / "b.png")
    return image_directory


@pytest.mark.parametrize("name", RECIPES)
def test_resumed_run_equals_uninterrupted_run(name, image_directory, tmp_path, monkeypatch):
    def raise_interrupt(completed_steps, steps, error):
        if completed_steps == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    options = {"steps": 4, **SMALL_BATCHES, **RECIPES[name]}
    resumed = tmp_path / "b.safetensors"
    steps = []
    uninterrupted = rv.nn.train(image_directory, tmp_path / "a.safetensors", **options)
    with pytest.raises(KeyboardInterrupt):
        rv.nn.train(image_directory, resumed, callback=raise_interrupt, **options)
    with pytest.raises(ValueError, match="differs in `seed`"):
        rv.nn.train(image_directory, resumed, seed=1, **options)
    rv.nn.train(image_directory, resumed, callback=lambda completed_steps, *_: steps.append(completed_steps), **options)
    assert steps == [3, 4]
    assert uninterrupted.channels == 3
    assert rv.nn.load_denoiser(resumed).compute_fingerprint() == uninterrupted.compute_fingerprint()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "b.safetensors"]


def test_real_spectral_normalisation_learns_within_its_bound(image_directory, tmp_path, photograph):
    network = rv.nn.train(
        image_directory,
        tmp_path / "d.safetensors",
        steps=150,
        grey=True,
        bound=0.7,
        **SMALL_BATCHES,
        **RECIPES["realsn"],
    )
    assert 0.69 < network.certificate.residual.value <= 0.7
    assert network.certificate.residual.basis == "proved"
    clean = torch.from_numpy(photograph)[None, None]
    noise = 0.04 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    assert (network(clean + noise) - clean).norm() < 0.95 * noise.norm()


def test_jacobian_penalty_lowers_jacobian_norm(image_directory, tmp_path):
    options = {"steps": 80, "grey": True, **SMALL_BATCHES, **RECIPES["dncnn"]}
    unpenalised, penalised = (
        rv.nn.train(image_directory, tmp_path / "d.safetensors", penalty=penalty, **options) for penalty in (1e-9, 3.0)
    )
    assert penalised.evidence[1] < unpenalised.evidence[1] - 0.1


def test_implicit_gradient_matches_finite_difference(photograph):
    torch.manual_seed(0)
    network = rv.nn.ConvexRidge(filters=2, size=3).double()
    clean = torch.from_numpy(photograph[None, None, 40:56, 40:56])
    network.strength = type(network.strength)(1.0)
    problems = simulate_problems(clean.double(), torch.tensor(0.05), network, np.random.default_rng(0))

    def compute_loss():
        step = network.build_step()
        z = problems.initial_estimate
        for _ in range(10):
            z = losses._approximate_fixed_point(step, problems, z, 10)
        return losses._compute_implicit_loss(step, problems, z, 30, 0.01)

    compute_loss()[0].backward()
    with torch.no_grad():
        network.log_thresholds += 1e-4
    upper_error = compute_loss()[1]
    with torch.no_grad():
        network.log_thresholds -= 2e-4
    assert network.log_thresholds.grad.item() == pytest.approx(float(upper_error - compute_loss()[1]) / 2e-4, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "method must be one of"),
        ({"method": "convex", "network": "dncnn"}, "trains ridge"),
        ({"noise": 0.1}, "noise does not apply"),
        ({"steps": 0}, "steps must be"),
        ({"width": 10**6}, "the limit is"),
        ({"patch": 64}, "no image is as large"),
        ({"device": "cuda:9"}, "not available"),
    ],
)
def test_invalid_options_are_rejected(options, message, image_directory, tmp_path):
    with pytest.raises(ValueError, match=message):
        rv.nn.train(image_directory, tmp_path / "d.safetensors", **options)
    assert not any(tmp_path.iterdir())


def test_training_starts_from_shipped_denoiser(image_directory, tmp_path):
    tuned = rv.nn.train(
        image_directory, tmp_path / "d.safetensors", start="certified", method="convex", steps=1, **SMALL_BATCHES
    )
    assert 0 < (tuned.filters - rv.nn.load_denoiser("certified-colour").filters).abs().max() < 1e-3
    with pytest.raises(ValueError, match="width cannot be combined with start"):
        rv.nn.train(image_directory, tmp_path / "d.safetensors", start="learned", width=8)
    with pytest.raises(ValueError, match="pass grey=True"):
        rv.nn.train(image_directory, tmp_path / "d.safetensors", start="realsn", method="realsn", **SMALL_BATCHES)


STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("kind", "update_norm"),
    {"adaptive": 0.0211156, "ridge": 0.0060918, "simplecnn": 1.1789098, "dncnn": 0.8458279}.items(),
)
def test_version_1_denoiser_file_reproduces_its_output(kind, update_norm):
    network = rv.nn.load_denoiser(STORED_DIRECTORY / f"{kind}.safetensors")
    x = torch.linspace(0, 1, 30).reshape(1, 1, 5, 6).sin().cumsum(-1).cos() / 20
    denoise = network.guided(x) if network.kind == "adaptive" else network
    assert (denoise(x) - x).norm().item() == pytest.approx(update_norm, rel=1e-3)


def test_version_1_checkpoint_resumes(image_directory, tmp_path):
    shutil.copy(STORED_DIRECTORY / "unfinished.safetensors.checkpoint", tmp_path / "d.safetensors.checkpoint")
    options = {"steps": 3, **SMALL_BATCHES, **RECIPES["ridge"]}
    steps = []
    rv.nn.train(
        image_directory,
        tmp_path / "d.safetensors",
        callback=lambda completed_steps, *_: steps.append(completed_steps),
        **options,
    )
    assert steps == [3]
