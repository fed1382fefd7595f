"""Vertical stacking of operators."""

import math
from collections.abc import Sequence
from typing import Any

from resolvent.backend.arrays import Array
from resolvent.backend.types import NumericArray
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.bounds import Bound, derive_bound
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import OperatorLike, as_operator
from resolvent.operators.selection import Layout


class Stack(LinearOperator):
    """The operator ``x -> (A₁ x, A₂ x, ...)``, with the outputs flattened and concatenated.

    Parameters
    ----------
    operators : sequence of LinearOperator or matrix
        Operators with the same input shape.

    Examples
    --------
    >>> A = Stack([[[1.0, 1.0]], [[1.0, 0.0], [0.0, 2.0]]])
    >>> A.split(A([1.0, 2.0]))
    (array([3.]), array([1., 4.]))
    """

    def __init__(self, operators: Sequence[OperatorLike]) -> None:
        self.parts = tuple(map(as_operator, operators))
        shapes = {part.input_shape for part in self.parts}
        if len(shapes) != 1:
            raise ValueError(f"operators must all have the same input shape, got {sorted(shapes)}")
        self._layout = Layout(tuple(part.output_shape for part in self.parts))
        self.input_shape = shapes.pop()
        self.output_shape = (self._layout.size,)
        if all(part.gram_scale for part in self.parts):
            self.gram_scale = sum(part.gram_scale or 0.0 for part in self.parts)

    def split(self, y: NumericArray) -> tuple[NumericArray, ...]:
        """Split an output vector into the outputs of the stacked operators.

        Parameters
        ----------
        y : ndarray or torch.Tensor
            Vector of shape `output_shape`.

        Returns
        -------
        tuple of ndarray or torch.Tensor
            One array per operator, with that operator's output shape.
        """
        return self._layout.split(y)

    def _forward(self, x: Array) -> Array:
        return self._layout.join([part._forward(x) for part in self.parts])

    def _adjoint(self, y: Array) -> Array:
        (first, block), *others = zip(self.parts, self.split(y))
        total = first._adjoint(block)
        for index, (part, block) in enumerate(others):
            # The first adjoint may have returned a view of y, so the first addition must not be in place.
            total = part.add_adjoint(block, total) if index else add_scaled(1, total, 1, part._adjoint(block))
        return total

    def get_analytic_norm_bound(self) -> Bound | None:
        return derive_bound(math.hypot, *(part.get_analytic_norm_bound() for part in self.parts))

    def matrix(self) -> Any:
        import scipy.sparse

        blocks = [part.matrix() for part in self.parts]
        if any(block is None for block in blocks):
            return None
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, blocks)), format="csr")

    def __repr__(self) -> str:
        return f"Stack({list(self.parts)})"
