"""Fine-tuning and distillation."""

import pytest
import torch
from networks import (
    Residual,
    build_model,
    compute_output_distance,
    create_perceptron,
    generate_samples,
    get_zero_mask,
    has_same_state,
)
from torch import nn

import resolvent as rv


@pytest.fixture(scope="module")
def dense_and_sparse():
    model = build_model(Residual)
    return model, rv.nn.sparsify(model, generate_samples(Residual, 256).split(64), 0.95)


def test_distillation_preserves_zeros_and_reduces_error(dense_and_sparse):
    model = dense_and_sparse[0]
    held_out = generate_samples(Residual, 200, seed=1)
    inputs = generate_samples(Residual, 256)
    # Sorted data would bias the batch statistics if it were not shuffled.
    batches = inputs[inputs.mean((1, 2, 3)).argsort()].split(16)
    method = rv.nn.Recipe("gram", 0, False, False)
    sparse, distilled = (rv.nn.sparsify(model, iter(batches), 0.8, method=method, distill=epochs) for epochs in (0, 10))
    assert torch.equal(get_zero_mask(distilled), get_zero_mask(sparse))
    assert not distilled.training
    assert compute_output_distance(model, distilled, held_out) < 0.9 * compute_output_distance(model, sparse, held_out)
    assert has_same_state(model, build_model(Residual))
    assert all(parameter.grad is None for parameter in distilled.parameters())


def test_distillation_that_increases_error_is_undone(dense_and_sparse, monkeypatch):
    monkeypatch.setattr("resolvent.nn.sparsity.sparsifier.finetune", lambda *_, **options: Residual())
    with pytest.warns(UserWarning, match="undone"):
        assert has_same_state(
            dense_and_sparse[1],
            rv.nn.sparsify(dense_and_sparse[0], generate_samples(Residual, 256).split(64), 0.95, distill=1),
        )


@pytest.mark.filterwarnings("ignore:distillation did not reduce")
def test_distillation_accepts_batch_of_one_sample():
    model = nn.Sequential(nn.Linear(10, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    assert (
        get_zero_mask(rv.nn.sparsify(model, generate_samples(create_perceptron, 65).split(64), 0.5, distill=1)).sum()
        == 48
    )


def test_finetuning_fits_labels_without_modifying_original(dense_and_sparse):
    sparse = dense_and_sparse[1]
    inputs = generate_samples(Residual, 128)
    labels = (inputs.mean((1, 2, 3)) > 0.3).long()
    initial_outputs = sparse(inputs)
    tuned = rv.nn.finetune(sparse, list(zip(inputs.split(32), labels.split(32))), epochs=10, learning_rate=0.1)
    assert nn.functional.nll_loss(tuned(inputs), labels) < 0.5 * nn.functional.nll_loss(initial_outputs, labels)
    assert torch.equal(get_zero_mask(tuned), get_zero_mask(sparse))
    assert torch.equal(sparse(inputs), initial_outputs)


def test_custom_loss_updates_zero_initialised_bias():
    model = nn.Linear(3, 1)
    inputs = torch.randn(64, 3)
    nn.init.zeros_(model.bias)
    targets = model(inputs).detach() + 0.1
    tuned = rv.nn.finetune(model, [(inputs, targets)], epochs=100, loss=nn.MSELoss())
    assert tuned.bias.item() == pytest.approx(0.1, abs=0.02)


INPUTS = torch.ones(4, 10)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (iter([INPUTS]), "read again"),
        ([], "empty"),
        ([INPUTS], "no targets"),
        ([(INPUTS, INPUTS[:, :3])], "loss="),
        ([(INPUTS / 0, INPUTS[:, 0].long())], "NaN or infinity"),
        ([(INPUTS[:, :7], INPUTS[:, 0].long())], r"the model fails on batch 0, torch.float32 of shape \(4, 7\)"),
        ([(INPUTS, INPUTS[:3, 0].long())], r"the loss fails on batch 0, .* against torch.int64 of shape \(3,\)"),
        ([(INPUTS, 99 * INPUTS[:, 0].long())], "the loss fails on batch 0"),
    ],
)
def test_invalid_batches_are_rejected(batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rv.nn.finetune(build_model(create_perceptron), batches)


def test_teacher_with_other_output_shape_is_rejected():
    with pytest.raises(ValueError, match="teacher's outputs"):
        rv.nn.finetune(nn.Linear(10, 3), [INPUTS], teacher=nn.Linear(10, 1))
