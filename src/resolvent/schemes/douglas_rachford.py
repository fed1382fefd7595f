"""Douglas-Rachford, Peaceman-Rachford and Davis-Yin splitting."""

import math
from dataclasses import dataclass
from functools import partial

from resolvent.backend.arrays import Array
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import add_scaled, dot, norm
from resolvent.fixedpoint.bounds import Bound
from resolvent.fixedpoint.forward_backward import validate_step
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.functions.calculus.sums import sum_functions
from resolvent.functions.function import Function, Term
from resolvent.functions.prox_solvers.iterative_prox import InexactProx
from resolvent.functions.prox_solvers.splitting import Splitting, as_function, gather_proximable_terms
from resolvent.operators.diagonal import Identity
from resolvent.schemes.residual_balancing import PenaltyBalancer, compute_offset_sketch, compute_sketch
from resolvent.schemes.scheme import Problem, Scheme
from resolvent.schemes.smooth_part import SmoothPart


class ThreeOperatorIteration(Iteration):
    """x = prox_{γh}(z), p = prox_{γg}(2x − z − γ∇ℓ(x)), Tz = z + update_scale·(p − x).

    `parts` is (ℓ, h, g), each of which may be None. The solution is read from x, so h should be the part that has the
    constraints and the exact zeros. `update_scale` is 2 for Peaceman-Rachford. `step=None` selects γ automatically.
    """

    def __init__(
        self,
        name: str,
        problem: Problem,
        parts: tuple[Function | None, ...],
        step: float | None,
        update_scale: float = 1.0,
    ) -> None:
        smooth, h, g = parts
        self.name = name
        self._problem = problem
        self._update_scale = update_scale
        self._g = g
        self._splitting = Splitting(smooth, h, [Term(g, Identity(problem.x0.shape))] if g else [])
        self._smooth = SmoothPart(self._splitting, problem.x0)
        self._proxes = InexactProx(h, problem.x0), InexactProx(g, problem.x0)
        self.basis = self._smooth.basis
        self._has_automatic_step = step is None
        self._balancer: PenaltyBalancer | None = None
        nu = self._smooth.nu
        if step is not None:
            has_step_limit = nu and self._smooth.known_bound
            self._gamma = validate_step(step, 2 / nu, "step") if has_step_limit else as_positive(step, "step")
        elif nu:
            self._gamma = 1 / nu
        else:
            self._gamma = problem.estimate_default_step()
            if h:
                origins = [compute_offset_sketch(problem, problem.x0)]
                self._balancer = PenaltyBalancer([Term(h, Identity(problem.x0.shape))], [1 / self._gamma], origins)
        alpha = update_scale / (2 - min(self._gamma * nu, 2) / 2)
        self.averaged = Bound(alpha, self.basis)
        self.preferred_relaxation = 0.8 / alpha if self._has_automatic_step or update_scale > 1 else 1.0

    def create_initial_state(self) -> State:
        return (self._problem.x0,)

    def step(self, z: State, assess: bool) -> Step:
        return self.step_with_relaxation(z, assess, 1.0)

    def step_with_relaxation(self, z: State, assess: bool, factor: float) -> Step:
        x = self._proxes[0](z[0], self._gamma)
        point = add_scaled(2, x, -1, z[0])
        if self._splitting.smooth:
            point = add_scaled(1, point, -self._gamma, self._smooth.gradient(x))
        p = self._proxes[1](point, self._gamma)
        displacement = add_scaled(1, p, -1, x)
        assessment = self._assess_step(z[0], x, point, p, displacement) if assess else None
        return (add_scaled(1, z[0], factor * self._update_scale, displacement),), assessment

    def _assess_step(self, z: Array, x: Array, point: Array, p: Array, displacement: Array) -> Assessment:
        dual = (point - p) / self._gamma
        sqrt_step = math.sqrt(self._gamma)
        assessment = self._problem.objective.assess(x)
        assessment.residual = norm(displacement) / sqrt_step
        assessment.size = norm(z) / sqrt_step
        if all(prox.is_direct for prox in self._proxes) and self._problem.has_sharp_gap(self._splitting):
            assessment.lower = self._splitting.compute_lower_bound(x, [dual], [1 / self._gamma])
        elif self._g:
            value_difference = self._g.evaluate_at_projection(x)[0] - self._g.evaluate_at_projection(p)[0]
            assessment.slack = abs(value_difference + dot(dual, displacement))
        assessment.get_duals = partial(self._compute_duals, z, x, dual, self._gamma)
        assessment.acceleration_gain = self._smooth.lipschitz_growth
        for prox in self._proxes:
            assessment.slack += prox.error
            prox.tighten_tolerance(assessment.residual**2)
        return assessment

    def _compute_duals(self, z: Array, x: Array, g_dual: Array, step: float) -> list[tuple[Term, Array]]:
        """Return the subgradients of h and g that their proxes imply, and the duals of iterative proxes."""
        duals = [pair for prox in self._proxes for pair in self._problem.get_inner_duals(prox)]
        parts = (self._splitting.simple, (z - x) / step), (self._g, g_dual)
        return duals + [(Term(function, Identity(x.shape)), dual) for function, dual in parts if function]

    def adapt_step_sizes(self, z: State, steps: int) -> State | None:
        is_step_too_large = self._has_automatic_step and self._gamma * self._smooth.nu > 1 + 1e-9
        if not (is_step_too_large or (self._balancer and self._balancer.is_due(steps))):
            return None
        old_step = self._gamma
        x = self._proxes[0](z[0], old_step)
        if self._balancer:
            sketches = compute_sketch(x), compute_sketch(z[0] - x) / old_step
            penalties = self._balancer.propose_penalties([1 / old_step], [sketches])
            if penalties is None:
                return None
            self._gamma = 1 / penalties[0]
        else:
            self._gamma = 1 / self._smooth.nu
        # The new state has the same x and the same subgradient (z − x)/γ.
        return (add_scaled(1 - self._gamma / old_step, x, self._gamma / old_step, z[0]),)

    @property
    def parameters(self) -> tuple[float, ...]:
        return (self._gamma,)

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        self._gamma = parameters[0] if self._balancer else self._gamma

    def get_metric_weights(self) -> list[float]:
        return [1 / self._gamma]

    def describe(self) -> list[str]:
        roles = zip((self._splitting.smooth, self._splitting.simple, self._g), ("gradient", "prox", "prox"))
        origin = "balanced from the iterates" if self._balancer else "1/ν" if self._has_automatic_step else "as given"
        return [
            f"Splitting: {'; '.join(f'{part!r} by its {role}' for part, role in roles if part)}.",
            f"Step: {self._gamma:.4g}, {origin}.",
            *(line for prox in self._proxes for line in prox.describe()),
        ]


