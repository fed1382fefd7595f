"""Forward-backward splitting and FISTA."""

import math
from dataclasses import dataclass

from resolvent.backend.arrays import Array, get_epsilon
from resolvent.backend.vectors import dot, norm
from resolvent.fixedpoint.acceleration import InertialIteration
from resolvent.fixedpoint.bounds import Bound
from resolvent.fixedpoint.forward_backward import ForwardBackwardIteration, validate_step
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.functions.calculus.sums import sum_functions
from resolvent.functions.prox_solvers.iterative_prox import InexactProx
from resolvent.functions.prox_solvers.splitting import Splitting, as_function
from resolvent.schemes.monotone_fista import MonotoneInertial
from resolvent.schemes.scheme import Problem, Scheme
from resolvent.schemes.smooth_part import SmoothPart


class ProximalGradient(ForwardBackwardIteration):
    """x ← prox_{γg}(x − γ∇ℓ(x)). `bound` is the Lipschitz constant of ∇ℓ; if it is None, γ is found by backtracking."""

    continuation_weight = 1.0
    """The factor on g. A continuation method decreases it to 1."""

    def __init__(self, name: str, problem: Problem, splitting: Splitting, step: float, bound: Bound | None) -> None:
        super().__init__(step, bound)
        self.name = name
        self.basis = bound.basis if bound else "proved"
        self.problem = problem
        self.splitting = splitting
        self._prox = InexactProx(splitting.simple, problem.x0)
        self._last_state_in_domain: State = (problem.x0,)
        self._max_accepted_step = 0.0
        if splitting.simple is None and bound and bound.value:
            self.averaged = Bound(step * bound.value / 2, bound.basis)
        if not problem.is_convex:
            self.averaged = None
            self.stationary = False

    def create_initial_state(self) -> State:
        return (self.problem.x0,)

    def forward(self, z: State) -> State:
        return (self.splitting.gradient(z[0]),)

    def backward(self, block: int, point: Array, step: float) -> Array:
        return self._prox(point, self.continuation_weight * step)

    def step(self, z: State, assess: bool) -> Step:
        if self.lipschitz is not None:
            return super().step(z, assess)
        # Inertia can extrapolate z beyond the domain of ℓ.
        if not (self.splitting.smooth and math.isfinite(self.splitting.smooth(z[0]))):
            z = self._last_state_in_domain
        direction = self.forward(z)
        self.gamma *= 1.05
        next_state = self.apply_forward_backward(z, direction)
        while not self._is_step_acceptable(z[0], direction[0], next_state[0]):
            self.gamma /= 2
            next_state = self.apply_forward_backward(z, direction)
        self._last_state_in_domain = next_state
        self._max_accepted_step = max(self._max_accepted_step, self.gamma)
        return next_state, self.assess(z, direction, next_state) if assess else None

    def _is_step_acceptable(self, x: Array, gradient: Array, next_x: Array) -> bool:
        """Test the descent condition with gradients, since differences of values cancel near the minimum."""
        smooth = self.splitting.smooth
        assert smooth is not None
        displacement = next_x - x
        if not norm(displacement) > get_epsilon(x) * norm(x) or self.gamma < 1e-250:
            return True
        if not math.isfinite(smooth(next_x)):
            return False
        return 2 * self.gamma * dot(smooth._grad(next_x) - gradient, displacement) <= dot(displacement, displacement)

    def assess(self, z: State, direction: State, next_state: State) -> Assessment:
        (x,) = next_state
        assessment = self.problem.objective.assess(x)
        # Backtracking can reduce γ until x no longer changes, as at the boundary of the domain of ℓ. The floor on
        # the displacement keeps that from being reported as convergence.
        max_step = max(self._max_accepted_step, self.gamma)
        min_displacement = get_epsilon(x) * norm(x) * (max_step > 1e6 * self.gamma)
        assessment.residual = max(norm(x - z[0]), min_displacement) * math.sqrt(max_step) / self.gamma
        assessment.size = norm(x) / math.sqrt(max_step)
        assessment.slack = self._prox.error
        assessment.get_duals = lambda: self.problem.get_inner_duals(self._prox)
        self._prox.tighten_tolerance(assessment.residual**2)
        if self._prox.is_direct and self.problem.has_sharp_gap(self.splitting):
            assessment.lower = self.splitting.compute_lower_bound(x, (), ())
        return assessment

    @property
    def parameters(self) -> tuple[float, ...]:
        return (self.gamma,)

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        self.gamma = self.gamma if self.lipschitz else parameters[0]

    def describe(self) -> list[str]:
        origin = f"the gradient's Lipschitz constant is {self.lipschitz}" if self.lipschitz else "by backtracking"
        return [*self.splitting.describe(), f"Step: {self.gamma:.4g}; {origin}.", *self._prox.describe()]


