"""Creation and preparation of point-spread functions (PSFs)."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from resolvent.backend.arrays import Array, is_complex
from resolvent.backend.validation import as_constant_numpy, as_positive

# Limits for a PSF that is generated from a formula: its length along one axis, and its number of entries.
_MAX_PSF_LENGTH = 2001
_MAX_PSF_SIZE = 8 * _MAX_PSF_LENGTH**2


def _as_integer_radius(radius: float) -> int:
    if 2 * radius + 1 > _MAX_PSF_LENGTH:
        raise ValueError(f"the PSF would be {2 * radius + 1:.0f} pixels wide; the limit is {_MAX_PSF_LENGTH}")
    return math.ceil(radius)


def gaussian_psf(width: float | Sequence[float], ndim: int = 2) -> np.ndarray:
    """Create a Gaussian point-spread function, truncated at four standard deviations.

    Parameters
    ----------
    width : float or sequence of float
        Standard deviation in pixels, for all axes or for each.
    ndim : int, default 2
        Number of axes, if `width` is a single number.

    Returns
    -------
    ndarray
        The PSF, with sum 1 and length ``2 * ceil(4 * width) + 1`` along each axis.

    Examples
    --------
    >>> gaussian_psf(0.5, ndim=1).round(3)
    array([0.   , 0.106, 0.787, 0.106, 0.   ])
    """
    widths = [width] * ndim if np.ndim(width) == 0 else np.ravel(width).tolist()
    sigmas = [as_positive(value, "the Gaussian's width") for value in widths]
    radii = [_as_integer_radius(4 * sigma) for sigma in sigmas]
    if math.prod(2 * radius + 1 for radius in radii) > _MAX_PSF_SIZE:
        raise ValueError(f"a Gaussian PSF with width={sigmas} is too large; the limit is {_MAX_PSF_SIZE:,} entries")
    profiles = [np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2) for radius, sigma in zip(radii, sigmas)]
    psf = reduce(np.multiply.outer, profiles)
    return psf / psf.sum()


def motion_psf(length: float, degrees: float = 0.0) -> np.ndarray:
    """Create the point-spread function of uniform linear motion.

    Parameters
    ----------
    length : float
        Length of the motion, in pixels.
    degrees : float, default 0
        Direction of the motion, counter-clockwise from the horizontal as the image is displayed.

    Returns
    -------
    ndarray
        The 2-D PSF, with sum 1 and without a border of zeros.

    Examples
    --------
    >>> motion_psf(5)
    array([[0.2, 0.2, 0.2, 0.2, 0.2]])
    """
    length = as_positive(length, "the motion's length")
    angle = math.radians(degrees)
    if not math.isfinite(angle):
        raise ValueError(f"the motion's angle must be finite, got degrees={degrees}")
    radius = _as_integer_radius(length / 2) + 1
    rows, columns = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    parallel = columns * math.cos(angle) - rows * math.sin(angle)
    perpendicular = columns * math.sin(angle) + rows * math.cos(angle)
    coverage = np.clip(length / 2 + 0.5 - abs(parallel), 0, 1) * np.clip(1 - abs(perpendicular), 0, 1)
    # The threshold removes the rounding errors of the sine and cosine at right angles.
    return prepare_psf(coverage * (coverage > 1e-12))


def prepare_psf(psf: Array, origin: Sequence[float] | None = None) -> np.ndarray:
    """Validate `psf`, and return it with sum 1, `origin` at index `size // 2`, and no border of zeros."""
    kernel = as_constant_numpy(psf, "the PSF")
    if is_complex(kernel) or kernel.ndim == 0:
        raise ValueError(
            f"the PSF must be a real array, got {kernel.dtype} of shape {kernel.shape}; "
            "for a complex kernel use rv.Convolution with rv.solve"
        )
    if not kernel.any():
        raise ValueError("the PSF is all zero")
    kernel = kernel / np.abs(kernel).max().astype(float)
    if not kernel.sum() > 1e-6 * np.abs(kernel).sum():
        raise ValueError("the PSF's sum is zero or negative, so it cannot be normalised")
    if origin is not None:
        kernel = _move_origin_to_center(kernel, np.ravel(origin).astype(float))
    kernel = np.pad(kernel, [(0, 1 - size % 2) for size in kernel.shape])
    for axis, nonzero_indices in enumerate(np.nonzero(kernel)):
        center = kernel.shape[axis] // 2
        extent_after = nonzero_indices.max() - center
        radius = max(center - nonzero_indices.min(), extent_after)
        # A kernel of even length has one more entry before the origin than after it.
        kernel = kernel.take(range(center - radius, center + radius + (extent_after == radius)), axis)
    return kernel / kernel.sum()


def _move_origin_to_center(kernel: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Pad `kernel` so that `origin` is its central index, interpolating if `origin` is fractional."""
    import scipy.ndimage

    if origin.shape != (kernel.ndim,) or not np.all((origin >= 0) & (origin <= np.subtract(kernel.shape, 1))):
        raise ValueError(f"psf_origin={origin.tolist()} is not a point inside the PSF of shape {kernel.shape}")
    nearest_index = np.round(origin).astype(int)
    extents = [(index, size - 1 - index) for index, size in zip(nearest_index, kernel.shape)]
    kernel = np.pad(kernel, [(max(after - before, 0), max(before - after, 0)) for before, after in extents])
    shifts = nearest_index - origin
    if not shifts.any():
        return kernel
    return scipy.ndimage.shift(np.pad(kernel, [(int(shift != 0),) * 2 for shift in shifts]), shifts)
