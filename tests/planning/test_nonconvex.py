"""`solve` on non-convex problems: which point it finds, and what it guarantees about that point."""

import numpy as np
import pytest
import scipy.optimize

import resolvent as rv

# Each value is a problem and initial points near its stationary points or on its plateaus.
COUNTEREXAMPLES = {
    "one entry": (rv.SquaredL2([7.0]) + 12 * rv.LogSum(), [[0.0], [5.0]]),
    "full row rank": (rv.SquaredL2([5.0]) @ np.array([[1.0, 2.0]]) + rv.LogSum(), [[4.828, 0], [0, 2.427]]),
    "three points": (rv.Cauchy([-3.0, 3, 3]) @ np.ones((3, 1)), [[-2.60], [2.92]]),
    "infinite slope": (rv.SquaredL2([1.0, 2.0]) @ np.array([[1.0, 0.3], [0, 1]]) + 0.1 * rv.Lp(), [[0.0, 0.0]]),
    "far from the data": (rv.Welsch([1.0, 2.0]) @ np.eye(2), [[100.0, 100.0]]),
    "on the plateau": (rv.MCP([1.0]), [[100.0]]),
}


@pytest.mark.filterwarnings("ignore::resolvent.ConvergenceWarning")
@pytest.mark.parametrize("name", COUNTEREXAMPLES)
@pytest.mark.parametrize("method", ["auto", "forward-backward", "admm"])
def test_local_minimum_is_not_reported_as_global(name, method):
    problem, initial_points = COUNTEREXAMPLES[name]
    for x0 in initial_points:
        result = rv.solve(problem, x0=x0, method=method, max_iter=2000)
        if result.guarantee.kind == "global minimum":
            assert result.objective < 1e-9
        assert result.gap is None


@pytest.mark.parametrize(("x0", "expected_objective"), [([4.8, 0], 1.777), ([0, 2.4], 1.242), (None, 1.242)])
def test_x0_selects_the_local_minimum_and_the_default_selects_the_lower_one(x0, expected_objective):
    problem, _ = COUNTEREXAMPLES["full row rank"]
    result = rv.solve(problem, x0=x0)
    assert result.objective == pytest.approx(expected_objective, abs=1e-3)
    assert result.guarantee.kind == "stationary point"


def build_nearly_convex_problem(name, rng, weight_ratio):
    """Return a problem and its unknown's shape. The weight is `weight_ratio` times the largest that keeps it convex."""
    if name == "matrix":
        A = rng.normal(size=(30, 8))
        max_weight = np.linalg.svdvals(A)[-1] ** 2
        return rv.SquaredL2(3 * rng.normal(size=30)) @ A + weight_ratio * max_weight * rv.LogSum(), (8,)
    if name == "signal":
        shape = (40,)
        squared_gradient_norm = 4 * np.sin(np.pi * 39 / 80) ** 2
        max_weight = 4 / squared_gradient_norm
        profile = rv.Cauchy()
    else:
        shape = (12, 12)
        squared_gradient_norm = 8 * np.sin(np.pi * 11 / 24) ** 2
        max_weight = 1 / (4 * squared_gradient_norm)
        profile = rv.LogSum(delta=0.5)
    return rv.SquaredL2(rng.normal(size=shape)) + weight_ratio * max_weight * rv.TV(profile=profile), shape


@pytest.mark.parametrize("name", ["matrix", "signal", "image"])
def test_convex_sum_with_a_nonconvex_term_has_one_minimum(name, rng):
    problem, shape = build_nearly_convex_problem(name, rng, 0.98)
    results = [rv.solve(problem, x0=5 * rng.normal(size=shape), tol=1e-8) for _ in range(20)]
    for result in results:
        assert result.guarantee.kind == "global minimum"
        assert result.guarantee.basis == "proved"
        assert result.objective == pytest.approx(results[0].objective, rel=3e-8)
    nonconvex_problem, _ = build_nearly_convex_problem(name, rng, 1.02)
    assert rv.solve(nonconvex_problem).guarantee.kind == "stationary point"


@pytest.mark.parametrize("loss", [rv.Cauchy, rv.Welsch])
def test_only_a_consistent_system_attains_the_lower_bound(loss, rng):
    A = rng.normal(size=(5, 9))
    assert rv.solve(loss(rng.normal(size=5)) @ A).guarantee.kind == "global minimum"
    assert rv.solve(loss(rng.normal(size=9)) @ A.T).guarantee.kind == "stationary point"


