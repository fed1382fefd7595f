"""Accuracy is called "proved" or "certified" only together with a duality gap."""

import json
from pathlib import Path

import numpy as np
import pytest
import skimage.data

from resolvent.cli.imaging import COMMANDS

DEBLUR = "deblur y.npy --psf gaussian:1 --weight 0.01 -o x.npy"
DENOISE = "denoise y.npy --weight 0.05 -o x.npy"


@pytest.fixture(autouse=True)
def save_input(run_command):
    np.save("y.npy", skimage.data.camera()[100:148, 200:248] / 255)


@pytest.mark.parametrize(
    "command_line", [DEBLUR, DENOISE, f"{DENOISE} --prior invex-tv", f"{DENOISE} --tile 30 --overlap 8"]
)
def test_line_json_and_report_claim_a_proof_only_with_a_gap(run_command, command_line):
    summary = json.loads(run_command(f"{command_line} --json")[1])
    has_report = "--tile" not in command_line
    status, stdout, _ = run_command(command_line + (" --report r.html" if has_report else ""))
    headlines = [stdout]
    if has_report:
        headlines += [line for line in Path("r.html").read_text().splitlines() if "guarantee: " in line]
    has_gap = summary["gap"] is not None
    assert status == 0
    assert summary["guarantee"]["accuracy"] == ("certified" if has_gap else "estimated")
    for headline in headlines:
        guarantee = headline.partition("guarantee: ")[2]
        assert guarantee.startswith("certified" if has_gap else ("estimated", "none"))
        assert ("proved" in guarantee) == has_gap
        assert ("duality gap" in guarantee) == has_gap


@pytest.mark.parametrize("command_line", [DENOISE, f"{DEBLUR} --boundary periodic"])
def test_certify_stops_on_a_duality_gap(run_command, command_line):
    status, stdout, _ = run_command(f"{command_line} --certify --tol 1e-3 --json")
    summary = json.loads(stdout)
    assert status == 0
    assert 0 <= summary["gap"] <= 1e-3
    assert summary["guarantee"]["accuracy"] == "certified"


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.__name__)
def test_every_imaging_command_has_certify(run_command, command):
    assert "--certify" in run_command(f"{command.__name__} --help")[1]
