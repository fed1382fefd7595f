"""The negative log-likelihood of X-ray counts, as a function of the line integrals."""

import math
from functools import cached_property, partial

from resolvent.backend.arrays import Array, clip, get_epsilon, get_namespace
from resolvent.backend.elementwise import apply_blockwise
from resolvent.backend.scalars import get_newton_iterations, is_known_below
from resolvent.backend.vectors import sum_entries
from resolvent.functions.function import dot_with_constant
from resolvent.functions.losses.data_fidelity import DataFidelity, shift_by_centre


class Transmission(DataFidelity):
    """The loss Σ weights·(exp(y − x) − 1 + x − y).

    `weights` are Poisson counts whose mean is photons·exp(−x), and y = ln(photons/counts).
    """

    real_only = True

    def _evaluate_penalty(self, residual: Array) -> Array:
        return get_namespace(residual).expm1(-residual) + residual

    def _grad(self, x: Array) -> Array:
        return -self.weights.to_match(x) * get_namespace(x).expm1(-self._compute_residual(x))

    @cached_property
    def _max_weight(self) -> float:
        return float(self.weights.host.max())

    def _prox(self, x: Array, step: Array) -> Array:
        solve = partial(self._solve_prox_equation, get_newton_iterations(x, step, self._max_weight))
        shrunk = apply_blockwise(solve, self._compute_residual(x), step * self.weights.to_match(x))
        return shift_by_centre(shrunk, 1, self.y, reuse=True)

    def _solve_prox_equation(self, iterations: range, residual: Array, step: Array) -> Array:
        """Solve r + step·(1 − exp(−r)) = residual for r by Newton's method."""
        xp = get_namespace(residual)
        # An entry with a step of zero is returned unchanged; iterating on it could overflow.
        target = residual * (step > 0)
        # Both initial values lie left of the root, from where the iteration is monotone. The logarithmic one
        # prevents overflow for very negative residuals.
        log_start = -xp.log1p(clip(-target, lower=0.0) / (step + (step == 0)))
        linear_start = target / (1 + step)
        shrunk = xp.where((target < 0) & (log_start > linear_start), log_start, linear_start)
        for _ in iterations:
            excess = step * xp.expm1(-shrunk)
            update = (target + excess - shrunk) / (1 + step + excess)
            shrunk = shrunk + update
            if is_known_below(update, math.sqrt(get_epsilon(residual))):
                break
        return xp.where(step + 0 * residual == 0, residual, shrunk)

    def _evaluate_conjugate(self, v: Array) -> float:
        # Σ weights·((1 − s)·ln(1 − s) + s) + ⟨v, y⟩ for s = v/weights ≤ 1, with 0·ln 0 = 0.
        weights = self.weights.to_match(v)
        ratio = clip(v / (weights + (weights == 0)), upper=1.0)
        entropy = (1 - ratio) * get_namespace(v).log1p(-ratio * (ratio < 1))
        return sum_entries(weights * (entropy + ratio)) + dot_with_constant(v, self.y)

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        weights = self.weights.to_match(v)
        return clip(v, upper=weights) * (weights > 0)
