"""Every convex function, compared with CVXPY and checked against the laws."""

import cvxpy as cp
import numpy as np
import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import resolvent as rv

_rng = np.random.default_rng(2)
Y = _rng.normal(size=(3, 4))
WEIGHTS = _rng.random((3, 4)) * (_rng.random((3, 4)) > 0.2)
TIGHT_FRAME = np.linalg.qr(_rng.normal(size=(3, 3)))[0][:2] * 2
TALL_MATRIX = _rng.normal(size=(5, 3))
COUNTS = _rng.poisson(1, (3, 4))
SIGNS = np.sign(Y)
GROUPS = np.array([["b"] * 4, ["c"] * 4, ["a"] * 4])
# Each entry is a function and a builder of its CVXPY equivalent, which returns (value, constraints).
CATALOGUE = {
    "squared": (rv.SquaredL2(Y), lambda x: (cp.sum_squares(x - Y) / 2, [])),
    "weighted squared": (
        rv.SquaredL2(Y, weights=WEIGHTS),
        lambda x: (cp.sum(cp.multiply(WEIGHTS, (x - Y) ** 2)) / 2, []),
    ),
    "l1": (0.7 * rv.L1(), lambda x: (0.7 * cp.sum(cp.abs(x)), [])),
    "weighted l1": (rv.L1(Y, weights=WEIGHTS), lambda x: (cp.sum(cp.multiply(WEIGHTS, cp.abs(x - Y))), [])),
    "l21": (rv.L21(), lambda x: (cp.sum(cp.norm(x, axis=0)), [])),
    "l21 rows": (rv.L21(axis=1), lambda x: (cp.sum(cp.norm(x, axis=1)), [])),
    "box": (rv.Box(-WEIGHTS, 0.5), lambda x: (0, [x >= -WEIGHTS, x <= 0.5])),
    "non-negative": (rv.NonNegative(), lambda x: (0, [x >= 0])),
    "diagonal": (rv.L1(Y) @ rv.Diagonal(WEIGHTS), lambda x: (cp.sum(cp.abs(cp.multiply(WEIGHTS, x) - Y)), [])),
    "full diagonal": (rv.L1(Y) @ rv.Diagonal(Y), lambda x: (cp.sum(cp.abs(cp.multiply(Y, x) - Y)), [])),
    "frame": (rv.L1() @ rv.as_operator(TIGHT_FRAME, columns=4), lambda x: (cp.sum(cp.abs(TIGHT_FRAME @ x)), [])),
    "least squares": (
        rv.SquaredL2(y=1) @ rv.as_operator(TALL_MATRIX, 4),
        lambda x: (cp.sum_squares(TALL_MATRIX @ x - 1) / 2, []),
    ),
    "direct sum": (
        rv.SquaredL2(Y) + 0.3 * rv.L1() + rv.Box(-0.2, 1),
        lambda x: (cp.sum_squares(x - Y) / 2 + 0.3 * cp.sum(cp.abs(x)), [x >= -0.2, x <= 1]),
    ),
    "iterative sum": (
        rv.L21() + rv.L1(Y),
        lambda x: (cp.sum(cp.norm(x, axis=0)) + cp.sum(cp.abs(x - Y)), []),
    ),
    "huber": (
        rv.Huber(Y, 0.5, weights=WEIGHTS),
        lambda x: (cp.sum(cp.multiply(WEIGHTS, cp.huber(x - Y, 0.5))) / 2, []),
    ),
    "pinball": (rv.Pinball(Y, 0.8), lambda x: (cp.sum(cp.maximum(0.8 * (Y - x), 0.2 * (x - Y))), [])),
    "poisson": (rv.Poisson(COUNTS), lambda x: (cp.sum(cp.kl_div(COUNTS, x)), [])),
    "poisson with gain": (rv.Poisson(COUNTS, 3, WEIGHTS), lambda x: (cp.sum(cp.kl_div(COUNTS, 3 * x + WEIGHTS)), [])),
    "logistic": (
        rv.Logistic(SIGNS, weights=WEIGHTS),
        lambda x: (cp.sum(cp.multiply(WEIGHTS, cp.logistic(-cp.multiply(SIGNS, x)))), []),
    ),
    "hinge": (rv.Hinge(SIGNS), lambda x: (cp.sum(cp.pos(1 - cp.multiply(SIGNS, x))), [])),
    "linear": (rv.Linear(Y), lambda x: (cp.sum(cp.multiply(Y, x)), [])),
    "l2": (rv.L2(Y), lambda x: (cp.norm(x - Y, "fro"), [])),
    "l-infinity": (rv.LInf(Y), lambda x: (cp.max(cp.abs(x - Y)), [])),
    "elastic net": (rv.ElasticNet(l1_ratio=0.3), lambda x: (0.3 * cp.sum(cp.abs(x)) + 0.35 * cp.sum_squares(x), [])),
    "groups": (rv.GroupL2(GROUPS, [1, 2, 0.5]), lambda x: (cp.norm(x, axis=1) @ [2, 0.5, 1], [])),
    "sparse groups": (rv.SparseGroup(GROUPS), lambda x: (cp.sum(cp.abs(x)) / 2 + cp.sum(cp.norm(x, axis=1)) / 2, [])),
    "nuclear": (2 * rv.Nuclear(), lambda x: (2 * cp.normNuc(x), [])),
    "l1 ball": (rv.L1Ball(1.5, Y), lambda x: (0, [cp.sum(cp.abs(x - Y)) <= 1.5])),
    "l2 ball": (rv.L2Ball(1.5), lambda x: (0, [cp.norm(x, "fro") <= 1.5])),
    "l-infinity ball": (rv.LInfBall(0.5, Y), lambda x: (0, [cp.abs(x - Y) <= 0.5])),
    "simplex": (rv.Simplex(2), lambda x: (0, [x >= 0, cp.sum(x) == 2])),
    "simplex rows": (rv.Simplex(axis=-1), lambda x: (0, [x >= 0, cp.sum(x, axis=1) == 1])),
    "half-space": (rv.HalfSpace(Y, -1), lambda x: (0, [cp.sum(cp.multiply(Y, x)) <= -1])),
    "distance": (rv.Distance(rv.NonNegative()), lambda x: (cp.norm(cp.neg(x), "fro"), [])),
    "squared distance": (rv.SquaredDistance(rv.NonNegative()), lambda x: (cp.sum_squares(cp.neg(x)) / 2, [])),
    "envelope": (rv.L1().envelope(0.5), lambda x: (cp.sum(cp.huber(x, 0.5)), [])),
    "translation": (rv.L21().translated(Y), lambda x: (cp.sum(cp.norm(x - Y, axis=0)), [])),
    "conjugate": (rv.L21().conjugate(), lambda x: (0, [cp.norm(x, axis=0) <= 1])),
    "bounded square": (rv.AtMost(3 * rv.SquaredL2(Y), 1), lambda x: (0, [1.5 * cp.sum_squares(x - Y) <= 1])),
    "bounded huber": (rv.AtMost(rv.Huber(Y), 0.7), lambda x: (0, [cp.sum(cp.huber(x - Y)) <= 1.4])),
    "translated tv": (rv.TV().translated(Y), lambda x: (oracles.build_tv_expression(cp.vec(x - Y, "C"), (3, 4)), [])),
    "tv": (rv.TV(), lambda x: (oracles.build_tv_expression(cp.vec(x, "C"), (3, 4)), [])),
    "anisotropic tv": (
        rv.TV(isotropic=False),
        lambda x: (oracles.build_tv_expression(cp.vec(x, "C"), (3, 4), False), []),
    ),
    "coupled tv": (
        rv.TV(channel_axis=0, spacing=2),
        lambda x: (oracles.build_tv_expression(cp.vec(x, "C"), (3, 4), True, 0, [2]), []),
    ),
}
WIDE_MATRIX = _rng.normal(size=(4, 30))
FIRST, SECOND = rv.unknowns(10, 20)


