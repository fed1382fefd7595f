"""Limiting BLAS to one thread, for products that are small or already parallelised by the package's thread pool."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()


@functools.cache
def _get_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def use_single_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread inside the context.

    The limit is process-wide, so only the first of several concurrent callers sets and restores it.
    """
    with contextlib.ExitStack() as stack:
        if _lock.acquire(blocking=False):
            stack.callback(_lock.release)
            stack.enter_context(_get_blas_controller().limit(limits=1))
        yield
