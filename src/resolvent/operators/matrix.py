"""Dense and sparse matrices as operators, and the conversion of SciPy and PyLops operators."""

import math
import sys
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from resolvent.backend.arrays import (
    Array,
    cast,
    convert_like,
    get_namespace,
    is_complex,
    is_double,
    is_gradient_tracked,
    is_on_device,
    is_tensor,
    to_numpy,
    zeros,
)
from resolvent.backend.constant import Constant, DeviceCachedArray
from resolvent.backend.cpu.jit import is_kernel_compatible
from resolvent.backend.fft.bases import reshape_along_axis
from resolvent.backend.types import ArrayLike
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.function_operator import Operator
from resolvent.operators.linear import LinearOperator, convert_operand
from resolvent.operators.sparse_kernels import MIN_NONZERO_COUNT, multiply_sparse


class ForeignMatrix(Protocol):
    """A SciPy sparse matrix, or a SciPy or PyLops linear operator."""

    @property
    def shape(self) -> tuple[int, ...]: ...


type OperatorLike = LinearOperator | ForeignMatrix | ArrayLike
"""An object that `as_operator` accepts."""

# Up to this many rows or columns, computing all singular values costs no more than estimating the largest.
_MAX_EXACT_NORM_SIZE = 400
# Number of calls of `normal` after which a matrix with a cheap Gram matrix forms it.
_CALLS_BEFORE_GRAM = 5


