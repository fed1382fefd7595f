"""The global prox of an arbitrary profile, from a convex hull on a fine grid."""

import math
from collections.abc import Callable

import numpy as np

from resolvent.backend.arrays import Array

# The grid has this many linearly spaced points, and as many logarithmically spaced ones.
_GRID_POINT_COUNT = 8000
_MAX_HULL_COUNT = 256
_BLOCK_SIZE = 2**15
# The interval between the proxes at two neighbouring steps is split into brackets at these fractions.
_BRACKET_FRACTIONS = np.array([0, 0.05, 0.2, 0.5, 0.8, 0.95, 1])
Curve = Callable[[np.ndarray], np.ndarray]


def _shrink_by_hull(profile: Curve, slope: Curve, magnitudes: np.ndarray, step: float) -> np.ndarray:
    """Minimise step·s(w) + (w − u)²/2 over w ≥ 0 for each u in `magnitudes`.

    The minimiser is the point at which the convex hull of step·s + w²/2 has the slope u.
    """
    # A module-level import would add 0.1 s to the start of every program.
    from scipy.optimize import isotonic_regression

    upper = magnitudes.max()
    if not (upper > 0 and step > 0):
        return magnitudes
    lower = min(1e-9 * upper, 1e-3 * magnitudes[magnitudes > 0].min())
    grid = np.union1d(np.geomspace(lower, upper, _GRID_POINT_COUNT), np.linspace(0, upper, _GRID_POINT_COUNT))
    widths = np.diff(grid)
    hull_slopes = isotonic_regression(step * np.diff(profile(grid)) / widths + grid[1:] - widths / 2, weights=widths)
    vertices = hull_slopes.blocks
    vertex_index = np.searchsorted(hull_slopes.x[vertices[:-1]], magnitudes)
    # Near a jump of the prox, discretisation error can select the wrong side, so both neighbours are tried too.
    candidates = vertices[np.clip(vertex_index + np.arange(-1, 2)[:, None], 0, len(vertices) - 1)]
    low, high = grid[np.maximum(candidates - 1, 0)], grid[np.minimum(candidates + 1, len(grid) - 1)]
    return _minimise_in_brackets(profile, slope, magnitudes, step, low, high)


def _minimise_in_brackets(
    profile: Curve, slope: Curve, magnitudes: np.ndarray, step: Array, low: Array, high: Array
) -> np.ndarray:
    """Find a local minimiser in each bracket by bisection, and return the best of these and zero.

    `low` and `high` have the shape (bracket count, len(magnitudes)).
    """
    for _ in range(45):
        middle = (low + high) / 2
        is_decreasing = step * slope(middle) + middle < magnitudes
        low, high = np.where(is_decreasing, middle, low), np.where(is_decreasing, high, middle)
    candidates = np.concatenate([[0 * magnitudes], (low + high) / 2])
    costs = step * profile(candidates) + candidates * (candidates / 2 - magnitudes)
    return np.take_along_axis(candidates, costs.argmin(0)[None], 0)[0]


def shrink_by_hulls(profile: Curve, slope: Curve, magnitudes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the prox of `profile` at `magnitudes`, with one step per entry.

    If there are more than `_MAX_HULL_COUNT` distinct steps, similar steps use the same hulls.
    """
    levels = np.unique(steps)
    shrunk = np.empty_like(magnitudes)
    if len(levels) > _MAX_HULL_COUNT:
        quantiles = levels[np.linspace(0, len(levels) - 1, _MAX_HULL_COUNT // 2).astype(int)]
        levels = np.union1d(quantiles, np.geomspace(levels[1], levels[-1], _MAX_HULL_COUNT // 2))
    level_index = np.searchsorted(levels, steps)
    order = np.argsort(level_index, kind="stable")
    for level, indices in enumerate(np.split(order, np.cumsum(np.bincount(level_index))[:-1])):
        for block in np.array_split(indices, math.ceil(len(indices) / _BLOCK_SIZE)) if len(indices) else ():
            block_magnitudes, block_steps = magnitudes[block], steps[block]
            shrunk[block] = lower = _shrink_by_hull(profile, slope, block_magnitudes, levels[level])
            if (block_steps < levels[level]).any():
                # The prox decreases with the step, so its values at two levels bracket it, and possibly a jump.
                upper = _shrink_by_hull(profile, slope, block_magnitudes, levels[level - 1])
                edges = lower + (upper - lower) * _BRACKET_FRACTIONS[:, None]
                shrunk[block] = _minimise_in_brackets(
                    profile, slope, block_magnitudes, block_steps, edges[:-1], edges[1:]
                )
    return shrunk
