"""The fused lasso, solved by semismooth Newton steps on the duals of proximal-point subproblems."""

import math
from dataclasses import dataclass

import numpy as np

from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.functions.calculus.sums import Sum
from resolvent.functions.constraints.sets import NonNegative
from resolvent.functions.function import Function
from resolvent.functions.penalties import tv1d
from resolvent.functions.penalties.norms import L1
from resolvent.functions.penalties.tv1d import TV1D
from resolvent.learn.centred import CentredDesign
from resolvent.planning.ridge.systems import factorise_shifted
from resolvent.schemes.working_set.datafits import EPSILON, compute_quadratic_dual

# The proximal step starts at this multiple of max|w|/alpha, and grows by a factor with each new proximal centre.
_INITIAL_STEP_FACTOR = 0.3
_STEP_GROWTH = 3.0


@dataclass(frozen=True)
class FusedNorm:
    """l1_ratio·‖w‖₁ + (1 − l1_ratio)·Σ|w[j + 1] − w[j]|, with the constraint w ≥ 0 if `positive`."""

    l1_ratio: float
    positive: bool

    def to_function(self) -> Function:
        weighted_norms = (self.l1_ratio, L1()), (1 - self.l1_ratio, TV1D())
        return Sum([weight * norm for weight, norm in weighted_norms if weight] + [NonNegative()] * self.positive)

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        """Return the prox of `to_function()`, without the validation that would dominate its run time."""
        fused = tv1d.compute_tv1d_prox(v, (1 - self.l1_ratio) * step)
        threshold = self.l1_ratio * step
        return fused - np.minimum(fused if self.positive else np.maximum(fused, -threshold), threshold)

    def __call__(self, w: np.ndarray) -> float:
        return float(self.l1_ratio * abs(w).sum() + (1 - self.l1_ratio) * abs(w[1:] - w[:-1]).sum())


