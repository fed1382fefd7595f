"""Krasnosel'skii-Mann relaxation."""

from collections.abc import Callable

from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.bounds import derive_bound, get_weakest_provenance
from resolvent.fixedpoint.iteration import Iteration, IterationWrapper, State, Step

type Relaxation = float | Callable[[int], float]


class RelaxedIteration(IterationWrapper):
    """z ← z + λ(Tz − z), with λ a constant in (0, 1/α) or a schedule n ↦ λₙ in [0, 1/α].

    A schedule converges if Σ λₙ(1 − αλₙ) = ∞. No finite run can verify this, so the guarantee becomes "declared".
    """

    def __init__(self, inner: Iteration, factor: Relaxation) -> None:
        super().__init__(inner)
        self._factor = factor
        self._step_count = 0
        self._max_factor = 1 / inner.averaged.value if inner.averaged else float("inf")
        self.overwrites_state = inner.overwrites_state
        if callable(factor):
            self.stationary = False
            self.averaged = inner.averaged
            self.basis = get_weakest_provenance(inner.basis, "declared")
        elif as_positive(factor, "relaxation") < self._max_factor:
            self.averaged = derive_bound(lambda alpha: factor * alpha, inner.averaged)
        else:
            raise ValueError(
                f"relaxation {factor:g} is outside (0, {self._max_factor:.6g}), where {self.name} converges"
            )

    def step(self, z: State, assess: bool) -> Step:
        factor = self._factor
        if callable(factor):
            factor = float(factor(self._step_count))
            if not 0 <= factor <= self._max_factor:
                raise ValueError(
                    f"the relaxation schedule gives {factor:g} at step {self._step_count}, "
                    f"outside [0, {self._max_factor:.6g}]"
                )
        self._step_count += 1
        return self.inner.step_with_relaxation(z, assess, factor)

    def get_auxiliary_state(self) -> State | None:
        return () if self.stationary and self.inner.get_auxiliary_state() == () else None

    def describe(self) -> list[str]:
        factor = "scheduled" if callable(self._factor) else f"{self._factor:.3g}"
        return [*self.inner.describe(), f"Relaxation: {factor}, of at most {self._max_factor:.3g}."]
