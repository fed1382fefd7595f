"""Norm balls and the simplex."""

import math

import numpy as np

from resolvent.backend.arrays import Array, cast, clip, get_namespace, is_double, max_abs
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.jit import is_kernel_compatible, jit_kernel
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.elementwise import multiply_elementwise, subtract_clipped
from resolvent.backend.fft.bases import reshape_along_axis
from resolvent.backend.types import ScalarOrArray
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import norm, sum_entries
from resolvent.functions.constraints.sets import Set
from resolvent.functions.function import dot_with_constant
from resolvent.functions.losses.data_fidelity import shift_by_centre
from resolvent.functions.thresholding import clip_modulus, compute_l2_ball_scaling, soft_threshold
from resolvent.operators.filters.gradient import as_axes


@jit_kernel
def _sum_above_threshold(start: int, stop: int, x: Array, threshold: float, use_abs: bool) -> tuple[float, int]:
    """Return the sum and the count of the entries, or of their absolute values, that exceed `threshold`."""
    x = x[start:stop]
    total = 0.0
    count = 0
    for i in range(x.size):
        value = np.float64(abs(x[i]) if use_abs else x[i])
        is_above = not value <= threshold
        total = total + (value if is_above else 0.0)
        count = count + is_above
    return total, count


def _find_threshold_by_michelot(x: np.ndarray, total: float, use_abs: bool) -> float:
    """Find the simplex threshold by Michelot's method, a Newton iteration that needs a few passes and no sort."""
    threshold = -math.inf
    while True:
        sums, counts = zip(*run_parallel(_sum_above_threshold, split_range(x.size, 2 * x.size), x, threshold, use_abs))
        updated = (sum(sums) - total) / sum(counts) if any(counts) else threshold
        if not updated > threshold:
            return updated
        threshold = updated


def find_simplex_threshold(x: Array, total: float, axis: int | None = None, *, use_abs: bool = False) -> Array:
    """Return the t for which max(x − t, 0), or max(|x| − t, 0) with `use_abs`, sums to `total` along `axis`."""
    x = abs(x) if use_abs and not (axis is None and is_kernel_compatible(x)) else x
    if axis is None and is_kernel_compatible(x):
        return _find_threshold_by_michelot(x.ravel(), total, use_abs)
    xp = get_namespace(x)
    if axis is None:
        x = x.reshape(-1)
        axis = 0
    counts = reshape_along_axis(axis, x.ndim, xp.arange(1, x.shape[axis] + 1, dtype=xp.float64, device=x.device))
    # The rounding error of a cumulative sum in single precision can far exceed `total`.
    sums = xp.cumulative_sum(-xp.sort(-x, axis=axis, stable=False), axis=axis, dtype=xp.float64)
    return cast(xp.max((sums - total) / counts, axis=axis, keepdims=x.ndim > 1), double=is_double(x))


def find_l1_threshold(x: Array, radius: float) -> Array:
    """Return the soft threshold that projects `x` onto the l1 ball of this `radius`."""
    threshold = find_simplex_threshold(x, radius, use_abs=True)
    return max(threshold, 0.0) if type(threshold) is float else clip(threshold, lower=0.0)


class _Ball(Set):
    def __init__(self, radius: float = 1.0, center: ScalarOrArray = 0.0) -> None:
        self.radius = as_positive(radius, "radius", or_zero=True)
        self.center = Constant(center, "center")
        self.data = (self.center,)
        self.shape = self.center.shape
        self.sign_symmetric = self.center.is_zero

    def _project_offset(self, offset: Array) -> Array:
        """Project x − center onto the ball at the origin. The result must be a new array."""
        raise NotImplementedError

    def _compute_dual_norm(self, v: Array) -> float:
        raise NotImplementedError

    def nearest(self, x: Array) -> Array:
        return shift_by_centre(self._project_offset(shift_by_centre(x, -1, self.center)), 1, self.center, reuse=True)

    def _evaluate_conjugate(self, v: Array) -> float:
        return self.radius * self._compute_dual_norm(v) + dot_with_constant(v, self.center)


class L2Ball(_Ball):
    """The constraint ‖x − center‖₂ ≤ radius.

    Parameters
    ----------
    radius : float, default 1
        The non-negative radius, in the units of `x`. Zero gives the constraint x = center.
    center : float or array_like, default 0
        A scalar, or an array with the shape of `x`.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> L2Ball(1.0).prox([3.0, 4.0])
    array([0.6, 0.8])
    """

    def _project_offset(self, offset: Array) -> Array:
        return multiply_elementwise(compute_l2_ball_scaling(offset, self.radius), offset)

    def _compute_dual_norm(self, v: Array) -> float:
        return norm(v)


class L1Ball(_Ball):
    """The constraint Σ|x − center| ≤ radius.

    Parameters
    ----------
    radius : float, default 1
        The non-negative radius, in the units of `x`.
    center : float or array_like, default 0
        A scalar, or an array with the shape of `x`.

    References
    ----------
    L. Condat, "Fast projection onto the simplex and the l1 ball", Mathematical Programming 158, 2016.

    Examples
    --------
    >>> L1Ball(3.0).prox([3.0, -2.0])
    array([ 2., -1.])
    """

    def _project_offset(self, offset: Array) -> Array:
        return soft_threshold(offset, find_l1_threshold(offset, self.radius))

    def _compute_dual_norm(self, v: Array) -> float:
        return max_abs(v)


class LInfBall(_Ball):
    """The constraint max|x − center| ≤ radius.

    Parameters
    ----------
    radius : float, default 1
        The non-negative radius, in the units of `x`.
    center : float or array_like, default 0
        A scalar, or an array with the shape of `x`.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> LInfBall(1.0).prox([3.0, -0.5])
    array([ 1. , -0.5])
    """

    separable = True

    def _project_offset(self, offset: Array) -> Array:
        return clip_modulus(offset, self.radius)

    def _compute_dual_norm(self, v: Array) -> float:
        return sum_entries(abs(v))


class Simplex(Set):
    """The constraint x ≥ 0 and Σx = total.

    Parameters
    ----------
    total : float, default 1
        The positive sum of the entries.
    axis : int, optional
        The axis along which each sum is taken. Default: one sum over the full array.

    References
    ----------
    L. Condat, "Fast projection onto the simplex and the l1 ball", Mathematical Programming 158, 2016.

    Examples
    --------
    >>> Simplex().prox([1.0, 0.5, -1.0])
    array([0.75, 0.25, 0.  ])
    """

    real_only = True

    def __init__(self, total: float = 1.0, axis: int | None = None) -> None:
        self.total = as_positive(total, "total")
        self.axis = axis

    def _resolve_axis(self, x: Array) -> int | None:
        return None if self.axis is None else as_axes(self.axis, x.ndim, "axis")[0]

    def nearest(self, x: Array) -> Array:
        threshold = find_simplex_threshold(x, self.total, self._resolve_axis(x))
        return subtract_clipped(x, -math.inf, threshold)

    def _evaluate_conjugate(self, v: Array) -> float:
        return self.total * sum_entries(get_namespace(v).max(v, axis=self._resolve_axis(v)))
