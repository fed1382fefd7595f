"""Several unknowns that are stored in one flat vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from resolvent.backend.arrays import Array, Shape, embed_in_zeros, get_namespace
from resolvent.backend.cpu.jit import is_kernel_compatible
from resolvent.backend.validation import as_shape
from resolvent.backend.vectors import add_scaled
from resolvent.operators.linear import LinearOperator


@dataclass(frozen=True)
class Layout:
    """The positions of arrays of the given `shapes` in their flattened concatenation."""

    shapes: tuple[Shape, ...]

    @cached_property
    def slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(accumulate(map(math.prod, self.shapes), initial=0))]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def split(self, flat: Array) -> tuple[Array, ...]:
        return tuple(flat[flat_slice].reshape(shape) for flat_slice, shape in zip(self.slices, self.shapes))

    def join(self, arrays: Sequence[Array]) -> Array:
        if tuple(tuple(array.shape) for array in arrays) != self.shapes:
            raise ValueError(f"the unknowns have shapes {self.shapes}, got {[tuple(a.shape) for a in arrays]}")
        return get_namespace(arrays[0]).concat([array.reshape(-1) for array in arrays])


class Selection(LinearOperator):
    """The operator that extracts unknown number `index` from the flat vector."""

    frame_scale = 1.0

    def __init__(self, layout: Layout, index: int) -> None:
        self.layout = layout
        self.index = index
        self.flat_slice = layout.slices[index]
        self.input_shape = (layout.size,)
        self.output_shape = layout.shapes[index]
        self.blocks = frozenset([index])

    def _forward(self, x: Array) -> Array:
        return x[self.flat_slice].reshape(self.output_shape)

    def _adjoint(self, y: Array) -> Array:
        return embed_in_zeros(y.reshape(-1), self.input_shape, (self.flat_slice,))

    def add_adjoint(self, y: Array, total: Array, factor: complex = 1.0) -> Array:
        if not (isinstance(factor, float) and is_kernel_compatible(y, total)):
            return super().add_adjoint(y, total, factor)
        add_scaled(1, total[self.flat_slice], factor, y.reshape(-1), reuse=True)
        return total

    def matrix(self) -> Any:
        import scipy.sparse

        return scipy.sparse.eye_array(
            self.flat_slice.stop - self.flat_slice.start, self.layout.size, k=self.flat_slice.start, format="csr"
        )

    def __repr__(self) -> str:
        return f"unknown[{self.index}]"


def unknowns(*shapes: Shape | int) -> tuple[Selection, ...]:
    """Declare several unknowns for one objective.

    If an objective uses the returned operators, `solve` takes and returns tuples of arrays.

    Parameters
    ----------
    *shapes : int or tuple of int
        Shape of each unknown.

    Returns
    -------
    tuple of LinearOperator
        One operator per unknown, which selects it.

    Examples
    --------
    >>> u, v = unknowns(2, 2)
    >>> (u + v)([1.0, 2.0, 10.0, 20.0])
    array([11., 22.])
    """
    if not shapes:
        raise TypeError("unknowns() requires one shape per unknown, got no arguments")
    layout = Layout(tuple(map(as_shape, shapes)))
    return tuple(Selection(layout, index) for index in range(len(shapes)))


def find_layout(operators: Sequence[LinearOperator], shape: Shape) -> Layout | None:
    """Return the layout with which `operators` divide a variable of `shape`, or None if they do not divide it."""
    layouts = {node.layout for operator in operators for node in operator.walk() if isinstance(node, Selection)}
    layouts = {layout for layout in layouts if (layout.size,) == shape}
    if len(layouts) > 1:
        raise ValueError("the terms use unknowns from different calls of rv.unknowns")
    return layouts.pop() if layouts else None
