"""Forward-backward with an unmatched adjoint, a step-dependent adjoint, or an unmatched preconditioner."""

from dataclasses import dataclass

import numpy as np

from resolvent.backend.arrays import Array, is_complex
from resolvent.backend.constant import Constant
from resolvent.backend.types import ScalarOrArray
from resolvent.backend.validation import as_finite
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.bounds import Bound
from resolvent.fixedpoint.forward_backward import ForwardBackwardIteration, validate_step
from resolvent.fixedpoint.iteration import Assessment, State, Step
from resolvent.functions.prox_solvers.iterative_prox import InexactProx
from resolvent.functions.prox_solvers.splitting import Splitting
from resolvent.mismatch.quadratic import UnmatchedQuadratic
from resolvent.operators.diagonal import Diagonal, Identity
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import OperatorLike, as_operator
from resolvent.schemes.scheme import Problem, Scheme


@dataclass(frozen=True, eq=False)
class Preconditioned(Scheme):
    """Forward-backward with a preconditioner P that need not be the inverse of the metric Q.

    For a least-squares term f and a penalty g, each iteration maps x to the minimiser of ``g(u) + ‖u − (x −
    step·P∇f(x))‖²_Q / (2·step)``. The limit is a zero of ``QP∇f + ∂g``.

    Parameters
    ----------
    P : LinearOperator, matrix, array_like or float
        Preconditioner of the gradient. A number, or an array of the unknown's shape, multiplies elementwise.
    Q : float or array_like, default 1.0
        Positive diagonal metric of the prox: a number, or an array of the unknown's shape.
    step : float, optional
        Step size, below twice the cocoercivity constant β of the preconditioned gradient. Default: β.

    Examples
    --------
    >>> import resolvent as rv
    >>> method = Preconditioned(P=[1.0, 0.5], Q=[1.0, 2.0])
    >>> rv.solve(rv.SquaredL2([2.0, 3.0]) + rv.L1(), method=method).x.round(3)
    array([1., 2.])
    """

    name = "preconditioned-forward-backward"
    P: OperatorLike | float
    Q: ScalarOrArray = 1.0
    step: float | None = None

    def build_operators(self, like: Array) -> tuple[LinearOperator, Constant]:
        """Validate `P` and `Q` for an unknown.

        Parameters
        ----------
        like : ndarray or torch.Tensor
            Array with the shape, device and dtype of the unknown.

        Returns
        -------
        P : LinearOperator
            The preconditioner.
        Q : Constant
            The diagonal of the metric.
        """
        shape = tuple(like.shape)
        Q = Constant(self.Q, "Q")
        if Q.shape not in (None, shape) or is_complex(Q.value) or Q.host.min() <= 0:
            raise ValueError(
                f"Q must be a positive number, or a positive array of the unknown's shape {shape}; "
                f"got shape {Q.shape or ()} and minimum {Q.host.min():g}"
            )
        operand: Array = self.P
        is_entrywise = not isinstance(operand, LinearOperator) and np.shape(operand) in ((), shape)
        P = Diagonal(as_finite(operand, "P") + 0 * like) if is_entrywise else as_operator(operand)
        if (P.input_shape, P.output_shape) != (shape, shape):
            raise ValueError(
                f"P must map the unknown's shape {shape} to itself, got {P.input_shape} to {P.output_shape}"
            )
        return P, Q


class UnmatchedForwardBackward(ForwardBackwardIteration):
    """The iteration for `ForwardBackward`, `GradientDescent` and `Preconditioned` with a mismatched gradient."""

    def __init__(
        self, scheme: Scheme, problem: Problem, splitting: Splitting, quadratic: UnmatchedQuadratic, bound: Bound
    ) -> None:
        step = getattr(scheme, "step", None)
        super().__init__(1 / bound.value if step is None else validate_step(step, 2 / bound.value, "step"), bound)
        self.name = scheme.name
        self.basis = bound.basis
        self.is_descent_step = False
        self._problem = problem
        self._splitting = splitting
        self._quadratic = quadratic
        self._prox = InexactProx(splitting.simple, problem.x0)
        self._step_count = 0
        self.P, self.Q = (
            scheme.build_operators(problem.x0)
            if isinstance(scheme, Preconditioned)
            else (Identity(problem.x0.shape), Constant(1.0, "Q"))
        )
        self.stationary = not quadratic.is_varying
        if self.stationary and self._prox.is_direct:
            self.preferred_acceleration = "anderson"

    def create_initial_state(self) -> State:
        return (self._problem.x0,)

    def forward(self, z: State) -> State:
        return (self.P(self._splitting.gradient(z[0])),)

    def backward(self, block: int, point: Array, step: float) -> Array:
        return self._prox(point, step / self.Q.to_match(point))

    def step(self, z: State, assess: bool) -> Step:
        if self.stationary:
            return super().step(z, assess)
        # The stopping test uses the limiting map, so a run cannot stop at the fixed point of an intermediate K.
        assessment = super().step(z, True)[1] if assess else None
        gradient = self._quadratic.compute_gradient_at_step(z[0], self._step_count)
        others = [part._grad(z[0]) for part in self._smooth_parts if part is not self._quadratic]
        self._step_count += 1
        return self.apply_forward_backward(z, (self.P(sum(others, gradient)),)), assessment

    @property
    def _smooth_parts(self) -> tuple:
        return self._splitting.smooth.parts if self._splitting.smooth else ()

    def assess(self, z: State, direction: State, next_state: State) -> Assessment:
        assessment = self._problem.objective.assess(next_state[0])
        assessment.residual = norm(next_state[0] - z[0])
        assessment.size = norm(next_state[0])
        self._prox.tighten_tolerance(1e-2 * assessment.residual**2 / self.gamma)
        return assessment

    @property
    def parameters(self) -> tuple[float, ...]:
        return (self._step_count,)

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        self._step_count = int(parameters[0])

    def describe(self) -> list[str]:
        varying = [] if self.stationary else ["K varies by step; you declare that its errors have a finite sum."]
        limit = 2 / (self.lipschitz or Bound(1.0)).value
        return [*self._splitting.describe(), f"Step: {self.gamma:.4g}, below {limit:.4g}.", *varying]
