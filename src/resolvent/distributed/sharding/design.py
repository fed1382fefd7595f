"""A design matrix in row blocks, for the working-set solver and the estimators."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from resolvent.distributed.sharding.row_blocks import Block, RowBlocks
from resolvent.schemes.working_set.design import ALL_INDICES, Design, as_design

# The functions below run on the workers. `shift` is subtracted from every row of the block.


def _compute_moments(shift: Any, block: Block, vectors: np.ndarray) -> np.ndarray:
    return block.get_design(shift).compute_moments(*np.ascontiguousarray(vectors.T))


def _correlate_columns(shift: Any, block: Block, vector: np.ndarray, features: np.ndarray) -> np.ndarray:
    return block.get_design(shift).correlate_columns(vector, features)


def _combine_columns(shift: Any, block: Block, features: np.ndarray, values: np.ndarray) -> np.ndarray:
    return block.get_design(shift).combine_columns(features, values)


def _compute_gram(shift: Any, block: Block, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    return block.get_design(shift).compute_gram(features, weights)


def _extract_columns(shift: Any, block: Block, features: np.ndarray) -> Any:
    return block.get_design(shift).matrix[:, features]


def _multiply_rows(shift: Any, block: Block, rows: np.ndarray, factor: np.ndarray) -> np.ndarray:
    matrix = block.get_design(shift).matrix
    return matrix[rows] @ factor if 2 * len(rows) < matrix.shape[0] else (matrix @ factor)[rows]


def _multiply_transpose(shift: Any, block: Block, factor: np.ndarray) -> np.ndarray:
    return block.get_design(shift).matrix.T @ factor


class ShardedDesign(Design):
    """A design whose rows are on the workers. It is its own `matrix`, with the array methods that estimators use.

    Selecting rows, such as those of a fold, copies no data: the other rows get the weight zero.
    """

    is_remote = True
    is_column_major = False
    ndim = 2
    __array_ufunc__ = None

    def __init__(self, blocks: RowBlocks) -> None:
        matrices = [info.matrix for info in blocks.infos if info.matrix]
        self._blocks = blocks
        self._row_offsets = np.cumsum([0, *(info.output_shape[0] for info in blocks.infos)])
        self._selected_rows = np.arange(self._row_offsets[-1])
        self._shift: np.ndarray | None = None
        self.dtype = np.result_type(*(matrix.dtype for matrix in matrices))
        self.is_sparse = all(matrix.is_sparse for matrix in matrices)
        self.shape = len(self._selected_rows), blocks.infos[0].input_shape[0]
        self.n_samples, self.n_features = self.shape
        self.n_entries = sum(matrix.entry_count for matrix in matrices)

    @property
    def matrix(self) -> "ShardedDesign":
        return self

    def __getitem__(self, rows: Any) -> "ShardedDesign":
        selection = copy.copy(self)
        # scikit-learn indexes with X[rows, ...].
        selection._selected_rows = self._selected_rows[rows[0] if isinstance(rows, tuple) else rows]
        selection.n_samples = len(selection._selected_rows)
        selection.shape = selection.n_samples, self.n_features
        return selection

    def _split_by_block(self, values: np.ndarray) -> list[np.ndarray]:
        """Scatter the values of the selected rows to all rows, with zeros elsewhere, and split them by block."""
        scattered = np.zeros((self._row_offsets[-1], *values.shape[1:]))
        np.add.at(scattered, self._selected_rows, values)
        return np.split(scattered, self._row_offsets[1:-1])

    def _sum_blocks(self, function: Callable[..., Any], row_values: np.ndarray, *shared: Any) -> np.ndarray:
        return self._blocks.sum_blocks(
            partial(function, self._shift), *shared, per_block=self._split_by_block(row_values)
        )

    def compute_moments(self, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self._sum_blocks(_compute_moments, np.column_stack([weights, vector]))

    def correlate_columns(self, vector: np.ndarray, features: np.ndarray = ALL_INDICES) -> np.ndarray:
        return self._sum_blocks(_correlate_columns, vector, features)

    def compute_gram(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._sum_blocks(_compute_gram, weights, features)

    def combine_columns(self, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        parts = self._blocks.map_blocks(partial(_combine_columns, self._shift), features, np.ascontiguousarray(values))
        return np.concatenate(parts)[self._selected_rows]

    def extract_columns(self, features: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        parts = self._blocks.map_blocks(partial(_extract_columns, self._shift), features)
        columns = scipy.sparse.vstack(list(map(scipy.sparse.csr_array, parts)), format="csr")[self._selected_rows]
        local_design = as_design(columns if self.is_sparse else columns.toarray())
        return local_design.extract_columns(np.arange(len(features)), scale)

    def count_entries(self, features: np.ndarray) -> int:
        return self.n_entries * len(features) // self.n_features

    def shift_columns(self, features: np.ndarray, row: int) -> tuple[Design, np.ndarray]:
        shift = np.zeros(self.n_features, self.dtype)
        shift[features] = self[[row]].correlate_columns(np.ones(1), features)
        shifted = copy.copy(self)
        shifted._shift = shift if self._shift is None else self._shift + shift
        return shifted, shift

    def __matmul__(self, factor: np.ndarray) -> np.ndarray:
        order = np.argsort(self._selected_rows, kind="stable")
        sorted_rows = self._selected_rows[order]
        rows_by_block = np.split(sorted_rows, np.searchsorted(sorted_rows, self._row_offsets[1:-1]))
        local_rows = [rows - offset for rows, offset in zip(rows_by_block, self._row_offsets)]
        parts = self._blocks.map_blocks(partial(_multiply_rows, self._shift), factor, per_block=local_rows)
        return np.concatenate(parts)[np.argsort(order)]

    def __rmatmul__(self, factor: np.ndarray) -> np.ndarray:
        return self._sum_blocks(_multiply_transpose, factor.T).T
