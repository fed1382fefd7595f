"""Random measurements for compressed sensing."""

import math

import numpy as np

from resolvent.backend.arrays import Array, Shape, zeros
from resolvent.backend.constant import Constant, DeviceCachedArray
from resolvent.backend.elementwise import multiply_elementwise
from resolvent.backend.validation import as_shape
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import as_operator
from resolvent.operators.transforms.fourier import DCT

_MAX_DENSE_ENTRIES = 2**28


class Flatten(LinearOperator):
    """Reshapes an array of `shape` to a vector."""

    gram_scale = frame_scale = min_singular_value_bound = 1.0

    def __init__(self, shape: Shape) -> None:
        self.input_shape = shape
        self.output_shape = (math.prod(shape),)

    def _forward(self, x: Array) -> Array:
        return x.reshape(-1)

    def _adjoint(self, y: Array) -> Array:
        return y.reshape(self.input_shape)


def GaussianSensing(shape: Shape | int, measurements: int, seed: int = 0) -> LinearOperator:
    """Create a dense Gaussian measurement operator.

    The matrix has independent normal entries with variance ``1 / measurements``, and acts on the flattened input.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input.
    measurements : int
        Length of the output.
    seed : int, default 0
        Seed of the random entries.

    Returns
    -------
    LinearOperator
        The measurement operator.

    Raises
    ------
    ValueError
        If the matrix would have more than 2²⁸ entries; use `StructuredSensing` instead.

    Examples
    --------
    >>> GaussianSensing((4, 4), 6).output_shape
    (6,)
    """
    shape = as_shape(shape)
    (count,) = as_shape(measurements, "measurements")
    if count * math.prod(shape) > _MAX_DENSE_ENTRIES:
        raise ValueError(
            f"measurements={count} and shape={shape} give a matrix of more than {_MAX_DENSE_ENTRIES:,} entries; "
            "use rv.StructuredSensing"
        )
    matrix = as_operator(np.random.default_rng(seed).normal(0, count**-0.5, (count, math.prod(shape))))
    return matrix if len(shape) == 1 else matrix @ Flatten(shape)


class StructuredSensing(LinearOperator):
    """A fast random measurement operator: random signs, a DCT, and a random subset of its outputs.

    One application costs O(n log n). The rows are orthonormal: ``A A* = I``.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input.
    measurements : int
        Length of the output, at most the size of the input.
    seed : int, default 0
        Seed of the signs and the subset.

    Examples
    --------
    >>> A = StructuredSensing(8, 2)
    >>> A(A.H([1.0, 2.0])).round(9)
    array([1., 2.])
    """

    frame_scale = 1.0

    def __init__(self, shape: Shape | int, measurements: int, seed: int = 0) -> None:
        self.input_shape = as_shape(shape)
        self.output_shape = as_shape(measurements, "measurements")
        size = math.prod(self.input_shape)
        generator = np.random.default_rng(seed)
        if len(self.output_shape) > 1 or measurements > size:
            raise ValueError(f"measurements must be one integer, at most the {size} unknowns, got {measurements}")
        self._signs = Constant(generator.choice(np.array([-1, 1], np.float32), self.input_shape), "the signs")
        self._rows = DeviceCachedArray(np.sort(generator.choice(size, measurements, replace=False)))
        self._dct = DCT(shape)

    def _forward(self, x: Array) -> Array:
        return self._dct._forward(multiply_elementwise(self._signs.to_match(x), x)).reshape(-1)[self._rows.to_match(x)]

    def _adjoint(self, y: Array) -> Array:
        spectrum = zeros((math.prod(self.input_shape),), y)
        spectrum[self._rows.to_match(y)] = y
        return multiply_elementwise(self._signs.to_match(y), self._dct._adjoint(spectrum.reshape(self.input_shape)))
