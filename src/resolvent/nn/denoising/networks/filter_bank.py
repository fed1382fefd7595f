"""A polyphase filter bank with symmetric boundary conditions, and its exact adjoint.

The four pixels of each 2 x 2 block are treated as channels. The sums equal those of a direct convolution but take a
third of the time, because the adjoint has four times as many output channels to fill a vector register.
"""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PHASE_COUNT = 4


def to_polyphase_kernel(filters: Tensor) -> Tensor:
    """Convert filters of shape (filters, channels, k, k), k odd, to a kernel for the four pixels of a block."""
    shifted = [F.pad(filters, (right, 1 - right, down, 1 - down)) for down in (0, 1) for right in (0, 1)]
    return split_phases(torch.cat(shifted))


def split_phases(x: Tensor) -> Tensor:
    """Move the four pixels of each 2 x 2 block to the channel axis."""
    return F.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)


@lru_cache(64)
@torch.inference_mode(False)
def _get_padding_indices(length: int, margin: int, device: torch.device) -> Tensor:
    """Return the source index of each position of an axis that is padded by `margin` and then to an even length."""
    return torch.as_tensor(np.pad(np.arange(length), (margin, margin + length % 2), "symmetric"), device=device)


def pad_symmetric(x: Tensor, margin: int) -> Tensor:
    """Mirror the last two axes by `margin` pixels on each side, and by one more at the end of an odd axis."""
    for axis in -2, -1:
        x = x.index_select(axis, _get_padding_indices(x.shape[axis], margin, x.device))
    return x


def apply_analysis(x: Tensor, kernel: Tensor) -> Tensor:
    """Return the responses of a polyphase `kernel` to `x`, at half resolution with the phases as channels."""
    responses = F.conv2d(split_phases(pad_symmetric(x, kernel.shape[-1] - 1)), kernel)
    by_phase = responses.unflatten(1, (2, 2, -1))
    # On an axis of odd length, the second half of the last block lies outside the image.
    if x.shape[-2] % 2:
        by_phase[:, 1, :, :, -1] = 0
    if x.shape[-1] % 2:
        by_phase[:, :, 1, :, :, -1] = 0
    return responses


def apply_synthesis(responses: Tensor, kernel: Tensor, like: Tensor) -> Tensor:
    """Apply the adjoint of `apply_analysis` for images shaped as `like`; `responses` must be zero outside the image."""
    x = F.pixel_shuffle(F.conv_transpose2d(responses, kernel), 2).contiguous()
    for axis in -2, -1:
        shape = list(x.shape)
        shape[axis] = like.shape[axis]
        x = x.new_zeros(shape).index_add_(axis, _get_padding_indices(shape[axis], kernel.shape[-1] - 1, x.device), x)
    return x
