"""A sum of terms with its operators written out as dense float64 matrices."""

import math
from collections.abc import Sequence

import numpy as np

from resolvent.backend.arrays import Shape
from resolvent.fixedpoint.iteration import Assessment
from resolvent.functions.calculus.scaling import split_weight
from resolvent.functions.function import Term
from resolvent.planning.accuracy.equilibration import compute_column_scales
from resolvent.planning.refinement.conic_model import Affine, ConicModel
from resolvent.planning.refinement.conic_terms import ConicTerm, apply_operator


class DenseSum:
    """The terms as functions of real variables u, in units that equalise the column norms of the matrices."""

    def __init__(self, terms: Sequence[Term], shape: Shape, is_complex: bool) -> None:
        self._terms = terms
        self._shape = shape
        size = math.prod(shape)
        unknown = np.hstack([np.eye(size), 1j * np.eye(size)]) if is_complex else np.eye(size)
        matrices = [apply_operator(term.operator, Affine(unknown, np.zeros(size))).matrix for term in terms]
        coupling = [np.linalg.norm(matrix, axis=0) for matrix, term in zip(matrices, terms) if not term.is_direct]
        self._scales = compute_column_scales(coupling, unknown.shape[1])
        self._unknown = unknown * self._scales
        self._matrices = [matrix * self._scales for matrix in matrices]
        self._row_norms = [np.linalg.norm(matrix, axis=1) for matrix in self._matrices]
        self._data_length = max(map(_measure_data, terms, self._row_norms))

    def to_variables(self, x: np.ndarray) -> np.ndarray:
        return (self._unknown.conj().T @ x.ravel()).real / self._scales**2

    def to_unknown(self, variables: np.ndarray) -> np.ndarray:
        return (self._unknown @ variables[: len(self._scales)]).reshape(self._shape)

    def build_model(self, x: np.ndarray) -> ConicModel:
        model = ConicModel(self.to_variables(x))
        for (function, operator), matrix in zip(self._terms, self._matrices):
            ConicTerm(model, Affine(matrix, np.zeros(len(matrix))), operator.output_shape).add_function(function)
        return model

    def clip_to_bounds(self, x: np.ndarray) -> np.ndarray:
        """Return x inside the domains of the separable functions of the unknown itself."""
        for term in self._terms:
            if term.is_direct and term.function.separable and (projection := term.function.nearest(x)) is not None:
                x = projection
        return x

    def assess_point(self, x: np.ndarray, max_growth: float = 1.0) -> Assessment:
        """Return the objective at x, and the largest violation of a constraint relative to the size of its row.

        That size is the sum of the magnitudes of the row's terms, so it does not depend on any units. It is limited
        to `max_growth` times the size of the data, so that a huge x cannot make a violation look small.
        """
        variables = self.to_variables(x)
        # Without data the variables may tend to zero, and have no natural size.
        magnitudes = abs(variables) + 1e-3 * max(abs(variables).mean(), 0.0 if self._data_length else 1.0)
        objective = infeasibility = 0.0
        for (function, operator), matrix, row_norms in zip(self._terms, self._matrices, self._row_norms):
            output = (matrix @ variables).reshape(operator.output_shape)
            projection = function.nearest(output)
            objective += float(function._value(output if projection is None else projection))
            if projection is None:
                continue
            violations = abs(output - projection).ravel()
            sizes = np.minimum(abs(matrix) @ magnitudes, row_norms * (max_growth * self._data_length or math.inf))
            sizes = np.nan_to_num(sizes) + abs(projection).ravel()
            if not function.separable:
                violations, sizes = np.linalg.norm(violations, keepdims=True), np.linalg.norm(sizes, keepdims=True)
            infeasibility = max(infeasibility, float((violations / np.where(sizes > 0, sizes, 1.0)).max()))
        return Assessment(x, objective=objective, infeasibility=infeasibility)


def _measure_data(term: Term, row_norms: np.ndarray) -> float:
    """Return the length that the variables need in order to reach the term's data or its domain."""
    zero = np.zeros(term.operator.output_shape)
    function = split_weight(term.function)[1]
    arrays = [*(data.host for data in function.data if data.shape == zero.shape), function.nearest(zero)]
    lengths = [
        abs(array + zero).ravel()[row_norms > 0] / row_norms[row_norms > 0] for array in arrays if array is not None
    ]
    return max((float(length.max(initial=0.0)) for length in lengths), default=0.0)
