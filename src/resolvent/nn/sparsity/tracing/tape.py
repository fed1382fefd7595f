"""A forward pass as a list of tensor operations, which can be paused at any point and resumed with other weights.

Recording at the level of ATen operations captures functional calls, in-place additions and the inside of attention.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from resolvent.backend.torch_compat import TorchDispatchMode, disable_dynamo, get_schema_arguments, get_tree_leaves

type NamedTensors = Mapping[str, Tensor]
type SlotValues = dict[int, Tensor]
"""The activations that are still needed, by the index of their slot."""


@dataclass(frozen=True)
class Slot:
    """A reference to an activation. An in-place operation creates a new slot, so every slot has a single value."""

    index: int
    shape: tuple[int, ...]
    is_float: bool
    available_at: int
    """The number of calls that must have run before the value exists."""


@dataclass(frozen=True)
class ParameterView:
    """A reference to a view of a parameter or a buffer."""

    name: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def get_tensor(self, tensors: NamedTensors) -> Tensor:
        return tensors[self.name].as_strided(self.shape, self.stride, self.offset)


@dataclass(frozen=True)
class Call:
    """One recorded ATen operation, with references in place of its tensor arguments and results."""

    operation: Any
    arguments: dict[str, Any]
    results: tuple[Any, ...]

    @property
    def name(self) -> str:
        """The name of the operation, without the underscore of an in-place variant."""
        return self.operation.overloadpacket.__name__.rstrip("_")

    def __getitem__(self, name: str) -> Any:
        """Return the argument `name`, or its default, or None if the operation has no such argument."""
        if name in self.arguments:
            return self.arguments[name]
        formal_arguments = get_schema_arguments(self.operation)
        return next((argument.default_value for argument in formal_arguments if argument.name == name), None)

    def iterate_operands(self) -> Iterator[Slot | ParameterView]:
        return (leaf for leaf in get_tree_leaves(self.arguments) if isinstance(leaf, Slot | ParameterView))

    def run_operation(self, values: SlotValues, tensors: NamedTensors) -> list[Tensor]:
        """Run the operation on the activations `values`, and on the parameters and buffers `tensors`."""

        def resolve_reference(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                return values[leaf.index]
            return leaf.get_tensor(tensors) if isinstance(leaf, ParameterView) else leaf

        arguments = {name: _map_argument(resolve_reference, value) for name, value in self.arguments.items()}
        return _as_list(self.operation(**arguments))


def _map_argument(function: Callable[[Any], Any], value: Any) -> Any:
    return tuple(map(function, value)) if isinstance(value, list | tuple) else function(value)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


@dataclass
class Tape:
    """The calls of one forward pass in order, and the slots of its floating-point outputs."""

    calls: list[Call] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)

    @cached_property
    def readers(self) -> dict[Slot | ParameterView, list[int]]:
        """The positions of the calls that read each tensor. The model's outputs are read at position `len(calls)`."""
        readers: dict[Slot | ParameterView, list[int]] = {}
        for position, operands in enumerate([*(call.iterate_operands() for call in self.calls), self.outputs]):
            for operand in operands:
                readers.setdefault(operand, []).append(position)
        return readers

    @cached_property
    def _last_uses(self) -> list[list[int]]:
        """For each position, the indices of the slots that are read there for the last time."""
        last_uses: list[list[int]] = [[] for _ in range(len(self.calls) + 1)]
        for operand, positions in self.readers.items():
            if isinstance(operand, Slot):
                last_uses[positions[-1]].append(operand.index)
        return last_uses

    @cached_property
    def activation_sizes(self) -> list[int]:
        """The number of entries of each activation."""
        return [torch.Size(slot.shape).numel() for slot in self.readers if isinstance(slot, Slot)]

    def replay_call(self, position: int, streams: list[SlotValues], weight_sets: Sequence[NamedTensors]) -> None:
        """Run one call in each stream with that stream's weights, and delete the activations that it reads last."""
        call = self.calls[position]
        results: list[Tensor] = []
        for values, tensors in zip(streams, weight_sets):
            # All streams use the masks and indices of the first one, so that the recorded shapes stay valid.
            if not results or any(isinstance(slot, Slot) and slot.is_float for slot in call.results):
                results = call.run_operation(values, tensors)
            for slot, result in zip(call.results, results):
                if isinstance(slot, Slot) and slot in self.readers:
                    values[slot.index] = result if slot.is_float else streams[0].get(slot.index, result)
            for index in self._last_uses[position]:
                del values[index]


