import numpy as np
import pytest
import sklearn.exceptions
from regression_problems import MATRIX_FORMATS, make_regression
from sklearn.utils.estimator_checks import check_estimator

import resolvent as rv
from resolvent import learn

ESTIMATORS = [name for name in learn.__all__ if hasattr(getattr(learn, name), "fit")]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_passes_sklearn_checks(name):
    estimator = getattr(learn, name)()
    if "eps" in estimator.get_params():
        estimator.set_params(alphas=4, eps=0.01, cv=2)
    check_estimator(estimator)


@pytest.mark.parametrize("form", ["C", "CSR"])
@pytest.mark.parametrize("name", ["Lasso", "Ridge", "FusedLasso"])
def test_large_offset_or_constant_column_changes_only_the_intercept(name, form):
    X, y = make_regression(50, 40)
    X[:, 7] = 0
    offsets = 1e9 * np.isin(np.arange(40), (2, 7))
    reference, shifted = (
        getattr(learn, name)(0.01, tol=1e-10).fit(MATRIX_FORMATS[form](Z), y) for Z in (X, X + offsets)
    )
    assert shifted.coef_ == pytest.approx(reference.coef_, abs=1e-4)
    assert shifted.predict(X + offsets) == pytest.approx(reference.predict(X), abs=1e-4)


def test_warm_start_at_the_solution_takes_one_step():
    X, y = make_regression(40, 400)
    model = learn.Lasso(0.005, warm_start=True).fit(X, y)
    assert model.n_iter_ > 3
    assert model.fit(X, y).n_iter_ == 1


@pytest.mark.parametrize("category", [rv.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning])
def test_unconverged_fit_warns(category):
    with pytest.warns(category, match="max_iter"):
        learn.Lasso(0.001, max_iter=1).fit(*make_regression(40, 400))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (learn.Lasso(-1), "alpha"),
        (learn.Lasso(weights=[1, 2]), "6 values are needed"),
        (learn.Lasso(weights=-np.ones(6)), "negative"),
        (learn.ElasticNet(l1_ratio=2), "from 0 to 1"),
        (learn.ElasticNetCV(l1_ratio=0), "pass alphas"),
        (learn.GroupLasso([[0, 1], [1, 2, 3, 4, 5]]), "exactly once"),
        (learn.GroupLasso([2, 2]), "neither"),
        (learn.GroupLasso([1] * 6), "ambiguous"),
        (learn.TraceNormRegression(shape=(2, 2)), "6 features"),
        (learn.LassoCV(alphas=[1, np.nan]), "alphas"),
    ],
)
def test_invalid_parameter_is_rejected_by_name(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*make_regression(30, 6))
