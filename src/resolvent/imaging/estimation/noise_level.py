"""Estimation of the noise level of an image."""

import math

import numpy as np
import scipy.fft

from resolvent.backend.arrays import is_complex, to_numpy
from resolvent.backend.types import ArrayLike
from resolvent.imaging.estimation.quantisation_error import estimate_quantisation_error
from resolvent.imaging.measurements import as_measurements

_MAX_BLOCK_COUNT = 3000
# DCT coefficients above this fraction of the highest frequency measure the noise; those below measure the texture.
_NOISE_BAND_CUTOFF = 0.55
_FLAT_BLOCK_FRACTION = 0.1
_BRIGHTNESS_CLASS_COUNT = 4
# The flattest blocks contain texture if their low-frequency energy exceeds the high-frequency energy by this factor.
# Under white noise it is smaller, because the blocks were selected for it.
_TEXTURE_ENERGY_RATIO = 1.3
_MAX_SMALL_BLOCK_COUNT = 8000
_FLAT_SMALL_BLOCK_COUNT = 50
# If small blocks have less than this fraction of the variance, the excess in the large blocks was texture.
_SIGNIFICANT_VARIANCE_RATIO = 0.75
# The small blocks still contain some texture, so the reduction is raised to this power.
_TEXTURE_CORRECTION_EXPONENT = 1.7
# The median absolute difference of two independent standard normal variables.
_MEDIAN_ABSOLUTE_DIFFERENCE = 0.9539
_CUBIC_TERM_COUNT = 10


def estimate_noise(y: ArrayLike, channel_axis: int | None = None) -> float:
    """Estimate the standard deviation of the noise in a signal, an image or a volume.

    Blocks of 8 x 8 pixels are ranked by their low-frequency cosine coefficients, and the noise is measured in the
    high-frequency coefficients of the flattest blocks. White noise is independent between the two bands, so the ranking
    avoids texture without biasing the estimate. If even the flattest blocks contain texture, 4 x 4 blocks are used to
    lower the estimate. Rounding to 8 bits and JPEG compression count as noise.

    Parameters
    ----------
    y : ndarray or torch.Tensor
        Noisy data, with any number of axes. NaN marks a missing measurement.
    channel_axis : int, optional
        The colour axis. Default: every axis is spatial.

    Returns
    -------
    float
        The standard deviation, in the units of `y`. If the noise increases with brightness, it is the root mean square
        over the image.

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(5.0, 0.1, (64, 64))
    >>> round(estimate_noise(y), 1)
    0.1
    """
    return estimate_image_noise(to_numpy(as_measurements(y)[0]), channel_axis)


def estimate_image_noise(y: np.ndarray, channel_axis: int | None) -> float:
    """Compute `estimate_noise` for measurements that are already validated."""
    if is_complex(y):
        return math.hypot(estimate_image_noise(y.real, channel_axis), estimate_image_noise(y.imag, channel_axis))
    image = np.squeeze(y if channel_axis is None else np.moveaxis(y, channel_axis, 0))
    if image.size < 4:
        return 0.0
    is_signal = image.ndim == 1 or (image.ndim == 2 and channel_axis is not None and np.ndim(y) == 2)
    planes = image.reshape(-1, 1, image.shape[-1]) if is_signal else image.reshape(-1, *image.shape[-2:])
    blocks = _extract_usable_blocks(planes)
    has_few_complete_blocks = blocks.shape[-1] < 200 and min(planes.shape[1:]) >= 16 and np.isnan(planes).any()
    noise = _estimate_from_incomplete_blocks(planes) if has_few_complete_blocks else None
    if noise is None:
        noise = (
            _estimate_from_spectra(_BlockSpectra(blocks), planes) if blocks.size else _estimate_from_differences(image)
        )
    return max(noise, estimate_quantisation_error(planes))


