"""Iterating on a device, with infrequent stopping tests and CUDA-graph replays of the steps between them."""

from typing import TYPE_CHECKING

from resolvent.backend.arrays import copy
from resolvent.backend.cuda.devices import is_cuda_fast_path_enabled
from resolvent.fixedpoint.iteration import Iteration, IterationWrapper, State, Step

if TYPE_CHECKING:
    from resolvent.backend.cuda.graphs import StepGraph

# The cost of a stopping test, in steps. A test synchronises the host with the device many times.
DEVICE_CHECK_COST = 8.0
# Recording costs several steps and a change of step size invalidates it, so it waits for this many unchanged steps.
_MIN_STEPS_BEFORE_RECORDING = 12
# Above this number of entries the launch overhead is negligible, and a graph would only reserve memory.
_MAX_RECORDED_STATE_SIZE = 2**23


class DeviceIteration(IterationWrapper):
    """Wrapper for an iteration whose state is on a device.

    `may_record` allows recording a CUDA graph. It asserts that a step runs no user code and is not tracked by autograd.
    """

    def __init__(self, inner: Iteration, may_record: bool) -> None:
        super().__init__(inner)
        self._may_record = may_record and is_cuda_fast_path_enabled()
        self._replay_count = 0
        if inner.assessment_cost:
            self.assessment_cost = max(inner.assessment_cost, DEVICE_CHECK_COST)

    def reset_history(self) -> None:
        self._graph: StepGraph | None = None
        self._steps_since_reset = 0

    def step(self, z: State, assess: bool) -> Step:
        self._steps_since_reset += 1
        if assess:
            # The assessed solution may be part of z, whose memory the next replay overwrites.
            return self.inner.step(tuple(map(copy, z)) if self._graph else z, True)
        if not (self._graph or self._should_record(z)):
            return self.inner.step(z, False)
        inputs = (*z, *(self.inner.get_auxiliary_state() or ()))
        if self._graph:
            outputs = self._graph(inputs)
            self._replay_count += 1
        else:
            from resolvent.backend.cuda.graphs import step_and_record

            outputs, self._graph = step_and_record(lambda tensors: self._step_tensors(tensors, len(z)), inputs, len(z))
            self._may_record = self._graph is not None
        self.inner.set_auxiliary_state(outputs[len(z) :])
        return outputs[: len(z)], None

    def _should_record(self, z: State) -> bool:
        is_steady = self._steps_since_reset > _MIN_STEPS_BEFORE_RECORDING
        if not (self._may_record and z and is_steady and self.inner.get_auxiliary_state() is not None):
            return False
        from resolvent.backend.cuda.graphs import GRAPH_DEVICES

        return z[0].device.type in GRAPH_DEVICES and sum(tensor.numel() for tensor in z) <= _MAX_RECORDED_STATE_SIZE

    def _step_tensors(self, tensors: State, state_length: int) -> State:
        """Take one step as a pure function of `tensors`, which are the state followed by the auxiliary state."""
        self.inner.set_auxiliary_state(tensors[state_length:])
        next_state, _ = self.inner.step(tensors[:state_length], False)
        return (*next_state, *(self.inner.get_auxiliary_state() or ()))

    def describe(self) -> list[str]:
        notes = self.inner.describe()
        if not self._replay_count:
            return notes
        return [*notes, f"Device: {self._replay_count} steps were replayed from a CUDA graph."]
