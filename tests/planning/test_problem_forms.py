"""`solve` on several unknowns, constraints, ill-conditioned matrices, and problems without a solution."""

from functools import partial

import cvxpy as cp
import numpy as np
import oracles
import pytest
import scipy.optimize
import scipy.sparse

import resolvent as rv

TALL_MATRIX = np.random.default_rng(0).normal(size=(6, 4))
UNSOLVABLE_PROBLEMS = {
    "unattainable residual bound": rv.L1() + rv.AtMost(rv.L2(np.arange(6.0) ** 3) @ TALL_MATRIX, 0.1),
    "disjoint": rv.L2Ball(1, np.zeros(4)) + rv.Box(0.51, 2),
    "marginally disjoint": rv.SquaredL2(np.ones(4)) + rv.Simplex() + rv.HalfSpace(np.ones(4), 0.999),
    "marginally unbounded": rv.Linear(np.ones(4)) + 0.999 * rv.L1(),
    "unbounded": rv.Linear(TALL_MATRIX[5]) + rv.Box(-1, 1) @ TALL_MATRIX[:3],
}


def sample_orthogonal_matrix(rng, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def test_robust_pca_matches_cvxpy(rng):
    M = np.outer(rng.normal(size=6), rng.normal(size=7)) + 5 * (rng.random((6, 7)) < 0.1)
    L = cp.Variable(M.shape)
    S = cp.Variable(M.shape)
    optimum = oracles.compute_minimum(cp.sum_squares(L + S - M) / 2 + cp.normNuc(L) + 0.4 * cp.sum(cp.abs(S)))
    low_rank, sparse = rv.unknowns(M.shape, M.shape)
    problem = rv.SquaredL2(M) @ (low_rank + sparse) + rv.Nuclear() @ low_rank + 0.4 * rv.L1() @ sparse
    result = rv.solve(problem, x0=(M, 0 * M))
    assert result.objective == pytest.approx(optimum, rel=1e-6)
    assert np.allclose(result.x[1], S.value, atol=1e-2)
    assert np.linalg.matrix_rank(result.x[0]) < 4


def test_tgv_matches_cvxpy(rng):
    y = np.add.outer(np.arange(5), np.arange(6.0)) + 0.3 * rng.normal(size=(5, 6))
    D0, D1 = (
        oracles.build_dense_matrix(partial(oracles.compute_forward_difference, axis=axis), y.shape) for axis in (0, 1)
    )
    x = cp.Variable(30)
    w = cp.Variable((2, 30))
    shear = (D0 @ w[1] + D1 @ w[0]) / np.sqrt(2)
    first_order = cp.vstack([D0 @ x, D1 @ x]) - w
    second_order = cp.vstack([D0 @ w[0], D1 @ w[1], shear])
    tgv = cp.sum(cp.norm(first_order, axis=0) + 2 * cp.norm(second_order, axis=0))
    optimum = oracles.compute_minimum(cp.sum_squares(x - y.ravel()) / 2 + 0.2 * tgv)
    image, vector_field = rv.unknowns(y.shape, (2, *y.shape))
    result = rv.solve(rv.SquaredL2(y) @ image + 0.2 * rv.TGV(image, vector_field))
    assert result.objective == pytest.approx(optimum, rel=1e-6)


@pytest.mark.parametrize("column_count", [20, 150])
def test_constrained_l1_matches_cvxpy(rng, column_count):
    A = rng.normal(size=(10, column_count))
    y = rng.normal(size=10)
    x = cp.Variable(column_count)
    for constraint, cvxpy_constraint in [
        (rv.AtMost(rv.L2(y) @ A, 0.5), cp.norm(A @ x - y) <= 0.5),
        (rv.AtMost(rv.SquaredL2(y) @ A, 0.5), cp.sum_squares(A @ x - y) <= 1),
        (rv.AtMost(rv.Huber(y) @ A + rv.SquaredL2(), 0.5), cp.sum(cp.huber(A @ x - y)) + cp.sum_squares(x) <= 1),
        (rv.L2Ball(0, y) @ A, A @ x == y),
        (rv.AffineSet(A, y), A @ x == y),
    ]:
        optimum = oracles.compute_minimum(cp.norm1(x), [cvxpy_constraint])
        assert rv.solve(rv.L1() + constraint).objective == pytest.approx(optimum, rel=3e-6)


def test_trend_filtering_uses_a_banded_factorisation(rng):
    D = scipy.sparse.csr_array(np.diff(np.eye(400), 2, axis=0))
    y = rng.normal(size=400).cumsum()
    x = cp.Variable(400)
    optimum = oracles.compute_minimum(cp.sum_squares(x - y) / 2 + 50 * cp.norm1(D @ x))
    result = rv.solve(rv.SquaredL2(y) + 50 * rv.L1() @ D)
    assert "banded" in result.explain()
    assert result.objective == pytest.approx(optimum, rel=1e-6)


def test_1d_tv_denoising_takes_one_exact_step(rng):
    result = rv.denoise(rng.normal(size=3000).cumsum(), weight=30)
    assert result.iterations == 1
    assert result.gap < 1e-12


def test_slow_gradient_steps_fall_back_to_a_factorisation(rng):
    # The rotation equalises the column norms, so equilibration cannot remove the ill-conditioning.
    A = (rng.normal(size=(1000, 900)) * np.geomspace(1, 1e-3, 900)) @ sample_orthogonal_matrix(rng, 900)
    y = rng.normal(size=1000)
    problem = rv.SquaredL2(y) @ A + rv.Box(0, 1e9)
    result = rv.solve(problem)
    assert "admm took over" in result.explain()
    assert result.history.iteration == sorted(set(result.history.iteration))
    assert result.objective == pytest.approx(scipy.optimize.nnls(A, y)[1] ** 2 / 2, rel=1e-6)
    assert rv.solve(problem, tol=1e-8, resume=result).iterations > result.iterations


@pytest.mark.parametrize("method", ["auto", "chambolle-pock", "condat-vu", "admm", "loris-verhoeven"])
@pytest.mark.parametrize("name", UNSOLVABLE_PROBLEMS)
def test_infeasible_or_unbounded_problem_does_not_converge(name, method):
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(UNSOLVABLE_PROBLEMS[name], method=method, max_iter=1500)
    assert result.guarantee.kind == "none"
    assert np.isfinite(result.x).all()


@pytest.mark.parametrize("is_bounded", [False, True])
@pytest.mark.parametrize("condition_number", [1e3, 1e5])
def test_nearly_singular_least_squares_does_not_stop_early(rng, condition_number, is_bounded):
    U = sample_orthogonal_matrix(rng, 12)
    Vt = sample_orthogonal_matrix(rng, 12)
    singular_values = np.r_[np.ones(11), 1 / condition_number]
    problem = rv.SquaredL2(U.sum(axis=1)) @ (U * singular_values @ Vt)
    if is_bounded:
        problem = problem + rv.Box(-1e9, 1e9)
    assert rv.solve(problem, tol=1e-4).objective < 1e-6


def test_matrix_applies_columnwise_to_a_matrix_unknown(rng):
    Y = rng.normal(size=(6, 3))
    assert np.allclose(rv.solve(rv.SquaredL2(Y) @ TALL_MATRIX).x, np.linalg.lstsq(TALL_MATRIX, Y)[0])
