"""Recording of a model, and detection of its layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import (
    Residual,
    Text,
    build_model,
    compute_output_distance,
    create_perceptron,
    generate_samples,
    has_same_state,
)
from torch import nn
from torch.nn import functional as F

import resolvent as rv
from resolvent.nn.sparsity.tracing.layers import find_layers
from resolvent.nn.sparsity.tracing.tape import record_tape
from resolvent.nn.sparsity.tracing.unfolding import as_matrix, gather_input_rows, gather_output_rows


def create_batches(factory, count=256):
    return generate_samples(factory, count).split(64)


def test_attention_projections_are_detected(monkeypatch):
    # This switch is process-wide, so `sparsify` must not use it.
    monkeypatch.delattr(torch.backends.mha, "set_fastpath_enabled")
    report = rv.nn.sparsify_with_report(build_model(Text), create_batches(Text, 64), 0.5)[1]
    assert [layer.name for layer in report.layers] == [
        *(f"encoder.{name}" for name in ("self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2")),
        *(f"attention.{name}" for name in ("in_proj_weight[0:8]", "in_proj_weight[8:24]", "out_proj")),
    ]
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.filterwarnings("ignore:Using padding")
@settings(max_examples=40)
@given(st.data(), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_rows_reproduce_any_convolution(data, axes, groups, is_batched):
    def draw_per_axis(minimum, maximum):
        return data.draw(st.tuples(*[st.integers(minimum, maximum)] * axes))

    padding = data.draw(st.sampled_from(["same", "valid", None])) or draw_per_axis(0, 2)
    stride = 1 if padding == "same" else draw_per_axis(1, 3)
    layer_class = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    model = layer_class(
        2 * groups, 3 * groups, draw_per_axis(1, 3), stride, padding, draw_per_axis(1, 2), groups, bias=False
    ).double()
    x = torch.randn(*[2] * is_batched, 2 * groups, *draw_per_axis(5, 7), dtype=torch.float64)
    tape, _, (y,) = record_tape(model, x)
    ((layer,), _) = find_layers([tape], {"weight"})
    weight = model.weight.detach()
    ((site,),) = layer.sites
    indices = torch.arange(0, site.row_count, 2)
    matrix = torch.block_diag(*as_matrix(weight).chunk(groups))
    assert torch.allclose(
        gather_input_rows(site, weight.shape[2:], x, indices) @ matrix.T, gather_output_rows(site, y, indices)
    )


def test_batch_norm_statistics_are_those_of_the_sparse_network():
    inputs = generate_samples(Residual, 256)
    sparse = rv.nn.sparsify(build_model(Residual), inputs.split(64), 0.7)
    pre_norm = sparse.first(F.relu6(sparse.stem(inputs)))
    assert torch.allclose(sparse.norms[0].running_mean, pre_norm.mean((0, 2, 3)), atol=1e-4)
    assert torch.allclose(sparse.norms[0].running_var, pre_norm.var((0, 2, 3)), rtol=1e-2, atol=1e-6)


def test_skipped_and_unused_layers_stay_dense():
    model = nn.Sequential(nn.Conv1d(2, 6, 3), nn.ConvTranspose1d(6, 2, 2), nn.Sequential(nn.Conv1d(2, 2, 1)))
    model[0].unused = nn.Linear(3, 3)
    with pytest.warns(UserWarning, match="no batch reached 0.unused"):
        sparse = rv.nn.sparsify(model, [torch.randn(32, 2, 9)], 0.5, skip=["1", "2*"])
    assert sparse[0].weight.count_nonzero() == 18
    assert has_same_state(model[1:], sparse[1:])
    assert has_same_state(model[0].unused, sparse[0].unused)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Parameter(torch.randn(12, 6))
        self.project = nn.Linear(6, 10)

    def forward(self, x):
        self.scores = x @ self.project(self.query).T
        return self.scores


def test_parameter_as_layer_input_and_cached_output_are_supported():
    model = Pooling()
    inputs = generate_samples(create_perceptron, 64)
    scores = model(inputs)
    sparse = rv.nn.sparsify(model, [inputs], 0.2)
    assert model.scores is scores
    assert torch.equal(sparse.query, model.query)
    assert sparse.project.weight.count_nonzero() == 48
    assert compute_output_distance(model, sparse, inputs) < 0.2


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(10, 2)
        self.experts = nn.ModuleList(nn.Linear(10, 3) for _ in range(3))

    def forward(self, x):
        choice = self.router(x).argmax(1)
        out = x.new_zeros(len(x), 3)
        for index, expert in enumerate(self.experts):
            out[choice == index] = expert(x[choice == index])
        return out


def test_mixture_of_experts_is_supported():
    model = Experts()
    inputs = torch.randn(60, 10)
    with pytest.warns(UserWarning, match="no batch reached experts.2"):
        sparse, report = rv.nn.sparsify_with_report(model, inputs.split(6), 0.25)
    assert report.flops_before == 2 * (20 + 30)
    assert report.sparsity == 0.25
    assert compute_output_distance(model, sparse, inputs) < 0.6