@pytest.mark.parametrize("name", CATALOGUE)
def test_value_and_prox_match_cvxpy(name, rng):
    f, build = CATALOGUE[name]
    z = rng.normal(size=(3, 4))
    x = cp.Variable((3, 4))
    value, constraints = build(x)
    minimum = oracles.compute_minimum(0.6 * value + cp.sum_squares(x - z) / 2, constraints)
    p = f.prox(z, 0.6)
    assert np.allclose(p, x.value, atol=3e-4)
    assert 0.6 * f(p) + np.sum((p - z) ** 2) / 2 == pytest.approx(minimum, rel=1e-7)


@pytest.mark.parametrize("name", CATALOGUE)
def test_prox_preserves_dtype_and_accepts_read_only_input(name, rng):
    f = CATALOGUE[name][0]
    z = rng.normal(size=(3, 4))
    z.flags.writeable = False
    assert f.prox(z.astype(np.float32)).dtype == np.float32


# These proxes synchronise with the host: iterative ones for their stopping test, and an SVD for its status code.
SYNCHRONISING = {
    "nuclear",
    "frame",
    "least squares",
    "iterative sum",
    "bounded huber",
    *(name for name in CATALOGUE if "tv" in name),
}


@pytest.mark.parametrize("name", CATALOGUE)
def test_tensors_agree_and_stay_on_their_device(name, device, rng):
    f = CATALOGUE[name][0]
    z = rng.normal(size=(3, 4))
    tensor = device(z)
    expected = f.prox(z, 0.6)
    assert np.allclose(device.to_numpy(f.prox(tensor, 0.6)), expected, atol=1e-4 if name in SYNCHRONISING else 1e-9)
    assert f(device(expected)) == pytest.approx(f(expected))
    if f.has_grad:
        assert np.allclose(device.to_numpy(f.grad(device(expected))), f.grad(expected))
    if name not in SYNCHRONISING:
        single = device(z.astype(np.float32))
        f.prox(single)
        with device.assert_no_host_transfer():
            assert f.prox(single).dtype == torch.float32


