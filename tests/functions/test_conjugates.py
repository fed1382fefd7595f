"""The closed forms of the conjugates, and the projections onto their domains."""

import numpy as np
import pytest

import resolvent as rv
from resolvent.functions.calculus.sums import Sum
from resolvent.functions.losses.transmission import Transmission

SIZE = 12
_rng = np.random.default_rng(5)
Y, C = _rng.normal(size=(2, SIZE))
MASK = np.arange(SIZE) % 3 > 0
WEIGHTS = (0.2 + _rng.random(SIZE)) * MASK
COUNTS = _rng.poisson(1.5, SIZE)
LOWER = np.where(np.arange(SIZE) % 2, -np.inf, -0.4)
UPPER = np.where(np.arange(SIZE) % 4 < 2, np.inf, 0.7)
GROUPS = np.arange(SIZE) // 4
FIRST, SECOND, _ = rv.unknowns(5, 4, 3)

# WEIGHTS has zeros, and LOWER and UPPER have infinite entries.
FUNCTIONS = {
    "squared": rv.SquaredL2(Y, weights=WEIGHTS),
    "squared, scalar centre": 3 * rv.SquaredL2(y=0.3, weights=2),
    "squared, zero weight": rv.SquaredL2(Y, weights=0),
    "l1": 0.3 * rv.L1(Y, weights=WEIGHTS),
    "l1, zero weight": 0 * rv.L1(),
    "huber": rv.Huber(Y, 0.5, weights=WEIGHTS),
    "pinball": rv.Pinball(Y, 0.8, weights=WEIGHTS),
    "poisson": rv.Poisson(COUNTS, 3, abs(Y), weights=WEIGHTS),
    "transmission": Transmission(Y, weights=5 * WEIGHTS),
    "transmission, scalar weight": 2 * Transmission(Y),
    "logistic": rv.Logistic(np.sign(Y), weights=WEIGHTS),
    "hinge": rv.Hinge(np.sign(Y), weights=WEIGHTS),
    "linear": rv.Linear(C),
    "l2": 2 * rv.L2(Y),
    "l-infinity": rv.LInf(y=0.5),
    "groups": rv.GroupL2(GROUPS, [0, 2, 0.5]),
    "tv1d": 0.4 * rv.TV1D(),
    "box": rv.Box(LOWER, UPPER),
    "box, no bounds": rv.Box(),
    "l1 ball": rv.L1Ball(1.5, Y),
    "l2 ball": rv.L2Ball(1.5, 0.2),
    "point": rv.L2Ball(0, Y),
    "l-infinity ball": rv.LInfBall(0.5, Y),
    "simplex": rv.Simplex(2),
    "half-space": rv.HalfSpace(Y, -1),
    "affine set": rv.AffineSet([Y, C], [1, 2]),
    "sublevel set": rv.AtMost(2 * rv.L1(Y), 1),
    "distance": rv.Distance(rv.Box(LOWER, UPPER)),
    "envelope": rv.L1(Y, weights=WEIGHTS).envelope(0.5),
    "translation": rv.Box(LOWER, UPPER).translated(Y),
    "conjugate": 2 * rv.Huber(Y).conjugate(),
    "diagonal": rv.Huber(Y) @ rv.Diagonal(C),
    "masked l1": rv.L1(Y) @ rv.Diagonal(C * MASK),
    "masked poisson": rv.Poisson(COUNTS, background=0.5) @ rv.Diagonal(WEIGHTS),
    "sum of one": Sum([rv.L1(Y)]),
    "sum with linear": rv.Box(LOWER, UPPER) + 2 * rv.Linear(C),
    "sum of linear": rv.Linear(Y) + rv.Linear(C),
    "elastic net": rv.ElasticNet(),
    "strongly convex sum": rv.SquaredL2(Y, weights=WEIGHTS + 0.1) + rv.Huber(C) + rv.Box(LOWER, UPPER),
    "strongly convex tv1d": rv.SquaredL2(Y) + rv.TV1D() + rv.NonNegative(),
    "sparse groups": rv.SparseGroup(GROUPS),
    "non-negative l1": 0.3 * rv.L1() + rv.NonNegative(),
    "bounded l1": 0.7 * (0.3 * rv.L1() + rv.Box(LOWER, UPPER)),
    "l1 away from zero": rv.L1() + rv.Box(0.5, 2),
    "bounded squared": rv.SquaredL2(Y, weights=WEIGHTS) + rv.Box(LOWER, UPPER),
    "blocks": rv.L1() @ FIRST + rv.Simplex() @ SECOND,
}
parametrize_functions = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


@parametrize_functions
@pytest.mark.parametrize("step", [0.05, 1.0, 7.0])
def test_fenchel_young_equality_holds_at_a_subgradient(f, step, rng):
    x = 2 * rng.normal(size=SIZE)
    point = f.prox(x, step)
    subgradient = (x - point) / step
    value, distance = f.conjugate().evaluate_at_projection(subgradient)
    assert distance < 1e-10
    assert f(point) + value == pytest.approx(point @ subgradient, rel=1e-7, abs=1e-7)


@parametrize_functions
def test_the_domain_projection_is_the_limit_of_the_conjugate_prox(f, rng):
    v = 3 * rng.normal(size=SIZE)
    projected = f._project_onto_conjugate_domain(v)
    assert np.allclose(v if projected is None else projected, f.conjugate().prox(v, 1e-9), atol=1e-3)


@parametrize_functions
def test_fenchel_young_inequality_holds_at_a_projected_dual(f, rng):
    for _ in range(5):
        x, v = f.prox(3 * rng.normal(size=SIZE)), 3 * rng.normal(size=SIZE)
        projected = f._project_onto_conjugate_domain(v)
        v = v if projected is None else projected
        assert f(x) + f._evaluate_conjugate(v) >= x @ v - 1e-9


@parametrize_functions
def test_conjugates_agree_on_tensors(f, device, rng):
    v = 0.1 * rng.normal(size=SIZE)
    assert f.conjugate().evaluate_at_projection(device(v)) == pytest.approx(
        f.conjugate().evaluate_at_projection(v), abs=1e-9
    )


@pytest.mark.parametrize("f", [rv.TV(), rv.L21() + rv.L1(Y), rv.L1() @ np.outer(Y, C)], ids=repr)
def test_a_conjugate_without_a_closed_form_raises(f):
    with pytest.raises(TypeError, match="no formula"):
        f._evaluate_conjugate(np.zeros(SIZE))
