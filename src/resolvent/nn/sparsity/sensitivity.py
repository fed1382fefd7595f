"""The effect of an error in a layer on the network's outputs, from gradients of the outputs with random signs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from resolvent.nn.sparsity.data.calibration import Batch, Calibration, load_scratch
from resolvent.nn.sparsity.tracing.batch_norm_folding import compute_inverse_scale, to_working_precision
from resolvent.nn.sparsity.tracing.layers import Layer
from resolvent.nn.sparsity.tracing.tape import NamedTensors
from resolvent.nn.sparsity.tracing.unfolding import as_matrix

PROBE_COUNT = 16
_MAX_TRIAL_UNITS = 64


class Sensitivity:
    """The sensitivity of the outputs to one layer, accumulated over probes. A probe is a backward pass of one batch."""

    def __init__(self, layer: Layer, tensors: NamedTensors) -> None:
        self._inverse_scale = compute_inverse_scale(layer, tensors)
        unit_count = len(self._inverse_scale)
        trial_count = min(unit_count, _MAX_TRIAL_UNITS) if layer.groups == 1 else unit_count
        self.trial_units = torch.arange(trial_count, device=self._inverse_scale.device) * unit_count // trial_count
        """The indices of the units that represent the layer in the trial solves."""
        self.unit_importance = torch.zeros_like(self._inverse_scale)
        """For each unit, the squared output change caused by independent errors of variance 1 at its positions."""
        self._bias_gradient = torch.zeros_like(self._inverse_scale)
        self._gradients: list[Tensor] = []
        self._sample_count = 0

    def track_gradients(self, pre_activation: Tensor, unit_axis: int) -> Tensor:
        """Return a copy of `pre_activation` whose gradients are accumulated in this object."""

        def accumulate_gradient(gradient: Tensor) -> None:
            by_unit = to_working_precision(gradient).movedim(unit_axis, 0).reshape(len(self.unit_importance), -1)
            by_unit = by_unit.nan_to_num(0.0, 0.0, 0.0)
            self.unit_importance += by_unit.square().sum(1)
            self._bias_gradient += by_unit.sum(1)

        # The copy is needed because a view loses its hook when it is modified in place.
        tracked = pre_activation.clone()
        tracked.register_hook(accumulate_gradient)
        return tracked

    def finish_probe(self, weight_gradient: Tensor, sample_count: int) -> None:
        """Store the gradient of the last backward pass with respect to the folded weights and bias."""
        units = self.trial_units
        folded_gradient = as_matrix(weight_gradient[units]).nan_to_num(0.0, 0.0, 0.0) * self._inverse_scale[units, None]
        self._gradients.append(torch.column_stack([folded_gradient, self._bias_gradient[units]]))
        self._bias_gradient.zero_()
        self._sample_count += sample_count

    def estimate_output_error(self, change: Tensor) -> float:
        """Return the squared output change per sample, to first order, extrapolated from the trial units to all units.

        `change` holds the changes of their weights and, in the last column, of their biases. Unlike `unit_importance`,
        this accounts for correlated errors at neighbouring positions, which add up under pooling. The cross terms of
        different samples cancel because of the random signs.
        """
        squared_change = sum(float((gradient * change).sum(1).square().sum()) for gradient in self._gradients)
        trial_importance = float(self.unit_importance[self.trial_units].sum())
        extrapolation = float(self.unit_importance.sum()) / trial_importance if trial_importance else 1.0
        return squared_change / self._sample_count * extrapolation


def measure_sensitivities(
    calibration: Calibration, batches: Sequence[Batch], layers: Sequence[Layer], tensors: NamedTensors
) -> list[Sensitivity]:
    """Return the sensitivity of each layer, from at least `PROBE_COUNT` probes distributed over `batches`."""
    sensitivities = [Sensitivity(layer, tensors) for layer in layers]
    generator = torch.Generator().manual_seed(0)
    weights = {layer.weight.name: tensors[layer.weight.name].detach().requires_grad_() for layer in layers}
    for batch in batches:
        tape = calibration.tapes[batch.tape_index]
        values = load_scratch(batch.initial_values_path)
        tracked_slots = [
            (site.pre_activation, site.unit_axis, sensitivity)
            for layer, sensitivity in zip(layers, sensitivities)
            for site in layer.sites[batch.tape_index]
        ]
        # In evaluation mode, a model may overwrite values that the backward pass needs.
        with torch.enable_grad(), torch.autograd.graph.allow_mutation_on_saved_tensors():
            for position in range(len(tape.calls)):
                tape.replay_call(position, [values], [{**tensors, **weights}])
                for slot, unit_axis, sensitivity in tracked_slots:
                    if slot.available_at == position + 1 and slot.index in values:
                        values[slot.index] = sensitivity.track_gradients(values[slot.index], unit_axis)
            outputs = [values[slot.index] for slot in tape.outputs if values[slot.index].requires_grad]
            for _ in range(math.ceil(PROBE_COUNT / len(batches))):
                gradients = _run_probe(outputs, weights, generator)
                for layer, sensitivity in zip(layers, sensitivities):
                    sensitivity.finish_probe(layer.weight.get_tensor(gradients), batch.sample_count)
    return sensitivities


def _run_probe(outputs: list[Tensor], weights: NamedTensors, generator: torch.Generator) -> NamedTensors:
    """Return the gradients, with respect to `weights`, of the sum of `outputs` with random signs."""
    for weight in weights.values():
        weight.grad = torch.zeros_like(weight)
    if outputs:
        signs = [2 * torch.randint(2, output.shape, generator=generator).to(output) - 1 for output in outputs]
        torch.autograd.backward(outputs, signs, retain_graph=True)
    return {name: weight.grad for name, weight in weights.items()}
