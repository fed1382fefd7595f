"""Anderson acceleration."""

import math

import numpy as np

from resolvent.backend.arrays import (
    Array,
    cast,
    convert_like,
    get_epsilon,
    get_namespace,
    is_complex,
    is_gradient_tracked,
    is_on_device,
    to_numpy,
    zeros,
)
from resolvent.backend.scalars import Scalar, defer_host_sync, select_where
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.iteration import Assessment, Iteration, IterationWrapper, State, Step
from resolvent.fixedpoint.safeguard import SummabilitySafeguard

# The number of past steps in the history.
_MEMORY = 20
# The reported acceleration gain decays by this factor at every accepted extrapolation.
_GAIN_DECAY = 0.9
# The diagonal of the Gram matrix is increased by this many machine epsilons, to keep it positive definite.
_GRAM_REGULARISATION = 100


class AndersonIteration(IterationWrapper):
    """Type-II Anderson acceleration: steps to the combination of recent values Tz with the smallest residual.

    An extrapolation that increases the residual is undone. The first `delay` steps are not accelerated.
    """

    def __init__(self, inner: Iteration, delay: int = 0) -> None:
        from scipy.linalg.lapack import dposv

        self._solve_positive_definite = dposv
        self._safeguard = SummabilitySafeguard()
        self._gain: Scalar = 1.0
        # A negative value never counts down to zero, and so disables acceleration.
        self._remaining_delay = delay
        self._residual_differences: Array = None
        self._output_differences: Array = None
        self._gram = np.zeros((_MEMORY, _MEMORY))
        super().__init__(inner)
        self.averaged = inner.averaged
        self.overwrites_state = inner.overwrites_state

    def reset_history(self) -> None:
        self._stored_count = 0
        # The flattened Tz and residual of the previous step.
        self._previous: tuple[Array, Array] | None = None
        # The state and residual norm before the last extrapolation, in case it must be undone.
        self._fallback: tuple[State, float] | None = None
        # The current state, flattened.
        self._point: Array = None
        self._device_history: _DeviceHistory | None = None

    def step(self, z: State, assess: bool) -> Step:
        if self._remaining_delay:
            self._remaining_delay -= 1
            return self.inner.step(z, assess)
        if self._point is None:
            self._scales = [math.sqrt(weight) for weight in self.get_metric_weights() or [1.0] * len(z)]
            self._point = self._flatten_state(z)
        Tz, assessment = self.inner.step(z, assess)
        output = self._flatten_state(Tz)
        if is_gradient_tracked(output):
            # Autograd cannot trace the history, so unrolled runs are not accelerated.
            self._remaining_delay = -1
            return Tz, assessment
        residual = output - self._point
        if is_on_device(output):
            return self._extrapolate_on_device(Tz, output, residual, assessment)
        residual_norm = norm(residual)
        if self._fallback and not residual_norm <= self._fallback[1]:
            z = self._fallback[0]
            self.reset_history()
            return self.step(z, assess)
        if assessment:
            assessment.acceleration_gain *= self._gain
        self._fallback = None
        self._point = output
        correction = self._compute_correction(output, residual) if residual_norm else None
        if correction is None or not self._safeguard.accept_extrapolation(length := norm(correction), residual_norm):
            return Tz, assessment
        self._gain = max(_GAIN_DECAY * self._gain, length / residual_norm, 1.0)
        self._fallback = Tz, residual_norm
        self._point = output - correction
        return self._restore_state(self._point, Tz), assessment

    def _extrapolate_on_device(self, Tz: State, output: Array, residual: Array, assessment: Assessment | None) -> Step:
        """Finish `step` without synchronising. An undone step is repeated at once only if it is being assessed."""
        if self._device_history is None:
            self._device_history = _DeviceHistory(output, residual)
            self._point = output
            return Tz, assessment
        history = self._device_history
        with defer_host_sync():
            residual_norm = norm(residual)
            is_rejected = history.is_extrapolated & ~(residual_norm <= history.residual_norm)
            correction = history.compute_correction(output, residual, residual_norm, is_rejected)
            length = select_where(is_rejected, math.inf, norm(correction))
        history.is_extrapolated = self._safeguard.accept_extrapolation(length, residual_norm) & (residual_norm > 0)
        self._point = select_where(history.is_extrapolated, output - correction, history.output)
        if assessment and is_rejected:
            return self.step(self._restore_state(self._point, Tz), True)
        if assessment:
            assessment.acceleration_gain *= float(self._gain)
        gain = (length / residual_norm).clamp(min=_GAIN_DECAY * self._gain).clamp(min=1)
        self._gain = select_where(history.is_extrapolated, gain, self._gain)
        return self._restore_state(self._point, Tz), assessment

    def _compute_correction(self, output: Array, residual: Array) -> Array | None:
        """Add the step to the history, and return the vector to subtract from `output`, or None if there is none."""
        previous = self._previous
        self._previous = output, residual
        if previous is None:
            return None
        previous_output, previous_residual = previous
        if self._output_differences is None:
            shape = (_MEMORY, output.shape[0])
            self._residual_differences = zeros(shape, output)
            self._output_differences = zeros(shape, output)
        row = self._stored_count % _MEMORY
        self._stored_count += 1
        count = min(self._stored_count, _MEMORY)
        difference = self._residual_differences[row] = residual - previous_residual
        self._output_differences[row] = output - previous_output
        differences = self._residual_differences[:count]
        self._gram[row, :count] = self._gram[:count, row] = to_numpy(differences @ difference)
        self._gram[row, row] *= 1 + _GRAM_REGULARISATION * get_epsilon(output)
        right_side = to_numpy(differences @ residual)
        _, coefficients, error_code = self._solve_positive_definite(self._gram[:count, :count], right_side)
        if error_code:
            self._stored_count = 0
            return None
        return convert_like(coefficients, output) @ self._output_differences[:count]

    def _flatten_state(self, z: State) -> Array:
        """Return one real vector whose Euclidean norm is the norm of `z` in the iteration's metric."""
        parts = [
            scale * part.reshape(-1)
            for scale, x in zip(self._scales, z)
            for part in ((x.real, x.imag) if is_complex(x) else (x,))
        ]
        return parts[0] if len(parts) == 1 else get_namespace(z[0]).concat(parts)

    def _restore_state(self, vector: Array, like: State) -> State:
        """Invert `_flatten_state`, for a state with the shapes and dtypes of `like`."""
        arrays = []
        start = 0
        for scale, x in zip(self._scales, like):
            size = math.prod(x.shape)
            part = vector[start : start + size]
            start += size
            if is_complex(x):
                part = part + 1j * vector[start : start + size]
                start += size
            arrays.append((part / scale).reshape(x.shape))
        return tuple(arrays)

    def describe(self) -> list[str]:
        notes = [] if self._remaining_delay else [f"Acceleration: safeguarded Anderson over {_MEMORY} steps."]
        return [*self.inner.describe(), *notes]


