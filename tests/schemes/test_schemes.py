import warnings

import cvxpy as cp
import numpy as np
import oracles
import pytest

import resolvent as rv
from resolvent.planning.planner import SCHEMES

rng = np.random.default_rng(6)
A = rng.normal(size=(12, 8))
L = rng.normal(size=(5, 8))
y = rng.normal(size=12)
c = rng.normal(size=8)
x = cp.Variable(8)
NU = np.linalg.norm(A, 2) ** 2
L_NORM = np.linalg.norm(L, 2)
smooth = rv.SquaredL2(y) @ A
cvxpy_smooth = cp.sum_squares(A @ x - y) / 2


class LogCosh(rv.Function):
    """A user's function with a gradient, but no prox and no Lipschitz constant."""

    def _value(self, x):
        return np.sum(np.logaddexp(x, -x))

    def _grad(self, x):
        return np.tanh(x)


NEED_PROXES = {
    "proximal-point",
    "dual-forward-backward",
    "douglas-rachford",
    "peaceman-rachford",
    "admm",
    "chambolle-pock",
}
NEED_STRONG_CONVEXITY = {"dual-forward-backward"}
NEED_GRADIENTS = {"gradient"}
NEED_MANIFOLD = NEED_GRADIENTS | {"newton"}
# For each form: the problem, its CVXPY objective and constraints, and the schemes that must refuse it.
FORMS = {
    "smooth": (smooth, cvxpy_smooth, [], NEED_STRONG_CONVEXITY),
    "smooth + prox": (smooth + rv.L1(), cvxpy_smooth + cp.norm1(x), [], NEED_STRONG_CONVEXITY | NEED_GRADIENTS),
    "two proxes": (rv.L1(c) + rv.L2Ball(1), cp.norm1(x - c), [cp.norm(x) <= 1], NEED_STRONG_CONVEXITY | NEED_MANIFOLD),
    "strongly convex": (
        rv.SquaredL2(c) + 0.3 * rv.L1() @ L,
        cp.sum_squares(x - c) / 2 + 0.3 * cp.norm1(L @ x),
        [],
        NEED_MANIFOLD,
    ),
    "three terms": (
        smooth + rv.L1() @ L + rv.NonNegative(),
        cvxpy_smooth + cp.norm1(L @ x),
        [x >= 0],
        NEED_STRONG_CONVEXITY | NEED_MANIFOLD,
    ),
    "unknown constant": (
        LogCosh() @ A + rv.L1(c),
        cp.sum(cp.logistic(2 * A @ x) - A @ x) + cp.norm1(x - c),
        [],
        NEED_PROXES | NEED_GRADIENTS,
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["auto", *SCHEMES])
def test_every_scheme_reaches_the_same_minimiser(form, method):
    problem, objective, constraints, unsuitable_methods = FORMS[form]
    if method in unsuitable_methods:
        with pytest.raises(rv.UnsuitableError, match=r"cannot take .* Use method="):
            rv.solve(problem, method=method)
        return
    minimum = oracles.compute_minimum(objective, constraints)
    result = rv.solve(problem, method=method, tol=1e-8)
    assert result.objective == pytest.approx(minimum, rel=1e-7)
    assert np.allclose(result.x, x.value, atol=1e-3)


def compute_gradient(u):
    return A.T @ (A @ u - y)


def apply_soft_threshold(u, t):
    return np.sign(u) * np.maximum(abs(u) - t, 0)


def clip_negative(u):
    return np.maximum(u, 0)


def step_admm(s, g=2.0):
    u = np.linalg.solve(A.T @ A + g * L.T @ L, A.T @ y + g * L.T @ (2 * apply_soft_threshold(s, 1 / g) - s))
    return s + L @ u - apply_soft_threshold(s, 1 / g)


def step_condat_vu(z, t=0.02, s=0.5):
    u = clip_negative(z[:8] - t * (compute_gradient(z[:8]) + L.T @ z[8:]))
    return np.r_[u, np.clip(z[8:] + s * L @ (2 * u - z[:8]), -1, 1)]


def step_loris_verhoeven(z, t=0.02, s=0.5):
    w = z[:8] - t * compute_gradient(z[:8])
    v = np.clip(z[8:] + s * L @ (w - t * L.T @ z[8:]), -1, 1)
    return np.r_[w - t * L.T @ v, v]


def step_combettes_pesquet(z, g=0.02):
    def apply_monotone_operator(z):
        return np.r_[compute_gradient(z[:8]) + L.T @ z[8:], -L @ z[:8]]

    p = np.r_[
        clip_negative((z - g * apply_monotone_operator(z))[:8]),
        np.clip((z - g * apply_monotone_operator(z))[8:], -1, 1),
    ]
    return p - g * (apply_monotone_operator(p) - apply_monotone_operator(z))


def project_onto_ball(u):
    return u / max(1, np.linalg.norm(u))


LASSO = smooth + rv.L1()
THREE_TERMS = FORMS["three terms"][0]
TWO_PROXES = FORMS["two proxes"][0]
STEP = 0.02
# The published map and averagedness of each scheme.
PUBLISHED_MAPS = [
    (rv.GradientDescent(STEP), smooth, lambda z: z - STEP * compute_gradient(z), STEP * NU / 2),
    (rv.ProximalPoint(2), rv.L1(c), lambda z: c + apply_soft_threshold(z - c, 2), 0.5),
    (
        rv.ForwardBackward(STEP),
        LASSO,
        lambda z: apply_soft_threshold(z - STEP * compute_gradient(z), STEP),
        1 / (2 - STEP * NU / 2),
    ),
    (
        rv.Tseng(STEP),
        LASSO,
        lambda z: (
            (p := apply_soft_threshold(z - STEP * compute_gradient(z), STEP))
            - STEP * (compute_gradient(p) - compute_gradient(z))
        ),
        (1 + STEP * NU) / 2,
    ),
    (
        rv.DualForwardBackward(STEP),
        rv.SquaredL2(c) + rv.NonNegative() + rv.L1() @ L,
        lambda v: np.clip(v + STEP * L @ clip_negative(c - L.T @ v), -1, 1),
        1 / (2 - STEP * L_NORM**2 / 2),
    ),
    (
        rv.DouglasRachford(2),
        TWO_PROXES,
        lambda z: z + c + apply_soft_threshold(2 * project_onto_ball(z) - z - c, 2) - project_onto_ball(z),
        0.5,
    ),
    (
        rv.PeacemanRachford(2),
        TWO_PROXES,
        lambda z: 2 * (c + apply_soft_threshold(2 * project_onto_ball(z) - z - c, 2)) - (2 * project_onto_ball(z) - z),
        1,
    ),
    (
        rv.DavisYin(STEP),
        LASSO + rv.L2Ball(1),
        lambda z: (
            z
            + apply_soft_threshold(2 * project_onto_ball(z) - z - STEP * compute_gradient(project_onto_ball(z)), STEP)
            - project_onto_ball(z)
        ),
        1 / (2 - STEP * NU / 2),
    ),
    (rv.ADMM(2), smooth + rv.L1() @ L, step_admm, 0.5),
    (rv.CondatVu(STEP, 0.5), THREE_TERMS, step_condat_vu, 1 / (2 - NU / (2 * (1 / STEP - 0.5 * L_NORM**2)))),
    (rv.LorisVerhoeven(STEP, 0.5), smooth + rv.L1() @ L, step_loris_verhoeven, 1 / (2 - STEP * NU / 2)),
    (
        rv.CombettesPesquet(STEP),
        THREE_TERMS,
        step_combettes_pesquet,
        (1 + STEP * (NU + np.hypot(NU, 2 * L_NORM)) / 2) / 2,
    ),
]


@pytest.mark.parametrize(
    ("scheme", "problem", "published", "alpha"), PUBLISHED_MAPS, ids=[row[0].name for row in PUBLISHED_MAPS]
)
def test_the_map_matches_the_published_formula(scheme, problem, published, alpha, rng):
    T = rv.as_map(problem, scheme)
    z = rng.normal(size=T.start.shape)
    assert np.allclose(T(z), published(z))
    assert T.averaged.value == pytest.approx(alpha)
    assert np.allclose(T.read_out(rv.fixed_point(T, z).x), rv.solve(problem, tol=1e-12).x, atol=1e-4)


@pytest.mark.parametrize(
    "method", ["forward-backward", "davis-yin", "admm", "chambolle-pock", "condat-vu", "loris-verhoeven"]
)
def test_default_steps_give_the_stated_averagedness(method):
    T = rv.as_map(LASSO if method in ("forward-backward", "davis-yin") else THREE_TERMS + rv.L2(c), method)
    rv.testing.check_map(T, T.start.shape)


@pytest.mark.parametrize(
    "scheme",
    [
        *(rv.ForwardBackward(2.01 / NU), rv.Tseng(1.01 / NU), rv.DavisYin(2.01 / NU), rv.CombettesPesquet(1 / NU)),
        *(
            rv.CondatVu(2 / NU, 1e-3),
            rv.LorisVerhoeven(2.01 / NU, 1e-3),
            rv.LorisVerhoeven(STEP, 9),
            rv.ChambollePock(1, 1),
        ),
    ],
    ids=repr,
)
def test_steps_outside_the_range_are_refused(scheme):
    with pytest.raises(ValueError, match=r"outside the convergent range \(0, 0\."):
        rv.solve(THREE_TERMS, method=scheme)


def test_peaceman_rachford_needs_relaxation():
    with pytest.raises(ValueError, match=r"outside \(0, 1\)"):
        rv.solve(TWO_PROXES, method="peaceman-rachford", relaxation=1)


@pytest.mark.parametrize("method", ["auto", "fista", "forward-backward"])
def test_backtracking_on_a_poisson_loss(method):
    counts = np.random.default_rng(0).poisson(abs(A) @ abs(c) * 3) + 1
    minimum = oracles.compute_minimum(cp.sum(cp.kl_div(counts, abs(A) @ x)), [x >= 0])
    assert rv.solve(rv.Poisson(counts) @ abs(A) + rv.NonNegative(), method=method).objective == pytest.approx(
        minimum, rel=1e-6
    )


@pytest.mark.parametrize("size", [8, 6000])
@pytest.mark.parametrize(
    "scheme", [rv.ForwardBackward(1e-12), rv.Tseng(1e-12), rv.DouglasRachford(1e-12), rv.ADMM(1e12)], ids=repr
)
def test_tiny_steps_are_not_reported_as_convergence(scheme, size):
    problem = rv.Huber(np.arange(size) % 7.0) + 0.5 * rv.L1()
    with pytest.warns(rv.ConvergenceWarning):
        rv.solve(problem, method=scheme, x0=np.full(size, 9.0), tol=1e-4, max_iter=100)


def test_tseng_refuses_a_gradient_with_a_domain():
    with pytest.raises(rv.UnsuitableError, match="part of the space"):
        rv.solve(rv.Poisson(np.ones(12)) @ abs(A), method="tseng")


@pytest.mark.parametrize("form", [name for name in FORMS if name != "unknown constant"])
@pytest.mark.parametrize("method", ["auto", *SCHEMES])
def test_every_scheme_on_tensors(form, method, device, host_transfers):
    problem, *_, unsuitable_methods = FORMS[form]
    if method in unsuitable_methods:
        return

    def run_steps(x0, steps):
        with warnings.catch_warnings(action="ignore", category=rv.ConvergenceWarning):
            return rv.solve(problem, x0=x0, method=method, tol=0, max_iter=steps)

    # A device tests convergence at other steps, which changes an iterative prox. Working sets need NumPy arrays.
    first_step = run_steps(c, 1)
    is_iterative = "iterative" in first_step.explain() or first_step.method == "newton"
    step_count = 2 if "iterative" in first_step.explain() else 6 if method == "newton" else 20
    expected = run_steps(c, step_count)
    result = run_steps(device(c), step_count)
    assert np.allclose(device.to_numpy(result.x), expected.x, atol=0.05 if is_iterative else 1e-6)
    assert is_iterative or not host_transfers
