"""Row blocks of an operator that stay on the workers, and calls of a function on all of them."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import batched, cycle
from typing import Any, NamedTuple

import numpy as np

from resolvent.backend.arrays import Shape
from resolvent.backend.dask_executor import Client, broadcast_value, list_workers, submit_job, translate_cluster_errors
from resolvent.backend.optional_dependencies import import_optional
from resolvent.fixedpoint.bounds import Provenance
from resolvent.operators.function_operator import require_true_adjoints
from resolvent.operators.linear import LinearOperator, find_unmatched
from resolvent.operators.matrix import Matrix, as_operator, is_sparse
from resolvent.schemes.working_set.design import Design, as_design

# With more blocks than this, shared arguments are relayed and results are summed in groups of this size.
_GROUP_SIZE = 8
_ADDRESS_REFRESH_SECONDS = 2


class MatrixInfo(NamedTuple):
    dtype: np.dtype
    entry_count: int
    is_sparse: bool


class BlockInfo(NamedTuple):
    """The properties of a block that the calling process needs."""

    input_shape: Shape
    output_shape: Shape
    is_complex: bool
    basis: Provenance
    has_fast_normal: bool
    cost_per_apply: float
    matrix: MatrixInfo | None
    """None unless the block is a real matrix."""


class Block:
    """One block, which exists only on its worker."""

    def __init__(self, source: Any) -> None:
        is_loader = callable(source) and not isinstance(source, LinearOperator) and not hasattr(source, "shape")
        self.operator = as_operator(source() if is_loader else source)
        self._design_cache: dict[bytes, Design] = {}
        if find_unmatched(self.operator.walk()):
            raise ValueError("a block must have its true adjoint; call with_adjoint on the sharded operator instead")
        require_true_adjoints(self.operator.walk(), self.operator.create_prototype())

    def __sizeof__(self) -> int:
        """Return the size of the block's arrays, which Dask compares with the cost of waiting for a busy worker."""
        constants = (constant for node in self.operator.walk() for constant in node.constants)
        return sum(getattr(constant.value, "nbytes", 0) for constant in constants)

    def get_info(self) -> BlockInfo:
        A = self.operator
        matrix = None
        if isinstance(A, Matrix) and len(A.input_shape) == 1 and not A.is_complex:
            matrix = MatrixInfo(A.entries.dtype, A.entries.size, is_sparse(A.entries))
        cost = sum(node.cost_per_apply or 0 for node in A.walk())
        return BlockInfo(A.input_shape, A.output_shape, A.is_complex, A.basis, A.has_fast_normal, cost, matrix)

    def get_design(self, shift: np.ndarray | None) -> Design:
        """Return the matrix with `shift` subtracted from every row. The most recent result is cached."""
        key = b"" if shift is None else shift.tobytes()
        if (design := self._design_cache.get(key)) is None:
            assert isinstance(self.operator, Matrix)
            matrix = self.operator.entries
            if shift is not None and is_sparse(matrix):
                shift = type(matrix)(np.ones((matrix.shape[0], 1), shift.dtype)) @ type(matrix)(shift[None])
            design = as_design(matrix if shift is None else matrix - shift)
            self._design_cache = {key: design}
        return design


def _sum_arrays(*arrays: Any) -> Any:
    return reduce(np.add, arrays)


def _call_on_block(function: Callable[..., Any], arguments: tuple, block: Block, relayed_arguments: tuple = ()) -> Any:
    # Arrays may arrive read-only, for which Numba would compile every kernel again.
    writable_arguments = (
        np.require(argument, requirements="W") if isinstance(argument, np.ndarray) else argument
        for argument in (*arguments, *relayed_arguments)
    )
    return function(block, *writable_arguments)


class RowBlocks:
    """The handles of blocks that are assigned to the workers in round-robin order. A future stays on its worker."""

    def __init__(self, sources: Sequence[Any], client: Client) -> None:
        future_type = import_optional("distributed", "dask").Future
        self._client = client
        names = sorted((worker["name"] for worker in list_workers(client)), key=str) or [None]
        self._worker_names = [
            None if isinstance(source, future_type) else name for source, name in zip(sources, cycle(names))
        ]
        self._addresses_by_name: dict[object, str] = {}
        self._refresh_time = -math.inf
        self._futures = [
            submit_job(client, Block, source)
            if isinstance(source, future_type)
            else submit_job(client, partial(Block, source), preferred_worker=address)
            for source, address in zip(sources, self._get_worker_addresses())
        ]
        self.infos: list[BlockInfo] = self.map_blocks(Block.get_info)

    def _get_worker_addresses(self) -> list[str | None]:
        """Return the address of each block's worker, or None if it is not alive. A restarted worker keeps its name."""
        if time.monotonic() > self._refresh_time + _ADDRESS_REFRESH_SECONDS:
            self._addresses_by_name = {worker["name"]: worker["address"] for worker in list_workers(self._client)}
            self._refresh_time = time.monotonic()
        return [self._addresses_by_name.get(name) for name in self._worker_names]

    def _submit_calls(self, function: Callable[..., Any], shared: tuple, per_block: Sequence[Any] | None) -> list[Any]:
        addresses = self._get_worker_addresses()
        arguments: list[tuple] = [()] * len(self._futures) if per_block is None else [(value,) for value in per_block]
        dependencies = [[future] for future in self._futures]
        if len(self._futures) > _GROUP_SIZE and shared:
            # The shared arguments are sent once, and the first worker of each group relays them to the others.
            source = broadcast_value(self._client, shared)
            for start in range(0, len(dependencies), _GROUP_SIZE):
                relay = submit_job(self._client, tuple, source, preferred_worker=addresses[start])
                for futures in dependencies[start : start + _GROUP_SIZE]:
                    futures.append(relay)
        else:
            arguments = [(*block_arguments, *shared) for block_arguments in arguments]
        jobs = (partial(_call_on_block, function, block_arguments) for block_arguments in arguments)
        return [
            submit_job(self._client, job, *futures, preferred_worker=address)
            for job, futures, address in zip(jobs, dependencies, addresses)
        ]

    def _gather_results(self, futures: list[Any]) -> list[Any]:
        with translate_cluster_errors():
            return self._client.gather(futures)

    def map_blocks(
        self, function: Callable[..., Any], *shared: Any, per_block: Sequence[Any] | None = None
    ) -> list[Any]:
        """Return `function(block, *shared)` for every block; its entry of `per_block`, if any, precedes `shared`."""
        return self._gather_results(self._submit_calls(function, shared, per_block))

    def sum_blocks(
        self, function: Callable[..., Any], *shared: Any, per_block: Sequence[Any] | None = None
    ) -> np.ndarray:
        """Return the sum of the results of `map_blocks`, reduced on the workers in a tree of fixed order."""
        futures = self._submit_calls(function, shared, per_block)
        while len(futures) > _GROUP_SIZE:
            futures = [submit_job(self._client, _sum_arrays, *group) for group in batched(futures, _GROUP_SIZE)]
        return np.require(_sum_arrays(*self._gather_results(futures)), requirements=["C", "W", "A"])
