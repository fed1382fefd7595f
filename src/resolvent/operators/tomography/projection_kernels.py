"""Compiled line integrals by Joseph's method, and pixel-driven back-projection.

A ray that is steeper than 45° crosses each image row once and samples it by linear interpolation. The other rays sample
the columns. `lines` holds the rows or the columns, each with LEFT_PADDING zeros before it and RIGHT_PADDING zeros after
it.

Parallel rays that are one pixel apart all cross a line at the same fractional position, so a view is a weighted sum of
shifted lines, which needs no gather. Two such sums sample Joseph's projection at every half pixel, and the detector
bins interpolate between those samples.
"""

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_inline, jit_kernel

# One pass sums GROUP_SIZE lines, and its length is rounded up to a multiple of VECTOR_WIDTH.
GROUP_SIZE = 8
VECTOR_WIDTH = 32
LEFT_PADDING = 16
RIGHT_PADDING = 48
# Numbers of views and of lines that fit in cache together.
_VIEWS_PER_BLOCK = 8
_LINES_PER_BLOCK = 32
FIXED_POINT_ONE = 2.0**32


@jit_kernel
def load_lines(start: int, stop: int, lines: Array, image: Array, transposed: bool) -> None:
    """Copy the rows of `image`, or its columns if `transposed`, into the padded `lines`."""
    if not transposed:
        for line in range(start, stop):
            out = lines[line, LEFT_PADDING:]
            source = image[line]
            for i in range(len(source)):
                out[i] = source[i]
        return
    for first in range(start, stop, 16):
        for i in range(len(image)):
            source = image[i, first : min(first + 16, stop)]
            for j in range(len(source)):
                lines[np.uintp(first + j), np.uintp(LEFT_PADDING + i)] = source[j]


@jit_kernel
def merge_lines(start: int, stop: int, image: Array, rows: Array, columns: Array) -> None:
    """Set `image` to the sum of the padded `rows` and the transposed padded `columns`."""
    for line in range(start, stop):
        out = image[line]
        row_values = rows[line, LEFT_PADDING:]
        for i in range(len(out)):
            out[i] = row_values[i] + columns[i, np.uintp(LEFT_PADDING + line)]


