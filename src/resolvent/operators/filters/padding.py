"""Padding as a linear operator."""

import operator
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, Shape, Window, copy, embed_in_zeros, is_tensor
from resolvent.backend.constant import DeviceCachedArray
from resolvent.operators.linear import LinearOperator


class Extension(LinearOperator):
    """Embeds x at `window` in an array of shape `domain`, padded by reflection if `reflect` and otherwise by zeros."""

    def __init__(self, domain: Shape, window: Window, reflect: bool) -> None:
        self.input_shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in window)
        self.output_shape = domain
        self._window = window
        self._reflect = reflect
        self.gram_scale = None if reflect else 1.0

    @cached_property
    def _source_indices(self) -> list[DeviceCachedArray]:
        """For each axis, the input index that each output index repeats."""
        return [
            DeviceCachedArray(
                np.pad(
                    np.arange(axis_slice.stop - axis_slice.start),
                    (axis_slice.start, size - axis_slice.stop),
                    "symmetric",
                )
            )
            for axis_slice, size in zip(self._window, self.output_shape)
        ]

    def _forward(self, x: Array) -> Array:
        if not self._reflect:
            return embed_in_zeros(x, self.output_shape, self._window)
        for axis, source in enumerate(self._source_indices):
            x = x.index_select(axis, source.to_match(x)) if is_tensor(x) else x.take(source.host, axis)
        return x

    @cached_property
    def _reflections(self) -> list[tuple[int, Window, Window, bool]]:
        """For each block of padding: its axis, its window, the window that it repeats, and whether it is mirrored."""
        reflections = []
        for axis, (axis_slice, size) in enumerate(zip(self._window, self.output_shape)):
            length = axis_slice.stop - axis_slice.start
            leading = self._window[:axis]
            # Copy number `copy_index` of x starts at `origin`. Odd copies are mirrored.
            for copy_index in filter(None, range(-axis_slice.start // length, -(-(size - axis_slice.start) // length))):
                origin = axis_slice.start + copy_index * length
                first = max(origin, 0) - origin
                last = min(origin + length, size) - origin
                margin = slice(origin + first, origin + last)
                first, last = (length - last, length - first) if copy_index % 2 else (first, last)
                source_window = slice(axis_slice.start + first, axis_slice.start + last)
                reflections.append((axis, (*leading, margin), (*leading, source_window), copy_index % 2 == 1))
        return reflections

    def fold_margins(self, y: Array) -> Array:
        """Apply the adjoint in place, by adding the margins of `y` to their sources, and return a view of `y`."""
        for axis, margin, source_window, is_mirrored in self._reflections if self._reflect else ():
            values = y[margin]
            if is_mirrored:
                values = values.flip(axis) if is_tensor(y) else values[(slice(None),) * axis + (slice(None, None, -1),)]
            # `y[source_window] += values` would also copy the sum onto itself.
            operator.iadd(y[source_window], values)
        return y[self._window]

    def _adjoint(self, y: Array) -> Array:
        return self.fold_margins(copy(y)) + 0 if self._reflect else y[self._window]

    def count_copies(self) -> np.ndarray:
        """Return how often each input entry appears in the output, which is the diagonal of ``E* E``."""
        return self._adjoint(self._forward(np.ones(self.input_shape)))
