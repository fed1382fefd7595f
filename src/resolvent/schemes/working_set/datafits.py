"""Losses of Xw + intercept, with their value, gradient, dual value and quadratic model."""

import copy
import math
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_kernel
from resolvent.backend.vectors import dot
from resolvent.functions.losses.classical import Logistic
from resolvent.schemes.working_set import design_kernels
from resolvent.schemes.working_set.design import ALL_INDICES, DenseDesign, Design
from resolvent.schemes.working_set.quadratic_model import (
    CALL_COST,
    SPARSE_ENTRY_COST,
    QuadraticModel,
    estimate_matmul_cost,
)

EPSILON = 2.0**-52
# A column whose mean exceeds this multiple of its standard deviation is shifted in a copy of X, because implicit
# centring would lose digits.
_MAX_MEAN_RATIO = 100
# The cost of storing one entry of a Gram matrix, in addition to its multiplications.
_GRAM_ENTRY_COST = 20
# A pass over more entries than this is limited by memory bandwidth.
_CACHE_ENTRIES = 2**22


def _multiply_rows(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return rows @ vector without BLAS, whose threads would compete with those of the kernels."""
    return np.array([dot(row, vector) for row in rows])


class Datafit:
    """A loss and its derivatives at the current iterate, which `set_iterate` changes.

    Coefficients and gradients have shape (n_features, n_targets).
    """

    is_quadratic = False
    has_intercept: bool
    """Whether there is an intercept. It is always optimal for the current coefficients."""
    intercept: np.ndarray
    """The intercept for the columns of `design`, from which `shift` has been subtracted."""
    value: float
    derivatives: np.ndarray
    """The first derivatives of the loss with respect to the predictions, of shape (n_targets, n_samples)."""
    curvature: np.ndarray
    """The second derivatives, of shape (n_samples,)."""
    max_wide_gram_size = 600
    """Up to this many columns, the updatable factor makes a Gram matrix worthwhile even with far fewer samples."""
    rounding_error = 0.0
    """A bound on the error of `value` from cancellation, in addition to its relative rounding error."""

    def __init__(self, design: Design, curvature_bounds: np.ndarray) -> None:
        """The subclass has set the attributes above for w = 0. `curvature_bounds` bound its second derivatives."""
        self.n_targets = len(self.derivatives)
        self.shift: Array = 0.0
        """The constant that has been subtracted from each column of X."""
        total_weight = float(curvature_bounds.sum())
        sums, squares, products = design.compute_moments(curvature_bounds, self.derivatives[0])
        if not math.isfinite(squares.sum()):
            raise ValueError("X contains NaN, infinity, or values too large to square")
        if self.has_intercept:
            offset_features = (sums * sums > total_weight / (1 + _MAX_MEAN_RATIO**-2) * squares).nonzero()[0]
            if len(offset_features):
                design, self.shift = design.shift_columns(offset_features, int(curvature_bounds.argmax()))
                sums, squares, products = design.compute_moments(curvature_bounds, self.derivatives[0])
            squares -= sums * sums * ((1 - 1e-12) / total_weight)
        self.design = design
        self._column_sums = sums
        self.total_weight = total_weight
        self.column_norms = np.sqrt(squares, out=squares)
        """Upper bounds on the norms of the centred and weighted columns."""
        self.value_at_zero = self.value
        self.gradient_at_zero = products[:, None] if self.n_targets == 1 else self.compute_gradient()
        self.pass_cost = design.n_entries * self.n_targets * (SPARSE_ENTRY_COST / 2 if design.is_sparse else 1)
        self.prefers_gram = False

    def set_iterate(self, features: np.ndarray, values: np.ndarray, tol: float) -> None:
        """Evaluate the loss at the coefficients whose rows `features` are `values`, and zero elsewhere.

        The relative error of `value` is well below `tol`.
        """
        raise NotImplementedError

    def compute_loss(self, features: np.ndarray, values: np.ndarray, intercept: np.ndarray) -> float:
        """Return the loss of any coefficients and `intercept` for the original X, without changing the iterate."""
        if not isinstance(self.shift, float):
            intercept = intercept + self.shift[features] @ values
        products = np.array([self.design.combine_columns(features, column) for column in values.T])
        return self._sum_losses(products, intercept)

    def _sum_losses(self, products: np.ndarray, intercept: np.ndarray) -> float:
        """Return the loss of the predictions `products` + `intercept`, where `products` has a row per target."""
        raise NotImplementedError

    def compute_dual_value(self, scale: float) -> float:
        """Return the negative conjugate of the loss at scale·derivatives."""
        raise NotImplementedError

    def compute_gradient(self, features: np.ndarray = ALL_INDICES) -> np.ndarray:
        if self.n_targets == 1:
            return self.design.correlate_columns(self.derivatives[0], features)[:, None]
        return np.column_stack([self.design.correlate_columns(row, features) for row in self.derivatives])

    @cached_property
    def means(self) -> np.ndarray:
        """The weighted mean of each column of `design`; zero without an intercept."""
        return self._column_sums * (self.has_intercept / self.total_weight)

    def get_unshifted_intercept(self, w: np.ndarray) -> np.ndarray:
        """Return the intercept for the original X at the current iterate `w`."""
        return self.intercept if isinstance(self.shift, float) else self.intercept - self.shift @ w

    def estimate_gram_cost(self, features: np.ndarray) -> float:
        """Return the cost of the Gram matrix of `features`, or infinity if it would not make sweeps cheaper."""
        count = len(features)
        n_entries = self.design.count_entries(features)
        if not self.design.is_sparse:
            is_worthwhile = count <= max(2 * self.design.n_samples, self.max_wide_gram_size)
            return estimate_matmul_cost(count * n_entries / 2) if is_worthwhile else math.inf
        is_worthwhile = count**2 <= max((2 if self.is_quadratic else 0.5) * SPARSE_ENTRY_COST * n_entries, 100**2)
        product_cost = SPARSE_ENTRY_COST * n_entries * (2 + n_entries / self.design.n_samples / 4)
        return product_cost + _GRAM_ENTRY_COST * count**2 if is_worthwhile else math.inf

    def should_use_full_gram(self, dual_norm: float, solve_count: int) -> bool:
        """Return whether the Gram matrix of all columns costs less than the passes that would select among them.

        `dual_norm` is the largest ratio of a block's gradient norm to its threshold.
        """
        design = self.design
        if design.n_features <= 32 or design.n_features > min(design.n_samples, 3000):
            return design.n_features <= 32
        pass_count = 3 * math.log10(dual_norm) + 8 * math.sqrt(solve_count) - 5 if self.is_quadratic else 3
        is_memory_bound = self.is_quadratic and design.n_entries > _CACHE_ENTRIES
        step_cost = self.pass_cost / self.n_targets * (4 if is_memory_bound else 2)
        # The columns of a working set are copied for any model, but most columns never enter a working set.
        copy_cost = 0 if design.is_sparse else 4 * design.n_entries + _GRAM_ENTRY_COST * design.n_features**2
        return self.estimate_gram_cost(np.arange(design.n_features)) + copy_cost < pass_count * (step_cost + CALL_COST)

    def build_model(self, features: np.ndarray, reused_count: int) -> QuadraticModel:
        """Return the model at the current iterate. The previous model had the features features[:reused_count]."""
        gram_cost = self.estimate_gram_cost(features)
        sweep_cost = self.design.count_entries(features) * (SPARSE_ENTRY_COST if self.design.is_sparse else 1)
        is_gram_cheap = gram_cost < (60 if self.is_quadratic else 40) * sweep_cost
        if gram_cost < math.inf and (self.prefers_gram or self.design.is_remote or is_gram_cheap):
            return self._build_gram_model(features, reused_count)
        return QuadraticModel.from_columns(self.design, features, self.curvature, self.has_intercept, self.n_targets)

    def _build_gram_model(self, features: np.ndarray, reused_count: int) -> QuadraticModel:
        return QuadraticModel.from_gram(self.compute_gram(features), len(features), self.n_targets)

    def compute_gram(self, features: np.ndarray) -> np.ndarray:
        """Return the Hessian of the loss on `features`, with the intercept eliminated."""
        gram = np.require(self.design.compute_gram(features, self.curvature), requirements=("C", "W"))
        if self.has_intercept:
            if self.is_quadratic:
                sums = self._column_sums[features]
            else:
                sums = self.design.correlate_columns(self.curvature, features)
            design_kernels.subtract_outer(gram, sums, sums / self.curvature.sum())
        return gram


def compute_quadratic_dual(scale: Array, dual_slope: Array, value: Array) -> Array:
    """Return the dual value of a squared loss with this `value`, where `dual_slope` is −⟨derivatives, y⟩."""
    return scale * dual_slope - scale**2 * value


class QuadraticDatafit(Datafit):
    """Σ weights·(Xw + intercept − y)²/2, for y of shape (n_targets, n_samples)."""

    is_quadratic = True

    def __init__(self, design: Design, y: np.ndarray, weights: np.ndarray, has_intercept: bool) -> None:
        self.has_intercept = has_intercept
        self.curvature = self._weights = weights
        self.y_mean = _multiply_rows(y, weights) / weights.sum() if has_intercept else np.zeros(len(y))
        self.y = y - self.y_mean[:, None]
        self.intercept = self.y_mean
        self.derivatives = -weights * self.y
        self.value = -dot(self.derivatives, self.y) / 2
        self._dual_slope = 2 * self.value
        self._full_gram_features: np.ndarray | None = None
        self._cached_gradient: np.ndarray | None = None
        super().__init__(design, weights)
        self._column_copies: list[np.ndarray] = []
        self._last_model: QuadraticModel | None = None

    def set_iterate(self, features: np.ndarray, values: np.ndarray, tol: float) -> None:
        if features is self._full_gram_features and self._try_evaluate_by_gram(features, values, tol):
            return
        residual = np.array([self.design.combine_columns(features, column) for column in values.T]) - self.y
        if self.has_intercept:
            offset = _multiply_rows(residual, self._weights) / self.total_weight
            residual -= offset[:, None]
            self.intercept = self.y_mean - offset
        self.derivatives = self._weights * residual
        self._cached_gradient = None
        self.rounding_error = 0.0
        self.value = dot(self.derivatives, residual) / 2
        self._dual_slope = -dot(self.derivatives, self.y)

    def _try_evaluate_by_gram(self, features: np.ndarray, values: np.ndarray, tol: float) -> bool:
        """Evaluate the loss without reading X. Return False if cancellation makes `value` too inexact for `tol`."""
        gradient = self._full_gram @ values + self._ordered_gradient_at_zero.reshape(values.shape)
        evaluation = self._evaluate_from_gradient(values.ravel(), gradient.ravel())
        self.value, self._dual_slope, self.rounding_error = map(float, evaluation)
        self._cached_gradient = np.empty_like(values)
        self._cached_gradient[features] = gradient
        self.intercept = self.y_mean - self._ordered_means @ values
        return self.rounding_error < 0.1 * tol * self.value

    def _sum_losses(self, products: np.ndarray, intercept: np.ndarray) -> float:
        residual = products + (intercept - self.y_mean)[:, None] - self.y
        return dot(self._weights * residual, residual) / 2

    def select_target(self, index: int) -> "QuadraticDatafit":
        """Return a copy for one target that supports `compute_loss` and `compute_intercept`."""
        if self.n_targets == 1:
            return self
        single = copy.copy(self)
        single.n_targets = 1
        single.y = self.y[index : index + 1]
        single.y_mean = self.y_mean[index : index + 1]
        single.value_at_zero = dot(self._weights * single.y, single.y) / 2
        return single

    def compute_intercept(self, w: np.ndarray) -> np.ndarray:
        """Return the optimal intercept for the original X and any coefficients `w`."""
        return self.y_mean - (self.means + self.shift) @ w

    def _evaluate_from_gradient(self, w: np.ndarray, gradient: np.ndarray) -> tuple[Array, Array, Array]:
        """Return the value, dual slope and rounding error, from the flattened `w` and `gradient` of all features."""
        correlation = -(w @ self._ordered_gradient_at_zero)
        value = self.value_at_zero + (np.vecdot(gradient, w) - correlation) / 2
        rounding_error = 8 * EPSILON * (math.sqrt(2 * self.value_at_zero) + abs(w) @ self._uncentred_norms) ** 2
        return value, 2 * self.value_at_zero - correlation, rounding_error

    def evaluate_path(self, features: np.ndarray, path: np.ndarray, gradients: np.ndarray) -> "QuadraticDatafit":
        """Return a copy whose `value`, `rounding_error` and dual value have one entry per row of `path`."""
        batch = copy.copy(self)
        batch._set_feature_order(features)
        batch.value, batch._dual_slope, batch.rounding_error = batch._evaluate_from_gradient(path, gradients)
        return batch

    def _set_feature_order(self, features: np.ndarray) -> None:
        """Permute the column statistics into the order `features` of the full Gram matrix."""
        self._full_gram_features = features
        self._ordered_means = self.means[features]
        self._ordered_gradient_at_zero = self.gradient_at_zero[features].ravel()
        squares = self.column_norms[features] ** 2 + self.total_weight * self._ordered_means**2
        self._uncentred_norms = np.sqrt(squares).repeat(self.n_targets)

    def compute_dual_value(self, scale: Array) -> Array:
        return compute_quadratic_dual(scale, self._dual_slope, self.value)

    def compute_gradient(self, features: np.ndarray = ALL_INDICES) -> np.ndarray:
        if self._cached_gradient is None:
            return super().compute_gradient(features)
        return self._cached_gradient[features] if len(features) else self._cached_gradient

    def build_model(self, features: np.ndarray, reused_count: int) -> QuadraticModel:
        model = self._last_model
        if model is None or reused_count < len(features):
            model = super().build_model(features, reused_count if model and model.is_gram else 0)
        elif self.prefers_gram and not model.is_gram:
            model = super().build_model(features, 0)
        if not model.is_gram:
            self._column_copies = []
        self._last_model = model
        return model

    def _build_gram_model(self, features: np.ndarray, reused_count: int) -> QuadraticModel:
        count = len(features)
        if count == self.design.n_features:
            self._full_gram = self.compute_gram(features)
            self._set_feature_order(features)
            return QuadraticModel.from_gram(self._full_gram, count, self.n_targets)
        if isinstance(self.design, DenseDesign):
            self._extend_gram(self.design, features, reused_count)
            model = QuadraticModel.from_gram(self._gram_buffer, count, self.n_targets)
        else:
            model = super()._build_gram_model(features, reused_count)
        if reused_count and self._last_model:
            model.reuse_factor(self._last_model)
        return model

    def _extend_gram(self, design: DenseDesign, features: np.ndarray, old_count: int) -> None:
        """Add the rows and columns of features[old_count:] to `_gram_buffer`."""
        count = len(features)
        if not old_count:
            self._column_copies = []
            self._gram_buffer = np.empty((0, 0))
        if count > len(self._gram_buffer):
            capacity = min(count + count // 2, design.n_features)
            previous = self._gram_buffer
            self._gram_buffer = np.empty((capacity, capacity))
            self._gram_buffer[:old_count, :old_count] = previous[:old_count, :old_count]
        new_columns = design.copy_columns(features[old_count:], np.sqrt(self._weights))
        self._column_copies.append(new_columns)
        products = np.concatenate([columns @ new_columns.T for columns in self._column_copies])
        if self.has_intercept:
            sums = self._column_sums[features]
            products -= np.outer(sums, sums[old_count:] / self.total_weight)
        self._gram_buffer[:count, old_count:count] = products
        self._gram_buffer[old_count:count, :old_count] = products[:old_count].T


@jit_kernel
def _evaluate_logistic(labels: Array, weights: Array, scores: Array, decay: Array, logs: Array, out: Array) -> tuple:
    """Write the first and second derivatives to the rows of `out`, and return five sums over the samples.

    The sums are those of the loss, its two derivatives, derivative·score, and the weighted odds of an error.
    `decay` is exp(−|scores|) and `logs` is log1p(decay), which NumPy computes faster than Numba.
    """
    value = derivative_sum = curvature_sum = score_product = odds_sum = 0.0
    for i in range(len(scores)):
        margin = labels[i] * scores[i]
        larger = 1 / (1 + decay[i])
        smaller = max(decay[i], 1e-100) * larger
        p_error, p_correct = (smaller, larger) if margin > 0 else (larger, smaller)
        out[0, i] = -weights[i] * labels[i] * p_error
        out[1, i] = weights[i] * p_error * p_correct
        value += weights[i] * (logs[i] - min(margin, 0.0))
        derivative_sum += out[0, i]
        curvature_sum += out[1, i]
        score_product += out[0, i] * scores[i]
        odds_sum += weights[i] * p_error / p_correct
    return value, derivative_sum, curvature_sum, score_product, odds_sum


class LogisticDatafit(Datafit):
    """Σ weights·ln(1 + exp(−labels·(Xw + intercept))), for labels ±1."""

    def __init__(self, design: Design, labels: np.ndarray, weights: np.ndarray, has_intercept: bool) -> None:
        self.has_intercept = has_intercept
        self.curvature = self._weights = weights
        self._labels = labels
        self._scores = np.zeros(design.n_samples)
        self._optimise_intercept(self._scores)
        super().__init__(design, weights / 4)
        # The last model, its curvature, and the relative change of curvature up to which it is reused.
        self._model_cache: tuple[QuadraticModel, np.ndarray, float] | None = None

    def build_model(self, features: np.ndarray, reused_count: int) -> QuadraticModel:
        if self._model_cache and reused_count == len(features):
            model, curvature, max_change = self._model_cache
            if model.is_gram and abs(self.curvature - curvature).sum() < max_change * curvature.sum():
                return model
        # A slightly outdated model costs one or two extra steps, which can be much cheaper than a new model.
        cost = self.estimate_gram_cost(features)
        max_change = min(0.05, 0.01 * cost / self.pass_cost) if cost > 5 * CALL_COST else 1e-4
        self._model_cache = super().build_model(features, reused_count), self.curvature, max_change
        return self._model_cache[0]

    def set_iterate(self, features: np.ndarray, values: np.ndarray, tol: float) -> None:
        self._optimise_intercept(self.design.combine_columns(features, values[:, 0]))

    def _sum_losses(self, products: np.ndarray, intercept: np.ndarray) -> float:
        return dot(self._weights, np.logaddexp(0.0, -self._labels * (products[0] + intercept)))

    def _optimise_intercept(self, scores: np.ndarray) -> None:
        """Evaluate the loss at `scores` = Xw plus the optimal intercept, found by a bracketed Newton method.

        The search starts at the intercept that the previous quadratic model predicts.
        """
        intercept = 0.0
        low, high = -math.inf, math.inf
        derivatives = np.empty((2, len(scores)))
        if self.has_intercept:
            intercept = dot(self.curvature, self._scores - scores) / float(self.curvature.sum())
        for iteration in range(200):
            self._scores = scores + intercept if intercept else scores
            decay = np.exp(-abs(self._scores))
            sums = _evaluate_logistic(self._labels, self._weights, self._scores, decay, np.log1p(decay), derivatives)
            self.value, derivative, curvature, self._score_product, self._odds_sum = sums
            step = -derivative / curvature if self.has_intercept else 0.0
            if abs(step) < 1e-8:
                break
            low, high = (intercept, high) if step > 0 else (low, intercept)
            intercept += math.copysign(min(abs(step), 2.0**iteration), step)
            intercept = intercept if low < intercept < high else (low + high) / 2
        self.derivatives = derivatives[:1]
        self.curvature = derivatives[1]
        self.intercept = np.array([intercept + step])
        if step:
            # A first-order update is exact, because the square of the last step is below the rounding error.
            self.derivatives += step * self.curvature
            self._score_product = dot(self.derivatives[0], self._scores)

    def compute_dual_value(self, scale: float) -> float:
        if self._odds_sum > 1e4 * self.value:
            return -Logistic(self._labels, weights=self._weights)._evaluate_conjugate(scale * self.derivatives[0])
        # Scaling the derivatives costs a Kullback-Leibler divergence, which the χ² divergence bounds.
        return self.value - scale * self._score_product - (1 - scale) ** 2 * self._odds_sum
