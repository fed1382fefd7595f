"""The base class of the primal-dual iterations: the state (x, v₁, v₂, …) and the step sizes τ and σᵢ."""

from collections.abc import Sequence

from resolvent.backend.arrays import Array, zeros
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.bounds import Bound, get_weakest_provenance
from resolvent.fixedpoint.iteration import Iteration, State, Step, combine_states, compute_state_norm
from resolvent.functions.prox_solvers.iterative_prox import InexactProx
from resolvent.functions.prox_solvers.splitting import Splitting
from resolvent.schemes.residual_balancing import (
    PenaltyBalancer,
    compute_initial_penalties,
    compute_offset_sketch,
    compute_sketch,
)
from resolvent.schemes.scheme import Problem, Scheme
from resolvent.schemes.smooth_part import SmoothPart


class PrimalDualIteration(Iteration):
    """A subclass implements `step`, `fit_primal_step`, `check_steps` and `compute_averagedness`.

    `tau` and `sigma` are the user's primal and dual step sizes. If both are None, they are adapted to the iterates.
    """

    is_coupled = True

    def __init__(
        self, scheme: Scheme, problem: Problem, splitting: Splitting, tau: float | None, sigma: float | None
    ) -> None:
        scheme.require_proxes(splitting.composite)
        self.smooth = SmoothPart(splitting, problem.x0)
        self.prox = InexactProx(splitting.simple, problem.x0)
        norms = [term.operator.get_norm_bound(problem.x0) for term in splitting.composite]
        self.name = scheme.name
        self.problem = problem
        self.splitting = splitting
        self.basis = get_weakest_provenance(self.smooth.basis, *(norm.basis for norm in norms))
        self.nu = self.smooth.nu
        self.norms = [norm.value or 1.0 for norm in norms]
        self.balancer: PenaltyBalancer | None = None
        self.choose_steps(tau, sigma)
        self.averaged = Bound(self.compute_averagedness(), self.basis)

    def choose_steps(self, tau: float | None, sigma: float | None) -> None:
        """Set `tau` and `sigmas`, deriving those that are None."""
        if tau is None and sigma is None:
            x0 = self.problem.x0
            self.sigmas = compute_initial_penalties(self.splitting.composite, x0, self.problem, self.norms)
            origin = compute_offset_sketch(self.problem, x0)
            self.balancer = PenaltyBalancer(
                self.splitting.composite, self.sigmas, [norm * origin for norm in self.norms]
            )
            self.fit_primal_step()
            self.preferred_relaxation = max(1.0, 0.9 / self.compute_averagedness())
            return
        if sigma is not None:
            self.sigmas = [as_positive(sigma, "dual_step")] * len(self.norms)
        if tau is None:
            self.fit_primal_step()
        else:
            self.tau = as_positive(tau, "primal_step")
        if sigma is None:
            self.sigmas = [0.99 * self.get_max_coupling() / (len(self.norms) * norm**2) for norm in self.norms]
        self.check_steps()

    @property
    def coupling_bound(self) -> float:
        """A bound on ‖Σ σᵢLᵢ*Lᵢ‖."""
        return sum(sigma * norm**2 for sigma, norm in zip(self.sigmas, self.norms))

    def fit_primal_step(self) -> None:
        """Derive τ from the σᵢ, such that the averagedness does not exceed its initial value."""
        raise NotImplementedError

    def get_max_coupling(self) -> float:
        """Return the supremum of the `coupling_bound` that converges with the current τ."""
        return max(1 / self.tau - self.nu / 2, 0.0)

    def check_steps(self) -> None:
        """Raise ValueError if τ and the σᵢ violate the convergence condition."""
        raise NotImplementedError

    def compute_averagedness(self) -> float:
        """Return α, such that the step is α-averaged in its metric."""
        raise NotImplementedError

    def create_initial_state(self) -> State:
        x0 = self.problem.x0
        return (x0, *(zeros(term.operator.output_shape, x0) for term in self.splitting.composite))

    def update_duals(self, duals: Sequence[Array], x: Array, assess: bool) -> tuple[list[Array], list[Array]]:
        """Return (subgradient points, next duals), where the next vᵢ is the prox of σᵢhᵢ* at vᵢ + σᵢLᵢx.

        The next vᵢ is a subgradient of hᵢ at its subgradient point. These points are computed only if `assess`.
        """
        subgradient_points = []
        next_duals = []
        for (function, operator), dual, sigma in zip(self.splitting.composite, duals, self.sigmas):
            point = add_scaled(1, dual, sigma, operator(x))
            next_duals.append(function.conjugate_prox(point, sigma))
            if assess:
                subgradient_points.append(function._prox(point / sigma, 1 / sigma))
        return subgradient_points, next_duals

    def finish_step(
        self, z: State, next_state: State, subgradient_points: Sequence[Array], assess: bool, solution_state: State = ()
    ) -> Step:
        """Return `next_state` and, if `assess`, the assessment of `solution_state` (default: `next_state`)."""
        if not assess:
            return next_state, None
        solution_state = solution_state or next_state
        x, *duals = solution_state
        weights = self.get_metric_weights()
        assessment = self.problem.assess_primal_dual(x, self.splitting, subgradient_points, duals, self.sigmas)
        assessment.get_duals = lambda: [*zip(self.splitting.composite, duals), *self.problem.get_inner_duals(self.prox)]
        assessment.residual = compute_state_norm(combine_states(1, solution_state, -1, z), weights)
        assessment.size = compute_state_norm(next_state, weights)
        assessment.acceleration_gain = self.smooth.lipschitz_growth
        assessment.slack += self.prox.error
        self.prox.tighten_tolerance(assessment.residual**2)
        return next_state, assessment

    def adapt_step_sizes(self, z: State, steps: int) -> State | None:
        if self.balancer and self.smooth.nu > self.nu:
            self.nu = self.smooth.nu
            self.fit_primal_step()
            return z
        if not (self.balancer and self.balancer.is_due(steps)):
            return None
        x, *duals = (compute_sketch(array) for array in z)
        sketches = [(norm * x, dual) for norm, dual in zip(self.norms, duals)]
        sigmas = self.balancer.propose_penalties(self.sigmas, sketches)
        if not sigmas:
            return None
        self.restore_parameters((self.tau, *sigmas))
        return z

    @property
    def parameters(self) -> tuple[float, ...]:
        return (self.tau, *self.sigmas)

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        if self.balancer:
            self.sigmas = list(parameters[1:])
            self.fit_primal_step()

    def get_metric_weights(self) -> list[float]:
        return [1 / step for step in (self.tau, *self.sigmas)]

    def describe(self) -> list[str]:
        duals = ", ".join(f"{sigma:.4g}" for sigma in self.sigmas) or "none"
        origin = "balanced from the iterates" if self.balancer else "as given"
        return [
            *self.splitting.describe(),
            f"Steps: primal {self.tau:.4g}, dual {duals}; {origin}.",
            *self.prox.describe(),
        ]
