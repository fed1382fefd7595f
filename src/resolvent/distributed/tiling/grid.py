"""Division of an array into overlapping tiles, and the weights that blend their solutions."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resolvent.backend.arrays import Shape, Window

Segments = Sequence[slice | int]
"""A selection along one axis. A slice selects data, and an integer inserts that many missing measurements."""
TileIndex = tuple[int, ...]

# Tile sizes in pixels. A larger tile only causes cache misses; a smaller one costs more to schedule than to solve.
_MAX_EFFICIENT_PIXELS = 2**22
_MIN_EFFICIENT_PIXELS = 2**15


def get_total_length(segments: Segments) -> int:
    return sum(segment.stop - segment.start if isinstance(segment, slice) else segment for segment in segments)


def to_segments(indices: np.ndarray) -> Segments:
    """Convert an array of indices, in which −1 marks a missing measurement, to segments."""
    is_break = (np.diff(indices) != 1) & ((indices[1:] >= 0) | (indices[:-1] >= 0))
    runs = np.split(indices, np.flatnonzero(is_break) + 1)
    return [len(run) if run[0] < 0 else slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class TiledAxis:
    """The tiles along one axis. Lengths count measurements, except that windows into the solution count its pixels.

    A tile's core is its part of the output. Its stored window adds the blending region on each side, and its problem
    adds the full overlap.
    """

    length: int
    tile: int
    """The length of a tile's core."""
    overlap: int = 0
    """The extra length that is solved on each side of the core, as context."""
    padding: int = 0
    """The number of missing measurements beyond each interior cut, which disable the boundary condition there."""
    is_periodic: bool = False
    output_length: int = 0
    """The length of the solution."""
    is_divisible: bool = True
    alignment: int = 1
    """A tile's problem starts and ends at multiples of this, so that its wavelet grid matches the full image's."""

    @property
    def tile_count(self) -> int:
        return -(-self.length // self.tile)

    @property
    def _blend_radius(self) -> int:
        """The blending distance on each side of a border. It is well inside the overlap, away from the cuts."""
        return min(-(-self.overlap // 4), self.tile // 2) if self.tile_count > 1 else 0

    @property
    def max_problem_length(self) -> float:
        """The length of the largest tile problem, in pixels of the solution."""
        side_count = min(self.tile_count - 1, 2 if self.is_periodic or self.tile_count > 2 else 1)
        extension = self.overlap + self.padding + self.alignment - 1
        return min(self.tile + side_count * extension, self.length) * self.output_length / self.length

    def get_data_window(self, index: int, extension: int = 0) -> slice:
        """Return the measurements of the core of tile `index`, extended by `extension` on each side."""
        return slice(max(index * self.tile - extension, 0), min((index + 1) * self.tile + extension, self.length))

    def _to_output_window(self, window: slice, origin: int = 0) -> slice:
        return slice(*((end - origin) * self.output_length // self.length for end in (window.start, window.stop)))

    def get_core_window(self, index: int) -> slice:
        return self._to_output_window(self.get_data_window(index))

    def get_stored_window(self, index: int) -> slice:
        return self._to_output_window(self.get_data_window(index, self._blend_radius))

    def get_problem_segments(self, index: int) -> tuple[Segments, slice]:
        """Return the measurements of a tile's problem, and the position of the stored window in its solution."""
        window = self.get_data_window(index, self.overlap)
        start = window.start // self.alignment * self.alignment
        window = slice(start, min(_round_up(window.stop, self.alignment), self.length))
        before: list[slice | int] = [self.padding] if self.padding and window.start else []
        after: list[slice | int] = [self.padding] if self.padding and window.stop < self.length else []
        if self.is_periodic and self.overlap:
            # A periodic blur or wavelet couples the two ends, so a tile near one end also needs data from the other.
            wrap_before = _round_up(self.overlap - index * self.tile, self.alignment)
            wrap_after = _round_up(self.get_data_window(index).stop + self.overlap - self.length, self.alignment)
            wrap_length = max(wrap_before, wrap_after)
            if wrap_length > 0 and window.stop - window.start + self.padding + wrap_length >= self.length:
                window = slice(0, self.length)
                before, after = [], []
            elif wrap_before > 0:
                after.append(slice(self.length - wrap_before, self.length))
            elif wrap_after > 0:
                before.insert(0, slice(0, wrap_after))
        origin = window.start - get_total_length(before)
        stored_window = self._to_output_window(self.get_data_window(index, self._blend_radius), origin)
        return [*before, window, *after], stored_window

    def compute_blend_weights(self, index: int) -> np.ndarray:
        """Return the weights over the stored window of tile `index`. At each pixel, those of all tiles sum to 1."""
        stored, core = self.get_stored_window(index), self.get_core_window(index)
        ramp_length = 2 * self._blend_radius * self.output_length / self.length
        positions = np.arange(stored.start, stored.stop) + 0.5
        weights = np.ones(len(positions))
        if ramp_length and index > 0:
            weights = np.minimum(weights, 0.5 + (positions - core.start) / ramp_length)
        if ramp_length and index < self.tile_count - 1:
            weights = np.minimum(weights, 0.5 + (core.stop - positions) / ramp_length)
        return weights

    def get_contributing_indices(self, index: int) -> range:
        """Return the indices of the tiles that are blended into the core of tile `index`, including itself."""
        radius = 1 if self._blend_radius else 0
        return range(max(index - radius, 0), min(index + radius + 1, self.tile_count))

    def with_more_tiles(self) -> "TiledAxis":
        """Return the axis with about an eighth more tiles, and at least one more, of equal length."""
        tile_count = self.tile_count + 1 + self.tile_count // 8
        return replace(self, tile=min(-(-self.length // tile_count), self.tile - 1))


@dataclass(frozen=True)
class Grid:
    """The tiles along all axes."""

    axes: tuple[TiledAxis, ...]

    @property
    def tile_count(self) -> int:
        return math.prod(axis.tile_count for axis in self.axes)

    @property
    def tile(self) -> Shape:
        return tuple(axis.tile for axis in self.axes)

    @property
    def overlap(self) -> Shape:
        """The effective overlap, which is 0 along an axis with one tile."""
        return tuple(min(axis.overlap, axis.length) if axis.tile_count > 1 else 0 for axis in self.axes)

    @property
    def output_shape(self) -> Shape:
        return tuple(axis.output_length for axis in self.axes)

    @property
    def max_problem_size(self) -> float:
        """The number of pixels in the largest tile problem."""
        return math.prod(axis.max_problem_length for axis in self.axes)

    def list_indices(self) -> list[TileIndex]:
        return list(itertools.product(*(range(axis.tile_count) for axis in self.axes)))

    def get_core_window(self, index: TileIndex) -> Window:
        return tuple(map(TiledAxis.get_core_window, self.axes, index))

    def get_stored_window(self, index: TileIndex) -> Window:
        return tuple(map(TiledAxis.get_stored_window, self.axes, index))

    def with_sizes(self, name: str, sizes: Sequence[int]) -> "Grid":
        """Return the grid with `sizes` as the field `name` ("tile" or "overlap") of its divisible axes."""
        axes = []
        for axis, size in zip(self.axes, sizes):
            changes: dict[str, Any] = {name: min(size, axis.length)}
            axes.append(replace(axis, **changes) if axis.is_divisible else axis)
        return Grid(tuple(axes))

    def _refine_axis(self, min_tile_to_overlap: float) -> "Grid | None":
        """Add tiles along the axis where that adds the least overlap; None if every tile would become too short."""
        candidates = [
            index
            for index, axis in enumerate(self.axes)
            if axis.is_divisible and axis.tile > 1 and axis.with_more_tiles().tile >= min_tile_to_overlap * axis.overlap
        ]
        if not candidates:
            return None
        best = max(candidates, key=lambda index: self.axes[index].tile / (self.axes[index].overlap or 1e-9))
        return Grid(tuple(axis.with_more_tiles() if index == best else axis for index, axis in enumerate(self.axes)))

    def fit_to_workers(self, max_pixels: float, thread_count: int) -> "Grid":
        """Refine the grid until its problems have at most `max_pixels`, if possible, and occupy all worker threads."""
        grid = self
        while True:
            size, count = grid.max_problem_size, grid.tile_count
            is_worth_dividing = size > 2 * _MIN_EFFICIENT_PIXELS
            is_unbalanced = count % thread_count and count < 4 * thread_count
            if size > max_pixels:
                refined = grid._refine_axis(min_tile_to_overlap=1)
            elif count < thread_count and is_worth_dividing:
                refined = grid._refine_axis(min_tile_to_overlap=2)
            elif size > _MAX_EFFICIENT_PIXELS or (is_unbalanced and is_worth_dividing):
                refined = grid._refine_axis(min_tile_to_overlap=6)
            else:
                refined = None
            if refined is None:
                return grid
            grid = refined
