"""The gradient of ℓ, with a Lipschitz constant that is known or is estimated during the run."""

import math

from resolvent.backend.arrays import Array, get_epsilon, sample_normal_like
from resolvent.backend.vectors import dot, norm
from resolvent.fixedpoint.bounds import Bound, Provenance
from resolvent.functions.prox_solvers.splitting import Splitting


class SmoothPart:
    """The smooth part ℓ of a splitting. `nu` is the current Lipschitz constant ν of its gradient."""

    def __init__(self, splitting: Splitting, x0: Array) -> None:
        self._splitting = splitting
        self.known_bound = splitting.smooth.lipschitz(x0) if splitting.smooth else Bound(0.0)
        self.basis: Provenance = self.known_bound.basis if self.known_bound else "estimated"
        self.nu = self.known_bound.value if self.known_bound else self._estimate_curvature(x0)
        self._last_evaluation: tuple[Array, Array] | None = None
        self._initial_nu = self.nu

    @property
    def lipschitz_growth(self) -> float:
        """ν divided by its initial estimate. The steps are shorter by this factor, so distance estimates use it."""
        return self.nu / self._initial_nu if self._initial_nu else 1.0

    def _estimate_curvature(self, x: Array) -> float:
        """Return the difference quotient of the gradient along a random direction at `x`."""
        perturbation = sample_normal_like(x.shape, x)
        perturbation = perturbation * (1e-3 * (norm(x) or 1.0) / norm(perturbation))
        curvature = norm(self._splitting.gradient(x + perturbation) - self._splitting.gradient(x)) / norm(perturbation)
        return curvature if 0 < curvature < math.inf else 1.0

    def gradient(self, x: Array) -> Array:
        """Return ∇ℓ(x), and update an estimated ν.

        ν at least doubles whenever two successive gradients violate cocoercivity, so it changes finitely often.
        """
        gradient = self._splitting.gradient(x)
        if not self.known_bound:
            if self._last_evaluation is not None:
                last_x, last_gradient = self._last_evaluation
                displacement = x - last_x
                if norm(displacement) > get_epsilon(x) ** 0.5 * norm(x):
                    change = gradient - last_gradient
                    if dot(change, change) > self.nu * dot(change, displacement) > 0:
                        self.nu = 2 * dot(change, change) / dot(change, displacement)
            self._last_evaluation = x, gradient
        return gradient
