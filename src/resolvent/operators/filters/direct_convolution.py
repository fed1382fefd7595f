"""Correlation by direct summation, which is faster than the FFT for up to a few hundred taps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from resolvent.backend.arrays import Array, Shape
from resolvent.backend.cpu.buffer_pool import empty
from resolvent.backend.cpu.jit import MIN_KERNEL_SIZE, jit_inline_no_refcount, jit_kernel
from resolvent.backend.cpu.numba_compat import alloca_once_value, for_range, has_cpu_feature
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.vectors import view_as_real

# Direct summation is faster than the FFT while the tap count times the item size in bytes is at most this value.
_MAX_TAP_BYTES = 1200
# The ring buffer grows with the kernel's extent, even if few taps are non-zero.
_MAX_KERNEL_SIZE = 2**14
# A band of _BAND_ROWS output rows is accumulated in registers, _RUN_BYTES of each row at a time.
_BAND_ROWS = 2
_RUN_BYTES = 256 if has_cpu_feature("avx512f") else 128
# Rows are processed in strips of this many entries, so that their inputs stay in cache.
_STRIP_WIDTH = 2048


@intrinsic
def _sum_run(_: Any, out: Any, row_stride: Any, source: Any, starts: Any, taps: Any) -> tuple:
    """Compute ``out[r * row_stride + k] = Σₜ taps[t, r] * source[starts[t] + k]`` with explicit vector instructions.

    k covers `_RUN_BYTES` bytes, and r covers `_BAND_ROWS` rows, which are stored from the last to the first. LLVM's
    auto-vectorised loops would reload and store the sums every few taps, and reload the source for each row.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
        item_size = out.dtype.bitwidth // 8
        zero = ir.IntType(32)(0)
        vector_type = ir.VectorType(context.get_value_type(out.dtype), _RUN_BYTES // item_size)
        index_type = arguments[1].type
        out_array, source_array, starts_array, taps_array = (
            context.make_array(signature.args[position])(context, builder, arguments[position])
            for position in (0, 2, 3, 4)
        )

        def get_vector_pointer(array: Any, index: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [index]), vector_type.as_pointer())

        sums = [alloca_once_value(builder, vector_type(None)) for _ in range(_BAND_ROWS)]
        with for_range(builder, starts_array.nitems) as loop:
            values = builder.load(
                get_vector_pointer(source_array, builder.load(builder.gep(starts_array.data, [loop.index]))),
                align=item_size,
            )
            tap_pointer = builder.gep(taps_array.data, [builder.mul(loop.index, index_type(_BAND_ROWS))])
            for row, total in enumerate(sums):
                tap = builder.insert_element(
                    vector_type(None), builder.load(builder.gep(tap_pointer, [index_type(row)])), zero
                )
                tap = builder.shuffle_vector(tap, tap, ir.VectorType(zero.type, vector_type.count)(None))
                term = builder.fmul(tap, values, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for row, total in reversed(list(enumerate(sums))):
            builder.store(
                builder.load(total),
                get_vector_pointer(out_array, builder.mul(arguments[1], index_type(row))),
                align=item_size,
            )

    return types.void(out, types.intp, source, starts, taps), generate_code


@jit_inline_no_refcount
def _load_padded_row(line: Array, row: Array, start: int, edge_sources: Array, left_margin: int) -> None:
    """Fill `line` with the entries of the padded `row`, from index `start` on.

    The padding begins with `left_margin` entries. `edge_sources` holds the index in `row` of each padding entry, or -1
    for zero.
    """
    left = min(max(left_margin - start, 0), len(line))
    right = min(max(left_margin + len(row) - start, 0), len(line))
    for k in range(left, right):
        line[np.uintp(k)] = row[np.uintp(k + start - left_margin)]
    for edge in range(left + len(line) - right):
        k = edge if edge < left else edge + right - left
        source = edge_sources[start + k - (0 if edge < left else len(row))]
        line[k] = row[source] if source >= 0 else 0


@jit_inline_no_refcount
def _sum_rows(sums: Array, row_stride: int, count: int, ring: Array, starts: Array, taps: Array) -> None:
    """Compute `count` outputs for each row of a band, or only for its first row if `row_stride` is 0.

    A remainder that does not fill the vector registers is computed in scratch space at the end of `ring`.
    """
    run_length = _RUN_BYTES // sums.itemsize
    vectorised_count = count - count % run_length
    tail = ring[len(ring) - _BAND_ROWS * run_length :]
    for k in range(0, vectorised_count, run_length):
        _sum_run(sums[k:], row_stride, ring[k:], starts, taps)
    if vectorised_count < count:
        _sum_run(tail, run_length, ring[vectorised_count:], starts, taps)
        for row in range(_BAND_ROWS if row_stride else 1):
            for k in range(count - vectorised_count):
                sums[np.uintp(row * row_stride + vectorised_count + k)] = tail[np.uintp(row * run_length + k)]


@jit_inline_no_refcount
def _sweep_bands(
    start: int, stop: int, out: Array, x: Array, sizes: tuple, padding: tuple, terms: tuple, workspace: tuple
) -> None:
    """Run jobs `start` to `stop`, keeping the padded input rows in a ring buffer that consecutive jobs reuse."""
    planes, height, width, depth, ring_rows, halo = sizes
    sources, edge_sources, left_margin = padding
    tap_offsets, taps = terms
    ring, starts, stride = workspace
    bands = -(-height // _BAND_ROWS)
    strip_start = start // (planes * bands) * _STRIP_WIDTH
    i = start // bands % planes
    j = start % bands * _BAND_ROWS
    ring_offset = 0
    for job in range(start, stop):
        count = min(_STRIP_WIDTH, width - strip_start)
        for p in range(depth):
            for q in range(ring_rows - _BAND_ROWS if j and job > start else 0, ring_rows):
                ring_row = q + ring_offset - ring_rows if q + ring_offset >= ring_rows else q + ring_offset
                slot = (p * ring_rows + ring_row) * stride
                plane = sources[i + p]
                row = sources[planes + depth - 1 + j + q]
                line = ring[slot : slot + count + halo]
                if plane < 0 or row < 0:
                    for k in range(len(line)):
                        line[k] = 0
                else:
                    _load_padded_row(line, x[plane, row], strip_start, edge_sources, left_margin)
        for t in range(len(taps)):
            q = tap_offsets[t, 1] + ring_offset
            ring_row = q - ring_rows if q >= ring_rows else q
            starts[t] = (tap_offsets[t, 0] * ring_rows + ring_row) * stride + tap_offsets[t, 2]
        _sum_rows(
            out[(i * height + j) * width + strip_start :], width if j + 1 < height else 0, count, ring, starts, taps
        )
        j += _BAND_ROWS
        ring_offset = ring_offset + _BAND_ROWS - (ring_rows if ring_offset + _BAND_ROWS >= ring_rows else 0)
        if j >= height:
            strip_start, i, j = (strip_start + _STRIP_WIDTH, 0, 0) if i + 1 == planes else (strip_start, i + 1, 0)


@jit_kernel
def _correlate_bands(start: int, stop: int, out: Array, x: Array, table: Array, taps: Array) -> None:
    """Compute ``out[i, j + r, k] = Σₜ taps[t, r] * padded[i + p₀, j + p₁, k + p₂]``.

    A job is one (strip of k, plane i, band of j). Passing one array is faster than passing several, so `table`
    concatenates: eight sizes; the offset p of each tap; the source plane and the source row in `x` of each padded plane
    and row; and the source column of each padding column. A source of -1 means zeros.
    """
    sizes = (table[0], table[1], table[2], table[3], table[4], table[5])
    run_length = _RUN_BYTES // x.itemsize
    left_margin = table[6]
    source_count = table[7]
    offsets_end = 8 + 3 * len(taps)
    padding = (table[offsets_end:], table[offsets_end + source_count :], left_margin)
    terms = (table[8:offsets_end].reshape(len(taps), 3), taps)
    stride = (min(sizes[2], _STRIP_WIDTH) + sizes[5] + 2 * run_length) // 16 * 16
    ring = np.zeros(sizes[3] * sizes[4] * stride + _BAND_ROWS * run_length, x.dtype)
    starts = np.empty(len(taps), np.intp)
    _sweep_bands(start, stop, out, x, sizes, padding, terms, (ring, starts, stride))


class _Plan(NamedTuple):
    """The arguments of `_correlate_bands` for one dtype."""

    shape: Shape
    """The input shape as (plane, row, column), counted in real numbers."""
    job_count: int
    work: int
    table: np.ndarray
    taps: np.ndarray


class Correlation:
    """The valid correlation of real `weights` with an array that is padded by `margins` in the `np.pad` mode `mode`."""

    def __init__(self, weights: np.ndarray, shape: Shape, margins: Sequence[tuple[int, int]], mode: str) -> None:
        self._weights = weights
        self._shape = shape
        self._margins = margins
        self._mode = mode
        self._output_shape = tuple(n + sum(pair) - k + 1 for n, pair, k in zip(shape, margins, weights.shape))
        self._plans: dict[np.dtype, _Plan] = {}

    @staticmethod
    def supports_input(x: Array) -> bool:
        """Return whether `x` is a NumPy array that is large enough for the compiled kernel."""
        return type(x) is np.ndarray and x.size >= MIN_KERNEL_SIZE

    @staticmethod
    def supports_kernel(weights: np.ndarray, double: bool) -> bool:
        """Return whether direct summation is possible and faster than the FFT for `weights`."""
        has_few_taps = int(np.count_nonzero(weights)) * (8 if double else 4) <= _MAX_TAP_BYTES
        return (
            weights.dtype.kind == "f"
            and has_few_taps
            and _find_last_mixed_axis(weights) <= 2
            and weights.size <= _MAX_KERNEL_SIZE
        )

    def _get_source_indices(self, axis: int) -> np.ndarray:
        """Return the input index of each padded position along `axis`, or -1 for a zero."""
        pad_options: dict[str, Any] = {"constant_values": -1} if self._mode == "constant" else {}
        return np.pad(np.arange(self._shape[axis]), self._margins[axis], self._mode, **pad_options)  # type: ignore[call-overload]

    def _create_plan(self, dtype: np.dtype) -> _Plan:
        # Axes after the last filtered one, such as a colour axis, are interleaved with it as lanes, unless they are
        # long enough to form a row themselves.
        last_axis = _find_last_mixed_axis(self._weights)
        last_axis += last_axis < 2 and math.prod(self._shape[last_axis + 1 :]) >= 64
        lanes = math.prod(self._shape[last_axis + 1 :]) * (2 if dtype.kind == "c" else 1)
        leading_ones = (1,) * (2 - last_axis)
        shapes = [
            (*leading_ones, *shape[:last_axis], shape[last_axis] * lanes) for shape in (self._output_shape, self._shape)
        ]
        left_margin, _ = self._margins[last_axis]
        columns = self._get_source_indices(last_axis)[:, None]
        columns = np.delete(columns, slice(left_margin, left_margin + self._shape[last_axis]), 0)
        edge_sources = np.where(columns < 0, -1, columns * lanes + np.arange(lanes)).ravel()
        weights = self._weights.reshape(leading_ones + self._weights.shape[: last_axis + 1])
        taps = np.stack([np.pad(weights, [(0, 0), (r, _BAND_ROWS - 1 - r), (0, 0)]) for r in range(_BAND_ROWS)], -1)
        depth, ring_rows, kernel_width, _ = taps.shape
        is_nonzero = taps.any(-1)
        planes, rows, width = shapes[0]
        sources = np.concatenate(
            [np.zeros(2 - last_axis, int), *map(self._get_source_indices, range(last_axis)), np.full(_BAND_ROWS, -1)]
        )
        sizes = planes, rows, width, depth, ring_rows, (kernel_width - 1) * lanes, left_margin * lanes, len(sources)
        table = np.concatenate([sizes, (np.argwhere(is_nonzero) * [1, 1, lanes]).ravel(), sources, edge_sources])
        taps = taps[is_nonzero].astype(dtype.char.lower())
        job_count = planes * -(-rows // _BAND_ROWS) * -(-width // _STRIP_WIDTH)
        work = planes * rows * width * (16 + len(taps)) * taps.itemsize // 64
        return _Plan(shapes[1], job_count, work, table, taps)

    def __call__(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if (plan := self._plans.get(x.dtype)) is None:
            plan = self._plans[x.dtype] = self._create_plan(x.dtype)
        out = empty(self._output_shape, x.dtype) if out is None else out
        x = x if x.flags.carray else x.copy()
        target, source = (out, x) if x.dtype.kind == "f" else (view_as_real(out), view_as_real(x))
        ranges = split_range(plan.job_count, plan.work)
        run_parallel(_correlate_bands, ranges, target.ravel(), source.reshape(plan.shape), plan.table, plan.taps)
        return out


def _find_last_mixed_axis(weights: np.ndarray) -> int:
    return max((axis for axis, size in enumerate(weights.shape) if size > 1), default=0)
