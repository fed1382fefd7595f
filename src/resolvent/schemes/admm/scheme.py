"""The alternating direction method of multipliers."""

from dataclasses import dataclass

from resolvent.fixedpoint.iteration import Iteration
from resolvent.schemes.admm.formulation import (
    build_factorised_formulation,
    build_iterative_formulation,
    build_spectral_formulation,
)
from resolvent.schemes.admm.iteration import ADMMIteration
from resolvent.schemes.admm.nonconvex import NonconvexADMMIteration
from resolvent.schemes.scheme import Problem, Scheme


@dataclass(frozen=True)
class ADMM(Scheme):
    """The alternating direction method of multipliers, for g + Σ hᵢ∘Lᵢ, where g is quadratic and each hᵢ has a prox.

    y = prox_{h/γ}(s), x = argmin g + (γ/2)‖L· − (2y − s)‖², s ← s + Lx − y. On a convex sum it converges for any
    γ > 0. The x-step is solved exactly, by Fourier or cosine transforms or by a Cholesky factorisation. It is
    linearised for tomographic projectors and MRI operators.

    Parameters
    ----------
    penalty : float, optional
        The penalty γ > 0 of every term, in units of the objective per unit of (Lx)². By default each term has a
        separate penalty, which is adapted to the iterates.

    References
    ----------
    S. Boyd, N. Parikh, E. Chu, B. Peleato and J. Eckstein, "Distributed optimization and statistical learning via the
    alternating direction method of multipliers", Found. Trends Mach. Learn. 3(1), 2011.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.0]) + rv.TV()
    >>> rv.solve(problem, method=rv.ADMM(penalty=2.0), tol=1e-10).x.round(3)
    array([2., 1.])
    """

    name = "admm"
    penalty: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        self.require_proxes(problem.terms)
        formulation = build_spectral_formulation(problem) or build_factorised_formulation(problem)
        if not problem.is_convex:
            return NonconvexADMMIteration(problem, formulation or build_iterative_formulation(problem), self.penalty)
        if formulation is None:
            operators = ", ".join(sorted({repr(term.operator) for term in problem.terms if not term.is_direct}))
            raise self.build_unsuitable_error(
                operators, "no transform or small factorisation gives an exact x-step", "condat-vu"
            )
        return ADMMIteration(problem, formulation, self.penalty)
