"""What feasibility restoration needs to know about a closed convex set, derived from its projection."""

import math
from collections.abc import Callable
from functools import cached_property

from resolvent.backend.arrays import Array, convert_like, max_abs, sample_normal_like
from resolvent.backend.vectors import add_scaled, dot, norm

# Distances below this fraction of a point's norm are rounding errors of the projection.
_PROJECTION_ROUNDING = 1e-14
_MAX_LINE_SEARCH_STEPS = 50
# Probes for the extent of a set and for an interior point, as multiples of the typical size of an entry.
_FAR_PROBE = 1e5
_NEAR_PROBE = 1e-9
_ZERO_PROBE = 1e-60


class ConvexSet:
    """A closed convex set of arrays like `template`.

    `project` returns the nearest point, or None if the set is the whole space. A separable set is a product of
    intervals or discs. Masks have the shape of `template`, and hold 1 and 0.
    """

    def __init__(self, project: Callable[[Array], Array | None], template: Array, is_separable: bool) -> None:
        self._project = project
        self._template = template
        self.is_separable = is_separable
        self.is_whole_space = project(template) is None

    def project(self, point: Array) -> Array:
        projected = None if self.is_whole_space else self._project(point)
        return point if projected is None else projected

    @cached_property
    def _probe(self) -> Array:
        """A direction whose entries have modulus 1."""
        direction = sample_normal_like(self._template.shape, self._template)
        return direction / abs(direction)

    def _to_mask(self, flags: Array) -> Array:
        return convert_like(flags, self._template.real)

    @cached_property
    def contains_zero(self) -> bool:
        return not max_abs(self.project(0 * self._template))

    @cached_property
    def zero_interior_mask(self) -> Array:
        """The entries that can move in any direction from the origin."""
        return self.find_interior_mask(0 * self._template, _ZERO_PROBE, is_entrywise=True)

    def find_interior_mask(self, point: Array, margin: float, is_entrywise: bool = False) -> Array:
        """Return the entries of `point` that can move by `margin`; all or none unless the set is separable."""
        flags: Array = True
        for probe in point + margin * self._probe, point - margin * self._probe:
            flags = flags & (abs(self.project(probe) - probe) <= 1e-3 * margin)
        return self._to_mask(flags if self.is_separable or is_entrywise else flags & flags.all())

    def find_centre(self, entry_size: float) -> tuple[Array, Array]:
        """Return a point deep in the set and each entry's range, for entries of the typical size `entry_size`.

        An unbounded set is truncated far away. The range is zero for entries in which the set has no interior.
        """
        far = _FAR_PROBE * entry_size * self._probe
        first, second = self.project(far), self.project(-far)
        centre = add_scaled(0.5, first, 0.5, second)
        extent = abs(first - second)
        if not self.is_separable:
            extent = norm(extent) / math.sqrt(math.prod(extent.shape))
        return centre, extent * self.find_interior_mask(centre, _NEAR_PROBE * (entry_size + max_abs(centre) / 100))

    def find_max_step(self, anchor: Array, point: Array) -> float:
        """Return the largest t in [0, 1] for which anchor + t·(point − anchor) lies in the set, as `anchor` does.

        Each iteration moves to the hyperplane that supports the set at the current projection.
        """
        if self.is_whole_space:
            return 1.0
        step, direction = 1.0, point - anchor
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            normal = point - self.project(point)
            distance = norm(normal)
            if distance <= _PROJECTION_ROUNDING * norm(point):
                return step
            slope = dot(normal, direction)
            if not slope * step > distance**2:
                break
            step -= distance**2 / slope
            point = add_scaled(1, anchor, step, direction)
        return 0.0


def shrink_projection(convex_set: ConvexSet, centre: Array, extent: Array, margin: Array) -> Callable[[Array], Array]:
    """Return the projection on `convex_set` contracted towards `centre`, so that its boundary moves in by `margin`."""
    if convex_set.is_whole_space:
        return convex_set.project
    fraction = 2 * margin * (extent > 0) / (extent + 4 * margin)
    offset = fraction * centre
    return lambda point: offset + (1 - fraction) * convex_set.project((point - offset) / (1 - fraction))
