"""The base class of linear operators, and the composite operators that its methods construct.

The composite classes derive from `LinearOperator` and are also created by it, so they share this module.
"""

import cmath
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, singledispatch
from typing import Any

import numpy as np

from resolvent.backend.arrays import (
    WORKING_DTYPES,
    Array,
    Shape,
    compute_squared_modulus,
    convert_like,
    is_complex,
    is_tensor,
)
from resolvent.backend.constant import Constant
from resolvent.backend.elementwise import multiply_elementwise
from resolvent.backend.fft.bases import SpectralBasis
from resolvent.backend.numpy_interop import call_on_numpy_view
from resolvent.backend.types import ArrayLike, NumericArray
from resolvent.backend.validation import as_float
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.bounds import (
    Bound,
    Provenance,
    derive_bound,
    get_provenance,
    get_weakest_provenance,
    sum_bounds,
)
from resolvent.operators.norms import bound_norm


@singledispatch
def convert_operand(operand: object) -> "LinearOperator":
    """Convert the other operand of an operator expression to a `LinearOperator`.

    This module does not know the concrete operator classes: `operators.matrix` registers the conversion.
    """
    raise NotImplementedError


def validate_input(x: object, shape: Shape | None, owner: object) -> Array:
    """Return `x` as a floating-point array, checking that it has the `shape` that `owner` requires."""
    array = as_float(x, "the argument")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{owner!r} takes shape {shape}, got an array of shape {tuple(array.shape)}")
    return array


