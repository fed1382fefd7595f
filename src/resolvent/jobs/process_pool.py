"""Prefetching of a loop's results in worker processes.

The workers have no side effects on the outputs, so they can be killed at any time. The caller computes any result that
they fail to deliver, and reports any error itself.
"""

import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from resolvent.backend.thread_environment import set_child_thread_count

# The number of results per worker that may be computed before the caller consumes them.
_PREFETCH_DEPTH = 8


def prefetch_map(function: Callable[[Any], Any], items: Sequence[Any], worker_count: int) -> Generator[Any]:
    """Yield `function(item)` for each item in order, computed by `worker_count` processes. Call it in the main thread.

    The result is None where `function` raised an exception. If a worker dies or cannot be started, all remaining
    results are None. Closing the generator kills the workers.
    """
    yielded_count = 0
    # ProcessPoolExecutor raises NotImplementedError on a system without semaphores.
    with (
        suppress(BrokenProcessPool, OSError, NotImplementedError),
        closing(_map_in_processes(function, items, worker_count)) as results,
    ):
        for result in results:
            yield result
            yielded_count += 1
    yield from itertools.repeat(None, len(items) - yielded_count)


def _map_in_processes(function: Callable[[Any], Any], items: Sequence[Any], worker_count: int) -> Generator[Any]:
    # Results are passed in files. If a worker is killed while it sends a large result through the executor's pipe, the
    # executor waits forever for the rest of the message.
    with tempfile.TemporaryDirectory(prefix="resolvent-", ignore_cleanup_errors=True) as directory:
        paths = [Path(directory, str(index)) for index in range(len(items))]
        other_children = set(multiprocessing.active_children())
        workers = set()
        context = multiprocessing.get_context("spawn")
        executor = ProcessPoolExecutor(worker_count, context, _initialise_worker, (directory,))
        try:
            # `map` starts the workers, which inherit these settings. Ctrl-C is sent to the entire process group, but
            # only the caller should handle it.
            with _ignore_sigint(), set_child_thread_count(1):
                successes = executor.map(
                    partial(_try_store_result, function), items, paths, buffersize=_PREFETCH_DEPTH * worker_count
                )
                workers = set(multiprocessing.active_children()) - other_children
            for path, is_stored in zip(paths, successes):
                result = pickle.loads(path.read_bytes()) if is_stored else None
                path.unlink(missing_ok=True)
                yield result
        finally:
            executor.kill_workers()
            # A worker that has not exited yet could still write into the directory.
            for worker in workers:
                worker.join()


@contextmanager
def _ignore_sigint() -> Iterator[None]:
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _initialise_worker(directory: str) -> None:
    # The caller repeats a failed item and reports the error, so the worker's stderr would only duplicate it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    threading.Thread(target=_exit_with_parent, args=(directory,), daemon=True).start()


def _exit_with_parent(directory: str) -> None:
    """Clean up and exit if the parent is killed. The executor's workers would otherwise wait for work forever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


def _try_store_result(function: Callable[[Any], Any], item: Any, path: Path) -> bool:
    """Pickle `function(item)` to `path`, and return whether that succeeded."""
    try:
        path.write_bytes(pickle.dumps(function(item)))
    except Exception:
        return False
    return True
