"""Bounds on the operator norm of a convolution that hold for every image size."""

import math

import torch
from torch import Tensor

from resolvent.backend.arrays import cast
from resolvent.backend.validation import as_finite

# Every bound is multiplied by this, to cover rounding errors in double precision.
_SAFETY_FACTOR = 1 + 1e-9


def _as_finite_double(weight: Tensor) -> Tensor:
    return cast(as_finite(weight.detach().cpu(), "a layer's weight"), double=True)


def convolution_bound(kernel: Tensor, slack: float = 0.01) -> float:
    """Compute a proved upper bound on the operator norm of a convolution, for every image size.

    The bound holds for zero padding, circular padding and no padding. The frequency response is a trigonometric
    polynomial. Along each axis, a polynomial of degree p exceeds its maximum over N equidistant frequencies by a factor
    of at most 1/cos(πp/N); N is chosen so that the product of these factors is at most 1 + `slack`.

    Parameters
    ----------
    kernel : torch.Tensor
        Weights of shape (out_channels, in_channels, k1, ..., kd), with at least one spatial axis.
    slack : float, default 0.01
        Largest relative excess over the smallest bound that is valid for all sizes.

    Returns
    -------
    float
        The bound, with respect to the Euclidean norm.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> 9 <= rv.nn.convolution_bound(torch.ones(1, 1, 3, 3)) <= 9 * 1.01
    True
    """
    kernel = _as_finite_double(kernel)
    if kernel.ndim < 3:
        raise ValueError(f"kernel must have shape (out_channels, in_channels, *size), got {tuple(kernel.shape)}")
    degrees = [(size - 1) / 2 for size in kernel.shape[2:]]
    nontrivial_axis_count = max(sum(map(bool, degrees)), 1)
    max_angle = math.acos((1 + slack) ** (-1 / nontrivial_axis_count))
    grid = [max(math.ceil(math.pi * degree / max_angle), 1) for degree in degrees]
    sampling_factor = math.prod(1 / math.cos(math.pi * degree / size) for degree, size in zip(degrees, grid))
    taps = torch.arange(kernel.shape[2], dtype=torch.float64)
    max_gain = 0.0
    # Processing one frequency of the first axis at a time limits the memory for layers with many channels.
    for frequency in range(grid[0] if kernel.is_complex() else grid[0] // 2 + 1):
        response = torch.tensordot(kernel + 0j, torch.exp(-2j * math.pi * frequency / grid[0] * taps), ([2], [0]))
        if grid[1:]:
            response = torch.fft.fftn(response, grid[1:], list(range(2, response.ndim)))
        max_gain = max(max_gain, float(torch.linalg.matrix_norm(response.movedim((0, 1), (-2, -1)), 2).max()))
    return _SAFETY_FACTOR * sampling_factor * max_gain


def compute_grouped_bound(kernel: Tensor, groups: int) -> float:
    """Bound the norm of a grouped convolution with any stride and dilation.

    A stride only drops outputs, and a dilation only repeats the frequency response, so neither raises the bound.
    """
    return max(map(convolution_bound, kernel.chunk(groups)))


def compute_matrix_bound(matrix: Tensor) -> float:
    return _SAFETY_FACTOR * float(torch.linalg.matrix_norm(_as_finite_double(matrix), 2))