class LinearOperator:
    """Base class of linear maps between arrays.

    Every operator L supports ``L(x)``, ``L.H``, ``L.norm()``, ``L @ B``, ``L + B`` and ``c * L``.

    A subclass sets `input_shape` and `output_shape`, and implements `_forward` and `_adjoint`. These may return their
    argument, but must not modify it. The remaining attributes and the `get_` methods describe optional structure that
    the solvers exploit. To wrap two functions without subclassing, use `Operator`.

    Attributes
    ----------
    input_shape : tuple of int
        Shape of the arrays that the operator accepts.
    output_shape : tuple of int
        Shape of the arrays that the operator returns.

    Examples
    --------
    >>> import resolvent as rv
    >>> L = 2 * rv.Identity(2) + rv.Diagonal([1.0, -1.0])
    >>> L([1.0, 1.0])
    array([3., 1.])
    """

    __array_ufunc__ = None
    input_shape: Shape
    output_shape: Shape
    gram_scale: float | None = None
    """The constant c with ``L* L = c I``, if there is one."""
    frame_scale: float | None = None
    """The constant c with ``L L* = c I``, if there is one."""
    min_singular_value_bound: float = 0.0
    """A proved lower bound on ‖Lx‖/‖x‖."""
    exact_norm: Bound | None = None
    diagonal: Constant | None = None
    """The array d with ``L x = d * x``, if L is diagonal."""
    mixed_axes: tuple[int, ...] | None = None
    """The axes along which L couples entries, if L is a filter; otherwise None."""
    blocks: frozenset[int] | None = None
    """The indices of the unknowns from `rv.unknowns` on which L depends."""
    has_cheap_gram = False
    """Whether `normal` is cheaper than applying L and its adjoint, in double precision."""
    has_fast_normal = False
    """Whether `normal` is cheaper than applying L and its adjoint, in any precision."""
    envelope_axes: tuple[int, ...] = ()
    """The axes that the basis of `get_normal_envelope` must transform."""
    cost_per_apply: float | None = None
    """The number of values that one application reads, if it far exceeds the input and output sizes."""
    parts: tuple["LinearOperator", ...] = ()
    constants: tuple[Constant, ...] = ()
    input_template: Array = None
    """An array with the library, device and dtype that the operator requires, if it has such a requirement."""
    _makes_complex = False
    """Whether the output is complex even for real input and real constants."""
    _is_inclusion = False
    """Whether L only embeds its input in a larger space, without changing the shape or the values."""
    _norm: Bound | None = None

    def _forward(self, x: Array) -> Array:
        raise NotImplementedError

    def _adjoint(self, y: Array) -> Array:
        raise NotImplementedError

    def get_analytic_norm_bound(self) -> Bound | None:
        """Return an upper bound on the norm that needs no iteration.

        Returns
        -------
        Bound or None
            The bound, which may be loose, or None if no formula is known.
        """
        return self._get_known_norm()

    def _get_known_norm(self) -> Bound | None:
        scale = self.gram_scale or self.frame_scale
        return Bound(math.sqrt(scale)) if scale else self.exact_norm

    def get_spectrum(self, basis: SpectralBasis, like: Array) -> Array | None:
        """Return the eigenvalues of L in a spectral basis.

        Parameters
        ----------
        basis : SpectralBasis
            Fourier or cosine basis.
        like : ndarray or torch.Tensor
            Array whose library, device and precision the result has.

        Returns
        -------
        array or None
            The eigenvalues, or None if L is not diagonal in `basis`.
        """
        return None

    def get_normal_spectrum(self, basis: SpectralBasis, like: Array) -> Array | None:
        """Return the eigenvalues of ``L* L`` in a spectral basis.

        Parameters
        ----------
        basis : SpectralBasis
            Fourier or cosine basis.
        like : ndarray or torch.Tensor
            Array whose library, device and precision the result has.

        Returns
        -------
        array, float or None
            The eigenvalues, or None if ``L* L`` is not diagonal in `basis`.
        """
        if self.gram_scale is not None:
            return self.gram_scale
        spectrum = self.get_spectrum(basis, like)
        return None if spectrum is None else compute_squared_modulus(spectrum)

    def get_normal_envelope(self, basis: SpectralBasis, like: Array) -> tuple[Array, Bound] | None:
        """Return a tight upper bound on ``L* L`` that is diagonal in a spectral basis.

        Parameters
        ----------
        basis : SpectralBasis
            Fourier or cosine basis.
        like : ndarray or torch.Tensor
            Array that selects the library and device of any numerical estimate.

        Returns
        -------
        tuple of (array, Bound) or None
            ``(envelope, scale)`` such that the operator with eigenvalues ``scale.value * envelope`` majorises ``L* L``,
            or None if no such bound is known.
        """
        return None

    def matrix(self) -> Any:
        """Return the matrix that represents L on flattened arrays.

        Returns
        -------
        ndarray, sparse matrix or None
            The matrix, or None if it cannot be constructed without applying the operator.
        """
        return None

    def __call__(self, x: ArrayLike) -> NumericArray:
        """Apply the operator to `x`, of shape `input_shape`, and return an array of shape `output_shape`."""
        # The fast path skips `validate_input`, which takes as long as a small matrix-vector product.
        if type(x) is np.ndarray and x.shape == self.input_shape and x.dtype in WORKING_DTYPES:
            return self._forward(x)
        x = validate_input(x, self.input_shape, self)
        if isinstance(x, np.ndarray) or not self._can_use_numpy_view:
            return self._forward(x)
        return call_on_numpy_view(self._forward, x)

    def adjoint(self, y: ArrayLike) -> NumericArray:
        """Apply the adjoint operator.

        Parameters
        ----------
        y : array_like
            Array of shape `output_shape`.

        Returns
        -------
        ndarray or torch.Tensor
            ``L* y``, of shape `input_shape`.
        """
        if type(y) is np.ndarray and y.shape == self.output_shape and y.dtype in WORKING_DTYPES:
            return self._adjoint(y)
        y = validate_input(y, self.output_shape, self.H)
        if isinstance(y, np.ndarray) or not self._can_use_numpy_view:
            return self._adjoint(y)
        return call_on_numpy_view(self._adjoint, y)

    @cached_property
    def _can_use_numpy_view(self) -> bool:
        """Whether CPU tensors may be processed as NumPy views, which requires that no constant is a tensor."""
        values = (constant.original_value for node in self.walk() for constant in node.constants)
        return self.basis == "proved" and not any(map(is_tensor, values))

    def add_adjoint(self, y: Array, total: Array, factor: complex = 1.0) -> Array:
        """Add a multiple of the adjoint's output to an array.

        Parameters
        ----------
        y : ndarray or torch.Tensor
            Array of shape `output_shape`; it is not validated.
        total : ndarray or torch.Tensor
            Array of shape `input_shape`. It may be overwritten.
        factor : complex, default 1.0
            Multiplier of ``L* y``.

        Returns
        -------
        ndarray or torch.Tensor
            ``total + factor * L* y``.
        """
        return add_scaled(1, total, factor, self._adjoint(y), reuse=True)

    def normal(self, x: Array) -> Array:
        """Apply the normal operator.

        Parameters
        ----------
        x : ndarray or torch.Tensor
            Array of shape `input_shape`.

        Returns
        -------
        ndarray or torch.Tensor
            ``L* L x``, of shape `input_shape`.
        """
        return self.adjoint(self(x))

    def with_adjoint(self, K: Any, varying: Callable[[int], Any] | None = None) -> "LinearOperator":
        """Return this operator with an unmatched adjoint; see `rv.mismatch`.

        Parameters
        ----------
        K : LinearOperator or matrix
            Back-projector that `solve` uses in place of the adjoint. It maps `output_shape` to `input_shape`.
        varying : callable, optional
            ``varying(n)`` returns the back-projector for step n of forward-backward. The distances of these
            back-projectors from `K` must have a finite sum.

        Returns
        -------
        LinearOperator
            An operator with the same forward map, whose adjoint is `K`.
        """
        return Unmatched(self, K, varying)

    @cached_property
    def H(self) -> "LinearOperator":
        """The adjoint operator with respect to the inner product Re⟨·,·⟩."""
        return Adjoint(self)

    def norm(self) -> float:
        """Return the operator norm.

        Returns
        -------
        float
            The largest singular value, or an estimate that is at most a few per cent above it.
        """
        return self.get_norm_bound().value

    def get_norm_bound(self, like: Array = None) -> Bound:
        """Return `norm()` together with its provenance. The result is cached.

        Parameters
        ----------
        like : ndarray or torch.Tensor, optional
            Array that selects the library, device and dtype of a numerical estimate. Default: `create_prototype()`.

        Returns
        -------
        Bound
            The upper bound `value`, and its `basis`: "proved", "declared" or "estimated".
        """
        if self._norm is None:
            self._norm = self._get_known_norm() or bound_norm(self, self.create_prototype() if like is None else like)
        return self._norm

    def walk(self) -> Iterator["LinearOperator"]:
        """Iterate over the operator's expression tree.

        Yields
        ------
        LinearOperator
            This operator, then its parts in depth-first order.
        """
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def own_basis(self) -> Provenance:
        """The provenance of this node's adjoint, excluding its parts."""
        return get_provenance(self)

    @property
    def basis(self) -> Provenance:
        """The weakest provenance of the adjoints in the expression tree."""
        return get_weakest_provenance(*(node.own_basis for node in self.walk()))

    @property
    def is_complex(self) -> bool:
        """Whether the operator can map real input to complex output."""
        values = (constant.value for node in self.walk() for constant in node.constants)
        return any(node._makes_complex for node in self.walk()) or any(map(is_complex, values))

    @cached_property
    def is_learned(self) -> bool:
        """Whether the operator contains a tensor that requires a gradient."""
        return any(constant.is_learned for node in self.walk() for constant in node.constants)

    def create_prototype(self) -> Array:
        """Create an array with the operator's default library, device and dtype.

        Returns
        -------
        ndarray or torch.Tensor
            An array that contains a single zero.
        """
        zero = np.zeros(1, complex if self.is_complex else float)
        templates = [node.input_template for node in self.walk() if node.input_template is not None]
        return convert_like(zero, templates[0]) if templates else zero

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, LinearOperator):
            return Composition(self, other)
        return self(other)

    def __rmatmul__(self, matrix: Any) -> "LinearOperator":
        return Composition(convert_operand(matrix), self)

    def __add__(self, other: "LinearOperator") -> "LinearOperator":
        return OperatorSum(self, other) if isinstance(other, LinearOperator) else NotImplemented

    def __sub__(self, other: "LinearOperator") -> "LinearOperator":
        return self + -other if isinstance(other, LinearOperator) else NotImplemented

    def __neg__(self) -> "LinearOperator":
        return ScaledOperator(-1.0, self)

    def __rmul__(self, c: complex) -> "LinearOperator":
        if not isinstance(c, numbers.Complex):
            raise TypeError(
                f"c * {self!r} requires a number c, got {type(c).__name__}; for an array use rv.Diagonal(c) @ A"
            )
        return ScaledOperator(float(c) if isinstance(c, numbers.Real) else complex(c), self)

    def __mul__(self, other: object) -> "LinearOperator":
        raise TypeError("A * x is ambiguous: write c * A to scale, A @ x to apply and A @ B to compose")

    def __repr__(self) -> str:
        return type(self).__name__