def get_named_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `model`, detached but sharing its memory."""
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def get_float_outputs(output: Any) -> list[Tensor]:
    """Return the floating-point tensors in a model's possibly nested `output`."""
    tensors = [leaf for leaf in get_tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not tensors:
        raise TypeError(
            f"the model must return floating-point tensors, alone or in a tuple or dict, got {type(output)}"
        )
    return tensors


def _get_storage_key(tensor: Tensor) -> tuple[int, torch.dtype] | None:
    """Return a key that all views of the same memory share, or None for an empty or sparse tensor."""
    if tensor.layout != torch.strided or not tensor.numel():
        return None
    return tensor.untyped_storage().data_ptr(), tensor.dtype


class _Recorder(TorchDispatchMode):
    def __init__(self, tensors: NamedTensors) -> None:
        super().__init__()
        self._names = {key: name for name, tensor in tensors.items() if (key := _get_storage_key(tensor))}
        self._slots = WeakTensorKeyDictionary()
        self._slot_count = 0
        self.tape = Tape()
        self.initial_values: SlotValues = {}

    def _find_parameter_view(self, tensor: Tensor) -> ParameterView | None:
        key = _get_storage_key(tensor)
        if key is None or key not in self._names:
            return None
        return ParameterView(self._names[key], tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def _create_slot(self, tensor: Tensor, available_at: int) -> Slot:
        self._slot_count += 1
        slot = Slot(self._slot_count, tuple(tensor.shape), tensor.is_floating_point(), available_at)
        self._slots[tensor] = slot
        return slot

    def _register_input(self, tensor: Tensor) -> Slot:
        """Create the slot of the model's input, or of another tensor that no recorded call produces."""
        slot = self._create_slot(tensor, 0)
        self.initial_values[slot.index] = tensor.clone()
        return slot

    def to_reference(self, leaf: Any) -> Any:
        """Return the `ParameterView` or `Slot` of a tensor, and any other value unchanged."""
        if not isinstance(leaf, Tensor):
            return leaf
        return self._find_parameter_view(leaf) or self._slots.get(leaf) or self._register_input(leaf)

    # If the model is compiled, Dynamo would otherwise try to compile this method too.
    @disable_dynamo
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = dict(zip((argument.name for argument in get_schema_arguments(operation)), args)) | (kwargs or {})
        references = {name: _map_argument(self.to_reference, value) for name, value in arguments.items()}
        # A parameter that is the input of a linear layer, such as a learned query, is data for that layer.
        if operation is torch.ops.aten.linear.default and isinstance(references["input"], ParameterView):
            references["input"] = self._register_input(arguments["input"])
        result = operation(*args, **(kwargs or {}))
        available_at = len(self.tape.calls) + 1
        result_slots = tuple(
            self._create_slot(leaf, available_at)
            if isinstance(leaf, Tensor) and not self._find_parameter_view(leaf)
            else None
            for leaf in _as_list(result)
        )
        if any(result_slots):
            self.tape.calls.append(Call(operation, references, result_slots))
        return result


def record_tape(model: torch.nn.Module, batch: Tensor) -> tuple[Tape, SlotValues, list[Tensor]]:
    """Run `model(batch)`, and return its tape, the tape's initial values and the floating-point outputs."""
    recorder = _Recorder(get_named_tensors(model))
    # In inference mode, `linear` and `conv2d` are not decomposed. Any function mode disables the fused attention
    # kernel, which would hide its layers; unlike PyTorch's switch for that kernel, a mode affects only this thread.
    with torch.inference_mode():
        batch = batch.clone()
        with BaseTorchFunctionMode(), recorder:
            outputs = get_float_outputs(model(batch))
    recorder.tape.outputs = [slot for slot in map(recorder.to_reference, outputs) if isinstance(slot, Slot)]
    return recorder.tape, recorder.initial_values, outputs
