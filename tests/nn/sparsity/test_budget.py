"""Allocation of the nonzero weights to the layers."""

import torch
from torch import nn

import resolvent as rv


class Branches(nn.Module):
    def __init__(self, last=lambda x: 0.02 * x):
        super().__init__()
        self.sensitive = nn.Linear(20, 10)
        self.insensitive = nn.Linear(20, 10)
        self.last = last

    def forward(self, x):
        return torch.cat([self.sensitive(x), self.last(self.insensitive(x))], 1)


def test_budget_follows_sensitivity():
    model = Branches()
    inputs = torch.randn(256, 20).split(64)
    sensitive, insensitive = rv.nn.sparsify_with_report(model, inputs, 0.5)[1].layers
    assert sensitive.nonzeros > 4 * insensitive.nonzeros
    sensitive, insensitive = rv.nn.sparsify_with_report(model, inputs, eta=0.5)[1].layers
    assert insensitive.eta == 0.5
    assert sensitive.eta < 0.05


def test_layer_without_gradient_keeps_weights():
    report = rv.nn.sparsify_with_report(Branches(torch.sign), torch.randn(256, 20).split(64), 0.5)[1]
    assert all(0.3 < layer.sparsity < 0.7 for layer in report.layers)
