"""Estimation of the centre of rotation, as a detector bin index, from one sinogram without missing values."""

import math
from typing import NamedTuple

import numpy as np

from resolvent.imaging.ct.preprocessing import compute_edge_levels, is_truncated

# Opposite rays are matched only if the scan falls short of 180° by at most this arc, in bins at the detector's edge.
_MAX_MISSING_ARC = 8


class CenterEstimate(NamedTuple):
    center: float
    description: str
    """How the centre was found, for the user."""
    is_determined: bool = True
    """False if the data does not determine the centre, so that it was assumed."""


class _MomentEstimate(NamedTuple):
    center: float
    uncertainty: float
    """Twice the standard error, in bins."""


def find_center(sinogram: np.ndarray, angles: np.ndarray, fan_angle_per_bin: float) -> CenterEstimate:
    """Estimate the centre of rotation of an (angle, detector) sinogram.

    `fan_angle_per_bin` is the angle between adjacent central rays, in radians; it is 0 for a parallel beam.
    """
    middle = (sinogram.shape[1] - 1) / 2
    moments = None if fan_angle_per_bin or is_truncated(sinogram) else _estimate_from_moments(sinogram, angles)
    if moments and abs(moments.center - middle) < moments.uncertainty + 0.1:
        return CenterEstimate(middle, "the detector's centre, confirmed by the trajectory of the centre of mass")
    # Beam hardening and drift bias the moments but not opposite rays, so those are preferred if the scan has them.
    missing_arc = (math.pi - np.ptp(angles)) * middle
    is_too_sparse = moments and missing_arc > _MAX_MISSING_ARC
    center = None if is_too_sparse else _estimate_from_opposite_rays(sinogram, angles, fan_angle_per_bin)
    if center is not None:
        if abs(center - middle) < 0.25:
            return CenterEstimate(middle, "the detector's centre, confirmed by matching opposite rays")
        contradicts_moments = moments and abs(center - moments.center) > 2 + 2 * moments.uncertainty
        if not (contradicts_moments and missing_arc > 0):
            return CenterEstimate(center, "found by matching opposite rays")
    if moments:
        return CenterEstimate(moments.center, "found from the trajectory of the centre of mass")
    description = "the detector's centre, assumed because the data does not determine it; pass center if that is wrong"
    return CenterEstimate(middle, description, is_determined=False)


def _estimate_from_moments(sinogram: np.ndarray, angles: np.ndarray) -> _MomentEstimate | None:
    """Fit center + a·cos θ + b·sin θ to the centre of mass of each untruncated parallel projection."""
    from scipy.ndimage import maximum_filter1d, uniform_filter1d

    bins = np.arange(sinogram.shape[1])
    design = np.stack([np.ones_like(angles), np.cos(angles), np.sin(angles)], axis=1)
    projections = sinogram - np.interp(bins, bins[[0, -1]], np.median(compute_edge_levels(sinogram), axis=0))
    # Bins far from the object have high leverage but contain only noise and beam drift, so they are masked.
    smoothed = uniform_filter1d(projections, 1 + len(bins) // 50)
    is_in_support = (smoothed > 0.05 * smoothed.max()).any(axis=0)
    projections = projections * maximum_filter1d(is_in_support, 3 + len(bins) // 10)
    masses = projections.sum(axis=1)
    if len(angles) < 4 or masses.min() <= 0 or np.linalg.cond(design) > 100:
        return None
    pseudoinverse = np.linalg.pinv(design)
    centroids = projections @ bins / masses
    residual_std = np.linalg.norm(centroids - design @ pseudoinverse @ centroids) / math.sqrt(len(angles) - 3)
    uncertainty = 2 * residual_std * np.linalg.norm(pseudoinverse[0])
    return _MomentEstimate(float(pseudoinverse[0] @ centroids), float(uncertainty))


def _estimate_from_opposite_rays(sinogram: np.ndarray, angles: np.ndarray, fan_angle_per_bin: float) -> float | None:
    """Find the centre at which lines measured from both directions agree best; None if they agree at no centre.

    The sinogram is extrapolated by two angular steps at both ends.
    """
    from scipy.ndimage import gaussian_filter1d, map_coordinates

    bin_count = sinogram.shape[1]
    order = np.unique(angles, return_index=True)[1]
    if len(order) < 4 or bin_count < 8:
        return None
    angles = angles[order]
    # Without smoothing, the interpolation would average out more noise at some centres than at others.
    sinogram = gaussian_filter1d(sinogram[order].astype(float), 1.5)
    extension = 2.01 * np.median(np.diff(angles))
    first_derivative = (sinogram[1] - sinogram[0]) / (angles[1] - angles[0])
    last_derivative = (sinogram[-1] - sinogram[-2]) / (angles[-1] - angles[-2])
    extended = np.vstack(
        [sinogram[0] - extension * first_derivative, sinogram, sinogram[-1] + extension * last_derivative]
    )
    extended_angles = np.array([angles[0] - extension, *angles, angles[-1] + extension])
    views = np.unique(np.linspace(0, len(angles) - 1, 24).round().astype(int))

    def compute_mismatch(center: float) -> float:
        bins = np.flatnonzero(abs(np.arange(bin_count) - center) <= min(center, bin_count - 1 - center))
        opposite_angles = angles[views, None] + math.pi - 2 * np.arctan((bins - center) * fan_angle_per_bin)
        opposite_angles = extended_angles[0] + (opposite_angles - extended_angles[0]) % math.tau
        view, ray = np.nonzero(opposite_angles <= extended_angles[-1])
        rows = np.interp(opposite_angles[view, ray], extended_angles, np.arange(len(extended_angles)))
        direct = sinogram[views[view], bins[ray]]
        opposite = map_coordinates(extended, [rows, 2 * center - bins[ray]], order=1)
        is_informative = len(direct) > bin_count // 8 and np.std(direct + opposite) > 1e-6 * abs(direct).max()
        return np.var(direct - opposite) / np.var(direct + opposite) if is_informative else math.inf

    # Only a 360° scan can have its centre of rotation near the edge of the detector.
    border = bin_count * (0.08 if np.ptp(angles) > 1.8 * math.pi else 0.25)
    coarse_step = max(0.5, bin_count / 400)
    center = min(np.arange(border, bin_count - 1 - border, coarse_step), key=compute_mismatch)
    center = min(center + np.arange(-coarse_step, coarse_step, 0.05), key=compute_mismatch)
    return round(float(center), 2) if compute_mismatch(center) < 0.2 else None
