"""Blur followed by decimation."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from resolvent.backend.arrays import Array, Shape, copy, embed_in_zeros, get_namespace, zeros
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_shape
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.filters.convolution import Boundary, Convolution
from resolvent.operators.linear import LinearOperator


def as_factors(factor: int | Sequence[int], ndim: int) -> Shape:
    """Return one decimation factor for each of `ndim` axes."""
    factors = as_shape(factor, "factor")
    if len(factors) not in (1, ndim):
        raise ValueError(f"factor has {len(factors)} values, but the image has {ndim} spatial axes")
    return factors * (ndim // len(factors))


def make_block_mean_kernel(factors: Shape) -> np.ndarray:
    """Return the kernel whose output at a pixel is the mean of the block that starts at that pixel."""
    return reduce(np.multiply.outer, [np.pad(np.full(f, 1 / f), (0, max(f - 2, 0))) for f in factors])


class Downsample(LinearOperator):
    """Blur followed by decimation, ``x -> convolve(psf, x)[::factor]``.

    If the boundary is periodic and `factor` divides `shape`, then ``SquaredL2(y) @ Downsample(...)`` has an exact prox.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the high-resolution input.
    factor : int or sequence of int
        Decimation factor, for all axes or for each axis.
    psf : array_like, optional
        Blur kernel, with the conventions of `Convolution`. Default: the mean of each block of `factor` pixels.
    boundary : {"periodic", "reflect", "zero", "valid"}, default "periodic"
        Boundary condition of the blur.

    Examples
    --------
    >>> Downsample(4, 2)([1.0, 3.0, 5.0, 9.0]).round(9)
    array([2., 7.])
    """

    def __init__(
        self,
        shape: Shape | int,
        factor: int | Sequence[int],
        psf: ArrayLike | None = None,
        boundary: Boundary = "periodic",
    ) -> None:
        self.input_shape = as_shape(shape)
        self.factors = as_factors(factor, len(self.input_shape))
        self.blur = Convolution(make_block_mean_kernel(self.factors) if psf is None else psf, shape, boundary)
        self.parts = (self.blur,)
        self._sample_slices = tuple(slice(None, None, f) for f in self.factors)
        self.output_shape = tuple(-(-size // f) for size, f in zip(self.blur.output_shape, self.factors))
        self.mixed_axes = tuple(a for a, f in enumerate(self.factors) if f > 1 or a in self.blur.mixed_axes)
        self.has_exact_aliasing = boundary == "periodic" and not any(
            size % f for size, f in zip(self.input_shape, self.factors)
        )
        """Whether each output frequency is exactly a sum of aliased input frequencies."""
        self._is_block_mean = psf is None and self.has_exact_aliasing
        if self._is_block_mean:
            self.frame_scale = 1 / math.prod(self.factors)

    def _forward(self, x: Array) -> Array:
        if self._is_block_mean:
            for axis, factor in enumerate(self.factors):
                leading = (slice(None),) * axis
                x = reduce(operator.add, (x[(*leading, slice(phase, None, factor))] for phase in range(factor)))
            return x / math.prod(self.factors)
        return copy(self.blur._forward(x)[self._sample_slices])

    def _adjoint(self, y: Array) -> Array:
        if self._is_block_mean:
            y = y / math.prod(self.factors)
            for axis, factor in reversed(list(enumerate(self.factors))):
                repeated = get_namespace(y).stack([y] * factor, axis=axis + 1)
                y = repeated.reshape(*y.shape[:axis], -1, *y.shape[axis + 1 :])
            return y
        upsampled = zeros(self.blur.output_shape, y)
        upsampled[self._sample_slices] = y
        return self.blur._adjoint(upsampled)

    def get_analytic_norm_bound(self) -> Bound | None:
        return self._get_known_norm() or self.blur.get_analytic_norm_bound()

    def to_periodic(self, domain: Shape, starts: Sequence[int]) -> "Downsample":
        """Create the corresponding periodic operator on a larger domain.

        Parameters
        ----------
        domain : tuple of int
            Input shape of the new operator.
        starts : sequence of int
            Index, on each axis, of the blurred pixel that becomes the first sample.

        Returns
        -------
        Downsample
            The periodic operator.
        """
        # Appending 2 * start zeros to the kernel shifts its origin, size // 2, by start.
        sizes = self.blur.psf.shape
        padded_shape = tuple(size + 2 * start for size, start in zip(sizes, starts))
        psf = embed_in_zeros(self.blur.kernel.original_value, padded_shape, tuple(map(slice, sizes)))
        return Downsample(domain, self.factors, psf)

    def __repr__(self) -> str:
        return f"Downsample({' x '.join(map(str, self.factors))}, {self.blur!r})"
