"""Custom derivatives for operations that autograd cannot trace."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from resolvent.backend.arrays import Array, detach_array, is_gradient_tracked

LinearMap = Callable[[Array], Array]


def disable_gradients() -> AbstractContextManager:
    """Return `torch.no_grad()`, or a null context if PyTorch has not been imported."""
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()


def make_gradient_carrier(x: Array) -> Array:
    """Return a zero tensor whose derivative is that of `x`, except at non-finite entries, where it is zero."""
    return (x - detach_array(x)).where(x.isfinite(), 0)


def apply_linear(apply: LinearMap, adjoint: LinearMap, x: Array) -> Array:
    """Return `apply(x)`, with `adjoint` registered as its backward pass."""
    if is_gradient_tracked(x):
        return _create_autograd_function().apply(x, apply, adjoint)
    return apply(detach_array(x))


@cache
def _create_autograd_function() -> Any:
    import torch

    class LinearMapFunction(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Array, apply: LinearMap, adjoint: LinearMap) -> Array:
            context.maps = adjoint, apply
            context.is_real = not x.is_complex()
            return apply(x.detach())

        @staticmethod
        def backward(context: Any, output_gradient: Array) -> tuple[Array, None, None]:
            adjoint, apply = context.maps
            input_gradient = apply_linear(adjoint, apply, output_gradient)
            return input_gradient.real if context.is_real else input_gradient, None, None

    return LinearMapFunction
