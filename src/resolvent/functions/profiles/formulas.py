"""The formulas of the built-in profiles, written once for arrays, tensors and the compiled prox."""

import functools
import math
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from resolvent.backend.arrays import Array, get_namespace
from resolvent.backend.cpu.jit import jit_inline_no_refcount, jit_kernel

LOG, FRACTION, SQUARED_FRACTION, LOG_FRACTION, SQUARED_LOG_FRACTION = range(5)
POWER, LOG_POWER, LOG_OF_POWER, CAUCHY, WELSCH, BARRON, MCP, SCAD = range(5, 13)
_BLOCK_SIZE = 256


def _make_generic_function(name: str) -> Any:
    """Wrap the NumPy function `name` so that it also accepts tensors, and scalars inside a kernel."""
    function = getattr(np, name)

    def apply_function(x: Array) -> Array:
        return function(x) if isinstance(x, float) else getattr(get_namespace(x), name)(x)

    overload(apply_function)(lambda x: lambda x: function(x))
    return apply_function


exp, expm1, log1p = map(_make_generic_function, ("exp", "expm1", "log1p"))


@register_jitable(forceinline=True, error_model="numpy")
def evaluate_formula(kind: int, order: int, w: Array, a: float, b: float) -> Array:
    """Return s(w), s′(w) or s″(w) for `order` 0, 1 or 2, at w ≥ 0. `a` and `b` are the profile's parameters."""
    if kind in (LOG, FRACTION, LOG_FRACTION):
        q = 1 / (1 + w)
        if kind == FRACTION:
            return w * q / 2 if order == 0 else q * q / 2 if order == 1 else -q * q * q
        if kind == LOG:
            return log1p(w) if order == 0 else q if order == 1 else -q * q
        return log1p(w) - w * q / 2 if order == 0 else q - q * q / 2 if order == 1 else q * q * (q - 1)
    if kind in (CAUCHY, SQUARED_FRACTION, SQUARED_LOG_FRACTION):
        q = 1 / (1 + w * w)
        if kind == SQUARED_FRACTION:
            return w * w * q if order == 0 else 2 * w * q * q if order == 1 else 2 * q * q * (4 * q - 3)
        if kind == CAUCHY:
            return log1p(w * w) if order == 0 else 2 * w * q if order == 1 else 2 * q * (2 * q - 1)
        if order == 0:
            return log1p(w * w) - w * w * q / 2
        return w * q * (2 - q) if order == 1 else q * (q * (7 - 4 * q) - 2)
    if kind == WELSCH:
        return -expm1(-w * w / 2) if order == 0 else exp(-w * w / 2) * (w if order == 1 else 1 - w * w)
    if kind == BARRON:
        z = w * w / b
        if order == 0:
            return b / a * expm1(a / 2 * log1p(z))
        return (1 + z) ** (a / 2 - 1) * (w if order == 1 else (1 + (a - 1) * z) / (1 + z))
    if kind in (MCP, SCAD):
        # The slope falls linearly from 1 at w = b to 0 at w = a.
        capped = w * (w < a) + (a + 0 * w) * (w >= a)
        is_linear = (w < b) | (w >= a)
        excess = (capped - b) * (capped > b)
        if order == 0:
            return capped - excess * excess / (2 * (a - b))
        return 1 - excess / (a - b) if order == 1 else (0 * w + is_linear - 1) / (a - b)
    v = w if kind == LOG_OF_POWER else w + b
    power = v**a
    if kind == POWER:
        return power - b**a if order == 0 else a * power / v * (1 if order == 1 else (a - 1) / v)
    c = b if kind == LOG_OF_POWER else 1.0
    if order == 0:
        return log1p(c * power) / c - (0.0 if kind == LOG_OF_POWER else math.log1p(b**a))
    q = 1 / (1 + c * power)
    return a * power * q / v * (1 if order == 1 else (a * q - 1) / v)


@functools.cache
def compile_shrink_kernel(kind: int) -> Any:
    """Return the prox kernel for one `kind`, specialised so that its loops do not branch on the formula.

    Every s′ here is concave up to its inflection point and convex beyond. So w + τs′(w) = u has at most one
    minimising root on each side, and Newton's method reaches it monotonically: upwards from 0, or downwards from u.
    """

    def shrink_groups(start: int, stop: int, x: Array, out: Array, steps: Array, parameters: Array) -> None:
        """`x` and `out` have the shape (group size, group count). `steps` has one entry, or one per group."""
        a, b, scale, inflection, slope_at_zero, rho, tolerance = parameters
        # The buffer `factors` first holds the norms of a block of groups, then their shrinkage factors.
        factors = np.empty(_BLOCK_SIZE)
        indices = np.empty(_BLOCK_SIZE, np.uint64)
        targets = np.empty(_BLOCK_SIZE)
        roots = np.empty(_BLOCK_SIZE)
        zero_threshold, jump_threshold = (
            _find_thresholds(kind, steps[0], a, b, inflection, slope_at_zero, rho) if len(steps) == 1 else (0.0, 0.0)
        )
        for first in range(start, stop, _BLOCK_SIZE):
            width = min(_BLOCK_SIZE, stop - first)
            _write_scaled_norms(x, first, width, scale, factors)
            # Compact the groups whose prox is non-zero, without a branch.
            count = 0
            for i in range(width):
                indices[np.uint64(count)] = i
                targets[np.uint64(count)] = factors[i]
                count += factors[i] > zero_threshold
            if len(steps) == 1:
                _solve_block(kind, targets, roots, count, steps[0], a, b, inflection, jump_threshold, tolerance)
            for k in range(count if len(steps) > 1 else 0):
                step = steps[first + np.int64(indices[k])]
                roots[k] = _find_global_minimiser(kind, targets[k], step, a, b, inflection, slope_at_zero)
            # The default factor is zero, but a NaN propagates.
            for i in range(width):
                factors[i] = 0.0 if factors[i] == factors[i] else factors[i]
            for k in range(count):
                factors[indices[k]] = roots[k] / targets[k]
            for member in range(len(x)):
                row, out_row = x[member, first : first + width], out[member, first : first + width]
                for i in range(width):
                    out_row[i] = row[i] * factors[i]

    return jit_kernel(shrink_groups)


