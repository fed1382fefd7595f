"""`rv.nn` on corrupted samples and weights. Every case must be either rejected or solved, as listed."""

import numpy as np
import pytest
import torch
from invalid_inputs import CORRUPTIONS, call_or_none_if_rejected, corrupt_array, is_finite, sample_cases
from networks import build_model, create_perceptron

import resolvent as rv

RNG = np.random.default_rng(0)
SAMPLES = RNG.standard_normal((24, 10))
WEIGHT = RNG.standard_normal((4, 10))
IMAGE = RNG.random((8, 8))
KERNEL = RNG.standard_normal((2, 1, 3, 3))


def get_parameters(model):
    return [parameter.detach() for parameter in model.parameters()]


def create_linear_layer(weight):
    layer = torch.nn.Linear(10, 4)
    layer.weight.data = torch.as_tensor(weight).float()
    return layer


CALLS = {
    "sparsify": (lambda x: get_parameters(rv.nn.sparsify(build_model(create_perceptron), [x], 0.5)), SAMPLES),
    "layer inputs": (lambda x: rv.nn.sparsify_layer(WEIGHT, None, x, sparsity=0.5)[0], SAMPLES),
    "layer weight": (lambda w: rv.nn.sparsify_layer(w, None, SAMPLES, sparsity=0.5)[0], WEIGHT),
    "audit": (lambda x: rv.nn.audit(rv.nn.load_denoiser("realsn"), [x], steps=2).norm, IMAGE),
    "convolution bound": (lambda k: rv.nn.convolution_bound(torch.as_tensor(k)), KERNEL),
}
ALWAYS_REJECTED = {"nan", "inf", "all nan", "empty", "number", "largest"}
# The further corruptions that each call must reject. All others must give a finite result.
REJECTED_BY_CALL = {
    "sparsify": {"one entry", "huge", "huge single", "largest single", "spike", "complex"},
    "layer inputs": {"one entry", "lower rank", "higher rank", "complex"},
    "layer weight": {"one entry", "lower rank", "higher rank", "largest single", "complex"},
    "audit": {"lower rank", "complex"},
    "convolution bound": set(),
}
NONFINITE = "nan", "inf"
# The squares of these values overflow in single precision.
OVERFLOWING = "huge", "spike"
VALUE_CORRUPTIONS = *NONFINITE, *OVERFLOWING, "zero", "constant", "tiny"


@pytest.mark.parametrize(
    ("name", "corruption"), sample_cases(40, CALLS, [corruption for corruption in CORRUPTIONS if corruption != "text"])
)
def test_corrupted_array(name, corruption):
    call, data = CALLS[name]
    result = call_or_none_if_rejected(call, corrupt_array(data, corruption))
    if corruption in ALWAYS_REJECTED | REJECTED_BY_CALL[name]:
        assert result is None
    else:
        assert result is not None
        assert is_finite(result)


@pytest.mark.parametrize("corruption", VALUE_CORRUPTIONS)
def test_finetuning_on_corrupted_samples(corruption):
    batches = [corrupt_array(SAMPLES, corruption)]
    teacher = build_model(create_perceptron)
    model = call_or_none_if_rejected(rv.nn.finetune, build_model(create_perceptron), batches, teacher=teacher)
    if corruption in NONFINITE + OVERFLOWING:
        assert model is None
    else:
        assert is_finite(get_parameters(model))


@pytest.mark.parametrize("corruption", VALUE_CORRUPTIONS)
def test_lipschitz_bound_of_corrupted_weights(corruption):
    layer = create_linear_layer(corrupt_array(WEIGHT, corruption))
    bound = call_or_none_if_rejected(rv.nn.lipschitz_bound, layer)
    if corruption in NONFINITE:
        assert bound is None
    else:
        assert bound >= np.linalg.norm(layer.weight.detach().double(), 2) * (1 - 1e-6)


@pytest.mark.parametrize("corruption", VALUE_CORRUPTIONS)
def test_sparsifying_corrupted_weights(corruption):
    layer = create_linear_layer(corrupt_array(WEIGHT, corruption))
    sparse = call_or_none_if_rejected(rv.nn.sparsify, layer, [SAMPLES], 0.5)
    if corruption in NONFINITE + OVERFLOWING:
        assert sparse is None
    else:
        assert is_finite(get_parameters(sparse))
