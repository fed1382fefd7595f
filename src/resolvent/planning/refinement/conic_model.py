"""A dense convex program: a linear cost, scalar functions of affine rows, and second-order cones."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

type Values = float | np.ndarray


class Affine(NamedTuple):
    """The vector ``matrix @ u − offset`` of the model's real variables u. Missing trailing columns are zero."""

    matrix: np.ndarray
    offset: np.ndarray

    def subtract_offset(self, values: Values) -> "Affine":
        return Affine(self.matrix, self.offset + values)

    def scale(self, factors: Values) -> "Affine":
        return Affine(np.reshape(factors, (-1, 1)) * self.matrix, factors * self.offset)

    def transform(self, matrix: np.ndarray) -> "Affine":
        return Affine(matrix @ self.matrix, matrix @ self.offset)

    def select_rows(self, rows: np.ndarray) -> "Affine":
        return Affine(self.matrix[rows], self.offset[rows])

    def add_rows(self, other: "Affine", sign: float = 1.0) -> "Affine":
        width = max(self.matrix.shape[1], other.matrix.shape[1])
        matrix = pad_columns(self.matrix, width) + sign * pad_columns(other.matrix, width)
        return Affine(matrix, self.offset + sign * other.offset)

    def split_complex(self) -> tuple["Affine", np.ndarray]:
        """Return real rows, and for each the index of the row whose real or imaginary part it is."""
        indices = np.arange(len(self.offset))
        if not (np.iscomplexobj(self.matrix) or np.iscomplexobj(self.offset)):
            return self, indices
        return Affine(*(np.concatenate([part.real, part.imag]) for part in self)), np.tile(indices, 2)


def pad_columns(matrix: np.ndarray, width: int) -> np.ndarray:
    if matrix.shape[1] == width:
        return matrix
    return np.hstack([matrix, np.zeros((len(matrix), width - matrix.shape[1]))])


def stack_rows(parts: list[Affine], width: int) -> Affine:
    matrices = [np.zeros((0, width)), *(pad_columns(part.matrix, width) for part in parts)]
    return Affine(np.vstack(matrices), np.concatenate([np.zeros(0), *(part.offset for part in parts)]))


class ScalarConjugates(NamedTuple):
    """One convex function φ per row, given by its conjugate on the interval ``lower ≤ v ≤ upper``.

    ``φ*(v) = quadratic·v²/2 + entropy·(a·ln a + (1 − a)·ln(1 − a)) − logarithmic·ln(1 − v/upper)``, where a is the
    position of v in its interval. For example, |z| has the interval [−1, 1], the constraint z ≤ 0 has [0, ∞), the
    equation z = 0 has no bounds, and the logistic and Poisson losses have the last two terms.
    """

    lower: np.ndarray
    upper: np.ndarray
    quadratic: np.ndarray
    entropy: np.ndarray
    logarithmic: np.ndarray


@dataclass
class ConicModel:
    """Collects the terms of: minimise cost·u + constant + Σ φⱼ(rowⱼ), with some groups of rows in cones."""

    initial_point: np.ndarray
    """The unknown, followed by the auxiliary variables."""
    costs: list[Affine] = field(default_factory=list)
    scalar_rows: list[Affine] = field(default_factory=list)
    conjugates: list[np.ndarray] = field(default_factory=list)
    cone_rows: list[Affine] = field(default_factory=list)
    cone_sizes: list[np.ndarray] = field(default_factory=list)

    def evaluate_rows(self, rows: Affine) -> np.ndarray:
        """Return the value of `rows` at the initial point."""
        return rows.matrix @ self.initial_point[: rows.matrix.shape[1]] - rows.offset

    def add_variables(self, initial_values: np.ndarray) -> Affine:
        count = len(initial_values)
        self.initial_point = np.concatenate([self.initial_point, initial_values])
        return Affine(np.eye(count, len(self.initial_point), len(self.initial_point) - count), np.zeros(count))

    def add_cost(self, rows: Affine, weights: Values) -> None:
        """Add Re⟨weights, rows⟩ to the objective."""
        cost = rows.transform(np.conj(np.broadcast_to(weights, (1, len(rows.offset)))))
        self.costs.append(Affine(cost.matrix.real, cost.offset.real))

    def add_scalars(
        self,
        rows: Affine,
        lower: Values = -math.inf,
        upper: Values = math.inf,
        quadratic: Values = 0.0,
        entropy: Values = 0.0,
        logarithmic: Values = 0.0,
    ) -> None:
        """Add a function of each real row; see `ScalarConjugates`. Rows whose interval is {0} are left out."""
        table = np.empty((5, len(rows.offset)))
        for index, values in enumerate((lower, upper, quadratic, entropy, logarithmic)):
            table[index] = values
        is_used = (table[0] < table[1]) & np.isfinite(table[2]) & np.isfinite(rows.offset)
        self.scalar_rows.append(rows if is_used.all() else rows.select_rows(is_used))
        self.conjugates.append(table[:, is_used])

    def require_zero(self, rows: Affine) -> None:
        self.add_scalars(rows.split_complex()[0])

    def require_nonpositive(self, rows: Affine) -> None:
        """Add the constraints rows ≤ 0, except those with an infinite offset."""
        self.add_scalars(rows, lower=0.0)

    def bound_norms(self, rows: Affine, labels: np.ndarray, bounds: Affine) -> None:
        """Require that the Euclidean norm of the rows with label g is at most row g of `bounds`."""
        rows, indices = rows.split_complex()
        all_labels = np.concatenate([np.arange(len(bounds.offset)), labels[indices]])
        stacked = stack_rows([bounds, rows], len(self.initial_point))
        self.cone_rows.append(stacked.select_rows(np.argsort(all_labels, kind="stable")))
        self.cone_sizes.append(np.bincount(all_labels))