def _multiply_scales(*factors: float | None) -> float | None:
    """Return the product of `factors`, or None if one of them is None or zero."""
    return None if None in factors else math.prod(factor for factor in factors if factor is not None) or None


def _merge_mixed_axes(first: LinearOperator, second: LinearOperator) -> tuple[int, ...] | None:
    if first.mixed_axes is None or second.mixed_axes is None:
        return None
    return tuple(sorted({*first.mixed_axes, *second.mixed_axes}))


class Adjoint(LinearOperator):
    """The adjoint of `operator`."""

    def __init__(self, operator: LinearOperator) -> None:
        self.parts = (operator,)
        self.H = operator
        self.input_shape = operator.output_shape
        self.output_shape = operator.input_shape
        self.gram_scale = operator.frame_scale
        self.frame_scale = operator.gram_scale
        self._forward, self._adjoint = operator._adjoint, operator._forward  # type: ignore[method-assign, assignment]

    def get_analytic_norm_bound(self) -> Bound | None:
        return self.H.get_analytic_norm_bound()

    def get_norm_bound(self, like: Array = None) -> Bound:
        return self.H.get_norm_bound(like)

    def matrix(self) -> Any:
        matrix = self.H.matrix()
        return None if matrix is None else matrix.conj().T

    def __repr__(self) -> str:
        return f"{self.H!r}.H"


