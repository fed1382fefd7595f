"""The design matrix of a regression, accessed without a copy: dense in either memory order, or sparse."""

from functools import cached_property
from typing import Any

import numpy as np

from resolvent.backend.cpu.blas_threads import use_single_blas_thread
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import Matrix, is_sparse
from resolvent.schemes.working_set import design_kernels as kernels

# An empty index array selects all indices.
ALL_INDICES = np.empty(0, np.int64)
# Rows are copied for a Gram matrix in slabs of about this many entries, which fit in the cache.
_SLAB_ENTRIES = 2**17


def _sum_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    return sum(arrays[1:], arrays[0])


def _subtract_shift(matrix: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return matrix − shift. A float32 result is widened to float64 if the subtraction would round."""
    if matrix.dtype == np.float32:
        out = np.empty_like(matrix)
        is_column_major = not matrix.flags.c_contiguous
        lines, out_lines = (matrix.T, out.T) if is_column_major else (matrix, out)
        if kernels.try_subtract_exactly(lines, shift, is_column_major, out_lines):
            return out
    return np.subtract(matrix, shift, dtype=float)


class Design:
    """The matrix X of shape (n_samples, n_features). `features` are column indices, and results are float64."""

    is_sparse = False
    is_column_major = True
    """Whether a pass over a subset of the columns costs less than a pass over all."""
    is_remote = False
    """Whether the rows are on other machines, so that a Gram matrix costs far less than fetching its columns."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.n_samples, self.n_features = matrix.shape
        self.n_entries = matrix.size

    def compute_moments(self, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Return the rows Xᵀweights, (X²)ᵀweights and Xᵀvector, computed in one pass."""
        raise NotImplementedError

    def correlate_columns(self, vector: np.ndarray, features: np.ndarray = ALL_INDICES) -> np.ndarray:
        """Return X[:, features]ᵀ @ vector."""
        raise NotImplementedError

    def combine_columns(self, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return X[:, features] @ values."""
        raise NotImplementedError

    def compute_gram(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return X[:, features]ᵀ @ diag(weights) @ X[:, features]."""
        raise NotImplementedError

    def extract_columns(self, features: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return diag(scale) @ X[:, features] as compressed columns: starts, rows (empty if dense) and values."""
        raise NotImplementedError

    def _is_full_range(self, features: np.ndarray) -> bool:
        return len(features) == self.n_features and np.array_equal(features, np.arange(self.n_features))

    def count_entries(self, features: np.ndarray) -> int:
        """Return the number of entries stored in the columns `features`."""
        return self.n_samples * len(features)

    def shift_columns(self, features: np.ndarray, row: int) -> tuple["Design", np.ndarray]:
        """Return a copy in which X[row, features] is subtracted from those columns, and the shift of every column."""
        raise NotImplementedError


class DenseDesign(Design):
    def __init__(self, matrix: np.ndarray) -> None:
        super().__init__(matrix if matrix.flags.forc and matrix.flags.aligned else np.array(matrix, order="F"))
        self.is_column_major = self.matrix.flags.f_contiguous
        # The view is always read-only; otherwise Numba would compile every kernel twice.
        self._lines = (self.matrix.T if self.is_column_major else self.matrix).view()
        self._lines.flags.writeable = False

    def compute_moments(self, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        chunks = split_range(len(self._lines), self.n_entries)
        if not self.is_column_major:
            return _sum_arrays(run_parallel(kernels.compute_row_major_moments, chunks, self._lines, weights, vector))
        out = np.empty((3, self.n_features))
        run_parallel(kernels.compute_column_major_moments, chunks, self._lines, weights, vector, out)
        return out

    def correlate_columns(self, vector: np.ndarray, features: np.ndarray = ALL_INDICES) -> np.ndarray:
        count = len(features) or self.n_features
        if self.matrix.dtype == np.float64 and (not self.is_column_major or 2 * count > self.n_features):
            out = vector @ self.matrix
        elif self.is_column_major:
            out = np.empty(count)
            chunks = split_range(count, count * self.n_samples)
            run_parallel(kernels.correlate_lines, chunks, self._lines, features, vector, out)
            return out
        else:
            chunks = split_range(self.n_samples, self.n_entries)
            out = _sum_arrays(run_parallel(kernels.combine_lines, chunks, self._lines, ALL_INDICES, vector))
        return out[features] if len(features) else out

    def combine_columns(self, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        nonzero = values.nonzero()[0]
        features = features[nonzero]
        values = values[nonzero]
        cost = len(nonzero) * self.n_samples
        if self.is_column_major:
            chunks = split_range(len(nonzero), cost)
            return _sum_arrays(run_parallel(kernels.combine_lines, chunks, self._lines, features, values))
        out = np.empty(self.n_samples)
        chunks = split_range(self.n_samples, 4 * cost)
        run_parallel(kernels.correlate_selected_entries, chunks, self._lines, features, values, out)
        return out

    def copy_columns(
        self, features: np.ndarray, scale: np.ndarray, first_sample: int = 0, is_threaded: bool = True
    ) -> np.ndarray:
        """Return an array whose row k is scale·X[first_sample : first_sample + len(scale), features[k]]."""
        out = np.empty((len(features), len(scale)))
        kernel = kernels.copy_from_columns if self.is_column_major else kernels.copy_from_rows
        chunks = split_range(len(out) if self.is_column_major else len(scale), out.size * is_threaded)
        run_parallel(kernel, chunks, self._lines, features, first_sample, scale, out)
        return out

    def compute_gram(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        count = len(features)
        scale = np.sqrt(weights)
        needs_no_copy = (
            self.n_entries > _SLAB_ENTRIES
            and self._is_full_range(features)
            and self.matrix.dtype == np.float64
            and (weights == weights[0]).all()
        )
        slab_rows = max(_SLAB_ENTRIES // count, 2 * count)

        def compute_partial_gram(start: int, stop: int) -> np.ndarray:
            if needs_no_copy:
                rows = self.matrix[start:stop]
                products = rows.T @ rows
                return np.multiply(products, weights[0], out=products)
            gram: Any = None
            for first in range(start, stop, slab_rows):
                slab_scale = scale[first : min(first + slab_rows, stop)]
                slab = self.copy_columns(features, slab_scale, first, is_threaded=False)
                gram = slab @ slab.T if gram is None else gram + slab @ slab.T
            return gram

        # Every chunk allocates a Gram matrix, which is negligible only if X is tall.
        chunks = split_range(self.n_samples, count**2 * self.n_samples // 50 if self.n_samples > 8 * count else 0)
        if len(chunks) == 1:
            return compute_partial_gram(0, self.n_samples)
        # BLAS parallelises such a narrow product poorly.
        with use_single_blas_thread():
            return _sum_arrays(run_parallel(compute_partial_gram, chunks))

    def extract_columns(self, features: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        starts = np.arange(len(features) + 1) * self.n_samples
        return starts, np.empty(0, np.uint32), self.copy_columns(features, scale).ravel()

    def shift_columns(self, features: np.ndarray, row: int) -> tuple[Design, np.ndarray]:
        shift = np.zeros(self.n_features, self.matrix.dtype)
        shift[features] = self.matrix[row, features]
        return DenseDesign(_subtract_shift(self.matrix, shift)), shift


class SparseDesign(Design):
    is_sparse = True

    def __init__(self, matrix: Any) -> None:
        if matrix.format not in ("csr", "csc") or not matrix.has_canonical_format:
            matrix = matrix.tocsc(copy=True)
            matrix.sum_duplicates()
        super().__init__(matrix)
        self._csc = matrix.tocsc()
        self._csc_arrays = self._csc.indptr, self._csc.indices, self._csc.data
        # The overhead of each column is about the cost of four entries.
        self.n_entries += 4 * self.n_features

    @cached_property
    def _csr(self) -> Any:
        return self.matrix.tocsr()

    def compute_moments(self, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        out = np.empty((3, self.n_features))
        chunks = split_range(self.n_features, 4 * self.n_entries)
        run_parallel(kernels.compute_sparse_moments, chunks, *self._csc_arrays, weights, vector, out)
        return out

    def correlate_columns(self, vector: np.ndarray, features: np.ndarray = ALL_INDICES) -> np.ndarray:
        out = np.empty(len(features) or self.n_features)
        chunks = split_range(len(out), 3 * self.n_entries * len(out) // self.n_features)
        run_parallel(kernels.correlate_sparse_columns, chunks, *self._csc_arrays, features, vector, out)
        return out

    def combine_columns(self, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        return kernels.combine_sparse_columns(*self._csc_arrays, features, values, self.n_samples)

    def compute_gram(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self._is_full_range(features):
            csr_arrays = self._csr.indptr, self._csr.indices, self._csr.data
        else:
            # SciPy's validation would take longer than the products of a few columns.
            csc_arrays = self.extract_columns(features, np.ones(self.n_samples))
            csr_arrays = kernels.convert_csc_to_csr(*csc_arrays, self.n_samples)
        chunks = split_range(self.n_samples, len(csr_arrays[1]) ** 2 // self.n_samples)
        gram = _sum_arrays(run_parallel(kernels.compute_sparse_gram, chunks, *csr_arrays, weights, len(features)))
        kernels.fill_lower_triangle(gram)
        return gram

    def extract_columns(self, features: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return kernels.extract_sparse_columns(*self._csc_arrays, features, scale)

    def count_entries(self, features: np.ndarray) -> int:
        indptr = self._csc_arrays[0]
        return int((indptr[features + 1] - indptr[features]).sum())

    def shift_columns(self, features: np.ndarray, row: int) -> tuple[Design, np.ndarray]:
        # These columns are nearly constant, so they have zeros only in samples of negligible weight.
        shift = np.zeros(self.n_features, self.matrix.dtype)
        shift[features] = self._csc[:, features].tocsr()[[row]].toarray()[0]
        columns = _subtract_shift(self._csc[:, features].toarray(), shift[features])
        shifted = self._csc.astype(columns.dtype)
        shifted[:, features] = columns
        return SparseDesign(shifted), shift


def get_design(operator: object) -> Design | None:
    """Return the design of a matrix operator, local or sharded into row blocks; None for any other object."""
    if isinstance(operator, Matrix):
        return as_design(operator.entries)
    return getattr(operator, "design", None) if isinstance(operator, LinearOperator) else None


def as_design(matrix: Any) -> Design:
    if isinstance(matrix, Design):
        return matrix
    return SparseDesign(matrix) if is_sparse(matrix) else DenseDesign(matrix)
