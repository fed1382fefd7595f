import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import resolvent as rv

M = np.random.default_rng(3).normal(size=(4, 4))
project, shrink = rv.Box(0, 1).prox_map(), rv.L1().prox_map(0.5)
gradient = (rv.SquaredL2(np.ones(4)) @ M).grad_map()
BETA = 1 / np.linalg.norm(M, 2) ** 2
MAPS = {
    "composition": (project @ shrink, 2 / 3),
    "forward step": (gradient.forward_step(1.5 * BETA), 0.75),
    "forward-backward": (shrink @ gradient.forward_step(BETA), 1 / (2 - 0.5)),
    "reflection": (shrink.relaxed(2), 1),
    "douglas-rachford": ((project.relaxed(2) @ shrink.relaxed(2)).relaxed(0.5), 0.5),
    "mean": (rv.Map.mean([project, shrink.relaxed(2)], [3, 1]), 0.625),
    "contraction": (rv.Map(lambda x: -0.6 * x, lipschitz=0.6), 0.8),
    "sum": ((gradient + gradient).forward_step(BETA / 2), 0.5),
}


@pytest.mark.parametrize("name", MAPS)
@given(seed=st.integers(0, 1000))
def test_derived_averagedness_holds(name, seed):
    T, alpha = MAPS[name]
    assert T.averaged.value == pytest.approx(alpha)
    x, y = np.random.default_rng(seed).normal(size=(2, 4))
    dx, dy = x - y, T(x) - T(y)
    assert np.linalg.norm(dx + (dy - dx) / alpha) <= np.linalg.norm(dx) * (1 + 1e-12)
    assert np.linalg.norm(dy) <= T.lipschitz.value * np.linalg.norm(dx) * (1 + 1e-12)


def test_derived_bound_has_weakest_provenance():
    assert (project @ shrink).averaged.basis == "proved"
    assert (project @ rv.Map(np.tanh, averaged=0.5)).averaged.basis == "declared"
    assert (project @ rv.Map(np.tanh)).averaged is None
    assert gradient.forward_step(3 * BETA).averaged is None


def test_averagedness_above_one_is_rejected():
    with pytest.raises(ValueError, match="averaged"):
        rv.Map(np.tanh, averaged=1.5)
