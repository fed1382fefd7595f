import cvxpy as cp
import numpy as np
import oracles
import pytest
import torch

import resolvent as rv

_rng = np.random.default_rng(2)
Y = _rng.normal(size=(3, 4))
WEIGHTS = _rng.random((3, 4)) * (_rng.random((3, 4)) > 0.2)


def test_psd_projection_matches_cvxpy(rng):
    z = rng.normal(size=(4, 4))
    x = cp.Variable((4, 4), PSD=True)
    oracles.compute_minimum(cp.sum_squares(x - z))
    assert np.allclose(rv.PSDCone().prox(z), x.value, atol=1e-5)
    rv.testing.check_function(rv.PSDCone(), (4, 4), like=np.zeros(1, complex))


def test_psd_projection_and_its_gradient_on_tensors(device, rng):
    x = rng.normal(size=(4, 4))
    assert np.allclose(device.to_numpy(rv.PSDCone().prox(device(x))), rv.PSDCone().prox(x))
    oracles.check_gradients(rv.PSDCone().prox, (x,), to_tensor=device)


@pytest.mark.parametrize("f", [0.5 * rv.Nuclear(), rv.PSDCone()], ids=repr)
@pytest.mark.parametrize("diagonal", [[2.0, 2.0, 2.0], [1.0, 1.0, -0.2], [-0.1, -0.1, -0.1]], ids=str)
def test_spectral_proxes_have_gradients_where_values_repeat(f, diagonal):
    oracles.check_gradients(f.prox, (np.diag(diagonal),))


@pytest.mark.parametrize(
    "x", [Y + 1j * WEIGHTS, np.zeros((3, 4)), np.outer(Y[0], Y[:, 0])], ids=["complex", "zero", "rank 1"]
)
def test_nuclear_prox_passes_gradcheck(x):
    step = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x, w: (w * rv.Nuclear()).prox(x), (torch.tensor(x, requires_grad=True), step)
    )


@pytest.mark.parametrize("step", [1e-9, 1e-5, 1.0])
def test_nuclear_prox_is_accurate_in_single_precision(step, rng):
    x = (rng.normal(size=(30, 40)) * np.geomspace(1, 1e-8, 40)).astype(np.float32)
    left, values, right = np.linalg.svd(x.astype(float), full_matrices=False)
    assert abs(rv.Nuclear().prox(x, step) - (left * (values - step).clip(0)) @ right).max() < 3e-6
