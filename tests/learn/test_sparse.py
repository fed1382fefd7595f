import numpy as np
import pytest
import scipy.sparse
from regression_problems import MATRIX_FORMATS, make_regression
from sklearn import linear_model

import resolvent as rv
from resolvent import learn


@pytest.mark.parametrize("form", MATRIX_FORMATS)
@pytest.mark.parametrize("shape", [(40, 150), (200, 12)])
def test_every_matrix_format_matches_sklearn(form, shape, rng):
    X, y = make_regression(*shape)
    weights = rng.integers(0, 4, shape[0])
    X_input = MATRIX_FORMATS[form](X)
    model = learn.ElasticNet(0.01, l1_ratio=0.9, tol=1e-12).fit(X_input, y, sample_weight=weights)
    reference = linear_model.ElasticNet(0.01, l1_ratio=0.9, tol=1e-13, max_iter=10**6).fit(X, y, sample_weight=weights)
    assert model.coef_ == pytest.approx(reference.coef_, abs=1e-5)
    assert model.intercept_ == pytest.approx(reference.intercept_, abs=1e-5)
    assert np.array_equal(X_input.toarray() if scipy.sparse.issparse(X_input) else X_input, X)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array, "repeated"])
def test_integer_sample_weights_equal_repeated_rows(form):
    X = np.array([[1.0], [2], [3], [4]])
    y = np.array([1, 3, 2, 10])
    weights = [1, 2, 3, 0]
    data = (X.repeat(weights, 0), y.repeat(weights)) if form == "repeated" else (form(X), y, weights)
    model = learn.Lasso(0.1).fit(*data)
    assert (model.coef_[0], model.intercept_) == pytest.approx((0.02, 2.12))


@pytest.mark.parametrize("shape", [(30, 8), (30, 40), (40, 150), (300, 70)])
def test_paths_match_scikit_learn(shape):
    X, y = make_regression(*shape)
    alphas, coefs, gaps = learn.enet_path(X, y, l1_ratio=0.8, alphas=20, tol=1e-12)
    expected = linear_model.enet_path(X, y, l1_ratio=0.8, alphas=20, tol=1e-13, max_iter=10**6)
    assert alphas == pytest.approx(expected[0])
    assert coefs == pytest.approx(expected[1], abs=2e-5)
    assert 0 <= gaps.min() <= gaps.max() < 1e-10
    path = learn.ElasticNet(l1_ratio=0.8, tol=1e-12).path(X, y, alphas, sparse=True)
    single = learn.ElasticNet(alphas[9], l1_ratio=0.8, tol=1e-12).fit(X, y)
    assert path.coefs.toarray()[:, 9] == pytest.approx(single.coef_, abs=1e-5)
    assert path.intercepts[9] == pytest.approx(single.intercept_, abs=1e-5)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_lasso_is_scale_equivariant(scale):
    X, y = make_regression(40, 90)
    assert learn.Lasso(0.01 * scale, tol=1e-10).fit(X * scale, y).coef_ * scale == pytest.approx(
        learn.Lasso(0.01, tol=1e-10).fit(X, y).coef_, abs=1e-7
    )


@pytest.mark.parametrize("order", "CF")
def test_float32_input_gives_accurate_float32_output(order):
    X, y = make_regression(40, 150)
    X = X.astype(np.float32, order=order)
    model = learn.Lasso(0.01, tol=1e-10).fit(X, y)
    assert model.coef_.dtype == model.predict(X).dtype == np.float32
    assert model.coef_ == pytest.approx(learn.Lasso(0.01, tol=1e-10).fit(X.astype(float), y).coef_, abs=1e-6)


@pytest.mark.parametrize("groups", [2, [2, 2, 2], [[1, 0], [2, 3], [4, 5]], list("aabbcc"), [7, 7, 8, 8, 9, 9]])
def test_all_forms_of_groups_agree(groups):
    X, y = make_regression(30, 6)
    assert learn.GroupLasso(groups, 0.2, tol=1e-12).fit(X, y).coef_ == pytest.approx(
        rv.solve(
            1 / 30 * rv.SquaredL2(y - y.mean()) @ (X - X.mean(0)) + 0.2 * rv.GroupL2([0, 0, 1, 1, 2, 2]),
            method="fista",
            tol=1e-13,
        ).x,
        abs=1e-5,
    )
