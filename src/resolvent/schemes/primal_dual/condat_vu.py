"""The primal-dual method of Condat and Vũ."""

from dataclasses import dataclass

from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.forward_backward import validate_step
from resolvent.fixedpoint.iteration import Iteration, State, Step
from resolvent.functions.prox_solvers.splitting import sum_adjoints, take_primal_step
from resolvent.schemes.primal_dual.base import PrimalDualIteration
from resolvent.schemes.scheme import Problem, Scheme


class CondatVuIteration(PrimalDualIteration):
    """The iteration of `CondatVu`, and of `ChambollePock` if the splitting has no smooth part."""

    def fit_primal_step(self) -> None:
        self.tau = 1 / (1.01 * self.coupling_bound + self.nu or 1 / self.problem.estimate_default_step())

    def check_steps(self) -> None:
        validate_step(self.tau, 1 / (self.coupling_bound + self.nu / 2 or 1e-300), "with this dual step, primal_step")

    def compute_averagedness(self) -> float:
        margin = self.nu if self.balancer else 1 / self.tau - self.coupling_bound
        return 1 / (2 - self.nu / (2 * margin)) if self.nu else 0.5

    def step(self, z: State, assess: bool) -> Step:
        x, *duals = z
        splitting = self.splitting
        gradient = self.smooth.gradient(x) if splitting.smooth else None
        next_x = self.prox(take_primal_step(x, self.tau, splitting.composite, duals, gradient), self.tau)
        subgradient_points, duals = self.update_duals(duals, add_scaled(2, next_x, -1, x), assess)
        return self.finish_step(z, (next_x, *duals), subgradient_points, assess)

    def apply_metric(self, z: State) -> State:
        x, *duals = z
        terms = self.splitting.composite
        return (
            -sum_adjoints(terms, duals, -x / self.tau),
            *(dual / sigma - term.operator(x) for term, dual, sigma in zip(terms, duals, self.sigmas)),
        )


@dataclass(frozen=True)
class CondatVu(Scheme):
    """The primal-dual method of Condat and Vũ, for ℓ + g + h∘L.

    ``x⁺ = prox_{τg}(x − τ(∇ℓ(x) + L*v))``, ``v⁺ = prox_{σh*}(v + σL(2x⁺ − x))``. ℓ has a ν-Lipschitz gradient, and g
    and h have proxes.

    Parameters
    ----------
    primal_step : float, optional
        The primal step size τ. The steps must satisfy 1/τ − σ‖L‖² > ν/2.
    dual_step : float, optional
        The dual step size σ. If only one step size is set, the other is derived from it. If neither is set, both are
        adapted to the iterates.

    References
    ----------
    L. Condat, "A primal-dual splitting method for convex optimization involving Lipschitzian, proximable and linear
    composite terms", J. Optim. Theory Appl. 158, 2013.

    B. C. Vũ, "A splitting algorithm for dual monotone inclusions involving cocoercive operators", Adv. Comput. Math.
    38, 2013.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.0]) + rv.TV()
    >>> rv.solve(problem, method=rv.CondatVu(), tol=1e-10).x.round(3)
    array([2., 1.])
    """

    name = "condat-vu"
    primal_step: float | None = None
    dual_step: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        return CondatVuIteration(self, problem, problem.splitting, self.primal_step, self.dual_step)
