"""Regression that is robust to outliers in y, by iteratively reweighted least squares."""

import math
from dataclasses import field
from typing import Self

import numpy as np

from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import dot
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import DistanceError
from resolvent.functions.profiles.profile import Profile
from resolvent.functions.profiles.scales import ROBUST_LOSSES, create_robust_loss, estimate_mad_scale
from resolvent.learn.base import Regressor, generate_constructor
from resolvent.learn.centred import CentredDesign
from resolvent.learn.docstrings import document_estimator
from resolvent.learn.rounding import describe_precision_limit, round_coefficients
from resolvent.learn.solvers import Solution, SolverOptions
from resolvent.learn.sparse import SparsePenaltyMixin
from resolvent.learn.training import MatrixLike, TrainingData
from resolvent.planning.ridge.systems import DualSystem
from resolvent.schemes.working_set.datafits import QuadraticDatafit
from resolvent.schemes.working_set.design import as_design

_MAX_HUBER_STEPS = 40
# In standard deviations. This threshold gives Huber's loss 95 % efficiency for Gaussian errors.
_HUBER_THRESHOLD = 1.345
_OUTLIER_THRESHOLD = 4
_MAX_STEPS_PER_FACTORISATION = 25


class _ReweightedIteration(Iteration):
    """Maps residuals to those of the weighted least-squares fit that majorises the loss and is tangent to it there."""

    name = "reweighted least squares"
    assessment_cost = 0.0
    first_check_step = 1
    profile: Profile
    datafit: QuadraticDatafit
    """The latest weighted loss. After `build_solution`, its columns are those of the solution."""

    def __init__(self, model: "RobustRegression", data: TrainingData) -> None:
        self._model = model
        self._design = as_design(data.X)
        self._y = data.targets
        self._sample_weight = data.normalised_sample_weight
        self._alpha = as_positive(model.alpha, "alpha", or_zero=True)
        self._w = np.zeros(self._design.n_features)
        self._intercept = 0.0
        self.residuals = self._y[0]
        self._failure: str | None = None

    def _create_datafit(self, weights: np.ndarray) -> QuadraticDatafit:
        self.datafit = QuadraticDatafit(self._design, self._y, weights, bool(self._model.fit_intercept))
        return self.datafit

    def _minimise_majoriser(self, weights: np.ndarray) -> None:
        """Move to the minimiser of the weighted squared residuals plus the penalty."""
        options = SolverOptions(1e-12, self._model.max_iter, 1)
        solver = self._model._create_block_solver(self._create_datafit(weights), options, self._w[:, None])
        solution = solver.solve_alpha(self._alpha)
        self._failure = solution.failure
        self._intercept = solution.intercept[0]
        self._w[:] = 0
        self._w[solution.features] = values = solution.values[:, 0]
        self.residuals = self._y[0] - self._design.combine_columns(solution.features, values) - self._intercept

    def build_solution(self, run: Run) -> Solution:
        """Return the current fit, without its objective. `gap` is estimated from the distance to the limit."""
        failure = self._failure if run.status == "converged" else run.describe_outcome()
        features = np.arange(len(self._w))
        intercept = np.array([self._intercept])
        gap = max(run.error * self.profile.scale, run.last.residual) ** 2
        return Solution(features, self._w[:, None], intercept, math.nan, gap, run.total_steps, failure)

    def fit_weighted(self, weights: np.ndarray) -> float:
        """Refit with these factors on the sample weights; return the weighted norm of the residuals' change."""
        previous_residuals = self.residuals
        weights = self._sample_weight * np.maximum(weights, 1e-30)
        self._minimise_majoriser(weights)
        change = self.residuals - previous_residuals
        return math.sqrt(dot(weights * change, change))

    def create_initial_state(self) -> State:
        return (self.residuals,)

    def step(self, z: State, assess: bool) -> Step:
        magnitudes = abs(z[0]) + 1e-8 * self.profile.scale
        change = self.fit_weighted(self.profile.slope(magnitudes) / magnitudes)
        return (self.residuals,), Assessment(self.residuals, change, self.profile.scale)