class ScaledOperator(LinearOperator):
    """The operator ``factor * operator``."""

    def __init__(self, factor: complex, operator: LinearOperator) -> None:
        if not cmath.isfinite(factor):
            raise ValueError(f"the factor that multiplies {operator!r} must be finite, got {factor}")
        self.factor = factor
        self.operator = operator
        self.parts = (operator,)
        self.input_shape = operator.input_shape
        self.output_shape = operator.output_shape
        self.gram_scale = _multiply_scales(abs(factor) ** 2, operator.gram_scale)
        self.frame_scale = _multiply_scales(abs(factor) ** 2, operator.frame_scale)
        self.blocks = operator.blocks
        self.mixed_axes = operator.mixed_axes
        self._makes_complex = isinstance(factor, complex)
        self.has_fast_normal = operator.has_fast_normal
        self.envelope_axes = operator.envelope_axes
        if operator.diagonal:
            self.diagonal = Constant(factor * operator.diagonal.value, "the diagonal")

    @cached_property
    def min_singular_value_bound(self) -> float:  # type: ignore[override]
        return abs(self.factor) * self.operator.min_singular_value_bound

    def _forward(self, x: Array) -> Array:
        return multiply_elementwise(self.factor, self.operator._forward(x))

    def _adjoint(self, y: Array) -> Array:
        return multiply_elementwise(self.factor.conjugate(), self.operator._adjoint(y))

    def add_adjoint(self, y: Array, total: Array, factor: complex = 1.0) -> Array:
        return self.operator.add_adjoint(y, total, factor * self.factor.conjugate())

    def normal(self, x: Array) -> Array:
        return abs(self.factor) ** 2 * self.operator.normal(x)

    def get_normal_envelope(self, basis: SpectralBasis, like: Array) -> tuple[Array, Bound] | None:
        bound = self.operator.get_normal_envelope(basis, like)
        return bound and (bound[0], Bound(abs(self.factor) ** 2 * bound[1].value, bound[1].basis))

    def get_analytic_norm_bound(self) -> Bound | None:
        return derive_bound(lambda norm: abs(self.factor) * norm, self.operator.get_analytic_norm_bound())

    def get_norm_bound(self, like: Array = None) -> Bound:
        norm = self.operator.get_norm_bound(like)
        return Bound(abs(self.factor) * norm.value, norm.basis)

    def get_spectrum(self, basis: SpectralBasis, like: Array) -> Array | None:
        spectrum = self.operator.get_spectrum(basis, like)
        return None if spectrum is None else self.factor * spectrum

    def get_normal_spectrum(self, basis: SpectralBasis, like: Array) -> Array | None:
        spectrum = self.operator.get_normal_spectrum(basis, like)
        return None if spectrum is None else abs(self.factor) ** 2 * spectrum

    def matrix(self) -> Any:
        matrix = self.operator.matrix()
        return None if matrix is None else self.factor * matrix

    def __repr__(self) -> str:
        return f"({self.factor:.4g} * {self.operator!r})"


