import numpy as np
import oracles
import pytest

import resolvent as rv


def test_huber_tv_tends_to_tv(rng):
    x = rng.normal(size=(5, 6))
    assert rv.HuberTV(delta=1e-9)(x) == pytest.approx(oracles.compute_tv(x))
    rv.testing.check_function(rv.HuberTV(delta=0.3), x.shape)


def test_tv_prox_matches_denoising(rng):
    y = rng.random((80, 41), np.float32)[::2]
    expected = rv.solve(rv.SquaredL2(y.astype(float)) + 0.3 * rv.TV(), method="admm", tol=1e-9).x
    assert abs(rv.TV().prox(y, 0.3) - expected).max() < 5e-3
    assert abs(rv.TV().prox(y.astype(float), 0.3) - expected).max() < 2e-4


@pytest.mark.parametrize("step", [1e3, 1e14])
def test_tv1d_prox_is_the_mean_at_a_large_step(step, rng):
    y = rng.normal(size=50)
    assert rv.TV1D().prox(y, step) == pytest.approx(np.full(50, y.mean()), abs=1e-12)
