"""A layer's call in matrix form (im2col): one row for each position at which the weight is applied."""

import torch
from torch import Tensor

from resolvent.nn.sparsity.tracing.layers import CallSite


def as_matrix(weight: Tensor) -> Tensor:
    """Reshape a weight to (units, inputs). A kernel's channels vary fastest, as in `gather_input_rows`."""
    return weight.movedim(1, -1).flatten(1)


def from_matrix(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Invert `as_matrix` for a weight of this `shape`."""
    return matrix.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _expand_to_axes(value: int | tuple[int, ...] | list[int], ndim: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * ndim if len(values) == 1 else values


def _gather_rows(tensor: Tensor, row_ndim: int, indices: Tensor) -> Tensor:
    """Return the rows at flat `indices` into the first `row_ndim` axes, without copying the other rows."""
    rows = tensor[torch.unravel_index(indices, tensor.shape[:row_ndim])] if row_ndim else tensor
    return rows.reshape(len(indices), -1)


def gather_output_rows(site: CallSite, tensor: Tensor, indices: Tensor) -> Tensor:
    """Return the rows at `indices` of a tensor that has the shape of the layer's output."""
    return _gather_rows(tensor.movedim(site.unit_axis, -1), tensor.ndim - 1, indices)


def gather_input_rows(site: CallSite, kernel_shape: tuple[int, ...], tensor: Tensor, indices: Tensor) -> Tensor:
    """Return the inputs of the output rows at `indices`. A convolution's patches are ordered (group, tap, channel)."""
    if not kernel_shape:
        return gather_output_rows(site, tensor, indices)
    ndim = len(kernel_shape)
    padding = site.call["padding"]
    strides, dilations = (_expand_to_axes(site.call[name], ndim) for name in ("stride", "dilation"))
    extents = [dilation * (size - 1) for size, dilation in zip(kernel_shape, dilations)]
    if isinstance(padding, str):
        margins = [(extent // 2, extent - extent // 2) if padding == "same" else (0, 0) for extent in extents]
    else:
        margins = [(margin, margin) for margin in _expand_to_axes(padding, ndim)]
    tensor = torch.nn.functional.pad(tensor, [margin for pair in reversed(margins) for margin in pair])
    # Gathering all channels of a pixel at once is several times faster than gathering single entries.
    pixels = tensor.movedim(site.unit_axis, -1)
    pixel_indices = torch.arange(pixels[..., 0].numel(), device=tensor.device).view(pixels.shape[:-1])
    for extent, stride, dilation in zip(extents, strides, dilations):
        pixel_indices = pixel_indices.unfold(-ndim, extent + 1, stride)[..., ::dilation]
    taps = _gather_rows(pixel_indices, pixel_indices.ndim - ndim, indices)
    patches = pixels.flatten(0, -2).contiguous().index_select(0, taps.flatten())
    return patches.view(*taps.shape, site.call["groups"], -1).transpose(1, 2).flatten(1)
