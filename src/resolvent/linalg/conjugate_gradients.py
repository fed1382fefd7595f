"""Conjugate gradients, and least squares by conjugate gradients for operators without structure.

The working-set solver has a separate compiled implementation, because a Numba kernel cannot call this one.
"""

import math
from collections.abc import Callable, Sequence

from resolvent.backend.arrays import Array, copy, zeros
from resolvent.backend.autograd import apply_linear
from resolvent.backend.scalars import Scalar, select_where
from resolvent.backend.vectors import add_scaled, dot
from resolvent.fixedpoint.iteration import State
from resolvent.linalg.least_squares import LeastSquares, LeastSquaresStep, QuadraticTerm, compute_negative_gradient
from resolvent.operators.linear import LinearOperator

# Each inexact x-step of ADMM reduces its residual by this factor, or stops after this number of iterations.
_STEP_RTOL = 0.05
_STEP_MAX_ITER = 50


def divide_or_zero(numerator: Scalar, denominator: Scalar) -> Scalar:
    """Return ``numerator / denominator``, or zero if `denominator` is not positive."""
    return numerator / select_where(denominator > 0, denominator, math.inf)


class ConjugateGradientState:
    """The recurrence of preconditioned conjugate gradients.

    With `reuse`, it overwrites its arrays, and its scalars must be Python numbers instead of deferred device values.
    """

    def __init__(self, reuse: bool = False) -> None:
        self._reuse = reuse
        self._direction: Array = None
        self.energy: Scalar = 0.0
        """The inner product of the residual with the preconditioned residual."""

    def update_direction(self, residual: Array, preconditioned_residual: Array) -> Array:
        """Compute and return the next search direction."""
        previous_energy = self.energy
        self.energy = dot(residual, preconditioned_residual)
        if self._direction is None:
            self._direction = copy(preconditioned_residual)
        elif self._reuse:
            self._direction = add_scaled(
                divide_or_zero(self.energy, previous_energy), self._direction, 1, preconditioned_residual, reuse=True
            )
        else:
            self._direction = add_scaled(
                1, preconditioned_residual, divide_or_zero(self.energy, previous_energy), self._direction
            )
        return self._direction

    def update_solution(
        self, x: Array, residual: Array, direction_product: Array, curvature: Scalar
    ) -> tuple[Array, Array]:
        """Return the solution and the residual at the minimum along the search direction.

        `direction_product` is the system matrix times the direction, and `curvature` is its inner product with the
        direction.
        """
        step = divide_or_zero(self.energy, curvature)
        x = add_scaled(1, x, step, self._direction, reuse=self._reuse)
        return x, add_scaled(1, residual, -step, direction_product, reuse=self._reuse)


def solve_cg(
    apply_matrix: Callable[[Array], Array], rhs: Array, rtol: float, max_iter: int, min_curvature: float = 0.0
) -> tuple[Array, int]:
    """Solve ``apply_matrix(x) = rhs`` from x = 0, and return x and the number of completed iterations.

    The iteration stops once the residual norm has fallen by the factor `rtol`, or at a direction whose Rayleigh
    quotient is at most `min_curvature`.
    """
    x = zeros(rhs.shape, rhs)
    residual = copy(rhs)
    state = ConjugateGradientState(reuse=True)
    direction = state.update_direction(residual, residual)
    target_energy = rtol**2 * state.energy
    for iteration in range(max_iter):
        direction_product = apply_matrix(direction)
        curvature = dot(direction, direction_product)
        if not curvature > (min_curvature and min_curvature * dot(direction, direction)):
            return x, iteration
        x, residual = state.update_solution(x, residual, direction_product, curvature)
        direction = state.update_direction(residual, residual)
        if state.energy <= target_energy:
            return x, iteration + 1
    return x, max_iter


class IterativeLeastSquares(LeastSquares):
    """The inexact solver for any operators. Its memory is the previous solution, from which it starts."""

    description = "inexact, by conjugate gradients"
    is_exact = False

    @classmethod
    def try_create(
        cls, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array
    ) -> LeastSquares:
        return cls(fixed, operators, like)

    def create_memory(self, x0: Array) -> State:
        return (x0,)

    def get_memory_weights(self) -> list[float]:
        return [0.0]

    def step(self, targets: Sequence[Array], memory: State, factor: float, measure: bool) -> LeastSquaresStep:
        (x,) = memory
        terms = self.list_terms(targets)
        rhs = compute_negative_gradient(terms, x)

        def solve_normal_equations(rhs: Array) -> Array:
            return solve_cg(lambda v: sum(w * L.normal(v) for w, L, _ in terms), rhs, _STEP_RTOL, _STEP_MAX_ITER)[0]

        displacement = apply_linear(solve_normal_equations, solve_normal_equations, rhs)
        return LeastSquaresStep(x + displacement, {}, (x + displacement,), dot(displacement, rhs))
