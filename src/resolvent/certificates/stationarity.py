"""The residual Σ Lᵢ*vᵢ of the dual constraint, measured against the size of its summands."""

import math
from collections.abc import Sequence

import numpy as np

from resolvent.backend.arrays import Array, compute_squared_modulus, is_complex, sample_normal_like, zeros
from resolvent.backend.vectors import add_scaled, dot, norm
from resolvent.operators.diagonal import Identity
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import Matrix

RESIDUAL_TOL = 1e-12
"""A scaled residual with at most this root mean square counts as rounding error."""
_COLUMN_PROBE_COUNT = 6


class StationarityResidual:
    """Evaluates Σ Lᵢ*vᵢ for `operators`, whose common input is of the kind of the double-precision array `like`.

    If an operator contains a matrix, each entry has its own scale, so that a column in small units is resolved as
    well as the others.
    """

    def __init__(self, operators: Sequence[LinearOperator], like: Array) -> None:
        self.operators = operators
        self.like = zeros(operators[0].input_shape, like)
        self.has_matrix = any(isinstance(node, Matrix) for operator in operators for node in operator.walk())
        self.output_templates = [operator(self.like) for operator in operators]
        self.squared_column_norms = [self._estimate_squared_column_norms(index) for index in range(len(operators))]
        """Per operator: an estimate for each column if `has_matrix`, and otherwise their mean."""

    def _estimate_squared_column_norms(self, index: int) -> Array:
        operator, template = self.operators[index], self.output_templates[index]
        if operator.gram_scale:
            return operator.gram_scale
        generator = np.random.default_rng(index)
        probe_count = _COLUMN_PROBE_COUNT if self.has_matrix else 1
        probes = (sample_normal_like(operator.output_shape, template, generator) for _ in range(probe_count))
        squares: Array = sum(compute_squared_modulus(operator.adjoint(probe)) for probe in probes) / probe_count
        squares = squares / (2 if is_complex(template) else 1)
        return squares if self.has_matrix else float(squares.mean())

    def compute_residual(self, points: Sequence[Array]) -> Array:
        """Return Σ Lᵢ*vᵢ, where `points` holds the vᵢ."""
        residual = self.like
        for operator, point in zip(self.operators, points):
            residual = add_scaled(1, residual, 1, operator.adjoint(point))
        return residual

    def compute_scale(self, points: Sequence[Array]) -> Array:
        """Return the typical size of the summands of each entry of the residual: a positive number or array."""
        squares: Array = 0.0
        for operator, column_norms, point in zip(self.operators, self.squared_column_norms, points):
            if self.has_matrix and isinstance(operator, Identity):
                squares = squares + compute_squared_modulus(point)
            else:
                squares = squares + column_norms * (dot(point, point) / math.prod(point.shape))
        return (squares + (squares == 0)) ** 0.5

    def compute_relative_norm(self, residual: Array, scale: Array) -> float:
        """Return the root mean square of `residual` / `scale`."""
        return norm(residual / scale) / math.sqrt(math.prod(residual.shape))
