"""The method of multipliers on equality-constrained norms, compared with linear programming and CVXPY."""

import cvxpy as cp
import numpy as np
import oracles
import pytest
import scipy.optimize
import scipy.sparse

import resolvent as rv


def compute_min_l1_norm(A, y, weights=1.0, is_signed=True):
    """Return the minimum of the weighted l1 norm subject to A x = y, and to x >= 0 unless `is_signed`."""
    columns = np.hstack([A, -A]) if is_signed else A
    return scipy.optimize.linprog(np.resize(weights, columns.shape[1]), A_eq=columns, b_eq=y).fun


@pytest.mark.parametrize("density", [0.05, 0.5])
@pytest.mark.parametrize("convert_matrix", [np.asarray, scipy.sparse.csr_array])
def test_optimum_matches_linear_programming(rng, density, convert_matrix):
    A = rng.normal(size=(30, 90))
    x = rng.random(90) * (rng.random(90) < density)
    weights = rng.random(90) + 0.1
    y = A @ x
    for penalty, optimum in [
        (rv.L1(), compute_min_l1_norm(A, y)),
        (3 * rv.L1(weights=weights), 3 * compute_min_l1_norm(A, y, weights)),
        (rv.L1() + rv.NonNegative(), compute_min_l1_norm(A, y, is_signed=False)),
    ]:
        result = rv.solve(penalty + rv.L2Ball(0, y) @ convert_matrix(A), tol=1e-9)
        assert result.method == "multipliers"
        assert result.objective == pytest.approx(optimum, rel=1e-8)
        assert np.allclose(A @ result.x, y, atol=1e-7)
        assert np.count_nonzero(result.x) <= 30


def test_affine_set_is_recognised_as_equality_constraint(rng):
    A = rng.normal(size=(10, 40))
    y = rng.normal(size=10)
    result = rv.solve(rv.L1() + rv.AffineSet(A, y))
    assert result.method == "multipliers"
    assert result.objective == pytest.approx(compute_min_l1_norm(A, y), rel=1e-6)


def test_group_norm_at_extreme_scales(rng):
    A = rng.normal(size=(10, 40))
    y = rng.normal(size=10)
    x = cp.Variable(40)
    optimum = oracles.compute_minimum(sum(cp.norm(x[start : start + 4]) for start in range(0, 40, 4)), [A @ x == y])
    result = rv.solve(rv.GroupL2(np.arange(40) // 4, weights=1.0) + rv.L2Ball(0, 1e20 * y) @ (1e-9 * A))
    assert result.method == "multipliers"
    assert result.objective == pytest.approx(1e29 * optimum, rel=2e-6)


def test_resumed_run_keeps_single_precision(rng):
    A = rng.normal(size=(20, 50)).astype(np.float32)
    y = rng.normal(size=20).astype(np.float32)
    problem = rv.L1() + rv.L2Ball(0, y) @ A
    with pytest.warns(rv.ConvergenceWarning):
        partial_result = rv.solve(problem, tol=1e-4, max_iter=1)
    result = rv.solve(problem, tol=1e-4, resume=partial_result)
    assert result.x.dtype == np.float32
    assert result.objective == pytest.approx(compute_min_l1_norm(A, y), rel=2e-4)
    assert result.iterations == rv.solve(problem, tol=1e-4).iterations


def test_inconsistent_equations_do_not_converge(rng):
    A = np.tile(rng.normal(size=(4, 20)), (2, 1))
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(rv.L1() + rv.L2Ball(0, np.arange(8.0)) @ A, max_iter=200)
    assert "took over" in result.explain()
