"""Estimation of the coils' noise covariance and sensitivity maps.

K-space has the axes (coil, [slice,] row, column), and a sampling mask has the same axes without the coil axis.
"""

from collections.abc import Iterator

import numpy as np
import scipy.fft

# Side lengths in k-space samples.
_MIN_CALIBRATION_SIZE = 8
_MAX_CALIBRATION_SIZE = 24
_KERNEL_SIZE = 6
# The signal subspace consists of the singular values above this fraction of the calibration matrix's largest.
_SINGULAR_VALUE_THRESHOLD = 0.02
# The maps are smooth, so they are computed on a grid with this side length and then interpolated.
_COARSE_GRID_SIZE = 64


def _iterate_slices(kspace: np.ndarray, mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the (coil, row, column) k-space and the (row, column) mask of each slice."""
    slices = kspace.reshape(len(kspace), -1, *kspace.shape[-2:]).swapaxes(0, 1)
    return zip(slices, mask.reshape(-1, *mask.shape[-2:]))


def extract_noise_samples(kspace: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the outermost tenth of each slice's samples, where the signal is weakest, as (coil, sample)."""
    samples = []
    for slice_kspace, slice_mask in _iterate_slices(kspace, mask):
        rows, columns = np.nonzero(slice_mask)
        radii = np.hypot(rows / slice_mask.shape[0] - 0.5, columns / slice_mask.shape[1] - 0.5)
        is_outer = radii >= np.quantile(radii, 0.9)
        samples.append(slice_kspace[:, rows[is_outer], columns[is_outer]])
    return np.concatenate(samples, axis=1)


def compute_whitening_matrix(noise: np.ndarray) -> np.ndarray:
    """Return the matrix that decorrelates (coil, sample) `noise` while preserving its median variance.

    It is the identity if there are too few samples to estimate the covariance.
    """
    coil_count, sample_count = noise.shape
    noise = noise.astype(complex)
    eigenvalues, eigenvectors = np.linalg.eigh(noise @ noise.conj().T)
    if sample_count < 10 * coil_count or not eigenvalues[-1] > 0:
        return np.eye(coil_count)
    # The lower limit keeps a dead coil, or signal mistaken for noise, from making one direction dominate.
    eigenvalues = eigenvalues.clip(np.median(eigenvalues[eigenvalues > 1e-6 * eigenvalues[-1]]) / 10)
    return (eigenvectors * np.sqrt(np.median(eigenvalues) / eigenvalues)) @ eigenvectors.conj().T


def apply_coil_matrix(matrix: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Multiply `array` by `matrix` along its first (coil) axis."""
    return array if np.array_equal(matrix, np.eye(len(matrix))) else np.tensordot(matrix.astype(array.dtype), array, 1)


def estimate_coil_maps(whitened_kspace: np.ndarray, mask: np.ndarray, whitening_matrix: np.ndarray) -> np.ndarray:
    """Return the maps of the physical coils, with unit norm so that |x| has the scale of their root sum of squares."""
    slice_maps = [_compute_espirit_maps(*arrays) for arrays in _iterate_slices(whitened_kspace, mask)]
    whitened_maps = np.stack(slice_maps, axis=1).reshape(whitened_kspace.shape)
    return _normalise_maps(apply_coil_matrix(np.linalg.inv(whitening_matrix), whitened_maps))


def _normalise_maps(maps: np.ndarray) -> np.ndarray:
    return maps / np.linalg.norm(maps, axis=0).clip(1e-12)


def _find_calibration_region(mask: np.ndarray) -> tuple[slice, slice]:
    """Grow a fully sampled rectangle from the centre of a 2-D `mask`, one side at a time."""
    bounds = [[size // 2, size // 2 + 1] for size in mask.shape]
    for _ in range(_MAX_CALIBRATION_SIZE):
        for axis, side in np.ndindex(2, 2):
            direction = 2 * side - 1
            bounds[axis][side] += direction
            (top, bottom), (left, right) = bounds
            is_allowed = 0 <= bounds[axis][side] <= mask.shape[axis] and np.ptp(bounds[axis]) <= _MAX_CALIBRATION_SIZE
            if not (is_allowed and mask[top:bottom, left:right].all()):
                bounds[axis][side] -= direction
    height, width = map(np.ptp, bounds)
    if min(height, width) < _MIN_CALIBRATION_SIZE:
        raise ValueError(
            f"coil maps need a fully sampled centre of at least {_MIN_CALIBRATION_SIZE} x {_MIN_CALIBRATION_SIZE} "
            f"around index size // 2, but this k-space has {height} x {width}; pass coils, or centre the k-space"
        )
    return slice(*bounds[0]), slice(*bounds[1])


def _build_interpolation_matrix(size: int, grid_size: int) -> np.ndarray:
    """Return Keys' cubic interpolation from a periodic grid with origin 0 to `size` pixels with origin `size // 2`."""
    positions = (np.arange(size) - size // 2)[:, None] * grid_size / size
    distance = abs((positions - np.arange(grid_size) + grid_size / 2) % grid_size - grid_size / 2)
    inner = (1.5 * distance - 2.5) * distance**2 + 1
    outer = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.where(distance < 1, inner, outer * (distance < 2)).astype(np.float32)


def _compute_espirit_maps(kspace: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the unit-norm coil maps of one slice, by ESPIRiT (Uecker et al., 2014).

    The patches of the calibration region span a subspace. The projection onto it is a convolution in k-space, and
    therefore a matrix over the coils at each pixel. The maps are that matrix's eigenvector with eigenvalue 1.
    """
    calibration = kspace[(slice(None), *_find_calibration_region(mask))].astype(complex)
    coil_count = len(kspace)
    side = min(_KERNEL_SIZE, min(calibration.shape[1:]) // 2)
    windows = np.lib.stride_tricks.sliding_window_view(calibration, (side, side), (1, 2))
    patches = windows.transpose(0, 3, 4, 1, 2).reshape(coil_count * side**2, -1)
    singular_vectors, singular_values, _ = np.linalg.svd(patches, full_matrices=False)
    subspace = singular_vectors[:, singular_values > _SINGULAR_VALUE_THRESHOLD * singular_values[0]]
    projection = (subspace @ subspace.conj().T).reshape(coil_count, side, side, coil_count, side, side)

    kernel = np.zeros((_COARSE_GRID_SIZE, _COARSE_GRID_SIZE, coil_count, coil_count), np.complex64)
    for row, column in np.ndindex(side, side):
        offsets = np.ix_(np.arange(side) - row, np.arange(side) - column)
        kernel[offsets] += projection[..., row, column].transpose(1, 2, 0, 3) / side**2
    maps = np.linalg.eigh(scipy.fft.ifft2(kernel, axes=(0, 1), norm="forward"))[1][..., -1]
    # The principal combination of the coils has the smoothest phase, so it is the phase reference.
    reference = np.linalg.svd(calibration.reshape(coil_count, -1), full_matrices=False)[0][:, 0]
    maps = maps * np.exp(-1j * np.angle(maps @ reference.conj()))[..., None]
    row_matrix, column_matrix = (_build_interpolation_matrix(size, _COARSE_GRID_SIZE) for size in mask.shape)
    return _normalise_maps(row_matrix @ np.moveaxis(maps, -1, 0).astype(np.complex64) @ column_matrix.T)
