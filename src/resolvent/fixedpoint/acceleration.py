"""Inertial acceleration, and the selection of the wrappers that a run applies to its iteration."""

import math

from resolvent.backend.arrays import Array, detach_array, is_on_device, is_tensor
from resolvent.backend.scalars import Scalar, defer_host_sync, select_where
from resolvent.fixedpoint.anderson import AndersonIteration
from resolvent.fixedpoint.device_iteration import DeviceIteration
from resolvent.fixedpoint.iteration import (
    Acceleration,
    Iteration,
    IterationWrapper,
    State,
    Step,
    combine_states,
    compute_state_dot,
)
from resolvent.fixedpoint.relaxation import Relaxation, RelaxedIteration
from resolvent.fixedpoint.safeguard import SummabilitySafeguard


class InertialIteration(IterationWrapper):
    """Steps from z + β(z − z⁻), where z⁻ is the previous state and β = (n − 1)/(n + 3).

    The counter n restarts at zero when a step opposes the last displacement.
    """

    def __init__(self, inner: Iteration) -> None:
        super().__init__(inner)
        self.stationary = False
        self._safeguard = None if inner.is_descent_step else SummabilitySafeguard()
        self._max_counter: Scalar = 0.0

    def reset_history(self) -> None:
        self._counter: Scalar = 0.0
        self._displacement: State = ()

    def step(self, z: State, assess: bool) -> Step:
        n = self._counter
        momentum = (n - 1) * (n > 1) / (n + 3)
        has_momentum = is_tensor(momentum) or momentum > 0
        point = combine_states(1, z, momentum, self._displacement) if has_momentum else z
        next_state, assessment = self.inner.step_out_of_place(point, assess)
        displacement = combine_states(1, next_state, -1, z)
        weights = self.get_metric_weights()
        with defer_host_sync():
            squared_length = self.squared_move = detach_array(compute_state_dot(displacement, displacement, weights))
            # This tests ⟨next_state − point, displacement⟩ < 0 without forming the difference.
            alignment = momentum * compute_state_dot(self._displacement, displacement, weights) if has_momentum else 0.0
            should_restart = squared_length < alignment
        n = select_where(should_restart, 0.0, n + 1)
        if self._safeguard:
            length = squared_length**0.5
            n = select_where(self._safeguard.accept_extrapolation(length, length), n, 0.0)
        self._counter = n
        self._max_counter = select_where(n > self._max_counter, n, self._max_counter)
        self._displacement = displacement
        if assessment:
            assessment.acceleration_gain *= 1 + float(self._max_counter) / 4
        return next_state, assessment

    def get_auxiliary_state(self) -> State | None:
        if not is_tensor(self._counter) or self.inner.get_auxiliary_state() != ():
            return None
        safeguard_state = (self._safeguard.initial_limit, self._safeguard.accepted_count) if self._safeguard else ()
        return (self._counter, self._max_counter, *safeguard_state, *self._displacement)

    def set_auxiliary_state(self, tensors: State) -> None:
        self._counter, self._max_counter, *remaining = tensors
        if self._safeguard:
            self._safeguard.initial_limit, self._safeguard.accepted_count, *remaining = remaining
        self._displacement = tuple(remaining)

    def describe(self) -> list[str]:
        return [*self.inner.describe(), "Acceleration: inertia with adaptive restart."]


def wrap_iteration(
    iteration: Iteration,
    relaxation: Relaxation | None,
    acceleration: Acceleration,
    like: Array = None,
    may_record: bool = False,
) -> Iteration:
    """Add relaxation and acceleration to `iteration`, and device handling if the array `like` is on a device.

    `relaxation=None` and `acceleration="auto"` select the iteration's preferences. `may_record` allows CUDA graphs.
    """
    accelerated = _add_acceleration(iteration, relaxation, acceleration)
    return DeviceIteration(accelerated, may_record) if is_on_device(like) else accelerated


def _add_acceleration(iteration: Iteration, relaxation: Relaxation | None, acceleration: Acceleration) -> Iteration:
    if acceleration not in ("auto", "none", "inertia", "anderson"):
        raise ValueError(f"acceleration must be 'auto', 'none', 'inertia' or 'anderson', not {acceleration!r}")
    delay = iteration.acceleration_delay if acceleration == "auto" else 0
    if acceleration == "auto":
        acceleration = iteration.preferred_acceleration if relaxation is None else "none"
    if relaxation is None:
        relaxation = min(iteration.preferred_relaxation, 1.0 if acceleration == "inertia" else math.inf)
    if relaxation != 1 or (iteration.averaged and iteration.averaged.value >= 1):
        iteration = RelaxedIteration(_require_stationary(iteration, "relaxation"), relaxation)
    if acceleration == "inertia":
        return InertialIteration(_require_stationary(iteration, "inertia"))
    if acceleration == "anderson":
        return AndersonIteration(_require_stationary(iteration, "Anderson acceleration"), delay)
    return iteration


def _require_stationary(iteration: Iteration, feature: str) -> Iteration:
    if not iteration.stationary:
        raise ValueError(f"{feature} needs the same map at every step, but {iteration.name} changes it on this problem")
    return iteration
