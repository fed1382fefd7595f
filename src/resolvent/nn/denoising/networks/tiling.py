"""Tile-by-tile application of a local map, with the same result as on the full image."""

from collections.abc import Callable
from itertools import pairwise, product
from typing import NamedTuple

from torch import Tensor

# On a CPU, the feature maps of a tile of this side length fit in the cache.
_CPU_TILE_SIDE = 176
_ACCELERATOR_TILE_SIDE = 2048


class _TileSpan(NamedTuple):
    """The extent of a tile along one axis."""

    source: slice
    """The part of the image that is read, including the halo."""
    interior: slice
    """The part of the tile that remains without the halo."""
    destination: slice
    """The position of `interior` in the image."""


def downsample_slice(span: slice, stride: int) -> slice:
    """Return the slice that covers `span` on a grid that is `stride` times coarser."""
    return slice(span.start // stride, -(-span.stop // stride))


def _split_axis(length: int, halo: int, tile_side: int) -> list[_TileSpan]:
    tile_count = -(-length // tile_side)
    # Tiles start at even indices, so that networks that work at half resolution use one grid in all tiles.
    edges = [2 * (length * index // (2 * tile_count)) for index in range(tile_count)] + [length]
    even_halo = halo + halo % 2
    spans = []
    for low, high in pairwise(edges):
        start = max(low - even_halo, 0)
        source = slice(start, min(high + even_halo, length))
        spans.append(_TileSpan(source, slice(low - start, high - start), slice(low, high)))
    return spans


def apply_tiled(apply: Callable[[Tensor, slice, slice], Tensor], x: Tensor, halo: int, stride: int = 1) -> Tensor:
    """Evaluate `apply(tile, rows, columns)` on tiles of the last two axes of `x`, and assemble the outputs.

    An output entry may depend only on input entries at most `halo` pixels away. The output has one entry for every
    `stride` input entries along each axis.
    """
    tile_side = max(_CPU_TILE_SIDE if x.device.type == "cpu" else _ACCELERATOR_TILE_SIDE, 16 * halo)
    tiles = list(product(*(_split_axis(length, halo, tile_side) for length in x.shape[-2:])))
    output = None
    for rows, columns in tiles:
        tile_output = apply(x[..., rows.source, columns.source], rows.source, columns.source)
        if len(tiles) == 1:
            return tile_output
        if output is None:
            size = (-(-length // stride) for length in x.shape[-2:])
            output = tile_output.new_empty(len(tile_output), *size, tile_output.shape[1]).movedim(-1, 1)
        interior = ..., downsample_slice(rows.interior, stride), downsample_slice(columns.interior, stride)
        destination = ..., downsample_slice(rows.destination, stride), downsample_slice(columns.destination, stride)
        output[destination] = tile_output[interior]
    return output