@jit_inline_no_refcount
def _write_scaled_norms(x: Array, first: int, width: int, scale: float, norms: Array) -> None:
    """Write the norms of `width` columns of x/scale, from column `first` on, into `norms`."""
    for i in range(width):
        norms[i] = abs(x[0, np.uint64(first + i)]) / scale
    for member in range(1, len(x)):
        for i in range(width):
            norms[i] = math.sqrt(norms[i] ** 2 + (x[member, np.uint64(first + i)] / scale) ** 2)


@jit_inline_no_refcount
def _solve_block(
    kind: int,
    targets: Array,
    roots: Array,
    count: int,
    step: float,
    a: float,
    b: float,
    inflection: float,
    jump_threshold: float,
    tolerance: float,
) -> None:
    """Run Newton's method on `count` targets together; `jump_threshold` selects each one's side of `inflection`."""
    for k in range(count):
        roots[k] = targets[k] if targets[k] > jump_threshold else 0.0
    for _ in range(80):
        unconverged_count = 0
        for k in range(count):
            w, u = roots[k], targets[k]
            residual = w + step * evaluate_formula(kind, 1, w, a, b) - u
            updated = w - residual / max(1 + step * evaluate_formula(kind, 2, w, a, b), 1e-12)
            roots[k] = min(max(updated, inflection), w) if u > jump_threshold else max(min(updated, inflection), w)
            unconverged_count += abs(roots[k] - w) > tolerance * w
        if not unconverged_count:
            break


@jit_inline_no_refcount
def _find_root(kind: int, w: float, limit: float, u: float, step: float, a: float, b: float) -> float:
    """Run Newton's method from `w` towards `limit`. Return 0 if there is no root between them."""
    direction = math.copysign(1.0, limit - w)
    for _ in range(100):
        derivative = 1 + step * evaluate_formula(kind, 2, w, a, b)
        update = (u - w - step * evaluate_formula(kind, 1, w, a, b)) / derivative
        if not (derivative > 0 and direction * (limit - w - update) >= 0 and w + update > 0):
            return 0.0
        w += update
        if direction * update <= 1e-14 * w:
            break
    return w


@jit_inline_no_refcount
def _find_global_minimiser(
    kind: int, u: float, step: float, a: float, b: float, inflection: float, slope_at_zero: float
) -> float:
    """Return the global minimiser of step·s(w) + (w − u)²/2."""
    if step == 0:
        return u
    low = _find_root(kind, 0.0, inflection, u, step, a, b) if inflection > 0 and u > step * slope_at_zero else 0.0
    high = _find_root(kind, u, inflection, u, step, a, b) if u > inflection else 0.0
    penalty_increase = step * (evaluate_formula(kind, 0, high, a, b) - evaluate_formula(kind, 0, low, a, b))
    has_no_low_minimum = low == 0 and u > step * slope_at_zero
    if high == 0:
        # Rounding can hide a root that lies at the inflection point itself.
        return min(inflection, u) if has_no_low_minimum else low
    return high if has_no_low_minimum or penalty_increase < (high - low) * (u - (high + low) / 2) else low


@jit_inline_no_refcount
def _find_thresholds(
    kind: int, step: float, a: float, b: float, inflection: float, slope_at_zero: float, rho: float
) -> tuple[float, float]:
    """Return the targets up to which the prox is zero, and up to which it stays below `inflection`."""
    if 0 < step * rho < 1:
        slope = evaluate_formula(kind, 1, inflection, a, b) if inflection else slope_at_zero
        return step * slope_at_zero, inflection + step * slope
    low, high = 1e-150, 1e150
    for _ in range(64 if inflection < 1e150 else 0):
        middle = math.sqrt(low * high)
        is_above = _find_global_minimiser(kind, middle, step, a, b, inflection, slope_at_zero) > inflection
        low, high = (low, middle) if is_above else (middle, high)
    return min(high, step * slope_at_zero) if step else 0.0, high
