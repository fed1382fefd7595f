"""Ridge regression: Tikhonov regularisation of the centred data."""

from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV

from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import dot
from resolvent.fixedpoint.loop import Run
from resolvent.learn.base import Regressor, generate_constructor
from resolvent.learn.centred import CentredDesign, JacobiSystem
from resolvent.learn.cross_validation import Splitter
from resolvent.learn.docstrings import document_estimator
from resolvent.learn.rounding import Float32Solver
from resolvent.learn.solvers import BestEffortSolver, BlockSolver, PathSolver, Solution, SolverOptions, merge_targets
from resolvent.learn.training import MatrixLike, TrainingData, promote_local_matrix, validate_weights
from resolvent.planning.ridge.iteration import run_ridge
from resolvent.planning.ridge.systems import DualSystem, PrimalSystem, RidgeSystem
from resolvent.planning.ridge.tikhonov import select_weight
from resolvent.schemes.working_set.blocks import BlockPenalty
from resolvent.schemes.working_set.datafits import QuadraticDatafit
from resolvent.schemes.working_set.design import as_design
from resolvent.schemes.working_set.quadratic_model import CALL_COST, estimate_cholesky_cost

_BATCH_ROWS = 4096
_DEFAULT_MAX_ITER = 20_000
# The relative objective error that direct methods reach. The error of the coefficients is its square root.
_DIRECT_TOL = 1e-12
# Rounding errors in float64 prevent a certificate of a smaller relative error.
_MIN_TOL = 1e-14
_DEFAULT_TOL = 1e-4


def _try_conjugate_gradients(
    operator: CentredDesign, system: RidgeSystem, y: np.ndarray, alpha: float, tol: float, max_iter: int
) -> Run | None:
    """Run conjugate gradients on a sparse X for as long as a single-use factorisation would take.

    Return the run if it converged, and otherwise None.
    """
    datafit = operator.datafit
    design = datafit.design
    is_matrix_cached = "matrix" in vars(system)
    if not (design.is_sparse and system.is_direct and datafit.n_targets == 1) or is_matrix_cached:
        return None
    direct_cost = 2 * estimate_cholesky_cost(min(design.n_samples, design.n_features))
    max_steps = min(int(direct_cost / (2 * datafit.pass_cost + 3 * CALL_COST)), max_iter)
    if max_steps < 20:
        return None
    run = run_ridge(JacobiSystem(operator), y, alpha, tol, max_steps)
    return run if run.status == "converged" else None


class _RidgeSolver(PathSolver):
    """Minimises ½‖Aw − y‖² + alpha·‖w‖²/2 for the target with index `target`."""

    datafit: QuadraticDatafit

    def __init__(
        self, operator: CentredDesign, system: RidgeSystem, target: int, options: SolverOptions, user_tol: float
    ) -> None:
        self.datafit = operator.datafit.select_target(target)
        self.options = options
        self._operator = operator
        self._system = system
        self._y = operator.targets[:, target : target + 1]
        self._user_tol = user_tol

    def compute_penalty(self, alpha: float, features: np.ndarray, values: np.ndarray) -> float:
        return alpha * dot(values, values) / 2

    def solve_alpha(self, alpha: float) -> Solution:
        tol, max_iter, _ = self.options
        iterative_tol = max(self._user_tol**2, tol)
        run = _try_conjugate_gradients(self._operator, self._system, self._y, alpha, iterative_tol, max_iter)
        run = run or run_ridge(self._system, self._y, alpha, tol, max_iter)
        w = run.last.x
        return Solution.from_run(run, self.objective_floor, np.arange(len(w)), w, self.datafit.compute_intercept(w))


