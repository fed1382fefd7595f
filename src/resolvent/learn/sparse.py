"""Least squares with penalties that select features or groups of features."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any, Literal

import numpy as np

from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.functions.function import Function
from resolvent.functions.profiles.catalogue import MCP, SCAD
from resolvent.functions.profiles.profile import Profile
from resolvent.functions.profiles.profiled import as_profile
from resolvent.learn.base import FixedAlphaModel, PenalisedModel, Regressor, generate_constructor
from resolvent.learn.cross_validation import CrossValidatedModel
from resolvent.learn.docstrings import document_estimator
from resolvent.learn.solvers import BlockSolver, PathSolver, SolverOptions
from resolvent.learn.training import MatrixLike, TrainingData, parse_groups, validate_fraction, validate_weights
from resolvent.schemes.working_set.blocks import BlockPenalty
from resolvent.schemes.working_set.datafits import Datafit
from resolvent.schemes.working_set.design import Design

type Penalty = Literal["l1", "mcp", "scad"] | Function | Profile

_FOLDED_CONCAVE_PENALTIES = {"mcp": MCP, "scad": SCAD}


@generate_constructor
class SparsePenaltyMixin(PenalisedModel):
    """The parameters of a block penalty, and its solver."""

    penalty: Penalty = "l1"
    gamma: float = 3.0
    positive: bool = False
    weights: ScalarOrArray | None = None

    def _get_group_labels(self, n_features: int) -> np.ndarray | None:
        return None

    def _create_block_penalty(self, n_features: int) -> BlockPenalty:
        labels = self._get_group_labels(n_features)
        l1_ratio = validate_fraction(vars(self).get("l1_ratio", 1.0), "l1_ratio")
        n_blocks = n_features if labels is None else int(labels.max()) + 1
        weights = 1.0 if self.weights is None else validate_weights(self.weights, n_blocks, "weights")
        return BlockPenalty.create(l1_ratio * weights, (1 - l1_ratio) * weights, self.positive, labels)

    def _create_profile(self, alpha: float) -> Profile:
        """Return the concave function that replaces alpha times the norm of each block."""
        if isinstance(self.penalty, str):
            if self.penalty not in _FOLDED_CONCAVE_PENALTIES:
                raise ValueError(
                    f"penalty must be 'l1', 'mcp', 'scad' or a function such as rv.LogSum(), got {self.penalty!r}"
                )
            return _FOLDED_CONCAVE_PENALTIES[self.penalty](threshold=alpha, gamma=self.gamma).profile
        profile = as_profile(self.penalty)
        derivatives = profile.slope(profile.scale * np.geomspace(1e-3, 1e3, 50))
        if not profile.has_kink or (np.diff(derivatives) > 1e-6 * derivatives[0]).any():
            raise ValueError(f"penalty={self.penalty!r} must be concave, with a kink at zero, to select features")
        return alpha * profile

    def _create_block_solver(self, datafit: Datafit, options: SolverOptions, initial_coefs: Any) -> PathSolver:
        penalty = self._create_block_penalty(datafit.design.n_features)
        create_profile = None if self.penalty == "l1" else self._create_profile
        return BlockSolver(datafit, penalty, options, initial_coefs, create_profile)


class _SparseRegressor(Regressor, SparsePenaltyMixin):
    def _create_solver(
        self, design: Design, data: TrainingData, targets: np.ndarray, options: SolverOptions, initial_coefs: Any
    ) -> PathSolver:
        return self._create_block_solver(self._create_datafit(design, data, targets), options, initial_coefs)


@generate_constructor
class _SklearnParamsMixin(_SparseRegressor):
    """Parameters of the scikit-learn estimators of the same names. They do not affect the solution."""

    precompute: bool | str | ArrayLike = False
    copy_X: bool = True
    random_state: int | np.random.RandomState | None = None
    selection: str = "cyclic"


@document_estimator()
@generate_constructor
class Lasso(_SklearnParamsMixin, FixedAlphaModel):
    """Linear regression with an l1 penalty.

    Minimises ‖y − Xw − b‖²/(2n) + alpha·‖w‖₁ for n samples.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    R. Tibshirani, "Regression shrinkage and selection via the lasso", Journal of the Royal Statistical
    Society B 58(1), 1996.

    Examples
    --------
    >>> model = Lasso(0.1).fit([[1], [2], [3], [4]], [1, 3, 2, 10], sample_weight=[1, 2, 3, 0])
    >>> print(model.coef_.round(6), model.intercept_.round(6))
    [0.02] 2.12
    """


@document_estimator()
@generate_constructor
class LassoCV(_SklearnParamsMixin, CrossValidatedModel):
    """`Lasso` with alpha selected by cross-validation.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> LassoCV(alphas=[0.01, 1.0], cv=2).fit([[1], [2], [3], [4]], [2, 4, 6, 8]).alpha_
    0.01
    """

    precompute: bool | str | ArrayLike = "auto"
    _multi_output = False


@document_estimator()
@generate_constructor
class ElasticNet(_SklearnParamsMixin, FixedAlphaModel):
    """Linear regression with an l1 and a ridge penalty.

    Minimises ‖y − Xw − b‖²/(2n) + alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)·‖w‖²/2) for n samples.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    H. Zou and T. Hastie, "Regularization and variable selection via the elastic net", Journal of the Royal
    Statistical Society B 67(2), 2005.

    Examples
    --------
    >>> ElasticNet(1.0, l1_ratio=0.5).fit([[0], [2]], [0, 4]).coef_.round(6)
    array([1.])
    """

    l1_ratio: float = 0.5


@document_estimator()
@generate_constructor
class ElasticNetCV(LassoCV):
    """`ElasticNet` with alpha and `l1_ratio` selected by cross-validation.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> ElasticNetCV(l1_ratio=[0.5, 1.0], alphas=[0.01], cv=2).fit([[1], [2], [3], [4]], [2, 4, 6, 8]).l1_ratio_
    1.0
    """

    l1_ratio: float | Sequence[float] | np.ndarray = 0.5


class _MultiTaskMixin(_SklearnParamsMixin):
    def _has_independent_targets(self) -> bool:
        return False

    def _has_vector_coef(self, data: TrainingData) -> bool:
        return data.y.ndim == 1


@document_estimator()
@generate_constructor
class MultiTaskLasso(_MultiTaskMixin, FixedAlphaModel):
    """Linear regression in which all targets select the same features.

    Minimises ‖Y − XW − b‖²/(2n) + alpha·Σⱼ‖W[j]‖₂ for n samples, where W is the transpose of `coef_`.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    M. Yuan and Y. Lin, "Model selection and estimation in regression with grouped variables", Journal of the
    Royal Statistical Society B 68(1), 2006.

    Examples
    --------
    >>> MultiTaskLasso(2.5).fit([[0], [2]], [[0, 0], [6, 8]]).coef_.round(6)
    array([[1.5],
           [2. ]])
    """


@document_estimator()
@generate_constructor
class MultiTaskLassoCV(_MultiTaskMixin, CrossValidatedModel):
    """`MultiTaskLasso` with alpha selected by cross-validation.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> MultiTaskLassoCV(alphas=[0.01, 1.0], cv=2).fit([[1], [2], [3], [4]], [[1, 2], [2, 4], [3, 6], [4, 8]]).alpha_
    0.01
    """


@generate_constructor
class _GroupedRegressor(_SparseRegressor):
    groups: int | ArrayLike = field(default=1, kw_only=False)

    def _get_group_labels(self, n_features: int) -> np.ndarray:
        return parse_groups(self.groups, n_features)


@document_estimator()
@generate_constructor
class GroupLasso(FixedAlphaModel, _GroupedRegressor):
    """Linear regression that selects groups of features.

    Minimises ‖y − Xw − b‖²/(2n) + alpha·Σ weights[g]·‖w[g]‖₂ for n samples, with a sum over the groups g.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    M. Yuan and Y. Lin, "Model selection and estimation in regression with grouped variables", Journal of the
    Royal Statistical Society B 68(1), 2006.

    Examples
    --------
    >>> GroupLasso(2, 0.625, fit_intercept=False).fit(np.eye(4), [3, 4, 1, 1]).coef_.round(6)
    array([1.5, 2. , 0. , 0. ])
    """


@document_estimator()
@generate_constructor
class GroupLassoCV(CrossValidatedModel, _GroupedRegressor):
    """`GroupLasso` with alpha selected by cross-validation.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(20, 4))
    >>> GroupLassoCV(2, alphas=[0.01, 1.0]).fit(X, X[:, 0] + X[:, 1]).alpha_
    0.01
    """


class _MultiTaskElasticNet(_MultiTaskMixin, ElasticNet):
    """The model of `enet_path` for several targets."""


def enet_path(
    X: MatrixLike,
    y: ArrayLike,
    *,
    l1_ratio: float = 0.5,
    eps: float = 1e-3,
    alphas: int | ArrayLike | None = 100,
    coef_init: ArrayLike | None = None,
    sample_weight: ScalarOrArray | None = None,
    tol: float = 1e-4,
    max_iter: int = 1000,
    positive: bool = False,
    weights: ScalarOrArray | None = None,
    penalty: Penalty = "l1",
    gamma: float = 3.0,
    precompute: bool | str | ArrayLike = False,
    copy_X: bool = True,
    random_state: int | np.random.RandomState | None = None,
    selection: str = "cyclic",
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the regularisation path of `ElasticNet` without an intercept, like scikit-learn's function.

    Parameters
    ----------
    X : array_like or sparse matrix of shape (n_samples, n_features)
        The training samples.
    y : array_like of shape (n_samples,) or (n_samples, n_targets)
        The targets. Several targets select the same features.
    l1_ratio : float, default 0.5
        Fraction of the penalty that is the l1 norm, from 0 to 1.
    eps : float, default 1e-3
        Ratio of the smallest to the largest alpha, if `alphas` is a number.
    alphas : int or array_like, default 100
        The alphas, or the size of a geometric grid from the smallest alpha for which all coefficients are zero.
    coef_init : array_like of shape (n_features,) or (n_targets, n_features), optional
        The initial coefficients.
    sample_weight : array_like of shape (n_samples,), optional
        Non-negative weight of each sample.
    tol, max_iter, positive, weights, penalty, gamma : optional
        As in `ElasticNet`.
    precompute, copy_X, random_state, selection : optional
        Accepted for compatibility with scikit-learn, and ignored.

    Returns
    -------
    alphas : ndarray of shape (n_alphas,)
        The alphas, in decreasing order.
    coefs : ndarray of shape (n_features, n_alphas) or (n_targets, n_features, n_alphas)
        The coefficients.
    dual_gaps : ndarray of shape (n_alphas,)
        The duality gap of each fit.

    References
    ----------
    J. Friedman, T. Hastie and R. Tibshirani, "Regularization paths for generalized linear models via coordinate
    descent", Journal of Statistical Software 33(1), 2010.

    Examples
    --------
    >>> alphas, coefs, gaps = enet_path([[1.0], [-1.0]], [2.0, -2.0], alphas=[1.0])
    >>> coefs.round(6)
    array([[1.]])
    """
    model = (ElasticNet if np.asarray(y).ndim < 2 else _MultiTaskElasticNet)(
        l1_ratio=l1_ratio,
        fit_intercept=False,
        tol=tol,
        max_iter=max_iter,
        positive=positive,
        weights=weights,
        penalty=penalty,
        gamma=gamma,
        precompute=precompute,
        copy_X=copy_X,
        random_state=random_state,
        selection=selection,
    )
    data = model._validate_training_data(X, y, sample_weight)
    initial_coefs = None if coef_init is None else np.atleast_2d(np.asarray(coef_init)).T
    path = model._compute_path(data, 100 if alphas is None else alphas, eps, initial_coefs)
    return path.alphas, path.coefs, path.dual_gaps