def build_two_term_splitting(scheme: Scheme, problem: Problem) -> Splitting:
    """Split the sum as ℓ + g, where g has all nonsmooth terms. Its prox is iterative if there is no direct one."""
    splitting = problem.splitting
    differentiable = [term for term in splitting.composite if term.function.has_grad]
    nonsmooth = [term for term in splitting.composite if not term.function.has_grad]
    scheme.require_proxes(nonsmooth)
    # Only the backtracking of `ForwardBackward` keeps the iterates inside the domain of a gradient.
    if not isinstance(scheme, ForwardBackward):
        for term in differentiable:
            if term.function.nearest(term.operator(problem.x0)) is not None:
                reason = "its gradient exists on only part of the space"
                raise scheme.build_unsuitable_error(repr(term), reason, "fista")
    smooth = [*filter(None, [splitting.smooth]), *map(as_function, differentiable)]
    simple = [*filter(None, [splitting.simple]), *map(as_function, nonsmooth)]
    return Splitting(sum_functions(smooth), sum_functions(simple))


@dataclass(frozen=True)
class ForwardBackward(Scheme):
    """Forward-backward splitting (the proximal gradient method), for ℓ + g.

    x ← prox_{γg}(x − γ∇ℓ(x)), where ℓ has a ν-Lipschitz gradient and g is the sum of the nonsmooth terms. The prox
    of g is computed iteratively if it has no direct form.

    Parameters
    ----------
    step : float, optional
        The step size γ, in (0, 2/ν), or in (0, 1/ν) if the sum is not convex. The default is 1/ν, or 0.99/ν if the sum
        is not convex. If ν is unknown, γ is adapted by backtracking.

    References
    ----------
    P. L. Combettes and V. R. Wajs, "Signal recovery by proximal forward-backward splitting", Multiscale Model. Simul.
    4(4), 2005.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.5]) + rv.L1()
    >>> rv.solve(problem, method=rv.ForwardBackward(step=0.5), tol=1e-10).x.round(3)
    array([2., 0.])
    """

    name = "forward-backward"
    step: float | None = None

    def _validate_step(self, step: float, inverse_lipschitz: float) -> float:
        return validate_step(step, 2 * inverse_lipschitz, "step")

    def _build_splitting(self, problem: Problem) -> Splitting:
        return build_two_term_splitting(self, problem)

    def _select_nonconvex_step(self, problem: Problem, splitting: Splitting, max_step: float) -> float:
        """Return a step below `max_step` = 1/ν, as descent requires without convexity.

        A user-defined prox of a ρ-weakly convex function may also require a step below 1/ρ.
        """
        simple = splitting.simple
        if simple and not simple.convex:
            if not simple.has_prox:
                raise self.build_unsuitable_error(repr(simple), "it is not convex and has no direct prox", "admm")
            if simple.unit_cost is None and simple.weak_convexity < math.inf:
                max_step = min(max_step, 1 / simple.weak_convexity)
        if self.step is not None:
            return validate_step(self.step, max_step, "step")
        return 0.99 * max_step if max_step < math.inf else problem.estimate_default_step()

    def create_iteration(self, problem: Problem) -> Iteration:
        return self._create_proximal_gradient(problem)

    def _create_proximal_gradient(self, problem: Problem) -> ProximalGradient:
        splitting = self._build_splitting(problem)
        bound = splitting.smooth.lipschitz(problem.x0) if splitting.smooth else Bound(0.0)
        if bound is None and splitting.smooth and not math.isfinite(splitting.smooth(problem.x0)):
            raise self.build_unsuitable_error(
                repr(splitting.smooth), "it is infinite at the start; pass an x0 inside its domain"
            )
        inverse_lipschitz = 1 / bound.value if bound and bound.value else math.inf
        if not problem.is_convex:
            step = self._select_nonconvex_step(problem, splitting, inverse_lipschitz)
        elif self.step is not None:
            step = self._validate_step(self.step, inverse_lipschitz)
        elif bound is None:
            step = 1 / SmoothPart(splitting, problem.x0).nu
        else:
            step = inverse_lipschitz if bound.value else problem.estimate_default_step()
        return ProximalGradient(self.name, problem, splitting, step, bound)


@dataclass(frozen=True)
class FISTA(ForwardBackward):
    """Forward-backward splitting with inertia and adaptive restart, for ℓ + g.

    x⁺ = prox_{γg}(y − γ∇ℓ(y)), y ← x⁺ + β(x⁺ − x), where ℓ has a ν-Lipschitz gradient. If the sum is not convex, an
    extrapolated step is accepted only if it decreases the objective.

    Parameters
    ----------
    step : float, optional
        The step size γ, in (0, 1/ν], or in (0, 1/ν) if the sum is not convex. The default is 1/ν, or 0.99/ν if the sum
        is not convex. If ν is unknown, γ is adapted by backtracking.

    References
    ----------
    A. Beck and M. Teboulle, "A fast iterative shrinkage-thresholding algorithm for linear inverse problems", SIAM J.
    Imaging Sci. 2(1), 2009.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.5]) + rv.L1()
    >>> rv.solve(problem, method=rv.FISTA(), tol=1e-10).x.round(3)
    array([2., 0.])
    """

    name = "fista"

    def _validate_step(self, step: float, inverse_lipschitz: float) -> float:
        return validate_step(step, inverse_lipschitz, "step", closed=True)

    def create_iteration(self, problem: Problem) -> Iteration:
        iteration = super().create_iteration(problem)
        return InertialIteration(iteration) if problem.is_convex else MonotoneInertial(iteration, problem.objective)
