"""The checkpoint of a tiled run: a directory with the plan and the finished tiles, from which the output is blended."""

import itertools
import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from resolvent.backend.arrays import Window
from resolvent.distributed.tiling.grid import Grid, TiledAxis, TileIndex
from resolvent.io.atomic import write_atomically
from resolvent.io.images.image import wrap_read_errors
from resolvent.io.records import read_record, write_record

_FORMAT = "resolvent.tiles.checkpoint"
_VERSION = 1


class CheckpointMismatchError(ValueError):
    """The checkpoint belongs to a different problem; `name` is the first option that differs, or "data"."""

    @classmethod
    def from_difference(cls, directory: Path, name: str) -> "CheckpointMismatchError":
        return cls(
            f"the checkpoint {directory} differs in `{name}` from this run; "
            "delete it or pass a different checkpoint path"
        )


@dataclass(frozen=True)
class TileMetrics:
    """The summary of one tile's solve. The field names are the keys of the stored JSON file."""

    lowest: float
    highest: float
    """With `lowest`, the range of the real part of the tile's solution."""
    converged: bool = True
    iterations: int = 0
    residual: float = 0.0
    method: str = ""
    """Empty for a tile without any measurement."""
    kind: Any = "none"
    basis: Any = "proved"
    outcome: str = ""
    cautions: tuple[str, ...] = ()


def _to_relative_window(window: Window, outer: Window) -> Window:
    """Return `window` as indices into the array that covers `outer`."""
    return tuple(slice(part.start - origin.start, part.stop - origin.start) for part, origin in zip(window, outer))


@dataclass(frozen=True)
class TileCheckpoint:
    directory: Path

    @property
    def _plan_path(self) -> Path:
        return self.directory / "plan.npz"

    def _get_tile_path(self, index: TileIndex, suffix: str) -> Path:
        return self.directory / f"tile-{'-'.join(map(str, index))}{suffix}"

    def read_plan(self) -> dict[str, Any] | None:
        """Return the stored plan, or None if the directory can take a new checkpoint."""
        if self._plan_path.exists():
            return read_record(self._plan_path, _FORMAT, _VERSION)[0]
        directory = self.directory
        if directory.is_file() or not directory.parent.is_dir() or (directory.is_dir() and any(directory.iterdir())):
            raise ValueError(
                f"the checkpoint {directory} must be an empty directory, or a new path in an existing directory"
            )
        return None

    def write_plan(self, plan: dict[str, Any]) -> None:
        self.directory.mkdir(exist_ok=True)
        write_record(self._plan_path, _FORMAT, _VERSION, plan, {})

    def read_metrics(self, index: TileIndex) -> TileMetrics | None:
        """Return the metrics of a tile, or None if the tile is not stored."""
        path = self._get_tile_path(index, ".json")
        if not (path.exists() and self._get_tile_path(index, ".npy").exists()):
            return None
        with wrap_read_errors(path, "part of a checkpoint"):
            return TileMetrics(**json.loads(path.read_bytes()))

    def write_tile(self, index: TileIndex, x: np.ndarray, metrics: TileMetrics) -> None:
        """Store a tile. The metrics file is renamed last, so its presence marks the tile as finished."""
        if not self._plan_path.exists():
            raise ValueError(f"{self.directory} does not exist; on a cluster, every worker must see it at that path")
        encoded_metrics = json.dumps(asdict(metrics), default=float).encode()
        write_atomically(
            {
                self._get_tile_path(index, ".npy"): lambda file: np.save(file, x, allow_pickle=False),
                self._get_tile_path(index, ".json"): lambda file: file.write(encoded_metrics),
            }
        )

    def open_tile(self, index: TileIndex) -> np.ndarray:
        """Return the stored window of a tile's solution, memory-mapped."""
        path = self._get_tile_path(index, ".npy")
        with wrap_read_errors(path, "part of a checkpoint"):
            return np.lib.format.open_memmap(path, mode="r")

    def blend_tile(self, grid: Grid, index: TileIndex) -> tuple[np.ndarray, float]:
        """Return the core of a tile blended with its neighbours, and the largest RMS difference from one."""
        core = grid.get_core_window(index)
        tile = self.open_tile(index)[_to_relative_window(core, grid.get_stored_window(index))]
        blended = np.array(tile)
        seam = 0.0
        for neighbour in itertools.product(*map(TiledAxis.get_contributing_indices, grid.axes, index)):
            if neighbour == index:
                continue
            stored = grid.get_stored_window(neighbour)
            intersection = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(core, stored))
            tile_window = _to_relative_window(intersection, core)
            neighbour_window = _to_relative_window(intersection, stored)
            difference = self.open_tile(neighbour)[neighbour_window] - tile[tile_window]
            weights = [
                axis.compute_blend_weights(position)[part]
                for axis, position, part in zip(grid.axes, neighbour, neighbour_window)
            ]
            blended[tile_window] += reduce(np.multiply.outer, weights) * difference
            is_face_neighbour = sum(a != b for a, b in zip(neighbour, index)) == 1
            if is_face_neighbour:
                seam = max(seam, math.sqrt(np.mean(np.square(abs(difference), dtype=float))))
        return blended, seam

    def remove_files(self) -> None:
        """Delete the files of this run, and the directory if it is then empty."""
        for pattern in "tile-*.json", "tile-*.npy", ".*.part":
            for path in list(self.directory.glob(pattern)):
                path.unlink(missing_ok=True)
        self._plan_path.unlink(missing_ok=True)
        with suppress(OSError):
            self.directory.rmdir()
