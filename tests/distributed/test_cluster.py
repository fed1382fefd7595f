"""Local clusters, connections to a scheduler, and independent jobs."""

import os
import socket
import socketserver
import threading
import traceback
from functools import partial

import distributed
import numpy as np
import psutil
import pytest

import resolvent as rv
from resolvent.backend.dask_executor import iterate_completed, run_jobs
from resolvent.distributed.cluster import connect_cluster


def test_local_cluster_listens_only_on_loopback(client):
    workers = set(client.run(os.getpid).values())
    assert len(workers - {os.getpid()}) == 2
    processes = [psutil.Process(), *map(psutil.Process, workers)]
    listening = [item.laddr for process in processes for item in process.net_connections() if item.status == "LISTEN"]
    assert len(listening) >= 3
    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert set(client.run(os.getenv, "RESOLVENT_NUM_THREADS").values()) == {"1"}
    assert "RESOLVENT_NUM_THREADS" not in os.environ
    assert "MALLOC_TRIM_THRESHOLD_" not in os.environ


def test_local_cluster_accepts_only_its_own_client(client, monkeypatch):
    monkeypatch.setattr("resolvent.distributed.cluster._CONNECT_TIMEOUT_SECONDS", 0.3)
    assert client.security.require_encryption
    assert all(address.startswith("tls://") for address in (client.scheduler.address, *client.nthreads()))
    for address in client.scheduler.address, client.scheduler.address.replace("tls", "tcp"):
        with pytest.raises(ConnectionError, match=address), connect_cluster(None, address, None):
            pass


def test_jobs_are_submitted_as_workers_become_free(client):
    submitted = []
    jobs = (submitted.append(power) or partial(pow, 2, power) for power in range(12))
    for finished_count, (number, outcome) in enumerate(iterate_completed(client, jobs)):
        assert outcome() == 2**number
        assert len(submitted) <= finished_count + 4
    assert run_jobs(client, [partial(np.add, 1), partial(np.multiply, 3)], 5) == [6, 15]


@pytest.mark.parametrize(
    ("options", "message"),
    [((2, "", None), "not both"), ((None, None, "1GB"), "--workers"), ((None, " ", None), "address")],
)
def test_contradictory_options_are_rejected_before_connecting(options, message):
    with pytest.raises(ValueError, match=message):
        connect_cluster(*options)


@pytest.mark.parametrize(
    ("workers", "limit", "message"), [(0, None, "workers"), (2, "invalid", "size"), (2, "9MB", "300")]
)
def test_invalid_cluster_is_not_started(workers, limit, message):
    with pytest.raises(ValueError, match=message), rv.distributed.local_cluster(workers, memory_limit=limit):
        pass


@pytest.mark.parametrize(("scheme", "accepts"), [("tcp", False), ("tcp", True), ("tls", True)])
def test_absent_or_silent_scheduler_raises_and_closes_the_client(monkeypatch, scheme, accepts):
    monkeypatch.setattr("resolvent.distributed.cluster._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if accepts:
            silent.listen()
        address = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
        # The error's traceback keeps the client from the garbage collector.
        with pytest.raises(ConnectionError, match=address) as failure, connect_cluster(None, address, None):
            pass
    frames = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(failure.value.__cause__.__traceback__)]
    assert {item.status for item in frames if isinstance(item, distributed.Client)} == {"closed"}


def test_other_protocol_on_the_port_raises():
    class HttpHandler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            while self.request.recv(1024):
                pass

    with socketserver.TCPServer(("127.0.0.1", 0), HttpHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        address = f"tcp://127.0.0.1:{server.server_address[1]}"
        with pytest.raises(ConnectionError, match="not a Dask scheduler"), connect_cluster(None, address, None):
            pass


def test_remote_folds_give_the_same_model_and_warnings(client, rng):
    X = rng.normal(size=(60, 80))
    y = X[:, :3].sum(1) + 0.3 * rng.normal(size=60)
    local, remote = (
        rv.learn.ElasticNetCV(l1_ratio=[0.5, 1], alphas=8).fit(X, y, client=item) for item in (None, client)
    )
    assert remote.mse_path_ == pytest.approx(local.mse_path_)
    assert remote.coef_ == pytest.approx(local.coef_)
    with pytest.warns(rv.ConvergenceWarning):
        rv.learn.LassoCV(alphas=[1.0, 1e-3], max_iter=1).fit(X, y, client=client)
    with pytest.raises(TypeError, match="Client"):
        rv.learn.LassoCV().fit(X, y, client="a cluster")


@pytest.mark.parametrize("sequential", [True, False])
def test_remote_layers_give_the_same_network(client, sequential):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 20), torch.nn.ReLU(), torch.nn.Linear(20, 12), torch.nn.ReLU())
    batches = torch.randn(128, 8).split(64)
    method = rv.nn.Recipe(sequential=sequential, reweightings=2)
    local, remote = (rv.nn.sparsify(model, batches, 0.7, method=method, client=item) for item in (None, client))
    for local_parameter, remote_parameter in zip(local.parameters(), remote.parameters()):
        assert torch.allclose(local_parameter, remote_parameter, atol=1e-4)