@pytest.mark.parametrize("method", ["fista", "forward-backward", "admm", "newton"])
@pytest.mark.parametrize("penalty", [rv.LogSum(delta=0.3), rv.MCP(), rv.Lp(), rv.Admissible(np.arctan)], ids=repr)
def test_method_reaches_a_stationary_point(method, penalty, rng):
    A = rng.normal(size=(30, 50)) / 3
    loss = rv.Cauchy(A[:, :4].sum(1) * 3 + rng.standard_t(2, 30) / 5) @ A
    result = rv.solve(loss + penalty, method=method, tol=1e-9, max_iter=1500)
    support = result.x != 0
    loss_gradient = loss.grad(result.x)
    assert 0 < support.sum() < 20
    assert abs(loss_gradient + penalty.derivative(result.x))[support].max() < 1e-3
    assert abs(loss_gradient)[~support].max() <= penalty.profile.slope(np.zeros(1))[0] + 1e-3
    assert result.guarantee.kind == "stationary point"
    assert result.guarantee.basis == penalty.profile.basis


def test_accelerated_steps_never_increase_the_objective(rng):
    problem = rv.SquaredL2(rng.normal(size=30)) @ rng.normal(size=(30, 60)) + rv.LogSum(delta=0.2)
    objectives = []
    accelerated = rv.solve(problem, x0=np.ones(60), callback=lambda snapshot: objectives.append(snapshot.objective))
    unaccelerated = rv.solve(problem, x0=np.ones(60), method="forward-backward")
    assert np.all(np.diff(objectives) <= 1e-12)
    assert 2 * accelerated.iterations < unaccelerated.iterations


def test_matrix_free_operator_with_a_smooth_profile_matches_lbfgs(rng):
    A = rng.normal(size=(700, 620)) / 25
    y = rng.normal(size=700)
    D = rv.Gradient((620,))
    operator = rv.Operator(lambda x: A @ x, lambda v: A.T @ v, 620, 700)
    problem = rv.SquaredL2(y) @ operator + rv.TV(profile=rv.Cauchy())
    result = rv.solve(problem, tol=1e-8)
    assert "conjugate gradients" in result.explain()
    reference = scipy.optimize.minimize(
        problem, result.x, jac=lambda x: A.T @ (A @ x - y) + D.H(rv.Cauchy().grad(D(x))), method="L-BFGS-B"
    )
    assert reference.fun == pytest.approx(result.objective, rel=1e-7)


@pytest.mark.parametrize("loss", [rv.Cauchy, rv.Welsch, rv.LogSum])
def test_constraint_on_a_robust_loss_ignores_outliers(loss, rng):
    A = rng.normal(size=(60, 30))
    x_true = np.pad([3.0, -2, 4], (0, 27))
    y = A @ x_true + 0.05 * rng.normal(size=60) + 30 * (np.arange(60) < 5)
    data_term = loss(y, delta=0.3) @ A
    result = rv.solve(rv.L1() + rv.AtMost(data_term, data_term(x_true)), tol=1e-5)
    assert result.guarantee.kind == "stationary point"
    assert data_term(result.x) == pytest.approx(data_term(x_true), rel=1e-4)
    assert result.x == pytest.approx(x_true, abs=0.05)


@pytest.mark.parametrize(
    ("method", "message"), [("chambolle-pock", "not convex"), (rv.ForwardBackward(step=1.5), "convergent range")]
)
def test_method_or_step_that_requires_convexity_is_rejected(method, message):
    problem, _ = COUNTEREXAMPLES["one entry"]
    with pytest.raises(ValueError, match=message):
        rv.solve(problem, method=method)


def test_log_penalty_recovers_more_signals_than_l1_and_improves_on_its_solution():
    penalty = rv.LogSum(delta=0.3)
    l1_recovery_count = log_recovery_count = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        A = rng.normal(size=(28, 100))
        x_true = np.pad(rng.normal(size=10), (0, 90))
        constraint = rv.AffineSet(A, A @ x_true)
        x_l1 = rv.solve(rv.L1() + constraint, tol=1e-4).x
        x_log = rv.solve(penalty + constraint, tol=1e-4).x
        assert penalty(x_log) <= 1.001 * penalty(x_l1)
        l1_recovery_count += np.allclose(x_l1, x_true, atol=1e-2)
        log_recovery_count += np.allclose(x_log, x_true, atol=1e-2)
    assert log_recovery_count > l1_recovery_count
