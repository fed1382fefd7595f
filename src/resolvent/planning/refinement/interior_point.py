"""A primal-dual interior-point method for a conic model."""

import math

import numpy as np

from resolvent.planning.refinement.cone_rows import ConeRows
from resolvent.planning.refinement.conic_model import ConicModel, ScalarConjugates, stack_rows
from resolvent.planning.refinement.newton_system import NewtonSystem, find_independent_columns
from resolvent.planning.refinement.scalar_rows import ScalarRows

_EPSILON = float(np.finfo(float).eps)
# The dual equations count as exact if each holds to this fraction of the sum of its terms' magnitudes.
_DUAL_TOLERANCE = 2e-14
_MAX_CORRECTIONS = 3

type BlockStep = tuple[np.ndarray, ...]


class InteriorPoint:
    """Mehrotra's predictor-corrector method, from a start that need not be feasible.

    Its steps do not depend on the units of the variables or on the conditioning of the matrices, and its dual
    variables always lie in their domains, so that they bound the optimum once they satisfy Kᵀv + cost = 0.

    Parameters
    ----------
    model : ConicModel
        The problem. Its initial point is the primal start.
    objective_scale : float
        A typical size of the objective near that point.
    """

    def __init__(self, model: ConicModel, objective_scale: float) -> None:
        self.point = model.initial_point
        width = len(self.point)
        scalar_rows = stack_rows(model.scalar_rows, width)
        self._matrix, self._offset = stack_rows([scalar_rows, *model.cone_rows], width)
        costs = stack_rows(model.costs, width)
        self._cost = costs.matrix.sum(axis=0)
        self._constant = -float(costs.offset.sum())
        self._absolute_matrix = abs(self._matrix)
        self._absolute_cost = abs(costs.matrix).sum(axis=0)
        self._columns = find_independent_columns(self._matrix)
        self._independent_matrix = self._matrix[:, self._columns]

        z = self._matrix @ self.point - self._offset
        row_norms = np.linalg.norm(self._matrix, axis=1)
        is_used = row_norms > 0
        self._row_norms = row_norms
        self._column_weights = self._absolute_matrix.T @ (1 / np.where(is_used, row_norms, 1.0))
        distances = abs(z[is_used]) / row_norms[is_used]
        self.length_scale = (
            max(float(abs(self.point).max()), float(np.median(distances)) if is_used.any() else 0) or 1.0
        )
        margins = np.where(is_used, row_norms * self.length_scale, abs(z) + (z == 0))
        self.mu = objective_scale + float(self._absolute_cost.sum()) * self.length_scale or 1.0

        count = len(scalar_rows.offset)
        conjugates = ScalarConjugates(*np.hstack([np.zeros((5, 0)), *model.conjugates]))
        self._blocks: list[tuple[ScalarRows | ConeRows, slice]] = [
            (ScalarRows(conjugates, z[:count], margins[:count], self.mu), slice(count))
        ]
        if model.cone_sizes:
            cones = ConeRows(np.concatenate(model.cone_sizes), z[count:], margins[count:], self.mu)
            self._blocks.append((cones, slice(count, None)))
        self._degree = sum(block.degree for block, _ in self._blocks)
        self.remaining_infeasibility = 1.0
        """The fraction of the start's residuals that the steps have not removed."""

    @property
    def duals(self) -> np.ndarray:
        return np.concatenate([block.duals for block, _ in self._blocks])

    @property
    def complementarity(self) -> float:
        return sum(block.compute_complementarity() for block, _ in self._blocks)

    def take_step(self) -> float:
        """Take one predictor-corrector step and return its length, or 0 if rounding errors prevent it."""
        self.mu = self.complementarity / self._degree if self._degree else 1e-3 * self.mu
        z = self._matrix @ self.point - self._offset
        for block, rows in self._blocks:
            block.linearise_equations(z[rows], self.mu)
        scaled = self._scale_rows(self._independent_matrix)
        if not np.isfinite(scaled).all():
            return 0.0
        self._system = NewtonSystem(scaled)
        residual = (self._matrix.T @ self.duals + self._cost)[self._columns]

        _, predictors, rate = self._compute_step(residual, 0.0, [None] * len(self._blocks))
        length = 1 / max(rate, 1.0)
        predicted = sum(
            block.compute_complementarity(step, length) for (block, _), step in zip(self._blocks, predictors)
        )
        centring = min(predicted / (self.mu * self._degree), 1.0) ** 3 if self._degree else 0.0
        direction, steps, rate = self._compute_step(residual, centring * self.mu, predictors)
        if rate > 10:
            # Far from the central path the predictor misleads, and a centring step goes further.
            alternative = self._compute_step(residual, max(centring, 0.3) * self.mu, [None] * len(self._blocks))
            direction, steps, rate = alternative if alternative[2] < rate else (direction, steps, rate)
        if not (math.isfinite(rate) and np.isfinite(direction).all()):
            return 0.0
        length = min(1.0, 0.99 / rate) if rate else 1.0
        self.point = self.point.copy()
        self.point[self._columns] += length * direction
        for (block, _), step in zip(self._blocks, steps):
            block.apply_step(step, length)
        self.remaining_infeasibility *= 1 - length
        return length

    def _scale_rows(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([block.scale_rows(values[rows]) for block, rows in self._blocks])

    def _compute_step(
        self, residual: np.ndarray, mu: float, predictors: list[BlockStep] | list[None]
    ) -> tuple[np.ndarray, list[BlockStep], float]:
        """Return the primal direction, each block's step, and the reciprocal of the longest feasible length."""
        right_sides = [block.compute_right_side(mu, step) for (block, _), step in zip(self._blocks, predictors)]
        scaled_change, direction = self._system.solve_equations(
            self._scale_rows(np.concatenate(right_sides)), -residual
        )
        dual_change = self._scale_rows(scaled_change)
        row_change = self._independent_matrix @ direction
        steps = [block.complete_step(dual_change[rows], row_change[rows]) for block, rows in self._blocks]
        return direction, steps, max(block.compute_shrink_rate(step) for (block, _), step in zip(self._blocks, steps))

    def compute_lower_bound(self) -> float | None:
        """Return a lower bound on the optimum, or None if the duals cannot be corrected to a feasible point."""
        duals = self.duals
        references = self._absolute_matrix.T @ abs(duals) + self._absolute_cost
        # A column whose own dual variables vanish still receives rounding errors from the largest ones.
        largest_dual = float(abs(duals * self._row_norms).max(initial=0.0))
        tolerances = _DUAL_TOLERANCE * (references + 0.01 * largest_dual * self._column_weights)
        for attempt in range(_MAX_CORRECTIONS + 1):
            residual = self._matrix.T @ duals + self._cost
            if (abs(residual) <= tolerances).all():
                break
            if attempt == _MAX_CORRECTIONS:
                return None
            duals = duals + self._scale_rows(self._system.solve_equations(0 * duals, -residual[self._columns])[0])
            duals = np.concatenate([block.project_duals(duals[rows]) for block, rows in self._blocks])
        conjugate_value = sum(block.compute_conjugate_value(duals[rows]) for block, rows in self._blocks)
        magnitude = float(references @ abs(self.point) + abs(duals) @ abs(self._offset)) + abs(conjugate_value)
        rounding = 2 * float(abs(residual) @ abs(self.point)) + _EPSILON * (magnitude + abs(self._constant))
        bound = self._constant - float(duals @ self._offset) - conjugate_value - rounding
        return bound if math.isfinite(bound) else None
