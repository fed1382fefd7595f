"""Base classes of the estimators: fitting, regularisation paths and prediction."""

import copy
import numbers
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import numpy as np
import scipy.sparse
import sklearn.exceptions
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.result import ConvergenceWarning
from resolvent.learn.rounding import Float32Solver
from resolvent.learn.solvers import BestEffortSolver, PathSolver, PerTargetSolver, Solution, SolverOptions, stack_coefs
from resolvent.learn.training import (
    FLOAT_DTYPES,
    SPARSE_FORMATS,
    MatrixLike,
    TrainingData,
    get_remote_design,
    validate_training_data,
)
from resolvent.schemes.working_set.datafits import QuadraticDatafit
from resolvent.schemes.working_set.design import Design, as_design


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
def generate_constructor[T](cls: type[T]) -> type[T]:
    """Turn the annotated attributes into parameters of `__init__`, where scikit-learn looks for them."""
    return dataclass(cls, repr=False, eq=False, kw_only=True)


class FitWarning(ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """A fit stopped before it reached `tol`. A filter for either library's `ConvergenceWarning` matches it."""


def warn_first_failure(failures: Iterable[str | None]) -> None:
    if failure := next(filter(None, failures), None):
        warnings.warn(failure, FitWarning, stacklevel=3)


class Path(NamedTuple):
    """A regularisation path, as returned by the method `path` of an estimator.

    Parameters
    ----------
    alphas : ndarray of shape (n_alphas,)
        The alphas, in decreasing order. The last axis of every other field runs over them.
    coefs : ndarray or scipy.sparse.csc_array
        The coefficients, of shape (n_features, n_alphas) or (n_targets, n_features, n_alphas). A sparse matrix
        has one flattened `coef_` per column.
    intercepts : ndarray of shape (n_alphas,) or (n_targets, n_alphas)
        The intercepts.
    dual_gaps : ndarray of shape (n_alphas,) or (n_targets, n_alphas)
        The `dual_gap_` of each fit.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.learn.Lasso().path([[0.0], [2.0]], [0.0, 4.0], alphas=[1.0, 0.5]).coefs.round(6)
    array([[1. , 1.5]])
    """

    alphas: np.ndarray
    coefs: Any
    intercepts: np.ndarray
    dual_gaps: np.ndarray


def build_alpha_grid(alphas: Any, eps: float, solver: PathSolver | None) -> np.ndarray:
    """Return `alphas` in decreasing order or, for a count, a geometric grid from alpha_max to eps·alpha_max."""
    if solver is None or not isinstance(alphas, numbers.Integral):
        grid = np.array(alphas, float, ndmin=1)
        if grid.ndim != 1 or not (grid.size and 0 <= grid.min() <= grid.max() < np.inf):
            raise ValueError(f"alphas must be a count, or a list of finite numbers that are at least 0, got {alphas!r}")
        return np.sort(grid)[::-1]
    if int(alphas) < 1 or not as_positive(eps, "eps") <= 1:
        raise ValueError(f"a path needs alphas >= 1 and eps <= 1, got alphas={alphas} and eps={eps}")
    return (solver.compute_alpha_max() or 1e-15) * eps ** np.linspace(0, 1, int(alphas))


def _build_sparse_coefs(solutions: list[Solution], X: Any) -> Any:
    """Return a CSC matrix with the flattened `coef_` of each solution as a column."""
    target_offsets = X.shape[1] * np.arange(solutions[0].values.shape[1])
    rows = np.concatenate([np.add.outer(solution.features, target_offsets).ravel() for solution in solutions])
    values = np.concatenate([solution.values.ravel() for solution in solutions], dtype=X.dtype)
    indptr = np.cumsum([0, *(solution.values.size for solution in solutions)])
    coefs = scipy.sparse.csc_array((values, rows, indptr), (X.shape[1] * len(target_offsets), len(solutions)))
    coefs.eliminate_zeros()
    return coefs.sorted_indices()


@generate_constructor
class LinearModel(BaseEstimator):
    fit_intercept: bool = True

    _multi_output: ClassVar[bool] = True

    def _validate_training_data(self, X: Any, y: Any, sample_weight: Any) -> TrainingData:
        return validate_training_data(self, X, y, sample_weight, multi_output=self._multi_output)

    def _has_vector_coef(self, data: TrainingData) -> bool:
        return data.y.size == len(data.y)

    def _set_fitted_attributes(self, solution: Solution, data: TrainingData) -> Self:
        coef = np.ascontiguousarray(stack_coefs([solution], data.X.shape[1], data.X.dtype)[0].T)
        self.coef_ = coef[0] if self._has_vector_coef(data) else coef
        self.intercept_ = solution.intercept.astype(data.X.dtype)
        if self._has_vector_coef(data) and data.y.ndim == 1:
            self.intercept_ = self.intercept_[0]
        self.dual_gap_ = solution.gap
        self.n_iter_ = solution.iterations
        warn_first_failure([solution.failure])
        return self

    def _compute_scores(self, X: Any) -> np.ndarray:
        """Return Xw + b."""
        check_is_fitted(self, "coef_")
        if (design := get_remote_design(X)) and design.n_features != self.n_features_in_:
            raise ValueError(f"X has {design.n_features} features, but the model was fitted to {self.n_features_in_}")
        X = design or validate_data(self, X, accept_sparse=SPARSE_FORMATS, dtype=FLOAT_DTYPES, reset=False)
        return X @ self.coef_.T + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._multi_output
        return tags


class Regressor(RegressorMixin, LinearModel):
    def predict(self, X: MatrixLike) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            ``X @ coef_.T + intercept_``.
        """
        return self._compute_scores(X)

    def _create_datafit(self, design: Design, data: TrainingData, targets: np.ndarray) -> QuadraticDatafit:
        return QuadraticDatafit(design, targets, data.normalised_sample_weight, bool(self.fit_intercept))

    def _compute_sample_losses(self, scores: np.ndarray, data: TrainingData) -> np.ndarray:
        """Return the squared errors, of shape (n_alphas, n_samples), for scores (n_alphas, n_targets, n_samples)."""
        return ((scores - data.targets) ** 2).mean(1)


@generate_constructor
class PenalisedModel(LinearModel):
    """Minimises the mean loss plus alpha times a penalty. A subclass implements `_create_solver`."""

    max_iter: int = 1000
    tol: float = 1e-4

    def _create_solver(
        self, design: Design, data: TrainingData, targets: np.ndarray, options: SolverOptions, initial_coefs: Any
    ) -> PathSolver:
        """Return the solver for `targets`, which has a single row if the targets are independent."""
        raise NotImplementedError

    def _has_independent_targets(self) -> bool:
        return True

    def _create_path_solver(
        self,
        data: TrainingData,
        solve_count: int,
        initial_coefs: np.ndarray | None = None,
        *,
        preferred_tol: float | None = None,
        is_output: bool = True,
    ) -> PathSolver:
        """Return the solver for all targets. `initial_coefs` has shape (n_features, n_targets).

        The solver aims for `preferred_tol` if that is below `tol`, but reports failures relative to `tol`.
        `is_output` means that its solutions will be converted to the dtype of X.
        """
        design = as_design(data.X)
        targets = data.targets
        options = SolverOptions(min(self.tol, preferred_tol) if preferred_tol else self.tol, self.max_iter, solve_count)
        if initial_coefs is not None and initial_coefs.shape != (design.n_features, len(targets)):
            raise ValueError(
                "warm_start needs the same numbers of features and targets as the last fit: "
                f"expected {initial_coefs.shape}, got {(design.n_features, len(targets))}"
            )

        def create_solver(y: np.ndarray, coefs: np.ndarray | None) -> PathSolver:
            solver = self._create_solver(design, data, y, options, coefs)
            solver = BestEffortSolver(solver, self.tol) if preferred_tol else solver
            return Float32Solver(solver, self.tol) if is_output and data.X.dtype == np.float32 else solver

        if len(targets) == 1 or not self._has_independent_targets():
            return create_solver(targets, initial_coefs)
        columns = [None] * len(targets) if initial_coefs is None else initial_coefs.T[:, :, None]
        return PerTargetSolver([create_solver(y[None], column) for y, column in zip(targets, columns)])

    def _compute_path(
        self, data: TrainingData, alphas: Any, eps: float, initial_coefs: np.ndarray | None = None, sparse: bool = False
    ) -> Path:
        alpha_count = int(alphas) if isinstance(alphas, numbers.Integral) else np.size(alphas)
        solver = self._create_path_solver(data, alpha_count, initial_coefs)
        grid = build_alpha_grid(alphas, eps, solver)
        solutions = solver.solve_path(grid)
        warn_first_failure(solution.failure for solution in solutions)
        intercepts = np.transpose([solution.intercept for solution in solutions])
        gaps = np.transpose([solution.gap for solution in solutions])
        if sparse:
            coefs = _build_sparse_coefs(solutions, data.X)
        else:
            coefs = stack_coefs(solutions, data.X.shape[1], data.X.dtype).T
        if self._has_vector_coef(data):
            return Path(grid, coefs if sparse else coefs[0], intercepts[0], gaps)
        return Path(grid, coefs, intercepts, gaps)

    def path(
        self,
        X: MatrixLike,
        y: ArrayLike,
        alphas: int | ArrayLike = 100,
        *,
        eps: float = 1e-3,
        sample_weight: ScalarOrArray | None = None,
        sparse: bool = False,
    ) -> Path:
        """Compute the regularisation path, with warm starts. The estimator is not modified.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The training samples.
        y : array_like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        alphas : int or array_like, default 100
            The alphas, or their number. A number gives a geometric grid that starts at the smallest alpha for
            which the penalty of the solution is zero.
        eps : float, default 1e-3
            Ratio of the smallest to the largest alpha, if `alphas` is a number.
        sample_weight : array_like of shape (n_samples,), optional
            Non-negative weight of each sample.
        sparse : bool, default False
            Whether to return the coefficients as a sparse matrix with one flattened `coef_` per column.

        Returns
        -------
        Path
            The alphas in decreasing order, with the coefficients, intercepts and duality gaps.
        """
        model = copy.copy(self)
        return model._compute_path(model._validate_training_data(X, y, sample_weight), alphas, eps, sparse=sparse)


@generate_constructor
class FixedAlphaModel(PenalisedModel):
    alpha: float = field(default=1.0, kw_only=False)
    warm_start: bool = False

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ScalarOrArray | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The training samples.
        y : array_like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array_like of shape (n_samples,), optional
            Non-negative weight of each sample. An integer weight is equivalent to that many copies of the sample.

        Returns
        -------
        Self
            The fitted estimator.

        Warns
        -----
        ConvergenceWarning
            If the fit does not reach `tol`.
        """
        alpha = as_positive(self.alpha, "alpha", or_zero=True)
        data = self._validate_training_data(X, y, sample_weight)
        initial_coefs = np.atleast_2d(self.coef_).T if self.warm_start and hasattr(self, "coef_") else None
        return self._set_fitted_attributes(self._create_path_solver(data, 1, initial_coefs).solve_alpha(alpha), data)
