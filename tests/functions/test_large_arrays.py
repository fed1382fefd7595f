"""The kernels, blocks and threads that large arrays use, compared with the NumPy formulas."""

import numpy as np
import pytest

import resolvent as rv
from resolvent.backend.elementwise import apply_blockwise
from resolvent.functions.losses.transmission import Transmission

Y = np.random.default_rng(3).normal(size=(41, 53))
FUNCTIONS = {
    "l1": 0.7 * rv.L1(),
    "centred l1": rv.L1(Y),
    "squared": 2 * rv.SquaredL2(Y),
    "l2": 30 * rv.L2(Y),
    "l-infinity": 50 * rv.LInf(Y),
    "huber": rv.Huber(Y, 0.5),
    "pinball": rv.Pinball(Y, 0.8),
    "sum": rv.ElasticNet() + rv.SquaredL2(Y) + rv.Box(-0.2, 1),
    "non-negative": rv.NonNegative(),
    "l-infinity ball": rv.LInfBall(0.5, Y),
    "l1 ball": rv.L1Ball(300, Y),
    "point": rv.L1Ball(0),
    "large ball": rv.L1Ball(1e6),
    "simplex": rv.Simplex(20),
    "large simplex": rv.Simplex(1e5),
    "half-space": rv.HalfSpace(Y, -500),
    "distance": rv.Distance(rv.Box(0, 1)),
    "envelope": rv.L21().envelope(3.0),
    "poisson": rv.Poisson(Y.round() ** 2, weights=abs(Y)),
    "unweighted poisson": rv.Poisson(Y.round() ** 2, 2.0, 0.1),
    "squared distance": rv.SquaredDistance(rv.Box(0, 1)),
    "hinge": rv.Hinge(np.sign(Y)),
    "logistic": rv.Logistic(np.sign(Y)),
    "transmission": Transmission(Y),
    "tanh": rv.activation("tanh"),
}


@pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-11), (np.float32, 2e-5)])
def test_fast_paths_match_the_reference_formulas(
    f, dtype, tol, rng, force_multiple_chunks, disable_kernels, monkeypatch
):
    x = rng.normal(size=Y.shape).astype(dtype)
    original = x.copy()
    with monkeypatch.context() as patch:
        patch.setattr("resolvent.backend.elementwise.GRAIN_SIZE", 64)
        patch.setattr("resolvent.backend.elementwise._BLOCK_SIZE", 300)
        fast = f.prox(x, 0.6)
    value = f(fast)
    assert fast.dtype == dtype
    assert np.array_equal(x, original)
    disable_kernels()
    reference = f.prox(x, 0.6)
    assert np.allclose(fast, reference, rtol=tol, atol=tol)
    assert np.array_equal(fast == 0, reference == 0)
    assert value == pytest.approx(f(reference), rel=tol)


@pytest.mark.parametrize("f", [rv.L1(), rv.Box(0, 1), rv.L1Ball(), rv.Simplex()], ids=repr)
def test_nan_propagates_through_the_prox(f):
    assert np.isnan(f.prox(np.where(Y > 2, np.nan, Y))[Y > 2]).all()


@pytest.mark.parametrize("axis", [None, 0])
def test_simplex_projection_of_a_long_float32_vector_has_the_correct_sum(axis, rng):
    x = (1 + rng.random(10**6)).astype(np.float32)
    assert rv.Simplex(1e5, axis).prox(x).sum(dtype=float) == pytest.approx(1e5, rel=1e-6)


def test_blockwise_evaluation_inherits_errstate(force_multiple_chunks):
    with np.errstate(divide="ignore"):
        assert np.isinf(apply_blockwise(np.reciprocal, np.zeros(2**18))).all()


@pytest.mark.parametrize("offset", [0, 1e4])
def test_iterative_prox_in_single_precision_matches_double_precision(offset):
    x = (offset + Y).astype(np.float32)
    actual, expected = rv.TV().prox(x, 0.3), rv.TV().prox(x.astype(float), 0.3)
    assert actual.dtype == np.float32
    assert abs(actual - expected).max() < 0.02
