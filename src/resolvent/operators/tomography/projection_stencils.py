"""The projectors on a device. They call the helpers of the CPU kernels, so both use the same geometry.

Each `_get_*_terms` function is the formula of a `Stencil`: it returns the (input index, weight) pairs that one term
contributes to one output.
"""

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.constant import Constant, DeviceCachedArray
from resolvent.backend.cuda.stencils import Stencil, build_tensor_formula
from resolvent.operators.tomography.projection_kernels import (
    FIXED_POINT_ONE,
    LEFT_PADDING,
    RIGHT_PADDING,
    clip_ray_to_band,
    compute_bin_taps,
    compute_line_shift,
    project_point,
)


def _get_sum_terms(sum_index: int, position: int, line: int, arguments: tuple) -> tuple:
    """Return a line's contribution to a half-pixel sum. `sum_index` counts the even and odd sums of all views."""
    nearest, weights, length = arguments
    pixel = position - nearest[sum_index, line]
    return (((line * length + pixel + 1) * ((pixel >= 0) & (pixel < length)) - 1, weights[sum_index, line]),)


def _get_line_terms(line: int, pixel: int, sum_index: int, arguments: tuple) -> tuple:
    nearest, weights, sum_length = arguments
    return ((sum_index * sum_length + nearest[sum_index, line] + pixel, weights[sum_index, line]),)


def _get_bin_terms(view: int, bin_index: int, term: int, arguments: tuple) -> tuple:
    geometry, sum_length = arguments
    index, taps = compute_bin_taps(geometry[view, 1] + geometry[view, 2] * bin_index, sum_length, geometry[view, 3])
    first_sum = (2 * view + index % 2) * sum_length + index // 2
    second_sum = (2 * view + 1 - index % 2) * sum_length + (index + 1) // 2
    return (first_sum, taps[0]), (second_sum, taps[1]), (first_sum + 1, taps[2]), (second_sum + 1, taps[3])


def _get_ray_terms(row: int, ray: int, line: int, arguments: tuple) -> tuple:
    traversals, path_lengths, width = arguments
    crossed, position, _ = clip_ray_to_band(traversals, ray, line, line + 1, width)
    index = ((position >> 32) + 2) * (crossed > 0) - 2
    right = path_lengths[ray] * (position & 0xFFFFFFFF) * (1 / FIXED_POINT_ONE)
    return (index, path_lengths[ray] - right), (index + 1, right)


def _get_pixel_terms(row: int, column: int, view: int, arguments: tuple) -> tuple:
    directions, middle_row, middle_column, geometry, width = arguments
    position, weight = project_point(
        column - middle_column, middle_row - row, directions[view, 0], directions[view, 1], geometry, width - 2
    )
    index = int(position)
    left_bin = view * width + index
    return (left_bin, weight * (1 + index - position)), (left_bin + 1, weight * (position - index))


class ParallelRays:
    """The parallel-beam rays of the views that sample either the rows or the columns.

    Projection and back-projection are both gathers, except for the detector interpolation.
    """

    def __init__(
        self, views: np.ndarray, geometry: np.ndarray, sum_length: int, sizes: tuple[int, ...], bins: int
    ) -> None:
        import torch

        count, length = sizes
        sums = 2 * len(views)
        self.rays = DeviceCachedArray((views[:, None] * bins + np.arange(bins)).ravel())
        # A precomputed table avoids double-precision arithmetic in each thread, which is slow on most GPUs.
        slopes = torch.from_numpy(geometry[:, :1].repeat(2, 0))
        phases = torch.arange(sums)[:, None] % 2
        nearest, weights = build_tensor_formula(compute_line_shift)(
            slopes, torch.arange(count, dtype=slopes.dtype), count, phases
        )
        shifts = DeviceCachedArray(nearest.numpy()), Constant(weights.numpy(), "the weights")
        self._sum_stencil = Stencil(_get_sum_terms, (sums, sum_length, count), count * length, (*shifts, length))
        self._backprojection_stencil = Stencil(
            _get_line_terms, (count, length, sums), sums * sum_length, (*shifts, sum_length)
        )
        self._detector_stencil = Stencil(
            _get_bin_terms, (len(views), bins, 1), sums * sum_length, (DeviceCachedArray(geometry), sum_length)
        )

    def project_lines(self, lines: Array) -> Array:
        return self._detector_stencil.apply(self._sum_stencil.apply(lines.flatten(1)))

    def backproject_lines(self, values: Array) -> Array:
        return self._backprojection_stencil.apply(self._detector_stencil.apply(values, adjoint=True))


class FanRays:
    """The fan-beam rays that sample either the rows or the columns."""

    def __init__(
        self, rays: np.ndarray, traversals: np.ndarray, path_lengths: np.ndarray, sizes: tuple[int, ...]
    ) -> None:
        self.rays = DeviceCachedArray(rays)
        self._count, self._length = sizes
        width = LEFT_PADDING + self._length + RIGHT_PADDING
        arguments = DeviceCachedArray(traversals), Constant(path_lengths, "the path lengths"), width
        self._stencil = Stencil(_get_ray_terms, (1, len(rays), self._count), self._count * width, arguments)

    def project_lines(self, lines: Array) -> Array:
        import torch

        return self._stencil.apply(torch.nn.functional.pad(lines, (LEFT_PADDING, RIGHT_PADDING)).flatten(1))

    def backproject_lines(self, values: Array) -> Array:
        padded = self._stencil.apply(values, adjoint=True).view(len(values), self._count, -1)
        return padded[..., LEFT_PADDING : LEFT_PADDING + self._length]


def create_pixel_stencil(plane: tuple[int, ...], angles: np.ndarray, geometry: tuple, width: int) -> Stencil:
    """Create the stencil that back-projects a sinogram, padded to `width` bins, to an image of shape `plane`."""
    directions = DeviceCachedArray(np.stack([np.cos(angles), np.sin(angles)], axis=1))
    arguments = directions, (plane[0] - 1) / 2, (plane[1] - 1) / 2, geometry, width
    return Stencil(_get_pixel_terms, (plane[0], plane[1], len(angles)), len(angles) * width, arguments)
