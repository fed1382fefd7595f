import numpy as np
import pytest

import resolvent as rv
from resolvent.functions.losses.transmission import Transmission


def test_poisson_prox_and_zero_counts():
    assert rv.Poisson([4]).prox([1.0], 1) == pytest.approx([2])
    A = rv.Convolution([0.25, 0.5, 0.25], 16)
    y = np.zeros(16)
    assert (rv.Poisson(y) @ A)(np.eye(16)[3]) == pytest.approx(1)
    assert rv.solve(rv.Poisson(y) @ A + rv.NonNegative(), x0=np.eye(16)[3]).x == pytest.approx(y, abs=1e-9)


@pytest.mark.parametrize("step", [1e-3, 1.0, 1e3, 1e9])
@pytest.mark.parametrize("f", [rv.Logistic(np.ones(80)), Transmission(y=0.5)], ids=repr)
def test_the_fixed_newton_iteration_count_on_a_device_converges(f, step, simulated):
    x = np.outer([-1, 1], np.geomspace(1e-3, 3 * step + 50, 40)).ravel()
    assert np.allclose(simulated.to_numpy(f.prox(simulated(x), step)), f.prox(x, step), rtol=1e-7, atol=1e-12)


def test_transmission_prox_ignores_an_entry_with_zero_weight():
    assert Transmission(weights=[0.0, 1.0]).prox([-1e4, 0.0]).tolist() == [-1e4, 0.0]
