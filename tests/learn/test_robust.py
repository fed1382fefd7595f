import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import resolvent as rv
from resolvent import learn

TRUE_COEFS = np.array([3.0, -2, 0, 0, 1.5, 0])


@pytest.mark.parametrize("loss", ["cauchy", "geman-mcclure", "welsch", "barron", "log-fractional"])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_outliers_do_not_bias_the_fit(loss, form, rng):
    X = rng.normal(size=(300, 6))
    is_outlier = np.arange(300) < 45
    y = X @ TRUE_COEFS + 1 + 0.1 * rng.normal(size=300) + 50 * is_outlier
    model = learn.RobustRegression(loss=loss).fit(form(X), y)
    assert (*model.coef_, model.intercept_) == pytest.approx((*TRUE_COEFS, 1), abs=0.03)
    assert np.array_equal(model.outliers_, is_outlier)
    assert 0.09 < model.scale_ < 0.15


def test_cauchy_fit_matches_scipy(rng):
    X = rng.normal(size=(80, 6))
    y = X @ TRUE_COEFS + rng.standard_cauchy(80)
    model = learn.RobustRegression(0, scale=1.0, fit_intercept=False, tol=1e-9).fit(X, y)
    expected = scipy.optimize.least_squares(lambda w: X @ w - y, TRUE_COEFS, loss="cauchy", f_scale=2.385, ftol=1e-14).x
    assert model.coef_ == pytest.approx(expected, abs=1e-5)


PENALTIES = {
    "mcp": lambda alpha: rv.MCP(threshold=alpha).profile,
    "scad": lambda alpha: rv.SCAD(threshold=alpha, gamma=3).profile,
    rv.LogSum(delta=0.5): lambda alpha: alpha * rv.LogSum(delta=0.5).profile,
    rv.Lp(): lambda alpha: alpha * rv.Lp().profile,
}


@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
@pytest.mark.parametrize("estimator", [learn.Lasso, learn.GroupLasso, learn.SparseLogisticRegression])
@pytest.mark.parametrize("n_features", [12, 300])
def test_concave_penalties_give_stationary_points(penalty, estimator, n_features, rng):
    X = rng.normal(size=(200, n_features))
    y = X[:, :6] @ TRUE_COEFS + 3 * rng.normal(size=200)
    size = 2 if estimator is learn.GroupLasso else 1
    is_logistic = estimator is learn.SparseLogisticRegression
    y, alpha = (np.sign(y), 0.06) if is_logistic else (y, 0.4)
    model = estimator(alpha=alpha, penalty=penalty, tol=1e-12, **{"groups": 2} if size == 2 else {}).fit(X, y)
    w = model.coef_.reshape(-1, size)
    profile = PENALTIES[penalty](alpha)
    scores = X @ w.ravel() + model.intercept_
    correlations = (X.T @ (y / (1 + np.exp(y * scores)) if is_logistic else y - scores) / 200).reshape(-1, size)
    norms = np.linalg.norm(w, axis=1)
    active = norms > 0
    assert active[0]
    assert not active.all()
    assert correlations[active] == pytest.approx(
        w[active] * (profile.slope(norms[active]) / norms[active])[:, None], abs=1e-5
    )
    assert np.linalg.norm(correlations[~active], axis=1).max() <= profile.slope(np.zeros(1))[0] + 1e-5


def test_mcp_is_unbiased_where_the_lasso_shrinks(rng):
    X = rng.normal(size=(100, 200))
    y = X[:, :6] @ TRUE_COEFS + 0.3 * rng.normal(size=100)
    model = learn.LassoCV(penalty="mcp", alphas=15, eps=0.05).fit(X, y)
    active = np.flatnonzero(TRUE_COEFS)
    oracle = np.linalg.lstsq(np.column_stack([X[:, active], np.ones(100)]), y)[0]
    assert np.array_equal(np.flatnonzero(model.coef_), active)
    assert model.coef_[active] == pytest.approx(oracle[:3], abs=1e-4)
    path = learn.Lasso(penalty=rv.LogSum(delta=0.5)).path(X, y, 2, eps=0.9)
    assert abs(path.coefs[:, 0]).max() < 1e-9 < abs(path.coefs[:, 1]).max()


@pytest.mark.parametrize("penalty", ["l0", rv.Cauchy()])
def test_penalty_without_a_concave_kink_is_rejected(penalty):
    with pytest.raises(ValueError, match="penalty"):
        learn.Lasso(penalty=penalty).fit(np.eye(3), np.arange(3.0))


@pytest.mark.parametrize("size", [30, 1e7])
def test_reusing_the_factor_gives_the_same_fit_as_exact_steps(size, rng):
    X = np.column_stack([rng.normal(size=(200, 6)), np.arange(200) % 40 == 0]) + 1000
    y = X[:, :6] @ TRUE_COEFS + 0.1 * rng.normal(size=200) + size * (np.arange(200) < 30)
    fast, exact = (
        learn.RobustRegression(scale=0.1, weights=weights, tol=1e-8).fit(X, y) for weights in (None, np.ones(7))
    )
    assert fast.predict(X) == pytest.approx(exact.predict(X), abs=1e-5)
    assert np.array_equal(fast.outliers_, np.arange(200) < 30)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_wide_fit_is_stationary(fit_intercept, rng):
    X = rng.normal(size=(30, 90)) + 2
    weights = rng.random(30) + 0.1
    y = X[:, :6] @ TRUE_COEFS + 40 * (np.arange(30) < 3)
    model = learn.RobustRegression(0.3, scale=1.0, fit_intercept=fit_intercept, tol=1e-9).fit(X, y, weights)
    residuals = y - model.predict(X)
    derivatives = weights / weights.sum() * residuals / (1 + (residuals / 2.385) ** 2)
    assert X.T @ derivatives == pytest.approx(0.3 * model.coef_, abs=1e-7)
    assert (derivatives.sum() if fit_intercept else model.intercept_) == pytest.approx(0, abs=1e-7)
