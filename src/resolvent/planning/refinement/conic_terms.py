"""The conic form of each function of the catalogue that has one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from resolvent.backend.arrays import Shape, to_numpy
from resolvent.backend.constant import Constant
from resolvent.functions.calculus.composition import Composed
from resolvent.functions.calculus.envelope import Distance, Envelope, Translated
from resolvent.functions.calculus.scaling import Scaled
from resolvent.functions.constraints.affine import AffineSet, HalfSpace, Linear
from resolvent.functions.constraints.balls import L1Ball, L2Ball, LInfBall, Simplex
from resolvent.functions.constraints.sets import Box, NonNegative
from resolvent.functions.function import Function, Term
from resolvent.functions.losses.classical import Hinge, Huber, Logistic, Pinball, Poisson
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.functions.penalties.group_norms import L2, GroupL2, LInf
from resolvent.functions.penalties.norms import L1, L21
from resolvent.functions.penalties.tv1d import TV1D
from resolvent.operators.diagonal import Identity
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import as_dense
from resolvent.planning.refinement.conic_model import Affine, ConicModel, Values


class ConicTerm:
    """Adds weight·f(rows) to a model, where the rows are an array of the given shape."""

    def __init__(self, model: ConicModel, rows: Affine, shape: Shape, weight: float = 1.0) -> None:
        self.model = model
        self.rows = rows
        self.shape = shape
        self.weight = weight
        self.size = math.prod(shape)

    def add_function(self, function: Function) -> None:
        _CONIC_FORMS[type(function)](self, function)

    def _derive_term(self, rows: Affine, shape: Shape | None = None, factor: float = 1.0) -> "ConicTerm":
        return ConicTerm(self.model, rows, shape or self.shape, factor * self.weight)

    def _flatten_constant(self, constant: Constant) -> np.ndarray:
        return (constant.host + np.zeros(self.shape)).ravel()

    def _subtract_data(self, function: Function) -> Affine:
        return self.rows.subtract_offset(self._flatten_constant(function.data[0]))

    def _get_weights(self, function: Any) -> np.ndarray:
        return self.weight * self._flatten_constant(function.weights)

    def _label_groups(self, axis: int | Sequence[int] | None) -> np.ndarray:
        """Return for each entry the index of its group, where the groups span `axis`."""
        pooled = np.zeros(self.shape).sum(axis=None if axis is None else tuple(np.atleast_1d(axis)), keepdims=True)
        return np.broadcast_to(np.arange(pooled.size).reshape(pooled.shape), self.shape).ravel()

    def _add_epigraph(self, rows: Affine, labels: np.ndarray) -> Affine:
        """Return one new variable per label, which bounds the Euclidean norm of the rows with that label."""
        bounds = self.model.add_variables(np.sqrt(np.bincount(labels, abs(self.model.evaluate_rows(rows)) ** 2)))
        self.model.bound_norms(rows, labels, bounds)
        return bounds

    def _add_group_norms(self, rows: Affine, labels: np.ndarray, weights: Values) -> None:
        weights = weights + np.zeros(labels.max() + 1)
        if (is_used := weights[labels] > 0).any():
            used_labels, labels = np.unique(labels[is_used], return_inverse=True)
            self.model.add_cost(self._add_epigraph(rows.select_rows(is_used), labels), weights[used_labels])

    def _bound_moduli(self, rows: Affine, bounds: Affine) -> None:
        if np.iscomplexobj(rows.matrix) or np.iscomplexobj(rows.offset):
            self.model.bound_norms(rows, np.arange(self.size), bounds)
        else:
            self.model.require_nonpositive(rows.add_rows(bounds, -1))
            self.model.require_nonpositive(rows.scale(-1.0).add_rows(bounds, -1))

    def _add_free_copy(self, function: Function, factor: float) -> Affine:
        """Add factor·weight·f of new variables, and return the rows less those variables."""
        initial_values = self.model.evaluate_rows(self.rows)
        copy = self.model.add_variables(initial_values.real)
        if np.iscomplexobj(initial_values):
            copy = copy.add_rows(self.model.add_variables(initial_values.imag).scale(np.array(1j)))
        self._derive_term(copy, factor=factor).add_function(function)
        return self.rows.add_rows(copy, -1)

    def _add_squares(self, rows: Affine, weights: Values) -> None:
        rows, indices = rows.split_complex()
        with np.errstate(divide="ignore"):
            self.model.add_scalars(rows, quadratic=1 / (weights + np.zeros(self.size))[indices])

    def _add_scaled(self, function: Scaled) -> None:
        self._derive_term(self.rows, factor=function.weight).add_function(function.function)

    def _add_composed(self, function: Composed) -> None:
        rows = apply_operator(function.operator, self.rows)
        self._derive_term(rows, function.operator.output_shape).add_function(function.function)

    def _add_translated(self, function: Translated) -> None:
        self._derive_term(self._subtract_data(function)).add_function(function.function)

    def _add_envelope(self, function: Envelope) -> None:
        self._add_squares(self._add_free_copy(function.function, 1.0), self.weight / function.width)

    def _add_distance(self, function: Distance) -> None:
        self._add_group_norms(self._add_free_copy(function.function, 1.0), self._label_groups(None), self.weight)

    def _add_linear(self, function: Linear) -> None:
        self.model.add_cost(self.rows, self.weight * self._flatten_constant(function.c))

    def _add_squared_l2(self, function: SquaredL2) -> None:
        self._add_squares(self._subtract_data(function), self._get_weights(function))

    def _add_l1(self, function: L1) -> None:
        rows, weights = self._subtract_data(function), self._get_weights(function)
        if np.iscomplexobj(self.model.evaluate_rows(rows)):
            self._add_group_norms(rows, np.arange(self.size), weights)
        else:
            self.model.add_scalars(rows, -weights, weights)

    def _add_huber(self, function: Huber) -> None:
        rows, weights = self._subtract_data(function), self._get_weights(function)
        if np.iscomplexobj(self.model.evaluate_rows(rows)):
            norm = L1(weights=function.delta * weights.reshape(self.shape))
            self._add_squares(ConicTerm(self.model, rows, self.shape)._add_free_copy(norm, 1.0), weights)
        else:
            bounds = function.delta * weights
            self.model.add_scalars(rows, -bounds, bounds, quadratic=1 / np.where(weights > 0, weights, 1.0))

    def _add_pinball(self, function: Pinball) -> None:
        weights = self._get_weights(function)
        lower = -function.quantile * weights
        self.model.add_scalars(self._subtract_data(function), lower, lower + weights)

    def _add_hinge(self, function: Hinge) -> None:
        margins = self.rows.scale(self._flatten_constant(function.labels))
        self.model.add_scalars(margins.subtract_offset(1.0), -self._get_weights(function), 0.0)

    def _add_logistic(self, function: Logistic) -> None:
        weights = self._get_weights(function)
        self.model.add_scalars(self.rows.scale(self._flatten_constant(function.labels)), -weights, 0.0, entropy=weights)

    def _add_poisson(self, function: Poisson) -> None:
        means = self.rows.scale(function.gain).subtract_offset(-self._flatten_constant(function.background))
        weights = self._get_weights(function)
        self.model.add_scalars(means, upper=weights, logarithmic=weights * self._flatten_constant(function.y))

    def _add_l2(self, function: L2) -> None:
        self._add_group_norms(self._subtract_data(function), self._label_groups(None), self.weight)

    def _add_l21(self, function: L21) -> None:
        self._add_group_norms(self.rows, self._label_groups(function.axis), self.weight)

    def _add_group_l2(self, function: GroupL2) -> None:
        self._add_group_norms(self.rows, function.index, self.weight * function.weights.host.astype(float))

    def _add_l_inf(self, function: LInf) -> None:
        rows = self._subtract_data(function)
        bound = self.model.add_variables(abs(self.model.evaluate_rows(rows)).max(keepdims=True))
        self._bound_moduli(rows, bound.select_rows(np.zeros(self.size, int)))
        self.model.add_cost(bound, self.weight)

    def _add_tv1d(self, function: TV1D) -> None:
        differences = Affine(*(np.diff(part, axis=0) for part in self.rows))
        self.model.add_scalars(differences, -self.weight, self.weight)

    def _add_box(self, function: Box) -> None:
        lower, upper = self._flatten_constant(function.lower), self._flatten_constant(function.upper)
        is_fixed = lower == upper
        self.model.require_zero(self.rows.subtract_offset(upper).select_rows(is_fixed))
        self.model.require_nonpositive(self.rows.subtract_offset(upper).select_rows(~is_fixed))
        self.model.require_nonpositive(self.rows.subtract_offset(lower).scale(-1.0).select_rows(~is_fixed))

    def _add_ball(self, function: L1Ball | L2Ball | LInfBall) -> None:
        rows = self._subtract_data(function)
        radius = Affine(np.zeros((1, 0)), np.array([-function.radius]))
        if not function.radius:
            self.model.require_zero(rows)
        elif isinstance(function, L2Ball):
            self.model.bound_norms(rows, self._label_groups(None), radius)
        elif isinstance(function, LInfBall):
            self._bound_moduli(rows, radius.select_rows(np.zeros(self.size, int)))
        else:
            moduli = self.model.add_variables(abs(self.model.evaluate_rows(rows)))
            self._bound_moduli(rows, moduli)
            self.model.require_nonpositive(moduli.transform(np.ones((1, self.size))).add_rows(radius, -1))

    def _add_simplex(self, function: Simplex) -> None:
        labels = self._label_groups(function.axis)
        sums = self.rows.transform(1.0 * (labels == np.arange(labels.max() + 1)[:, None]))
        self.model.require_nonpositive(self.rows.scale(-1.0))
        self.model.require_zero(sums.subtract_offset(function.total))

    def _add_half_space(self, function: HalfSpace) -> None:
        product = self.rows.transform(self._flatten_constant(function.constants[0]).conj()[None])
        self.model.require_nonpositive(Affine(product.matrix.real, product.offset.real + function._offset))

    def _add_affine_set(self, function: AffineSet) -> None:
        self._add_composed(Composed(*function.as_equations()))


_CONIC_FORMS: dict[type[Function], Callable[[ConicTerm, Any], None]] = {
    AffineSet: ConicTerm._add_affine_set,
    Box: ConicTerm._add_box,
    Composed: ConicTerm._add_composed,
    Distance: ConicTerm._add_distance,
    Envelope: ConicTerm._add_envelope,
    GroupL2: ConicTerm._add_group_l2,
    HalfSpace: ConicTerm._add_half_space,
    Hinge: ConicTerm._add_hinge,
    Huber: ConicTerm._add_huber,
    L1: ConicTerm._add_l1,
    L1Ball: ConicTerm._add_ball,
    L2: ConicTerm._add_l2,
    L2Ball: ConicTerm._add_ball,
    L21: ConicTerm._add_l21,
    LInf: ConicTerm._add_l_inf,
    LInfBall: ConicTerm._add_ball,
    Linear: ConicTerm._add_linear,
    Logistic: ConicTerm._add_logistic,
    NonNegative: ConicTerm._add_box,
    Pinball: ConicTerm._add_pinball,
    Poisson: ConicTerm._add_poisson,
    Scaled: ConicTerm._add_scaled,
    Simplex: ConicTerm._add_simplex,
    SquaredL2: ConicTerm._add_squared_l2,
    TV1D: ConicTerm._add_tv1d,
    Translated: ConicTerm._add_translated,
}


def has_conic_form(terms: Sequence[Term]) -> bool:
    """Return whether every function has a conic form. A subclass may differ from its base, so it has none."""
    return all(type(node) in _CONIC_FORMS for term in terms for node in term.function.walk())


def apply_operator(operator: LinearOperator, rows: Affine) -> Affine:
    """Return the rows of `operator` applied to `rows`."""
    if isinstance(operator, Identity):
        return rows
    if (matrix := operator.matrix()) is not None:
        return rows.transform(as_dense(matrix))
    # Applying the operator to each column also covers operators that are linear only over the reals.
    columns = np.vstack([rows.matrix.T, rows.offset])
    outputs = np.array([to_numpy(operator(column.reshape(operator.input_shape))).ravel() for column in columns])
    return Affine(outputs[:-1].T, outputs[-1])