class _RidgeRegressor(Regressor):
    def _create_system(self, data: TrainingData) -> tuple[CentredDesign, RidgeSystem]:
        design = as_design(promote_local_matrix(data.X))
        weights = data.normalised_sample_weight * data.sample_weight.sum()
        datafit = QuadraticDatafit(design, data.targets, weights, bool(self.fit_intercept))
        operator = CentredDesign(datafit, (design.n_features, 1))
        system = operator.create_ridge_system()
        system.measurement_count = max(int(np.count_nonzero(data.sample_weight)) - datafit.has_intercept, 1)
        return operator, system

    def _solve_targets(
        self, data: TrainingData, solvers: Iterable[PathSolver], alphas: np.ndarray, tol: float
    ) -> Solution:
        """Solve for each target with its entries of `solvers` and `alphas`."""
        solutions = []
        for solver, alpha in zip(solvers, alphas.tolist()):
            solver = BestEffortSolver(solver, tol)
            solver = Float32Solver(solver, tol) if data.X.dtype == np.float32 else solver
            solutions.append(solver.solve_alpha(alpha))
        solution = merge_targets(solutions)
        # The solvers minimise half of the documented objective.
        return solution._replace(objective=2 * solution.objective, gap=2 * solution.gap)


@document_estimator(
    alpha=(
        'float, array_like of shape (n_targets,) or "gcv"\n'
        'Weight of the penalty, at least 0. "gcv" selects it by generalised cross-validation.'
    ),
    max_iter="int\nMaximum number of iterations. None means 20000.",
    solver="str\nAccepted for compatibility with scikit-learn, and ignored.",
    tol=(
        "float\nUpper limit on the relative objective error. The solver usually goes well below it.\n"
        "Values below 1e-14 are treated as 1e-14."
    ),
    alpha_='float or ndarray of shape (n_targets,)\nThe selected alpha; set only with ``alpha="gcv"``.',
)
@generate_constructor
class Ridge(_RidgeRegressor):
    """Linear regression with a squared l2 penalty.

    Minimises ‖y − Xw − b‖² + alpha·‖w‖². As in scikit-learn, the loss is a sum and not a mean.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    A. E. Hoerl and R. W. Kennard, "Ridge regression: biased estimation for nonorthogonal problems",
    Technometrics 12(1), 1970.

    Examples
    --------
    >>> Ridge(2.0).fit([[0], [2]], [0, 4]).coef_.round(6)
    array([1.])
    """

    alpha: float | ArrayLike | Literal["gcv"] = field(default=1.0, kw_only=False)
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: int | np.random.RandomState | None = None

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ScalarOrArray | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The training samples.
        y : array_like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array_like of shape (n_samples,), optional
            Non-negative weight of each sample.

        Returns
        -------
        Self
            The fitted estimator.
        """
        data = self._validate_training_data(X, y, sample_weight)
        operator, system = self._create_system(data)
        tol = max(as_positive(self.tol, "tol", or_zero=True), _MIN_TOL)
        options = SolverOptions(min(tol, _DIRECT_TOL), self.max_iter or _DEFAULT_MAX_ITER, 1)
        alphas = self._resolve_alphas(operator, system)
        if self.positive:
            solvers = (self._create_positive_solver(data, y, options) for y in data.targets)
        else:
            solvers = (_RidgeSolver(operator, system, target, options, tol) for target in range(len(alphas)))
        return self._set_fitted_attributes(self._solve_targets(data, solvers, alphas, tol), data)

    def _resolve_alphas(self, operator: CentredDesign, system: RidgeSystem) -> np.ndarray:
        """Return one alpha per target. With "gcv", also set `alpha_`."""
        if not isinstance(self.alpha, str):
            values = np.asarray(self.alpha)
            alpha = values.flat[0] if values.size == 1 else self.alpha
            return validate_weights(alpha, operator.targets.shape[1], "alpha")
        if self.alpha != "gcv" or self.positive:
            raise ValueError(f'alpha must be a number, one per target, or "gcv" without positive; got {self.alpha!r}')
        alphas = np.array([select_weight(system, y[:, None], "gcv") for y in operator.targets.T])
        self.alpha_ = float(alphas[0]) if len(alphas) == 1 else alphas
        return alphas

    def _create_positive_solver(self, data: TrainingData, y: np.ndarray, options: SolverOptions) -> PathSolver:
        datafit = QuadraticDatafit(as_design(data.X), y[None], data.sample_weight, bool(self.fit_intercept))
        return BlockSolver(datafit, BlockPenalty.create(0.0, 1.0, positive=True), options, None)


class _IdentityEstimator(RegressorMixin, BaseEstimator):
    """Returns its input, so that a scikit-learn scorer can evaluate precomputed predictions."""

    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


@document_estimator(
    alphas="array_like\nThe alphas to compare. They must be positive, or non-negative with `cv`.",
    scoring="str or callable\nA scikit-learn scorer. None means the negative mean squared error, or R² with `cv`.",
    cv="int, splitter or iterable\nCross-validation strategy. None means exact leave-one-out cross-validation.",
    gcv_mode="str\nAccepted for compatibility with scikit-learn, and ignored.",
    store_cv_results="bool\nWhether to set `cv_results_`. Requires ``cv=None``.",
    alpha_per_target="bool\nWhether to select alpha separately for each target. Requires ``cv=None``.",
    alpha_="float or ndarray of shape (n_targets,)\nThe selected alpha.",
    best_score_="float or ndarray of shape (n_targets,)\nThe score of `alpha_`.",
    cv_results_=(
        "ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)\n"
        "The squared leave-one-out errors or, with `scoring`, the predictions."
    ),
)
@generate_constructor
class RidgeCV(_RidgeRegressor):
    """`Ridge` with alpha selected by cross-validation.

    By default, the exact leave-one-out errors of all alphas are computed from one eigendecomposition.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> float(RidgeCV([0.1, 10.0]).fit([[1], [2], [3], [4]], [2, 4, 6, 8]).alpha_)
    0.1
    """

    alphas: ScalarOrArray = field(default=(0.1, 1.0, 10.0), kw_only=False)
    scoring: str | Callable[..., float] | None = None
    cv: Splitter | None = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ScalarOrArray | None = None) -> Self:
        """Select alpha by cross-validation, and refit the model to all samples.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The training samples.
        y : array_like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array_like of shape (n_samples,), optional
            Non-negative weight of each sample.

        Returns
        -------
        Self
            The fitted estimator.
        """
        data = self._validate_training_data(X, y, sample_weight)
        allows_zero = self.cv is not None
        alphas = np.array([as_positive(a, "each of alphas", or_zero=allows_zero) for a in np.asarray(self.alphas).flat])
        operator, system = self._create_system(data)
        if self.cv is None:
            scores = self._score_leave_one_out(data, operator, system, alphas)
        elif self.store_cv_results or self.alpha_per_target:
            raise ValueError(f"store_cv_results and alpha_per_target need cv=None, got cv={self.cv!r}")
        else:
            ridge = Ridge(fit_intercept=self.fit_intercept)
            search = GridSearchCV(ridge, {"alpha": alphas}, scoring=self.scoring, cv=self.cv, refit=False)
            search.fit(data.X, data.y, **{} if sample_weight is None else {"sample_weight": data.sample_weight})
            scores = search.cv_results_["mean_test_score"]
        self.alpha_ = alphas[scores.argmax(0)]
        self.best_score_ = scores.max(0)
        target_alphas = np.broadcast_to(self.alpha_, operator.targets.shape[1])
        options = SolverOptions(_DIRECT_TOL, _DEFAULT_MAX_ITER, 1)
        solvers = (_RidgeSolver(operator, system, target, options, 0.0) for target in range(len(target_alphas)))
        return self._set_fitted_attributes(self._solve_targets(data, solvers, target_alphas, _DEFAULT_TOL), data)

    def _score_leave_one_out(
        self, data: TrainingData, operator: CentredDesign, system: RidgeSystem, alphas: np.ndarray
    ) -> np.ndarray:
        """Return the scores, of shape (n_alphas,) or, with `alpha_per_target`, (n_alphas, n_targets)."""
        if not isinstance(system, PrimalSystem):
            raise ValueError(f'X of shape {data.X.shape} is too large to leave one out: pass cv=5, or use Ridge("gcv")')
        if len(data.y) < 2:
            raise ValueError("leave-one-out cross-validation needs more than 1 sample")
        intercept_leverages = data.normalised_sample_weight * bool(self.fit_intercept)
        errors = _compute_leave_one_out_errors(operator, system, alphas, intercept_leverages)
        is_per_target = self.alpha_per_target and errors.shape[1] > 1
        if self.scoring is None:
            results = errors**2
            scores = -results.mean(0).T if is_per_target else -results.mean((0, 1))
        else:
            row_scale = np.sqrt(data.sample_weight)[:, None, None]
            results = data.targets.T[:, :, None] - errors / (row_scale + (row_scale == 0))
            scores = self._score_predictions(results, data, is_per_target)
        if self.store_cv_results:
            self.cv_results_ = results.reshape(*data.y.shape, -1)
        return scores

    def _score_predictions(self, predictions: np.ndarray, data: TrainingData, is_per_target: bool) -> np.ndarray:
        """Apply `scoring` to predictions of shape (n_samples, n_targets, n_alphas)."""
        scorer = check_scoring(self, self.scoring)
        options = {} if (data.sample_weight == 1).all() else {"sample_weight": data.sample_weight}

        def compute_score(predicted: np.ndarray, y: np.ndarray) -> float:
            return scorer(_IdentityEstimator(), predicted, y, **options)

        if is_per_target:
            return np.array([list(map(compute_score, rows, data.targets)) for rows in predictions.T])
        return np.array([compute_score(rows.T.reshape(data.y.shape), data.y) for rows in predictions.T])


def _compute_leave_one_out_errors(
    operator: CentredDesign, system: PrimalSystem, alphas: np.ndarray, intercept_leverages: np.ndarray
) -> np.ndarray:
    """Return residual / (1 − leverage), of shape (n_samples, n_targets, n_alphas)."""
    diagonal = system.matrix.diagonal()
    if not isinstance(system, DualSystem) and diagonal.max() > 1e8 * (diagonal.min() + alphas.min()):
        # One decomposition would lose the columns in small units, so each alpha's system is equilibrated separately.
        errors = []
        for alpha in alphas:
            scales = (diagonal + alpha)[:, None] ** -0.5
            values, vectors = np.linalg.eigh(scales * system.matrix * scales.T + np.diag(alpha / (diagonal + alpha)))
            inverses = 1 / np.maximum(values, 1e-16)[:, None]
            errors.append(_compute_primal_errors(operator, scales * vectors, inverses, intercept_leverages))
        return np.concatenate(errors, axis=2)
    values, vectors = system.eigenpairs
    inverses = 1 / (values[:, None] + alphas)
    if isinstance(system, DualSystem):
        # Project out the direction of the intercept, which centring has made an eigenvector.
        intercept_column = np.sqrt(intercept_leverages)
        vectors = vectors - np.outer(intercept_column, intercept_column @ vectors)
        residuals = np.tensordot(vectors, (vectors.T @ operator.targets)[:, :, None] * inverses[:, None], 1)
        return residuals / np.maximum(vectors**2 @ inverses, 1e-300)[:, None]
    return _compute_primal_errors(operator, vectors, inverses, intercept_leverages)


def _compute_primal_errors(
    operator: CentredDesign, vectors: np.ndarray, inverses: np.ndarray, intercept_leverages: np.ndarray
) -> np.ndarray:
    """Return the leave-one-out errors if the inverse for alpha k is vectors @ diag(inverses[:, k]) @ vectorsᵀ."""
    y = operator.targets
    solutions = (vectors.T @ operator.correlations)[:, :, None] * inverses[:, None]
    errors = np.empty((*y.shape, inverses.shape[1]))
    for first in range(0, len(y), _BATCH_ROWS):
        rows = slice(first, first + _BATCH_ROWS)
        rotated_rows = operator.multiply_rows(rows, vectors)
        complements = 1 - intercept_leverages[rows, None] - rotated_rows**2 @ inverses
        residuals = y[rows, :, None] - np.tensordot(rotated_rows, solutions, 1)
        errors[rows] = residuals / np.maximum(complements, 1e-16)[:, None]
    return errors
