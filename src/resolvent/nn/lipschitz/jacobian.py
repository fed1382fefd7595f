"""The spectral norm of a network's Jacobian at sample points. The estimates are lower bounds, so they prove nothing."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from resolvent.nn.lipschitz.eigenvectors import compute_inner_products, run_lanczos, run_power_iteration

Network = Callable[[Tensor], Tensor]
Method = Literal["power", "lanczos"]
_METHODS = {"power": run_power_iteration, "lanczos": run_lanczos}


def reflection(denoiser: Network) -> Network:
    """Return the reflection 2J − I of a denoiser J.

    The reflection is nonexpansive if and only if J is firmly nonexpansive.

    Parameters
    ----------
    denoiser : callable
        The map J, from a tensor to a tensor of the same shape.

    Returns
    -------
    callable
        The map x ↦ 2·J(x) − x.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> rv.nn.reflection(torch.relu)(torch.tensor([-1.0, 2.0]))
    tensor([1., 2.])
    """
    return lambda x: 2 * denoiser(x) - x


@torch.enable_grad()
def _estimate_squared_norm(
    network: Network, x: Tensor, steps: int, method: Method, seed: int, differentiable: bool, symmetric: bool = False
) -> Tensor:
    """Return ‖∇Nᵀu‖² for each sample, where u is the estimated leading left singular vector of the Jacobian ∇N."""
    if method not in _METHODS:
        raise ValueError(f"method must be 'power' or 'lanczos', got {method!r}")
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}")
    x = x.detach().requires_grad_()
    output = network(x)
    initial_vector = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed)).to(output)

    def apply_transpose(u: Tensor, create_graph: bool = False) -> Tensor:
        return torch.autograd.grad(output, x, u, retain_graph=True, create_graph=create_graph)[0]

    # The transposed product is linear in u, so differentiating it applies the Jacobian without another forward pass.
    dummy_cotangent = torch.zeros_like(output, requires_grad=True)
    transposed_product = None if symmetric else apply_transpose(dummy_cotangent, create_graph=True)

    def apply_gram(u: Tensor) -> Tensor:
        if transposed_product is None:
            return apply_transpose(apply_transpose(u))
        return torch.autograd.grad(transposed_product, dummy_cotangent, apply_transpose(u), retain_graph=True)[0]

    singular_vector = _METHODS[method](apply_gram, initial_vector, steps)
    product = apply_transpose(singular_vector, differentiable)
    return compute_inner_products(product, product).flatten()


def jacobian_norm(
    network: Network, x: Tensor, steps: int = 100, method: Method = "power", seed: int = 0, symmetric: bool = False
) -> Tensor:
    """Estimate, from below, the spectral norm of a network's Jacobian at each sample of a batch.

    Parameters
    ----------
    network : callable
        Differentiable map on batches that treats the samples independently.
    x : torch.Tensor
        The batch, with the samples along the first axis.
    steps : int, default 100
        Number of iterations.
    method : {"power", "lanczos"}, default "power"
        Eigenvalue method. "lanczos" needs far fewer steps, but stores one vector per step.
    seed : int, default 0
        Seed of the initial vector.
    symmetric : bool, default False
        Declare that the Jacobian is symmetric, as it is for the ridge networks. This halves the time.

    Returns
    -------
    torch.Tensor
        The estimates, of shape (len(x),).

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> rv.nn.jacobian_norm(lambda x: x**2, torch.tensor([[1.0, 3.0]])).round(decimals=4)
    tensor([6.])
    """
    return _estimate_squared_norm(network, x, steps, method, seed, differentiable=False, symmetric=symmetric).sqrt()


def jacobian_penalty(denoiser: Network, x: Tensor, margin: float = 0.05, steps: int = 5, seed: int = 0) -> Tensor:
    """Compute a training penalty that promotes firm nonexpansiveness of a denoiser J.

    The penalty is the mean over the batch of max(‖∇(2J − I)‖², 1 − margin).

    Parameters
    ----------
    denoiser : callable
        The map J on batches.
    x : torch.Tensor
        Points at which the Jacobian is evaluated, with the samples along the first axis.
    margin : float, default 0.05
        Squared norms below 1 − `margin` contribute no gradient.
    steps : int, default 5
        Number of Lanczos steps for the norm.
    seed : int, default 0
        Seed of the initial Lanczos vector.

    Returns
    -------
    torch.Tensor
        A scalar that is differentiable with respect to the denoiser's parameters.

    References
    ----------
    Pesquet, Repetti, Terris and Wiaux, "Learning maximally monotone operators for image recovery", SIAM Journal on
    Imaging Sciences, 2021.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> round(rv.nn.jacobian_penalty(lambda x: 1.5 * x, torch.ones(2, 3)).item(), 3)
    4.0
    """
    squared_norms = _estimate_squared_norm(reflection(denoiser), x, steps, "lanczos", seed, differentiable=True)
    return squared_norms.clamp(min=1 - margin).mean()
