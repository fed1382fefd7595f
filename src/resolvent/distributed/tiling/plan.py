"""The plan of a tiled run: its grid and shared options, either newly determined or read from a checkpoint."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from resolvent.backend.dask_executor import Client, count_worker_threads, list_workers
from resolvent.distributed.tiling.checkpoint import CheckpointMismatchError, TileCheckpoint
from resolvent.distributed.tiling.grid import Grid
from resolvent.distributed.tiling.input_scan import fill_default_settings, scan_input, serialise_settings
from resolvent.distributed.tiling.tiled_problem import TiledProblem
from resolvent.fixedpoint.notes import get_caution_texts, get_note_texts
from resolvent.imaging.checkpoint_upgrade import PRIOR_REVISION
from resolvent.io.atomic import require_free_space

Sizes = int | Sequence[int] | None

# The memory of a worker's libraries, without and in addition for PyTorch.
_LIBRARY_BYTES = 250e6
_TORCH_BYTES = 300e6
# Dask terminates a worker shortly above this fraction of its memory limit.
_USABLE_MEMORY_FRACTION = 0.9


@dataclass
class TilingPlan:
    grid: Grid
    header: dict[str, Any]
    """The contents of the checkpoint's plan file; docs/checkpoints.md lists the keys."""
    shared_options: dict[str, Any]
    """The options that override the user's in every tile."""
    fill_value: complex
    """The solution's value in a tile without any measurement."""


@dataclass(frozen=True)
class TilingConfig:
    """The options of `tiled` that determine the grid."""

    client: Client
    tile: Sizes
    overlap: Sizes
    device: str | None

    def create_plan(self, problem: TiledProblem, checkpoint: TileCheckpoint) -> TilingPlan:
        """Return the plan in `checkpoint` after verifying that it matches `problem`, or create and store a new one."""
        settings = serialise_settings(problem)
        if header := checkpoint.read_plan():
            return self._resume_plan(problem, checkpoint, header, settings)
        output_bytes = math.prod(problem.base_grid.output_shape) * problem.dtype.itemsize
        require_free_space(checkpoint.directory.parent, output_bytes, "storing the tiles")
        grid = self._apply_sizes(problem.base_grid, {})
        if self.tile is None:
            grid = self._fit_to_workers(problem, grid)
        statistics = scan_input(problem, grid, self.client)
        shared_options, notes = problem.resolve_shared_options(statistics.minimum) if grid.tile_count > 1 else ({}, [])
        header = {
            "tile": list(grid.tile),
            "overlap": list(grid.overlap),
            "settings": settings,
            "data": statistics.checksum,
            "denoiser": problem.denoiser_checksum,
            "priors": PRIOR_REVISION,
            "agreed": shared_options,
            "notes": list(get_note_texts(notes)),
            "cautions": list(get_caution_texts(notes)),
        }
        checkpoint.write_plan(header)
        return TilingPlan(grid, header, shared_options, problem.get_fill_value(statistics.mean))

    def _resume_plan(
        self, problem: TiledProblem, checkpoint: TileCheckpoint, header: dict[str, Any], settings: dict[str, str]
    ) -> TilingPlan:
        def require_equal(stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
            if names := [name for name in {*stored, *current} if stored.get(name) != current.get(name)]:
                raise CheckpointMismatchError.from_difference(checkpoint.directory, min(names))

        require_equal(fill_default_settings(header["settings"]), fill_default_settings(settings))
        # Older checkpoints have no checksum of the denoiser file.
        if "denoiser" in header:
            require_equal({"prior": header["denoiser"]}, {"prior": problem.denoiser_checksum})
        grid = self._apply_sizes(problem.base_grid, header)
        sizes = {"tile": list(grid.tile), "overlap": list(grid.overlap)}
        require_equal({name: header[name] for name in sizes}, sizes)
        statistics = scan_input(problem, grid, self.client)
        require_equal({"data": header["data"]}, {"data": statistics.checksum})
        shared_options = header["agreed"] | problem.upgrade_options(header)
        return TilingPlan(grid, header, shared_options, problem.get_fill_value(statistics.mean))

    def _apply_sizes(self, grid: Grid, header: Mapping[str, Any]) -> Grid:
        """Apply the user's tile size and overlap, or else those in the `header` of a checkpoint."""
        for name, sizes, minimum in ("overlap", self.overlap, 0), ("tile", self.tile, 1):
            if sizes is not None:
                grid = grid.with_sizes(name, _expand_sizes(sizes, name, minimum, grid))
            elif header:
                grid = grid.with_sizes(name, header[name])
        return grid

    def _fit_to_workers(self, problem: TiledProblem, grid: Grid) -> Grid:
        """Select the tile size from the number of worker threads and the memory of each."""
        workers = list_workers(self.client) if self.client else []
        limits = [worker["memory_limit"] / worker["nthreads"] for worker in workers if worker["memory_limit"]]
        memory_limit = min(limits, default=math.inf)
        bytes_per_pixel = problem.estimate_bytes_per_pixel()
        fixed_bytes = _LIBRARY_BYTES + (_TORCH_BYTES if self.device or problem.has_denoiser else 0)
        max_pixels = (_USABLE_MEMORY_FRACTION * memory_limit - fixed_bytes) / bytes_per_pixel
        grid = grid.fit_to_workers(max_pixels, count_worker_threads(self.client))
        if grid.max_problem_size > max_pixels:
            required_bytes = (grid.max_problem_size * bytes_per_pixel + fixed_bytes) / _USABLE_MEMORY_FRACTION
            raise ValueError(
                f"the smallest tile with its overlap needs about {required_bytes / 1e6:.0f} MB, but a worker has "
                f"{memory_limit / 1e6:.0f} MB per thread; raise the memory limit, or set the tile and the overlap"
            )
        return grid


def _expand_sizes(value: Any, name: str, minimum: int, grid: Grid) -> list[int]:
    """Return one size per axis, from a single size, one per divisible axis, or one per axis."""
    try:
        sizes = list(map(operator.index, np.ravel(value)))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, got {value!r}") from None
    divisible_axes = [index for index, axis in enumerate(grid.axes) if axis.is_divisible]
    if len(sizes) not in (1, len(divisible_axes), len(grid.axes)) or min(sizes, default=-1) < minimum:
        raise ValueError(
            f"{name} must be one integer of at least {minimum}, or one for each of {len(divisible_axes)} axes, "
            f"got {value}"
        )
    if len(sizes) == len(grid.axes):
        return sizes
    sizes_by_axis = dict(zip(divisible_axes, sizes * len(divisible_axes)))
    return [sizes_by_axis.get(index, 1) for index in range(len(grid.axes))]
