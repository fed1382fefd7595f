"""Detection of a network's layers on its tapes, each with the operations that follow it up to the activation."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from resolvent.nn.sparsity.tracing.tape import Call, ParameterView, Slot, Tape

# For each operation, the arguments that hold the input, the weight and the bias. In a matrix product the weight is
# transposed.
_CONVOLUTIONS = dict.fromkeys(("conv1d", "conv2d", "conv3d"), ("input", "weight", "bias"))
_MATRIX_PRODUCTS = {"addmm": ("mat1", "mat2", "self"), "matmul": ("self", "other", ""), "mm": ("self", "mat2", "")}
_LAYER_OPERATIONS = {"linear": ("input", "weight", "bias"), **_CONVOLUTIONS, **_MATRIX_PRODUCTS}
# These return their input unchanged in evaluation mode.
_IDENTITY_OPERATIONS = {"clone", "contiguous", "alias", "dropout", "feature_dropout", "alpha_dropout"}


class Activation(NamedTuple):
    """A name in the catalogue of activations, or None for no activation, and its parameter."""

    name: str | None = None
    parameter: float | None = None


class BatchNorm(NamedTuple):
    """A batch normalisation with fixed statistics."""

    mean: ParameterView
    variance: ParameterView
    gain: ParameterView | None
    shift: ParameterView | None
    eps: float


@dataclass(frozen=True)
class CallSite:
    """One call of a layer on a tape: `pre_activation` is norm(layer(input)) plus the `addends`."""

    position: int
    call: Call
    input: Slot
    pre_activation: Slot
    addends: tuple[Slot, ...] = ()

    @property
    def unit_axis(self) -> int:
        """The axis of the output units or channels, as a negative index."""
        spatial_ndim = int(self.call.name[len("conv")]) if self.call.name in _CONVOLUTIONS else 0
        return -1 - spatial_ndim

    @property
    def row_count(self) -> int:
        """The number of input vectors to which the weight is applied."""
        return math.prod(self.pre_activation.shape) // self.pre_activation.shape[self.unit_axis]


@dataclass(frozen=True)
class Layer:
    """A weight to sparsify, with the bias, batch normalisation and activation that belong to it."""

    name: str
    weight: ParameterView
    """A view with the output units along the first axis."""
    groups: int
    bias: ParameterView | None
    """None if the layer has no bias, or shares it with another operation."""
    norm: BatchNorm | None
    activation: Activation
    sites: tuple[tuple[CallSite, ...], ...]
    """The calls of the layer on each tape."""

    @property
    def size(self) -> int:
        return math.prod(self.weight.shape)

    @property
    def owned_views(self) -> list[ParameterView]:
        """The tensors that sparsifying this layer overwrites."""
        return [view for view in (self.weight, self.bias, *(self.norm or ())) if isinstance(view, ParameterView)]


class _WeightUse(NamedTuple):
    tape_index: int
    site: CallSite
    bias: Slot | ParameterView | None
    norm: BatchNorm | None
    activation: Activation


def _match_activation(call: Call, site: CallSite) -> Activation:
    """Return the catalogue's activation that `call` computes, or the empty one if there is none."""
    match call.name:
        case "relu" | "sigmoid" | "tanh":
            return Activation(call.name)
        case "relu6":
            return Activation("capped_relu", 6.0)
        case "hardtanh" | "clamp" | "clip" | "clamp_min":
            lower, upper = (call["min_val"], call["max_val"]) if call.name == "hardtanh" else (call["min"], call["max"])
            if lower == 0 and upper is None:
                return Activation("relu")
            if lower == 0 and isinstance(upper, int | float) and upper > 0:
                return Activation("capped_relu", float(upper))
        case "leaky_relu" if 0 <= (slope := call["negative_slope"]) <= 1:
            return Activation("leaky_relu", slope) if slope else Activation("relu")
        case "elu" if 0 < call["alpha"] <= 1:
            return Activation("elu", call["alpha"])
        case "softmax" | "log_softmax":
            if call["dim"] in (site.unit_axis, site.unit_axis + len(site.pre_activation.shape)):
                return Activation("softmax")
    return Activation()


def _match_batch_norm(call: Call, site: CallSite) -> BatchNorm | None:
    """Return the batch normalisation that `call` computes, if it can be folded into the layer at `site`."""
    normalises_units = len(site.pre_activation.shape) + site.unit_axis == 1
    if call.name != "batch_norm" or call["training"] or site.addends or not normalises_units:
        return None
    norm = BatchNorm(call["running_mean"], call["running_var"], call["weight"], call["bias"], call["eps"])
    return None if any(isinstance(field, Slot) for field in norm) else norm


def _match_addend(call: Call, site: CallSite) -> Slot | None:
    """Return the other operand, if `call` adds an activation of the same shape to the layer's output."""
    if call.name != "add" or call["alpha"] != 1:
        return None
    other = call["other"] if call["self"] == site.pre_activation else call["self"]
    return other if isinstance(other, Slot) and other.is_float and other.shape == site.pre_activation.shape else None


