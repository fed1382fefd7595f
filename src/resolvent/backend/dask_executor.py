"""Running independent jobs in this process or on the workers of a Dask client."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from itertools import islice
from operator import call, itemgetter
from typing import Any

from resolvent.backend.optional_dependencies import import_optional

type Client = Any
"""A `distributed.Client`, or None to run in this process."""
type Job = Callable[..., Any]

_PENDING_JOBS_PER_THREAD = 2
_RECOUNT_INTERVAL_SECONDS = 1


def list_workers(client: Client) -> list[dict[str, Any]]:
    """Return the scheduler's record of every worker, including `address`, `name`, `nthreads` and `memory_limit`."""
    if not isinstance(client, import_optional("distributed", "dask").Client):
        raise TypeError(f"client must be a distributed.Client, not {type(client).__name__}")
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [worker | {"address": address} for address, worker in workers.items()]


def count_worker_threads(client: Client) -> int:
    """Return the number of jobs that can run concurrently."""
    return 1 if client is None else max(1, sum(worker["nthreads"] for worker in list_workers(client)))


def submit_job(client: Client, job: Job, *futures: Any, preferred_worker: str | None = None) -> Any:
    """Return the future of `job(*futures)`.

    The scheduler stores `job` together with the data bound to it, so it can rerun the job if a worker is lost.
    """
    placement = {} if preferred_worker is None else {"workers": [preferred_worker], "allow_other_workers": True}
    with warnings.catch_warnings():
        # The warning recommends scattering, but scattered data is lost with the worker that stores it.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(call, job, *futures, pure=False, **placement)


def _return_value(value: object) -> object:
    return value


def broadcast_value(client: Client, value: object) -> Any:
    """Return a future of `value`, which workers then copy from one another instead of receiving it with every job."""
    return submit_job(client, partial(_return_value, value))


@contextmanager
def translate_cluster_errors() -> Iterator[None]:
    """Convert Dask's exceptions for killed workers and cancelled futures to built-in exceptions."""
    from distributed import KilledWorker

    try:
        yield
    except KilledWorker as error:
        raise ChildProcessError("every worker that ran this job died, most likely at its memory limit") from error
    except CancelledError as error:
        raise ConnectionError("the cluster was closed or lost before all jobs completed") from error


def _get_result(future: Any) -> Any:
    with translate_cluster_errors():
        return future.result()


def iterate_completed(client: Client, jobs: Iterable[Job], *shared: object) -> Iterator[tuple[int, Callable[[], Any]]]:
    """Yield `(index, get_result)` in order of completion; `get_result()` returns `job(*shared)` or raises its error.

    `jobs` is consumed only as workers become idle, so the data of all jobs need not be in memory at once.
    """
    if client is None:
        yield from ((index, partial(job, *shared)) for index, job in enumerate(jobs))
        return
    max_pending = _PENDING_JOBS_PER_THREAD * count_worker_threads(client)
    last_count_time = time.monotonic()
    unsubmitted = enumerate(jobs)
    pending_indices: dict[Any, int] = {}
    completed = import_optional("distributed", "dask").as_completed(loop=client.loop)
    shared_futures = [broadcast_value(client, value) for value in shared]
    # Dask would queue all initial jobs on the worker that stores the shared data, and take a second to rebalance them.
    addresses = [worker["address"] for worker in list_workers(client)] if shared else []
    initial_workers = iter(addresses * _PENDING_JOBS_PER_THREAD)
    try:
        while True:
            for index, job in islice(unsubmitted, max(max_pending - len(pending_indices), 0)):
                future = submit_job(client, job, *shared_futures, preferred_worker=next(initial_workers, None))
                pending_indices[future] = index
                completed.add(future)
            if not pending_indices:
                return
            future = next(completed)
            yield pending_indices.pop(future), partial(_get_result, future)
            if time.monotonic() > last_count_time + _RECOUNT_INTERVAL_SECONDS:
                # Workers may have joined the cluster.
                max_pending = _PENDING_JOBS_PER_THREAD * count_worker_threads(client)
                last_count_time = time.monotonic()
    finally:
        if pending_indices and client.status == "running":
            client.cancel(list(pending_indices))


def iterate_results(client: Client, jobs: Iterable[Job], *shared: object) -> Iterator[tuple[int, Any]]:
    """Yield `(index, job(*shared))` in order of completion. The first error cancels the remaining jobs."""
    if client is None:
        # Unlike a generator expression, `map` releases a job and its data before it fetches the next job.
        return enumerate(map(lambda job: job(*shared), jobs))  # noqa: C417
    return ((index, get_result()) for index, get_result in iterate_completed(client, jobs, *shared))


def run_jobs(client: Client, jobs: Iterable[Job], *shared: object) -> list[Any]:
    """Return `job(*shared)` for every job, in the order of `jobs`."""
    return [result for _, result in sorted(iterate_results(client, jobs, *shared), key=itemgetter(0))]
