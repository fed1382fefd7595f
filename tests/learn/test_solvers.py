import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse
from regression_problems import MATRIX_FORMATS, make_regression

from resolvent import learn
from resolvent.schemes.working_set.quadratic_model import QuadraticModel


def sum_group_norms(w, weights):
    return sum(weight * cp.norm(w[3 * index : 3 * index + 3]) for index, weight in enumerate(weights))


FEATURE_WEIGHTS = np.arange(45) % 4 + 0.5
GROUP_WEIGHTS = np.arange(15) % 3 + 1.0
IS_PENALISED = np.arange(45) > 2
CASES = {
    "lasso": (learn.Lasso(), cp.norm1),
    "weighted": (learn.Lasso(weights=FEATURE_WEIGHTS), lambda w: FEATURE_WEIGHTS @ cp.abs(w)),
    "some unpenalised": (learn.Lasso(weights=IS_PENALISED), lambda w: cp.norm1(w[3:])),
    "positive": (learn.Lasso(positive=True), cp.norm1),
    "elastic net": (learn.ElasticNet(l1_ratio=0.2), lambda w: 0.2 * cp.norm1(w) + 0.4 * cp.sum_squares(w)),
    "groups": (learn.GroupLasso(3, weights=GROUP_WEIGHTS), lambda w: sum_group_norms(w, GROUP_WEIGHTS)),
    "positive groups": (learn.GroupLasso(3, positive=True), lambda w: sum_group_norms(w, np.ones(15))),
    "tasks": (learn.MultiTaskLasso(), lambda w: cp.sum(cp.norm(w, axis=1))),
    "fused": (learn.FusedLasso(l1_ratio=0.3), lambda w: 0.3 * cp.norm1(w) + 0.7 * cp.norm1(cp.diff(w))),
    "differences only": (learn.FusedLasso(l1_ratio=0), lambda w: cp.norm1(cp.diff(w))),
    "low rank": (learn.TraceNormRegression(), cp.normNuc),
    "matrix features": (learn.TraceNormRegression(shape=(5, 9)), lambda w: cp.normNuc(cp.reshape(w, (5, 9), "C"))),
    "logistic": (learn.SparseLogisticRegression(), cp.norm1),
    "logistic net": (learn.SparseLogisticRegression(l1_ratio=0.5), lambda w: cp.norm1(w) / 2 + cp.sum_squares(w) / 4),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("n_samples", "alpha_fraction", "form"), [(25, 0.003, "Fortran"), (90, 0.1, "CSR")])
def test_objectives_match_cvxpy_and_gaps_bound_the_error(case, n_samples, alpha_fraction, form, rng):
    model, penalty = CASES[case]
    n_targets = 3 if case in ("tasks", "low rank") else 1
    X, Y = make_regression(n_samples, 45, n_targets)
    weights = rng.random(n_samples)
    Y = np.sign(Y - 2) if "logistic" in case else Y
    data = MATRIX_FORMATS[form](X), Y.squeeze()
    alpha_max, smaller_alpha = model.path(*data, 2, eps=0.99, sample_weight=weights)[0]
    w = cp.Variable((45, n_targets))
    b = cp.Variable((1, n_targets))
    alpha = alpha_fraction * alpha_max
    scores = X @ w + np.ones((n_samples, 1)) @ b
    losses = cp.logistic(-cp.multiply(Y, scores)) if "logistic" in case else cp.square(scores - Y) / 2
    objective = cp.sum(weights @ losses) / weights.sum() + alpha * cp.sum(penalty(w))
    minimum = cp.Problem(cp.Minimize(objective), [w >= 0] * ("positive" in case)).solve(cp.CLARABEL)

    def fit_and_evaluate(alpha, tol):
        model.set_params(alpha=alpha, tol=tol).fit(*data, sample_weight=weights)
        w.value = model.coef_.reshape(n_targets, 45).T
        b.value = np.reshape(model.intercept_, (1, n_targets))
        return objective.value

    assert fit_and_evaluate(alpha, 1e-10) == pytest.approx(minimum, rel=2e-6)
    assert fit_and_evaluate(alpha, 1e-2) - minimum <= model.dual_gap_ + 1e-7 <= 1e-2 * objective.value + 1e-7
    fit_and_evaluate(1.001 * alpha_max, 1e-10)
    assert np.sum(penalty(w).value) == pytest.approx(0, abs=1e-12)
    fit_and_evaluate(smaller_alpha, 1e-10)
    assert np.sum(penalty(w).value) > 1e-6