def _trace_to_activation(tape: Tape, site: CallSite) -> tuple[CallSite, BatchNorm | None, Activation]:
    """Follow a layer's output through additions and a batch normalisation, as long as it has only one reader."""
    norm = None
    while len(readers := tape.readers.get(site.pre_activation, [])) == 1 and readers[0] < len(tape.calls):
        call = tape.calls[readers[0]]
        if addend := _match_addend(call, site):
            site = replace(site, addends=(*site.addends, addend))
        elif not norm and (matched_norm := _match_batch_norm(call, site)):
            norm = matched_norm
        elif call.name not in _IDENTITY_OPERATIONS:
            return site, norm, _match_activation(call, site)
        site = replace(site, pre_activation=call.results[0])
    return site, norm, Activation()


def _match_weight(call: Call) -> ParameterView | None:
    """Return the weight, with the output units first, if `call` applies a linear or convolution layer."""
    if call.name not in _LAYER_OPERATIONS:
        return None
    source, weight = (call[argument] for argument in _LAYER_OPERATIONS[call.name][:2])
    if not (isinstance(source, Slot) and isinstance(weight, ParameterView) and len(weight.shape) >= 2):
        return None
    if call.name not in _MATRIX_PRODUCTS:
        return weight
    is_unscaled_matrix = len(weight.shape) == 2 and call["alpha"] in (1, None) and call["beta"] in (1, None)
    return replace(weight, shape=weight.shape[::-1], stride=weight.stride[::-1]) if is_unscaled_matrix else None


def _build_layer(
    name: str, weight: ParameterView, uses: Sequence[_WeightUse], read_counts: Counter[ParameterView], tape_count: int
) -> Layer:
    """Combine the `uses` of one weight into a layer."""

    def is_exclusive(*views: object) -> bool:
        """Return whether each view is None, or has one entry per unit and is read only by this layer."""
        return all(
            isinstance(view, ParameterView) and view.shape == weight.shape[:1] and read_counts[view] == len(uses)
            for view in views
            if view is not None
        )

    _, first_site, bias, norm, activation = uses[0]
    sites = [use.site for use in uses]
    has_exclusive_bias = is_exclusive(bias) and all(use.bias == bias for use in uses)
    has_exclusive_norm = norm is None or is_exclusive(norm.mean, norm.variance, norm.gain, norm.shift)
    uses_agree = all((use.norm, use.activation) == (norm, activation) for use in uses)
    if not (has_exclusive_bias and has_exclusive_norm and uses_agree):
        # Matching the direct output of the layer is valid regardless of the operations that follow.
        sites = [replace(site, pre_activation=site.call.results[0], addends=()) for site in sites]
        norm = None
        activation = Activation()
    sites_by_tape = tuple(
        tuple(site for site, use in zip(sites, uses) if use.tape_index == index) for index in range(tape_count)
    )
    exclusive_bias = bias if has_exclusive_bias and isinstance(bias, ParameterView) else None
    return Layer(name, weight, first_site.call["groups"] or 1, exclusive_bias, norm, activation, sites_by_tape)


def find_layers(tapes: Sequence[Tape], parameter_names: set[str]) -> tuple[list[Layer], dict[str, str]]:
    """Return the layers whose weights are in `parameter_names`, in the order of their first calls.

    The second result maps the name of a parameter to an operation that reads it other than as a layer's weight.
    """
    uses_by_weight: dict[ParameterView, list[_WeightUse]] = {}
    read_counts: Counter[ParameterView] = Counter()
    other_readers: dict[str, str] = {}
    for tape_index, tape in enumerate(tapes):
        for position, call in enumerate(tape.calls):
            weight = _match_weight(call)
            views = [operand for operand in call.iterate_operands() if isinstance(operand, ParameterView)]
            read_counts.update(views)
            if call.name != "type_as":
                other_readers |= {view.name: call.name for view in views if not weight or view.name != weight.name}
            if weight and weight.name in parameter_names:
                source, _, bias = (call[argument] for argument in _LAYER_OPERATIONS[call.name])
                site, norm, activation = _trace_to_activation(tape, CallSite(position, call, source, call.results[0]))
                uses_by_weight.setdefault(weight, []).append(_WeightUse(tape_index, site, bias, norm, activation))
    layers = []
    for weight, uses in uses_by_weight.items():
        # In a mixture of experts, an expert that receives no samples is called with zero rows.
        if not any(use.site.row_count for use in uses):
            continue
        name = weight.name.removesuffix(".weight")
        # Cross-attention slices one parameter into the weights of several layers.
        if sum(other.name == weight.name for other in uses_by_weight) > 1:
            first_row = weight.offset // max(weight.stride[0], 1)
            name += f"[{first_row}:{first_row + weight.shape[0]}]"
        layers.append(_build_layer(name, weight, uses, read_counts, len(tapes)))
    return layers, other_readers
