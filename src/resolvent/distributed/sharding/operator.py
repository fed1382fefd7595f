"""An operator whose row blocks stay on the workers."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from resolvent.backend.arrays import Array, is_tensor
from resolvent.backend.dask_executor import Client, count_worker_threads
from resolvent.backend.fft.bases import SpectralBasis
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_shape
from resolvent.distributed.sharding.design import ShardedDesign
from resolvent.distributed.sharding.row_blocks import Block, BlockInfo, RowBlocks
from resolvent.fixedpoint.bounds import Bound, Provenance, derive_bound, get_weakest_provenance
from resolvent.operators.filters.gradient import as_axes
from resolvent.operators.host import HostOperator
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import Matrix, is_sparse
from resolvent.operators.tomography.projection import Projector
from resolvent.operators.transforms.fourier import Sense


def _apply_forward(block: Block, x: np.ndarray) -> np.ndarray:
    return block.operator(x)


def _apply_adjoint(block: Block, y: np.ndarray) -> np.ndarray:
    return block.operator.adjoint(y)


def _apply_normal(block: Block, x: np.ndarray) -> np.ndarray:
    return block.operator.normal(x)


def _get_norm_bound(block: Block) -> Bound | None:
    return block.operator.get_analytic_norm_bound()


def _require_compatible_shapes(infos: Sequence[BlockInfo], axis: int) -> None:
    signatures = {
        (info.input_shape, len(info.output_shape), info.output_shape[:axis], info.output_shape[axis + 1 :])
        for info in infos
    }
    if len(signatures) > 1:
        shapes = ", ".join(sorted({f"{info.input_shape} → {info.output_shape}" for info in infos}))
        raise ValueError(
            f"blocks must have the same input shape, and output shapes that differ only along axis {axis}; got {shapes}"
        )


class Sharded(HostOperator):
    """A linear operator whose row blocks stay on the workers of a Dask cluster.

    It maps x to the concatenation of A₁x, A₂x, … along `axis`. Only x and the outputs of the blocks are transferred. A
    block that is lost with its worker is created again on another.

    Parameters
    ----------
    blocks : list
        The blocks. Each is an operator, a matrix, a Dask future of either, or a function without arguments that
        creates one on its worker, for example from a file. All must have the same input shape.
    client : distributed.Client
        The client of the cluster.
    axis : int, default 0
        The output axis along which the blocks are concatenated.

    Examples
    --------
    >>> import resolvent as rv
    >>> with rv.distributed.local_cluster(2) as client:  # doctest: +SKIP
    ...     Sharded([np.eye(2), np.ones((1, 2))], client)(np.array([1.0, 2.0]))
    array([1., 2., 3.])
    """

    supports_complex = True
    # `normal` takes one round trip to the workers instead of two.
    has_cheap_gram = True
    _original: LinearOperator | None = None
    """The operator that `shard` divided, whose known bounds also hold for this one."""

    def __init__(self, blocks: Sequence[Any], client: Client, axis: int = 0) -> None:
        if not isinstance(blocks, list | tuple) or not blocks:
            raise TypeError(
                f"blocks must be a list of at least one block, got {type(blocks).__name__}; "
                "use rv.distributed.shard to divide one operator"
            )
        self._blocks = RowBlocks(blocks, client)
        infos = self._blocks.infos
        first_shape = infos[0].output_shape
        (self._axis,) = as_axes(axis, len(first_shape), "axis")
        _require_compatible_shapes(infos, self._axis)
        self._block_ends = np.cumsum([info.output_shape[self._axis] for info in infos])
        self.input_shape = infos[0].input_shape
        self.output_shape = (*first_shape[: self._axis], int(self._block_ends[-1]), *first_shape[self._axis + 1 :])
        self._makes_complex = any(info.is_complex for info in infos)
        self.has_fast_normal = all(info.has_fast_normal for info in infos)
        self.cost_per_apply = sum(info.cost_per_apply for info in infos)
        self.design = ShardedDesign(self._blocks) if all(info.matrix for info in infos) else None

    def _copy_bounds_from(self, original: LinearOperator) -> "Sharded":
        """Make the planner treat this operator like `original`, whose norm estimates then run on the workers."""
        self._original = copy.copy(original)
        vars(self._original)["normal"] = self.normal
        self.envelope_axes = original.envelope_axes
        self.has_cheap_gram = original.has_cheap_gram
        return self

    def _apply_host_forward(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate(self._blocks.map_blocks(_apply_forward, x), self._axis)

    def _apply_host_adjoint(self, y: np.ndarray) -> np.ndarray:
        return self._blocks.sum_blocks(_apply_adjoint, per_block=np.split(y, self._block_ends[:-1], self._axis))

    def normal(self, x: Array) -> Array:
        return super().normal(x) if is_tensor(x) else self._blocks.sum_blocks(_apply_normal, x)

    @property
    def own_basis(self) -> Provenance:
        return get_weakest_provenance(*(info.basis for info in self._blocks.infos))

    def _get_known_norm(self) -> Bound | None:
        return self._original._get_known_norm() if self._original else None

    @cached_property
    def _analytic_norm_bound(self) -> Bound | None:
        return (
            self._original.get_analytic_norm_bound()
            if self._original
            else derive_bound(math.hypot, *self._blocks.map_blocks(_get_norm_bound))
        )

    def get_analytic_norm_bound(self) -> Bound | None:
        return self._analytic_norm_bound

    def get_normal_envelope(self, basis: SpectralBasis, like: Array) -> tuple[Array, Bound] | None:
        return self._original.get_normal_envelope(basis, like) if self._original else None

    def __repr__(self) -> str:
        description = self._original or f"{self.input_shape} → {self.output_shape}"
        return f"Sharded({description} in {len(self._block_ends)} blocks)"


def shard(A: LinearOperator | ArrayLike, client: Client, blocks: int | None = None) -> Sharded:
    """Divide an operator or a matrix into row blocks on the workers of a Dask cluster.

    Parameters
    ----------
    A : Radon, FanBeam, Sense or array_like
        A projector is divided by views, `Sense` by coils, and a dense, sparse or Dask matrix by rows. The workers read
        the chunks of a Dask array themselves.
    client : distributed.Client
        The client of the cluster.
    blocks : int, optional
        Number of blocks. Default: one per worker thread; for a Dask array, its existing chunks of rows.

    Returns
    -------
    Sharded
        An operator that is equivalent to `A`. The estimators also accept a sharded matrix as `X`.

    Examples
    --------
    >>> import resolvent as rv
    >>> with rv.distributed.local_cluster(2) as client:  # doctest: +SKIP
    ...     shard(np.eye(4), client)
    Sharded((4,) → (4,) in 2 blocks)
    """
    (block_count,) = as_shape(count_worker_threads(client) if blocks is None else blocks, "blocks")

    def split_range(length: int) -> list[slice]:
        count = min(block_count, length)
        return [slice(*bounds) for bounds in pairwise(length * index // count for index in range(count + 1))]

    if isinstance(A, Projector):
        # The geometry is sent without its ray tables, which each worker computes for its own views.
        geometry = A.with_shape(A.input_shape, slice(1))
        geometry.angles = A.angles
        views = [partial(geometry.with_shape, A.input_shape, part) for part in split_range(len(A.angles))]
        return Sharded(views, client, axis=-2)._copy_bounds_from(A)
    if isinstance(A, Sense):
        coils = [Sense(A.coils.host[part], A._mask.host != 0, A._axes) for part in split_range(A.output_shape[0])]
        return Sharded(coils, client)._copy_bounds_from(A)
    matrix: Any = A.entries if isinstance(A, Matrix) and len(A.input_shape) == 1 else A
    if isinstance(matrix, LinearOperator) or np.ndim(matrix) != 2 or 0 in np.shape(matrix):
        raise TypeError(
            f"A must be a projector, a Sense operator or a non-empty matrix, got {type(A).__name__}; "
            "pass blocks of your own to rv.distributed.Sharded"
        )
    if hasattr(matrix, "to_delayed"):
        rows = matrix.rechunk({1: -1} if blocks is None else {0: -(-len(matrix) // block_count), 1: -1})
        return Sharded(client.compute(list(rows.to_delayed().ravel())), client)
    if is_sparse(matrix):
        matrix = matrix.tocsr()
    elif not is_tensor(matrix):
        matrix = np.asarray(matrix)
    return Sharded([matrix[part] for part in split_range(matrix.shape[0])], client)
