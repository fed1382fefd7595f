"""Checkpoints that version 0.2.0 wrote, for priors that have changed since."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import resolvent as rv

STORED = Path(__file__).parent / "stored"
SIGNAL = np.repeat([0.0, 1.0, 0.5], 30) + 0.1 * np.cos(np.arange(90.0) ** 2)
VOLUME = (0.5 + 0.1 * np.cos(np.arange(240.0) ** 2)).reshape(3, 4, 20).astype(np.float32)


def test_solve_resumes_with_the_revision_1_wavelet_prior(tmp_path):
    path = shutil.copy(STORED / "wavelet.npz", tmp_path)
    W = rv.Wavelet(90)
    options = {"boundary": "reflect", "weight": 0.05, "tol": 1e-8}
    expected = rv.deblur(SIGNAL, [1, 2, 1], prior=rv.L1(weights=W.details) @ W, **options)
    for _ in range(2):
        result = rv.deblur(SIGNAL, [1, 2, 1], prior="wavelet", checkpoint=path, **options)
        assert "Resumed" in result.explain()
        assert result.objective == pytest.approx(expected.objective, rel=1e-7)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (SIGNAL, {"prior": "wavelet", "tile": 32}),
        (VOLUME, {"prior": "certified", "noise": 0.07, "tile": (3, 4, 10), "tol": 1e-4}),
    ],
    ids=["wavelet", "certified"],
)
def test_tiles_resume_with_the_revision_1_prior(tmp_path, y, options):
    """The stored checkpoints lack their last tile."""
    directory = shutil.copytree(STORED / options["prior"], tmp_path / "tiles")
    result = rv.distributed.tiled(rv.denoise, y, weight=0.05, overlap=4, checkpoint=directory, **options)
    assert "Resumed" in result.explain()
    assert np.allclose(result.x, np.load(STORED / f"{options['prior']}.npy"), atol=1e-4)
