"""Running NumPy kernels on CPU tensors, whose memory NumPy can view without a copy."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from resolvent.backend.arrays import Array, is_gradient_tracked
from resolvent.backend.torch_compat import is_functorch_wrapped


def call_on_numpy_view(function: Callable[..., Any], x: Array, *args: Any) -> Any:
    """Return `function(x, *args)`, evaluated on a NumPy view of the tensor `x` where possible.

    The view is used if `x` is on the CPU, is not tracked by reverse- or forward-mode autograd, and has its own storage.
    An array result is converted back to a tensor.
    """
    torch = sys.modules["torch"]
    can_view = x.is_cpu and not is_gradient_tracked(x) and torch.autograd.forward_ad.unpack_dual(x).tangent is None
    if not can_view or is_functorch_wrapped(x):
        return function(x, *args)
    result = function(x.numpy(force=True), *args)
    if not isinstance(result, np.ndarray):
        return result
    return torch.from_numpy(result if result.flags.carray else np.array(result, order="C"))