class _RidgeReweightedIteration(_ReweightedIteration):
    """For a pure ridge penalty: each step is an exact line search, preconditioned by the factor of earlier weights."""

    def __init__(self, model: "RobustRegression", data: TrainingData) -> None:
        super().__init__(model, data)
        self._factorise_system(self._sample_weight)

    def _factorise_system(self, weights: np.ndarray) -> None:
        self.operator = CentredDesign(self._create_datafit(weights), self._w.shape)
        self.system = self.operator.create_ridge_system()
        self._total_weight = float(weights.sum())
        self._steps_until_factorisation = _MAX_STEPS_PER_FACTORISATION

    def _minimise_majoriser(self, weights: np.ndarray) -> None:
        if self._steps_until_factorisation <= 0:
            self._factorise_system(weights)
        operator = self.operator
        datafit = operator.datafit
        alpha = self._alpha
        weighted_residuals = weights * self.residuals
        descent = operator.correlate_columns(weighted_residuals) - alpha * self._w
        direction = self.system.apply_preconditioner(descent, alpha)
        offset = datafit.has_intercept * float(weighted_residuals.sum()) / self._total_weight
        prediction_change = operator.combine_columns(direction) + offset
        curvature = dot(weights * prediction_change, prediction_change) + alpha * dot(direction, direction)
        decrease_rate = dot(weighted_residuals, prediction_change) - alpha * dot(self._w, direction)
        step = decrease_rate / curvature if curvature > 0 else 0.0
        self._w = self._w + step * direction
        self.residuals = self.residuals - step * prediction_change
        self._intercept += step * (offset - dot(datafit.means + datafit.shift, direction))
        # The factor of the current weights would give step = 1, so a very different step shows an outdated factor.
        self._steps_until_factorisation -= 1 if 0.3 < step < 3 else 8


class _RowSpaceReweightedIteration(_RidgeReweightedIteration):
    """For a wide X: works in a basis of its row space, which contains the ridge solution, so that no step reads X."""

    def __init__(
        self, model: "RobustRegression", data: TrainingData, full_operator: CentredDesign, system: DualSystem
    ) -> None:
        values, vectors = system.eigenpairs
        self._full_operator = full_operator
        self._left_vectors = vectors[:, values > 0]
        self._singular_values = np.sqrt(values[values > 0])
        reduced_X = self._left_vectors * self._singular_values / np.sqrt(full_operator.datafit.curvature)[:, None]
        super().__init__(model, data._replace(X=reduced_X))

    def build_solution(self, run: Run) -> Solution:
        reduced = super().build_solution(run)
        self.datafit = datafit = self._full_operator.datafit
        dual_coefs = self._left_vectors @ (reduced.values / self._singular_values[:, None])
        w = self._full_operator.apply_adjoint_to_columns(dual_coefs)
        intercept = reduced.intercept - (datafit.means + datafit.shift) @ w
        return reduced._replace(features=np.arange(len(w)), values=w, intercept=intercept)


