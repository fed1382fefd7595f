"""Estimators on a sharded design matrix."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model

import resolvent as rv
from resolvent.distributed import shard


def compute_relative_error(x, reference):
    return np.linalg.norm(x - reference) / np.linalg.norm(reference)


@pytest.fixture
def regression_data(rng):
    X = rng.normal(size=(90, 40)) + np.arange(40) % 3
    X[:, 5] += 1e6
    return X, X[:, :4] @ [1.0, -2, 3, 1] + 0.2 * rng.normal(size=90)


@pytest.mark.parametrize(
    "model",
    [
        rv.learn.Lasso(0.05, tol=1e-12),
        rv.learn.MultiTaskLasso(0.05, tol=1e-12),
        rv.learn.LassoCV(alphas=3, cv=2, tol=1e-12),
        rv.learn.SparseLogisticRegression(0.03, tol=1e-12),
        rv.learn.Ridge(),
        rv.learn.RidgeCV(),
        rv.learn.RidgeCV([1.0, 2.0], cv=2),
        rv.learn.FusedLasso(0.3, tol=1e-12),
    ],
    ids=repr,
)
def test_estimators_fit_a_sharded_matrix(model, client, regression_data):
    X, y = regression_data
    y = y > y.mean() if sklearn.base.is_classifier(model) else y
    sharded = shard(X, client)
    local, remote = (sklearn.base.clone(model).fit(matrix, y) for matrix in (X, sharded))
    assert compute_relative_error(remote.coef_, local.coef_) < 1e-6
    assert remote.predict(sharded) == pytest.approx(local.predict(X), abs=1e-4)


def test_sparse_sharded_lasso_matches_scikit_learn(client, rng):
    X = scipy.sparse.random_array((150, 400), density=0.02, rng=rng, format="csr")
    y = X @ rng.normal(size=400)
    weights = rng.random(150)
    model = rv.learn.Lasso(1e-3, tol=1e-12).fit(shard(X, client), y, weights)
    reference = sklearn.linear_model.Lasso(1e-3, tol=1e-13, max_iter=10**6).fit(X.toarray(), y, weights)
    assert compute_relative_error(model.coef_, reference.coef_) < 1e-6