@pytest.mark.parametrize("name", CATALOGUE)
def test_gradients_of_the_prox_match_finite_differences(name, rng):
    f = CATALOGUE[name][0]
    z = rng.normal(size=(3, 4))
    z = z if f.has_prox else 4 * z
    step = 1e-6 if f.has_prox else 1e-3
    oracles.check_gradients(
        lambda x, weight: (weight * f).prox(x, 0.6), (z, 0.8), step=step, rel=1e-5 if f.has_prox else 1e-2
    )


@pytest.mark.parametrize("name", CATALOGUE)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_function_satisfies_the_laws(name, seed):
    f = CATALOGUE[name][0]
    rv.testing.check_function(f, (3, 4), seed=seed)
    if not f.real_only:
        rv.testing.check_function(f, (3, 4), like=np.zeros(1, complex), seed=seed)


@pytest.mark.parametrize(
    ("f", "build"),
    [
        (rv.TV1D(), lambda x: (cp.tv(x), [])),
        (rv.TV1D() + 0.2 * rv.L1() + rv.Box(-1, 0.4), lambda x: (cp.tv(x) + 0.2 * cp.norm1(x), [x >= -1, x <= 0.4])),
        (rv.AffineSet(WIDE_MATRIX, WIDE_MATRIX[:, 0]), lambda x: (0, [WIDE_MATRIX @ x == WIDE_MATRIX[:, 0]])),
        (rv.AffineSet(WIDE_MATRIX[[0, 1, 0]], 0), lambda x: (0, [WIDE_MATRIX[:2] @ x == 0])),
        (rv.L1() @ FIRST + rv.Simplex() @ SECOND, lambda x: (cp.norm1(x[:10]), [x[10:] >= 0, cp.sum(x[10:]) == 1])),
    ],
)
@pytest.mark.parametrize("step", [0.05, 0.7, 100])
def test_prox_of_a_vector_function_matches_cvxpy(f, build, step, rng):
    z = rng.normal(size=30)
    x = cp.Variable(30)
    value, constraints = build(x)
    oracles.compute_minimum(step * value + cp.sum_squares(x - z) / 2, constraints)
    assert f.has_prox
    assert np.allclose(f.prox(z, step), x.value, atol=1e-5)
    rv.testing.check_function(f, 30)


