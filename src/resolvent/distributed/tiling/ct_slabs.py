"""Division of a CT problem into slabs of slices."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from resolvent.backend.arrays import Shape
from resolvent.distributed.tiling.grid import Grid, TiledAxis, to_segments
from resolvent.distributed.tiling.tiled_problem import WEIGHT_SAMPLE_SIZE, TiledProblem
from resolvent.fixedpoint.notes import Note, NoteKind, select_notes
from resolvent.imaging.ct.geometry import ScanGeometry
from resolvent.imaging.ct.model import CTModel
from resolvent.imaging.spec import TaskSpec
from resolvent.imaging.task import prepare_problem

# Counts of slices.
_SLAB_OVERLAP = 3
_MAX_GEOMETRY_SLICES = 16
_WEIGHT_SLICE_RADIUS = 2


class SlabProblem(TiledProblem):
    """CT, divided into slabs of slices that share their centre of rotation and their margin."""

    _auxiliary_names = ("background", "flat", "dark")

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        if len(self.shape) not in (2, 3) or self._channel_axis is not None:
            raise ValueError(
                "tiled CT takes (slice, angle, detector) without channels, "
                f"got shape {self.shape} and channel_axis={self._channel_axis}"
            )

    def _match_axes(self, name: str, shape: Shape) -> list[int | None]:
        has_slices = len(self.shape) == 3 and len(shape) > 1
        if has_slices and shape[0] != self.shape[0]:
            raise ValueError(f"{name} has shape {shape}, which does not fit {self.shape[0]} slices")
        return [0 if has_slices else None, *[None] * (len(shape) - 1)]

    @cached_property
    def base_grid(self) -> Grid:
        size = ScanGeometry.from_options(self.options, self.shape).resolve_size(self.options.get("size"))
        plane_axes = [TiledAxis(length, length, output_length=size, is_divisible=False) for length in self.shape[-2:]]
        if len(self.shape) == 2:
            return Grid(tuple(plane_axes))
        slice_count = self.shape[0]
        overlap = _SLAB_OVERLAP if 0 in self._spacing else 0
        return Grid((TiledAxis(slice_count, slice_count, overlap, output_length=slice_count), *plane_axes))

    def estimate_bytes_per_pixel(self) -> int:
        # The solver also holds arrays of the sinogram's size, and a wide object needs margins.
        sinogram_ratio = math.prod(self.shape[-2:]) / self.base_grid.output_shape[-1] ** 2
        return round(super().estimate_bytes_per_pixel() * max(1.5, sinogram_ratio))

    def get_fill_value(self, data_mean: complex) -> complex:
        return 0.0

    def resolve_shared_options(self, data_minimum: float) -> tuple[dict[str, Any], list[Note]]:
        """Estimate the geometry on evenly spaced slices, and the weight around the one of them with the most energy."""
        slice_count = self.shape[0]
        full_plane = [[slice(0, length)] for length in self.shape[1:]]
        sample_count = min(slice_count, _MAX_GEOMETRY_SLICES, max(3, 2 * WEIGHT_SAMPLE_SIZE // self.shape[-1] ** 2))
        indices = ((np.arange(sample_count) + 0.5) * slice_count / sample_count).astype(int)
        sample = self.create_tile_task([to_segments(indices), *full_plane], {"loss": "gaussian"})
        prepared = prepare_problem(sample.load_spec())
        model = prepared.problem.model
        assert isinstance(model, CTModel)
        geometry = {"center": prepared.task_input.result_fields["center"], "margin": model.margin}
        notes = select_notes(prepared.notes, NoteKind.CENTER_OF_ROTATION, NoteKind.MARGIN)

        strongest = int(indices[np.square(prepared.problem.y).sum(axis=(1, 2)).argmax()])
        window = slice(max(strongest - _WEIGHT_SLICE_RADIUS, 0), min(strongest + _WEIGHT_SLICE_RADIUS + 1, slice_count))
        parameters, parameter_notes = self._select_shared_parameters([[window], *full_plane], geometry)
        return geometry | parameters, notes + parameter_notes
