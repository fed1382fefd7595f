"""The non-uniform Fourier transform on a device: an oversampled FFT, interpolated with a compact window.

The window is the exponential of a semicircle, as in finufft, which computes the transform on the host.
"""

import math
from functools import reduce

import numpy as np

from resolvent.backend.arrays import Array, Shape, cast, get_namespace, is_double, zeros
from resolvent.backend.constant import Constant, DeviceCachedArray
from resolvent.backend.cuda.stencils import Stencil
from resolvent.backend.fft.bases import find_fast_length, reshape_along_axis


def _sample_from_grid(row: int, point: int, term: int, arguments: tuple) -> tuple:
    """Return the grid index and weight of window cell `term` of `point`. The tables are (axis, cell, point)."""
    indices, weights, ndim, width = arguments
    index = indices[0, term % width, point]
    weight = weights[0, term % width, point]
    for axis in range(1, ndim):
        term = term // width
        index = index + indices[axis, term % width, point]
        weight = weight * weights[axis, term % width, point]
    return ((index, weight),)


class Gridding:
    """The transform of images of `shape` at the frequencies `radians`, an array of shape (axis, point)."""

    def __init__(self, shape: Shape, radians: np.ndarray, double: bool) -> None:
        width = 14 if double else 8
        self._shape = shape
        self._fine_shape = tuple(find_fast_length(2 * max(size, width)) for size in shape)

        def evaluate_window(offsets: np.ndarray) -> np.ndarray:
            return np.exp(2.3 * width * (np.sqrt((1 - (2 * offsets / width) ** 2).clip(0)) - 1))

        fine = np.array(self._fine_shape)[:, None, None]
        centres = radians[:, None] * fine / math.tau
        cells = np.ceil(centres - width / 2).astype(np.int64) + np.arange(width)[:, None]
        tables = (
            DeviceCachedArray(cells % fine * (fine.prod() // fine.cumprod(0))),
            Constant(evaluate_window(cells - centres), "the window"),
        )
        sizes = 1, radians.shape[1], width ** len(shape)
        self._stencil = Stencil(_sample_from_grid, sizes, math.prod(self._fine_shape), (*tables, len(shape), width))

        nodes, quadrature_weights = (values * width / 2 for values in np.polynomial.legendre.leggauss(6 * width))
        modes = [reshape_along_axis(axis, len(shape), np.arange(size) - size // 2) for axis, size in enumerate(shape)]
        window_spectra = [
            np.cos(math.tau / n * k[..., None] * nodes) @ (quadrature_weights * evaluate_window(nodes))
            for k, n in zip(modes, self._fine_shape)
        ]
        self._correction = Constant(math.prod(shape) ** -0.5 / reduce(np.multiply, window_spectra), "the correction")
        self._modes = DeviceCachedArray(np.ravel_multi_index(modes, self._fine_shape, mode="wrap").ravel())

    def forward(self, images: Array) -> Array:
        """Map images of shape ``(n_coils, *shape)`` to samples of shape ``(n_coils, n_points)``."""
        images = cast(images * self._correction.to_match(images), double=is_double(images), complex_=True)
        grids = zeros((len(images), self._stencil.source_size), images)
        grids[:, self._modes.to_match(images)] = images.flatten(1)
        spectra = get_namespace(images).fft.fftn(grids.view(-1, *self._fine_shape), axes=self._axes)
        return self._apply_stencil(spectra.flatten(1), adjoint=False)

    def adjoint(self, samples: Array) -> Array:
        spectra = self._apply_stencil(cast(samples, double=is_double(samples), complex_=True), adjoint=True)
        grids = get_namespace(samples).fft.ifftn(spectra.view(-1, *self._fine_shape), axes=self._axes, norm="forward")
        images = grids.flatten(1)[:, self._modes.to_match(samples)].view(-1, *self._shape)
        return images * self._correction.to_match(samples)

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(1, len(self._shape) + 1))

    def _apply_stencil(self, x: Array, adjoint: bool) -> Array:
        """Apply the real interpolation stencil to the real and imaginary parts of `x`."""
        xp = get_namespace(x)
        return xp.complex(*self._stencil.apply(xp.concat([x.real, x.imag]), adjoint).chunk(2))
