"""Gaps and convergence claims on badly scaled, ill-conditioned and float32 data, against CVXPY."""

import warnings

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.datasets import make_low_rank_matrix

import resolvent as rv
from resolvent import learn
from resolvent.learn import norm_solvers, solvers
from resolvent.learn.barrier import solver as barrier_solver
from resolvent.operators.matrix import as_dense
from resolvent.schemes.working_set.design import as_design

TOL = 1e-6
N_FEATURES = 18


def sum_group_norms(w):
    return cp.sum(cp.norm(cp.reshape(w, (-1, 3), "C"), axis=1))


def sum_fused_norms(w):
    return (cp.norm1(w) + cp.norm1(cp.diff(w))) / 2


# Each estimator with its penalty, and its number of targets.
ESTIMATORS = {
    "lasso": (learn.Lasso(), cp.norm1, 1),
    "unpenalised features": (learn.Lasso(weights=np.arange(N_FEATURES) > 2), lambda w: cp.norm1(w[3:]), 1),
    "positive groups": (learn.GroupLasso(3, positive=True), sum_group_norms, 1),
    "groups": (learn.GroupLasso(3), sum_group_norms, 1),
    "multitask": (learn.MultiTaskLasso(), sum_group_norms, 3),
    "fused": (learn.FusedLasso(), sum_fused_norms, 1),
    "differences only": (learn.FusedLasso(l1_ratio=0), lambda w: cp.norm1(cp.diff(w)), 1),
    "low rank": (learn.TraceNormRegression(), cp.normNuc, 3),
    "matrix features": (learn.TraceNormRegression(shape=(3, 6)), lambda w: cp.normNuc(cp.reshape(w, (3, 6), "C")), 1),
    "logistic": (learn.SparseLogisticRegression(), cp.norm1, 1),
    "lasso CV": (learn.LassoCV(cv=2), cp.norm1, 1),
    "fused CV": (learn.FusedLassoCV(cv=2), sum_fused_norms, 1),
}
DIFFICULTIES = ["mixed units", "ill-conditioned", "float32 with large means"]


