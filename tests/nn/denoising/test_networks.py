"""The denoising networks, their certificates and the shipped weights."""

import pytest
import torch
import torch.nn.functional as F

import resolvent as rv
from resolvent.nn.denoising.networks import filter_bank, tiling
from resolvent.nn.denoising.weights import SHIPPED_DIRECTORY

SHIPPED_NAMES = sorted(path.stem for path in SHIPPED_DIRECTORY.glob("*.safetensors"))


def crop_photograph(network, photograph, rows=40, columns=37):
    return torch.from_numpy(photograph[:rows, :columns]).expand(1, network.channels, -1, -1).clone()


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_shipped_denoiser_reduces_noise_at_its_level(name, photograph):
    network = rv.nn.load_denoiser(name)
    clean = F.avg_pool2d(crop_photograph(network, photograph, 128, 128), 3, 1)
    noisy = clean + network.noise * torch.randn_like(clean)
    assert (network(noisy) - clean).norm() < 0.95 * (noisy - clean).norm()


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_tiled_output_equals_untiled_output(name, monkeypatch):
    network = rv.nn.load_denoiser(name)
    x = 0.5 + 0.02 * torch.randn(1, network.channels, 21, 807)

    def run_denoisers():
        return network(x), network.guided(x)(x) if "learned" in name else x

    tiled = run_denoisers()
    monkeypatch.setattr(tiling, "_CPU_TILE_SIDE", 10**4)
    for result, expected in zip(tiled, run_denoisers()):
        assert (result - expected).abs().max() < 1e-6


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (9, 8), (11, 11)])
def test_filter_bank_matches_direct_convolution_and_its_adjoint(shape):
    filters = torch.randn(3, 2, 5, 5, dtype=torch.float64)
    x = torch.randn(1, 2, *shape, dtype=torch.float64)
    kernel = filter_bank.to_polyphase_kernel(filters)
    responses = filter_bank.apply_analysis(x, kernel)
    direct = F.conv2d(filter_bank.pad_symmetric(x, 2)[..., : shape[0] + 4, : shape[1] + 4], filters)
    assert torch.allclose(responses[:, :3], direct[..., ::2, ::2])
    assert torch.allclose(responses.norm(), direct.norm())
    other_responses = filter_bank.apply_analysis(torch.randn_like(x), kernel)
    assert torch.allclose(
        (responses * other_responses).sum(), (x * filter_bank.apply_synthesis(other_responses, kernel, x)).sum()
    )


@pytest.mark.parametrize("shape", [(2, 3), (7, 9), (10, 10)])
@pytest.mark.parametrize("channels", [1, 3])
def test_convex_ridge_is_firmly_nonexpansive_for_random_weights(shape, channels):
    network = rv.nn.ConvexRidge(channels, filters=2, size=5).double().eval()
    torch.nn.init.normal_(network.filters)
    for level in 1e-5, 1e-2:
        x = level * torch.randn(1, channels, *shape, dtype=torch.float64)
        jacobian = torch.autograd.functional.jacobian(network, x).reshape(x.numel(), -1)
        assert torch.allclose(jacobian, jacobian.T)
        assert (values := torch.linalg.eigvalsh(jacobian)).min() >= 0
        assert values.max() <= 1 + 1e-12


@pytest.mark.parametrize("name", ["learned", "learned-colour"])
def test_audit_finds_no_violation_on_unseen_images(name, photograph):
    network = rv.nn.load_denoiser(name)
    images = (
        crop_photograph(network, photograph)[0],
        torch.rand(network.channels, 24, 24),
        torch.zeros(network.channels, 9, 9),
    )
    assert not rv.nn.audit(network, images, steps=20).violated


def test_guided_jacobian_is_symmetric_and_bounded_with_saturated_gates(photograph):
    network = rv.nn.load_denoiser("learned").double()
    network.to_gates.weight *= 0
    network.to_gates.bias += 100
    x = crop_photograph(network, photograph, 12, 11).double()
    guided = network.guided(x)
    jacobian = torch.autograd.functional.jacobian(guided, 0 * x).reshape(132, 132)
    assert torch.allclose(jacobian, jacobian.T)
    assert 0 < torch.linalg.eigvalsh(jacobian).min() < 0.09
    norms = [rv.nn.jacobian_norm(guided, x, 20, symmetric=flag) for flag in (False, True)]
    assert torch.allclose(*norms)


def test_estimated_certificate_is_dropped_when_weights_change():
    network = rv.nn.load_denoiser("learned").double()
    assert network.certificate.firmness == "estimated"
    network.log_odds += 1
    assert str(network.certificate) == "none"
