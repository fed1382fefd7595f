"""The accelerated primal-dual method of Chambolle and Pock, for a strongly convex sum."""

import math

from resolvent.backend.arrays import Array, zeros
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.bounds import get_weakest_provenance
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step, combine_states, compute_state_norm
from resolvent.functions.calculus.sums import Sum
from resolvent.functions.prox_solvers.fused_tv_kernels import FusedDenoising
from resolvent.functions.prox_solvers.objective import Objective
from resolvent.functions.prox_solvers.splitting import Splitting, take_primal_step

# Any fraction of the strong convexity up to 1 gives the rate 1/n²; this one took the fewest steps on photographs.
_MODULUS_FRACTION = 0.45
# The product τσ‖L‖². The method is stable up to 4/3, and the duality gap certifies the result.
_STEP_PRODUCT = 1.3


class AcceleratedIteration(Iteration):
    """The state is (x, x̄, v₁, …). With θ = 1/√(1 + 2μτ), each step multiplies τ by θ and extrapolates x by θ."""

    name = "chambolle-pock"
    stationary = False

    def __init__(self, splitting: Splitting, objective: Objective, x0: Array) -> None:
        self._splitting = splitting
        self._objective = objective
        self._x0 = x0
        self._direct = Sum([f for f in (splitting.smooth, splitting.simple) if f])
        norms = [term.operator.get_norm_bound(x0) for term in splitting.composite]
        self.basis = get_weakest_provenance(*(norm.basis for norm in norms))
        self._step_products = [_STEP_PRODUCT / (len(norms) * (norm.value or 1.0) ** 2) for norm in norms]
        self._tau = 1 / splitting.modulus
        self.fused = FusedDenoising.try_create(self._direct, splitting.composite, x0)
        self.overwrites_state = self.fused is not None
        self.assessment_cost = 2.0 if self.fused else 4.0

    def create_initial_state(self) -> State:
        x0 = self._x0
        if self.fused:
            return self.fused.start(x0)
        return (x0, x0, *(zeros(term.operator.output_shape, x0) for term in self._splitting.composite))

    def step(self, z: State, assess: bool) -> Step:
        tau = self._tau
        sigmas = [product / tau for product in self._step_products]
        theta = 1 / math.sqrt(1 + 2 * _MODULUS_FRACTION * self._splitting.modulus * tau)
        self._tau *= theta
        if self.fused:
            self.fused.step_in_place(z[0], z[1], z[2], tau, sigmas[0], theta)
            return z, self.fused.assess(z[0], z[2]) if assess else None
        x, extrapolated, *duals = z
        terms = self._splitting.composite
        duals = [
            function.conjugate_prox(add_scaled(1, dual, sigma, operator(extrapolated)), sigma)
            for (function, operator), dual, sigma in zip(terms, duals, sigmas)
        ]
        next_x = self._direct._prox(take_primal_step(x, tau, terms, duals), tau)
        next_state = (next_x, add_scaled(1 + theta, next_x, -theta, x), *duals)
        if not assess:
            return next_state, None
        metric_weights = [1 / tau, 0.0, *(1 / sigma for sigma in sigmas)]
        return next_state, self._assess_step(z, next_state, metric_weights)

    def _assess_step(self, z: State, next_state: State, metric_weights: list[float]) -> Assessment:
        x, _, *duals = next_state
        assessment = self._objective.assess(x)
        assessment.lower = self._splitting.compute_lower_bound(x, duals, [1 / weight for weight in metric_weights[2:]])
        assessment.residual = compute_state_norm(combine_states(1, next_state, -1, z), metric_weights)
        assessment.size = compute_state_norm(next_state, metric_weights)
        return assessment

    @property
    def parameters(self) -> tuple[float, ...]:
        return (self._tau,)

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        (self._tau,) = parameters

    def describe(self) -> list[str]:
        terms = "; ".join(f"{term!r} by a dual variable" for term in self._splitting.composite)
        return [
            f"Splitting: {self._direct!r} by its prox; {terms}.",
            f"Steps: accelerated by the strong convexity {self._splitting.modulus:.4g}; the primal one ended at "
            f"{self._tau:.3g}.",
        ]
