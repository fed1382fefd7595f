"""Decorators that compile CPU kernels with Numba, and the test of which arrays the kernels accept.

A kernel may call only helpers defined in its own file, because Numba's disk cache does not detect changes in other
files. It must not take a function as an argument, because such a kernel is never cached.
"""

import logging
import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import event

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.numba_compat import NO_REFCOUNT_OPTIONS

# Below this number of entries NumPy is about as fast as a kernel, and small problems avoid the compilation delay.
MIN_KERNEL_SIZE = 2**10

# These are all fast-math flags except the two that assume that no value is NaN or infinite.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp", "nsz", "afn"}}


class _CompilationNotice(event.Listener):
    """Reports the first kernel compilation, to the application's log if it has one and to standard error otherwise."""

    is_reported = False
    cache_hint = "later runs load them from disk"

    def on_start(self, compile_event: event.Event) -> None:
        if self.is_reported or not str(compile_event.data["dispatcher"].py_func.__module__).startswith("resolvent."):
            return
        self.is_reported = True
        logger = logging.getLogger("resolvent")
        message = f"Compiling kernels for this machine; {self.cache_hint}."
        # Worker processes only log the message, since all of them would print it.
        if logger.hasHandlers() or multiprocessing.parent_process():
            logger.info(message)
        else:
            print(message, file=sys.stderr)

    def on_end(self, compile_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationNotice())


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, and cache the machine code on disk if a cache directory is writable."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        _CompilationNotice.cache_hint = "to cache them for later runs, set NUMBA_CACHE_DIR to a writable directory"
        return numba.njit(**_OPTIONS)(function)


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that is inlined into the kernels that call it."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def jit_inline_no_refcount(function: Callable[..., Any]) -> Any:
    """Compile an inlined helper that allocates no array, without reference counting.

    For a tuple of arrays, reference counting would take longer than the helper's arithmetic.
    """
    return numba.njit(forceinline=True, **NO_REFCOUNT_OPTIONS, **_OPTIONS)(function)


def jit_inline_scalar(function: Callable[..., Any]) -> Any:
    """Compile like `jit_inline_no_refcount`, but without reassociation, so that sums are not vectorised.

    For sums of a few entries, vector gather instructions are slower than scalar loads.
    """
    return numba.njit(forceinline=True, **NO_REFCOUNT_OPTIONS, **_OPTIONS | {"fastmath": {"contract"}})(function)


def is_kernel_compatible(first: Array, *others: Array) -> bool:
    """Return whether all arguments are real, C-contiguous NumPy arrays of one dtype, and `first` is large enough."""
    if type(first) is not np.ndarray or first.size < MIN_KERNEL_SIZE or first.dtype.kind != "f":
        return False
    for x in others:
        if type(x) is not np.ndarray or x.dtype != first.dtype or not x.flags.c_contiguous:
            return False
    return first.flags.c_contiguous
