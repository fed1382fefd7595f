"""The leading eigenvector of a symmetric map, for each sample of a batch.

The Rayleigh quotient of the result of either method approaches the largest eigenvalue from below.
"""

from collections.abc import Callable

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]


def compute_inner_products(u: Tensor, v: Tensor) -> Tensor:
    """Return one inner product per sample, in a shape that broadcasts against the batch."""
    return (u * v).sum(tuple(range(1, u.ndim)), keepdim=True)


def normalise_samples(v: Tensor) -> Tensor:
    return v / compute_inner_products(v, v).sqrt().clamp(min=1e-30)


def run_power_iteration(apply: LinearMap, initial_vector: Tensor, steps: int) -> Tensor:
    """Return the unit vector after `steps` power iterations."""
    v = normalise_samples(initial_vector)
    for _ in range(steps):
        v = normalise_samples(apply(v).detach())
    return v


def run_lanczos(apply: LinearMap, initial_vector: Tensor, steps: int) -> Tensor:
    """Return the leading Ritz vector, which is as accurate as about steps² power iterations but stores every step."""
    basis = [normalise_samples(initial_vector)]
    projected_matrix = initial_vector.new_zeros(len(initial_vector), steps, steps)
    for step in range(steps):
        product = apply(basis[-1]).detach()
        # Full reorthogonalisation: rounding reintroduces the earlier directions.
        for index, direction in enumerate(basis):
            overlap = compute_inner_products(product, direction)
            product = product - overlap * direction
            projected_matrix[:, step, index] = overlap.flatten()
        # Once the Krylov space is exhausted, `product` is rounding error that is not orthogonal to the basis.
        is_new_direction = compute_inner_products(product, product) > 1e-10 * overlap**2
        basis.append(normalise_samples(product) * is_new_direction)
    coefficients = torch.linalg.eigh(projected_matrix.nan_to_num()).eigenvectors[:, :, -1]
    return normalise_samples(torch.einsum("bk,kb...->b...", coefficients, torch.stack(basis[:-1])))
