"""CUDA kernels that apply a `Stencil`. One thread per stencil output gathers its terms, or scatters them."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from numba import cuda

from resolvent.backend.arrays import Array, is_tensor
from resolvent.backend.cuda.devices import report_fallback
from resolvent.backend.cuda.stencils import rebind_globals

_THREADS_PER_BLOCK = 128


@cache
def is_available() -> bool:
    """Return whether Numba can use CUDA, and log a warning once if it cannot."""
    if not (has_cuda := cuda.is_available()):
        report_fallback("CUDA kernels", "Numba finds no CUDA; run: pip install 'resolvent[cuda]'")
    return has_cuda


@cache
def build_kernel_source(formula: Callable[..., tuple], adjoint: bool) -> Callable[..., None]:
    """Return the uncompiled kernel that adds the product of the stencil, or of its adjoint, with `x` to `out`."""
    entry = rebind_globals(formula, cuda.jit(device=True), {})

    def gather_terms(out: Array, x: Array, shape: tuple, parameters: tuple) -> None:
        thread = cuda.grid(1)
        plane, output = thread // out.shape[1], thread % out.shape[1]
        if plane < out.shape[0]:
            row, column = output // shape[1], output % shape[1]
            total = out[plane, output]
            for term in range(shape[2]):
                for index, weight in entry(row, column, term, parameters):
                    if 0 <= index < x.shape[1]:
                        total += weight * x[plane, index]
            out[plane, output] = total

    def scatter_terms(out: Array, x: Array, shape: tuple, parameters: tuple) -> None:
        thread = cuda.grid(1)
        plane, output = thread // x.shape[1], thread % x.shape[1]
        if plane < x.shape[0]:
            row, column = output // shape[1], output % shape[1]
            value = x[plane, output]
            for term in range(shape[2]):
                for index, weight in entry(row, column, term, parameters):
                    if 0 <= index < out.shape[1]:
                        cuda.atomic.add(out, (plane, index), weight * value)

    return scatter_terms if adjoint else gather_terms


@cache
def _compile_kernel(formula: Callable[..., tuple], adjoint: bool) -> Any:
    return cuda.jit(build_kernel_source(formula, adjoint))


def _as_kernel_argument(value: Any) -> Any:
    return cuda.as_cuda_array(value, sync=False) if is_tensor(value) else value


def launch_stencil_kernel(
    formula: Callable[..., tuple], adjoint: bool, out: Array, x: Array, shape: tuple, parameters: tuple
) -> None:
    """Launch the kernel on PyTorch's current stream, so that it is ordered with PyTorch's operations."""
    # Numba uses the current CUDA context. Its own device context manager would pop PyTorch's context on exit.
    with torch.cuda.device(x.device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")
        stream = cuda.external_stream(torch.cuda.current_stream(x.device).cuda_stream)
        block_count = -(-len(x) * shape[0] * shape[1] // _THREADS_PER_BLOCK)
        kernel = _compile_kernel(formula, adjoint)[block_count, _THREADS_PER_BLOCK, stream]
        kernel(_as_kernel_argument(out), _as_kernel_argument(x), shape, tuple(map(_as_kernel_argument, parameters)))
