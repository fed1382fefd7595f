"""Conversion of counts to line integrals, and statistics of sinograms.

Arrays have the axes (..., angle, detector), and NaN marks an invalid ray.
"""

import numpy as np

from resolvent.backend.arrays import Array, is_complex, to_numpy
from resolvent.backend.validation import as_float
from resolvent.functions.profiles.scales import estimate_mad_scale

# Stripes are estimated only if the sinogram has at least this many views and bins.
_MIN_STRIPE_SINOGRAM_SIZE = 16
# The standard deviation of the fourth differences of white noise with unit variance.
_FOURTH_DIFFERENCE_GAIN = 70**0.5
# The 0.3 quantile of the absolute value of a standard normal variable.
_HALF_NORMAL_QUANTILE = 0.385


def _average_frames(frames: Array, name: str, counts: np.ndarray) -> np.ndarray:
    """Validate a flat or dark field, and return its mean over the angle axis in a shape that broadcasts to `counts`."""
    field = to_numpy(as_float(frames, name))
    if is_complex(field) or not field.size:
        raise ValueError(f"{name} must be real and not empty, got {field.dtype} of shape {field.shape}")
    # A bin that is not finite is excluded later, together with its rays.
    magnitude = float(abs(field).max(where=np.isfinite(field), initial=0))
    if magnitude > 1e-6 * float(np.finfo(counts.dtype).max):
        raise ValueError(
            f"{name} reaches {magnitude:.3g}, too near the limit of the counts' dtype {counts.dtype}; rescale both"
        )
    field = field.astype(counts.dtype)
    if field.ndim == counts.ndim:
        field = field.mean(axis=-2, keepdims=True)
    *slice_shape, _, bin_count = counts.shape
    if field.shape not in ((), (bin_count,), (*slice_shape, bin_count), (*slice_shape, 1, bin_count)):
        raise ValueError(f"{name} has shape {np.shape(frames)}, which does not fit counts of shape {counts.shape}")
    return field[..., None, :] if 0 < field.ndim < counts.ndim else field


def compute_line_integrals(counts: Array, flat: Array, dark: Array = None) -> tuple[np.ndarray, np.ndarray]:
    """Return −ln((counts − dark)/(flat − dark)), and the incident photon counts flat − dark.

    A line integral is NaN wherever either difference is not positive.
    """
    counts = to_numpy(as_float(counts, "the counts"))
    if is_complex(counts):
        raise ValueError(f"counts must be real, got {counts.dtype}")
    dark = _average_frames(0.0 if dark is None else dark, "dark", counts)
    incident = _average_frames(flat, "flat", counts) - dark
    transmitted = counts - dark
    with np.errstate(all="ignore"):
        sinogram = np.log(incident / transmitted)
    is_valid = (incident > 0) & (transmitted > 0) & np.isfinite(sinogram)
    if not is_valid.any():
        raise ValueError(
            "no ray has counts and a flat field above the dark field; check whether flat and dark are swapped"
        )
    return np.where(is_valid, sinogram, np.nan), np.where(incident > 0, incident, 1)


def estimate_stripes(sinogram: np.ndarray) -> np.ndarray:
    """Return the constant offset of each detector bin, as (..., 1, detector), with NaN for a faulty bin.

    `sinogram` must not contain NaN.
    """
    offsets = np.zeros_like(sinogram[..., :1, :])
    if min(sinogram.shape[-2:]) >= _MIN_STRIPE_SINOGRAM_SIZE:
        for index in np.ndindex(sinogram.shape[:-2]):
            offsets[index] = _estimate_slice_stripes(sinogram[index])
    return offsets


def _estimate_slice_stripes(sinogram: np.ndarray) -> np.ndarray:
    from scipy.ndimage import correlate1d, median_filter, uniform_filter1d

    mean_view = sinogram.mean(axis=0, dtype=float)
    bins = np.arange(sinogram.shape[1])
    # A low quantile measures the stripes without being affected by the object's edges.
    stripe_std = np.quantile(abs(np.diff(mean_view, 4)), 0.3) / _HALF_NORMAL_QUANTILE / _FOURTH_DIFFERENCE_GAIN

    # A faulty bin deviates from its neighbours by far more than that deviation varies between views.
    views = sinogram[:: -(-len(sinogram) // 128)]
    deviations = views - median_filter(views, (1, 5), mode="nearest")
    median_deviation = np.median(deviations, axis=0)
    variation = np.median(abs(deviations - median_deviation), axis=0)
    local_gradient = median_filter(abs(np.gradient(mean_view)), 9)
    is_faulty = abs(median_deviation) > 6 * stripe_std + 3 * variation + local_gradient / 2
    mean_view = np.interp(bins, bins[~is_faulty], mean_view[~is_faulty])

    # The residual of a quadratic Savitzky-Golay filter consists of stripes, except at the edges of a round object.
    smoothing_kernel = np.linalg.pinv(np.vander(np.arange(-10.0, 11.0), 3))[-1]
    detail = mean_view - correlate1d(mean_view, smoothing_kernel, mode="nearest")
    detail_std = min(np.quantile(abs(detail), 0.3) / _HALF_NORMAL_QUANTILE, 3 * stripe_std)
    is_stripe = uniform_filter1d(detail**2, 7) <= (2.5 * detail_std) ** 2
    return np.where(is_faulty, np.nan, detail * is_stripe)


def estimate_sinogram_noise(sinogram: np.ndarray) -> float:
    """Estimate the noise level from fourth differences along the detector, which cancel the smooth projections."""
    differences = np.diff(sinogram.reshape(-1, sinogram.shape[-1])[:: 1 + sinogram.size // 2**20], 4)
    differences = differences[np.isfinite(differences) & (differences != 0)]
    return estimate_mad_scale(differences, interpolate=True) / _FOURTH_DIFFERENCE_GAIN if differences.size else 0.0


def _get_edge_width(sinogram: np.ndarray) -> int:
    return max(1, sinogram.shape[1] // 64)


def compute_edge_levels(sinogram: np.ndarray) -> np.ndarray:
    """Return the median of each view of a 2-D sinogram at the two ends of the detector, with shape (view, 2)."""
    width = _get_edge_width(sinogram)
    return np.stack([np.median(sinogram[:, :width], axis=1), np.median(sinogram[:, -width:], axis=1)], axis=1)


def is_truncated(sinogram: np.ndarray) -> bool:
    """Return whether the object extends beyond the detector in some views of a 2-D sinogram."""
    edge_level = np.quantile(compute_edge_levels(sinogram).max(axis=1), 0.9)
    noise_margin = 3 * estimate_sinogram_noise(sinogram) / _get_edge_width(sinogram) ** 0.5
    return bool(edge_level > 0.08 * np.quantile(sinogram, 0.99) + noise_margin)


def is_square_object(sinogram: np.ndarray, angles: np.ndarray) -> bool:
    """Return whether only the corners of a square image leave the parallel beam.

    The views parallel to the image's sides then contain the full mass, and the diagonal views less.
    """
    misalignments = [abs(np.sin(angles)), abs(np.cos(angles))]
    if max(misalignment.min() for misalignment in misalignments) > 0.1:
        return False
    masses = sinogram.sum(axis=1)
    full_mass = min(masses[misalignment.argmin()] for misalignment in misalignments)
    diagonal_view = abs(np.sin(2 * angles)).argmax()
    corner_mass = 0.1 * sinogram.shape[1] * compute_edge_levels(sinogram)[diagonal_view].sum()
    return bool(full_mass > 0.98 * masses.max() and full_mass - masses[diagonal_view] > 0.4 * corner_mass)
