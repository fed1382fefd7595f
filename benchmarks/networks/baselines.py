"""Baseline pruning methods, implemented independently of Resolvent."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune


def get_prunable_layers(model):
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]


def compute_sparsity(model):
    weights = torch.cat([layer.weight.flatten() for layer in get_prunable_layers(model)])
    return 1 - int(weights.count_nonzero()) / len(weights)


def update_batch_norm(model, batches):
    torch.optim.swa_utils.update_bn(batches, model)
    return model.eval()


def prune_by_magnitude(model, batches, sparsity):
    """Apply PyTorch's global magnitude pruning to a copy of `model`, and update the batch-norm statistics."""
    model = copy.deepcopy(model)
    weights = [(layer, "weight") for layer in get_prunable_layers(model)]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=sparsity)
    for weight in weights:
        prune.remove(*weight)
    return update_batch_norm(model, batches)


def _compute_hessians(model, batches):
    """Return, for each layer, the sum of x·xᵀ over all its inputs, plus a small diagonal damping term."""
    sums = dict.fromkeys(get_prunable_layers(model), 0.0)

    def accumulate_hessian(layer, inputs):
        (x,) = inputs
        if isinstance(layer, nn.Conv2d):
            x = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT.flatten(0, 1)
        sums[layer] += (x.T @ x).double()

    hooks = [layer.register_forward_pre_hook(accumulate_hessian) for layer in sums]
    for batch in batches:
        model(batch)
    for hook in hooks:
        hook.remove()
    return [hessian + 1e-4 * hessian.diagonal().mean() * torch.eye(len(hessian)) for hessian in sums.values()]


def _compute_pruning_path(weight, hessian):
    """For each unit, repeatedly remove the weight of lowest cost and update the others, until none remains.

    Return the weights after each number of removals, and the running maximum of the removal costs.
    """
    unit_count, input_count = weight.shape
    inverse = torch.linalg.inv(hessian)
    weight = weight.double().clone()
    unit_indices = torch.arange(unit_count)
    # The inverse Hessian of a unit is `inverse` minus the outer products of its rows of `downdates`.
    downdates = weight.new_zeros(unit_count, input_count, input_count)
    diagonal = inverse.diagonal().repeat(unit_count, 1)
    is_active = torch.ones_like(weight, dtype=torch.bool)
    states = [weight.float()]
    costs = []
    for step in range(input_count):
        cost, index = torch.where(is_active, weight**2 / diagonal, torch.inf).min(1)
        column = inverse[index] - (downdates[unit_indices, :step, index][:, None] @ downdates[:, :step])[:, 0]
        pivot = column[unit_indices, index, None]
        is_active[unit_indices, index] = False
        weight = (weight - column * weight[unit_indices, index, None] / pivot) * is_active
        downdates[:, step] = column / pivot.sqrt()
        diagonal -= downdates[:, step] ** 2
        states.append(weight.float())
        costs.append(cost)
    return torch.stack(states), torch.stack(costs).cummax(0).values


class BrainSurgeon:
    """Exact layer-wise optimal brain surgeon, after Frantar and Alistarh's Optimal Brain Compression (2022).

    Each layer is pruned to a range of densities, and each density is scored by the change in the network's outputs.
    The weight budget is allocated to minimise the sum of the scores, and the batch-norm statistics are updated.
    """

    DENSITIES = 0.85 ** torch.arange(33)

    @torch.no_grad()
    def __init__(self, model, batches):
        self._model = copy.deepcopy(model).eval()
        self._batches = batches
        layers = get_prunable_layers(self._model)
        self._paths = [
            _compute_pruning_path(layer.weight.flatten(1), hessian)
            for layer, hessian in zip(layers, _compute_hessians(self._model, batches))
        ]
        self._sizes = torch.tensor([layer.weight.numel() for layer in layers])
        self._scores = torch.stack([self._score_layer(layer, path) for layer, path in zip(layers, self._paths)])

    @staticmethod
    def _get_pruned_weights(path, density):
        states, costs = path
        removal_indices = costs.flatten().argsort(stable=True)[: costs.numel() - int(density * costs.numel())]
        removal_counts = torch.bincount(removal_indices % costs.shape[1], minlength=costs.shape[1])
        return states[removal_counts, torch.arange(len(removal_counts))]

    def _score_layer(self, layer, path):
        """Score every third density and interpolate the others. Training mode approximates the batch-norm update."""
        model = self._model.train()
        inputs = torch.cat(self._batches[:2])
        dense = layer.weight.clone()
        expected = model(inputs)
        scores = []
        for density in self.DENSITIES[2::3]:
            layer.weight.copy_(self._get_pruned_weights(path, density).view_as(dense))
            scores.append((model(inputs) - expected).square().mean())
        layer.weight.copy_(dense)
        interpolated = F.interpolate(torch.stack(scores).log()[None, None], 31, mode="linear", align_corners=True)[
            0, 0
        ].exp()
        return torch.cat([interpolated[0] * torch.tensor([0.0, 0.15]), interpolated])

    @torch.no_grad()
    def prune(self, sparsity):
        counts = self._sizes[:, None] * self.DENSITIES
        budget = (1 - sparsity) * self._sizes.sum()
        for multiplier in torch.logspace(-9, 1, 2000):
            densities = self.DENSITIES[(self._scores + multiplier * counts).argmin(1)]
            if (retained_count := densities @ self._sizes.float()) <= budget:
                break
        model = copy.deepcopy(self._model)
        for layer, path, density in zip(
            get_prunable_layers(model), self._paths, (densities * budget / retained_count).clamp(max=1)
        ):
            layer.weight.copy_(self._get_pruned_weights(path, density).view_as(layer.weight))
        return update_batch_norm(model, self._batches)
