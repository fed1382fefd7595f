"""Forward-backward-forward: Tseng's method, and its primal-dual form by Combettes and Pesquet."""

import math
from dataclasses import dataclass

from resolvent.backend.arrays import Array
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.forward_backward import validate_step
from resolvent.fixedpoint.iteration import Iteration, State, Step
from resolvent.functions.prox_solvers.splitting import sum_adjoints
from resolvent.schemes.forward_backward import build_two_term_splitting
from resolvent.schemes.primal_dual.base import PrimalDualIteration
from resolvent.schemes.scheme import Problem, Scheme

# The default step as a fraction of its limit. At the limit, the mode of largest curvature would not converge.
_STEP_FRACTION = 0.8


class _ForwardBackwardForward(PrimalDualIteration):
    """p = prox(z − γBz), Tz = p − γ(Bp − Bz), with B(x, v) = (∇ℓx + L*v, −Lx). The solution is read from p."""

    is_coupled = False

    def fit_primal_step(self) -> None:
        curvature = _STEP_FRACTION * self.nu + self.coupling_bound
        self.tau = _STEP_FRACTION**2 / (curvature or 1 / self.problem.estimate_default_step())

    def check_steps(self) -> None:
        bound = (self.nu + math.sqrt(self.nu**2 + 4 * sum(norm**2 for norm in self.norms))) / 2
        validate_step(self.tau, 1 / (bound or 1e-300), "step")

    def compute_averagedness(self) -> float:
        tau_nu = self.tau * self.nu
        return (1 + (tau_nu + math.sqrt(tau_nu**2 + 4 * self.tau * self.coupling_bound)) / 2) / 2

    def _compute_primal_direction(self, x: Array, duals: list[Array]) -> Array:
        return sum_adjoints(self.splitting.composite, duals, self.smooth.gradient(x))

    def step(self, z: State, assess: bool) -> Step:
        x, *duals = z
        direction = self._compute_primal_direction(x, duals)
        p = self.prox(add_scaled(1, x, -self.tau, direction), self.tau)
        subgradient_points, next_duals = self.update_duals(duals, x, assess)
        displacement = add_scaled(1, p, -1, x)
        blocks = zip(self.splitting.composite, next_duals, self.sigmas)
        next_state = (
            add_scaled(1, p, -self.tau, self._compute_primal_direction(p, next_duals) - direction),
            *(add_scaled(1, v, sigma, term.operator(displacement)) for term, v, sigma in blocks),
        )
        return self.finish_step(z, next_state, subgradient_points, assess, solution_state=(p, *next_duals))


@dataclass(frozen=True)
class Tseng(Scheme):
    """Tseng's forward-backward-forward method, for ℓ + g.

    p = prox_{γg}(x − γ∇ℓ(x)), x ← p − γ(∇ℓ(p) − ∇ℓ(x)), where ℓ has a ν-Lipschitz gradient on the entire space.

    Parameters
    ----------
    step : float, optional
        The step size γ, in (0, 1/ν). The default is 0.8/ν.

    References
    ----------
    P. Tseng, "A modified forward-backward splitting method for maximal monotone mappings", SIAM J. Control Optim.
    38(2), 2000.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.5]) + rv.L1()
    >>> rv.solve(problem, method=rv.Tseng(step=0.5), tol=1e-10).x.round(3)
    array([2., 0.])
    """

    name = "tseng"
    step: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        splitting = build_two_term_splitting(self, problem)
        return _ForwardBackwardForward(self, problem, splitting, self.step, self.step)


@dataclass(frozen=True)
class CombettesPesquet(Scheme):
    """The primal-dual forward-backward-forward method, for ℓ + g + h∘L.

    It is Tseng's method on the pair (x, v), with the monotone operator ``(∇ℓ(x) + L*v, −Lx)``. ℓ has a ν-Lipschitz
    gradient, and g and h have proxes.

    Parameters
    ----------
    step : float, optional
        The step size γ of both x and v, in (0, 2/(ν + √(ν² + 4‖L‖²))). By default x and v have separate step sizes,
        which are adapted to the iterates.

    References
    ----------
    P. L. Combettes and J.-C. Pesquet, "Primal-dual splitting algorithm for solving inclusions with mixtures of
    composite, Lipschitzian, and parallel-sum type monotone operators", Set-Valued Var. Anal. 20, 2012.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.0]) + rv.TV()
    >>> rv.solve(problem, method=rv.CombettesPesquet(), tol=1e-10).x.round(3)
    array([2., 1.])
    """

    name = "combettes-pesquet"
    step: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        return _ForwardBackwardForward(self, problem, problem.splitting, self.step, self.step)
