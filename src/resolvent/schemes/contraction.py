"""Contraction factors of plug-and-play iterations (Ryu et al., 2019).

The denoiser minus the identity is ε-Lipschitz. The data term is μ-strongly convex, and has a ν-Lipschitz gradient.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ForwardBackwardContraction:
    """The contraction factor of plug-and-play forward-backward as a function of the step size."""

    epsilon: float
    mu: float
    nu: float

    def compute_factor(self, step: float) -> float:
        return (1 + self.epsilon) * max(abs(1 - step * self.mu), abs(1 - step * self.nu))

    @property
    def step_range(self) -> tuple[float, float]:
        """The open interval of step sizes whose factor is below 1. It may be empty."""
        return self.epsilon / ((1 + self.epsilon) * self.mu), (2 + self.epsilon) / ((1 + self.epsilon) * self.nu)

    @property
    def default_step(self) -> float:
        return 2 / (self.mu + self.nu)


@dataclass(frozen=True)
class DouglasRachfordContraction:
    """The contraction factor of Douglas-Rachford, and of ADMM, which applies the two proxes in the opposite order."""

    epsilon: float
    mu: float

    def compute_factor(self, step: float) -> float:
        eps = self.epsilon
        step_mu = step * self.mu
        return (1 + eps + eps * step_mu + 2 * eps * eps * step_mu) / (1 + step_mu + 2 * eps * step_mu)

    @property
    def step_range(self) -> tuple[float, float]:
        """The open interval of step sizes whose factor is below 1. It is empty if ε ≥ 1."""
        eps = self.epsilon
        min_step = eps / ((1 + eps - 2 * eps * eps) * self.mu) if eps < 1 else math.inf
        return min_step, math.inf

    @property
    def default_step(self) -> float:
        return max(1 / self.mu, 2 * self.step_range[0])


Contraction = ForwardBackwardContraction | DouglasRachfordContraction
