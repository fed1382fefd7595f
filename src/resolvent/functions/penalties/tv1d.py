"""Total variation of a one-dimensional signal, with an exact prox."""

import numpy as np

from resolvent.backend.arrays import Array, convert_like, detach_array, is_gradient_tracked, to_numpy, zeros
from resolvent.backend.autograd import make_gradient_carrier
from resolvent.backend.constant import DeviceCachedArray
from resolvent.backend.cpu.jit import jit_kernel
from resolvent.backend.vectors import sum_entries
from resolvent.functions.function import Function
from resolvent.functions.manifolds import Manifold, Segments


@jit_kernel
def compute_tv1d_prox(y: Array, weight: float) -> Array:
    """Minimise ½‖x − y‖² + weight·Σ|xᵢ₊₁ − xᵢ| in linear time, by Johnson's dynamic programme.

    The derivative of the optimal cost of a prefix, as a function of its last value, is piecewise linear. Its
    knots are stored in a double-ended queue, with the change of slope and intercept at each. Clipping the
    derivative to ±weight gives the interval to which the backward pass clips that value.
    """
    size = len(y)
    # From this weight on the result is the mean, and a larger weight would only lose precision.
    mean = y.sum() / size
    max_weight = 0.0
    for i in range(size):
        max_weight += abs(y[i] - mean)
    weight = min(weight, max_weight)
    knots, slopes, intercepts = np.empty(2 * size), np.empty(2 * size), np.empty(2 * size)
    lows, highs, x = np.empty(size), np.empty(size), np.empty(size)
    first, last = size, size - 1
    tail = 0.0
    for i in range(size):
        target = -weight if i < size - 1 else 0.0
        slope, intercept = 1.0, -y[i] - tail
        while first <= last and slope * knots[first] + intercept < target:
            slope, intercept = slope + slopes[first], intercept + intercepts[first]
            first += 1
        lows[i] = (target - intercept) / slope
        if i == size - 1:
            break
        right_slope, right_intercept = 1.0, -y[i] + tail
        while first <= last and right_slope * knots[last] + right_intercept > weight:
            right_slope, right_intercept = right_slope - slopes[last], right_intercept - intercepts[last]
            last -= 1
        highs[i] = (weight - right_intercept) / right_slope
        first, last = first - 1, last + 1
        tail = weight
        knots[first], slopes[first], intercepts[first] = lows[i], slope, intercept + weight
        knots[last], slopes[last], intercepts[last] = highs[i], -right_slope, weight - right_intercept
    x[-1] = lows[-1]
    for i in range(size - 2, -1, -1):
        x[i] = min(max(x[i + 1], lows[i]), highs[i])
    return x


class TV1D(Function):
    """The total variation Σ|xᵢ₊₁ − xᵢ| of a real vector.

    The prox is exact and takes linear time. It always runs on the CPU.

    References
    ----------
    N. A. Johnson, "A dynamic programming algorithm for the fused lasso and L0-segmentation", Journal of
    Computational and Graphical Statistics, 2013.

    Examples
    --------
    >>> TV1D().prox([0.0, 0.0, 4.0, 4.0])
    array([0.5, 0.5, 3.5, 3.5])
    """

    never_negative = True
    real_only = True
    preserves_order = True
    is_homogeneous = True

    def _value(self, x: Array) -> float:
        return sum_entries(abs(self._require_vector(x)[1:] - x[:-1]))

    def _require_vector(self, x: Array) -> Array:
        if x.ndim != 1 or not len(x):
            raise ValueError(f"TV1D takes a vector, got shape {tuple(x.shape)}; use rv.TV for more axes")
        return x

    def manifold(self, point: Array) -> Manifold:
        return Segments(point)

    def _prox(self, x: Array, step: float) -> Array:
        result = compute_tv1d_prox(np.array(to_numpy(self._require_vector(x)), float), float(detach_array(step)))
        if not (is_gradient_tracked(x) or is_gradient_tracked(step)):
            return convert_like(result, x)
        # The value of each constant segment is the mean of its inputs, shifted by ±step for the jump at each end.
        signs = np.sign(np.diff(result, prepend=result[0]))
        segment_index = DeviceCachedArray(np.cumsum(signs != 0))
        shifted = x + step * convert_like(np.diff(signs, append=0), x)
        sizes = np.bincount(segment_index.host)
        means = zeros(sizes.shape, x).index_add(0, segment_index.to_match(x), shifted) / convert_like(sizes, x)
        return convert_like(result, x) + make_gradient_carrier(means)[segment_index.to_match(x)]

    def _evaluate_conjugate(self, v: Array) -> float:
        return 0.0

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return v - self._prox(v, 1.0)
