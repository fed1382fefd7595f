"""Chambolle-Pock for total variation with missing pixels or an l1 data term, with one compiled kernel per step."""

from resolvent.backend.arrays import copy
from resolvent.backend.vectors import add_scaled, add_scaled3
from resolvent.fixedpoint.iteration import State, Step
from resolvent.functions.prox_solvers.fused_tv_kernels import FusedDenoising
from resolvent.functions.prox_solvers.splitting import Splitting, gather_proximable_terms
from resolvent.schemes.primal_dual.chambolle_pock import ChambollePock
from resolvent.schemes.primal_dual.condat_vu import CondatVuIteration
from resolvent.schemes.scheme import Problem


class FusedChambollePock(CondatVuIteration):
    """State (x, v, x̄), where x̄ is the extrapolated point at which the next dual step is taken."""

    overwrites_state = True
    assessment_cost = 12.0
    first_check_step = 30

    def __init__(self, problem: Problem, splitting: Splitting, fused: FusedDenoising) -> None:
        super().__init__(ChambollePock(), problem, splitting, None, None)
        self.name = "fused-chambolle-pock"
        self._fused = fused

    @classmethod
    def try_create(cls, problem: Problem) -> "FusedChambollePock | None":
        """Return the iteration if the compiled kernel supports `problem`, and otherwise None."""
        direct, composite = gather_proximable_terms(problem.terms)
        if not (direct and composite):
            return None
        fused = FusedDenoising.try_create(direct, composite, problem.x0, any_data_fidelity=True)
        return cls(problem, Splitting(None, direct, composite), fused) if fused else None

    def get_metric_weights(self) -> list[float]:
        return [1 / self.tau, 1 / self.sigmas[0], 1 / self.tau]

    def create_initial_state(self) -> State:
        x, extrapolated, dual = self._fused.start(self.problem.x0)
        return x, dual, extrapolated

    def step(self, z: State, assess: bool) -> Step:
        return self.step_with_relaxation(z, assess, 1.0)

    def step_with_relaxation(self, z: State, assess: bool, factor: float) -> Step:
        x, dual, extrapolated = z
        sigma = self.sigmas[0]
        if not assess:
            self._fused.step_in_place(x, extrapolated, dual, self.tau, sigma, 1.0, factor)
            return z, None
        previous_x = copy(x)
        previous_dual = copy(dual)
        differences = self.splitting.composite[0].operator(extrapolated)
        self._fused.step_in_place(x, extrapolated, dual, self.tau, sigma, 1.0, factor)
        # Recover the outputs of the two proxes before relaxation.
        next_x = add_scaled(0.5, extrapolated, 0.5, previous_x)
        next_dual = add_scaled(1 / factor, dual, 1 - 1 / factor, previous_dual)
        projected = self.splitting.simple and self.splitting.simple.nearest(next_x)
        subgradient_point = add_scaled3(1, differences, 1 / sigma, previous_dual, -1 / sigma, next_dual)
        solution = (next_x if projected is None else projected, next_dual)
        _, assessment = self.finish_step((previous_x, previous_dual), solution, [subgradient_point], True)
        return z, assessment
