import numpy as np
import pytest

import resolvent as rv
from resolvent.backend.cpu import buffer_pool


@pytest.fixture(autouse=True)
def lower_pool_threshold(monkeypatch):
    monkeypatch.setattr(buffer_pool, "_MALLOC_THRESHOLD_BYTES", 100)


def test_buffer_is_reused_only_after_last_view_is_deleted():
    with buffer_pool.use_buffer_pool():
        first = buffer_pool.empty((20, 30), np.float32)
        address = first.ctypes.data
        view = first[3:].T.view(np.int32)[0]
        del first
        second = buffer_pool.empty((20, 30), np.float32)
        assert not np.shares_memory(second, view)
        del view
        assert buffer_pool.empty((300,), np.complex64).ctypes.data == address


def test_pool_does_not_change_results_or_snapshots(rng, monkeypatch):
    def collect_iterates():
        snapshots = []
        result = rv.deblur(
            y, rv.gaussian_psf(1.0), weight=0.02, tol=1e-3, callback=lambda snapshot: snapshots.append(snapshot.x)
        )
        return [result.x, *snapshots, *result.state.arrays]

    y = rng.random((40, 50))
    pooled = collect_iterates()
    monkeypatch.undo()
    assert all(map(np.array_equal, pooled, collect_iterates()))
