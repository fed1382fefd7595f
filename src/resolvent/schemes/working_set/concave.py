"""A concave penalty on the norm of each block, minimised by iteratively reweighted l1 (majorisation-minimisation)."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from resolvent.backend.vectors import dot
from resolvent.fixedpoint.iteration import Assessment
from resolvent.functions.profiles.profile import Profile
from resolvent.functions.profiles.profiled import compute_surrogate_weight
from resolvent.schemes.working_set import model_kernels as kernels
from resolvent.schemes.working_set.blocks import BlockPenalty, select_weights
from resolvent.schemes.working_set.datafits import Datafit
from resolvent.schemes.working_set.iteration import WorkingSetIteration
from resolvent.schemes.working_set.quadratic_model import QuadraticModel
from resolvent.schemes.working_set.records import PenaltyArrays

_MAX_REWEIGHTINGS = 20
# The abscissae of the table of derivatives, in units of the profile's scale.
_TABLE_ABSCISSAE = np.concatenate([np.arange(0, 4, 0.125), np.geomspace(4, 1000, 20)])


def compute_initial_derivatives(profile: Profile) -> tuple[float, float]:
    """Return the derivative at zero, and the initial l1 weight: that derivative, or a finite surrogate."""
    derivative = float(profile.slope(np.zeros(1))[0])
    surrogate = compute_surrogate_weight(profile)
    return derivative, derivative if derivative < 10 * surrogate else surrogate


class ConcaveIteration(WorkingSetIteration):
    """Replaces weight·‖w_b‖ by create_profile(weight)(‖w_b‖), and converges to a stationary point.

    Each linearisation majorises the penalty, so the objective decreases. Reweighting starts once the convex
    problem with the norm has been solved to low accuracy.
    """

    def __init__(
        self,
        datafit: Datafit,
        penalty: BlockPenalty,
        x0: np.ndarray,
        solve_count: int,
        create_profile: Callable[[float], Profile],
    ) -> None:
        n_blocks = penalty.count_blocks(datafit.design.n_features)
        self._block_weights = select_weights(penalty.l1, np.arange(n_blocks))
        self._create_profile = create_profile
        super().__init__(datafit, replace(penalty, l1=self._block_weights.copy()), 1.0, x0, solve_count)
        self._is_reweighting = False
        self._last_model: tuple[QuadraticModel, PenaltyArrays] | None = None
        self._target_factor = 1.0

    def set_weight(self, weight: float) -> None:
        weight = max(weight, 1e-100)
        self._profile = self._create_profile(weight)
        derivative_at_zero, initial_l1 = compute_initial_derivatives(self._profile)
        self._l1_at_zero = derivative_at_zero / weight
        self._can_use_table = initial_l1 == derivative_at_zero
        # An infinite derivative would fix every zero, so such a profile restarts from the norm at each weight.
        self._is_reweighting &= initial_l1 == derivative_at_zero
        self.penalty.l1[:] = self._block_weights * (initial_l1 / weight)
        super().set_weight(weight)

    def _linearise_penalty(self, values: np.ndarray) -> np.ndarray:
        """Return the l1 weights, divided by `weight`, of the working set at the coefficients `values`."""
        derivatives = self._profile.slope(self._compute_block_norms(values))
        return self._block_weights[self._working_set] * derivatives / self.weight

    def _update_report(self) -> None:
        if self._is_reweighting and len(self._working_set):
            self.penalty.l1[self._working_set] = self._linearise_penalty(self._w[self.features])
        self._set_working_set(self._working_set)
        super()._update_report()

    def _minimise_model(
        self,
        model: QuadraticModel,
        arrays: PenaltyArrays,
        gradient: np.ndarray,
        w: np.ndarray,
        target: float,
        max_cost: float,
    ) -> None:
        self._last_model = model, arrays
        target *= self._target_factor
        if not (self.datafit.is_quadratic and (self._is_reweighting or self._uses_all_blocks)):
            return super()._minimise_model(model, arrays, gradient, w, target, max_cost)
        # The model is exact, so successive reweightings need no pass over the data.
        product = model.create_zero_product()
        gradient = gradient.ravel()
        block_weights = self._block_weights[self._working_set]
        if not self._is_reweighting:
            model.minimise_objective(arrays, gradient, w.ravel(), 0.05, max_cost, product)
            self._is_reweighting = True
            arrays = arrays._replace(l1=self.weight * self._linearise_penalty(w))
        thresholds = self.weight * self._l1_at_zero * np.maximum(block_weights, 1e-6)
        gradient_bounds = self._residual_scale * self._column_norms[self._working_set] + 1e-300
        arrays = arrays._replace(violation_scales=np.minimum(thresholds, gradient_bounds))
        change = 0.1
        target = max(
            target, 0.01 * math.sqrt(self.tol) * self._target_factor if self._report.n_violators == 0 else 0.02
        )
        if self._can_use_table and self._uses_all_blocks and len(arrays.l1) == w.size:
            # One kernel call with tabulated derivatives gives a good start for the exact reweightings.
            abscissae = self._profile.scale * _TABLE_ABSCISSAE
            table = abscissae, self._profile.slope(abscissae)
            unweighted = arrays._replace(l1=block_weights)
            kernels.run_reweighted_sweeps(model.columns, unweighted, gradient, w.ravel(), product, 0.3 * target, *table)
            arrays = arrays._replace(l1=self.weight * self._linearise_penalty(w))
            change = 0.0
            self._can_use_table = False
        for _ in range(_MAX_REWEIGHTINGS):
            model.minimise_objective(arrays, gradient, w.ravel(), max(0.3 * change, target), max_cost, product)
            was_exact = 0.3 * change <= target
            l1 = self.weight * self._linearise_penalty(w)
            change = float((abs(l1 - arrays.l1) / arrays.violation_scales).max())
            if change <= target and was_exact:
                break
            arrays = arrays._replace(l1=l1)

    def _assess_iterate(self) -> Assessment:
        if not self._is_reweighting and self._report.relative_violation < 0.3:
            self._is_reweighting = True
            self.penalty.l1[:] = self._block_weights * self._l1_at_zero
            self._update_report()
        report = self._report
        norms = self._compute_block_norms(self._w[self.features]) if len(self._working_set) else np.zeros(0)
        concave_value = dot(self._block_weights[self._working_set], self._profile(norms))
        objective = self.datafit.value + report.ridge + concave_value
        violation = report.scaled_violation
        slack = 10 * (report.support_size + report.n_violators) * violation**2 if self._is_reweighting else math.inf
        if slack <= self.tol * objective and self._solve_count == 1:
            # The violation underestimates the error if the support is ill-conditioned. Paths omit this check for speed.
            slack = max(slack, 2 * self._predict_newton_decrease())
            if slack > self.tol * objective:
                self._target_factor = max(self._target_factor / 100, 1e-8)
        return Assessment(self._x, violation, objective=objective, slack=slack, dimension=report.support_size)

    def _predict_newton_decrease(self) -> float:
        """Return the decrease of the majoriser from a Newton step, or 0 if no Gram matrix is available for it."""
        if self._last_model is None:
            return 0.0
        model, arrays = self._last_model
        if not model.is_gram or self.datafit.n_targets > 1 or len(model.diagonal) != len(self.features):
            return 0.0
        arrays = arrays._replace(l1=self.weight * self._l1)
        return model.predict_newton_decrease(arrays, self._gradient[self.features, 0], self._w[self.features, 0])
