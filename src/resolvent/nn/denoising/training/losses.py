"""Training losses: the error after one pass, and the error at the fixed point of plug-and-play."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from resolvent.nn.denoising.networks.base import DenoisingNetwork
from resolvent.nn.denoising.networks.ridge import RidgeNetwork, RidgeStep
from resolvent.nn.denoising.training.simulation import ProblemBatch
from resolvent.nn.lipschitz.eigenvectors import compute_inner_products, run_lanczos
from resolvent.nn.lipschitz.jacobian import jacobian_penalty

# Eigenvalues of Wᵀ·gates·W above this are penalised. The margin below 1 costs almost no accuracy: it only prevents
# smooth regions from becoming exactly constant in one step.
_MAX_EIGENVALUE = 0.8
# The number of pixels at each edge of a patch that the error ignores.
_BORDER = 2
_JACOBIAN_MARGIN = 0.03


def _sample_normal_like(x: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.as_tensor(rng.standard_normal(x.shape, np.float32), device=x.device)


def compute_one_pass_loss(
    network: DenoisingNetwork, clean: Tensor, penalty: float, bfloat16: bool, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the loss of one denoising pass, and its mean squared error in units of the noise variance."""
    with torch.autocast(clean.device.type, torch.bfloat16, enabled=bfloat16):
        denoised = network(clean + network.noise * _sample_normal_like(clean, rng))
        error = (denoised - clean).square().mean() / network.noise**2
        if not penalty:
            return error, error
        # The Jacobian is penalised at random points on the lines from a clean patch to a noisy or a denoised one.
        fractions = torch.as_tensor(rng.random((len(clean), 1, 1, 1), np.float32), device=clean.device)
        towards_noisy = torch.lerp(clean, clean + network.noise * _sample_normal_like(clean, rng), 1.5 * fractions)
        towards_denoised = torch.lerp(clean, denoised.detach(), fractions)
        points = torch.where(_sample_normal_like(fractions, rng) > 0, towards_noisy, towards_denoised)
        seed = int(rng.integers(2**31))
        return error + penalty * jacobian_penalty(network, points, _JACOBIAN_MARGIN, seed=seed), error


@torch.no_grad()
def _iterate_with_momentum(compute_residual: Callable[[Tensor], Tensor], z: Tensor, steps: int) -> Tensor:
    """Take `steps` inertial steps towards a zero of `compute_residual`.

    The result only enters a stochastic gradient, so it needs neither a convergence guarantee nor a stopping test.
    """
    previous = z
    momentum = steps / (steps + 10)
    for step in range(steps):
        extrapolated = z + momentum * min(1, step / 2) * (z - previous)
        previous = z
        z = extrapolated + 1.2 * compute_residual(extrapolated)
    return z


def _approximate_fixed_point(denoiser: RidgeStep, problems: ProblemBatch, z: Tensor, steps: int) -> Tensor:
    """Run `steps` Douglas-Rachford iterations from `z`."""

    def compute_residual(z: Tensor) -> Tensor:
        x = denoiser(z)
        return problems.apply_resolvent(2 * x - z) + problems.offset - x

    return _iterate_with_momentum(compute_residual, z, steps)


def _compute_implicit_loss(
    denoiser: RidgeStep, problems: ProblemBatch, z: Tensor, steps: int, error_unit: float
) -> tuple[Tensor, Tensor]:
    """Return a surrogate loss, and the root mean square error at the fixed point `z` divided by `error_unit`.

    The gradient of the surrogate is that of the error. It comes from implicit differentiation, with `steps`
    iterations on the adjoint equation.
    """
    z = z.detach().requires_grad_()
    x = denoiser(z)
    solution = x.detach().requires_grad_()
    difference = (solution - problems.ground_truth)[..., _BORDER:-_BORDER, _BORDER:-_BORDER]
    error = difference.square().mean((1, 2, 3)).sqrt().mean() / error_unit
    (error_gradient,) = torch.autograd.grad(error, solution)

    def apply_transposed_jacobian(u: Tensor) -> Tensor:
        return torch.autograd.grad(x, z, u, retain_graph=True)[0]

    def compute_output_gradient(u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the total gradient with respect to `x` for the adjoint state `u`, and the resolvent at `u`."""
        damped = problems.apply_resolvent(u)
        return error_gradient + 2 * damped - u, damped

    def compute_adjoint_residual(u: Tensor) -> Tensor:
        output_gradient, damped = compute_output_gradient(u)
        return apply_transposed_jacobian(output_gradient) - damped

    adjoint_state = _iterate_with_momentum(compute_adjoint_residual, apply_transposed_jacobian(error_gradient), steps)
    output_gradient, _ = compute_output_gradient(adjoint_state)
    return (output_gradient * x).sum(), error.detach()


def _compute_eigenvalue_penalty(denoiser: RidgeStep, like: Tensor, rng: np.random.Generator) -> Tensor:
    """Return the Jacobian penalty at the worst point, where no response is clipped."""
    with torch.no_grad():
        eigenvector = run_lanczos(denoiser.apply_hessian_bound, _sample_normal_like(like, rng), 8)
    eigenvalue = compute_inner_products(eigenvector, denoiser.apply_hessian_bound(eigenvector))
    return torch.relu(eigenvalue - _MAX_EIGENVALUE).mean()


def compute_equilibrium_loss(
    network: RidgeNetwork, problems: ProblemBatch, penalty: float, bfloat16: bool, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the loss at the fixed points of `problems`, and their root mean square error over `network.noise`."""
    unguided = network.build_step()
    if not network.is_adaptive:
        fixed_point = _approximate_fixed_point(unguided, problems, problems.initial_estimate, 18)
        return _compute_implicit_loss(unguided, problems, fixed_point, 16, network.noise)
    guide = _approximate_fixed_point(unguided, problems, problems.initial_estimate, int(rng.integers(6, 12)))
    with torch.no_grad():
        denoised_guide = unguided(guide)
    guided = network.build_guided_step(guide, denoised_guide, bfloat16)
    fixed_point = _approximate_fixed_point(guided, problems, guide, 10)
    loss, error = _compute_implicit_loss(guided, problems, fixed_point, 8, network.noise)
    # The remaining terms would double the cost and change slowly, so each is included only in some steps.
    if rng.random() < 0.25:
        loss = loss + _compute_implicit_loss(unguided, problems, guide, 8, network.noise)[0]
        loss = loss + penalty * _compute_eigenvalue_penalty(unguided, guide[:1], rng)
    elif rng.random() < 0.5:
        loss = loss + penalty * _compute_eigenvalue_penalty(guided, guide, rng)
    return loss, error
