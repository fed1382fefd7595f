"""The thread pool that runs kernels and transforms.

Kernels are serial and release the GIL; the pool splits their index range into chunks. Numba's threading layers are not
used: its OpenMP layer terminates forked children and busy-waits against other libraries' pools, and its workqueue layer
aborts when two threads launch kernels concurrently. `ThreadPoolExecutor` is not used either, because the calling thread
must be able to run queued jobs and to set the workers' CPU affinity.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import Any

# Waking a thread takes about as long as a memory-bound pass over this many elements.
GRAIN_SIZE = 2**17


def _get_thread_count() -> int:
    for variable in ("RESOLVENT_NUM_THREADS", "OMP_NUM_THREADS"):
        if os.environ.get(variable, "").isdecimal():
            return max(1, int(os.environ[variable]))
    if hasattr(os, "process_cpu_count"):
        return os.process_cpu_count() or 1
    # Python 3.12 has no `process_cpu_count`.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


THREAD_COUNT = _get_thread_count()
if sys.platform == "linux":
    # The `os` module does not wrap this function. `PyDLL` calls it without releasing the GIL.
    _get_current_cpu = ctypes.PyDLL(None).sched_getcpu


class _ThreadPool:
    """Up to `THREAD_COUNT - 1` daemon threads, started on demand. The calling thread is the remaining worker."""

    def __init__(self) -> None:
        self.reset_workers()

    def reset_workers(self) -> None:
        """Discard all workers and queued jobs. A forked child must do this, since it inherits no threads."""
        self._jobs: SimpleQueue = SimpleQueue()
        self._workers: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._excluded_cpu = -1

    def submit_jobs(self, jobs: list[tuple]) -> None:
        """Queue `jobs`, which are argument tuples of `_run_job`."""
        with self._lock:
            while len(self._workers) < min(len(jobs), THREAD_COUNT - 1):
                self._workers.append(threading.Thread(target=self._run_worker, name="resolvent", daemon=True))
                self._workers[-1].start()
                self._excluded_cpu = -1
            if sys.platform == "linux":
                self._exclude_cpu_from_affinity(_get_current_cpu())
        for job in jobs:
            self._jobs.put(job)

    def _exclude_cpu_from_affinity(self, cpu: int) -> None:
        """Prevent the workers from running on `cpu`, the calling thread's core.

        Linux tends to schedule a woken thread on the core of the thread that woke it, where it would wait until the
        caller has finished its own chunk. Only the pool's threads are affected.
        """
        if cpu != self._excluded_cpu:
            self._excluded_cpu = cpu
            with contextlib.suppress(OSError):
                for worker in self._workers:
                    os.sched_setaffinity(worker.native_id or 0, os.sched_getaffinity(0) - {cpu})

    def run_pending_jobs(self) -> None:
        """Run in the calling thread all jobs that no worker has started, as happens when their cores are busy."""
        with contextlib.suppress(Empty):
            while True:
                _run_job(*self._jobs.get_nowait())

    def _run_worker(self) -> None:
        while True:
            # The job is not bound to a variable, so an idle worker holds no reference to the last job's arrays.
            _run_job(*self._jobs.get())


def _run_job(task: Callable[..., Any], arguments: tuple, index: int, completed: SimpleQueue) -> None:
    """Call `task(*arguments)` and put `(index, result, error)` on the queue `completed`."""
    try:
        completed.put((index, task(*arguments), None))
    except BaseException as error:
        completed.put((index, None, error))


def _reset_after_fork() -> None:
    _pool.reset_workers()
    # PyTorch's OpenMP runtime would deadlock waiting for threads that exist only in the parent.
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


_pool = _ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def split_range(count: int, work: int) -> list[tuple[int, int]]:
    """Split `range(count)` into `(start, stop)` chunks, one per thread that `work`, a count of elements, justifies."""
    if work < 4 * GRAIN_SIZE:
        return [(0, count)]
    chunk_count = min(THREAD_COUNT, count, work // (2 * GRAIN_SIZE))
    # The first chunk is the caller's. It is longer by the workers' wake-up time, so that the caller need not block.
    extra = min(count * GRAIN_SIZE // work, count - chunk_count) if chunk_count > 1 else 0
    stops = (extra + (count - extra) * chunk // chunk_count for chunk in range(1, chunk_count + 1))
    return list(pairwise([0, *stops]))


def run_parallel(task: Callable[..., Any], chunks: list[tuple[int, int]], *arguments: Any) -> list[Any]:
    """Run `task(start, stop, *arguments)` on all `chunks` concurrently, and return the results in order."""
    if len(chunks) == 1:
        return [task(*chunks[0], *arguments)]
    completed: SimpleQueue = SimpleQueue()
    _pool.submit_jobs([(task, (*chunk, *arguments), index, completed) for index, chunk in enumerate(chunks) if index])
    results = [task(*chunks[0], *arguments)] * len(chunks)
    _pool.run_pending_jobs()
    for _ in chunks[1:]:
        index, results[index], error = completed.get()
        if error is not None:
            raise error
    return results


def run_elementwise(task: Callable[..., Any], first: Any, *others: Any) -> list[Any]:
    """Run `task(start, stop, first, *others)` in parallel, as one memory-bound pass over the flat array `first`."""
    if (size := len(first)) < 4 * GRAIN_SIZE:
        return [task(0, size, first, *others)]
    return run_parallel(task, split_range(size, size), first, *others)
