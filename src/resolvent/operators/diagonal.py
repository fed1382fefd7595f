"""Operators that act elementwise."""

import math
from typing import Any

import numpy as np

from resolvent.backend.arrays import Array, Shape, conjugate, is_complex, to_numpy
from resolvent.backend.constant import Constant
from resolvent.backend.elementwise import multiply_elementwise
from resolvent.backend.fft.bases import SpectralBasis
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_shape
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.linear import LinearOperator


def _build_diagonal_matrix(entries: np.ndarray) -> Any:
    import scipy.sparse

    return scipy.sparse.diags_array(entries.ravel(), format="csr")


class Identity(LinearOperator):
    """The identity operator ``x -> x``.

    Composing a function with it fixes the shape of the unknown.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input and the output.

    Examples
    --------
    >>> Identity(2)([1.0, 2.0])
    array([1., 2.])
    """

    gram_scale = frame_scale = min_singular_value_bound = 1.0
    mixed_axes = ()
    diagonal = Constant(1.0, "one")

    def __init__(self, shape: Shape | int) -> None:
        self.input_shape = self.output_shape = as_shape(shape)

    def _forward(self, x: Array) -> Array:
        return x

    def _adjoint(self, y: Array) -> Array:
        return y

    def get_spectrum(self, basis: SpectralBasis, like: Array) -> Array:
        return np.float32(1.0)

    def matrix(self) -> Any:
        return _build_diagonal_matrix(np.ones(math.prod(self.input_shape)))


class Diagonal(LinearOperator):
    """Elementwise multiplication, ``x -> d * x``.

    Parameters
    ----------
    d : array_like
        Real or complex multipliers. The input and the output have the shape of `d`.

    Examples
    --------
    >>> Diagonal([2.0, -1.0])([1.0, 3.0])
    array([ 2., -3.])
    """

    diagonal: Constant

    def __init__(self, d: ArrayLike) -> None:
        self.diagonal = Constant(d, "the diagonal")
        if self.diagonal.shape is None:
            raise ValueError(f"d must be an array, got {d!r}; for a number use c * rv.Identity(shape)")
        self.constants = (self.diagonal,)
        self.input_shape = self.output_shape = self.diagonal.shape
        moduli = np.abs(self.diagonal.host)
        self.min_singular_value_bound = float(moduli.min())
        self.exact_norm = Bound(float(moduli.max()))
        if self.min_singular_value_bound == self.exact_norm.value > 0 and not self.diagonal.is_learned:
            self.gram_scale = self.frame_scale = self.min_singular_value_bound**2
            self.mixed_axes = ()

    def _forward(self, x: Array) -> Array:
        return multiply_elementwise(self.diagonal.to_match(x), x)

    def _adjoint(self, y: Array) -> Array:
        return multiply_elementwise(conjugate(self.diagonal.to_match(y)), y)

    def matrix(self) -> Any:
        return _build_diagonal_matrix(self.diagonal.host)


def as_boolean_mask(mask: Array) -> np.ndarray:
    """Convert `mask` to a Boolean NumPy array, rejecting values other than 0 and 1."""
    values = to_numpy(mask)
    if values.dtype != bool and not np.isin(values, (0, 1)).all():
        raise ValueError(
            f"a mask must contain only True and False, or 1 and 0, got {values[~np.isin(values, (0, 1))][0]}; "
            "for weights use rv.Diagonal"
        )
    return values.astype(bool)


class Mask(Diagonal):
    """The operator that sets unobserved entries to zero.

    Parameters
    ----------
    known : array_like of bool
        True or 1 for the entries to keep. The input and the output have the shape of `known`.

    Examples
    --------
    >>> Mask([True, False, True])([1.0, 2.0, 3.0])
    array([1., 0., 3.])
    """

    def __init__(self, known: ArrayLike) -> None:
        super().__init__(as_boolean_mask(known))


class RealInput(LinearOperator):
    """The inclusion of real arrays in the complex arrays. Its adjoint takes the real part."""

    gram_scale = min_singular_value_bound = 1.0
    _is_inclusion = True

    def __init__(self, shape: Shape) -> None:
        self.input_shape = self.output_shape = shape

    def _forward(self, x: Array) -> Array:
        return x + 0j

    def _adjoint(self, y: Array) -> Array:
        return y.real + 0 if is_complex(y) else y
