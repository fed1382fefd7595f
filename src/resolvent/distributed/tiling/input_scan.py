"""The validation and the fingerprint of a tiled problem, computed before any tile is solved."""

import math
import re
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from resolvent.backend.arrays import is_tensor, to_numpy
from resolvent.backend.dask_executor import Client, run_jobs
from resolvent.distributed.tiling.grid import Grid
from resolvent.distributed.tiling.tile_task import TileTask
from resolvent.distributed.tiling.tiled_problem import TiledProblem
from resolvent.imaging.measurements import as_measurements

# These options do not affect a converged tile, so they may change when a run is resumed.
_IGNORED_OPTIONS = "max_iter", "progress"
# A checkpoint may omit these options if they have their default values.
_DEFAULT_SETTINGS = {"prior": "tv", "loss": "gaussian"}
# A larger array option is stored as its shape and checksum.
_MAX_LISTED_ENTRIES = 8


class InputStatistics(NamedTuple):
    """Statistics of the measurements that are not missing. The checksum also covers the auxiliary arrays."""

    checksum: int
    minimum: float
    total: Any
    measurement_count: int

    @property
    def mean(self) -> complex:
        return self.total / self.measurement_count


def _compute_checksum(*arrays: np.ndarray) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def _scan_tile(task: TileTask) -> InputStatistics:
    y, arrays = task.read_arrays()
    checksum = _compute_checksum(y, *(arrays[name] for name in sorted(arrays)))
    if (is_missing := np.isnan(y)).any():
        y = y[~is_missing]
    if y.size:
        as_measurements(y)
    return InputStatistics(checksum, float(y.real.min(initial=math.inf)), y.sum(dtype=np.result_type(y, float)), y.size)


def scan_input(problem: TiledProblem, grid: Grid, client: Client) -> InputStatistics:
    """Read all measurements once, tile by tile, to validate them and compute their statistics."""

    def create_job(index: tuple[int, ...]) -> partial[InputStatistics]:
        segments = [[axis.get_data_window(position)] for axis, position in zip(grid.axes, index)]
        return partial(_scan_tile, problem.create_tile_task(segments, {}))

    checksums, minima, totals, counts = zip(*run_jobs(client, map(create_job, grid.list_indices())))
    if not sum(counts):
        raise ValueError("the image has no measurement: it is all NaN, or known is False everywhere")
    return InputStatistics(_compute_checksum(np.array(checksums, "<u4")), min(minima), sum(totals), sum(counts))


def _serialise_option(value: Any) -> str:
    """Return a text that identifies `value` across processes. Checkpoints store it, so its form must not change."""
    if hasattr(value, "state_dict"):
        return str(_compute_checksum(*map(to_numpy, value.state_dict().values())))
    if is_tensor(value) or isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
        array = np.asarray(to_numpy(value), "<f8")
        return str(array.tolist()) if array.size <= _MAX_LISTED_ENTRIES else f"{array.shape} {_compute_checksum(array)}"
    return value if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value))


def serialise_settings(problem: TiledProblem) -> dict[str, str]:
    """Return everything, apart from the data, that must match between a checkpoint and the run that resumes it."""
    settings = {
        name: value for name, value in problem.options.items() if value is not None and name not in _IGNORED_OPTIONS
    }
    settings |= {"task": problem.spec.name, "shape": problem.shape}
    return {name: _serialise_option(value) for name, value in settings.items()}


def fill_default_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Return serialised `settings` in a form in which an omitted option equals its default value."""
    return {**_DEFAULT_SETTINGS, **settings}