class Composition(LinearOperator):
    """The operator ``outer @ inner``."""

    def __init__(self, outer: LinearOperator, inner: LinearOperator) -> None:
        if outer.input_shape != inner.output_shape:
            raise ValueError(
                f"{outer!r} takes shape {outer.input_shape}, but {inner!r} returns shape {inner.output_shape}"
            )
        self.outer, self.inner = self.parts = outer, inner
        self.input_shape = inner.input_shape
        self.output_shape = outer.output_shape
        self.gram_scale = _multiply_scales(outer.gram_scale, inner.gram_scale)
        self.frame_scale = _multiply_scales(outer.frame_scale, inner.frame_scale)
        self.blocks = inner.blocks
        self.mixed_axes = inner.mixed_axes if outer.gram_scale else _merge_mixed_axes(outer, inner)
        self.has_fast_normal = outer.has_fast_normal
        self.envelope_axes = outer.envelope_axes

    @cached_property
    def min_singular_value_bound(self) -> float:  # type: ignore[override]
        return self.outer.min_singular_value_bound * self.inner.min_singular_value_bound

    def _forward(self, x: Array) -> Array:
        return self.outer._forward(self.inner._forward(x))

    def _adjoint(self, y: Array) -> Array:
        return self.inner._adjoint(self.outer._adjoint(y))

    def add_adjoint(self, y: Array, total: Array, factor: complex = 1.0) -> Array:
        return self.inner.add_adjoint(self.outer._adjoint(y), total, factor)

    def normal(self, x: Array) -> Array:
        return self.inner._adjoint(self.outer.normal(self.inner(x)))

    def get_normal_envelope(self, basis: SpectralBasis, like: Array) -> tuple[Array, Bound] | None:
        return self.outer.get_normal_envelope(basis, like) if self.inner._is_inclusion else None

    def get_analytic_norm_bound(self) -> Bound | None:
        return derive_bound(
            lambda a, b: a * b, self.outer.get_analytic_norm_bound(), self.inner.get_analytic_norm_bound()
        )

    def get_normal_spectrum(self, basis: SpectralBasis, like: Array) -> Array | None:
        if self.outer.gram_scale is None and self.inner.get_spectrum(basis, like) is None:
            return None
        outer = self.outer.get_normal_spectrum(basis, like)
        inner = self.inner.get_normal_spectrum(basis, like)
        return None if outer is None or inner is None else outer * inner

    def matrix(self) -> Any:
        outer = self.outer.matrix()
        inner = self.inner.matrix()
        return None if outer is None or inner is None else outer @ inner

    def __repr__(self) -> str:
        return f"{self.outer!r} @ {self.inner!r}"


