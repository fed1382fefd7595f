from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
import torch

import resolvent as rv
from resolvent.functions.function import Function


def build_matrix_free_operator(matrix, shape=None):
    shape = shape or matrix.shape[1:]
    return rv.Operator(lambda x: matrix @ x.ravel(), lambda y: (matrix.T @ y).reshape(shape), shape, len(matrix))


PENALTIES = {
    "l1": (rv.L1(), (24,)),
    "weighted l1 about a centre": (2 * rv.L1(np.arange(24.0) / 24, weights=np.arange(24) % 3), (24,)),
    "elastic net": (rv.ElasticNet(l1_ratio=0.7), (24,)),
    "non-negative": (rv.NonNegative(), (24,)),
    "l1 in a box": (rv.L1() + rv.Box(-0.1, 0.3), (24,)),
    "groups": (7 * rv.GroupL2(np.arange(24) % 6), (24,)),
    "sparse groups": (2 * rv.SparseGroup(np.arange(24) % 6), (24,)),
    "rows": (10 * rv.L21(axis=1), (6, 4)),
    "jumps": (2 * rv.TV(), (24,)),
    "fused": (rv.TV1D() + rv.L1() + rv.NonNegative(), (24,)),
    "rank": (7 * rv.Nuclear(), (4, 6)),
    "wavelets": (rv.L1() @ rv.Wavelet((24,), "db2", levels=2), (24,)),
}


@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize(
    "scheme", [rv.Newton(), rv.Newton(truncated=False, accelerate=False)], ids=["accelerated", "basic"]
)
@pytest.mark.parametrize("loss", [rv.SquaredL2, lambda y: 4 * rv.Logistic(np.sign(y))], ids=["squares", "logistic"])
def test_newton_converges_in_few_steps_on_every_manifold(name, scheme, loss, rng):
    penalty, shape = PENALTIES[name]
    problem = loss(rng.normal(size=60)) @ build_matrix_free_operator(rng.normal(size=(60, 24)), shape) + 2 * penalty
    result = rv.solve(problem, method=scheme, tol=1e-12)
    reference = rv.solve(problem, method="admm", tol=1e-12)
    assert result.objective == pytest.approx(reference.objective, rel=1e-10)
    assert result.iterations < 30
    assert result.history.iteration == list(range(1, result.iterations + 1))
    assert 0 < result.history.dimension[-1] < 24


@pytest.mark.parametrize("name", ["l1", "groups", "rank"])
def test_complex_unknowns_and_tensors(name, rng):
    penalty, shape = PENALTIES[name]
    y = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    blur = rv.Convolution(rng.random((3,) * len(shape)), shape, boundary="periodic")
    penalty = 0.5 * penalty
    expected = rv.solve(rv.SquaredL2(y) @ blur + penalty, method="fista", tol=1e-13).x
    data = torch.tensor(y, requires_grad=name != "rank")
    result = rv.solve(rv.SquaredL2(data) @ blur + penalty, method="newton", tol=1e-12)
    assert result.x.detach().numpy() == pytest.approx(expected, abs=1e-5)
    assert result.iterations < 30


def test_several_unknowns(rng):
    low_rank, sparse = rv.unknowns((6, 7), (6, 7))
    data = np.outer(rng.normal(size=6), rng.normal(size=7)) + 5 * (rng.random((6, 7)) < 0.1)
    problem = rv.SquaredL2(data) @ (low_rank + sparse) + 0.5 * rv.Nuclear() @ low_rank + 0.2 * rv.L1() @ sparse
    result = rv.solve(problem, method="newton", tol=1e-11)
    assert result.objective == pytest.approx(rv.solve(problem, tol=1e-11).objective, rel=1e-9)


def assert_quadratic_convergence_after_identification(result, dimension):
    dimensions = result.history.dimension
    gaps = result.history.gap
    last_change = max(index for index, value in enumerate(dimensions) if value != dimension)
    tail = [gap for gap in gaps[last_change + 1 :] if gap < 0.05]
    assert len(tail) >= 3
    assert tail[-1] < 1e-11
    assert all(later <= max(50 * earlier**2, 1e-12) for earlier, later in pairwise(tail))


@pytest.mark.parametrize("scheme", ["newton", rv.Newton(truncated=False, accelerate=False)])
def test_l1_is_identified_and_then_converges_quadratically(scheme, rng):
    A = rng.normal(size=(80, 200))
    result = rv.solve(rv.Logistic(np.sign(A[:, :5].sum(1))) @ A + 4 * rv.L1(), method=scheme, tol=1e-12)
    assert_quadratic_convergence_after_identification(result, np.count_nonzero(result.x))


