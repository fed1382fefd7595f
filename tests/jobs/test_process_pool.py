import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from operator import call

import pytest

from resolvent.jobs.process_pool import prefetch_map

POWERS = [partial(pow, 2, exponent) for exponent in range(30)]
EXPECTED_POWERS = [2**exponent for exponent in range(30)]


@pytest.fixture(autouse=True)
def redirect_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_results_are_in_order_and_an_exception_gives_none(tmp_path):
    results = list(prefetch_map(call, [*POWERS, partial(int, "x"), POWERS[3]], 2))
    assert results == [*EXPECTED_POWERS, None, 8]
    assert not list(tmp_path.iterdir())


def test_worker_death_gives_none_for_the_remaining_items():
    results = list(prefetch_map(call, [*POWERS, *[partial(os._exit, 1)] * 6, *POWERS], 2))
    assert len(results) == 66
    assert results[:10] == EXPECTED_POWERS[:10]
    assert all(result in (None, expected) for result, expected in zip(results, EXPECTED_POWERS))
    assert results[30:] == [None] * 36


def test_failure_to_start_gives_none_for_all_items(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert list(prefetch_map(call, POWERS, 2)) == [None] * 30


def test_closing_kills_the_workers_immediately(tmp_path):
    other_children = set(multiprocessing.active_children())
    with closing(prefetch_map(call, [partial(os.getenv, "OMP_NUM_THREADS"), partial(time.sleep, 10**4)], 1)) as results:
        assert next(results) == "1"
        workers = set(multiprocessing.active_children()) - other_children
    assert workers
    assert not any(worker.is_alive() for worker in workers)
    assert not list(tmp_path.iterdir())


def test_only_the_workers_ignore_sigint():
    handler = signal.getsignal(signal.SIGINT)
    assert list(prefetch_map(signal.getsignal, [signal.SIGINT], 1)) == [signal.SIG_IGN]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("exit_statement", ["results.close()", "os._exit(0)"])
def test_no_worker_outlives_a_parent_that_exits_during_large_results(tmp_path, exit_statement):
    script = (
        "import os; from resolvent.jobs.process_pool import prefetch_map\n"
        f"results = prefetch_map(bytes, [10**6] * 100, 2); print(len(next(results)), flush=True); {exit_statement}"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    # The workers inherit stdout, so this returns only after all of them have exited.
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120, env=environment)
    assert process.stdout.split() == [b"1000000"]
    assert process.returncode == 0
