"""Sparse matrices whose entries are computed by a formula, applied on a device.

A formula has the signature `entry(row, column, term, parameters)` and returns pairs `(index, weight)`. The output at
`(row, column)` is the sum of `weight * source[index]` over all terms and pairs; indices outside the source are skipped.
The formula is written for scalars and may call the helpers of CPU kernels. The same code runs on scalars in a CUDA
kernel, and on index tensors in the reference implementation in PyTorch.

Hazard: `rebind_globals` achieves this by building new functions from the formula's `__code__`. Its docstring lists the
restrictions, which nothing checks. The CUDA path has been tested only under Numba's simulator, not on a GPU, so a
kernel is used only after it has reproduced the reference implementation on the device.
"""

import importlib
import math
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from resolvent.backend.arrays import Array, clip, get_namespace, is_tensor, sample_normal_like, zeros
from resolvent.backend.constant import Constant, DeviceCachedArray
from resolvent.backend.cuda.devices import is_cuda_fast_path_enabled, matches_reference, report_fallback

KERNEL_DEVICES = {"cuda"}
# The reference implementation computes this many matrix entries at a time.
_BLOCK_SIZE = 2**24
# It caches the entries of matrices up to this size.
_MAX_CACHED_ENTRIES = 2**20
_TENSOR_BUILTINS = {
    "int": lambda x: x.long(),
    "min": lambda a, b: clip(a, upper=b) if is_tensor(a) else clip(b, upper=a),
    "max": lambda a, b: clip(a, lower=b) if is_tensor(a) else clip(b, lower=a),
}
# Whether a kernel matched the reference implementation, by (formula, adjoint, dtype, device).
_kernel_validity: dict[object, bool] = {}


def rebind_globals(formula: Any, decorate: Callable[[Any], Any], overrides: dict[str, Any]) -> Any:
    """Copy `formula` and, recursively, its helpers, with `overrides` added to their globals and `decorate` applied.

    The copies are built from `__code__` alone, so `formula` and its helpers must meet these restrictions:

    - They have no closure variables and no default arguments, since neither is copied.
    - Every callable global that they name is a Python function or a Numba dispatcher, and none is recursive.
    - They call helpers by a global name and outside nested functions; other calls reach the original helper.
    - They do not branch on values, which are tensors in the reference implementation.
    """
    function = getattr(formula, "py_func", formula)
    namespace = function.__globals__
    helpers = {
        name: rebind_globals(namespace[name], decorate, overrides)
        for name in function.__code__.co_names
        if callable(namespace.get(name))
    }
    return decorate(types.FunctionType(function.__code__, namespace | helpers | overrides))


@cache
def build_tensor_formula(formula: Any) -> Any:
    """Return a copy of `formula` in which `int`, `min` and `max` act elementwise on tensors."""
    return rebind_globals(formula, lambda function: function, _TENSOR_BUILTINS)


@dataclass(frozen=True)
class Stencil:
    """A sparse matrix of shape (row_count·column_count, source_size), defined by the formula `entry`."""

    entry: Callable[..., tuple]
    shape: tuple[int, int, int]
    """The numbers of rows, columns and terms."""
    source_size: int
    parameters: tuple
    """The last argument of `entry`: numbers, and `Constant` or `DeviceCachedArray` objects passed as tensors."""
    _cached_blocks: dict[object, list] = field(default_factory=dict, init=False, repr=False)

    def apply(self, x: Array, adjoint: bool = False) -> Array:
        """Map a real tensor of shape (planes, source_size) to (planes, rows·columns), or back if `adjoint`."""
        x = x.resolve_neg().contiguous()
        parameters = tuple(
            value.to_match(x) if isinstance(value, Constant | DeviceCachedArray) else value for value in self.parameters
        )
        if self._can_use_kernel(x, parameters, adjoint):
            return self._apply_kernel(x, parameters, adjoint)
        return self._apply_reference(x, parameters, adjoint)

    def _allocate_output(self, x: Array, adjoint: bool) -> Array:
        return zeros((len(x), self.source_size if adjoint else self.shape[0] * self.shape[1]), x)

    def _apply_reference(self, x: Array, parameters: tuple, adjoint: bool) -> Array:
        out = self._allocate_output(x, adjoint)
        key = x.device, x.dtype
        if math.prod(self.shape) <= _MAX_CACHED_ENTRIES and key not in self._cached_blocks:
            self._cached_blocks[key] = list(self._iterate_blocks(x, parameters))
        for output_slice, index, weight in self._cached_blocks.get(key) or self._iterate_blocks(x, parameters):
            for plane, result in zip(x, out):
                if adjoint:
                    contributions = weight * plane[output_slice].view(*weight.shape[:2], 1)
                    result.index_add_(0, index.view(-1), contributions.view(-1))
                else:
                    result[output_slice].add_((weight * plane.take(index)).sum(2).view(-1))
        return out

    def _iterate_blocks(self, x: Array, parameters: tuple) -> Iterator[tuple[slice, Array, Array]]:
        """Yield `(output_slice, index, weight)` for blocks of full rows; the tensors have axes (row, column, term)."""
        xp = get_namespace(x)
        row_count, column_count, term_count = self.shape
        rows, columns, terms = (xp.arange(count, device=x.device) for count in self.shape)
        terms_per_block = max(1, min(term_count, _BLOCK_SIZE // column_count))
        rows_per_block = max(1, _BLOCK_SIZE // (column_count * terms_per_block))
        formula = build_tensor_formula(self.entry)
        for first_row in range(0, row_count, rows_per_block):
            block_rows = rows[first_row : first_row + rows_per_block, None, None]
            output_slice = slice(first_row * column_count, (first_row + rows_per_block) * column_count)
            for first_term in range(0, term_count, terms_per_block):
                block_terms = terms[first_term : first_term + terms_per_block]
                for index, weight in formula(block_rows, columns[None, :, None], block_terms, parameters):
                    clamped_index = index.clamp(0, self.source_size - 1)
                    yield output_slice, clamped_index, weight.to(x.dtype) * (clamped_index == index)

    def _apply_kernel(self, x: Array, parameters: tuple, adjoint: bool) -> Array:
        out = self._allocate_output(x, adjoint)
        _import_kernels().launch_stencil_kernel(self.entry, adjoint, out, x, self.shape, parameters)
        return out

    def _can_use_kernel(self, x: Array, parameters: tuple, adjoint: bool) -> bool:
        """Return whether the CUDA kernel is enabled and valid. It is validated once per dtype and device."""
        if x.device.type not in KERNEL_DEVICES or not is_cuda_fast_path_enabled():
            return False
        key = self.entry, adjoint, x.dtype, x.device
        if key not in _kernel_validity:
            _kernel_validity[key] = self._validate_kernel(sample_normal_like((1, x.shape[1]), x), parameters, adjoint)
        return _kernel_validity[key]

    def _validate_kernel(self, test_input: Array, parameters: tuple, adjoint: bool) -> bool:
        try:
            if not _import_kernels().is_available():
                return False
            result = self._apply_kernel(test_input, parameters, adjoint)
            if matches_reference(result, self._apply_reference(test_input, parameters, adjoint)):
                return True
            report_fallback("A CUDA kernel", "its result differs from the reference")
        # The exceptions of Numba, its compiler and the CUDA driver have no narrower common base class.
        except Exception as error:
            report_fallback("A CUDA kernel", error)
        return False


def _import_kernels() -> Any:
    """Import the kernels on first use, since they load PyTorch and `numba.cuda`."""
    return importlib.import_module("resolvent.backend.cuda.stencil_kernels")
