"""Environment variables that limit the thread count of child processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_THREAD_VARIABLES = "RESOLVENT_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"


@contextmanager
def set_child_thread_count(thread_count: int) -> Iterator[dict[str, str]]:
    """Set the thread-count variables in `os.environ` inside the context, and yield them as a dict.

    A child process must inherit them: its BLAS reads them on loading, before any initialiser could run.
    """
    variables = dict.fromkeys(_THREAD_VARIABLES, str(thread_count))
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield variables
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)
