"""Sharded operators."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse

import resolvent as rv
from resolvent.distributed import Sharded, shard


def compute_relative_error(x, reference):
    return np.linalg.norm(x - reference) / np.linalg.norm(reference)


@pytest.fixture
def scan(photograph):
    A = rv.Radon((40, 40), np.arange(25) * np.pi / 25)
    return A, A(photograph[:120:3, :120:3].astype(float))


@pytest.fixture
def regression_data(rng):
    X = rng.normal(size=(90, 40)) + np.arange(40) % 3
    X[:, 5] += 1e6
    return X, X[:, :4] @ [1.0, -2, 3, 1] + 0.2 * rng.normal(size=90)


def test_sharded_views_give_the_same_solution(client, scan):
    A, y = scan
    local, remote = (
        rv.solve(rv.SquaredL2(y) @ B + 0.5 * rv.TV(), tol=1e-2) for B in (A, shard(A.with_shape((40, 40)), client))
    )
    assert compute_relative_error(remote.x, local.x) < 1e-6
    assert remote.guarantee == local.guarantee
    assert "Sharded(Radon(25 views x 40 bins) in 2 blocks)" in remote.explain()


def test_sharded_coils_give_the_same_solution(client, photograph, rng):
    A = rv.Sense(rng.normal(size=(3, 32, 40)) + 1j, rng.random((32, 1)) < 0.5)
    y = A(photograph[::4, ::4].astype(complex))
    local, remote = (rv.solve(rv.SquaredL2(y) @ B + 0.5 * rv.TV(), tol=0.03) for B in (A, shard(A, client)))
    assert compute_relative_error(remote.x, local.x) < 1e-6


def test_sharded_samples_give_the_same_solution(client, regression_data):
    X = regression_data[0][:, 6:]
    y = regression_data[1]
    local, remote = (rv.solve(rv.SquaredL2(y) @ B + 20 * rv.L1()) for B in (X, shard(X, client)))
    assert compute_relative_error(remote.x, local.x) < 1e-6
    assert remote.gap < 1e-6
    assert remote.method == "newton"


def test_solve_survives_worker_loss(client, scan, kill_worker):
    A, y = scan

    def kill_worker_at_step_5(snapshot):
        if snapshot.iteration == 5:
            kill_worker()

    remote = rv.solve(rv.SquaredL2(y) @ shard(A, client) + 0.5 * rv.TV(), tol=1e-2, callback=kill_worker_at_step_5)
    assert compute_relative_error(remote.x, rv.solve(rv.SquaredL2(y) @ A + 0.5 * rv.TV(), tol=1e-2).x) < 1e-6


def test_blocks_from_loaders_and_dask_arrays(client, regression_data, tmp_path, rng):
    import dask.array

    X = regression_data[0][:, 6:]
    x = rng.normal(size=34)
    r = rng.normal(size=90)
    np.save(tmp_path / "rows.npy", X[50:])
    loaded = Sharded([scipy.sparse.csr_array(X[:50]), partial(np.load, tmp_path / "rows.npy")], client)
    for A in loaded, shard(dask.array.from_array(X, (40, 20)), client), shard(X, client, blocks=11):
        assert A(x) == pytest.approx(X @ x)
        assert A.H(r) == pytest.approx(X.T @ r)
        assert A.normal(x) == pytest.approx(X.T @ X @ x)
    assert np.linalg.norm(X, 2) <= loaded.norm() <= 1.03 * np.linalg.norm(X, 2)


def test_user_blocks_are_validated_and_declared(client):
    valid_block = rv.Operator(np.cumsum, lambda y: np.cumsum(y[::-1])[::-1], 5, 5)
    assert Sharded([valid_block, np.eye(5)], client).basis == "declared"
    for blocks, message in [
        ([rv.Operator(np.cumsum, np.cumsum, 5, 5)], "not adjoint"),
        ([np.eye(5), np.eye(4)], "same input shape"),
        ([np.full((2, 2), np.nan)], "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            Sharded(blocks, client)
    with pytest.raises(TypeError, match="blocks of your own"):
        shard(rv.Gradient((4, 4)), client)
    with pytest.raises(TypeError, match="real rows"):
        rv.learn.Lasso().fit(Sharded([valid_block], client), np.ones(5))
