"""The least-squares loss."""

import math
from functools import cached_property

from resolvent.backend.arrays import Array, compute_squared_modulus
from resolvent.backend.elementwise import interpolate_linearly, multiply_elementwise
from resolvent.backend.vectors import compute_squared_distance, dot
from resolvent.functions.constraints.balls import L2Ball
from resolvent.functions.function import Function, Pointwise, dot_with_constant
from resolvent.functions.losses.data_fidelity import DataFidelity


class SquaredL2(DataFidelity):
    """The least-squares loss ½ Σ weights·|x − y|².

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> SquaredL2([1.0, 2.0])([1.0, 4.0])
    2.0
    """

    @cached_property
    def smoothness(self) -> float:  # type: ignore[override]
        return float(self.weights.host.max())

    @cached_property
    def strong_convexity(self) -> float:  # type: ignore[override]
        return float(self.weights.host.min())

    def _evaluate_penalty(self, residual: Array) -> Array:
        return compute_squared_modulus(residual) / 2

    def _value(self, x: Array) -> float:
        if self.weights.scalar_value is not None:
            return self.weights.scalar_value * compute_squared_distance(x, self.y.to_match(x)) / 2
        return super()._value(x)

    def _prox(self, x: Array, step: Array) -> Array:
        damping = 1 / (1 + step * self.weights.to_match(x))
        if self.y.is_zero:
            return multiply_elementwise(damping, x)
        return interpolate_linearly(self.y.to_match(x), x, damping)

    def _grad(self, x: Array) -> Array:
        if self.y.is_zero:
            return multiply_elementwise(self.weights.to_match(x), x)
        return self._apply_weights(self._compute_residual(x))

    def _curvature(self, x: Array) -> Array:
        return self.weights.to_match(x)

    def _evaluate_conjugate(self, v: Array) -> float:
        weights = self.weights.to_match(v)
        return dot(v, v / (weights + (weights == 0))) / 2 + dot_with_constant(v, self.y)

    def _project_onto_conjugate_domain(self, v: Array) -> Array | None:
        return None if self.strong_convexity else v * (self.weights.to_match(v) > 0)

    def get_pointwise_form(self, like: Array) -> Pointwise | None:
        if self.weights.is_learned and self.weights.shape is None:
            return None
        return Pointwise(self.weights.to_match(like), self.y.to_match(like))

    def get_sublevel_set(self, level: float) -> Function | None:
        if not self.weights.scalar_value or level < 0:
            return None
        return L2Ball(math.sqrt(2 * level / self.weights.value), self.y.original_value)
