"""Estimation of the error from storing an image in 8 bits or as a JPEG."""

import math

import numpy as np

_JPEG_CELL_SIZE = 8
_MAX_SAMPLED_ROWS = 200
# The range that JPEG produces for the ratio of differences at cell borders to differences elsewhere.
_MIN_BORDER_RATIO, _MAX_BORDER_RATIO = 1.2, 6.0
# The largest jump at a cell border that is attributed to JPEG, in grey levels.
_MAX_BORDER_JUMP = 20
# White noise of this fraction of the jump needs the same regularisation weight as the compression error.
_NOISE_PER_JUMP = 0.7


def estimate_quantisation_error(planes: np.ndarray) -> float:
    """Return the equivalent level of white noise for (plane, row, column) data; 0 unless it has at most 256 levels.

    JPEG removes the high frequencies from which noise is usually measured, but its low-frequency error appears as
    jumps at the borders of its 8 x 8 cells.
    """
    sample = planes.flat[:: max(1, planes.size // 4000) | 1]
    levels = np.unique(sample[~np.isnan(sample)])
    # An image with very few levels is a drawing, not a quantised photograph.
    if not 16 < len(levels) <= 256 or sample.size < 1000:
        return 0.0
    quantisation_step = float(np.diff(levels).min())
    rounding_error = quantisation_step / math.sqrt(12)
    if min(planes.shape[1:]) < 8 * _JPEG_CELL_SIZE:
        return rounding_error
    plane = np.nan_to_num(planes[len(planes) // 2])
    ratio, jump = map(min, zip(_measure_border_jumps(plane), _measure_border_jumps(plane.T)))
    is_jpeg = _MIN_BORDER_RATIO < ratio < _MAX_BORDER_RATIO and jump < _MAX_BORDER_JUMP * quantisation_step
    return max(rounding_error, _NOISE_PER_JUMP * jump) if is_jpeg else rounding_error


def _measure_border_jumps(plane: np.ndarray) -> tuple[float, float]:
    """Return the ratio of third differences along the rows at cell borders to those elsewhere, and the implied jump."""
    differences = abs(np.diff(plane[:: max(1, len(plane) // _MAX_SAMPLED_ROWS) | 1], 3))
    column_count = differences.shape[1] // _JPEG_CELL_SIZE * _JPEG_CELL_SIZE
    differences = np.minimum(differences, 4 * differences.mean())[:, :column_count]
    means_by_phase = np.sort(differences.reshape(-1, _JPEG_CELL_SIZE).mean(axis=0, dtype=float))
    # A jump contributes twice its height at its own phase, and once at each of the two adjacent phases.
    border, interior = means_by_phase[-1], means_by_phase[: _JPEG_CELL_SIZE - 3].mean()
    return (border / interior, math.sqrt(max(border**2 - interior**2, 0.0)) / 2) if interior else (0.0, 0.0)