def _extract_usable_blocks(planes: np.ndarray, side: int = 8, max_count: int = _MAX_BLOCK_COUNT) -> np.ndarray:
    """Return about `max_count` blocks as (row, column, block), omitting constant, incomplete and clipped ones."""
    block_shape = [min(side if planes.shape[1] > 1 else 2 * side, size) for size in planes.shape[1:]]
    spacing = (planes.size / max_count) ** (1 / 2 if block_shape[0] > 1 else 1)
    # With an odd stride, blocks straddle JPEG's cells, inside which the high frequencies have been removed.
    stride = max(side // 2 - 1, int(spacing)) | 1
    windows = np.lib.stride_tricks.sliding_window_view(planes, block_shape, axis=(1, 2))[:, ::stride, ::stride]
    # With the blocks along the last axis, every reduction below runs over contiguous memory.
    blocks = np.moveaxis(windows, (3, 4), (0, 1)).reshape(math.prod(block_shape), -1)
    minima, maxima = blocks.min(axis=0), blocks.max(axis=0)
    is_usable = minima < maxima
    if is_usable.any():
        # Clipping at black or white reduces the noise.
        is_unclipped = is_usable & (minima > minima[is_usable].min()) & (maxima < maxima[is_usable].max())
        # So does a mask, whose fill value is that of the constant blocks.
        if (constant_values := minima[minima == maxima]).size:
            fill_value = np.sort(constant_values)[constant_values.size // 2]
            is_unclipped &= (blocks == fill_value).sum(axis=0) < len(blocks) // 4
        if 10 * is_unclipped.sum() >= is_usable.sum():
            is_usable = is_unclipped
    return blocks.compress(is_usable, axis=1).reshape(*block_shape, is_usable.sum())


class _BlockSpectra:
    """The energy of each DCT coefficient of each block."""

    def __init__(self, blocks: np.ndarray) -> None:
        row_count, column_count, block_count = blocks.shape
        index_sums = np.add.outer(np.arange(row_count), np.arange(column_count)).ravel()
        self.frequencies = index_sums / (row_count + column_count - 2)
        coefficients = scipy.fft.dctn(blocks, axes=(0, 1), norm="ortho").reshape(-1, block_count)
        self.brightness_order = np.argsort(coefficients[0])
        self._energies = np.square(coefficients, dtype=float)
        self.texture_energies = self.compute_band_energies(0, _NOISE_BAND_CUTOFF)
        self._noise_energies = self.compute_band_energies(_NOISE_BAND_CUTOFF, 1)

    def compute_band_energies(self, low: float, high: float) -> np.ndarray:
        """Return each block's mean energy over the relative frequencies in (low, high]."""
        is_in_band = (low < self.frequencies) & (self.frequencies <= high)
        return self._energies[is_in_band].sum(axis=0) / max(is_in_band.sum(), 1)

    def select_flattest(self, indices: np.ndarray, count: int | None = None) -> np.ndarray:
        """Return the `count` block indices, among `indices`, with the least texture."""
        count = count or max(40, int(_FLAT_BLOCK_FRACTION * len(indices)))
        return indices[np.argsort(self.texture_energies[indices])[:count]]

    def estimate_variance(self, indices: np.ndarray) -> float:
        # The Wilson-Hilferty approximation of the median of a mean of squared normal variables.
        median_ratio = (1 - 2 / (9 * (self.frequencies > _NOISE_BAND_CUTOFF).sum())) ** 3
        return float(np.median(self._noise_energies[indices])) / median_ratio


def _estimate_from_spectra(spectra: _BlockSpectra, planes: np.ndarray) -> float:
    if len(spectra.brightness_order) >= 200 * _BRIGHTNESS_CLASS_COUNT and len(spectra.frequencies) >= 16:
        # Under photon noise the darkest blocks are the flattest, and alone they would underestimate the noise.
        classes = list(map(spectra.select_flattest, np.array_split(spectra.brightness_order, _BRIGHTNESS_CLASS_COUNT)))
        variances = np.array(list(map(spectra.estimate_variance, classes)))
        # Texture can increase with brightness too, but unlike white noise it decays towards high frequencies.
        mid_energies = spectra.compute_band_energies(_NOISE_BAND_CUTOFF - 0.2, _NOISE_BAND_CUTOFF)
        is_white = all(
            np.median(mid_energies[indices]) < 1.5 * variance for indices, variance in zip(classes, variances)
        )
        if is_white and np.all(np.diff(variances) > 0) and variances[-1] > 2 * variances[0]:
            return math.sqrt(np.mean(variances))
    flattest = spectra.select_flattest(spectra.brightness_order)
    variance = spectra.estimate_variance(flattest)
    if (
        min(planes.shape[1:]) >= 8
        and np.median(spectra.texture_energies[flattest]) > _TEXTURE_ENERGY_RATIO * variance > 0
    ):
        reduction = _estimate_small_block_variance(planes) / (_SIGNIFICANT_VARIANCE_RATIO * variance)
        variance *= min(reduction, 1.0) ** _TEXTURE_CORRECTION_EXPONENT
    return math.sqrt(variance)


def _estimate_small_block_variance(planes: np.ndarray) -> float:
    """Return the noise variance in the flattest 4 x 4 blocks, or infinity if there are too few blocks."""
    blocks = _extract_usable_blocks(planes, 4, _MAX_SMALL_BLOCK_COUNT)
    # Equal adjacent pixels indicate the edge of a border or a mask, which has no noise.
    tie_counts = sum((np.diff(blocks, axis=axis) == 0).sum(axis=(0, 1)) for axis in (0, 1))
    blocks = blocks.compress(tie_counts < 5, axis=2)
    if blocks.shape[-1] < 4 * _FLAT_SMALL_BLOCK_COUNT:
        return math.inf
    spectra = _BlockSpectra(blocks)
    # Under photon noise the darkest blocks have the least noise, and are not representative.
    brighter_indices = spectra.brightness_order[blocks.shape[-1] // 5 :]
    return spectra.estimate_variance(spectra.select_flattest(brighter_indices, _FLAT_SMALL_BLOCK_COUNT))


def _estimate_from_incomplete_blocks(planes: np.ndarray) -> float | None:
    """Estimate the noise from the residual of a cubic fit to the known pixels of the flattest blocks.

    Returns None if too few blocks have enough known pixels.
    """
    from scipy.special import chdtri

    side = min(*planes.shape[1:], 16, max(6, round(math.sqrt(40 / np.isfinite(planes).mean()))))
    stride = max(3, int(math.sqrt(planes.size / _MAX_BLOCK_COUNT)))
    blocks = np.lib.stride_tricks.sliding_window_view(planes, (side, side), axis=(1, 2))[:, ::stride, ::stride]
    blocks = blocks.reshape(-1, side**2).astype(float)
    blocks = blocks[np.isfinite(blocks).sum(axis=1) >= 16]
    if len(blocks) < 10:
        return None
    rows, columns = np.indices((side, side)).reshape(2, -1) / side - 0.5
    monomials = np.stack([rows**i * columns**j for i in range(4) for j in range(4 - i)], axis=1)
    known = np.isfinite(blocks)
    values = np.nan_to_num(blocks - np.nanmean(blocks, axis=1, keepdims=True))
    outer_products = (monomials[:, :, None] * monomials[:, None]).reshape(side**2, -1)
    grams = (known @ outer_products).reshape(-1, _CUBIC_TERM_COUNT, _CUBIC_TERM_COUNT)
    coefficients = np.linalg.solve(grams + 1e-12 * np.eye(_CUBIC_TERM_COUNT), (values @ monomials)[..., None])[..., 0]
    squared_residuals = (known * (values - coefficients @ monomials.T) ** 2).sum(axis=1)
    # Dividing by this chi-squared quantile makes the same quantile of `variances` unbiased under pure noise.
    variances = squared_residuals / chdtri(known.sum(axis=1) - _CUBIC_TERM_COUNT, 1 - _FLAT_BLOCK_FRACTION)
    return math.sqrt(np.quantile(variances[variances > 0], _FLAT_BLOCK_FRACTION)) if variances.any() else 0.0


def _estimate_from_differences(image: np.ndarray) -> float:
    """Estimate the noise of an image in which every block is constant or has a missing value."""
    values = image[~np.isnan(image)]
    return float(np.median(abs(np.diff(values)))) / _MEDIAN_ABSOLUTE_DIFFERENCE if values.size > 1 else 0.0
