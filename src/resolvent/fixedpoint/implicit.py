"""Implicit differentiation of a fixed point. Only one step is recorded, so memory is independent of the step count.

Let z = T(z, θ) and x = Φ(z, θ). If g is the gradient of a loss with respect to x, its gradient with respect to θ is
∂θΦ*g + ∂θT*u, where u solves the adjoint equation u = ∂zT*u + ∂zΦ*g.
"""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, get_args

from resolvent.backend.arrays import Array, convert_like, copy, detach_array, get_epsilon, max_abs
from resolvent.fixedpoint.acceleration import wrap_iteration
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step, combine_states, compute_state_norm
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.result import ConvergenceWarning
from resolvent.fixedpoint.stopping import StoppingRule

GradientMode = Literal["implicit", "unrolled"]

_NOT_CONVERGED_MESSAGE = (
    "The gradient has not converged after {} iterations: the relative residual is {:.2g}. The solution may not be "
    "unique, and then has no gradient. Add a small rv.SquaredL2() term to make it unique, or use gradient='unrolled'."
)


def is_implicit(gradient: str) -> bool:
    """Validate the `gradient` option, and return whether it selects implicit differentiation."""
    if gradient not in get_args(GradientMode):
        raise ValueError(f"gradient must be 'implicit' or 'unrolled', not {gradient!r}")
    return gradient == "implicit"


class Linearisation:
    """One step of `iteration` from the fixed point `state`, recorded by autograd on tensors of the type of `like`."""

    def __init__(self, iteration: Iteration, state: State, like: Array) -> None:
        self._state = tuple(copy(convert_like(detach_array(array), like)).requires_grad_() for array in state)
        self.next_state, assessment = iteration.step_out_of_place(self._state, True)
        assert assessment is not None
        self.solution = assessment.x
        self._is_averaged = bool(iteration.averaged and iteration.averaged.value < 1)
        # Gradients are measured in the inverse of the state's metric.
        self.weights = [1 / (weight or 1.0) for weight in iteration.get_metric_weights() or [1.0] * len(state)]

    def compute_vjp(self, outputs: State, output_gradients: State) -> State:
        """Return the vector-Jacobian product of `output_gradients` and the derivative of `outputs` by the state."""
        import torch

        pairs = [(output, gradient) for output, gradient in zip(outputs, output_gradients) if output.requires_grad]
        if not (pairs and self._state):
            return tuple(map(torch.zeros_like, self._state))
        tracked_outputs, gradients = zip(*pairs)
        return torch.autograd.grad(tracked_outputs, self._state, gradients, retain_graph=True, materialize_grads=True)

    def attach_gradient(self, x: Array, tol: float, max_iter: int = 20_000) -> Array:
        """Return a copy of `x` whose backward pass solves the adjoint equation to the relative residual `tol`."""

        def solve_adjoint(gradient: Array) -> State:
            right_side = self.compute_vjp((self.solution,), (gradient,))
            # The equation is normalised, because the squares of a loss's gradient may overflow or underflow.
            scale = max(map(max_abs, right_side), default=0.0)
            if not 0 < scale < math.inf:
                return right_side
            adjoint = _AdjointIteration(self, tuple(array / scale for array in right_side))
            iteration = wrap_iteration(adjoint, None if self._is_averaged else 0.5, "anderson", gradient)
            right_side_norm = compute_state_norm(adjoint.create_initial_state(), self.weights)
            rule = _RelativeResidual(max(tol, 3e3 * get_epsilon(gradient)), right_side_norm)
            run = Run.create(iteration, rule, gradient).take_steps(max_iter)
            if run.status != "converged":
                warnings.warn(_NOT_CONVERGED_MESSAGE.format(run.steps, run.error), ConvergenceWarning, stacklevel=1)
            return tuple(scale * array for array in adjoint.last_assessed_state)

        return _create_autograd_function().apply(x, solve_adjoint, self.solution, *self.next_state)


class _RelativeResidual(StoppingRule):
    """The residual relative to the norm of the right-hand side.

    The distance to the limit would be too strict: the slowest components of u are dual variables that hardly affect x.
    """

    def __init__(self, tol: float, right_side_norm: float) -> None:
        super().__init__(tol)
        self._right_side_norm = right_side_norm

    def compute_error(self, iteration: int, assessment: Assessment) -> float:
        return assessment.residual / self._right_side_norm


class _AdjointIteration(Iteration):
    """u ← ∂zT*u + right_side, which converges at the rate of T near its fixed point."""

    name = "adjoint"

    def __init__(self, linearisation: Linearisation, right_side: State) -> None:
        self._linearisation = linearisation
        self._right_side = right_side
        self.last_assessed_state = right_side

    def create_initial_state(self) -> State:
        return self._right_side

    def step(self, z: State, assess: bool) -> Step:
        product = self._linearisation.compute_vjp(self._linearisation.next_state, z)
        next_state = combine_states(1, product, 1, self._right_side)
        if not assess:
            return next_state, None
        self.last_assessed_state = next_state
        weights = self.get_metric_weights()
        residual = compute_state_norm(combine_states(1, next_state, -1, z), weights)
        return next_state, Assessment(next_state[0], residual, compute_state_norm(next_state, weights))

    def get_metric_weights(self) -> Sequence[float]:
        return self._linearisation.weights


@cache
def _create_autograd_function() -> Any:
    import torch

    class FixedPoint(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Array, solve_adjoint: Any, solution: Array, *next_state: Array) -> Array:
            context.solve_adjoint = solve_adjoint
            context.dtype = solution.dtype
            return x.clone()

        @staticmethod
        def backward(context: Any, gradient: Array) -> tuple:
            if torch.is_grad_enabled():
                raise RuntimeError("an implicit gradient has no gradient of its own; solve with gradient='unrolled'")
            gradient = (gradient if context.dtype.is_complex else gradient.real).to(context.dtype)
            return None, None, gradient, *context.solve_adjoint(gradient)

    return FixedPoint