def lasso_path(
    X: MatrixLike,
    y: ArrayLike,
    *,
    eps: float = 1e-3,
    alphas: int | ArrayLike | None = 100,
    coef_init: ArrayLike | None = None,
    sample_weight: ScalarOrArray | None = None,
    tol: float = 1e-4,
    max_iter: int = 1000,
    positive: bool = False,
    weights: ScalarOrArray | None = None,
    penalty: Penalty = "l1",
    gamma: float = 3.0,
    precompute: bool | str | ArrayLike = False,
    copy_X: bool = True,
    random_state: int | np.random.RandomState | None = None,
    selection: str = "cyclic",
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the regularisation path of `Lasso` without an intercept, like scikit-learn's function.

    Parameters
    ----------
    X : array_like or sparse matrix of shape (n_samples, n_features)
        The training samples.
    y : array_like of shape (n_samples,) or (n_samples, n_targets)
        The targets. Several targets select the same features.
    eps : float, default 1e-3
        Ratio of the smallest to the largest alpha, if `alphas` is a number.
    alphas : int or array_like, default 100
        The alphas, or the size of a geometric grid from the smallest alpha for which all coefficients are zero.
    coef_init : array_like of shape (n_features,) or (n_targets, n_features), optional
        The initial coefficients.
    sample_weight : array_like of shape (n_samples,), optional
        Non-negative weight of each sample.
    tol, max_iter, positive, weights, penalty, gamma : optional
        As in `Lasso`.
    precompute, copy_X, random_state, selection : optional
        Accepted for compatibility with scikit-learn, and ignored.

    Returns
    -------
    alphas : ndarray of shape (n_alphas,)
        The alphas, in decreasing order.
    coefs : ndarray of shape (n_features, n_alphas) or (n_targets, n_features, n_alphas)
        The coefficients.
    dual_gaps : ndarray of shape (n_alphas,)
        The duality gap of each fit.

    References
    ----------
    J. Friedman, T. Hastie and R. Tibshirani, "Regularization paths for generalized linear models via coordinate
    descent", Journal of Statistical Software 33(1), 2010.

    Examples
    --------
    >>> alphas, coefs, gaps = lasso_path([[1.0], [-1.0]], [2.0, -2.0], alphas=[1.0, 0.5])
    >>> coefs.round(6)
    array([[1. , 1.5]])
    """
    return enet_path(
        X,
        y,
        l1_ratio=1.0,
        eps=eps,
        alphas=alphas,
        coef_init=coef_init,
        sample_weight=sample_weight,
        tol=tol,
        max_iter=max_iter,
        positive=positive,
        weights=weights,
        penalty=penalty,
        gamma=gamma,
        precompute=precompute,
        copy_X=copy_X,
        random_state=random_state,
        selection=selection,
    )
