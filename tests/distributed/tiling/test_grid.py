"""The grid of tiles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resolvent.distributed.tiling.grid import Grid, TiledAxis


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 20), st.integers(0, 3), st.booleans(), st.integers(1, 3))
def test_blend_weights_sum_to_one(length, tile, overlap, padding, is_periodic, factor):
    axis = TiledAxis(length, min(tile, length), overlap, padding, is_periodic, length * factor)
    total = np.zeros(length * factor)
    for index in range(axis.tile_count):
        total[axis.get_stored_window(index)] += axis.compute_blend_weights(index)
        segments, window = axis.get_problem_segments(index)
        indices = np.concatenate([np.arange(length)[run] if isinstance(run, slice) else [-1] * run for run in segments])
        assert np.array_equal(
            indices.repeat(factor)[window], np.arange(length).repeat(factor)[axis.get_stored_window(index)]
        )
    assert total == pytest.approx(1)


def test_tiles_fit_the_memory_and_occupy_the_workers():
    huge = Grid(tuple(TiledAxis(n, n, 8, output_length=n) for n in (10**4, 10**4, 3000)))
    assert 5e5 < huge.fit_to_workers(1e6, 2).max_problem_size <= 1e6
    assert Grid((TiledAxis(900, 900, 24, output_length=900),) * 2).fit_to_workers(np.inf, 4).tile_count % 4 == 0