def split_into_two_proxes(problem: Problem) -> tuple[Function | None, Function | None]:
    """Return (h, g): a maximal sum of terms with a direct prox, and the sum of the others, nonsmooth part first."""
    first, remaining = gather_proximable_terms([term for term in problem.terms if not term.function.has_grad])
    remaining += [term for term in problem.terms if term.function.has_grad]
    second = sum_functions(list(map(as_function, remaining)))
    if second is None or second.has_prox:
        return first, second
    first, remaining = gather_proximable_terms(problem.terms)
    second = sum_functions(list(map(as_function, remaining)))
    return (second, first) if first and first.has_grad and second and not second.has_grad else (first, second)


@dataclass(frozen=True)
class DouglasRachford(Scheme):
    """Douglas-Rachford splitting, for a sum g + h of two functions with proxes.

    x = prox_{γh}(z), z ← z + prox_{γg}(2x − z) − x. It converges for any γ > 0.

    Parameters
    ----------
    step : float, optional
        The step size γ > 0, in units of x² per unit of the objective. By default it is adapted to the iterates.

    References
    ----------
    P. L. Lions and B. Mercier, "Splitting algorithms for the sum of two nonlinear operators", SIAM J. Numer. Anal.
    16(6), 1979.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.5]) + rv.L1()
    >>> rv.solve(problem, method=rv.DouglasRachford(step=0.5), tol=1e-10).x.round(3)
    array([2., 0.])
    """

    name = "douglas-rachford"
    step: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        self.require_proxes(problem.terms)
        return ThreeOperatorIteration(self.name, problem, (None, *split_into_two_proxes(problem)), self.step)


@dataclass(frozen=True)
class PeacemanRachford(Scheme):
    """Peaceman-Rachford splitting, for a sum g + h of two functions with proxes.

    z ← (2prox_{γg} − I)(2prox_{γh} − I)z. This map is only nonexpansive, so the relaxation must be below 1; its
    default is 0.8.

    Parameters
    ----------
    step : float, optional
        The step size γ > 0, in units of x² per unit of the objective. By default it is adapted to the iterates.

    References
    ----------
    P. L. Lions and B. Mercier, "Splitting algorithms for the sum of two nonlinear operators", SIAM J. Numer. Anal.
    16(6), 1979.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.5]) + rv.L1()
    >>> rv.solve(problem, method=rv.PeacemanRachford(step=0.5), tol=1e-10).x.round(3)
    array([2., 0.])
    """

    name = "peaceman-rachford"
    step: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        self.require_proxes(problem.terms)
        return ThreeOperatorIteration(
            self.name, problem, (None, *split_into_two_proxes(problem)), self.step, update_scale=2.0
        )


@dataclass(frozen=True)
class DavisYin(Scheme):
    """Davis-Yin splitting, for ℓ + g + h, where ℓ has a ν-Lipschitz gradient and g and h have proxes.

    x = prox_{γh}(z), z ← z + prox_{γg}(2x − z − γ∇ℓ(x)) − x.

    Parameters
    ----------
    step : float, optional
        The step size γ, in (0, 2/ν). The default is 1/ν; without a smooth term it is adapted to the iterates.

    References
    ----------
    D. Davis and W. Yin, "A three-operator splitting scheme and its optimization applications", Set-Valued Var. Anal.
    25, 2017.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.5]) + rv.L1() + rv.L2Ball(1.5)
    >>> rv.solve(problem, method=rv.DavisYin(), tol=1e-10).x.round(3)
    array([1.5, 0. ])
    """

    name = "davis-yin"
    step: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        splitting = problem.splitting
        self.require_proxes(splitting.composite)
        remaining = sum_functions(list(map(as_function, splitting.composite)))
        return ThreeOperatorIteration(self.name, problem, (splitting.smooth, splitting.simple, remaining), self.step)
