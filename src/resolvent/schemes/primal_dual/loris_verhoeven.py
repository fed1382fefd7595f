"""The primal-dual method of Loris and Verhoeven."""

from dataclasses import dataclass

from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.forward_backward import validate_step
from resolvent.fixedpoint.iteration import Iteration, State, Step
from resolvent.functions.function import Term
from resolvent.functions.prox_solvers.splitting import Splitting, sum_adjoints, take_primal_step
from resolvent.operators.diagonal import Identity
from resolvent.schemes.primal_dual.base import PrimalDualIteration
from resolvent.schemes.scheme import Problem, Scheme


class _LorisVerhoevenIteration(PrimalDualIteration):
    def fit_primal_step(self) -> None:
        self.tau = 1 / (max(1.01 * self.coupling_bound, self.nu) or 1 / self.problem.estimate_default_step())

    def get_max_coupling(self) -> float:
        return 1 / self.tau

    def check_steps(self) -> None:
        validate_step(
            self.tau, 1 / (max(self.coupling_bound, self.nu / 2) or 1e-300), "with this dual step, primal_step"
        )

    def compute_averagedness(self) -> float:
        return 1 / (2 - (float(self.nu > 0) if self.balancer else self.tau * self.nu) / 2)

    def step(self, z: State, assess: bool) -> Step:
        x, *duals = z
        terms = self.splitting.composite
        w = add_scaled(1, x, -self.tau, self.smooth.gradient(x))
        subgradient_points, duals = self.update_duals(duals, take_primal_step(w, self.tau, terms, duals), assess)
        return self.finish_step(z, (take_primal_step(w, self.tau, terms, duals), *duals), subgradient_points, assess)

    def apply_metric(self, z: State) -> State:
        x, *duals = z
        terms = self.splitting.composite
        adjoint_sum = sum_adjoints(terms, duals)
        return (
            x / self.tau,
            *(v / s - self.tau * term.operator(adjoint_sum) for term, v, s in zip(terms, duals, self.sigmas)),
        )


@dataclass(frozen=True)
class LorisVerhoeven(Scheme):
    """The primal-dual method of Loris and Verhoeven, for ℓ + h∘L.

    ``w = x − τ∇ℓ(x)``, ``v⁺ = prox_{σh*}(v + σL(w − τL*v))``, ``x⁺ = w − τL*v⁺``. ℓ has a ν-Lipschitz gradient. Every
    other term has a dual variable, including a term without an operator.

    Parameters
    ----------
    primal_step : float, optional
        The primal step size τ. The steps must satisfy τ < 2/ν and τσ‖L‖² < 1.
    dual_step : float, optional
        The dual step size σ. If only one step size is set, the other is derived from it. If neither is set, both are
        adapted to the iterates.

    References
    ----------
    I. Loris and C. Verhoeven, "On a generalization of the iterative soft-thresholding algorithm for the case of
    non-separable penalty", Inverse Problems 27(12), 2011.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.0]) + rv.TV()
    >>> rv.solve(problem, method=rv.LorisVerhoeven(), tol=1e-10).x.round(3)
    array([2., 1.])
    """

    name = "loris-verhoeven"
    primal_step: float | None = None
    dual_step: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        original = problem.splitting
        direct_terms = [Term(original.simple, Identity(problem.x0.shape))] if original.simple else []
        splitting = Splitting(original.smooth, None, [*original.composite, *direct_terms])
        return _LorisVerhoevenIteration(self, problem, splitting, self.primal_step, self.dual_step)
