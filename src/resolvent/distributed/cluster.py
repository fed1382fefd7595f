"""Starting a Dask cluster on this machine, or connecting to an existing one."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from resolvent.backend.cpu.thread_pool import THREAD_COUNT
from resolvent.backend.dask_executor import Client, list_workers
from resolvent.backend.optional_dependencies import import_optional
from resolvent.backend.thread_environment import set_child_thread_count
from resolvent.backend.validation import as_shape

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_SECONDS = 10.0
# An idle worker with NumPy, SciPy and Numba loaded uses most of this.
_MIN_WORKER_BYTES = 300e6
_DASK_CONFIG = {
    # Dask opens an HTTP port even without a dashboard. It is bound to loopback and has no routes.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Dask cannot free a solver's arrays, so a paused worker would never resume.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    # Dask's MALLOC_TRIM_THRESHOLD_ would cause page faults for the arrays of every iteration.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def _silence_dask_logs() -> Iterator[None]:
    """Keep the scheduler, which runs in this process, from logging every connection to the user's log handlers."""
    logger = logging.getLogger("distributed")
    previous_propagate = logger.propagate
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = previous_propagate


def _resolve_worker_memory(memory_limit: str | float | None, workers: int) -> int:
    """Return the memory limit of one worker in bytes; by default an equal part of the machine's memory."""
    from dask.utils import parse_bytes
    from distributed.system import MEMORY_LIMIT

    if memory_limit is None:
        worker_bytes = MEMORY_LIMIT // workers
    else:
        try:
            worker_bytes = parse_bytes(memory_limit)
        except ValueError:
            raise ValueError(f"the memory limit must be a size such as 2GB, got {memory_limit!r}") from None
    if worker_bytes < _MIN_WORKER_BYTES:
        raise ValueError(
            f"each of {workers} workers would have {worker_bytes / 1e6:.3g} MB of memory, "
            f"but needs at least {_MIN_WORKER_BYTES / 1e6:.0f} MB"
        )
    return worker_bytes


@contextmanager
def local_cluster(
    workers: int, *, threads: int | None = None, memory_limit: str | float | None = None
) -> Iterator[Client]:
    """Start a Dask cluster on this machine for the duration of a `with` block.

    The processes listen only on the loopback interface, and accept only the client that is yielded. In a script, call
    this function under ``if __name__ == "__main__":``, because each worker imports the script.

    Parameters
    ----------
    workers : int
        Number of worker processes.
    threads : int, optional
        Number of threads for each worker's kernels. Default: the cores are divided evenly among the workers.
    memory_limit : str or float, optional
        Memory limit of each worker, in bytes or as text such as "2GB"; at least 300 MB. Default: the machine's memory
        is divided evenly among the workers.

    Yields
    ------
    distributed.Client
        The client, to pass as ``client=``.

    Examples
    --------
    >>> with local_cluster(2) as client:  # doctest: +SKIP
    ...     len(client.nthreads())
    2
    """
    distributed = import_optional("distributed", "dask")
    dask = import_optional("dask", "dask")
    import_optional("cryptography", "dask")
    (workers,) = as_shape(workers, "workers")
    (threads,) = as_shape(max(1, THREAD_COUNT // workers) if threads is None else threads, "threads")
    memory = _resolve_worker_memory(memory_limit, workers)
    with (
        dask.config.set(_DASK_CONFIG),
        _silence_dask_logs(),
        tempfile.TemporaryDirectory(prefix="resolvent-", ignore_cleanup_errors=True) as scratch_directory,
    ):
        with set_child_thread_count(threads) as environment:
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                processes=True,
                host=_LOOPBACK,
                # Dask executes whatever a connection sends, and every user of the machine can reach loopback.
                security=True,
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
                memory_limit=memory,
                env=environment,
                preload=["resolvent.distributed.worker"],
                local_directory=scratch_directory,
                silence_logs=logging.CRITICAL,
            )
        with cluster, distributed.Client(cluster, set_as_default=False, direct_to_workers=True) as client:
            yield client


@contextmanager
def _connect_scheduler(address: str) -> Iterator[Client]:
    import_optional("distributed", "dask")
    from resolvent.distributed.client import TimeoutClient

    try:
        client = TimeoutClient(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except TimeoutError as error:
        raise ConnectionError(
            f"no Dask scheduler answered at {address!r} within {_CONNECT_TIMEOUT_SECONDS:g} s"
        ) from error
    except (MemoryError, OverflowError) as error:
        # Dask reads the first bytes of any other protocol as the length of a message.
        raise ConnectionError(f"the service at {address!r} is not a Dask scheduler") from error
    except (OSError, ValueError, TypeError, AssertionError) as error:
        # Without keys for a tls:// address, Dask fails an assertion.
        cause = str(error) or "are its TLS keys in Dask's configuration?"
        raise ConnectionError(f"cannot reach a Dask scheduler at {address!r}: {cause}") from error
    with client:
        if not list_workers(client):
            logging.getLogger("resolvent").warning("The scheduler has no workers yet; the jobs will wait for them.")
        yield client


def connect_cluster(
    workers: int | None, scheduler: str | None, memory_limit: str | None
) -> AbstractContextManager[Client]:
    """Return a context manager that yields the client selected by the command-line options, or None for no cluster."""
    if workers is not None and scheduler is not None:
        raise ValueError("pass --workers or --scheduler, not both")
    if memory_limit is not None and workers is None:
        raise ValueError("--memory-limit applies to the processes that --workers starts, so it requires --workers")
    if scheduler is not None and not scheduler.strip():
        raise ValueError("--scheduler needs an address, such as tcp://HOST:8786")
    if workers is not None:
        return local_cluster(workers, memory_limit=memory_limit)
    return nullcontext() if scheduler is None else _connect_scheduler(scheduler)
