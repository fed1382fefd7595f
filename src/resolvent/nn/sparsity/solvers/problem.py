"""The inclusion constraints of one layer: Σ ‖e(Wx + b, y)‖² ≤ |B|·η over each mini-batch B."""

import copy
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from resolvent.functions.penalties.activations import activation as create_potential
from resolvent.functions.penalties.activations import compute_preimage
from resolvent.nn.sparsity.solvers.gram_matrix import CorrelationMatrix, split_groups
from resolvent.nn.sparsity.tracing.layers import Activation


def apply_weight(weight: Tensor, inputs: Tensor, groups: int) -> Tensor:
    """Return the outputs as (rows, units). Each group of units reads only its block of the columns of `inputs`."""
    return (split_groups(inputs, groups) @ weight.unflatten(0, (groups, -1)).mT).transpose(0, 1).flatten(1)


class LayerProblem:
    """The data of one layer's problem.

    The unknown θ has one row per unit: its weights, followed by its bias for centred inputs. `teacher` is θ for the
    dense layer. `inputs` is centred in place. Mini-batch i consists of the next `batch_row_counts[i]` rows, which
    represent `batch_sample_counts[i]` samples. The pre-activation is Wx + b + `offsets`, and its value in the dense
    network is `targets`.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        inputs: Tensor,
        targets: Tensor,
        activation: Activation,
        batch_row_counts: Sequence[int],
        batch_sample_counts: Sequence[float],
        offsets: Tensor | None = None,
    ) -> None:
        self.groups = inputs.shape[1] // weight.shape[1]
        self.has_bias = bias is not None
        self.activation = activation
        self.targets = targets
        self.offsets = torch.zeros_like(targets) if offsets is None else offsets
        self._input_mean = inputs.mean(0, keepdim=True) * self.has_bias
        self.inputs = inputs.sub_(self._input_mean)
        self.teacher = torch.column_stack([weight, self.compute_mean_output(weight) + (0.0 if bias is None else bias)])
        self.batch_row_counts = list(batch_row_counts)
        self.batch_sample_counts = weight.new_tensor(batch_sample_counts)
        self.batch_index_by_row = torch.repeat_interleave(torch.tensor(self.batch_row_counts, device=weight.device))
        self.preimage = compute_preimage(targets, *activation)
        """The set of pre-activations for which the activation has the same output as for `targets`."""

    def compute_mean_output(self, weight: Tensor) -> Tensor:
        return apply_weight(weight, self._input_mean, self.groups)[0]

    def split_theta(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight, and the bias for the original, uncentred inputs."""
        return theta[:, :-1], theta[:, -1] - self.compute_mean_output(theta[:, :-1])

    def compute_outputs(self, theta: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return Wx + b for these `rows` of the inputs."""
        return apply_weight(theta[:, :-1], self.inputs[rows], self.groups) + theta[:, -1]

    def apply_adjoint(self, outputs: Tensor, rows: slice = slice(None)) -> Tensor:
        """Apply the adjoint of `compute_outputs`. The bias column is zero if the layer has no bias."""
        weight = split_groups(outputs, self.groups).mT @ split_groups(self.inputs[rows], self.groups)
        return torch.column_stack([weight.flatten(0, 1), outputs.sum(0) * self.has_bias])

    @cached_property
    def correlation(self) -> CorrelationMatrix:
        return CorrelationMatrix(self.inputs, self.groups)

    @property
    def input_scales(self) -> Tensor:
        """For each weight, the root mean square of the input that it multiplies."""
        return self.correlation.input_scales.repeat_interleave(len(self.teacher) // self.groups, dim=0)

    @property
    def active_fraction(self) -> Tensor:
        """For each unit, the fraction of rows in which the dense network's activation is not saturated."""
        return 1 - self.preimage.saturated.mean(0, dtype=self.targets.dtype)

    def select_units(self, units: Tensor) -> "LayerProblem":
        """Return the subproblem of the `units` at these indices. The layer must have a single group."""
        subproblem = copy.copy(self)
        subproblem.teacher = self.teacher[units]
        subproblem.targets = self.targets[:, units]
        subproblem.offsets = self.offsets[:, units]
        subproblem.preimage = compute_preimage(subproblem.targets, *self.activation)
        return subproblem

    def compute_residual(self, outputs: Tensor) -> Tensor:
        """Return the inclusion error e for the `outputs` Wx + b."""
        pre_activations = outputs + self.offsets
        return pre_activations.sub_(self.preimage.nearest(pre_activations))

    def sum_squares_by_batch(self, residual: Tensor) -> Tensor:
        """Return Σ‖e‖² for each mini-batch."""
        sums = torch.zeros_like(self.batch_sample_counts)
        return sums.index_add_(0, self.batch_index_by_row, residual.square().sum(1))

    def compute_batch_errors(self, theta: Tensor) -> Tensor:
        """Return the squared error per sample of each mini-batch, which is the smallest η that `theta` satisfies."""
        return self.sum_squares_by_batch(self.compute_residual(self.compute_outputs(theta))) / self.batch_sample_counts

    def compute_relative_violation(self, theta: Tensor, etas: Tensor) -> float:
        """Return the largest value of error/η − 1 over the mini-batches; it is negative if `theta` is feasible."""
        return float((self.compute_batch_errors(theta) / etas).max()) - 1

    def average_errors(self, batch_errors: Tensor) -> float:
        """Return the mean of `batch_errors` over all samples."""
        return float(batch_errors @ self.batch_sample_counts / self.batch_sample_counts.sum())

    def compute_output_error(self, theta: Tensor) -> float:
        """Return ‖R(Wx + b) − y‖/‖y‖."""
        outputs = self.compute_outputs(theta) + self.offsets
        expected = self.targets
        if self.activation.name:
            activate = create_potential(self.activation.name, self.activation.parameter).prox
            outputs = activate(outputs)
            expected = activate(expected)
        return float((outputs - expected).norm()) / (float(expected.norm()) or 1.0)
