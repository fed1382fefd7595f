"""Sparsification of complete networks."""

import copy
import itertools
import math
import tempfile
import weakref

import numpy as np
import pytest
import torch
from networks import (
    SAMPLE_SHAPES,
    Residual,
    build_model,
    compute_output_distance,
    create_perceptron,
    generate_samples,
    get_weights,
    get_zero_mask,
    has_same_state,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import resolvent as rv
from resolvent.nn.sparsity import sparsifier
from resolvent.nn.sparsity.tracing import layerwise_forward


def create_batches(factory, count=256):
    return generate_samples(factory, count).split(64)


def prune_by_magnitude(model, sparsity):
    pruned = copy.deepcopy(model)
    threshold = torch.cat([weight.detach().abs().flatten() for weight in get_weights(model)]).quantile(sparsity)
    for weight in get_weights(pruned):
        weight.detach().masked_fill_(weight.abs() <= threshold, 0)
    return pruned


@pytest.mark.parametrize("factory", SAMPLE_SHAPES)
def test_copy_is_sparse_reloadable_and_more_accurate_than_magnitude_pruning(factory):
    model = build_model(factory)
    held_out = generate_samples(factory, 200, seed=1)
    sparse, report = rv.nn.sparsify_with_report(model, ((batch, "label") for batch in create_batches(factory)), 0.7)
    assert has_same_state(model, build_model(factory))
    zeros = get_zero_mask(sparse)
    assert (~zeros).sum() == math.floor(round(0.3 * len(zeros), 6))
    assert report.sparsity == pytest.approx(zeros.double().mean())
    pruning_error = compute_output_distance(model, prune_by_magnitude(model, 0.7), held_out)
    assert compute_output_distance(model, sparse, held_out) < 0.8 * pruning_error
    reloaded = build_model(factory)
    reloaded.load_state_dict(copy.deepcopy(sparse).state_dict())
    assert compute_output_distance(sparse, reloaded, held_out) == 0
    for parameter in sparse.parameters():
        assert parameter.requires_grad
        assert parameter.grad is None
        assert not parameter.is_inference()


@pytest.mark.parametrize("factory", SAMPLE_SHAPES)
def test_zero_sparsity_preserves_outputs(factory):
    model = build_model(factory)
    sparse = rv.nn.sparsify(model, create_batches(factory, 128), 0)
    assert compute_output_distance(model, sparse, generate_samples(factory, 50, seed=1)) < 1e-3


def test_report_lists_activations_and_matches_pytorch_flop_count():
    model = build_model(Residual)
    inputs = generate_samples(Residual, 64)
    sparse, report = rv.nn.sparsify_with_report(model, [inputs], 0.6)
    activations = {layer.name: layer.activation for layer in report.layers}
    assert activations == {
        "stem": "capped_relu",
        "first": "relu",
        "second": "relu",
        "shortcut": "relu",
        "head": "softmax",
    }
    with FlopCounterMode(display=False) as counter:
        model(inputs[:1])
    assert report.flops_before == counter.get_total_flops()
    stem = report.layers[0]
    old = F.relu6(model.stem(inputs))
    new = F.relu6(sparse.stem(inputs))
    assert stem.flops_after == 2 * 64 * sparse.stem.weight.count_nonzero()
    assert stem.output_error == pytest.approx(((new - old).norm() / old.norm()).item(), rel=1e-3)
    change = (sparse(inputs) - model(inputs)).norm() / model(inputs).norm()
    assert report.output_error == pytest.approx(change.item(), rel=1e-3)
    assert [line.split()[0] for line in str(report).splitlines()] == ["layer", *activations, "network"]


@pytest.mark.parametrize("method", ["auto", "convex"])
def test_tolerance_bounds_error_of_every_mini_batch(method):
    model = nn.Sequential(nn.Conv1d(4, 6, 3), nn.ReLU())
    sparsities = []
    inputs = torch.randn(96, 4, 10).split(32)
    for eta in 0.05, 1.0:
        sparse, report = rv.nn.sparsify_with_report(model, inputs, eta=eta, method=method)
        errors = [torch.where(model(x) > 0, sparse[0](x) - model(x), sparse(x)).square().sum() / 32 for x in inputs]
        assert 0.8 * eta < max(errors) <= (1 + 1e-2) * eta
        assert report.layers[0].violation == pytest.approx(max(max(errors).item() - eta, 0), abs=1e-5)
        sparsities.append(report.sparsity)
    assert 0 < sparsities[0] < sparsities[1] < 1


@pytest.mark.filterwarnings("ignore::resolvent.fixedpoint.result.ConvergenceWarning")
def test_every_recipe_option_reduces_error_of_published_method():
    model = build_model(create_perceptron)
    held_out = generate_samples(create_perceptron, 500, seed=1)
    published = rv.nn.Recipe("subgradient", 0, False, False, max_iter=60, projection_steps=12)
    methods = published, "convex", rv.nn.Recipe("graph", 0, sequential=False), rv.nn.Recipe(sequential=False), "auto"
    models = [rv.nn.sparsify(model, create_batches(create_perceptron), 0.8, method=method) for method in methods]
    sis, *errors = (compute_output_distance(model, sparse, held_out) for sparse in models)
    assert all(0.8 <= get_zero_mask(sparse).double().mean() < 0.82 for sparse in models)
    assert sis == pytest.approx(errors[0], rel=0.15)
    assert errors == sorted(errors, reverse=True)


def test_reaching_max_iter_warns():
    with pytest.warns(rv.ConvergenceWarning, match="max_iter"):
        method = rv.nn.Recipe("subgradient", 0, max_iter=2)
        _, report = rv.nn.sparsify_with_report(
            nn.Linear(10, 3), create_batches(create_perceptron), eta=0.1, method=method
        )
    assert not report.converged


def test_zeros_stay_zero_when_sparsifying_again():
    pruned = prune_by_magnitude(build_model(create_perceptron), 0.7)
    for sparsity in 0.5, 0.8:
        zeros = get_zero_mask(rv.nn.sparsify(pruned, create_batches(create_perceptron), sparsity))
        assert zeros[get_zero_mask(pruned)].all()
        assert zeros.double().mean() >= sparsity


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtype_layout_and_mode_are_preserved(dtype):
    model = build_model(Residual).to(dtype, memory_format=torch.channels_last).train()
    model.stem.requires_grad_(False)
    before = copy.deepcopy(model)
    state = torch.get_rng_state()
    with torch.inference_mode():
        sparse = rv.nn.sparsify(model, [batch.numpy().astype(">f8") for batch in create_batches(Residual, 128)], 0.3)
    assert has_same_state(model, before)
    assert torch.equal(state, torch.get_rng_state())
    assert sparse.training
    assert not sparse.stem.weight.requires_grad
    assert sparse.first.weight.dtype == dtype
    assert compute_output_distance(model.eval(), sparse.eval(), generate_samples(Residual, 50, seed=1).to(dtype)) < 0.3


@pytest.mark.parametrize(
    "inputs", [torch.zeros(8, 10), torch.ones(1, 10), 1e-12 * generate_samples(create_perceptron, 64)]
)
def test_degenerate_data_gives_finite_weights(inputs):
    sparse = rv.nn.sparsify(build_model(create_perceptron), [inputs], 0.5)
    assert all(parameter.isfinite().all() for parameter in sparse.parameters())
    assert get_zero_mask(sparse).double().mean() >= 0.5


def test_batches_may_differ_in_shape():
    model = build_model(Residual)
    sparse = rv.nn.sparsify(model, [generate_samples(Residual, 60), generate_samples(Residual, 7)[..., :5]], 0.5)
    assert compute_output_distance(model, sparse, generate_samples(Residual, 50, seed=1)) < 0.4


def test_long_stream_is_sampled_uniformly_with_bounded_memory_and_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    alive = weakref.WeakSet()
    max_alive = 0
    max_files = 0

    def generate_batches():
        nonlocal max_alive, max_files
        for batch_index in range(300):
            # Each third of the stream varies only one input.
            batch = F.one_hot(torch.tensor(batch_index // 100), 6) * torch.randn(8, 1)
            alive.add(batch)
            max_alive = max(max_alive, len(alive))
            max_files = max(max_files, len(list(tmp_path.glob("*/*"))))
            yield batch

    sparse, report = rv.nn.sparsify_with_report(nn.Linear(6, 1), generate_batches(), 0.5, samples=160)
    assert (sparse.weight != 0).tolist() == [[True] * 3 + [False] * 3]
    assert report.samples == 160
    assert max_alive <= 3
    assert max_files <= 21
    assert not list(tmp_path.glob("resolvent*"))


def test_interrupted_run_resumes_to_same_weights(tmp_path, monkeypatch):
    model = build_model(Residual)
    built_indices = []
    build_problem = layerwise_forward.LayerwiseForward.build_problem

    def run_sparsify(**options):
        options = {"model": model, "batches": create_batches(Residual, 128), "sparsity": 0.7} | options
        return rv.nn.sparsify_with_report(**options)

    def build_or_interrupt(self, index, rows):
        built_indices.append(index)
        if built_indices.count(3) == 2 and len(built_indices) == 9:
            raise KeyboardInterrupt
        return build_problem(self, index, rows)

    expected = run_sparsify()
    directory = tmp_path / "checkpoint"
    monkeypatch.setattr(layerwise_forward.LayerwiseForward, "build_problem", build_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_sparsify(checkpoint=directory)
    sparse, report = run_sparsify(checkpoint=directory, progress=True)
    assert built_indices[9:] == [3, 4]
    assert has_same_state(sparse, expected[0])
    assert report == expected[1]
    mismatches = {
        "sparsity": {"sparsity": 0.8},
        "data": {"batches": create_batches(Residual, 64)},
        "weights": {"model": sparse},
    }
    for name, options in mismatches.items():
        with pytest.raises(ValueError, match=f"differs in `{name}`"):
            run_sparsify(checkpoint=directory, **options)


def test_activation_overflow_is_reported():
    with pytest.raises(ValueError, match=r"activations at 0 .* overflow"):
        rv.nn.sparsify(build_model(create_perceptron), [1e20 * generate_samples(create_perceptron, 8)])


def create_tied_model():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    return model


def create_nan_model():
    model = nn.Linear(4, 2)
    model.bias.detach()[0] = np.nan
    return model


VALID_BATCH = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("model", "batches", "options", "message"),
    [
        (None, [], {}, "batches is empty"),
        (None, [VALID_BATCH, VALID_BATCH[:0]], {}, "batch 1 is empty"),
        (None, [VALID_BATCH, VALID_BATCH, (VALID_BATCH / 0, 1)], {}, "batch 2 contains NaN or infinity"),
        (None, [VALID_BATCH, torch.ones(3, 5)], {}, r"fails on batch 1, torch.float32 of shape \(3, 5\)"),
        (None, [{"x": VALID_BATCH}], {}, "batch 0 must be a tensor"),
        (None, [VALID_BATCH * 1j], {}, "batch 0"),
        (None, VALID_BATCH, {}, "one array"),
        (None, [VALID_BATCH], {"skip": "head"}, "matches no module"),
        (None, [VALID_BATCH], {"samples": 0}, "samples"),
        (None, [VALID_BATCH], {"sparsity": float("nan")}, "sparsity"),
        (None, [VALID_BATCH], {"sparsty": 0.5}, "sparsty"),
        (None, [VALID_BATCH], {"checkpoint": __file__}, "must be a directory"),
        (nn.Linear(4, 2).half(), [VALID_BATCH], {"distill": 1}, "half precision"),
        (nn.Linear(4, 2).requires_grad_(False), [VALID_BATCH], {"distill": 1}, "requires a gradient"),
        (create_nan_model(), [VALID_BATCH], {}, "parameter bias"),
        (nn.ReLU(), [VALID_BATCH], {}, "no linear or convolution layer"),
        (nn.Linear(4, 2).state_dict(), [VALID_BATCH], {}, "torch.nn.Module"),
        (nn.Sequential(nn.LSTM(4, 4), nn.ConvTranspose2d(1, 1, 1)), None, {}, r"0 \(LSTM\); 1 \(ConvTranspose2d\)"),
        (nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))), None, {}, "0 .its weight is computed"),
        (nn.Sequential(nn.LazyLinear(2)), None, {}, "0.weight has no values"),
        (nn.Linear(4, 2, device="meta"), None, {}, "weight has no values"),
        (create_tied_model(), itertools.repeat(VALID_BATCH.long()), {}, "1 .its weight is read by embedding"),
    ],
)
def test_invalid_arguments_are_rejected_before_planning(monkeypatch, model, batches, options, message):
    monkeypatch.setattr(sparsifier, "measure_sensitivities", None)
    unreadable = (1 / 0 for _ in "once")
    with pytest.raises((ValueError, TypeError), match=message):
        rv.nn.sparsify(
            nn.Linear(4, 2) if model is None else model, unreadable if batches is None else batches, **options
        )


@pytest.mark.filterwarnings("error::UserWarning")
def test_compiled_model_gives_same_weights_without_compiler_warnings():
    model = build_model(create_perceptron)
    batches = create_batches(create_perceptron, 64)
    sparse = rv.nn.sparsify(torch.compile(copy.deepcopy(model), backend="eager"), batches, 0.5)
    assert torch.equal(get_zero_mask(sparse), get_zero_mask(rv.nn.sparsify(model, batches, 0.5)))
