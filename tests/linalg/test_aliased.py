import numpy as np
import pytest
import torch

import resolvent as rv
from resolvent.backend.arrays import sample_normal_like


def sample_complex_normal(shape, seed=0):
    return sample_normal_like(shape, np.zeros(1, complex), seed)


@pytest.mark.parametrize(
    ("shape", "factor"), [((12,), 3), ((9, 15), 3), ((8, 6), (4, 2)), ((2, 6, 4), (1, 3, 1)), ((2, 39, 45), (1, 3, 3))]
)
@pytest.mark.parametrize("kind", [np.real, np.asarray, lambda x: torch.tensor(x.real)])
def test_the_decimated_prox_is_exact(shape, factor, kind, monkeypatch):
    monkeypatch.setattr("resolvent.linalg.cholesky.FactorisedLeastSquares.try_create", None)
    A = rv.Downsample(shape, factor, sample_complex_normal((1, 3, 4)[-len(shape) :]).real)
    x, y = kind(sample_complex_normal(shape, 1)), kind(sample_complex_normal(A.output_shape, 2))
    p = (rv.SquaredL2(y) @ A).prox(x, 0.7)
    assert np.allclose(p - x + 0.7 * A.H(A(p) - y), 0, atol=1e-11)
