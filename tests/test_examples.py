"""Run every example, with small inputs in place of the public data sets."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import skimage.data

import resolvent as rv


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


def test_matrix_game(import_example):
    assert import_example("matrix_game").column_strategy == pytest.approx([1 / 2, 1 / 3, 1 / 6], abs=1e-6)


def test_compressed_sensing(import_example):
    example = import_example("compressed_sensing")
    assert example.signal_error < 1e-4
    assert example.psnrs["total variation"] > 25


def test_fan_beam_mismatch(import_example, tmp_path):
    example = import_example("fan_beam_mismatch")
    truth, runs = example.run_experiment(size=32, view_count=12, bin_count=15, max_iter=1500)
    (matched, _), (_, divergent_errors), (mismatched, convergent_errors) = runs.values()
    assert matched.guarantee.kind == "global minimum"
    assert mismatched.guarantee.kind == "fixed point"
    assert divergent_errors[-1] > 10 * min(divergent_errors)
    assert convergent_errors[-1] < 0.5
    example.draw_runs(truth, runs, tmp_path / "runs.png")


def test_newton(import_example, tmp_path):
    example = import_example("newton")
    schemes = example.TWO_VARIABLE_SCHEMES
    step_counts = {name: len(example.record_objectives(scheme)) for name, scheme in schemes.items()}
    assert step_counts["Newton"] <= 6
    assert step_counts["proximal gradient"] == 75
    support_size, rank = example.main(tmp_path / "newton.png", max_iter=100)
    assert 235 <= support_size <= 265
    assert 4 <= rank <= 6


def test_rates(import_example, tmp_path):
    slopes, (l2_error, l1_error) = import_example("rates").main(tmp_path / "rates.png")
    assert all(abs(fitted - theoretical) < 0.07 for fitted, theoretical in slopes.values())
    assert l1_error < l2_error / 2


def test_invex_imaging(import_example, tmp_path):
    psnrs = import_example("invex_imaging").main(tmp_path / "invex.png", size=96)
    assert psnrs["10 % impulses", "cauchy"] > psnrs["10 % impulses", "gaussian"] + 3
    assert psnrs["compressed sensing", "invex TV"] > psnrs["compressed sensing", "l1 TV"] + 3


def test_robust_training(import_example, tmp_path):
    table = import_example("robust_training").main(tmp_path / "training.png", step_count=80)
    baseline_filter_error, baseline_denoiser_psnr, baseline_field_psnr = table["least squares"]
    filter_error, denoiser_psnr, field_psnr = table["Cauchy"]
    assert filter_error < baseline_filter_error
    assert denoiser_psnr > baseline_denoiser_psnr + 3
    assert field_psnr > baseline_field_psnr


def test_learned_weight_maximises_psnr(import_example):
    example = import_example("learn_weight")
    weight, training_pairs = example.main(size=40)
    psnrs = {factor: example.compute_mean_psnr(training_pairs, factor * weight) for factor in (0.8, 1, 1.25)}
    assert psnrs[1] > max(psnrs[0.8], psnrs[1.25])


def test_bsd68_table(import_example, photograph):
    methods = ["wavelet", "TV", "realSN", "certified", "learned"]
    table = import_example("bsd68_table").compute_table([photograph[:80, :81]], [rv.motion_psf(9, 20)], methods)
    assert table["learned"] > table["TV"] > table["observation"]
    assert table["wavelet"] > table["observation"]


def test_convergence_curves(import_example, tmp_path):
    runs, contractions = import_example("convergence_curves").main(tmp_path / "curves.png", step_count=60)
    [(residuals, psnrs, default_psnr)] = runs
    assert np.all(np.diff(residuals) < 1e-7)
    assert psnrs[-1] > default_psnr - 0.05
    for _, residuals, proved_factor in contractions:
        assert np.all(residuals[1:] <= proved_factor * residuals[:-1])


def test_colour_deblurring(import_example, tmp_path):
    example = import_example("colour_deblurring")
    truth = skimage.data.astronaut()[60:124, 180:244].astype(np.float32) / 255
    blurs = {"motion": (rv.motion_psf(7, 20), 0.01)}
    unet = example.train_unet([truth[::-1].copy()], list(blurs.values()), 3)
    psnrs = example.main([truth], blurs, tmp_path / "colour.png", unet)["motion"]
    assert psnrs["learned"] > psnrs["certified"] > psnrs["tv"]
    assert psnrs["learned + U-Net"] > psnrs["tv"]


def test_photons_and_mri(import_example, photograph, rng, tmp_path):
    example = import_example("photons_and_mri")
    truth = photograph[:48, :48].astype(float)
    bits = rng.poisson(np.kron(truth, np.ones((8, 8)))) > 0
    mask = np.fft.ifftshift(np.hypot(*np.mgrid[-24:24, -24:24]) < 16)
    cases = {
        "photons": (truth, lambda prior: example.reconstruct_single_photon(bits, prior)),
        "mri": (truth, lambda prior: example.reconstruct_mri(truth, mask, rng.standard_normal(truth.shape), prior)),
    }
    table = example.main(cases, tmp_path / "photons.png")
    assert all(min(psnrs.values()) > 21 for psnrs in table.values())


@pytest.mark.parametrize("ones", [0, 3, 40, 64])
def test_single_photon_prox(import_example, ones):
    f = import_example("photons_and_mri").SinglePhoton(np.array([float(ones)]))
    expected = scipy.optimize.minimize_scalar(
        lambda x: 0.01 * f([x]) + (x - 0.3) ** 2 / 2, bounds=(1e-9, 9), method="bounded"
    )
    assert f.prox([0.3], 0.01) == pytest.approx(expected.x, abs=1e-4)
