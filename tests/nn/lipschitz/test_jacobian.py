"""Estimates of the Jacobian norm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import resolvent as rv


def create_convolution(inputs=2, outputs=2):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


@pytest.mark.parametrize(("method", "steps"), [("power", 300), ("lanczos", 30)])
def test_jacobian_norm_matches_dense_jacobian(method, steps):
    network = nn.Sequential(create_convolution(), nn.Tanh(), create_convolution()).double()
    x = torch.randn(2, 2, 5, 5, dtype=torch.float64)
    exact = [
        torch.linalg.matrix_norm(torch.func.jacrev(network)(sample[None]).reshape(50, 50), 2).item() for sample in x
    ]
    with torch.no_grad():
        assert rv.nn.jacobian_norm(network, x, steps, method).tolist() == pytest.approx(exact, rel=1e-3)


def test_penalty_and_gradient_match_closed_form():
    gain = torch.tensor(1.5, requires_grad=True)
    penalty = rv.nn.jacobian_penalty(lambda x: gain * x, torch.randn(3, 1, 4, 4))
    penalty.backward()
    assert (penalty.item(), gain.grad.item()) == pytest.approx((4.0, 8.0))
    assert rv.nn.jacobian_penalty(lambda x: 0.6 * x, torch.randn(3, 1, 4, 4), margin=0.1).item() == pytest.approx(0.9)


def test_audit_locates_expansive_image():
    images = [torch.zeros(6, 6), torch.full((6, 6), 0.5), torch.ones(6, 6)]
    result = rv.nn.audit(lambda x: 0.5 * x + 0.1 * torch.tanh(20 * (x - 0.5)), images, noise=[])
    assert result.violated
    assert result.image == 1
    assert result.norm == pytest.approx(4, rel=1e-3)
    assert not rv.nn.audit(lambda x: F.softshrink(x, 0.1), images).violated
