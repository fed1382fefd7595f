"""The Gram matrix of a layer's inputs, and products of weights with it and with its shifted inverse."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# `_compute_gram` splits a matrix only if each half has at least this many columns.
_MIN_BLOCK_COLUMNS = 128


def split_groups(matrix: Tensor, groups: int) -> Tensor:
    """Reshape (rows, columns) to (groups, rows, columns per group)."""
    return matrix.unflatten(1, (groups, -1)).transpose(0, 1)


def _multiply_blocks(weight: Tensor, blocks: Tensor) -> Tensor:
    """Multiply each unit's row of `weight` by the matrix of its group."""
    return (weight.unflatten(0, (len(blocks), -1)) @ blocks).flatten(0, 1)


def _compute_gram(blocks: Tensor) -> Tensor:
    """Return XᵀX for each block X. With many columns, only the upper block triangle is computed."""
    half = blocks.shape[-1] // 2
    if half < _MIN_BLOCK_COLUMNS:
        return blocks.mT @ blocks
    left, right = blocks[..., :half], blocks[..., half:]
    off_diagonal = left.mT @ right
    top = torch.cat([_compute_gram(left), off_diagonal], -1)
    bottom = torch.cat([off_diagonal.mT, _compute_gram(right)], -1)
    return torch.cat([top, bottom], -2)


class CorrelationMatrix:
    """The mean H of x·xᵀ over the rows of `inputs`, for each group, with x divided by `input_scales`."""

    def __init__(self, inputs: Tensor, groups: int) -> None:
        row_count = len(inputs)
        inputs = split_groups(inputs, groups)
        rms = torch.linalg.vector_norm(inputs, dim=1) / math.sqrt(row_count)
        positive_rms = rms[rms > 0]
        self.input_scales = rms.clamp(min=0.05 * float(positive_rms.median()) if len(positive_rms) else 1.0)
        """The root mean square of each input, as (groups, inputs), with a floor for nearly constant inputs."""
        column_norms = math.sqrt(row_count) * self.input_scales[:, None]
        # With far more inputs than rows, H = XᵀX is represented by its factor X, and `_gram` is the smaller XXᵀ.
        self._factor = inputs / column_norms if 2 * row_count < inputs.shape[-1] else None
        if self._factor is None:
            self._gram = _compute_gram(inputs).div_(column_norms).div_(column_norms.mT)
        else:
            self._gram = _compute_gram(self._factor.mT)

    def multiply_weight(self, weight: Tensor) -> Tensor:
        """Return weight·H."""
        if self._factor is None:
            return _multiply_blocks(weight, self._gram)
        return _multiply_blocks(_multiply_blocks(weight, self._factor.mT), self._factor)

    def create_shifted_inverse(self, shift: float) -> Callable[[Tensor], Tensor]:
        """Return the map weight ↦ weight·(H + shift·I)⁻¹."""
        shifted = self._gram.clone()
        shifted.diagonal(dim1=-2, dim2=-1).add_(shift)
        cholesky_factor = torch.linalg.cholesky(shifted)
        if self._factor is None:
            inverse = torch.cholesky_inverse(cholesky_factor)
            return lambda weight: _multiply_blocks(weight, inverse)
        # The Woodbury identity.
        whitened = torch.linalg.solve_triangular(cholesky_factor, self._factor, upper=False)
        return lambda weight: (weight - _multiply_blocks(_multiply_blocks(weight, whitened.mT), whitened)) / shift
