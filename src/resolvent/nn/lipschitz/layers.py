"""Lipschitz bounds of single layers and of functions of one tensor."""

import math
import numbers
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from resolvent.backend.torch_compat import has_nonzero_padding
from resolvent.nn.lipschitz.convolution import compute_grouped_bound, compute_matrix_bound


class CannotBoundError(ValueError):
    """Raised for a layer or an operation whose Lipschitz constant has no known bound."""

    def __init__(self, description: str) -> None:
        super().__init__(f"no Lipschitz bound is proved for {description}")


def _bound_convolution(layer: Any) -> float:
    if layer.padding_mode != "zeros" and has_nonzero_padding(layer):
        if layer.padding_mode != "circular":
            raise CannotBoundError(f"{layer.padding_mode} padding, which counts the edges twice; use zeros or circular")
        extents = [(size - 1) * dilation for size, dilation in zip(layer.kernel_size, layer.dilation)]
        # Padding beyond the extent of the kernel repeats outputs.
        if not isinstance(layer.padding, str) and any(2 * pad > extent for pad, extent in zip(layer.padding, extents)):
            raise CannotBoundError(f"circular padding {layer.padding}, which is wider than the kernel")
    return compute_grouped_bound(layer.weight, layer.groups)


def _bound_batch_norm(layer: Any) -> float:
    if layer.running_var is None:
        raise CannotBoundError("batch normalisation without running statistics")
    scales = (layer.running_var.double() + layer.eps).rsqrt()
    return float((scales if layer.weight is None else scales * layer.weight.detach().abs()).max())


def _bound_pooling(layer: Any, ndim: int, is_average: bool) -> float:
    sizes, strides = ([v] * ndim if isinstance(v, int) else v for v in (layer.kernel_size, layer.stride))
    has_custom_divisor = is_average and (not layer.count_include_pad or getattr(layer, "divisor_override", None))
    is_dilated = getattr(layer, "dilation", 1) != 1
    if has_custom_divisor or is_dilated or layer.ceil_mode or getattr(layer, "return_indices", False):
        raise CannotBoundError(f"{layer}; only its default options are supported")
    windows_per_input = math.prod(math.ceil(size / stride) for size, stride in zip(sizes, strides))
    return math.sqrt(windows_per_input / (math.prod(sizes) if is_average else 1))


def _bound_rectifier(negative_slope: Any) -> float:
    """Bound an activation whose derivative is 1 above 0, and at most `negative_slope` in magnitude below 0."""
    return max(1.0, float(torch.as_tensor(negative_slope, dtype=torch.float64).abs().max()))


# The largest derivatives of GELU (exact or approximate), SiLU and Mish, rounded up.
_GELU_BOUND = 1.13
_SILU_BOUND = 1.1
_MISH_BOUND = 1.09
_NONEXPANSIVE_LAYERS = (
    *(nn.ReLU, nn.ReLU6, nn.Tanh, nn.Hardtanh, nn.Softsign, nn.Softshrink, nn.Softmax, nn.Identity),
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.Flatten, nn.Unflatten),
    *(nn.PixelShuffle, nn.PixelUnshuffle, nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d),
)
_LAYER_CONSTANTS = {
    nn.Sigmoid: 0.25,
    nn.GELU: _GELU_BOUND,
    nn.SiLU: _SILU_BOUND,
    nn.Mish: _MISH_BOUND,
    **dict.fromkeys(_NONEXPANSIVE_LAYERS, 1.0),
}
_LAYER_RULES: dict[type, Callable[[Any], float]] = {
    nn.Linear: lambda layer: compute_matrix_bound(layer.weight),
    nn.LeakyReLU: lambda layer: _bound_rectifier(layer.negative_slope),
    nn.PReLU: lambda layer: _bound_rectifier(layer.weight),
    nn.ELU: lambda layer: _bound_rectifier(layer.alpha),
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _bound_convolution),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _bound_convolution),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), _bound_batch_norm),
    nn.AvgPool1d: partial(_bound_pooling, ndim=1, is_average=True),
    nn.AvgPool2d: partial(_bound_pooling, ndim=2, is_average=True),
    nn.AvgPool3d: partial(_bound_pooling, ndim=3, is_average=True),
    nn.MaxPool1d: partial(_bound_pooling, ndim=1, is_average=False),
    nn.MaxPool2d: partial(_bound_pooling, ndim=2, is_average=False),
    nn.MaxPool3d: partial(_bound_pooling, ndim=3, is_average=False),
}


