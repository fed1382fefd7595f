"""Selection of the scheme and step size for an objective with a denoiser, and the resulting convergence guarantee."""

import math
from dataclasses import dataclass, field

from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.bounds import (
    Bound,
    Provenance,
    derive_bound,
    get_strongest_provenance,
    get_weakest_provenance,
)
from resolvent.fixedpoint.forward_backward import validate_step
from resolvent.fixedpoint.iteration import Iteration
from resolvent.fixedpoint.maps import compose_averagedness
from resolvent.functions.calculus.sums import sum_functions
from resolvent.functions.constraints.sets import Box
from resolvent.functions.function import Function
from resolvent.functions.prox_solvers.iterative_prox import create_least_squares_prox
from resolvent.functions.prox_solvers.splitting import Splitting, as_function
from resolvent.planning.planner import resolve_scheme
from resolvent.schemes.admm.formulation import (
    build_factorised_formulation,
    build_iterative_formulation,
    build_linearised_formulation,
    build_spectral_formulation,
)
from resolvent.schemes.admm.scheme import ADMM
from resolvent.schemes.contraction import Contraction, DouglasRachfordContraction, ForwardBackwardContraction
from resolvent.schemes.douglas_rachford import DouglasRachford, ThreeOperatorIteration
from resolvent.schemes.forward_backward import FISTA, ForwardBackward, ProximalGradient
from resolvent.schemes.plug_and_play import DenoiserTerm, FixedDenoiserPenaltyADMM, PlugAndPlay
from resolvent.schemes.scheme import SMALL_PROBLEM_SIZE, Problem, Scheme, UnsuitableError

# The longest default forward-backward step, as a fraction of the convergence limit 2/ν.
_MAX_STEP_FRACTION = 0.95
# The default relaxation, as a fraction of its limit 1/α.
_RELAXATION_FRACTION = 0.8
# A contraction factor holds only without acceleration. An averaged map is accelerated unless its factor is below this.
_MAX_USEFUL_CONTRACTION = 0.6
# Anderson acceleration stores 40 copies of the state.
_MAX_ANDERSON_STATE_SIZE = 2**23


