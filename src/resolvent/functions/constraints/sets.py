"""The base class of constraints, and bounds on entries."""

import math

import numpy as np

from resolvent.backend.arrays import Array, get_namespace, is_complex
from resolvent.backend.constant import Constant
from resolvent.backend.elementwise import move_towards_clipped
from resolvent.backend.types import ScalarOrArray
from resolvent.backend.vectors import sum_entries
from resolvent.functions.function import Function, Pointwise, get_common_shape
from resolvent.functions.manifolds import Entries, Manifold


class Set(Function):
    """Base class of constraints: the indicator function, zero on a closed convex set and infinite outside.

    A subclass implements `nearest`, the projection onto the set, which is also the prox at every step.

    Examples
    --------
    >>> class ZeroMean(Set):
    ...     def nearest(self, x):
    ...         return x - x.mean()
    >>> ZeroMean().prox([1.0, 3.0])
    array([-1.,  1.])
    """

    is_constraint = True
    never_negative = True

    def _value(self, x: Array) -> float:
        return 0.0

    def _prox(self, x: Array, step: Array) -> Array:
        return self.nearest(x)


class Box(Set):
    """The constraint lower ≤ x ≤ upper, for real x.

    Parameters
    ----------
    lower, upper : float or array_like, optional
        The bounds: scalars, or arrays with the shape of `x`. Entries may be infinite. Default: no bound.

    Raises
    ------
    ValueError
        If a bound is complex or NaN, or the box is empty.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> Box(0, 1).prox([-0.5, 0.5, 2.0])
    array([0. , 0.5, 1. ])
    """

    separable = True
    real_only = True

    def __init__(self, lower: ScalarOrArray | None = None, upper: ScalarOrArray | None = None) -> None:
        self.lower = Constant(-math.inf if lower is None else lower, "the lower bound", finite=False)
        self.upper = Constant(math.inf if upper is None else upper, "the upper bound", finite=False)
        self.constants = self.lower, self.upper
        self.shape = get_common_shape("the bounds of Box", self.lower.shape, self.upper.shape)
        low, high = self.lower.host, self.upper.host
        if is_complex(low) or is_complex(high) or not np.all((low <= high) & (low < math.inf) & (high > -math.inf)):
            with np.printoptions(threshold=6):
                raise ValueError(
                    f"Box needs real bounds, none NaN, with lower ≤ upper: lower={low}, upper={high} is empty"
                )
        self._is_unbounded = [bound.shape is None and math.isinf(bound.value) for bound in self.constants]

    def bounds(self, like: Array) -> tuple[Array, Array]:
        """Return both bounds in a form that matches an array.

        Parameters
        ----------
        like : ndarray or torch.Tensor
            An array whose library, device and precision the bounds match.

        Returns
        -------
        lower, upper : float or ndarray or torch.Tensor or None
            The bounds. An infinite scalar bound is None.
        """
        lower = None if self._is_unbounded[0] else self.lower.to_match(like)
        upper = None if self._is_unbounded[1] else self.upper.to_match(like)
        return lower, upper

    def get_pointwise_form(self, like: Array) -> Pointwise:
        return Pointwise(0.0, 0.0, *self.bounds(like))

    def nearest(self, x: Array) -> Array:
        return move_towards_clipped(x, *self.bounds(x))

    def _move_towards_prox(self, x: Array, step: Array, fraction: Array) -> Array:
        return move_towards_clipped(x, *self.bounds(x), fraction)

    def manifold(self, point: Array) -> Manifold:
        is_interior = (point > self.lower.to_match(point)) & (point < self.upper.to_match(point))
        return Entries(point, is_interior, self.nearest)

    def _find_support_point(self, v: Array) -> Array:
        """Return the bound that each entry of `v` points to, and zero where `v` is zero."""
        xp = get_namespace(v)
        zero = 0 * v
        return xp.where(v > 0, self.upper.to_match(v) + zero, xp.where(v < 0, self.lower.to_match(v) + zero, zero))

    def _evaluate_conjugate(self, v: Array) -> float:
        return sum_entries(v * self._find_support_point(v))

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return v * get_namespace(v).isfinite(self._find_support_point(v))


class NonNegative(Box):
    """The constraint x ≥ 0.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> NonNegative().prox([-1.0, 2.0])
    array([0., 2.])
    """

    is_homogeneous = True

    def __init__(self) -> None:
        super().__init__(lower=0.0)
