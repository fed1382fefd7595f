"""Proximal gradient steps that identify a manifold, alternating with Riemannian Newton steps on it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, get_epsilon
from resolvent.backend.vectors import dot, norm
from resolvent.fixedpoint.acceleration import InertialIteration
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.functions.manifolds import Manifold, Weighted
from resolvent.linalg.conjugate_gradients import solve_cg
from resolvent.schemes.forward_backward import FISTA, ProximalGradient
from resolvent.schemes.newton.direction import (
    build_dense_hessian,
    compute_factorised_direction,
    has_small_constant_hessian,
)
from resolvent.schemes.scaled_dual import ScaledDual
from resolvent.schemes.scheme import Problem
from resolvent.schemes.working_set.problem_matching import create_working_set_iteration

# Continuation, used with factorised steps: the weight of g is multiplied by this factor when the problem with the
# current weight is nearly solved, or after the maximum number of steps.
_CONTINUATION_FACTOR = 0.25
_MAX_STEPS_PER_WEIGHT = 8
_MAX_LINE_SEARCH_STEPS = 8
_ARMIJO_FRACTION = 1e-4


@dataclass(frozen=True)
class Newton(FISTA):
    """Proximal gradient steps alternating with Riemannian Newton steps, for ℓ + g.

    x = prox_{γg}(y − γ∇ℓ(y)) identifies a manifold on which g is smooth, such as a support or a rank. The next y is a
    Newton step from x on that manifold. Near a nondegenerate solution, convergence is quadratic.

    Parameters
    ----------
    step : float, optional
        The step size γ of the proximal gradient steps, in (0, 1/ν], where ν is the Lipschitz constant of ∇ℓ. The
        default is 1/ν. Setting it disables working sets.
    truncated : bool, default True
        Stop conjugate gradients early while the iterate is far from the solution.
    accelerate : bool, default True
        Also take inertial steps while the manifold changes, and use working sets if the operator is a matrix.

    References
    ----------
    G. Bareilles, F. Iutzeler and J. Malick, "Newton acceleration on manifolds identified by proximal gradient
    methods", Math. Program. 200, 2023.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.5]) + rv.L1()
    >>> rv.solve(problem, method=rv.Newton(), tol=1e-10).x.round(3)
    array([2., 0.])
    """

    name = "newton"
    truncated: bool = True
    accelerate: bool = True

    def create_iteration(self, problem: Problem) -> Iteration:
        if self.accelerate and self.step is None and (iteration := create_working_set_iteration(problem)):
            return iteration
        problem.reject_unrolling(self.name)
        splitting = self._build_splitting(problem)
        if splitting.simple and not (splitting.simple.has_prox and splitting.simple.identify(problem.x0, 1.0)):
            raise self.build_unsuitable_error(repr(splitting.simple), "its prox reports no manifold")
        if splitting.smooth is None:
            raise self.build_unsuitable_error(repr(splitting.simple), "there is no smooth term")
        return NewtonIteration(self, self._create_proximal_gradient(problem))


def has_exact_steps(problem: Problem) -> bool:
    """Return whether the sum is least squares of an operator, plus a norm whose Newton steps can be factorised."""
    losses = [term for term in problem.terms if not term.is_direct]
    if len(problem.terms) != 2 or len(losses) != 1 or not has_small_constant_hessian(problem.terms, problem.x0):
        return False
    splitting = problem.splitting
    if not (splitting.smooth and splitting.simple and splitting.simple.has_prox and losses[0].function.has_grad):
        return False
    manifold = splitting.simple.identify(problem.x0, 1.0)
    return manifold is not None and manifold.has_basis


class NewtonIteration(Iteration):
    """One step is a Newton step, inertial steps unless that was a full step, and a proximal gradient step."""

    name = "newton"
    stationary = False
    assessment_cost = 0.0
    first_check_step = 1

    def __init__(self, scheme: Newton, proximal_gradient: ProximalGradient) -> None:
        assert proximal_gradient.splitting.smooth is not None
        self.basis = proximal_gradient.basis
        self._scheme = scheme
        self._inner = proximal_gradient
        self._inertial = InertialIteration(proximal_gradient)
        self._problem = proximal_gradient.problem
        self._smooth = proximal_gradient.splitting.smooth
        self._simple = proximal_gradient.splitting.simple
        self._dual = ScaledDual.try_create(self._problem.terms, self._simple, self._problem.x0)
        self._manifold: Manifold | None = None
        self._is_manifold_stable = True
        self._value = math.inf
        """The objective at the current point, with the continuation weight on g."""
        self._inertial_decrease = math.inf
        """The decrease of the objective in the last sequence of inertial steps."""
        self._inertial_step_count = 12
        """The length of a sequence of inertial steps. It also sets the limit on conjugate-gradient iterations."""
        self._max_gradient_norm = 0.0
        self._damping = 1e-2
        self._newton_step_count = 0
        self._steps_at_weight = 0

    @cached_property
    def _dense_hessian(self) -> np.ndarray | None:
        x0 = self._problem.x0
        return build_dense_hessian(self._smooth, x0) if has_small_constant_hessian(self._problem.terms, x0) else None

    def create_initial_state(self) -> State:
        return self._inner.create_initial_state()

    def step(self, z: State, assess: bool) -> Step:
        (y,) = z
        previous_manifold = self._manifold
        is_full_step = False
        if previous_manifold is None or previous_manifold.point is not y:
            self._initialise_continuation(y)
        elif self._is_manifold_stable:
            y, is_full_step = self._take_newton_step(previous_manifold, self._update_continuation_weight(y))
        if self._scheme.accelerate and not is_full_step:
            y = self._take_inertial_steps(y, keep_momentum=y is z[0])
        manifold, assessment = self._identify_manifold(y)
        if self._scheme.accelerate and not self._can_factorise(manifold):
            # Conjugate gradients are skipped while the dimension of the manifold changes quickly.
            change = abs(manifold.dimension - previous_manifold.dimension) if previous_manifold else math.inf
            self._is_manifold_stable = is_full_step or change <= 0.03 * manifold.dimension
        self._manifold = manifold
        return (manifold.point,), assessment

    def _initialise_continuation(self, x: Array) -> None:
        """Set the weight of g and the objective value for a point `x` that does not come from the last step."""
        weight = 1.0
        if self._scheme.accelerate and self._dual and self._can_factorise(self._dual.penalty.identify(x, 1.0)):
            weight = min(max(1.0, _CONTINUATION_FACTOR * self._compute_gradient_dual_norm(x)), 1e12)
        self._inner.continuation_weight = weight
        self._value = self._compute_objective(x)

    def _update_continuation_weight(self, x: Array) -> float:
        """Decrease the weight of g towards 1 if that is due, and return the ratio of the new weight to the old."""
        weight = self._inner.continuation_weight
        self._steps_at_weight += 1
        if weight > 1 and (
            self._compute_gradient_dual_norm(x) < 1.1 * weight or self._steps_at_weight > _MAX_STEPS_PER_WEIGHT
        ):
            self._inner.continuation_weight = max(1.0, _CONTINUATION_FACTOR * weight)
            self._steps_at_weight = 0
            self._value = self._compute_objective(x)
        return self._inner.continuation_weight / weight

    def _can_factorise(self, manifold: Manifold | None) -> bool:
        return manifold is not None and manifold.has_basis and self._dense_hessian is not None

    def _compute_gradient_dual_norm(self, x: Array) -> float:
        """Return the dual norm of ∇ℓ(x), which equals the weight of g at a minimiser, or 0 if g is not a norm."""
        return (self._dual and self._dual.penalty.gauge(-self._smooth._grad(x))) or 0.0

    def _compute_objective(self, x: Array) -> float:
        value = self._smooth(x) + (self._inner.continuation_weight * self._simple(x) if self._simple else 0.0)
        return math.inf if math.isnan(value) else value

    def _take_inertial_steps(self, y: Array, keep_momentum: bool) -> Array:
        """Return the point after a sequence of inertial steps from `y`, or `y` if they increase the objective."""
        if not keep_momentum:
            self._inertial.reset_history()
        z: State = (y,)
        for _ in range(self._inertial_step_count):
            z = self._inertial.step(z, False)[0]
        self._inertial_decrease = self._value - self._compute_objective(z[0])
        if self._dense_hessian is None:
            self._inertial_step_count = min(math.ceil(1.3 * self._inertial_step_count), 500)
        return z[0] if self._inertial_decrease >= -8 * get_epsilon(y) * abs(self._value) else y

    def _identify_manifold(self, y: Array) -> tuple[Manifold, Assessment]:
        """Take a proximal gradient step from `y`, and return the manifold of its result and the assessment."""
        inner = self._inner
        if inner.lipschitz is None:
            (y,), _ = inner.step((y,), False)
        weight = inner.continuation_weight
        gradient = self._smooth._grad(y)
        point = y - inner.gamma * gradient
        manifold = (self._simple and self._simple.identify(point, weight * inner.gamma)) or Manifold(point)
        x = manifold.point
        if weight > 1:
            manifold = Weighted(manifold, weight)
            smooth_value = self._smooth(x)
            self._value = self._compute_objective(x)
            objective = smooth_value + (self._value - smooth_value) / weight
            # The infinite slack prevents the run from stopping before the weight has reached 1.
            return manifold, Assessment(x, 1.0, objective=objective, slack=math.inf, dimension=manifold.dimension)
        assessment = inner.assess((y,), (gradient,), (x,))
        # The residual decay of Newton steps would underestimate the remaining distance, hence the large factor.
        assessment.acceleration_gain = 1e4
        assessment.dimension = manifold.dimension
        self._value = assessment.objective or 0.0
        if self._dual:
            lower = self._dual.compute_lower_bound(assessment.x)
            # With a tiny weight on g, the rounding errors of the gradient keep the gap from closing. The bound is
            # therefore dropped if the residual is at the rounding level and the gap is above the tolerance.
            is_above_rounding = assessment.residual > 30 * get_epsilon(y) * assessment.size
            if is_above_rounding or self._value - lower <= self.tol * lower:
                assessment.lower = lower if assessment.lower is None else max(lower, assessment.lower)
        return manifold, assessment

    def _take_newton_step(self, manifold: Manifold, weight_ratio: float) -> tuple[Array, bool]:
        """Return the point after an Armijo line search, and whether the full step was accepted.

        `weight_ratio` is the current weight of g divided by the weight with which `manifold` was identified.
        """
        x = manifold.point
        gradient = self._smooth._grad(x)
        riemannian_gradient = manifold.project(gradient + weight_ratio * manifold.slope)
        if not manifold.dimension or not norm(riemannian_gradient) > 0:
            return x, False
        self._newton_step_count += 1
        if manifold.has_basis and self._dense_hessian is not None:
            direction = compute_factorised_direction(
                manifold, manifold.basis(), self._dense_hessian, gradient, riemannian_gradient, self._damping
            )
        else:
            direction = self._compute_cg_direction(manifold, gradient, riemannian_gradient)
        directional_derivative = dot(riemannian_gradient, direction)
        rounding_error = 8 * get_epsilon(x) * abs(self._value)
        step = 1.0
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            y = manifold.retract(x + step * direction)
            value = self._compute_objective(y)
            if value <= self._value + _ARMIJO_FRACTION * step * directional_derivative + rounding_error:
                self._damping = min(max(self._damping * (0.1 if step == 1 else 3), 1e-4), 1e3)
                # Accepting a step resets the momentum, so a short one must achieve half of the inertial decrease.
                if step < 1 and self._scheme.accelerate and self._value - value < self._inertial_decrease / 2:
                    return x, False
                self._value = value
                return y, step == 1
            step /= 3
        self._damping = min(100 * self._damping, 1e3)
        return x, False

    def _compute_cg_direction(self, manifold: Manifold, gradient: Array, riemannian_gradient: Array) -> Array:
        """Solve the damped Newton system by conjugate gradients. `gradient` is the Euclidean gradient of ℓ."""
        gradient_norm = norm(riemannian_gradient)
        self._max_gradient_norm = max(self._max_gradient_norm, gradient_norm)
        hessian = self._smooth._create_hessian_product(manifold.point)
        max_iterations = 5 * manifold.dimension + 10
        relative_tolerance = 100 * get_epsilon(riemannian_gradient)
        if self._scheme.truncated:
            max_iterations = min(max_iterations, 20 + self._inertial_step_count)
            relative_tolerance = max(relative_tolerance, min(0.1, gradient_norm / self._max_gradient_norm))
        # The Hessian is singular if the dimension of the manifold exceeds the number of measurements.
        shift = self._damping * gradient_norm / (norm(manifold.point) or math.inf)
        direction, iteration_count = solve_cg(
            lambda v: manifold.project(hessian(v) + manifold.curvature(v, gradient)) + shift * v,
            -riemannian_gradient,
            relative_tolerance,
            max_iterations,
            1e-14 / self._inner.gamma,
        )
        if iteration_count == max_iterations:
            self._inertial_step_count = min(math.ceil(1.3 * self._inertial_step_count), 2000)
        return direction if iteration_count else -self._inner.gamma * riemannian_gradient

    @property
    def parameters(self) -> tuple[float, ...]:
        return self._inner.parameters

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        self._inner.restore_parameters(parameters)

    def describe(self) -> list[str]:
        suffix = f", the last on a manifold of dimension {self._manifold.dimension}" if self._manifold else ""
        return [*self._inner.describe(), f"Newton steps: {self._newton_step_count}{suffix}."]
