"""`resolvent train`, and denoisers as --prior."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def training_images(run_command, photograph):
    Path("clean").mkdir()
    Image.fromarray((255 * photograph[:40, :40]).astype(np.uint8)).save("clean/a.png")
    noise = 12 * np.random.default_rng(0).standard_normal((64, 64))
    Image.fromarray((255 * photograph[:64, :64] + noise).clip(0, 255).astype(np.uint8)).save("noisy.png")


def test_trained_file_is_accepted_as_prior(run_command, training_images):
    status, stdout, stderr = run_command(
        "train clean -o Mine.safetensors --method convex --steps 2 --patch 16 --filters 2 --json"
    )
    assert status == 0
    assert json.loads(stdout)["certificate"] == "firmly nonexpansive (proved)"
    assert "step 2 of 2" in stderr
    status, stdout, _ = run_command("denoise noisy.png -o out.png --prior Mine.safetensors --explain")
    assert status == 0
    assert "'Mine'" in stdout
    assert "estimated fixed point; every premise" in stdout


def test_shipped_prior_with_report(run_command, training_images):
    status, stdout, _ = run_command(
        "deblur noisy.png --psf gaussian:1 -o out.png --prior Learned --report r.html --json"
    )
    assert status == 0
    assert json.loads(stdout)["objective"] is None
    assert "estimated fixed point (estimated constants)" in Path("r.html").read_text()


def test_failed_audit_gives_status_3(run_command, training_images):
    status, _, stderr = run_command(
        "train clean -o d.safetensors --network dncnn --depth 3 --width 4 --steps 1 --patch 16"
    )
    assert status == 3
    assert "not guaranteed" in stderr


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train nowhere -o d.safetensors", "nowhere is not a directory"),
        ("train clean -o d.pt", "must end in .safetensors"),
        ("denoise noisy.png -o out.png --prior cut.safetensors", "cannot read cut.safetensors"),
        ("denoise noisy.png -o out.png --prior none.safetensors", "does not exist"),
    ],
)
def test_invalid_input_is_rejected_in_one_line(run_command, training_images, command_line, message):
    Path("cut.safetensors").write_bytes(bytes(5))
    status, _, stderr = run_command(command_line)
    assert status == 2
    assert message in stderr
    assert stderr.count("\n") == 1
    assert not Path("out.png").exists()
