"""A compiled two-band filter bank.

Arrays have shape (outer, length, inner), and the filters run along the middle axis. For each output position i,
``out[targets[band, i]] = Σₜ taps[band, t] * x[sources[i + offsets[t]]]``. The taps are real, so complex numbers are
processed as pairs of real numbers.
"""

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_inline, jit_kernel

# Number of taps that one pass accumulates.
GROUP = 4


@jit_inline
def _sum_taps(low: Array, high: Array, source: Array, starts: Array, taps: Array) -> None:
    low[:] = 0
    high[:] = 0
    for t in range(0, len(starts), GROUP):
        # Tuples are kept in registers, where the outputs cannot alias them.
        s = starts[t], starts[t + 1], starts[t + 2], starts[t + 3]
        g = taps[0, t], taps[0, t + 1], taps[0, t + 2], taps[0, t + 3]
        h = taps[1, t], taps[1, t + 1], taps[1, t + 2], taps[1, t + 3]
        for i in range(len(low)):
            low_sum = low[i]
            high_sum = high[i]
            for member in range(GROUP):
                value = source[np.uintp(s[member] + i)]
                low_sum += g[member] * value
                high_sum += h[member] * value
            low[i] = low_sum
            high[i] = high_sum


@jit_kernel
def filter_rows(start: int, stop: int, out: Array, x: Array, bank: tuple) -> None:
    """Filter an array with a long inner axis, along which the sums are vectorised. A job is one (outer, i)."""
    sources, offsets, taps, targets = bank
    out = out.view(taps.dtype)
    x = x.view(taps.dtype)
    _, length, inner_size = x.shape
    flat = x.ravel()
    starts = np.empty_like(offsets)
    for job in range(start, stop):
        block, i = divmod(job, targets.shape[1])
        for t in range(len(offsets)):
            starts[t] = (block * length + sources[i + offsets[t]]) * inner_size
        _sum_taps(out[block, targets[0, i]], out[block, targets[1, i]], flat, starts, taps)


@jit_kernel
def filter_lines(start: int, stop: int, out: Array, x: Array, bank: tuple) -> None:
    """Filter an array with a short inner axis, by first gathering each line into a contiguous buffer."""
    sources, offsets, taps, targets = bank
    inner_size = x.shape[2]
    line = np.empty(len(sources), x.dtype)
    sums = np.empty((2, targets.shape[1]), x.dtype)
    real_sums = sums.view(taps.dtype)
    real_line = line.view(taps.dtype)
    starts = offsets * (x.itemsize // taps.itemsize)
    for block in range(start, stop):
        input_block = x[block].ravel()
        output_block = out[block].ravel()
        for lane in range(inner_size):
            for j in range(len(line)):
                line[j] = input_block[np.uintp(sources[j] * inner_size + lane)]
            _sum_taps(real_sums[0], real_sums[1], real_line, starts, taps)
            for band in range(2):
                for i in range(sums.shape[1]):
                    output_block[np.uintp(targets[band, i] * inner_size + lane)] = sums[band, i]
