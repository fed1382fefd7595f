"""Compiled finite differences.

`x` has shape (row, position) and `field` has shape (component, row, position). The last component is the difference
within each row. `geometry[0]` holds each component's stride, in rows (in positions for the last component), and
`geometry[1]` holds the length of its axis.
"""

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_inline, jit_kernel


@jit_inline
def _find_next_row(row: int, stride: int, size: int, wrap: bool) -> int:
    """Return the row that follows `row`. Without `wrap`, the last row follows itself, so its difference is zero."""
    if (row // stride + 1) % size:
        return row + stride
    return row - (size - 1) * stride if wrap else row


@jit_inline
def _get_neighbour_spans(x: Array, row: int, component: int, geometry: Array, wrap: bool) -> tuple[int, Array, Array]:
    """Return `(split, head, tail)`: the successors of a row's first `split` entries, and of the remaining ones."""
    stride = geometry[0, component]
    size = geometry[1, component]
    length = x.shape[1]
    if component < geometry.shape[1] - 1:
        next_row = x[_find_next_row(row, stride, size, wrap)]
        return length, next_row, next_row
    split = length - stride
    return split, x[row, stride:], x[row, 0 if wrap else split :]


@jit_kernel
def compute_differences(
    start: int, stop: int, field: Array, x: Array, scales: Array, geometry: Array, wrap: bool
) -> None:
    for row in range(start, stop):
        for component in range(len(scales)):
            split, head, tail = _get_neighbour_spans(x, row, component, geometry, wrap)
            out = field[component, row]
            current = x[row]
            scale = scales[component]
            for i in range(split):
                out[i] = scale * (head[i] - current[i])
            for i in range(split, len(current)):
                out[i] = scale * (tail[i - split] - current[i])


@jit_kernel
def blend_differences(
    start: int,
    stop: int,
    field: Array,
    x: Array,
    scales: Array,
    geometry: Array,
    wrap: bool,
    a: float,
    b: float,
    other: Array,
) -> None:
    for row in range(start, stop):
        for component in range(len(scales)):
            split, head, tail = _get_neighbour_spans(x, row, component, geometry, wrap)
            out = field[component, row]
            other_row = other[component, row]
            current = x[row]
            scale = scales[component]
            for i in range(split):
                out[i] = a * out[i] + b * other_row[i] + scale * (head[i] - current[i])
            for i in range(split, len(current)):
                out[i] = a * out[i] + b * other_row[i] + scale * (tail[i - split] - current[i])


@jit_kernel
def compute_adjoint_differences(
    start: int, stop: int, field: Array, x: Array, scales: Array, geometry: Array, wrap: bool
) -> None:
    last = len(scales) - 1
    length = x.shape[1]
    for row in range(start, stop):
        out = x[row]
        flux = field[last, row]
        scale = scales[last]
        stride = geometry[0, last]
        split = length - stride
        inner = out[stride:]
        outflow = flux[stride:]
        for i in range(stride):
            out[i] = -scale * flux[i]
        for i in range(split):
            inner[i] = scale * (flux[i] - outflow[i])
        # Flux across the far edge re-enters at the start if `wrap` is set; otherwise it is cancelled.
        for i in range(stride):
            out[i if wrap else split + i] += scale * flux[split + i]
        for component in range(last):
            stride = geometry[0, component]
            size = geometry[1, component]
            scale = scales[component]
            position = row // stride % size
            previous_row = row - stride if position else row + (size - 1) * stride
            inflow = field[component, previous_row]
            outflow = field[component, row]
            inflow_scale = scale if wrap or position else scale - scale
            outflow_scale = scale if wrap or position < size - 1 else scale - scale
            for i in range(length):
                out[i] += inflow_scale * inflow[i] - outflow_scale * outflow[i]