@jit_inline
def _add_group(out: Array, index: int, count: int, source: Array, starts: Array, weights: Array) -> None:
    """Add GROUP_SIZE weighted segments of `source` to `count` entries of `out`, from `index` on."""
    # Tuples are kept in registers, where `out` cannot alias them.
    s = starts[0], starts[1], starts[2], starts[3], starts[4], starts[5], starts[6], starts[7]
    w = weights[0], weights[1], weights[2], weights[3], weights[4], weights[5], weights[6], weights[7]
    for i in range(-(-count // VECTOR_WIDTH) * VECTOR_WIDTH):
        total = out[np.uintp(index + i)]
        for member in range(GROUP_SIZE):
            total += w[member] * source[np.uintp(s[member] + i)]
        out[np.uintp(index + i)] = total


@jit_inline
def compute_line_shift(slope: float, line: int, count: int, phase: int) -> tuple[int, float]:
    """Return the index of a line's first pixel among the even or odd half-pixel samples, and its weight there."""
    position = slope * (line - (count - 1) / 2) + (count // 2 + LEFT_PADDING) - phase / 2
    nearest = int(position + 0.5)
    return nearest, 1 - 2 * abs(position - nearest)


@jit_inline
def compute_bin_taps(position: float, sum_length: int, gain: float) -> tuple[int, tuple]:
    """Return the first of the four half-pixel sums that a bin at `position` reads, and their weights."""
    position = min(max(position, 1.0), 2.0 * sum_length - 3)
    first = int(position)
    fraction = position - first
    return first - 1, (
        gain * (1 - fraction) / 2,
        gain * (1 - fraction / 2),
        gain * (1 + fraction) / 2,
        gain * fraction / 2,
    )


@jit_kernel
def project_parallel(
    start: int, stop: int, sinogram: Array, lines: Array, count: int, views: Array, geometry: Array, sum_length: int
) -> None:
    """Compute parallel-beam views `start` to `stop`.

    Each row of `geometry` describes one view: the slope, the position of bin 0 in half pixels, the step per bin, and
    the path length per line.
    """
    width = lines.shape[1]
    flat = lines.ravel()
    sums = np.empty(_VIEWS_PER_BLOCK * 2 * sum_length, lines.dtype)
    fine = np.empty(2 * sum_length, lines.dtype)
    starts = np.empty(GROUP_SIZE, np.intp)
    weights = np.empty(GROUP_SIZE, lines.dtype)
    for first in range(start, stop, _VIEWS_PER_BLOCK):
        block = min(_VIEWS_PER_BLOCK, stop - first)
        sums[:] = 0
        for top in range(0, count, GROUP_SIZE):
            for sum_index in range(2 * block):
                slope = geometry[first + sum_index // 2, 0]
                for member in range(GROUP_SIZE):
                    starts[member], weights[member] = compute_line_shift(slope, top + member, count, sum_index % 2)
                lowest = min(starts[0], starts[GROUP_SIZE - 1])
                for member in range(GROUP_SIZE):
                    starts[member] = (top + member) * width + LEFT_PADDING + lowest - starts[member]
                _add_group(
                    sums,
                    sum_index * sum_length + lowest,
                    width - LEFT_PADDING - RIGHT_PADDING + GROUP_SIZE,
                    flat,
                    starts,
                    weights,
                )
        for sum_index in range(block):
            for i in range(sum_length):
                fine[2 * i] = sums[np.uintp(2 * sum_index * sum_length + i)]
                fine[2 * i + 1] = sums[np.uintp((2 * sum_index + 1) * sum_length + i)]
            out = sinogram[views[first + sum_index]]
            _, origin, step, gain = geometry[first + sum_index]
            for bin_index in range(len(out)):
                index, taps = compute_bin_taps(origin + step * bin_index, sum_length, gain)
                total = 0.0
                for tap in range(4):
                    total += taps[tap] * fine[np.uintp(index + tap)]
                out[bin_index] = total


@jit_kernel
def scatter_bins(start: int, stop: int, sums: Array, sinogram: Array, views: Array, geometry: Array) -> None:
    """Apply the adjoint of the detector interpolation. `sums` has shape (view, phase, position)."""
    sum_length = sums.shape[2]
    fine = np.empty(2 * sum_length, sums.dtype)
    for view in range(start, stop):
        fine[:] = 0
        measured = sinogram[views[view]]
        _, origin, step, gain = geometry[view]
        # Adjacent bins write to the same samples. A stride of 4 avoids stalls on those dependent stores.
        for offset in range(4):
            for bin_index in range(offset, len(measured), 4):
                index, taps = compute_bin_taps(origin + step * bin_index, sum_length, gain * measured[bin_index])
                for tap in range(4):
                    fine[np.uintp(index + tap)] += taps[tap]
        even = sums[view, 0]
        odd = sums[view, 1]
        for i in range(sum_length):
            even[i] = fine[2 * i]
            odd[i] = fine[2 * i + 1]


@jit_kernel
def backproject_parallel(start: int, stop: int, lines: Array, count: int, sums: Array, geometry: Array) -> None:
    """Add the half-pixel `sums` of all views to lines `start` to `stop`."""
    width = lines.shape[1]
    sum_length = sums.shape[2]
    flat = lines.ravel()
    source = sums.ravel()
    starts = np.empty(GROUP_SIZE, np.intp)
    weights = np.empty(GROUP_SIZE, lines.dtype)
    for top in range(start, stop, _LINES_PER_BLOCK):
        for first in range(0, 2 * len(geometry), GROUP_SIZE):
            for line in range(top, min(top + _LINES_PER_BLOCK, stop)):
                for member in range(GROUP_SIZE):
                    sum_index = min(first + member, 2 * len(geometry) - 1)
                    nearest, weight = compute_line_shift(geometry[sum_index // 2, 0], line, count, sum_index % 2)
                    starts[member] = sum_index * sum_length + nearest
                    weights[member] = weight * (sum_index == first + member)
                _add_group(
                    flat, line * width + LEFT_PADDING, width - LEFT_PADDING - RIGHT_PADDING, source, starts, weights
                )


@jit_inline
def clip_ray_to_band(traversals: Array, ray: int, top: int, bottom: int, width: int) -> tuple[int, int, int]:
    """Return the number of lines from `top` to `bottom` that a ray crosses, its first position, and its step.

    Positions are offsets into the flattened lines, in 32.32 fixed-point format.
    """
    first = max(traversals[ray, 2], top)
    last = min(traversals[ray, 3], bottom)
    step = traversals[ray, 1] + (width << 32)
    return last - first, traversals[ray, 0] + first * step, step


@jit_kernel
def project_rays(start: int, stop: int, out: Array, lines: Array, traversals: Array) -> None:
    """Add the line integrals of rays `start` to `stop` to `out`.

    Each row of `traversals` describes one ray: its position on line 0, its step per line, and the range of lines that
    it crosses.
    """
    scalar_type = lines.dtype.type
    flat = lines.ravel()
    band = 4 * _LINES_PER_BLOCK
    for top in range(0, len(lines), band):
        for ray in range(start, stop):
            count, position, step = clip_ray_to_band(traversals, ray, top, top + band, lines.shape[1])
            left_sum = scalar_type(0)
            fraction_sum = scalar_type(0)
            for _ in range(count):
                index = np.uintp(position >> 32)
                left = flat[index]
                left_sum += left
                fraction_sum += scalar_type(position & 0xFFFFFFFF) * (flat[index + np.uintp(1)] - left)
                position += step
            out[ray] += left_sum + fraction_sum * scalar_type(1 / FIXED_POINT_ONE)


@jit_kernel
def backproject_rays(start: int, stop: int, lines: Array, values: Array, traversals: Array) -> None:
    """Apply the adjoint of `project_rays` to lines `start` to `stop`."""
    scalar_type = lines.dtype.type
    flat = lines.ravel()
    band = 4 * _LINES_PER_BLOCK
    for top in range(start, stop, band):
        for ray in range(len(traversals)):
            count, position, step = clip_ray_to_band(traversals, ray, top, min(top + band, stop), lines.shape[1])
            value = values[ray]
            unit = value * scalar_type(1 / FIXED_POINT_ONE)
            for _ in range(count):
                index = np.uintp(position >> 32)
                right = unit * scalar_type(position & 0xFFFFFFFF)
                flat[index] += value - right
                flat[index + np.uintp(1)] += right
                position += step


@jit_inline
def project_point(x: float, y: float, cosine: float, sine: float, geometry: tuple, last: int) -> tuple[float, float]:
    """Return the position of the point (x, y) on the padded detector, and its back-projection weight."""
    inverse_source_distance, pitch, center, squared = geometry
    magnification = 1 / (1 + inverse_source_distance * (y * cosine - x * sine))
    position = min(max((x * cosine + y * sine) * magnification / pitch + center + 1, 0.0), last)
    return position, magnification * magnification if squared else magnification


@jit_inline
def _project_pixel_row(bins: Array, weights: Array, y: float, angle: float, geometry: tuple, last: int) -> None:
    """Store the detector positions and the weights of the pixel centres at height `y` in `bins` and `weights`."""
    cosine = np.cos(angle)
    sine = np.sin(angle)
    middle = (len(bins) - 1) / 2
    for column in range(len(bins)):
        bins[column], weights[column] = project_point(column - middle, y, cosine, sine, geometry, last)


@jit_kernel
def gather_pixels(start: int, stop: int, image: Array, padded: Array, angles: Array, geometry: tuple) -> None:
    """Back-project into rows `start` to `stop`.

    `padded` is the sinogram with one zero before and two zeros after each view.
    """
    bins = np.empty(image.shape[1])
    weights = np.empty(image.shape[1], image.dtype)
    for row in range(start, stop):
        out = image[row]
        for view in range(len(angles)):
            _project_pixel_row(bins, weights, (len(image) - 1) / 2 - row, angles[view], geometry, padded.shape[1] - 2)
            measured = padded[view]
            for column in range(len(out)):
                index = np.uint32(bins[column])
                left = measured[index]
                fraction = image.dtype.type(bins[column] - index)
                out[column] += weights[column] * (left + fraction * (measured[index + np.uint32(1)] - left))


@jit_kernel
def scatter_pixels(start: int, stop: int, padded: Array, image: Array, angles: Array, geometry: tuple) -> None:
    """Apply the adjoint of `gather_pixels` to views `start` to `stop`."""
    bins = np.empty(image.shape[1])
    weights = np.empty(image.shape[1], image.dtype)
    for view in range(start, stop):
        out = padded[view]
        for row in range(len(image)):
            _project_pixel_row(bins, weights, (len(image) - 1) / 2 - row, angles[view], geometry, padded.shape[1] - 2)
            values = image[row]
            for column in range(len(values)):
                index = np.uint32(bins[column])
                value = weights[column] * values[column]
                right = value * image.dtype.type(bins[column] - index)
                out[index] += value - right
                out[index + np.uint32(1)] += right