def is_sparse(matrix: object) -> bool:
    """Return whether `matrix` is a SciPy sparse matrix, without importing `scipy.sparse`."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(matrix)


def as_dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if is_sparse(matrix) else matrix


def to_double_precision(matrix: Any) -> Any:
    """Return a dense or sparse matrix as float64 or complex128, copying it only if necessary."""
    return matrix.astype(np.result_type(matrix.dtype, float), copy=False)


def conjugate_transpose(matrix: Any) -> Any:
    """Return the conjugate transpose of a dense or sparse matrix.

    For a real matrix the result is a view, so that BLAS detects that its product with `matrix` is symmetric.
    """
    return (matrix.conj() if np.iscomplexobj(matrix) else matrix).T


def compute_gram(matrix: Any) -> Any:
    """Return ``A* A`` for a dense or sparse matrix A, in double precision."""
    matrix = to_double_precision(matrix)
    return conjugate_transpose(matrix) @ matrix


class Matrix(LinearOperator):
    """A dense matrix, applied to a vector or to an array with `columns` columns."""

    _normal_calls = 0

    def __init__(self, entries: Array, columns: int | None = None) -> None:
        self._entries = Constant(entries, "the matrix")
        self.constants = (self._entries,)
        self._set_shapes(self._entries.shape or (), columns)
        self.cost_per_apply = math.prod(self.output_shape) * self.input_shape[0]
        self.has_cheap_gram = 1.5 * self.output_shape[0] > self.input_shape[0]

    def normal(self, x: Array) -> Array:
        # Forming A*A costs about thirty applications. Afterwards it is cheaper to apply than A followed by A*.
        self._normal_calls += 1
        if (
            self.has_cheap_gram
            and self._normal_calls > _CALLS_BEFORE_GRAM
            and isinstance(x, np.ndarray)
            and is_double(x)
        ):
            return self.gram @ x
        return super().normal(x)

    @cached_property
    def gram(self) -> Any:
        """The Gram matrix of the columns, ``A* A``, in double precision."""
        return compute_gram(self.entries)

    @cached_property
    def outer(self) -> Any:
        """The Gram matrix of the rows, ``A A*``, in double precision."""
        return compute_gram(conjugate_transpose(self.entries))

    def _set_shapes(self, shape: tuple[int, ...], columns: int | None) -> None:
        if len(shape) != 2:
            raise ValueError(f"a matrix must have two axes, got shape {shape}")
        self._columns = columns
        trailing = () if columns is None else (columns,)
        self.output_shape, self.input_shape = ((size, *trailing) for size in shape)

    @property
    def entries(self) -> Any:
        return self._entries.host

    def _multiply_array(self, x: Array, transposed: bool) -> Array:
        """Return the product of the matrix, or of its unconjugated transpose, with `x`."""
        entries = self._entries.to_match(x)
        entries = entries.T if transposed else entries
        if entries.dtype == x.dtype:
            return entries.dot(x) if type(x) is np.ndarray else entries @ x
        return entries @ (x + 0j) if is_complex(entries) else entries @ x.real + 1j * (entries @ x.imag)

    @cached_property
    def _has_complex_entries(self) -> bool:
        return is_complex(self.constants[0].value)

    def _forward(self, x: Array) -> Array:
        return self._multiply_array(x, transposed=False)

    def _adjoint(self, y: Array) -> Array:
        if not self._has_complex_entries:
            return self._multiply_array(y, transposed=True)
        xp = get_namespace(y)
        return xp.conj(self._multiply_array(xp.conj(y), transposed=True))

    @cached_property
    def _gram_eigenvalues(self) -> np.ndarray | None:
        """The squared singular values in increasing order, or None if the matrix is large."""
        entries = self.entries
        if min(entries.shape) > _MAX_EXACT_NORM_SIZE:
            return None
        gram = self.gram if entries.shape[0] >= entries.shape[1] else self.outer
        return np.linalg.eigvalsh(as_dense(gram))

    @cached_property
    def exact_norm(self) -> Bound | None:  # type: ignore[override]
        eigenvalues = self._gram_eigenvalues
        return None if eigenvalues is None else Bound(math.sqrt(max(eigenvalues[-1], 0.0)))

    @cached_property
    def min_singular_value_bound(self) -> float:  # type: ignore[override]
        if self.output_shape < self.input_shape or (eigenvalues := self._gram_eigenvalues) is None:
            return 0.0
        return math.sqrt(max(eigenvalues[0] - 1e-12 * eigenvalues[-1], 0.0))

    def matrix(self) -> Any:
        if self._columns is None:
            return self.entries
        import scipy.sparse

        return scipy.sparse.kron(self.entries, scipy.sparse.eye_array(self._columns), format="csr")

    def __repr__(self) -> str:
        return f"Matrix({self.output_shape[0]} x {self.input_shape[0]})"


class SparseMatrix(Matrix):
    """A SciPy sparse matrix, which is never converted to a dense one."""

    def __init__(self, entries: Any, columns: int | None = None) -> None:
        import scipy.sparse

        self._set_shapes(entries.shape, columns)
        self._sparse = (scipy.sparse.csc_array if entries.format == "csc" else scipy.sparse.csr_array)(entries)
        self.constants = (Constant(self._sparse.data if self._sparse.nnz else [0.0], "the matrix"),)
        self.cost_per_apply = 4 * self._sparse.nnz * (columns or 1)
        self._entries_by_precision: dict[bool, tuple[Any, Any]] = {}

    @property
    def entries(self) -> Any:
        return self._sparse.astype(self.constants[0].value.dtype, copy=False)

    @cached_property
    def _coordinates(self) -> tuple[DeviceCachedArray, DeviceCachedArray]:
        """The row and column indices of the stored entries."""
        coo = self._sparse.tocoo()
        return DeviceCachedArray(coo.row.astype(np.int64)), DeviceCachedArray(coo.col.astype(np.int64))

    def _multiply_array(self, x: Array, transposed: bool) -> Array:
        if is_on_device(x) or is_gradient_tracked(x):
            rows, columns = (indices.to_match(x) for indices in self._coordinates[:: -1 if transposed else 1])
            products = reshape_along_axis(0, x.ndim, self.constants[0].to_match(x)[: len(rows)]) * x[columns]
            return zeros(self.input_shape if transposed else self.output_shape, products).index_add(0, rows, products)
        double = is_double(x)
        if double not in self._entries_by_precision:
            entries = self._sparse.astype(cast(self.constants[0].value[:1], double=double).dtype, copy=False)
            self._entries_by_precision[double] = entries, entries.T
        entries = self._entries_by_precision[double][transposed]
        if x.ndim == 1 and entries.nnz >= MIN_NONZERO_COUNT and is_kernel_compatible(entries.data, x):
            return multiply_sparse(entries, x)
        return convert_like(entries @ to_numpy(x), x) if is_tensor(x) else entries @ x


@convert_operand.register(object)
def as_operator(m: OperatorLike, columns: int | None = None) -> LinearOperator:
    """Convert a matrix, or a SciPy or PyLops operator, to a `LinearOperator`.

    Parameters
    ----------
    m : array_like, sparse matrix or operator
        Matrix of shape (n_rows, n_columns), or an object with `matvec` and `rmatvec`. A `LinearOperator` is returned
        unchanged.
    columns : int, optional
        If given, a matrix multiplies arrays of shape (n_columns, `columns`) instead of vectors.

    Returns
    -------
    LinearOperator
        The operator ``x -> m @ x``.

    Examples
    --------
    >>> as_operator([[1.0, 2.0], [3.0, 4.0]])([1.0, 1.0])
    array([3., 7.])
    """
    if isinstance(m, LinearOperator):
        return m
    if is_sparse(m):
        return SparseMatrix(m, columns)
    if not hasattr(m, "rmatvec"):
        return Matrix(m, columns)
    return _wrap_foreign_operator(m)


def _wrap_foreign_operator(m: Any) -> Operator:
    """Wrap a SciPy or PyLops operator. PyLops stores its array shapes in `dims` and `dimsd`."""
    output_shape = getattr(m, "dimsd", m.shape[:1])
    input_shape = getattr(m, "dims", m.shape[1:])
    return Operator(
        lambda x: m.matvec(x.reshape(-1)).reshape(output_shape),
        lambda y: m.rmatvec(y.reshape(-1)).reshape(input_shape),
        input_shape,
        output_shape,
        like=np.zeros(1, np.result_type(m.dtype, np.float32)),
    )