def make_problem(difficulty, n_samples=40, n_targets=1, seed=0):
    """Return X, and Y of shape (n_samples, n_targets)."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_samples, N_FEATURES))
    if difficulty == "ill-conditioned":
        left, values, right = np.linalg.svd(X, full_matrices=False)
        X = (left * np.geomspace(values[0], 1e-8 * values[0], len(values))) @ right
    Y = X[:, :6] @ rng.normal(size=(6, n_targets)) + 0.01 * rng.normal(size=(n_samples, n_targets))
    if difficulty == "mixed units":
        X *= 10 ** rng.uniform(-6, 6, N_FEATURES)
    return ((X + 1000).astype(np.float32) if "float32" in difficulty else X), Y


def compute_squared_loss(X, y, model):
    """Return ‖y − Xw − b‖² in float64."""
    return np.sum((y - X.astype(float) @ model.coef_.astype(float).T - model.intercept_.astype(float)) ** 2)


def solve_ridge_by_svd(A, y, weight):
    stacked = np.vstack([A, weight**0.5 * np.eye(A.shape[1])])
    norms = np.linalg.norm(stacked, axis=0)
    return np.linalg.lstsq(stacked / norms, np.pad(y, (0, A.shape[1])), rcond=1e-13)[0] / norms


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("difficulty", DIFFICULTIES)
@pytest.mark.parametrize(("n_samples", "alpha"), [(40, 1e-6), (14, 1e-2)])
def test_fit_converges_and_the_gap_bounds_its_error(name, difficulty, n_samples, alpha):
    estimator, penalty, n_targets = ESTIMATORS[name]
    X, Y = make_problem(difficulty, n_samples, n_targets)
    Y = np.sign(Y) if name == "logistic" else Y
    model = clone(estimator).set_params(tol=TOL, **{"alphas": [alpha]} if "CV" in name else {"alpha": alpha})
    model.fit(X, Y.squeeze())

    # CVXPY needs centred columns of unit norm. Any point that it returns bounds the minimum from above.
    means = X.mean(0, dtype=float)
    scales = X.std(0, dtype=float)[:, None] + alpha
    scaled_w = cp.Variable((N_FEATURES, n_targets), nonneg="positive" in name)
    centred_intercept = cp.Variable((1, n_targets))
    scores = ((X - means) / scales.T) @ scaled_w + np.ones((n_samples, 1)) @ centred_intercept
    losses = cp.logistic(-cp.multiply(Y, scores)) if name == "logistic" else cp.square(scores - Y) / 2
    objective = cp.sum(losses) / n_samples + penalty(cp.multiply(alpha / scales, scaled_w))
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL, tol_gap_abs=1e-13, tol_gap_rel=1e-11)
    reference = objective.value

    w = model.coef_.reshape(n_targets, -1).T.astype(float)
    scaled_w.value = scales * w
    centred_intercept.value = (model.intercept_ + means @ w)[None]
    assert objective.value - reference <= model.dual_gap_ + 1e-10 * reference
    assert model.dual_gap_ <= TOL * objective.value


@pytest.mark.parametrize("difficulty", DIFFICULTIES)
@pytest.mark.parametrize("matrix_format", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize(("n_samples", "alpha"), [(40, 0.0), (40, 1e-9), (14, 1e-3)])
def test_ridge_gap_bounds_its_error(difficulty, matrix_format, n_samples, alpha):
    X, Y = make_problem(difficulty, n_samples)
    y = Y[:, 0]
    model = learn.Ridge(alpha, tol=TOL).fit(matrix_format(X), y)
    centred = X - X.mean(0, dtype=float)
    w = solve_ridge_by_svd(centred, y - y.mean(), alpha)
    minimum = np.sum((centred @ w - y + y.mean()) ** 2) + alpha * w @ w
    objective = compute_squared_loss(X, y, model) + alpha * np.sum(model.coef_.astype(float) ** 2)
    assert objective - minimum <= model.dual_gap_ + 1e-8 * minimum
    assert model.dual_gap_ <= TOL * objective


def test_unpenalised_lasso_is_least_squares_at_condition_number_1e8():
    X, Y = make_problem("ill-conditioned")
    minimum = compute_squared_loss(X, Y, learn.Ridge(0).fit(X, Y))
    assert compute_squared_loss(X, Y, learn.Lasso(0, tol=TOL).fit(X, Y)) == pytest.approx(minimum, rel=2 * TOL)


def make_offset_problem(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 12))
    y = X @ rng.normal(size=12) + 1e-3 * rng.normal(size=40)
    return (X + 1000).astype(np.float32), y


@pytest.mark.parametrize("seed", range(5))
def test_float32_coefficients_compensate_for_the_rounded_intercept(seed):
    X, y = make_offset_problem(seed)
    alpha = 1e-7
    model = learn.Lasso(alpha).fit(X, y)
    reference = learn.Lasso(alpha, tol=1e-9).fit(X.astype(float), y)
    objective, minimum = (
        compute_squared_loss(X, y, fit) / 80 + alpha * abs(fit.coef_.astype(float)).sum() for fit in (model, reference)
    )
    assert model.coef_.dtype == model.intercept_.dtype == np.float32
    assert objective - minimum <= model.dual_gap_ <= 1e-4 * objective


def test_float32_path_gaps_describe_the_returned_coefficients():
    X, y = make_offset_problem(0)
    path = learn.Lasso().path(X, y, 10, eps=1e-5)
    reference = learn.Lasso(tol=1e-10).path(X.astype(float), y, path.alphas)
    objectives, minima = (
        np.mean((X.astype(float) @ result.coefs + result.intercepts - y[:, None]) ** 2, axis=0) / 2
        + path.alphas * abs(result.coefs.astype(float)).sum(0)
        for result in (path, reference)
    )
    assert (objectives - minima <= path.dual_gaps).all()
    assert (path.dual_gaps <= 1e-4 * objectives).all()


@pytest.mark.parametrize(
    "model", [learn.Lasso(1e-7), learn.FusedLasso(1e-7), learn.Ridge(1e-7), learn.RobustRegression(1e-9)], ids=repr
)
def test_tolerance_beyond_float32_warns(model):
    with pytest.warns(rv.ConvergenceWarning, match="float32"):
        clone(model).set_params(tol=1e-9).fit(*make_offset_problem(4))


@pytest.mark.parametrize("tol", [1e-4, 1e-12, 1e-15, 0])
def test_tighter_ridge_tolerance_is_not_less_accurate(tol):
    rng = np.random.RandomState(42)
    X = make_low_rank_matrix(4, 12, effective_rank=4, random_state=rng)[:, :-1]
    y = rng.uniform(-10, 10, 4)
    expected = solve_ridge_by_svd(X - X.mean(0), y - y.mean(), 1.0)
    assert learn.Ridge(tol=tol).fit(X, y).coef_ == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("model", "measure_structure"),
    [
        (learn.GroupLasso(3, 0.3), lambda w: w == 0),
        (learn.MultiTaskLasso(0.1, positive=True), lambda w: w == 0),
        (learn.FusedLasso(0.1), lambda w: np.hstack([w == 0, np.diff(w) == 0])),
        (learn.TraceNormRegression(0.5), np.linalg.matrix_rank),
    ],
    ids=["groups", "positive", "fused", "low rank"],
)
def test_barrier_fallback_returns_the_exact_structure(model, measure_structure, monkeypatch):
    X, Y = make_problem("well-conditioned", n_targets=3)
    Y[:, 2] = Y[:, 0] - Y[:, 1]
    expected = clone(model).set_params(tol=1e-10).fit(X, Y).coef_
    create_solution = solvers.Solution.from_run
    monkeypatch.setattr(solvers.Solution, "from_run", lambda *args: create_solution(*args)._replace(failure="forced"))
    monkeypatch.setattr(norm_solvers.LowRankSolver, "_can_batch", lambda *_: False)
    monkeypatch.setattr(norm_solvers, "_MAX_STEPS_BEFORE_FALLBACK", 1)
    fallback_solutions = []
    improve_solution = solvers.BarrierFallback.improve_solution
    monkeypatch.setattr(
        solvers.BarrierFallback,
        "improve_solution",
        lambda *args: fallback_solutions.append(improve_solution(*args)) or fallback_solutions[-1],
    )
    result = clone(model).fit(X, Y)
    assert np.array_equal(result.coef_[-1], fallback_solutions[-1].values[:, -1])
    assert result.coef_ == pytest.approx(expected, abs=1e-4)
    assert np.array_equal(measure_structure(result.coef_), measure_structure(expected))
    assert not np.array_equal(measure_structure(expected), measure_structure(X[:3]))


@pytest.mark.parametrize("seed", range(4))
def test_group_with_mixed_units_has_a_valid_gap_without_the_fallback(seed, monkeypatch):
    X, Y = make_problem("mixed units", seed=seed)
    reference = learn.GroupLasso(3, 1e-8, tol=1e-10).fit(X, Y)
    monkeypatch.setattr(barrier_solver, "MAX_BARRIER_UNKNOWNS", 0)
    with warnings.catch_warnings(action="ignore"):
        model = learn.GroupLasso(3, 1e-8, max_iter=50).fit(X, Y)
    objective, minimum = (
        compute_squared_loss(X, Y[:, 0], fit) / 80 + 1e-8 * np.linalg.norm(fit.coef_.reshape(-1, 3), axis=1).sum()
        for fit in (model, reference)
    )
    assert objective - minimum <= model.dual_gap_ + 1e-12 * minimum


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(3))
def test_working_set_lower_bound_in_solve_is_valid(dtype, seed):
    X, Y = make_problem("mixed units", seed=seed)
    X = X.astype(dtype)
    y = Y[:, 0].astype(dtype)
    weight = 1e-3

    def compute_objective(w):
        return np.sum((X.astype(float) @ w - y) ** 2) / 2 + weight * abs(w.astype(float)).sum()

    reference = learn.Lasso(weight / len(y), fit_intercept=False, tol=1e-10).fit(X.astype(float), y)
    result = rv.solve(rv.SquaredL2(y) @ X + weight * rv.L1(), method="newton", tol=1e-3)
    error = compute_objective(result.x) / compute_objective(reference.coef_) - 1
    assert error <= (1e-3 if result.gap is None else result.gap + 1e-14)


@pytest.mark.parametrize("matrix_format", [np.ascontiguousarray, np.asfortranarray, scipy.sparse.csc_array])
@pytest.mark.parametrize("outlier", [1001.0, 0.123456])
def test_shifting_float32_columns_is_exact(matrix_format, outlier):
    X = make_offset_problem(0)[0]
    X[5, 1] = outlier
    design, shift = as_design(matrix_format(X)).shift_columns(np.arange(4), 0)
    assert design.matrix.dtype == (np.float32 if outlier > 1000 else np.float64)
    assert np.array_equal(as_dense(design.matrix), X.astype(float) - shift)
