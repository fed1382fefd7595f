import numpy as np
import pytest
import scipy.sparse
from regression_problems import MATRIX_FORMATS, make_regression
from sklearn import linear_model
from sklearn.base import clone

from resolvent import learn


@pytest.mark.parametrize("form", ["C", "CSR"])
@pytest.mark.parametrize("shape", [(60, 10), (20, 50)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_ridge_and_leave_one_out_match_scikit_learn(form, shape, fit_intercept, rng):
    X, y = make_regression(*shape, 2)
    weights = rng.random(shape[0]) + 0.1
    grid = {"alphas": np.geomspace(0.01, 100, 9)}
    for name, options in (
        ("Ridge", {"alpha": np.array([0.3, 2])}),
        ("Ridge", {"positive": True, "tol": 1e-10}),
        ("RidgeCV", grid | {"store_cv_results": True}),
        ("RidgeCV", grid | {"alpha_per_target": True, "scoring": "neg_mean_absolute_error"}),
        ("RidgeCV", grid | {"cv": 3}),
    ):
        model = getattr(learn, name)(fit_intercept=fit_intercept, **options).fit(MATRIX_FORMATS[form](X), y, weights)
        reference = getattr(linear_model, name)(fit_intercept=fit_intercept, **options).fit(X, y, weights)
        for attribute in {"coef_", "intercept_", "alpha_", "best_score_", "cv_results_"} & set(vars(reference)):
            assert getattr(model, attribute) == pytest.approx(getattr(reference, attribute), abs=1e-4), (
                name,
                attribute,
            )


def test_ridge_by_gcv_minimises_the_score():
    X, y = make_regression(40, 25)
    X0 = X - X.mean(0)

    def compute_gcv_score(alpha):
        residual_projector = np.eye(40) - 1 / 40 - X0 @ np.linalg.solve(X0.T @ X0 + alpha * np.eye(25), X0.T)
        return np.sum((residual_projector @ y) ** 2) / np.trace(residual_projector) ** 2

    assert compute_gcv_score(learn.Ridge("gcv").fit(X, y).alpha_) <= min(
        map(compute_gcv_score, np.geomspace(1e-3, 1e3, 200))
    )


def test_ridge_on_a_large_sparse_matrix_uses_conjugate_gradients(rng):
    X = scipy.sparse.random(2000, 3000, 0.003, "csr", rng=rng)
    y = rng.normal(size=2000)
    model = learn.Ridge().fit(X, y)
    assert model.n_iter_ > 5
    assert X.T @ (y - model.predict(X)) == pytest.approx(model.coef_, abs=1e-4)


@pytest.mark.parametrize(
    "model", [learn.Ridge(0), learn.Ridge(1e-6), learn.RidgeCV([1e-6, 1e3]), learn.RobustRegression(1e-9)], ids=repr
)
def test_scaling_one_column_does_not_affect_the_others(model):
    X, y = make_regression(100, 8)
    units = np.where(np.arange(8) == 3, 1e13, 1)
    reference = clone(model).fit(X, y)
    scaled = clone(model).fit(X * units, y)
    assert reference.coef_ == pytest.approx(scaled.coef_ * units, abs=1e-5)
    assert getattr(reference, "best_score_", 0) == pytest.approx(getattr(scaled, "best_score_", 0))
