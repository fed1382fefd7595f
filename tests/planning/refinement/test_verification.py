import numpy as np
import pytest
import scipy.optimize
import torch

import resolvent as rv


def build_ill_conditioned_matrix(rng, row_count, column_count):
    """Return a matrix whose columns have equal norms, and whose smallest singular value is 1e-8."""
    left, right = (np.linalg.qr(rng.normal(size=(size, column_count)))[0] for size in (row_count, column_count))
    return (left * np.r_[np.ones(column_count - 1), 1e-8]) @ right.T, left


@pytest.mark.parametrize("column_count", [10, 450])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_least_squares_finds_the_weakest_direction(rng, column_count, convert):
    A, basis = build_ill_conditioned_matrix(rng, column_count + 5, column_count)
    y = rng.normal(size=len(A)) + 3 * basis[:, -1]
    result = rv.solve(rv.SquaredL2(convert(y)) @ convert(A))
    assert type(result.x) is type(convert(y))
    assert result.objective == pytest.approx((y @ y - np.sum((basis.T @ y) ** 2)) / 2, rel=1e-6)


def test_named_method_is_not_replaced(rng):
    A, basis = build_ill_conditioned_matrix(rng, 15, 10)
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(rv.SquaredL2(rng.normal(size=15) + 3 * basis[:, -1]) @ A, method="fista", max_iter=300)
    assert result.method == "fista"
    assert result.gap > 0.1


def test_linear_program_is_certified_and_has_exact_zeros(rng):
    A = rng.normal(size=(8, 20))
    b = A @ rng.random(20)
    cost = rng.random(20)
    expected = scipy.optimize.linprog(cost, A_eq=A, b_eq=b)
    result = rv.solve(rv.Linear(cost) + rv.L2Ball(0, b) @ A + rv.NonNegative())
    assert result.guarantee.accuracy == "certified"
    assert result.objective == pytest.approx(expected.fun, rel=1e-9)
    assert np.array_equal(result.x == 0, expected.x == 0)


@pytest.mark.parametrize(("slope", "tol"), [(1e-5, 1e-6), (1e-3, 1e-3)])
@pytest.mark.parametrize("method", ["auto", "fista"])
def test_small_unbounded_slope_is_reported(rng, slope, tol, method):
    A = np.c_[rng.normal(size=(10, 3)), np.zeros(10)]
    problem = rv.SquaredL2(np.arange(10.0)) @ A + rv.Linear([0, 0, 0, slope])
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(problem, tol=tol, method=method, max_iter=500)
    assert result.guarantee.kind == "none"
    assert method != "auto" or "unbounded" in result.outcome


def test_infeasible_problem_is_reported():
    problem = rv.SquaredL2([1.0, 2.0]) + rv.Box(upper=[1.0, -1.01]) @ np.array([[1.0, 1e-6], [-1.0, -1e-6]])
    with pytest.warns(rv.ConvergenceWarning, match="infeasible"):
        rv.solve(problem)


def test_max_iter_is_not_exceeded_by_a_takeover(rng):
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(rv.L1(rng.normal(size=20)) @ rng.normal(size=(20, 8)), max_iter=3)
    assert result.method == "admm"
    assert result.guarantee.accuracy == "estimated"


def test_interrupted_verification_returns_the_unverified_iterate(rng, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("resolvent.planning.refinement.verification.refine_solution", raise_interrupt)
    A, _ = build_ill_conditioned_matrix(rng, 15, 10)
    with pytest.warns(rv.ConvergenceWarning, match="interrupted"):
        result = rv.solve(rv.Huber(rng.normal(size=15)) @ A)
    assert result.interrupted
    assert np.isfinite(result.x).all()


def list_degenerate_problems():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(4, 9))
    cost = rng.random(9)
    is_basic = np.arange(9) < 5
    b = A @ (rng.random(9) * is_basic)
    return {
        "cone": (rv.Linear(cost) + rv.NonNegative(), 0),
        "zero optimum": (rv.Linear(cost * ~is_basic) + rv.NonNegative() + rv.L2Ball(0, b) @ A, 0),
        "homogeneous": (rv.Linear(cost) + rv.NonNegative() + rv.L2Ball(0, 0 * b) @ A, 0),
        "zero cost": (rv.Linear(0 * cost) + rv.Box(upper=b) @ A, 0),
        "zero matrix": (rv.SquaredL2(np.ones(4)) @ (0 * A), 2),
        "zero data": (rv.L1(0 * b) @ A + rv.Linear(0 * cost), 0),
        "simplex": (rv.Linear(cost - cost.min()) + rv.Simplex(), 0),
        "constant on the feasible set": (rv.Linear(A[0]) + rv.L2Ball(0, 0 * b) @ A, 0),
    }


@pytest.mark.parametrize("name", list_degenerate_problems())
def test_degenerate_problem_converges(name):
    problem, optimum = list_degenerate_problems()[name]
    result = rv.solve(problem)
    assert result.converged
    assert result.objective == pytest.approx(optimum, abs=1e-12)
