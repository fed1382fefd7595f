"""The base class of losses that are weighted sums over the entries of x − y."""

import numpy as np

from resolvent.backend.arrays import Array, is_complex
from resolvent.backend.constant import Constant
from resolvent.backend.elementwise import multiply_elementwise
from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.vectors import add_scaled, sum_entries
from resolvent.functions.function import Function, get_common_shape


def as_weights(weights: Array) -> Constant:
    """Validate real, non-negative `weights`. None means a weight of 1."""
    constant = Constant(1.0 if weights is None else weights, "weights")
    if is_complex(constant.value) or constant.host.min() < 0:
        raise ValueError(f"weights must be real and at least 0, got a minimum of {constant.host.min()}")
    return constant


def as_centre(name: str, data: Array, y: Array) -> Constant:
    """Return the centre of the function `name`, which is passed by position (`data`) or by keyword (`y`).

    A non-zero scalar is rejected by position, since it could be meant as a weight.
    """
    if data is not None and y is not None:
        raise TypeError(f"{name} got y twice: by position and by keyword")
    if data is not None and np.ndim(data) == 0 and data != 0:
        raise TypeError(
            f"rv.{name}({data}) is ambiguous: write {data} * rv.{name}() for a weight, "
            f"or rv.{name}(y={data}) for a centre"
        )
    return Constant(next((value for value in (data, y) if value is not None), 0.0), f"the y of {name}")


def shift_by_centre(x: Array, sign: int, centre: Constant, *, reuse: bool = False) -> Array:
    """Return x + sign·centre. With `reuse`, the result may overwrite `x`."""
    return x if centre.is_zero else add_scaled(1, x, sign, centre.to_match(x), reuse=reuse)


class DataFidelity(Function):
    """The function Σ weightsᵢ·φ(xᵢ − yᵢ). A subclass implements `_evaluate_penalty` and `_shrink_residual`."""

    separable = True
    never_negative = True

    def __init__(
        self, data: ArrayLike | None = None, /, *, y: ScalarOrArray | None = None, weights: ScalarOrArray | None = None
    ) -> None:
        name = type(self).__name__
        self.y = as_centre(name, data, y)
        self.weights = as_weights(weights)
        self.data = (self.y,)
        self.constants = (self.weights,)
        self.shape = get_common_shape(f"{name}'s y and weights", self.y.shape, self.weights.shape)

    def _evaluate_penalty(self, residual: Array) -> Array:
        """Return φ(residual), entry by entry."""
        raise NotImplementedError

    def _shrink_residual(self, residual: Array, step: Array) -> Array:
        """Return the prox of step·φ at `residual`, as a new array."""
        raise NotImplementedError

    def _compute_residual(self, x: Array) -> Array:
        return shift_by_centre(x, -1, self.y)

    def _apply_weights(self, values: Array) -> Array:
        return values if self.weights.scalar_value == 1 else multiply_elementwise(self.weights.to_match(values), values)

    def _value(self, x: Array) -> float:
        return sum_entries(self._apply_weights(self._evaluate_penalty(self._compute_residual(x))))

    def _prox(self, x: Array, step: Array) -> Array:
        step = step * self.weights.to_match(x)
        if self.y.is_zero:
            return self._shrink_residual(x, step)
        return shift_by_centre(self._shrink_residual(self._compute_residual(x), step), 1, self.y, reuse=True)
