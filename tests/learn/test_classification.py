import numpy as np
import pytest
from regression_problems import make_regression

from resolvent import learn


def test_multiclass_fit_is_one_versus_rest():
    X, scores = make_regression(150, 20, 3)
    y = np.array(["a", "b", "c"])[scores.argmax(1)]
    model = learn.SparseLogisticRegression(tol=1e-10).fit(X, y)
    assert model.coef_[1] == pytest.approx(learn.SparseLogisticRegression(tol=1e-10).fit(X, y == "b").coef_[0])
    assert model.predict_proba(X).sum(1) == pytest.approx(1)
    assert learn.SparseLogisticRegressionCV(alphas=10).fit(X, y).score(X, y) > 0.85


def test_logistic_path_matches_separate_fits():
    X, y = make_regression(80, 12)
    model = learn.SparseLogisticRegression(tol=1e-12)
    path = model.path(X, y > 2, 40, eps=0.01)
    for index in 5, 20, 39:
        assert path.coefs[..., index] == pytest.approx(
            model.set_params(alpha=path.alphas[index]).fit(X, y > 2).coef_, abs=1e-5
        )
