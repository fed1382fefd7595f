"""The scan geometry and the slice loop that projection and back-projection share."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from resolvent.backend.arrays import Shape
from resolvent.backend.cpu.thread_pool import THREAD_COUNT, run_parallel, split_range

PlaneMap = Callable[[np.ndarray, np.ndarray, int], None]
"""A function of `(out, plane, work)` that writes its result to `out`. With `work` 0, it uses one thread."""


class ScanGeometry(Protocol):
    """The attributes of a `Projector` that define its rays."""

    input_shape: Shape
    output_shape: Shape
    angles: np.ndarray
    detectors: int
    center: float
    pitch: float
    inverse_source_distance: float

    @property
    def offsets(self) -> np.ndarray: ...


def apply_per_plane(apply: PlaneMap, x: np.ndarray, shape: Shape, work: int) -> np.ndarray:
    """Apply `apply` to each 2-D plane of `x`, and return an array of `shape`. `work` is the cost of one plane.

    The threads divide the planes if that balances their load, and otherwise the work within each plane.
    """
    out = np.zeros(shape, x.dtype)
    targets = out.reshape(-1, *shape[-2:])
    sources = x.reshape(-1, *x.shape[-2:])
    splits_planes = len(sources) >= 4 * THREAD_COUNT or not len(sources) % THREAD_COUNT

    def process_planes(start: int, stop: int) -> None:
        for index in range(start, stop):
            apply(targets[index], sources[index], 0 if splits_planes else work)

    run_parallel(process_planes, split_range(len(sources), len(sources) * work * splits_planes))
    return out
