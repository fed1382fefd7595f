import pickle

import numpy as np
import pytest
from regression_problems import make_regression
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from resolvent import learn


@pytest.mark.parametrize(
    ("name", "options"), [("LassoCV", {}), ("ElasticNetCV", {"l1_ratio": [0.3, 0.9]}), ("MultiTaskLassoCV", {})]
)
def test_cross_validation_matches_scikit_learn(name, options):
    X, y = make_regression(60, 25, 2 if "Multi" in name else None)
    options = options | {"alphas": 15, "tol": 1e-11, "max_iter": 10**5}
    model = getattr(learn, name)(n_jobs=2, **options).fit(X, y)
    reference = getattr(linear_model, name)(**options).fit(X, y)
    for attribute in "alpha_", "alphas_", "mse_path_", "coef_", "intercept_":
        assert getattr(model, attribute) == pytest.approx(getattr(reference, attribute), abs=1e-4)


def test_pipelines_grid_searches_and_grouped_folds_work():
    X, y = make_regression(80, 30)
    search = GridSearchCV(make_pipeline(StandardScaler(), learn.GroupLasso(3)), {"grouplasso__alpha": [0.03, 30]})
    assert pickle.loads(pickle.dumps(search.fit(X, y))).best_params_ == {"grouplasso__alpha": 0.03}
    assert learn.LassoCV(cv=GroupKFold(4), alphas=5).fit(X, y, groups=np.arange(80) // 10).mse_path_.shape == (5, 4)
