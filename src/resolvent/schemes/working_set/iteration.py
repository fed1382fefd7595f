"""The outer iteration: select a working set, minimise the quadratic model on it, and compute the duality gap."""

import math

import numpy as np

from resolvent.backend.vectors import dot
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.schemes.working_set.blocks import BlockPenalty, OptimalityReport, check_optimality, select_weights
from resolvent.schemes.working_set.datafits import EPSILON, Datafit
from resolvent.schemes.working_set.design import ALL_INDICES
from resolvent.schemes.working_set.quadratic_model import CALL_COST, QuadraticModel
from resolvent.schemes.working_set.records import PenaltyArrays

# The continuation weight is at least this fraction of the weight for which the current gradient is dual feasible.
_CONTINUATION_FACTOR = 0.3
# The working set can grow by this many features, or by this fraction of the support, in one step.
_MIN_NEW_FEATURES = 20
_GROWTH_FRACTION = 0.7
# Sweeping fewer sparse entries than this takes less time than selecting them.
_MIN_NEW_SPARSE_ENTRIES = 5000
_MAX_BACKTRACKING_STEPS = 60
# Error estimates allow for this condition number of X, after its columns are scaled to unit norm.
_MAX_CONDITION_NUMBER = 1e8


class WorkingSetIteration(Iteration):
    """Minimises datafit + weight·penalty. `set_weight` moves along a regularisation path and retains all caches."""

    name = "newton"
    stationary = False
    overwrites_state = True
    assessment_cost = 0.0
    first_check_step = 1
    features: np.ndarray
    """The features of the blocks in the working set."""
    max_step_cost = math.inf
    """The cost after which the minimisation of a model is interrupted."""
    worst_case_error = math.inf
    """If the last assessment has no lower bound: its objective error for the largest supported condition number."""
    _unscreened: np.ndarray
    """The blocks that screening has not eliminated; empty if it has not been applied."""
    _report: OptimalityReport
    _uses_all_blocks: bool

    def __init__(
        self, datafit: Datafit, penalty: BlockPenalty, weight: float, x0: np.ndarray, solve_count: int = 1
    ) -> None:
        """`x0` is updated in place. `solve_count` is the number of weights that will be solved for."""
        self.datafit = datafit
        self.penalty = penalty
        self.weight = self._continuation_weight = weight
        self._x = x0
        self._w = x0.reshape(datafit.design.n_features, -1)
        norms = datafit.column_norms
        self._column_norms = penalty.compute_norms(norms[:, None]) if len(penalty.starts) else norms
        self._n_blocks = len(self._column_norms)
        self._candidates = np.empty(self._n_blocks, np.int64)
        self._scores = np.empty(self._n_blocks)
        self._recent_solutions: list[tuple[float, np.ndarray]] = []
        self._solve_count = solve_count
        self._was_gram = True
        self._is_initialised = False
        if solve_count > 1 and penalty.l2.any() and not datafit.design.is_remote:
            # A ridge term that changes with the weight invalidates every Cholesky factor.
            datafit.max_wide_gram_size = 0

    def create_initial_state(self) -> State:
        return (self._x,)

    def set_weight(self, weight: float) -> None:
        """Change the weight of the penalty. The next step starts from the current solution."""
        is_piecewise_linear = self.datafit.is_quadratic and self._n_blocks == self._x.size
        if self._is_initialised and not is_piecewise_linear:
            self._extrapolate_path(weight)
        self.weight = self._continuation_weight = weight
        self._gap = math.inf
        if self._is_initialised:
            if len(self._unscreened):
                self._reset_screening()
            self._update_report()
            self._update_continuation_weight(math.inf)

    def _reset_screening(self) -> None:
        self._unscreened = ALL_INDICES
        self._gradient = self.datafit.compute_gradient()

    def _extrapolate_path(self, weight: float) -> None:
        """On a geometric grid of weights, start from the parabola through three solutions, to save 1 or 2 steps."""
        self._recent_solutions = recent = [*self._recent_solutions[-2:], (self.weight, self._w.copy())]
        if len(recent) < 3:
            return
        (first_weight, first_w), (second_weight, second_w), _ = recent
        if math.isclose(weight * first_weight, self.weight * second_weight) and weight > 0.8 * self.weight:
            predicted = 3 * (self._w - second_w) + first_w
            self._w[:] = predicted * (predicted * self._w > 0)
            self.datafit.set_iterate(self.features, self._w[self.features], self.tol)
            self._reset_screening()

    def step(self, z: State, assess: bool) -> Step:
        if not self._is_initialised or z[0] is not self._x:
            self._initialise_iterate(z[0])
        if self._report.relative_violation > 0:
            self._take_proximal_newton_step(self._grow_working_set())
        if self._continuation_weight > self.weight:
            objective = self.datafit.value + self._report.penalty * self.weight / self._continuation_weight
            self._update_continuation_weight(0.8 * self._continuation_weight)
            dimension = self._report.support_size
            return (self._x,), Assessment(self._x, 1.0, objective=objective, lower=0.0, dimension=dimension)
        return (self._x,), self._assess_iterate()

    def _initialise_iterate(self, x: np.ndarray) -> None:
        """Make `x` the iterate, with its support as the working set."""
        datafit = self.datafit
        self._x = x
        self._w = x.reshape(self._w.shape)
        self._is_initialised = True
        if self.penalty.positive:
            np.maximum(x, 0, out=x)
        self._unscreened = ALL_INDICES
        self._gap = math.inf
        self._in_working_set = np.zeros(self._n_blocks, bool)
        support = self.penalty.compute_norms(self._w).nonzero()[0] if x.any() else np.empty(0, np.int64)
        self._set_working_set(support)
        self._model_size = 0
        if len(support):
            datafit.set_iterate(self.features, self._w[self.features], self.tol)
        self._gradient = datafit.compute_gradient() if len(support) else datafit.gradient_at_zero
        self._continuation_weight = self.weight
        self._update_report()
        self._uses_all_blocks = datafit.should_use_full_gram(self._report.augmented_dual_norm, self._solve_count)
        datafit.prefers_gram = self._uses_all_blocks
        if self._uses_all_blocks:
            self._set_working_set(np.arange(self._n_blocks))
            self._report = self._report._replace(n_violators=0)
        self._update_continuation_weight(math.inf)

    def _update_continuation_weight(self, max_weight: float) -> None:
        """Decrease the weight gradually, because a large decrease would fill the support with spurious blocks."""
        weight = min(_CONTINUATION_FACTOR * self._continuation_weight * self._report.augmented_dual_norm, max_weight)
        if not (weight > 1.3 * self.weight and self._uses_continuation):
            weight = self.weight
        if weight != self._continuation_weight:
            self._continuation_weight = weight
            self._update_report()

    @property
    def _uses_continuation(self) -> bool:
        has_thresholds = self.weight > 0 and self._report.augmented_dual_norm < 1e30
        return self.datafit.is_quadratic and not self._uses_all_blocks and has_thresholds

    def _set_working_set(self, blocks: np.ndarray) -> None:
        self._working_set = blocks
        self._in_working_set[blocks] = True
        self.features, self._starts = self.penalty.expand_blocks(blocks)
        self._l1 = select_weights(self.penalty.l1, blocks)
        self._l2 = select_weights(self.penalty.l2, blocks)
        self._has_zero_threshold = not self._l1.all()

    def _update_report(self) -> None:
        self._residual_scale = math.sqrt(2 * max(self.datafit.value, 1e-20 * self.datafit.value_at_zero)) or 1.0
        self._report = check_optimality(
            self.penalty,
            self._continuation_weight,
            self._unscreened,
            self._w,
            self._gradient,
            self.datafit.column_norms,
            self._column_norms,
            self._residual_scale,
            self._in_working_set,
            self._candidates,
            self._scores,
        )

    def _grow_working_set(self) -> int:
        """Add the candidates with the largest violations to the working set; return the number of violators added."""
        report = self._report
        if not report.n_violators:
            return 0
        design = self.datafit.design
        min_features = _MIN_NEW_FEATURES
        if design.is_sparse:
            sparse_features = _MIN_NEW_SPARSE_ENTRIES * design.n_features // design.n_entries
            min_features = max(min_features, design.n_features // 300, sparse_features)
        min_blocks = min_features * self._n_blocks // design.n_features
        max_count = min(max(min_blocks, 5, int(_GROWTH_FRACTION * report.support_size)), 3 * report.n_violators + 5)
        entering = self._candidates[: report.n_candidates]
        if max_count < len(entering):
            entering = entering[np.argpartition(self._scores[: len(entering)], -max_count)[-max_count:]]
        retained = self._working_set
        if len(retained) > 2 * report.support_size + 50 or not (self.datafit.is_quadratic and self._was_gram):
            retained = self._prune_working_set()
        self._set_working_set(np.concatenate([retained, np.sort(entering)]))
        return min(report.n_violators, len(entering))

    def _prune_working_set(self) -> np.ndarray:
        """Return the working set without the zero blocks whose gradient norm is well below their threshold."""
        if not len(self._working_set):
            return self._working_set
        is_active = self._compute_block_norms(self._w[self.features]) > 0
        gradient_norms = self._compute_block_norms(self._gradient[self.features])
        is_retained = is_active | (gradient_norms > 0.95 * self._continuation_weight * self._l1)
        self._in_working_set[self._working_set[~is_retained]] = False
        self._model_size = 0
        return self._working_set[is_retained]

    def _compute_block_norms(self, values: np.ndarray) -> np.ndarray:
        """Return the norm of each block of the working set, from `values` with one row per entry of `features`."""
        if values.size == len(self._working_set):
            return abs(values[:, 0])
        return np.sqrt(np.add.reduceat((values * values).ravel(), self._starts[:-1] * self.datafit.n_targets))

    def _take_proximal_newton_step(self, added_count: int) -> None:
        """Minimise the model on the working set, backtrack if the loss is not quadratic, and update the gradient."""
        datafit = self.datafit
        features = self.features
        previous_penalty = self._report.penalty
        previous_objective = datafit.value + previous_penalty
        model = datafit.build_model(features, self._model_size)
        self._model_size = len(features)
        self._was_gram = model.is_gram
        l1 = self._continuation_weight * self._l1
        l2 = self._continuation_weight * self._l2
        scales = l1
        if self._has_zero_threshold or not self.weight:
            scales = np.where(l1 > 0, l1, self._residual_scale * self._column_norms[self._working_set] + 1e-300)
        lipschitz = model.get_lipschitz_bounds(self._starts)
        arrays = PenaltyArrays(self._starts * datafit.n_targets, l1, l2, scales, lipschitz, self.penalty.positive)
        previous_w = self._w[features]
        gradient = self._gradient[features]
        w = previous_w.copy()
        max_cost = math.inf if model.is_gram or datafit.prefers_gram else datafit.estimate_gram_cost(features)
        target = self._select_violation_target(added_count, model, l1, l2)
        self._minimise_model(model, arrays, gradient, w, target, min(max_cost, self.max_step_cost))
        datafit.prefers_gram |= model.cost > max_cost / 2
        for _ in range(_MAX_BACKTRACKING_STEPS):
            datafit.set_iterate(features, w, self.tol)
            if datafit.is_quadratic:
                break
            norms = self._compute_block_norms(w)
            penalty = dot(norms, l1 + l2 * norms / 2)
            predicted_change = dot(gradient, w - previous_w) + penalty - previous_penalty
            if datafit.value + penalty <= previous_objective * (1 + 1e-14) + 1e-4 * min(predicted_change, 0.0):
                break
            w = (previous_w + w) / 2
        self._w[features] = w
        if len(self._unscreened):
            self._gradient[self._unscreened_features] = datafit.compute_gradient(self._unscreened_features)
        else:
            self._gradient = datafit.compute_gradient()
        self._update_report()

    def _minimise_model(
        self,
        model: QuadraticModel,
        arrays: PenaltyArrays,
        gradient: np.ndarray,
        w: np.ndarray,
        target: float,
        max_cost: float,
    ) -> None:
        model.minimise_objective(arrays, gradient.ravel(), w.ravel(), target, max_cost, model.create_zero_product())

    def _select_violation_target(
        self, added_count: int, model: QuadraticModel, l1: np.ndarray, l2: np.ndarray
    ) -> float:
        """Return the relative violation at which the gap reaches `tol`, or a larger one if the model will change."""
        report = self._report
        tol = max(self.tol, 1e-15)
        objective = self.datafit.value + report.penalty
        final_target = 0.25 * tol * objective / max(report.penalty, 0.1 * objective, 1e-300)
        if self._has_zero_threshold or not self.weight:
            final_target = min(final_target, 1e-10)
        elif l2[0]:
            final_target = max(final_target, math.sqrt(tol * objective / len(l1) * float((l2 / l1**2).min())))
        violation = min(report.relative_violation, 1e3)
        if self._continuation_weight > self.weight:
            return 0.1 * min(violation, 1.0)
        is_model_expensive = 100 * len(l1) * model.columns.n_rows > self.datafit.pass_cost + 20 * CALL_COST
        if added_count > 0.02 * report.support_size and is_model_expensive:
            return max(0.2 * violation, min(final_target, 0.3 * violation))
        if not self.datafit.is_quadratic:
            final_target = max(final_target, 0.02 * violation**2)
        return min(final_target, 0.1 * violation)

    def _assess_iterate(self) -> Assessment:
        """Return the objective and the dual bound from the rescaled gradient, or an estimate if there is no bound."""
        datafit = self.datafit
        report = self._report
        objective = datafit.value + report.penalty
        scale = 1 / report.dual_norm
        lower = datafit.compute_dual_value(scale) - scale**2 * report.conjugate
        if report.conjugate:
            augmented_scale = 1 / report.augmented_dual_norm
            augmented_lower = datafit.compute_dual_value(augmented_scale) - augmented_scale**2 * report.ridge
            lower, scale = max((lower, scale), (augmented_lower, augmented_scale))
        data_norm = math.sqrt(2 * datafit.value_at_zero)
        magnitude = data_norm + report.prediction_bound
        lower = lower - datafit.rounding_error - report.unpenalised_violation * magnitude - 4 * EPSILON * objective
        lower = max(lower, 0.0)
        assessment = Assessment(
            self._x, report.scaled_violation, magnitude / 3, objective, lower=lower, dimension=report.support_size
        )
        previous_gap = self._gap
        self._gap = gap = objective - lower
        rounding_level = 100 * EPSILON * magnitude
        squared_violation = len(self._working_set) * report.scaled_violation**2
        self.worst_case_error = squared_violation * _MAX_CONDITION_NUMBER**2 + 4 * EPSILON * objective
        if not report.unpenalised_violation:
            self.worst_case_error = min(self.worst_case_error, gap)
        if report.scaled_violation <= rounding_level and gap > max(previous_gap / 2, self.tol * objective):
            # The violation is at the rounding level, and a tiny threshold amplifies it, so the gap cannot decrease.
            assessment.lower = None
            assessment.residual = 0.0
            # The cancellation in Xw is a lower bound on the condition number.
            condition_number = magnitude / data_norm if data_norm else 1.0
            assessment.slack = min(squared_violation * condition_number**2 + 4 * EPSILON * objective, gap)
        elif report.unpenalised_violation > rounding_level:
            # No dual point is feasible until the gradient of the unpenalised blocks is zero.
            assessment.lower = None
            amplification = max(1.0, _MAX_CONDITION_NUMBER * self.tol)
            assessment.slack = gap + report.unpenalised_violation * self._residual_scale * amplification
        elif gap > self.tol * objective and self._is_screening_worthwhile:
            self._screen_blocks(scale, gap)
        return assessment

    @property
    def _is_screening_worthwhile(self) -> bool:
        datafit = self.datafit
        return datafit.design.is_column_major and datafit.pass_cost > 5 * CALL_COST and not self._uses_all_blocks

    def _screen_blocks(self, dual_scale: float, gap: float) -> None:
        """Apply gap-safe screening, which eliminates blocks that are zero at every minimiser.

        The dual optimum lies within √(2·gap) of the current dual point.
        """
        radius = math.sqrt(2 * gap)
        sample = self._working_set[:20]
        if len(self._unscreened) or 2 * radius * self._column_norms[sample].sum() > self.weight * self._l1[:20].sum():
            return
        bounds = dual_scale * self.penalty.compute_gradient_norms(self._gradient) + radius * self._column_norms
        is_screened = bounds < self.weight * self.penalty.l1
        unscreened = (self._in_working_set | ~is_screened).nonzero()[0]
        if 0 < 3 * len(unscreened) < len(is_screened):
            self._unscreened = unscreened
            self._unscreened_features = self.penalty.expand_blocks(unscreened)[0]
            self._gradient = self._gradient.copy()

    def describe(self) -> list[str]:
        unit = "groups" if self._n_blocks < self._x.size else "coefficients"
        screening = f"; gap-safe screening left {len(self._unscreened)}" if len(self._unscreened) else ""
        return [
            "Splitting: the loss by its quadratic model; the penalty by its prox.",
            f"Steps: coordinate sweeps and Newton steps on the support, which holds {self._report.support_size} of "
            f"{self._n_blocks} {unit}, within a working set of {len(self._working_set)}{screening}.",
        ]
