"""The estimators' models in other libraries. A peer takes a model name, X, y, alphas and a tolerance.

The peers in `FITS` return (coefficients, intercept) for each alpha. Those in `SEARCHES` return the mean validation loss
for each alpha.
"""

from functools import partial

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

GROUP_SIZE = 3


def _fit_with_warm_starts(estimator, X, y, settings):
    fits = []
    for setting in settings:
        vars(estimator).update(setting, warm_start=bool(fits))
        estimator.fit(X, y)
        fits.append((np.array(estimator.coef_).T.squeeze(), np.array(estimator.intercept_).squeeze()))
    return fits


def _get_group_sizes(X):
    return np.bincount(np.arange(X.shape[1]) // GROUP_SIZE).tolist()


def _fit_scikit_learn(model, X, y, alphas, tol):
    from sklearn import linear_model

    options = {"tol": tol, "max_iter": 10**5}
    if model.endswith("path"):
        return [(w, 0.0) for w in getattr(linear_model, model)(X, y, alphas=alphas, **options)[1].T]
    if model == "SparseLogisticRegression":
        # liblinear penalises the intercept; intercept_scaling=100 makes that penalty negligible.
        estimator = linear_model.LogisticRegression(l1_ratio=1, solver="liblinear", intercept_scaling=100, **options)
        return _fit_with_warm_starts(estimator, X, y, [{"C": 1 / (len(y) * alpha)} for alpha in alphas])
    return _fit_with_warm_starts(getattr(linear_model, model)(**options), X, y, [{"alpha": alpha} for alpha in alphas])


def _fit_skglm(model, X, y, alphas, tol):
    import skglm

    estimator_class = skglm.MCPRegression if model == "MCP" else getattr(skglm, model)
    # skglm's tolerance applies to the gradient.
    estimator = estimator_class(
        *[_get_group_sizes(X)] * (model == "GroupLasso"), tol=tol * alphas[-1] * 10, max_iter=500
    )
    return _fit_with_warm_starts(estimator, X, y, [{"alpha": alpha} for alpha in alphas])


def _fit_celer(model, X, y, alphas, tol):
    import celer

    problem = "grouplasso" if model == "GroupLasso" else "lasso"
    l1_ratio = 0.5 if "net" in model.lower() else 1.0
    options = {"alphas": np.array(alphas, X.dtype), "tol": tol, "max_iter": 500}
    path = partial(celer.celer_path, pb=problem, l1_ratio=l1_ratio, groups=_get_group_sizes(X), prune=1, **options)
    if model.endswith("path"):
        return [(w, 0.0) for w in path(X, y)[1].T]
    if len(alphas) == 1 and y.ndim == 1:
        estimator = getattr(celer, model)(*[_get_group_sizes(X)] * (model == "GroupLasso"), tol=tol, max_iter=500)
        return _fit_with_warm_starts(estimator, X, y, [{"alpha": alphas[0]}])
    X_mean = np.asarray(X.mean(0)).ravel()
    y_mean = y.mean(0)
    if y.ndim > 1:
        # celer's multi-task estimator is incompatible with the installed scikit-learn.
        coefs = celer.homotopy.mtl_path(np.asarray(X - X_mean), y - y_mean, **options)[1]
    elif scipy.sparse.issparse(X):
        coefs = path(X, y - y_mean, X_offset=X_mean, X_scale=np.ones(len(X_mean)))[1]
    else:
        coefs = path(X - X_mean, y - y_mean)[1]
    return [(w, y_mean - X_mean @ w) for w in coefs.T]


def _center_data(X, y):
    """Return X and y, centred and divided by √n_samples, and a function from coefficients w to (w, intercept)."""
    X = X.toarray() if scipy.sparse.issparse(X) else X
    X_mean = X.mean(0, float)
    y_mean = y.mean(0, float)
    return (X - X_mean) / len(y) ** 0.5, (y - y_mean) / len(y) ** 0.5, lambda w: (w, y_mean - X_mean @ w)


def _fit_cvxpy(model, X, y, alphas, tol):
    """Solve with OSQP, which reuses its factorisation and iterate from one alpha to the next."""
    import cvxpy as cp

    A, b, with_intercept = _center_data(X, y)
    w = cp.Variable(X.shape[1])
    alpha = cp.Parameter(nonneg=True)
    loss = cp.quad_form(w, A.T @ A, True) / 2 - (b @ A) @ w if len(A) > len(A.T) else cp.sum_squares(A @ w - b) / 2
    problem = cp.Problem(cp.Minimize(loss + alpha * (cp.norm1(w) + cp.norm1(cp.diff(w))) / 2))
    fits = []
    for alpha.value in alphas:
        problem.solve(cp.OSQP, eps_abs=tol / 100, eps_rel=tol, max_iter=10**6)
        fits.append(with_intercept(w.value))
    return fits


def _fit_pyproximal(model, X, y, alphas, tol):
    """Run FISTA until the objective changes by less than `tol`, on the Gram matrix if that is smaller than X."""
    import pyproximal

    A, b, with_intercept = _center_data(X, y)
    shape = (X.shape[1], y.shape[1])
    gram = A.T @ A if len(A) > len(A.T) else None
    correlations = A.T @ b

    class Loss(pyproximal.ProxOperator):
        def __call__(self, w):
            return (w @ (self.grad(w) - correlations.ravel()) + np.vdot(b, b)) / 2

        def grad(self, w):
            return ((A.T @ (A @ w.reshape(shape)) if gram is None else gram @ w.reshape(shape)) - correlations).ravel()

    step = scipy.sparse.linalg.svds(A, 1, tol=0.03, rng=0)[1][0] ** -2
    w = np.zeros(correlations.size)
    fits = []
    for alpha in alphas:
        terms = (Loss(None, True), pyproximal.Nuclear(shape, alpha))
        options = {"niter": 10**5, "tol": tol / 100}
        w = pyproximal.optimization.primal.ProximalGradient(*terms, w, tau=step, acceleration="fista", **options)
        fits.append(with_intercept(w.reshape(shape)))
    return fits


def compute_sample_losses(model, scores, y):
    return np.logaddexp(0, -y * scores) if "Logistic" in model else (scores - y) ** 2


def _run_cross_validation(peer, model, X, y, alphas, tol):
    from sklearn.model_selection import check_cv

    losses = []
    for train, test in check_cv(5, y, classifier="Logistic" in model).split(X, y):
        fits = peer(model, X[train], y[train], alphas, tol)
        X_test = X[test]
        losses.append([compute_sample_losses(model, X_test @ w + b, y[test]).mean() for w, b in fits])
    return np.mean(losses, 0)


def _search_scikit_learn(model, X, y, alphas, tol):
    from sklearn import linear_model

    return getattr(linear_model, f"{model}CV")(alphas=alphas, tol=tol, max_iter=10**5).fit(X, y).mse_path_.mean(-1)


_COMMON_PEERS = {"scikit-learn": _fit_scikit_learn, "skglm": _fit_skglm, "celer": _fit_celer}
FITS = {
    **dict.fromkeys(("Lasso", "ElasticNet", "MultiTaskLasso"), _COMMON_PEERS),
    **{name: {"scikit-learn": _fit_scikit_learn, "celer": _fit_celer} for name in ("lasso_path", "enet_path")},
    "GroupLasso": {"celer": _fit_celer, "skglm": _fit_skglm},
    "SparseLogisticRegression": {"scikit-learn": _fit_scikit_learn, "skglm": _fit_skglm},
    "MCP": {"skglm": _fit_skglm},
    "FusedLasso": {"CVXPY": _fit_cvxpy},
    "TraceNormRegression": {"PyProximal": _fit_pyproximal},
}
# celer's cross-validation estimators are incompatible with the installed scikit-learn, and skglm's paths are slower
# than celer's.
SEARCHES = {
    model: {
        name: partial(_run_cross_validation, peer)
        for name, peer in peers.items()
        if name != "skglm" or "celer" not in peers
    }
    | ({"scikit-learn": _search_scikit_learn} if peers is _COMMON_PEERS else {})
    for model, peers in FITS.items()
    if not model.endswith(("path", "MCP"))
}
