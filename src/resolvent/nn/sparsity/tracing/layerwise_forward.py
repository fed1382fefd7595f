"""A forward pass of all batches that advances one layer at a time, with the activations stored on disk."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from resolvent.nn.sparsity.data.calibration import Batch, Calibration, load_scratch, save_scratch
from resolvent.nn.sparsity.solvers.problem import LayerProblem, apply_weight
from resolvent.nn.sparsity.tracing.batch_norm_folding import fold_batch_norm
from resolvent.nn.sparsity.tracing.layers import CallSite, Layer
from resolvent.nn.sparsity.tracing.tape import NamedTensors, SlotValues, Tape
from resolvent.nn.sparsity.tracing.unfolding import gather_input_rows, gather_output_rows

# A layer receives at least this many rows per input, even if that exceeds the requested number of rows.
_MIN_ROWS_PER_INPUT = 8
# The limit on the number of entries of a layer's problem, which takes precedence.
_MAX_PROBLEM_ENTRIES = 2**27


@dataclass
class _BatchState:
    """A batch whose tape has been replayed up to `position`, with its activations in the file `path`."""

    batch: Batch
    tape: Tape
    path: Path
    position: int = 0


class _RowSelection(NamedTuple):
    site: CallSite
    indices: Tensor
    destination: slice
    """The position of these rows in the layer's problem."""


class LayerwiseForward:
    """The forward pass of the dense network and, if `weight_sets` has two entries, of the sparse one in parallel.

    A layer is fitted to its inputs in the last network and its outputs in the first.
    """

    def __init__(
        self,
        calibration: Calibration,
        batches: Sequence[Batch],
        layers: Sequence[Layer],
        weight_sets: Sequence[NamedTensors],
    ) -> None:
        self._weight_sets = weight_sets
        self._layers = layers
        self._states = [
            _BatchState(batch, calibration.tapes[batch.tape_index], batch.path.with_suffix(".paused"))
            for batch in batches
        ]
        self._sample_count = sum(batch.sample_count for batch in batches)

    def count_rows_per_sample(self, layer: Layer) -> float:
        row_count = sum(site.row_count for state in self._states for site in layer.sites[state.batch.tape_index])
        return row_count / self._sample_count

    def build_problem(self, index: int, requested_rows: int) -> LayerProblem:
        """Return the problem of layer `index` on about `requested_rows` rows, sampled evenly from all batches.

        All earlier layers must have their final weights.
        """
        layer = self._layers[index]
        generator = torch.Generator().manual_seed(index)
        weight, bias = fold_batch_norm(layer, self._weight_sets[0])
        unit_count = len(weight)
        input_count = weight.shape[1] * layer.groups
        available_rows = round(self.count_rows_per_sample(layer) * self._sample_count)
        row_count = min(
            available_rows,
            max(requested_rows, _MIN_ROWS_PER_INPUT * weight.shape[1]),
            _MAX_PROBLEM_ENTRIES // (input_count + 8 * unit_count),
        )
        inputs = weight.new_empty(row_count, input_count)
        targets = weight.new_zeros(row_count, unit_count)
        offsets = weight.new_zeros(row_count, unit_count)
        rows_seen = 0
        rows_filled = 0
        batch_row_counts = []
        batch_sample_counts = []
        for state in self._states:
            sites = layer.sites[state.batch.tape_index]
            if not sites:
                continue
            streams = self._advance_batch(state, self._layers[index:])
            first_row = rows_filled
            selections = []
            for site in sites:
                rows_seen += site.row_count
                quota = rows_seen * row_count // available_rows - rows_filled
                indices = torch.randperm(site.row_count, generator=generator)[:quota].sort().values.to(weight.device)
                if quota:
                    selections.append(_RowSelection(site, indices, slice(rows_filled, rows_filled + quota)))
                rows_filled += quota
            for (site, indices, destination), is_input, tensors in self._iterate_operands(state, streams, selections):
                if is_input:
                    kernel_shape = layer.weight.shape[2:]
                    patches = [gather_input_rows(site, kernel_shape, x, indices).to(weight.dtype) for x in tensors]
                    inputs[destination] = patches[-1]
                    targets[destination] += apply_weight(weight, patches[0], layer.groups)
                else:
                    targets[destination] += gather_output_rows(site, tensors[0], indices)
                    offsets[destination] += gather_output_rows(site, tensors[-1], indices)
            if batch_rows := rows_filled - first_row:
                batch_row_counts.append(batch_rows)
                batch_sample_counts.append(state.batch.sample_count * batch_rows / sum(s.row_count for s in sites))
        if not math.isfinite(inputs.norm() + targets.norm() + offsets.norm()):
            raise ValueError(f"the activations at {layer.name} contain NaN or infinity, or their squares overflow")
        targets += 0.0 if bias is None else bias
        return LayerProblem(
            weight, bias, inputs, targets, layer.activation, batch_row_counts, batch_sample_counts, offsets
        )

    def _advance_batch(self, state: _BatchState, unsolved_layers: Sequence[Layer]) -> list[SlotValues]:
        """Replay the tape up to the first call of an unsolved layer, and save and return the activations there."""
        if state.position:
            streams = load_scratch(state.path)
        else:
            streams = [load_scratch(state.batch.initial_values_path) for _ in self._weight_sets]
        end = min(site.position for layer in unsolved_layers for site in layer.sites[state.batch.tape_index])
        if end > state.position:
            for position in range(state.position, end):
                state.tape.replay_call(position, streams, self._weight_sets)
            state.position = end
            save_scratch(streams, state.path)
        return streams

    def _iterate_operands(
        self, state: _BatchState, streams: list[SlotValues], selections: list[_RowSelection]
    ) -> Iterator[tuple[_RowSelection, bool, list[Tensor]]]:
        """Continue the replay without saving it, and yield the input and the addends of each selected call site.

        Each item is the selection, whether the operand is the input, and the operand's value in every stream.
        """
        requests = [
            (max(selection.site.position, slot.available_at), selection, order == 0, slot)
            for selection in selections
            for order, slot in enumerate((selection.site.input, *selection.site.addends))
        ]
        current_position = state.position
        for required_position, selection, is_input, slot in sorted(requests, key=lambda request: request[0]):
            for position in range(current_position, required_position):
                state.tape.replay_call(position, streams, self._weight_sets)
            current_position = required_position
            yield selection, is_input, [values[slot.index] for values in streams]