def test_the_rank_is_identified_and_then_converges_quadratically(rng):
    A = rng.normal(size=(40, 42))
    truth = rng.normal(size=(6, 2)) @ rng.normal(size=(2, 7))
    problem = rv.SquaredL2(A @ truth.ravel()) @ build_matrix_free_operator(A, (6, 7)) + 10 * rv.Nuclear()
    result = rv.solve(problem, method=rv.Newton(accelerate=False), tol=1e-12)
    rank = np.linalg.matrix_rank(result.x, 1e-10)
    assert_quadratic_convergence_after_identification(result, rank * (13 - rank))


MATRIX_PENALTIES = {
    "lasso": rv.L1(weights=np.arange(50) % 3 + 1),
    "positive net": rv.ElasticNet() + rv.NonNegative(),
    "non-negative": rv.NonNegative(),
    "groups": rv.GroupL2(np.arange(50) % 7, weights=np.arange(7) + 1) + 0.1 * rv.SquaredL2(),
}


@pytest.mark.parametrize("name", MATRIX_PENALTIES)
@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_array, torch.tensor])
def test_the_planner_selects_working_sets_for_a_matrix(name, convert, rng):
    A = rng.normal(size=(70, 50))
    y = rng.normal(size=70)
    problem = 3 * rv.SquaredL2(y, weights=rng.random(70)) @ convert(A) + MATRIX_PENALTIES[name]
    result = rv.solve(problem, tol=1e-10)
    reference = rv.solve(problem, method="fista", tol=1e-13)
    assert result.method == "newton"
    assert "working set" in result.explain()
    assert (result.gap or 0) <= 1e-10
    assert result.objective == pytest.approx(reference.objective, rel=1e-10)
    assert problem(result.x) == pytest.approx(result.objective)
    assert rv.solve(problem, acceleration="anderson").method != "newton"


def test_a_large_fit_with_bounds_alone_is_declined_before_its_matrix_is_read(monkeypatch, rng):
    monkeypatch.delattr("resolvent.schemes.working_set.problem_matching._match_datafit")
    A = rng.normal(size=(20, 600))
    assert rv.solve(rv.SquaredL2(rng.normal(size=20)) @ A + rv.SquaredL2() + rv.NonNegative()).method != "newton"


def test_rows_of_a_matrix_unknown(rng):
    problem = rv.SquaredL2(rng.normal(size=(30, 3))) @ rng.normal(size=(30, 80)) + 5 * rv.L21(axis=1)
    result = rv.solve(problem, tol=1e-10)
    assert "working set" in result.explain()
    assert result.x == pytest.approx(rv.solve(problem, method="fista", tol=1e-14).x, abs=1e-5)


def test_screening_discards_columns_and_keeps_the_solution(rng):
    A = rng.normal(size=(4000, 300)).T
    labels = np.sign(A[:, :5].sum(1))
    result = rv.solve(rv.Logistic(labels) @ A + 20 * rv.L1(), tol=1e-12)
    assert "screening left" in result.explain()
    assert abs(A.T @ rv.Logistic(labels).grad(A @ result.x)).max() == pytest.approx(20)


@pytest.mark.parametrize("operator", [np.array, build_matrix_free_operator])
def test_a_resumed_run_converges(operator, rng):
    problem = rv.SquaredL2(rng.normal(size=40)) @ operator(rng.normal(size=(40, 200))) + rv.L1()
    with pytest.warns(rv.ConvergenceWarning):
        partial = rv.solve(problem, method="newton", max_iter=2)
    partial_x = partial.x.copy()
    resumed = rv.solve(problem, resume=partial, tol=1e-10)
    assert resumed.method == "newton"
    assert np.array_equal(partial.x, partial_x)
    assert resumed.objective == pytest.approx(rv.solve(problem, method="admm", tol=1e-11).objective, rel=1e-9)


def test_a_tiny_weight_converges_without_a_duality_gap(rng):
    A = rng.normal(size=(60, 10))
    y = rng.normal(size=60)
    result = rv.solve(rv.SquaredL2(y) @ A + 1e-14 * rv.L1(), tol=1e-12)
    assert result.x == pytest.approx(np.linalg.lstsq(A, y)[0])


def test_a_missing_hessian_is_approximated_by_finite_differences(rng):
    class LogCosh(Function):
        def _value(self, x):
            return np.log(np.cosh(x - 1)).sum()

        def _grad(self, x):
            return np.tanh(x - 1)

    problem = LogCosh() @ rng.normal(size=(30, 12)) + rv.L1()
    result = rv.solve(problem, method="newton", tol=1e-10)
    assert result.iterations < 15
    assert result.objective == pytest.approx(rv.solve(problem, tol=1e-11).objective, rel=1e-9)


def test_a_prox_without_a_manifold_is_refused_by_name():
    with pytest.raises(ValueError, match=r"newton cannot take Simplex.*manifold"):
        rv.solve(rv.SquaredL2([1.0, 2.0]) + rv.Simplex(), method="newton")
