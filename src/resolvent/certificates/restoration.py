"""Feasibility restoration: points vᵢ in convex sets Cᵢ with Σ Lᵢ*vᵢ = 0, close to given ones.

There are three stages. Accelerated projected gradient steps shrink the residual within the sets. A least-squares
correction cancels the rest, but may leave the sets slightly. A convex combination with an anchor, which is a
feasible point in their interior, returns to the sets and keeps the residual at zero.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from resolvent.backend.arrays import Array, max_abs
from resolvent.backend.vectors import add_scaled, dot
from resolvent.certificates.convex_sets import ConvexSet, shrink_projection
from resolvent.certificates.correction import (
    Corrector,
    create_preconditioner,
    select_direct_solver,
    uses_diagonal_preconditioner,
)
from resolvent.certificates.stationarity import StationarityResidual
from resolvent.operators.diagonal import Identity

type Points = list[Array]
type Projection = Callable[[Array], Array]

# Depths at which an anchor is sought, as fractions of the typical size of an entry.
_ANCHOR_MARGINS = 1e-1, 1e-2, 1e-4
# An entry that is closer to the boundary than this fraction of the block's largest entry lies on a face.
_FACE_MARGIN = 1e-7


@dataclass(frozen=True)
class Block:
    """One variable vᵢ."""

    convex_set: ConvexSet
    weight: float = 1.0
    """How freely it moves, relative to other blocks with operators of the same norm; 0 fixes it."""
    priority: int = 0
    """The preference for cancelling the residual with this block."""


@dataclass(frozen=True)
class FeasiblePoint:
    points: Points
    step: float
    """The weight of the corrected points in their combination with the anchor."""


class FeasibilityRestorer:
    """Restores feasibility for the operators of `stationarity`, each with one of `blocks`."""

    def __init__(self, stationarity: StationarityResidual, blocks: Sequence[Block]) -> None:
        self._stationarity = stationarity
        self._blocks = blocks
        self._sets = [block.convex_set for block in blocks]
        self._norms = [L.get_norm_bound(stationarity.like).value or 1.0 for L in stationarity.operators]
        self._units = self._compute_units()
        self._weights = [
            block.weight * (unit / norm) ** 2 for block, unit, norm in zip(blocks, self._units, self._norms)
        ]
        self._precondition = create_preconditioner(stationarity, self._weights)
        self._anchor: tuple[Points, Corrector] | None = None
        self._anchor_budget = 0

    def _compute_units(self) -> list[Array]:
        """Return the relative unit of each block's entries: the matrices' column norms for a direct separable block."""
        stationarity = self._stationarity
        is_direct = [isinstance(operator, Identity) for operator in stationarity.operators]
        if not uses_diagonal_preconditioner(stationarity):
            return [1.0] * len(is_direct)
        blocks = zip(stationarity.squared_column_norms, self._norms, is_direct)
        squares = sum(column_norms / norm**2 for column_norms, norm, flag in blocks if not flag) + abs(
            stationarity.like
        )
        unit = (squares / (max_abs(squares) or 1.0) + (squares == 0)) ** 0.5
        return [unit if flag and convex_set.is_separable else 1.0 for flag, convex_set in zip(is_direct, self._sets)]

    def _create_corrector(self, masks: Sequence[Array]) -> Corrector:
        masks = [mask * bool(block.weight) for mask, block in zip(masks, self._blocks)]
        solver = select_direct_solver(self._stationarity, masks, [block.priority for block in self._blocks])
        return Corrector(self._stationarity, masks, self._weights, self._precondition, solver)

    def iterate_projections(
        self, points: Points, masks: Sequence[Array | None] = (), projections: Sequence[Projection] = ()
    ) -> Iterator[Points]:
        """Yield points of the sets with a decreasing residual, starting with the projection of `points`.

        These are steps of FISTA with restarts on the preconditioned squared residual. Only the entries in `masks`
        move; None allows all. `projections` replace those on the sets.
        """
        projections = projections or [convex_set.project for convex_set in self._sets]
        masks = masks or [None] * len(points)
        steps = [weight if mask is None else weight * mask for weight, mask in zip(self._weights, masks)]
        moving = [i for i, mask in enumerate(masks) if self._blocks[i].weight and (mask is None or mask.any())]
        points = [project(point) for project, point in zip(projections, points)]
        extrapolated, run_length = list(points), 0
        while True:
            yield points
            multiplier = self._precondition(self._stationarity.compute_residual(extrapolated))
            previous, points = points, list(points)
            slope = 0.0
            momentum = run_length / (run_length + 3)
            for i in moving:
                gradient = self._stationarity.operators[i](multiplier)
                points[i] = projections[i](extrapolated[i] - steps[i] * gradient)
                change = points[i] - previous[i]
                slope += dot(extrapolated[i] - points[i], change / self._weights[i])
                extrapolated[i] = add_scaled(1, points[i], momentum, change)
            run_length = 0 if slope > 0 else run_length + 1

    @cached_property
    def _zero_corrector(self) -> Corrector | None:
        if not all(convex_set.contains_zero for convex_set in self._sets):
            return None
        return self._create_corrector([convex_set.zero_interior_mask for convex_set in self._sets])

    @property
    def can_scale_directly(self) -> bool:
        """Whether the origin is an anchor, and a direct solver cancels most of the residual."""
        return bool(self._zero_corrector and self._zero_corrector.direct_solver)

    def restore_by_scaling(self, points: Points, max_steps: int) -> FeasiblePoint | None:
        """Use the origin as the anchor. The entries for which it lies on a boundary, as in a cone, stay fixed."""
        corrected = self._zero_corrector and self._zero_corrector.cancel_residual(points, max_steps)
        return self._combine_with_anchor([0 * point for point in points], corrected) if corrected else None

    def restore_by_anchor(self, points: Points, max_steps: int) -> FeasiblePoint | None:
        """Use an anchor in the interior of the sets, which is searched for once."""
        if self._anchor is None and max_steps >= 2 * self._anchor_budget:
            self._anchor_budget = max_steps
            self._anchor = self._find_anchor(points, max_steps)
        if self._anchor is None:
            return None
        anchor, corrector = self._anchor
        corrected = corrector.cancel_residual(points, max_steps)
        return self._combine_with_anchor(anchor, corrected) if corrected else None

    def restore_on_face(self, points: Points, max_steps: int, keep_zeros: bool = False) -> FeasiblePoint | None:
        """Use no anchor, and move only the entries off the boundary. It succeeds once the active set is right."""
        masks = [
            convex_set.find_interior_mask(point, _FACE_MARGIN * max_abs(point) or 1e-60)
            for convex_set, point in zip(self._sets, points)
        ]
        if keep_zeros:
            masks[0] = masks[0] * (points[0] != 0)
        corrected = self._create_corrector(masks).cancel_residual(points, max_steps)
        if corrected and all(s.find_max_step(old, new) == 1 for s, old, new in zip(self._sets, points, corrected)):
            return FeasiblePoint(corrected, 1.0)
        return None

    def _combine_with_anchor(self, anchor: Points, corrected: Points) -> FeasiblePoint:
        step = min(s.find_max_step(start, end) for s, start, end in zip(self._sets, anchor, corrected))
        return FeasiblePoint([add_scaled(1 - step, start, step, end) for start, end in zip(anchor, corrected)], step)

    def _find_anchor(self, points: Points, max_steps: int) -> tuple[Points, Corrector] | None:
        """Return a feasible point at a distance from the sets' boundaries, from projections on smaller sets."""
        magnitude = math.hypot(*(norm * math.sqrt(dot(v, v)) for norm, v in zip(self._norms, points))) or 1.0
        entry_sizes = [magnitude / (norm * math.sqrt(math.prod(v.shape))) for norm, v in zip(self._norms, points)]
        centres = [convex_set.find_centre(size) for convex_set, size in zip(self._sets, entry_sizes)]
        corrector = self._create_corrector([(extent > 0) + 0 * extent for _, extent in centres])
        for margin in _ANCHOR_MARGINS:
            projections = [
                shrink_projection(convex_set, centre, extent, margin * size * unit)
                for convex_set, (centre, extent), size, unit in zip(self._sets, centres, entry_sizes, self._units)
            ]
            iterates = self.iterate_projections(points, projections=projections)
            for batch_size in max_steps // 8, max_steps // 4, max_steps // 2:
                inner = next(islice(iterates, batch_size, None))
                corrected = corrector.cancel_residual(inner, max_steps)
                if corrected is None:
                    return None
                # Twice the correction must stay in the sets, so that half of the margin is left.
                doubled = [add_scaled(2, new, -1, old) for new, old in zip(corrected, inner)]
                if self._combine_with_anchor(inner, doubled).step == 1:
                    return corrected, corrector
        return None
