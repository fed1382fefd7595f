"""Monotone FISTA for nonconvex sums: an extrapolated step is accepted only if it decreases the objective."""

import math

from resolvent.backend.arrays import Array, detach_array, get_epsilon, is_on_device
from resolvent.backend.scalars import Scalar, defer_host_sync, select_where
from resolvent.fixedpoint.acceleration import InertialIteration
from resolvent.fixedpoint.iteration import Iteration, State, Step
from resolvent.functions.prox_solvers.objective import Objective


class MonotoneInertial(InertialIteration):
    """Replaces an extrapolated step without sufficient decrease by a step without inertia, which always has it."""

    def __init__(self, inner: Iteration, objective: Objective) -> None:
        super().__init__(inner)
        self._objective = objective
        self._last_state: State = ()
        self._last_value: Scalar = math.inf

    def _compute_objective(self, z: State) -> float:
        assessment = self._objective.assess(z[0])
        return math.inf if assessment.objective is None or assessment.infeasibility else assessment.objective

    def step(self, z: State, assess: bool) -> Step:
        if is_on_device(z[0]) and not assess:
            return self._step_without_host_sync(z), None
        previous_value = float(self._last_value) if self._last_state is z else self._compute_objective(z)
        next_state, assessment = super().step(z, assess)
        value = self._compute_objective(next_state)
        if not _has_sufficient_decrease(value, previous_value, self.squared_move, z[0]):
            self.reset_history()
            next_state, assessment = super().step(z, assess)
            value = self._compute_objective(next_state)
        self._last_state = next_state
        self._last_value = value
        return next_state, assessment

    def _step_without_host_sync(self, z: State) -> State:
        """Take a step without branching: a rejected step returns `z`, and the next step has no inertia."""
        previous_value = self._last_value if self._last_state is z else self._compute_objective(z)
        has_no_momentum = self._counter <= 1
        (x,), _ = super().step(z, False)
        with defer_host_sync():
            value = detach_array(sum(function._value(operator(x)) for function, operator in self._objective.terms))
        is_accepted = _has_sufficient_decrease(value, previous_value, self.squared_move, x) | has_no_momentum
        self._counter = select_where(is_accepted, self._counter, 0.0)
        self._last_state = (select_where(is_accepted, x, z[0]),)
        self._last_value = select_where(is_accepted, value, previous_value)
        return self._last_state

    def get_auxiliary_state(self) -> None:
        return None

    def describe(self) -> list[str]:
        return [*self.inner.describe(), "Acceleration: inertia, kept only where it lowers the objective."]


def _has_sufficient_decrease(value: Scalar, previous_value: Scalar, squared_move: Scalar, like: Array) -> Scalar:
    return value <= previous_value - 1e-4 * squared_move + 4 * get_epsilon(like) * abs(previous_value)