def test_conjugate_of_a_quadratic_is_smooth():
    conjugate = (2 * rv.SquaredL2(Y)).conjugate()
    assert np.allclose(conjugate.grad(WEIGHTS), Y + WEIGHTS / 2)
    assert conjugate.lipschitz().value == 0.5


def test_complex_threshold_keeps_the_phase():
    assert rv.L1().prox(np.array([3 + 4j]), 1.0) == pytest.approx([2.4 + 3.2j])


def test_constraints_are_infinite_outside():
    assert rv.NonNegative()([1.0, -1e-3]) == rv.L1().conjugate()([1.01]) == np.inf


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rv.L1(0.1), r"0.1 \* rv.L1"),
        (lambda: rv.TV(0.1), "positional"),
        (lambda: rv.L21(0.1), "weight"),
        (lambda: rv.L1() * 2, "ambiguous"),
        (lambda: np.ones(3) * rv.L1(), "real number"),
        (lambda: -1 * rv.L1(), "at least 0"),
        (lambda: rv.SquaredL2([1, np.inf]), "infinity"),
        (lambda: rv.SquaredL2(Y) + rv.L1(Y.T), "disagree"),
        (lambda: rv.SquaredL2(Y) @ TALL_MATRIX, "takes shape"),
        (lambda: rv.Logistic([0, 1]), "2 . labels - 1"),
        (lambda: rv.Poisson([-1]), "at least 0"),
        (lambda: rv.Nuclear()(np.ones(3)), "matrix"),
        (lambda: rv.AffineSet([[1.0], [1.0]], [0, 1]), "infeasible"),
        (lambda: rv.AtMost(rv.L1(), -1).prox([1.0]), "infeasible"),
        (lambda: rv.AtMost(rv.L2(), -1).prox([1.0]), "infeasible"),
        (lambda: rv.TV1D().prox([]), "takes a vector"),
        (lambda: rv.activation("gelu"), "not proxes"),
        (lambda: rv.Distance(rv.L1()), "needs a set"),
        (lambda: rv.Box(1, 0), "empty"),
        (lambda: rv.Box(0, 1).prox([1j]), "real"),
        (lambda: rv.L1().grad([1.0]), "not differentiable"),
        (lambda: rv.L1().prox([1.0], 0), "step"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("create_function", "parameters"),
    [
        (rv.TV1D, ()),
        (lambda y: rv.L2(y), (Y[0],)),
        (lambda y: rv.LInf(y=y), (0.3,)),
        (lambda y, w: rv.SquaredL2(y=y, weights=w), (0.0, 1.0)),
        (lambda y, w: rv.L1(y, weights=w), (Y[0], WEIGHTS[0] + 0.1)),
        (lambda w: rv.Cauchy(weights=w), (1.0,)),
        (lambda y, b: rv.Poisson(y, background=b), (COUNTS[0] + 1.0, 0.0)),
        (lambda low, high: rv.Box(low, high), (-0.1, WEIGHTS[0] + 0.1)),
        (lambda normal: rv.HalfSpace(normal, -9), (Y[0],)),
        (lambda b: rv.AffineSet(Y[:2], b), (Y[2, :2],)),
        (lambda w: rv.GroupL2([0, 0, 1, 1], w), (np.array([0.1, 0.2]),)),
        (lambda y: rv.AtMost(rv.Huber(y), 0.1), (Y[0],)),
        (lambda y, w: rv.AtMost(rv.L1(y, weights=w), 0.5), (Y[0], 1.0)),
        (lambda t: rv.L21().translated(t), (0.2,)),
        (lambda d: rv.L1() @ rv.Diagonal(d), (np.ones(4),)),
    ],
)
def test_prox_gradients_with_respect_to_parameters(create_function, parameters, rng):
    oracles.check_gradients(
        lambda x, w, *values: (w * create_function(*values)).prox(x), (rng.normal(size=4), 0.2, *parameters)
    )


def test_a_narrow_envelope_has_an_accurate_gradient(rng):
    x = rng.normal(size=20).astype(np.float32)
    assert np.allclose(rv.L1().envelope(1e-8).grad(x), np.sign(x))
