"""A task on part of its data. On-disk arrays are sent to a worker as paths, and read there."""

import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resolvent.backend.arrays import Shape, Window
from resolvent.backend.validation import as_float
from resolvent.distributed.tiling.grid import Segments, get_total_length
from resolvent.fixedpoint.loop import suppress_convergence_warning
from resolvent.imaging.priors import is_denoiser
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import TaskSpec
from resolvent.imaging.task import solve_task
from resolvent.io.images.chunked_input import Volume
from resolvent.io.images.image import require_file
from resolvent.operators.diagonal import as_boolean_mask


def compute_denoiser_checksum(prior: Any) -> int | None:
    """Return the CRC-32 of the denoiser file that `prior` names, or None for any other prior."""
    if not (isinstance(prior, str | Path) and Path(prior).suffix and is_denoiser(prior)):
        return None
    require_file(Path(prior))
    return zlib.crc32(Path(prior).read_bytes())


def _locate_segments(segments: Segments) -> list[tuple[slice, slice]]:
    """Return the (destination, source) slices of the data segments; the destination indexes their concatenation."""
    return [
        (slice(get_total_length(segments[:index]), get_total_length(segments[: index + 1])), segment)
        for index, segment in enumerate(segments)
        if isinstance(segment, slice)
    ]


class ArraySlices(NamedTuple):
    """Parts of an array, with their windows in an array of shape `shape`. The parts of a `Volume` are not yet read."""

    shape: Shape
    parts: list[tuple[Window, Any]]

    @classmethod
    def from_segments(cls, array: Any, segments_by_axis: Sequence[Segments]) -> "ArraySlices":
        parts = []
        for slice_pairs in itertools.product(*map(_locate_segments, segments_by_axis)):
            destination, source = zip(*slice_pairs)
            part = array[source]
            parts.append((destination, part if isinstance(array, Volume | np.ndarray) else np.asarray(part)))
        return cls(tuple(map(get_total_length, segments_by_axis)), parts)

    def read_array(self, fill_value: float) -> np.ndarray:
        """Assemble the parts as floats, with `fill_value` between them."""
        arrays = [as_float(np.asanyarray(part), "the image") for _, part in self.parts]
        if arrays[0].shape == self.shape:
            return np.require(arrays[0], requirements=["C", "W"])
        assembled = np.full(self.shape, fill_value, arrays[0].dtype)
        for (destination, _), array in zip(self.parts, arrays):
            assembled[destination] = array
        return assembled


@dataclass(frozen=True)
class TileTask:
    """The task on one part of the data, in a form that is cheap to send to a worker."""

    spec: TaskSpec
    """Its measurements are `ArraySlices`, and its options omit `auxiliary_arrays`."""
    auxiliary_arrays: dict[str, ArraySlices]
    """The array options that are cut together with the measurements."""
    denoiser_checksum: int | None
    """The checksum of the denoiser file at the start of the run."""

    def read_arrays(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the measurements, with NaN where `known` is False, and the other auxiliary arrays."""
        y = self.spec.y.read_array(math.nan)
        arrays = {name: slices.read_array(0.0) for name, slices in self.auxiliary_arrays.items()}
        if (known := arrays.pop("known", None)) is not None:
            if known.ndim != y.ndim:
                known = np.expand_dims(known, self.spec.options["channel_axis"])
            y = np.where(as_boolean_mask(known), y, np.nan)
        return y, arrays

    def load_spec(self) -> TaskSpec:
        """Read the data, and return the spec of this part as an ordinary task."""
        y, arrays = self.read_arrays()
        return replace(self.spec, y=y).with_options(**arrays)

    def solve(self, loaded_spec: TaskSpec) -> Restoration:
        """Solve the spec from `load_spec`, and verify that the denoiser file has not changed."""
        with suppress_convergence_warning():
            result = solve_task(loaded_spec)
        prior = self.spec.options.get("prior")
        if self.denoiser_checksum not in (None, compute_denoiser_checksum(prior)):
            raise ValueError(f"the denoiser file {prior} changed during the run, so the tiles would be inconsistent")
        return result
