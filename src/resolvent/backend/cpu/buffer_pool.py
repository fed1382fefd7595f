"""Array allocation with reuse of large buffers. Page faults on fresh memory would take a third of every step's time."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import DTypeLike

from resolvent.backend.arrays import Shape

# glibc's malloc maps fresh pages for every block above its mmap threshold. Freeing a mapped block raises the threshold
# to that block's size, up to 32 MiB. Allocating and freeing one untouched block here therefore makes malloc reuse all
# smaller blocks, and only larger ones need the pool. With other allocators the allocation has no effect.
_MALLOC_THRESHOLD_BYTES = 2**25 - 2**16
np.empty(_MALLOC_THRESHOLD_BYTES, np.uint8)

# A buffer is allocated slightly larger than requested and serves somewhat smaller requests, so that an image, its
# half spectrum and a crop of it can reuse one another's buffers.
_OVERALLOCATION_FACTOR = 1.02
_MAX_OVERSIZE_FACTOR = 1.3
_CACHE_LINE_BYTES = 64

_free_buffers: ContextVar[list[np.ndarray] | None] = ContextVar("free_buffers", default=None)


@contextmanager
def use_buffer_pool() -> Iterator[None]:
    """Make `empty` and `empty_like` reuse large buffers inside the context. The buffers are freed on exit."""
    token = _free_buffers.set([])
    try:
        yield
    finally:
        _free_buffers.reset(token)


def empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Allocate like `np.empty`. Inside `use_buffer_pool`, a large buffer is reused once its last view is deleted."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    free_buffers = _free_buffers.get()
    if byte_count <= _MALLOC_THRESHOLD_BYTES or free_buffers is None:
        return np.empty(shape, dtype)
    max_byte_count = _MAX_OVERSIZE_FACTOR * byte_count
    index = next((i for i, buffer in enumerate(free_buffers) if byte_count <= len(buffer) <= max_byte_count), None)
    if index is None:
        free_buffers.clear()
        buffer = np.empty(int(_OVERALLOCATION_FACTOR * byte_count), np.uint8)
    else:
        buffer = free_buffers.pop(index)
    # An array made from a memoryview is the `base` of all its views, so it is finalised only after the last of them.
    buffer_view = np.frombuffer(buffer.data, dtype, math.prod(shape))
    weakref.finalize(buffer_view, _release_buffer, buffer)
    return buffer_view.reshape(shape)


def empty_like(x: np.ndarray) -> np.ndarray:
    """Allocate a C-contiguous array with the shape and dtype of `x`, as `empty` does."""
    return np.empty(x.shape, x.dtype) if x.nbytes <= _MALLOC_THRESHOLD_BYTES else empty(x.shape, x.dtype)


def _release_buffer(buffer: np.ndarray) -> None:
    if (free_buffers := _free_buffers.get()) is not None:
        free_buffers.append(buffer)


def allocate_aligned_zeros(shape: Shape, like: np.ndarray) -> np.ndarray:
    """Return zeros with the dtype of `like`, aligned to a cache line so that fewer vector loads span two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + _CACHE_LINE_BYTES, like.dtype)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // like.itemsize
    return buffer[offset : offset + size].reshape(shape)