class OperatorSum(LinearOperator):
    """The operator ``first + second``."""

    def __init__(self, first: LinearOperator, second: LinearOperator) -> None:
        if (first.input_shape, first.output_shape) != (second.input_shape, second.output_shape):
            raise ValueError(
                f"cannot add {first!r}, {first.input_shape} → {first.output_shape}, and {second!r}, "
                f"{second.input_shape} → {second.output_shape}"
            )
        self.first, self.second = self.parts = first, second
        self.input_shape = first.input_shape
        self.output_shape = first.output_shape
        self.blocks = first.blocks and second.blocks and first.blocks | second.blocks
        self._is_disjoint = bool(first.blocks and second.blocks and not first.blocks & second.blocks)
        if self._is_disjoint and first.frame_scale and second.frame_scale:
            self.frame_scale = first.frame_scale + second.frame_scale

    def _forward(self, x: Array) -> Array:
        if isinstance(self.second, ScaledOperator):
            # Fusing the scaling with the addition saves one pass over the output.
            return add_scaled(1, self.first._forward(x), self.second.factor, self.second.operator._forward(x))
        return add_scaled(1, self.first._forward(x), 1, self.second._forward(x))

    def _adjoint(self, y: Array) -> Array:
        return add_scaled(1, self.first._adjoint(y), 1, self.second._adjoint(y))

    def add_adjoint(self, y: Array, total: Array, factor: complex = 1.0) -> Array:
        return self.second.add_adjoint(y, self.first.add_adjoint(y, total, factor), factor)

    def get_analytic_norm_bound(self) -> Bound | None:
        bounds = self.first.get_analytic_norm_bound(), self.second.get_analytic_norm_bound()
        return derive_bound(math.hypot, *bounds) if self._is_disjoint else sum_bounds(*bounds)

    def matrix(self) -> Any:
        first = self.first.matrix()
        second = self.second.matrix()
        return None if first is None or second is None else first + second

    def __repr__(self) -> str:
        return f"({self.first!r} + {self.second!r})"


def as_back_projector(K: Any, H: LinearOperator) -> LinearOperator:
    """Convert `K` to an operator, and check that it has the shapes of the adjoint of `H`."""
    if callable(K) and not isinstance(K, LinearOperator) and not hasattr(K, "rmatvec"):
        raise TypeError(
            "K must be an operator or a matrix, because the mismatch analysis needs the true adjoint of K: "
            "pass rv.Operator(K, adjoint_of_K, H.output_shape, H.input_shape)"
        )
    back_projector = convert_operand(K)
    if (back_projector.input_shape, back_projector.output_shape) != (H.output_shape, H.input_shape):
        raise ValueError(
            f"K must map shape {H.output_shape} to {H.input_shape}, like the adjoint of {H!r}; "
            f"got {back_projector.input_shape} to {back_projector.output_shape}"
        )
    return back_projector


class Unmatched(LinearOperator):
    """The operator `H` with `K` in place of its adjoint.

    If an objective contains one, `solve` computes a fixed point instead of a minimiser.
    """

    def __init__(self, H: LinearOperator, K: Any, varying: Callable[[int], Any] | None) -> None:
        if varying is not None and not callable(varying):
            raise TypeError(f"varying must be a function that maps the step index to K, got {varying!r}")
        self.projector = H
        self.back_projector = as_back_projector(K, H)
        self.parts = (self.projector, self.back_projector)
        self.input_shape = H.input_shape
        self.output_shape = H.output_shape
        self.varying = varying

    def _forward(self, x: Array) -> Array:
        return self.projector._forward(x)

    def _adjoint(self, y: Array) -> Array:
        return self.back_projector._forward(y)

    def get_norm_bound(self, like: Array = None) -> Bound:
        return self.projector.get_norm_bound(like)

    def __repr__(self) -> str:
        return f"{self.projector!r}.with_adjoint({self.back_projector!r})"


def find_unmatched(nodes: Iterable[LinearOperator]) -> list[Unmatched]:
    return [node for node in nodes if isinstance(node, Unmatched)]