@dataclass
class PlugAndPlayPlan:
    """The splitting of `problem`, one of whose terms is `denoiser`.

    `averaged` and `contraction` are the constants of the resulting map, or None if they are not known.
    """

    problem: Problem
    denoiser: DenoiserTerm
    method: str | Scheme
    averaged: Bound | None = field(default=None, init=False)
    contraction: Bound | None = field(default=None, init=False)
    notes: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._terms = [term for term in self.problem.terms if term.function is not self.denoiser]
        self.data: Function = sum_functions(list(map(as_function, self._terms))) or Box()
        scheme = None if self.method == "auto" else resolve_scheme(self.method)
        if not isinstance(scheme, ForwardBackward | DouglasRachford | ADMM | None) or isinstance(scheme, FISTA):
            raise UnsuitableError(
                f"{scheme and scheme.name} cannot take a denoiser. Use method='douglas-rachford', 'admm' or "
                "'forward-backward'"
            )
        penalty = getattr(scheme, "penalty", None)
        self._user_step = getattr(scheme, "step", None) if penalty is None else 1 / as_positive(penalty, "penalty")
        self._data_lipschitz = self.data.lipschitz(self.problem.x0) if self.data.has_grad else None
        self.denoiser.relaxation_factor = 1.0
        if isinstance(scheme, ForwardBackward) or not all(term.function.has_prox for term in self._terms):
            self._inner = self._create_forward_backward()
            self.reason = "as asked" if scheme else "as a term has no prox"
        elif scheme is None and not self.denoiser.facts.firmness and self._analyse_forward_backward(1.0):
            self._inner = self._create_forward_backward()
            self.reason = "because it contracts for the shortest steps"
        elif self.data.has_prox or create_least_squares_prox(self.data, self.problem.x0):
            self._inner = self._create_douglas_rachford(scheme or DouglasRachford())
            self.reason = "as asked" if scheme else "because the other terms have an exact prox"
        else:
            self._inner = self._create_multi_block_admm()
            self.reason = "because the other terms have no joint prox"
        self.name = self._inner.name
        self._add_convergence_notes()

    def _analyse_forward_backward(
        self, relaxation_factor: float, allow_empty_range: bool = False
    ) -> ForwardBackwardContraction | None:
        """Return the contraction analysis of forward-backward, or None if a constant is unknown or no step fits."""
        epsilon = self.denoiser.facts.residual
        mu = self.data.strong_convexity
        if not (epsilon and mu and self._data_lipschitz):
            return None
        analysis = ForwardBackwardContraction(relaxation_factor * epsilon.value, mu, self._data_lipschitz.value)
        return analysis if allow_empty_range or analysis.step_range[0] < analysis.step_range[1] else None

    def _create_forward_backward(self) -> Iteration:
        splitting = Splitting.from_terms(self._terms)
        nu = splitting.smooth.lipschitz(self.problem.x0) if splitting.smooth else Bound(0.0)
        if splitting.composite or nu is None:
            raise UnsuitableError(
                f"forward-backward with a denoiser needs a Lipschitz gradient and direct proxes, which {self.data!r} "
                "lacks. Use method='admm'"
            )
        limit = 2 / nu.value if nu.value else math.inf
        analysis = self._analyse_forward_backward(1.0)
        self.step = self._choose_step(analysis, nu)
        max_step = analysis.default_step if analysis else _MAX_STEP_FRACTION * limit
        if self._user_step is None and self.step > max_step:
            # Relaxing the denoiser in proportion to the shortened step preserves the strength of the prior.
            self.denoiser.relaxation_factor = max_step / self.step
            self.step = max_step
        validate_step(self.step, limit, "step")
        self._record_contraction(
            self._analyse_forward_backward(self.denoiser.relaxation_factor, allow_empty_range=True), nu.basis
        )
        if splitting.simple:
            return self._record_averagedness(
                ThreeOperatorIteration(
                    "davis-yin", self.problem, (splitting.smooth, splitting.simple, self.denoiser), self.step
                )
            )
        forward = derive_bound(lambda nu: self.step * nu / 2, nu)
        self.averaged = (
            derive_bound(compose_averagedness, self.denoiser.facts.averaged, forward) if self.data.convex else None
        )
        return ProximalGradient(
            ForwardBackward.name, self.problem, Splitting(splitting.smooth, self.denoiser), self.step, nu
        )

    def _create_douglas_rachford(self, scheme: Scheme) -> Iteration:
        """Return Douglas-Rachford on the data terms and the denoiser. ADMM is the same with the order swapped."""
        epsilon = self.denoiser.facts.residual
        mu = self.data.strong_convexity
        analysis = DouglasRachfordContraction(epsilon.value, mu) if epsilon and mu else None
        self.step = self._choose_step(analysis, self._data_lipschitz)
        self._record_contraction(analysis, "proved")
        prox_terms = (self.denoiser, self.data) if isinstance(scheme, ADMM) else (self.data, self.denoiser)
        return self._record_averagedness(
            ThreeOperatorIteration(scheme.name, self.problem, (None, *prox_terms), self.step)
        )

    def _create_multi_block_admm(self) -> Iteration:
        """Return ADMM with one block per term, for data terms that have no joint prox."""
        problem = self.problem
        smooth = Splitting.from_terms(self._terms).smooth
        self.step = self._choose_step(None, smooth.lipschitz(problem.x0) if smooth and not self.denoiser.step else None)
        fallbacks = [build_factorised_formulation, build_linearised_formulation]
        if problem.size > SMALL_PROBLEM_SIZE:
            fallbacks.reverse()
        formulation = next(filter(None, (build(problem) for build in (build_spectral_formulation, *fallbacks))), None)
        iteration = FixedDenoiserPenaltyADMM(problem, formulation or build_iterative_formulation(problem), self.step)
        iteration.basis = iteration.basis if formulation else "estimated"
        return self._record_averagedness(iteration)

    def _choose_step(self, analysis: Contraction | None, nu: Bound | None) -> float:
        if self._user_step is not None:
            return as_positive(self._user_step, "step")
        if self.denoiser.step:
            return self.denoiser.step
        if analysis and not self.denoiser.facts.firmness and analysis.step_range[0] < analysis.step_range[1]:
            return analysis.default_step
        return 1 / nu.value if nu and nu.value else 1.0

    def _record_averagedness(self, iteration: Iteration) -> Iteration:
        """Return `iteration`, and set `averaged` from it if the denoiser is firmly nonexpansive and the data convex."""
        if (firmness := self.denoiser.facts.firmness) and iteration.averaged and self.data.convex:
            self.averaged = Bound(iteration.averaged.value, get_weakest_provenance(firmness, iteration.basis))
        return iteration

    def _record_contraction(self, analysis: Contraction | None, basis: Provenance) -> None:
        """Set `contraction` if `analysis` proves a useful factor at the selected step, and add a note on the range."""
        if not (analysis and self.denoiser.facts.residual and self.data.convex):
            return
        min_step, max_step = analysis.step_range
        factor = analysis.compute_factor(self.step)
        if factor < (_MAX_USEFUL_CONTRACTION if self.denoiser.facts.firmness else 1):
            self.contraction = Bound(factor, get_weakest_provenance(self.denoiser.facts.residual.basis, basis))
        if self.contraction or not self.denoiser.facts.firmness:
            steps = f"for steps in ({min_step:.4g}, {max_step:.4g})" if min_step < max_step else "for no step"
            self.notes.append(f"With ε = {analysis.epsilon:.4g} and μ = {analysis.mu:.4g} the map contracts {steps}.")

    def _add_convergence_notes(self) -> None:
        facts = self.denoiser.facts
        if self.denoiser.relaxation_factor < 1:
            self.notes.append(
                f"The step had to be shortened, so the denoiser is relaxed by {self.denoiser.relaxation_factor:.3g}."
            )
        if self.contraction:
            self.notes.append(f"At this step the contraction factor is {self.contraction}.")
        elif self.averaged:
            denoiser_property = "firmly nonexpansive" if facts.firmness else "averaged"
            self.notes.append(f"The denoiser is {denoiser_property}, so the map is averaged, with α = {self.averaged}.")
        else:
            cause = "a term is not convex"
            if self.data.convex:
                cause = "the denoiser is not known to be firmly nonexpansive"
            if not self.notes:
                cause += (
                    ", and a contraction needs both its residual's Lipschitz constant and "
                    "strongly convex data with an exact step"
                )
            self.notes.append(f"Nothing shows that the map converges: {cause}.")

    @property
    def basis(self) -> Provenance | None:
        """The provenance of the convergence guarantee, or None if there is no guarantee."""
        provenances = [bound.basis for bound in (self.contraction, self.averaged) if bound]
        if not provenances:
            return None
        return get_weakest_provenance(get_strongest_provenance(*provenances), self.data.basis)

    def create_iteration(self, returns_denoiser_input: bool = False) -> Iteration:
        """Return the iteration. Its solution is the denoiser's output, or its input if `returns_denoiser_input`."""
        averaged = self.averaged or derive_bound(lambda factor: (1 + factor) / 2, self.contraction)
        iteration = PlugAndPlay(self._inner, self.denoiser, self.problem, self.step, averaged, returns_denoiser_input)
        iteration.basis = self.basis or "estimated"
        if self.averaged and not self.contraction:
            iteration.preferred_relaxation = _RELAXATION_FRACTION / self.averaged.value
            state_size = sum(math.prod(array.shape) for array in self._inner.create_initial_state())
            iteration.preferred_acceleration = "anderson" if state_size <= _MAX_ANDERSON_STATE_SIZE else "none"
        return iteration