@pytest.mark.parametrize("model", [learn.Lasso(), learn.GroupLasso(4), learn.SparseLogisticRegression()], ids=repr)
@pytest.mark.parametrize("is_sparse", [True, False])
def test_large_supports_meet_the_optimality_conditions(model, is_sparse, rng, force_multiple_chunks):
    X = scipy.sparse.random(900, 20_000, 0.004, rng=rng) if is_sparse else rng.normal(size=(4000, 300)).T
    y = np.sign(rng.normal(size=X.shape[0]))
    alpha = model.path(X, y, 1).alphas[0] / 20
    model.set_params(alpha=alpha, tol=1e-10).fit(X, y)
    w = model.coef_.ravel()
    size = getattr(model, "groups", 1)
    scores = X @ w + model.intercept_
    derivatives = -y / (1 + np.exp(y * scores)) if hasattr(model, "classes_") else scores - y
    scaled_correlations = (X.T @ derivatives / -len(y) / alpha).reshape(-1, size)
    w = w.reshape(-1, size)
    is_active = w.any(1)
    assert np.count_nonzero(w) > 150
    assert abs(derivatives.mean()) < 1e-10
    assert np.linalg.norm(scaled_correlations, axis=1).max() < 1 + 1e-6
    assert scaled_correlations[is_active] == pytest.approx(
        w[is_active] / np.linalg.norm(w[is_active], axis=1, keepdims=True), abs=1e-4
    )


@pytest.mark.parametrize("shape", [(20_000, 60), (300, 4000), "sparse"])
@pytest.mark.parametrize("model", [learn.Lasso(0.05), learn.SparseLogisticRegression(0.02)], ids=repr)
def test_extra_memory_is_under_one_copy_of_X(shape, model, rng):
    X = scipy.sparse.random(2000, 20_000, 0.03, "csc", rng=rng) if shape == "sparse" else rng.normal(size=shape)
    y = np.sign(X[:, :10] @ np.ones(10) + 0.1 * rng.normal(size=X.shape[0]))
    model.fit(X, y)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * X.size


@pytest.mark.parametrize(
    "model",
    [
        learn.MultiTaskLasso(positive=True),
        learn.GroupLasso(np.arange(70) % 9),
        learn.ElasticNet(weights=np.arange(70) % 3 + 1),
        learn.FusedLasso(),
        learn.FusedLasso(l1_ratio=0.1, positive=True),
        learn.TraceNormRegression(),
        learn.TraceNormRegression(shape=(7, 10)),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize(("n_samples", "form"), [(150, "CSR"), (30, "C")])
def test_path_matches_separate_fits(model, n_samples, form):
    X, y = make_regression(n_samples, 70, 2)
    path = model.set_params(tol=1e-11).path(MATRIX_FORMATS[form](X), y, 8, eps=0.02)
    for index in 2, 7:
        model.set_params(alpha=path.alphas[index]).fit(X, y)
        assert path.coefs[..., index] == pytest.approx(model.coef_, abs=2e-4)
        assert path.intercepts[..., index] == pytest.approx(model.intercept_, abs=2e-4)


@pytest.mark.parametrize("model", [learn.FusedLasso(), learn.TraceNormRegression()], ids=repr)
def test_path_gaps_bound_the_errors(model):
    X, Y = make_regression(60, 12, 3)
    X = X.cumsum(1)
    Y = Y[:, : 1 if hasattr(model, "l1_ratio") else 3]
    path = model.set_params(tol=0.3).path(X, Y, 6)
    w = cp.Variable((12, Y.shape[1]))
    alpha = cp.Parameter(nonneg=True)
    penalty = cp.normNuc(w) if Y.shape[1] > 1 else (cp.norm1(w) + cp.norm1(cp.diff(w))) / 2
    objective = cp.sum_squares((X - X.mean(0)) @ w - Y + Y.mean(0)) / 120 + alpha * penalty
    problem = cp.Problem(cp.Minimize(objective))
    for alpha.value, coef, gap in zip(path.alphas, path.coefs.T, path.dual_gaps):
        minimum = problem.solve(cp.CLARABEL)
        w.value = coef.reshape(w.shape)
        assert objective.value - minimum <= gap + 1e-7
    assert path.dual_gaps.max() > 1e-5


def test_wide_group_lasso_takes_newton_steps_in_sample_space(monkeypatch, rng):
    X = rng.normal(size=(70, 1500)) + 3
    y = rng.normal(size=70)
    steps = []
    step = QuadraticModel._compute_direction_in_sample_space
    monkeypatch.setattr(
        QuadraticModel, "_compute_direction_in_sample_space", lambda *args: steps.append(1) or step(*args)
    )
    model = learn.GroupLasso(30, 1e-3, tol=1e-11).fit(X, y)
    scaled_correlations = (X.T @ (y - model.predict(X)) / 70e-3).reshape(-1, 30)
    w = model.coef_.reshape(-1, 30)
    norms = np.linalg.norm(w, axis=1, keepdims=True)
    assert steps
    assert np.linalg.norm(scaled_correlations, axis=1).max() < 1 + 1e-8
    assert scaled_correlations * norms == pytest.approx(w, abs=1e-8)
