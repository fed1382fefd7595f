"""ADMM for nonconvex terms, whose penalties are kept high enough for the iterates to converge."""

import math

from resolvent.backend.arrays import Array
from resolvent.fixedpoint.iteration import Assessment, State, combine_states, compute_state_norm
from resolvent.schemes.admm.formulation import Formulation
from resolvent.schemes.admm.iteration import ADMMIteration
from resolvent.schemes.residual_balancing import compute_sketch
from resolvent.schemes.scheme import Problem

_CHECK_INTERVAL = 10
_PENALTY_INCREASE_FACTOR = 1.7
# A stall counts as a cycle only until the penalties have increased by this factor.
_MAX_GROWTH_ON_STALL = 1500


class _CycleDetector:
    """Detects steps that neither become shorter nor accumulate to a net displacement from a reference state."""

    def __init__(self) -> None:
        self._reference_state: State = ()
        self._reference_length = math.inf
        self._reference_step = 0

    def detect_cycle(self, state: State, step_length: float, steps: int, allow_drift: bool) -> bool:
        """Record `state` after `steps` steps. Unless `allow_drift`, a long stall of `step_length` is a cycle too."""
        if step_length < 0.7 * self._reference_length:
            self._reference_state = state
            self._reference_length = step_length
            self._reference_step = steps
            return False
        if not allow_drift and steps > self._reference_step + max(8 * _CHECK_INTERVAL, steps / 10):
            return True
        # A slow drift in a constant direction is progress, which a higher penalty would slow further.
        net_displacement = compute_state_norm(combine_states(1, state, -1, self._reference_state))
        return net_displacement < 0.4 * (steps - self._reference_step) * step_length


class NonconvexADMMIteration(ADMMIteration):
    """ADMM that increases the penalties of the nonconvex splits while the iterates cycle.

    A fixed point is a stationary point, but no theorem guarantees convergence to one.
    """

    averaged = None
    stationary = False

    def __init__(self, problem: Problem, formulation: Formulation, penalty: float | None = None) -> None:
        super().__init__(problem, formulation, penalty)
        self.preferred_relaxation = 1.0
        self._nonconvex_flags = [not term.function.convex for term in formulation.splits]
        rhos = [term.function.weak_convexity for term in formulation.splits]
        # For a ρ-weakly convex term and a penalty above 2ρ, this is convex ADMM on the term plus ρ‖·‖²/2, with that
        # quadratic subtracted in the x-step.
        self._min_penalties = [
            (2.5 * rho if rho < math.inf else initial) * is_nonconvex
            for rho, initial, is_nonconvex in zip(rhos, self._penalties, self._nonconvex_flags)
        ]
        self._has_infinite_rho = any(
            is_nonconvex and rho == math.inf for is_nonconvex, rho in zip(self._nonconvex_flags, rhos)
        )
        self._cycle_detector = _CycleDetector()
        self._last_sketches: State = ()
        if penalty is None:
            self.restore_parameters(tuple(map(max, self._penalties, self._min_penalties)))
        self._initial_penalties = self._penalties

    def get_auxiliary_state(self) -> State:
        return ()

    def _propose_penalties(self, z: State, steps: int) -> list[float] | None:
        if not self._balancer:
            return None
        proposed = super()._propose_penalties(z, steps) or self._penalties
        if self._is_cycling(z, steps):
            self._min_penalties = [
                _PENALTY_INCREASE_FACTOR * penalty * is_nonconvex
                for penalty, is_nonconvex in zip(self._penalties, self._nonconvex_flags)
            ]
        proposed = list(map(max, proposed, self._min_penalties))
        if proposed == self._penalties:
            return None
        self._cycle_detector = _CycleDetector()
        self._last_sketches = ()
        return proposed

    def _is_cycling(self, z: State, steps: int) -> bool:
        """Test for a cycle, from the sketches of two consecutive states in every `_CHECK_INTERVAL` steps."""
        phase = steps % _CHECK_INTERVAL
        if phase > 1:
            return False
        previous = self._last_sketches
        sketches = tuple(compute_sketch(s) for s, is_nonconvex in zip(z, self._nonconvex_flags) if is_nonconvex)
        self._last_sketches = sketches
        if not (phase and previous):
            return False
        step_length = compute_state_norm(combine_states(1, sketches, -1, previous))
        # A profile with an infinite derivative has many stationary points, and a drift only moves between them.
        is_drift_useless = self._has_infinite_rho and self._compute_penalty_growth() < _MAX_GROWTH_ON_STALL
        return self._cycle_detector.detect_cycle(sketches, step_length, steps, allow_drift=not is_drift_useless)

    def _compute_penalty_growth(self) -> float:
        """Return the largest ratio of the current to the initial penalty of a nonconvex split."""
        splits = zip(self._penalties, self._initial_penalties, self._nonconvex_flags)
        return max((current / initial for current, initial, is_nonconvex in splits if is_nonconvex), default=1.0)

    def _assess_step(self, z: State, reflections: list[Array], x: Array, outputs: dict[int, Array]) -> Assessment:
        assessment = super()._assess_step(z, reflections, x, outputs)
        # A high penalty shortens the steps, so the residual is rescaled to the initial penalty.
        assessment.slack += self._compute_penalty_growth() * assessment.residual**2
        return assessment