class _DeviceHistory:
    """Anderson's history on a device. A mask marks the valid rows, so clearing them needs no host synchronisation."""

    def __init__(self, output: Array, residual: Array) -> None:
        self.output = output
        self._residual = residual
        with defer_host_sync():
            self.residual_norm = norm(residual)
        self._differences = zeros((2, _MEMORY, len(output)), output)
        self._stored_count = 0
        self._gram = zeros((_MEMORY, _MEMORY), cast(output[:1], double=True))
        self._identity = get_namespace(output).eye(_MEMORY, dtype=self._gram.dtype, device=output.device)
        self._is_valid = self._gram[0] > 0
        self.is_extrapolated = self._is_valid.any()

    def compute_correction(self, output: Array, residual: Array, residual_norm: Scalar, is_rejected: Scalar) -> Array:
        """Add the step to the history, and return the vector to subtract from `output`.

        A rejected step clears the history, and leaves `self.output` and `self.residual_norm` unchanged.
        """
        linalg = get_namespace(output).linalg
        row = self._stored_count % _MEMORY
        residual_differences, output_differences = self._differences[0], self._differences[1]
        output = select_where(is_rejected, self.output, output)
        residual = select_where(is_rejected, self._residual, residual)
        residual_differences[row] = residual - self._residual
        output_differences[row] = output - self.output
        self.output = output
        self._residual = residual
        self.residual_norm = select_where(is_rejected, self.residual_norm, residual_norm)
        self._stored_count += 1
        self._gram[row] = self._gram[:, row] = residual_differences @ residual_differences[row]
        self._gram[row, row].mul_(1 + _GRAM_REGULARISATION * get_epsilon(output))
        is_valid = (self._is_valid | (self._identity[row] > 0)) & ~is_rejected
        factor, error_code = linalg.cholesky_ex(select_where(is_valid & is_valid[:, None], self._gram, self._identity))
        right_side = cast(is_valid * (residual_differences @ residual), double=True)[:, None]
        intermediate = linalg.solve_triangular(factor, right_side, upper=False)
        coefficients = linalg.solve_triangular(factor.T, intermediate, upper=True)
        self._is_valid = is_valid & (error_code == 0)
        return convert_like(select_where(self._is_valid, coefficients[:, 0], 0.0), output) @ output_differences