@document_estimator(
    loss='{"cauchy", "geman-mcclure", "welsch", "barron", "log-fractional"}\nThe robust loss.',
    scale=(
        "float\nStandard deviation of the errors of the inliers, in the units of y. None estimates it from the\n"
        "residuals of the Huber fit."
    ),
    max_iter="int\nMaximum number of reweighting steps.",
    tol="float\nTolerance on the weighted distance of the residuals from their limit, relative to `scale_`.",
    coef_="ndarray of shape (n_features,)\nThe coefficients w, with the dtype of X.",
    intercept_="float\nThe intercept b; 0 without `fit_intercept`.",
    dual_gap_="float\nEstimate of the objective's distance from its value at the stationary point.",
    scale_="float\n`scale`, or its estimate.",
    outliers_="ndarray of bool, of shape (n_samples,)\nWhether the residual of each sample exceeds ``4 * scale_``.",
)
@generate_constructor
class RobustRegression(Regressor, SparsePenaltyMixin):
    """Linear regression that is robust to outliers in y.

    Minimises the mean of a robust loss of r = y − Xw − b, plus the penalty of `ElasticNet`. The loss is about r²/2
    for small residuals. It is not convex, so the result is a stationary point, reached from the Huber fit.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    P. W. Holland and R. E. Welsch, "Robust regression using iteratively reweighted least-squares",
    Communications in Statistics 6(9), 1977.

    Examples
    --------
    >>> X = np.arange(10.0)[:, None]
    >>> model = RobustRegression(scale=0.1).fit(X, 2 * X[:, 0] + 50 * (X[:, 0] == 4))
    >>> print(model.coef_.round(2), model.outliers_.nonzero()[0])
    [2.] [4]
    """

    alpha: float = field(default=1e-4, kw_only=False)
    l1_ratio: float = 0.0
    loss: str = "cauchy"
    scale: float | None = None
    tol: float = 1e-6

    _multi_output = False

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ScalarOrArray | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The training samples.
        y : array_like of shape (n_samples,)
            The targets.
        sample_weight : array_like of shape (n_samples,), optional
            Non-negative weight of each sample.

        Returns
        -------
        Self
            The fitted estimator.
        """
        if self.loss not in ROBUST_LOSSES:
            raise ValueError(f"loss must be one of {', '.join(ROBUST_LOSSES)}, got {self.loss!r}")
        data = self._validate_training_data(X, y, sample_weight)
        iteration = self._create_iteration(data)
        scale = None if self.scale is None else as_positive(self.scale, "scale")
        estimated_scale = _fit_huber(iteration, data, None if sample_weight is None else data.sample_weight)
        self.scale_ = scale or estimated_scale
        iteration.profile = create_robust_loss(self.loss, self.scale_).profile
        run = Run.create(iteration, DistanceError(self.tol, self.scale_), iteration.residuals).take_steps(self.max_iter)
        self.outliers_ = abs(iteration.residuals) > _OUTLIER_THRESHOLD * self.scale_
        solution = iteration.build_solution(run)
        if data.X.dtype == np.float32:
            solution = self._round_solution(solution, data, iteration)
        return self._set_fitted_attributes(solution, data)

    def _round_solution(self, solution: Solution, data: TrainingData, iteration: _ReweightedIteration) -> Solution:
        """Round `solution` to float32, and add the resulting change of the objective to its gap."""
        datafit = iteration.datafit
        solver = self._create_block_solver(datafit, SolverOptions(self.tol, self.max_iter, 1), None)
        sample_weight = data.normalised_sample_weight

        def compute_objective(values: np.ndarray, residuals: np.ndarray) -> float:
            loss = dot(sample_weight, iteration.profile(abs(residuals)))
            return loss + solver.compute_penalty(self.alpha, solution.features, values)

        values, intercept = round_coefficients(datafit, solution.features, solution.values, solution.intercept)
        residuals = data.y - as_design(data.X).combine_columns(solution.features, values[:, 0]) - intercept
        objective = compute_objective(values, residuals)
        gap = solution.gap + max(objective - compute_objective(solution.values, iteration.residuals), 0.0)
        solution = solution._replace(values=values, intercept=intercept, objective=objective, gap=gap)
        # A distance of `tol` is below the resolution of float32, so `tol` is applied to the objective here.
        error = solution.compute_relative_gap(solver.objective_floor)
        if solution.failure or error <= self.tol:
            return solution
        return solution._replace(failure=describe_precision_limit(error, self.tol))

    def _create_iteration(self, data: TrainingData) -> _ReweightedIteration:
        if self.l1_ratio == 0 and self.weights is None and self.penalty == "l1" and not self.positive:
            iteration = _RidgeReweightedIteration(self, data)
            system = iteration.system
            if system.has_factor(self.alpha):
                if isinstance(system, DualSystem) and data.sample_weight.all() and system.matrix.any():
                    return _RowSpaceReweightedIteration(self, data, iteration.operator, system)
                return iteration
        return _ReweightedIteration(self, data)


def _fit_huber(iteration: _ReweightedIteration, data: TrainingData, sample_weight: np.ndarray | None) -> float:
    """Move `iteration` to the Huber fit with a jointly estimated scale, and return that scale."""
    min_scale = 1e-7 * (estimate_mad_scale(data.y - data.normalised_sample_weight @ data.y, sample_weight) or 1.0)
    iteration.fit_weighted(np.ones(len(data.y)))
    for _ in range(_MAX_HUBER_STEPS):
        scale = max(estimate_mad_scale(iteration.residuals, sample_weight), min_scale)
        threshold = _HUBER_THRESHOLD * scale
        if iteration.fit_weighted(threshold / np.maximum(abs(iteration.residuals), threshold)) < 0.01 * scale:
            break
    return max(estimate_mad_scale(iteration.residuals, sample_weight), min_scale)
