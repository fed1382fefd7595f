"""Random test inputs and the assertion helper that all law checks use."""

from collections.abc import Iterator

import numpy as np

from resolvent.backend.arrays import Array, Shape, sample_normal_like
from resolvent.backend.validation import as_shape

_SCALES = 0.1, 1.0, 10.0
_GROUPS_PER_SCALE = 2


def assert_law(holds: bool, message: str) -> None:
    """Raise AssertionError unless `holds`. Unlike an `assert` statement, this also runs under `python -O`."""
    if not holds:
        raise AssertionError(message)


def sample_arrays(shape: Shape | int | None, like: Array, seed: int, count: int) -> Iterator[list[Array]]:
    """Yield groups of `count` normally distributed arrays of the type of `like`, at several scales."""
    if shape is None:
        raise ValueError("this function takes any shape: pass shape=")
    generator = np.random.default_rng(seed)
    like = np.zeros(1) if like is None else like
    for scale in _SCALES * _GROUPS_PER_SCALE:
        yield [scale * sample_normal_like(as_shape(shape), like, generator) for _ in range(count)]
