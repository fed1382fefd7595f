"""The symmetrised gradient of a vector field."""

from itertools import combinations
from typing import Any

import numpy as np

from resolvent.backend.arrays import Array, Shape
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.filters.gradient import Gradient, Spacing
from resolvent.operators.linear import LinearOperator


class SymmetrisedGradient(LinearOperator):
    """The operator w ↦ (∂ᵢwⱼ + ∂ⱼwᵢ)/2.

    It maps a vector field of shape ``(ndim, *image_shape)`` to a tensor field of shape ``(ndim, ndim, *image_shape)``.
    """

    def __init__(self, shape: Shape, spacing: Spacing = None) -> None:
        self._gradient = Gradient(shape, spacing, range(1, len(shape)))
        self.input_shape = shape
        self.output_shape = self._gradient.output_shape

    def _forward(self, x: Array) -> Array:
        tensor = self._gradient(x)
        for i, j in combinations(range(len(tensor)), 2):
            tensor[i, j] = tensor[j, i] = add_scaled(0.5, tensor[i, j], 0.5, tensor[j, i])
        return tensor

    def _adjoint(self, y: Array) -> Array:
        # The solvers' dual variables are already symmetric, so the symmetrisation can usually be skipped.
        pairs = combinations(range(len(y)), 2)
        is_symmetric = isinstance(y, np.ndarray) and all(np.array_equal(y[i, j], y[j, i]) for i, j in pairs)
        return self._gradient.adjoint(y if is_symmetric else (y + y.swapaxes(0, 1)) / 2)

    def get_analytic_norm_bound(self) -> Bound | None:
        return self._gradient.exact_norm

    def matrix(self) -> Any:
        gradient_matrix = self._gradient.matrix()
        transposed_rows = np.arange(gradient_matrix.shape[0]).reshape(self.output_shape).swapaxes(0, 1).ravel()
        return (gradient_matrix + gradient_matrix[transposed_rows]) / 2
