import pickle

import numpy as np
import oracles
import pytest
import torch

import resolvent as rv

ACTIVATIONS = {
    ("relu",): torch.relu,
    ("capped_relu", 2): lambda a: a.clamp(0, 2),
    ("leaky_relu", 0.2): lambda a: torch.nn.functional.leaky_relu(a, 0.2),
    ("elu", 0.5): lambda a: torch.nn.functional.elu(a, 0.5),
    ("sigmoid",): torch.sigmoid,
    ("tanh",): torch.tanh,
    ("elliot",): torch.nn.functional.softsign,
    ("softmax",): lambda a: a.softmax(-1),
    ("squash",): lambda a: 8 / 27**0.5 * a * (r := a.norm(dim=-1, keepdim=True)) / (1 + r * r),
}


@pytest.mark.parametrize("arguments", ACTIVATIONS, ids=str)
def test_activations_are_proxes(arguments, rng):
    potential = pickle.loads(pickle.dumps(rv.activation(*arguments)))
    a = torch.tensor(3 * rng.normal(size=(3, 4)))
    assert torch.allclose(potential.prox(a), ACTIVATIONS[arguments](a))
    rv.testing.check_function(potential, (3, 4))


def test_a_network_of_activations_has_a_proved_lipschitz_constant(rng):
    first, second = (m / np.linalg.norm(m, 2) for m in (rng.normal(size=(6, 4)), rng.normal(size=(4, 6))))
    hidden = rv.activation("tanh").prox_map() @ rv.affine_map(0.9 * first, 0.3)
    network = rv.activation("relu").prox_map() @ rv.affine_map(second, 1.0) @ hidden
    assert network.lipschitz == (pytest.approx(0.9), "proved")
    rv.testing.check_map(network, 4)
    x = rv.fixed_point(network, np.zeros(4)).x
    assert np.allclose(x, np.maximum(second @ np.tanh(0.9 * first @ x + 0.3) + 1, 0))


@pytest.mark.parametrize("arguments", [*ACTIVATIONS, ("squash",)], ids=str)
@pytest.mark.parametrize("step", [1.0, 0.3, 40.0])
def test_activation_proxes_agree_on_tensors(arguments, step, device, rng):
    potential = rv.activation(*arguments)
    a = 3 * rng.normal(size=(3, 4))
    assert np.allclose(device.to_numpy(potential.prox(device(a), step)), potential.prox(a, step), atol=1e-10)
    if device.name == "cpu":
        oracles.check_gradients(lambda x, weight: (weight * potential).prox(x), (a, step))


def test_sigmoid_has_the_correct_derivative_at_zero():
    oracles.check_gradients(rv.Logistic([1.0, -1.0]).grad, (np.zeros(2),))
    oracles.check_gradients(rv.activation("sigmoid").prox, (np.zeros(2),))