def is_library_network(layer: nn.Module) -> bool:
    """Return whether `layer` is one of this package's denoisers, which compute their own bound."""
    return type(layer).__module__.startswith("resolvent.") and hasattr(layer, "compute_lipschitz_bound")


def compute_layer_bound(layer: Any) -> float:
    """Return a Lipschitz bound of `layer` in evaluation mode, or raise `CannotBoundError`."""
    layer_class = type_before_parametrizations(layer)
    if layer_class in _LAYER_CONSTANTS:
        return _LAYER_CONSTANTS[layer_class]
    if layer_class in _LAYER_RULES:
        return _LAYER_RULES[layer_class](layer)
    if is_library_network(layer) and (bound := layer.compute_lipschitz_bound()) is not None:
        return bound
    raise CannotBoundError(f"the layer {layer_class.__name__}")


def _bound_functional_convolution(
    weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> float:
    return compute_grouped_bound(weight, groups)


def _bound_indexing(index: Any) -> float | None:
    """Return 1 for basic indexing. A list or a tensor as index may select an entry more than once."""
    parts = index if isinstance(index, tuple) else (index,)
    return 1.0 if all(part is None or part is ... or isinstance(part, int | slice) for part in parts) else None


def _bound_clamp(min: Any = None, max: Any = None) -> float | None:
    return 1.0 if all(isinstance(limit, numbers.Real | None) for limit in (min, max)) else None


_NONEXPANSIVE_FUNCTIONS = (
    *("reshape", "flatten", "unflatten", "permute", "transpose", "movedim", "squeeze", "unsqueeze", "flip", "roll"),
    *("chunk", "split", "clone", "contiguous", "pixel_shuffle", "pixel_unshuffle"),
    *("relu", "relu6", "tanh", "hardtanh", "abs", "neg", "sin"),
)
_FUNCTION_CONSTANTS = {
    "sigmoid": 0.25,
    "gelu": _GELU_BOUND,
    "silu": _SILU_BOUND,
    "mish": _MISH_BOUND,
    **dict.fromkeys(_NONEXPANSIVE_FUNCTIONS, 1.0),
}
# Each rule takes the arguments after the first, and returns None if they admit no bound.
_FUNCTION_RULES: dict[str, Callable[..., float | None]] = {
    "leaky_relu": lambda negative_slope=0.01, inplace=False: _bound_rectifier(negative_slope),
    "elu": lambda alpha=1.0, inplace=False: _bound_rectifier(alpha),
    "linear": lambda weight, bias=None: compute_matrix_bound(weight),
    "pad": lambda pad, mode="constant", value=None: 1.0 if mode == "constant" else None,
    "dropout": lambda p=0.5, training=True, inplace=False: None if training else 1.0,
    "view": lambda *shape: None if any(isinstance(size, torch.dtype) for size in shape) else 1.0,
    "getitem": _bound_indexing,
    **dict.fromkeys(("clamp", "clip"), _bound_clamp),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _bound_functional_convolution),
}


def compute_function_bound(target: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> float:
    """Return a Lipschitz bound of a function or method in its first argument; `args` and `kwargs` are the others."""
    is_torch = isinstance(target, str) or any(getattr(module, name, None) is target for module in (torch, F, operator))
    base_name = name.removesuffix("_")
    if is_torch and base_name in _FUNCTION_CONSTANTS:
        return _FUNCTION_CONSTANTS[base_name]
    if not is_torch or base_name not in _FUNCTION_RULES:
        raise CannotBoundError(name)
    bound = _FUNCTION_RULES[base_name](*args, **kwargs)
    if bound is None:
        raise CannotBoundError(f"{name} with these arguments")
    return bound
