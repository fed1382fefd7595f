"""Folding of a layer and its batch normalisation into one affine map, and the reverse."""

import torch
from torch import Tensor

from resolvent.nn.sparsity.tracing.layers import Layer
from resolvent.nn.sparsity.tracing.tape import NamedTensors, ParameterView
from resolvent.nn.sparsity.tracing.unfolding import as_matrix, from_matrix


def to_working_precision(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least single precision."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _read_vector(view: ParameterView | None, tensors: NamedTensors, default: float) -> Tensor | float:
    return default if view is None else to_working_precision(view.get_tensor(tensors))


def _compute_scale(layer: Layer, tensors: NamedTensors) -> Tensor:
    """Return the factor by which the batch normalisation multiplies each unit."""
    if (norm := layer.norm) is None:
        return to_working_precision(layer.weight.get_tensor(tensors).new_ones(layer.weight.shape[0]))
    variance = to_working_precision(norm.variance.get_tensor(tensors))
    return _read_vector(norm.gain, tensors, 1.0) * (variance + norm.eps).rsqrt()


def compute_inverse_scale(layer: Layer, tensors: NamedTensors) -> Tensor:
    """Return the reciprocal of each unit's batch normalisation factor, or zero where that factor is zero."""
    return _compute_scale(layer, tensors).reciprocal().nan_to_num(0.0, 0.0, 0.0)


def fold_batch_norm(layer: Layer, tensors: NamedTensors) -> tuple[Tensor, Tensor | None]:
    """Return the folded weight as (units, inputs), and the folded bias, or None if no tensor can store a bias."""
    scale = _compute_scale(layer, tensors)
    weight = scale[:, None] * as_matrix(layer.weight.get_tensor(tensors))
    if layer.norm is None:
        return weight, None if layer.bias is None else to_working_precision(layer.bias.get_tensor(tensors))
    centred_bias = _read_vector(layer.bias, tensors, 0.0) - to_working_precision(layer.norm.mean.get_tensor(tensors))
    return weight, scale * centred_bias + _read_vector(layer.norm.shift, tensors, 0.0)


def store_folded_layer(
    layer: Layer, tensors: NamedTensors, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> None:
    """Overwrite `tensors` so that the layer and its batch normalisation compute x ↦ weight·x + bias.

    `mean` and `variance` are the statistics of weight·x on the calibration data.
    """
    norm = layer.norm
    layer_bias = _read_vector(layer.bias, tensors, 0.0)
    scale = _compute_scale(layer, tensors)
    inverse_scale = compute_inverse_scale(layer, tensors)
    if norm is None:
        if layer.bias:
            layer.bias.get_tensor(tensors).copy_(bias)
    elif norm.gain and norm.shift:
        # Storing the actual statistics makes the network compute the same function in training mode.
        variance = (variance.sqrt() * inverse_scale).square()
        norm.mean.get_tensor(tensors).copy_(mean * inverse_scale + layer_bias)
        norm.variance.get_tensor(tensors).copy_(variance)
        norm.gain.get_tensor(tensors).copy_(scale * (variance + norm.eps).sqrt())
        norm.shift.get_tensor(tensors).copy_(bias + mean)
    else:
        shift = _read_vector(norm.shift, tensors, 0.0)
        norm.mean.get_tensor(tensors).copy_(layer_bias - (bias - shift) * inverse_scale)
    # Adding 0.0 converts −0.0 to 0.0.
    layer.weight.get_tensor(tensors).copy_(from_matrix(weight * inverse_scale[:, None] + 0.0, layer.weight.shape))
