"""Plug-and-play iterations, in which a denoiser replaces a prox. They have a residual but no objective."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from resolvent.backend.arrays import Array, convert_like, copy, is_complex
from resolvent.backend.validation import as_float
from resolvent.backend.vectors import add_scaled, norm
from resolvent.fixedpoint.bounds import Bound, Provenance
from resolvent.fixedpoint.iteration import (
    Assessment,
    Iteration,
    IterationWrapper,
    State,
    Step,
    combine_states,
    compute_state_norm,
)
from resolvent.functions.function import Function
from resolvent.schemes.admm.formulation import Formulation
from resolvent.schemes.admm.iteration import ADMMIteration
from resolvent.schemes.scheme import Problem

DenoiseFunction = Callable[[Array], Array]


@dataclass(frozen=True)
class DenoiserBounds:
    """The known constants of a denoiser."""

    averaged: Bound | None = None
    """α, if the denoiser is α-averaged."""
    residual: Bound | None = None
    """A Lipschitz constant of the denoiser minus the identity."""

    @property
    def firmness(self) -> Provenance | None:
        """The provenance of firm nonexpansiveness, or None if that is not known to hold."""
        return self.averaged.basis if self.averaged and self.averaged.value <= 0.5 else None


class DenoiserTerm(Function):
    """A term whose prox is the denoiser `apply`. The prox ignores its step size, so a scheme must not adapt that.

    `step` is the step size for which the denoiser is calibrated. `guided` returns the denoiser adapted to a guide
    image. `like` is an array with the dtype in which the denoiser computes.
    """

    def __init__(
        self,
        apply: DenoiseFunction,
        facts: DenoiserBounds,
        name: str,
        step: float | None = None,
        guided: Callable[[Array], DenoiseFunction] | None = None,
        like: Array = None,
    ) -> None:
        self.apply = apply
        self.facts = facts
        self.name = name
        self.step = step
        self.guided = guided
        self.like = like
        self.relaxation_factor = 1.0
        """The factor on D(x) − x. Reducing it in proportion to the step size preserves the regularisation strength."""
        self.last_evaluation: tuple[Array, Array] | None = None
        """The last input and output, if `records_evaluations` was set during that call."""
        self.records_evaluations = False

    @classmethod
    def mean(cls, terms: Sequence["DenoiserTerm"], weights: Sequence[float]) -> "DenoiserTerm":
        """Return the convex combination of one denoiser in several layouts, which has the same bounds."""
        first = terms[0]
        if len(terms) == 1:
            return first

        def combine_denoisers(denoisers: list[DenoiseFunction]) -> DenoiseFunction:
            return lambda x: x + sum(weight * (denoise(x) - x) for weight, denoise in zip(weights, denoisers))

        factories = [term.guided for term in terms if term.guided]
        guided = (lambda guide: combine_denoisers([factory(guide) for factory in factories])) if factories else None
        apply = combine_denoisers([term.apply for term in terms])
        return cls(apply, first.facts, first.name, first.step, guided, first.like)

    @property
    def own_basis(self) -> Provenance:
        # "declared" keeps tensors from being converted for user or PyTorch code. The guarantees are in `facts`.
        return "declared"

    def _value(self, x: Array) -> float:
        return 0.0

    def _prox(self, x: Array, step: Array) -> Array:
        # The denoiser receives a copy, because it may operate in place.
        denoised = as_float(self.apply(copy(x)), "the denoiser's result")
        if tuple(denoised.shape) != tuple(x.shape) or (is_complex(denoised) and not is_complex(x)):
            raise ValueError(
                f"the denoiser turns {x.dtype} of shape {tuple(x.shape)} "
                f"into {denoised.dtype} of {tuple(denoised.shape)}"
            )
        denoised = convert_like(denoised, x)
        if self.relaxation_factor != 1:
            denoised = add_scaled(1 - self.relaxation_factor, x, self.relaxation_factor, denoised)
        self.last_evaluation = (copy(x), copy(denoised)) if self.records_evaluations else None
        return denoised

    def __repr__(self) -> str:
        return f"the denoiser {self.name}"


class FixedDenoiserPenaltyADMM(ADMMIteration):
    """ADMM with the denoiser's penalty fixed at 1/step. The other penalties do not affect the limit, and adapt."""

    def __init__(self, problem: Problem, formulation: Formulation, step: float) -> None:
        super().__init__(problem, formulation)
        self._denoiser_flags = [
            any(isinstance(node, DenoiserTerm) for node in term.function.walk()) for term in formulation.splits
        ]
        self._step = step
        self._is_adapting = False
        self.restore_parameters(tuple(self._reset_denoiser_penalty(self._penalties)))

    def _reset_denoiser_penalty(self, penalties: Sequence[float]) -> list[float]:
        flagged = zip(penalties, self._denoiser_flags)
        return [1 / self._step if is_denoiser else penalty for penalty, is_denoiser in flagged]

    def _compute_reflections(self, z: State) -> list[Array]:
        return [
            s if is_denoiser and self._is_adapting else split.reflect(s, penalty)
            for split, s, penalty, is_denoiser in zip(self._splits, z, self._penalties, self._denoiser_flags)
        ]

    def _propose_penalties(self, z: State, steps: int) -> list[float] | None:
        proposed = super()._propose_penalties(z, steps) if self._problem.is_convex else None
        if proposed is None:
            return None
        proposed = self._reset_denoiser_penalty(proposed)
        return None if proposed == self._penalties else proposed

    def adapt_step_sizes(self, z: State, steps: int) -> State | None:
        # Adaptation does not need the denoiser's output, which is the expensive part of a step.
        self._is_adapting = True
        adapted_state = super().adapt_step_sizes(z, steps)
        self._is_adapting = False
        return adapted_state


class PlugAndPlay(IterationWrapper):
    """Assesses the steps of `inner` by their fixed-point residual alone.

    The reported solution is the denoiser's output, projected onto the domains of the other terms. With `reads_input`
    it is the denoiser's input, which serves as a guide image.
    """

    def __init__(
        self,
        inner: Iteration,
        denoiser: DenoiserTerm,
        problem: Problem,
        step: float,
        averaged: Bound | None,
        reads_input: bool,
    ) -> None:
        super().__init__(inner)
        self.averaged = averaged
        self.overwrites_state = inner.overwrites_state
        self.assessment_cost = 0.2
        self.first_check_step = 3
        self._denoiser = denoiser
        self._step = step
        self._reads_input = reads_input
        self._direct_functions = [term.function for term in problem.terms if term.is_direct]

    def step(self, z: State, assess: bool) -> Step:
        return self.step_with_relaxation(z, assess, 1.0)

    def step_with_relaxation(self, z: State, assess: bool, factor: float) -> Step:
        previous_state = tuple(map(copy, z)) if assess and self.overwrites_state else z
        self._denoiser.records_evaluations = assess
        next_state, _ = self.inner.step_with_relaxation(z, False, factor)
        self._denoiser.records_evaluations = False
        if not assess or self._denoiser.last_evaluation is None:
            return next_state, None
        denoiser_input, x = self._denoiser.last_evaluation
        for function in self._direct_functions:
            if (projected := function.nearest(x)) is not None:
                x = projected
        step_length = compute_state_norm(combine_states(1, next_state, -1, previous_state), self.get_metric_weights())
        # The residual has the units of x. Its reference is the variation of x, so an offset cannot end the run early.
        residual = step_length * math.sqrt(self._step) / (factor or 1.0)
        return next_state, Assessment(denoiser_input if self._reads_input else x, residual, norm(x - x.mean()))

    def describe(self) -> list[str]:
        return self.inner.describe()
