"""Exclusion of imported libraries from garbage collection. Their objects live until the process exits."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The collections at interpreter shutdown would take a fifth of the run time of a short command.
atexit.register(gc.freeze)


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the collector around a command's imports, and freeze the objects that they create."""
    module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count:
            gc.freeze()
        gc.enable()