class FusedIteration(Iteration):
    """The augmented Lagrangian method with semismooth Newton steps.

    For a centre c and a step σ, the state u gives w = prox(c − σ∇f(u)), and u is optimal if Aw = Au. The Newton step
    moves to the minimiser of f + penalty + ‖· − c‖²/2σ among the points with the constant runs and signs of w.
    """

    name = "newton"
    stationary = False
    assessment_cost = 0.0
    first_check_step = 1

    def __init__(self, operator: CentredDesign, norm: FusedNorm, alpha: float, x0: np.ndarray) -> None:
        self._operator = operator
        self._norm = norm
        self._alpha = alpha
        self._centre = self._x0 = x0
        self._correlations = operator.correlations[:, 0]
        self._gradient = self._compute_gradient(x0)
        max_curvature = float(operator.datafit.column_norms.max()) ** 2 or 1.0
        self._max_sigma = 1e10 / max_curvature
        sigma = max(_INITIAL_STEP_FACTOR * float(abs(x0).max()) / alpha, 1 / max_curvature)
        self._sigma = min(sigma, self._max_sigma)
        self._w = self._compute_primal_point(self._gradient)

    def create_initial_state(self) -> State:
        return (self._x0,)

    def _compute_gradient(self, x: np.ndarray) -> np.ndarray:
        return self._operator.normal(x) - self._correlations

    def _compute_primal_point(self, gradient: np.ndarray) -> np.ndarray:
        return self._norm.prox(self._centre - self._sigma * gradient, self._sigma * self._alpha)

    def step(self, z: State, assess: bool) -> Step:
        (u,) = z
        newton_point = self._compute_newton_point()
        gradient = self._compute_gradient(newton_point)
        direction = newton_point - u
        gradient_change = gradient - self._gradient
        step, self._w = self._search_line(u, direction, gradient_change)
        u = u + step * direction
        self._gradient = self._gradient + step * gradient_change
        displacement = self._w - self._centre
        residual = self._w - u
        if residual @ self._operator.normal(residual) <= 3 * (displacement @ displacement) / self._sigma:
            self._centre = self._w
            self._sigma = min(_STEP_GROWTH * self._sigma, self._max_sigma)
            self._w = self._compute_primal_point(self._gradient)
        return (u,), self._assess_point(newton_point, gradient)

    def _compute_newton_point(self) -> np.ndarray:
        w = self._w
        point = np.zeros(len(w))
        features = w.nonzero()[0] if self._norm.l1_ratio or self._norm.positive else np.arange(len(w))
        if not len(features):
            return point
        is_run_start = np.ones(len(w) + 1, bool)
        is_run_start[1:-1] = w[1:] != w[:-1]
        starts = is_run_start[features].nonzero()[0]
        sizes = is_run_start[features + 1].nonzero()[0] + 1 - starts
        scales = sizes**-0.5
        rhs = (self._correlations + self._gradient + w / self._sigma)[features]
        values = self._solve_run_system(features, starts, scales, scales * np.add.reduceat(rhs, starts))
        point[features] = (scales * values).repeat(sizes)
        return point

    def _solve_run_system(
        self, features: np.ndarray, starts: np.ndarray, scales: np.ndarray, rhs: np.ndarray
    ) -> np.ndarray:
        """Return (BᵀB + I/σ)⁻¹ rhs, for B = operator.merge_columns(features, starts, scales)."""
        operator = self._operator
        ridge = 1 / self._sigma
        if operator.has_cheap_gram:
            gram = np.add.reduceat(np.add.reduceat(operator.gram[features], starts)[:, features], starts, axis=1)
            return factorise_shifted(scales * gram * scales[:, None], ridge)[0](rhs)
        merged = operator.merge_columns(features, starts, scales)
        if len(starts) <= len(merged.targets):
            return factorise_shifted(merged.gram, ridge)[0](rhs)
        multipliers = factorise_shifted(merged.outer, ridge)[0](merged._forward(rhs)[:, 0])
        return (rhs - merged._adjoint(multipliers[:, None])) / ridge

    def _search_line(
        self, u: np.ndarray, direction: np.ndarray, gradient_change: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Bisect for a step in (0, 1] at which the derivative of the dual is near zero; return it and its w."""
        initial_derivative = float(gradient_change @ (self._w - u))
        step = 1.0
        low, high = 0.0, 1.0
        for _ in range(30):
            w = self._compute_primal_point(self._gradient + step * gradient_change)
            derivative = float(gradient_change @ (w - u - step * direction))
            if abs(derivative) <= 0.2 * initial_derivative or initial_derivative <= 0 or (derivative > 0 and step == 1):
                break
            low, high = (step, high) if derivative > 0 else (low, step)
            step = (low + high) / 2
        return step, w

    def _assess_point(self, x: np.ndarray, gradient: np.ndarray) -> Assessment:
        datafit = self._operator.datafit
        norm = self._norm
        alpha = self._alpha
        if norm.positive and x.min() < 0:
            x = np.maximum(x, 0)
            gradient = self._compute_gradient(x)
        correlation = float(self._correlations @ x)
        loss = datafit.value_at_zero + (float(gradient @ x) - correlation) / 2
        objective = loss + alpha * norm(x)
        # The part of the gradient outside the dual ball lies in a multiple of the dual ball of either term.
        outside = norm.prox(-gradient, alpha)
        excess = float(abs(outside).max() / norm.l1_ratio if norm.l1_ratio else abs(outside.cumsum()).max())
        dual_value = compute_quadratic_dual(alpha / (alpha + excess), 2 * datafit.value_at_zero - correlation, loss)
        magnitude = math.sqrt(2 * datafit.value_at_zero) + float(datafit.column_norms @ abs(x))
        gap = abs(objective - dual_value) + 8 * EPSILON * magnitude**2
        if norm.l1_ratio:
            return Assessment(x, objective=objective, lower=max(objective - gap, 0.0))
        # Constant vectors are unpenalised, so no dual point is feasible until the gradient sums to zero.
        return Assessment(x, objective=objective, slack=gap + objective * min(excess / alpha, 1.0))
