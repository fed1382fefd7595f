"""Least squares with penalties on the structure of the coefficients: piecewise constant, or of low rank."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from resolvent.backend.validation import as_shape
from resolvent.learn.base import FixedAlphaModel, PenalisedModel, Regressor, generate_constructor
from resolvent.learn.cross_validation import CrossValidatedModel
from resolvent.learn.docstrings import document_estimator
from resolvent.learn.fused import FusedNorm
from resolvent.learn.norm_solvers import FusedSolver, LowRankSolver
from resolvent.learn.solvers import PathSolver, SolverOptions
from resolvent.learn.training import TrainingData, validate_fraction
from resolvent.schemes.working_set.design import Design


@generate_constructor
class _FusedRegressor(Regressor, PenalisedModel):
    l1_ratio: float | Sequence[float] | np.ndarray = 0.5
    positive: bool = False

    def _create_solver(
        self, design: Design, data: TrainingData, targets: np.ndarray, options: SolverOptions, initial_coefs: Any
    ) -> PathSolver:
        norm = FusedNorm(validate_fraction(self.l1_ratio, "l1_ratio"), bool(self.positive))
        return FusedSolver(self._create_datafit(design, data, targets), norm, options, initial_coefs)


@document_estimator()
@generate_constructor
class FusedLasso(_FusedRegressor, FixedAlphaModel):
    """Linear regression with sparse, piecewise constant coefficients.

    Minimises ‖y − Xw − b‖²/(2n) + alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)·Σ|w[j + 1] − w[j]|) for n samples.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    R. Tibshirani, M. Saunders, S. Rosset, J. Zhu and K. Knight, "Sparsity and smoothness via the fused
    lasso", Journal of the Royal Statistical Society B 67(1), 2005.

    Examples
    --------
    >>> FusedLasso(0.25, l1_ratio=0, fit_intercept=False).fit(np.eye(4), [1.0, 1.2, 5.0, 5.2]).coef_.round(3)
    array([1.6, 1.6, 4.6, 4.6])
    """


@document_estimator()
@generate_constructor
class FusedLassoCV(_FusedRegressor, CrossValidatedModel):
    """`FusedLasso` with alpha and `l1_ratio` selected by cross-validation.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(20, 4))
    >>> FusedLassoCV(alphas=[0.01, 1.0]).fit(X, X[:, 0] + X[:, 1]).alpha_
    0.01
    """


@generate_constructor
class _LowRankRegressor(Regressor, PenalisedModel):
    shape: tuple[int, int] | None = None

    def _has_independent_targets(self) -> bool:
        return self.shape is not None

    def _create_solver(
        self, design: Design, data: TrainingData, targets: np.ndarray, options: SolverOptions, initial_coefs: Any
    ) -> PathSolver:
        shape = (design.n_features, len(targets)) if self.shape is None else as_shape(self.shape)
        if len(shape) != 2 or math.prod(shape) != design.n_features * len(targets):
            raise ValueError(
                f"shape must be two sizes whose product equals X's {design.n_features} features, got {self.shape}"
            )
        return LowRankSolver(self._create_datafit(design, data, targets), shape, options, initial_coefs)


@document_estimator()
@generate_constructor
class TraceNormRegression(_LowRankRegressor, FixedAlphaModel):
    """Linear regression with a coefficient matrix of low rank.

    Minimises ‖Y − XW − b‖²/(2n) + alpha·(the sum of the singular values of W) for n samples. W has one column per
    target or, with `shape`, is the coefficient vector of one target reshaped to a matrix.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    B. Recht, M. Fazel and P. A. Parrilo, "Guaranteed minimum-rank solutions of linear matrix equations via
    nuclear norm minimization", SIAM Review 52(3), 2010.

    Examples
    --------
    >>> model = TraceNormRegression(1.0, fit_intercept=False).fit(np.eye(2), [[5.0, 0.0], [0.0, 1.0]])
    >>> int(np.linalg.matrix_rank(model.coef_))
    1
    """


@document_estimator()
@generate_constructor
class TraceNormRegressionCV(_LowRankRegressor, CrossValidatedModel):
    """`TraceNormRegression` with alpha selected by cross-validation.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(20, 4))
    >>> TraceNormRegressionCV(alphas=[0.01, 1.0]).fit(X, X @ np.ones((4, 3))).alpha_
    0.01
    """
