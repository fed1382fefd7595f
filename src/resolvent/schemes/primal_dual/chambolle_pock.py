"""The primal-dual method of Chambolle and Pock, accelerated under strong convexity."""

from dataclasses import dataclass

from resolvent.fixedpoint.iteration import Iteration
from resolvent.functions.prox_solvers.accelerated_iteration import AcceleratedIteration
from resolvent.functions.prox_solvers.dual_iteration import find_strongly_convex_splitting
from resolvent.functions.prox_solvers.splitting import Splitting, gather_proximable_terms
from resolvent.schemes.primal_dual.condat_vu import CondatVuIteration
from resolvent.schemes.scheme import Problem, Scheme


@dataclass(frozen=True)
class ChambollePock(Scheme):
    """The primal-dual method of Chambolle and Pock (PDHG), for g + h∘L, where g and h have proxes.

    ``x⁺ = prox_{τg}(x − τL*v)``, ``v⁺ = prox_{σh*}(v + σL(2x⁺ − x))``. It is `CondatVu` with every term used through
    its prox.

    Parameters
    ----------
    primal_step : float, optional
        The primal step size τ. The steps must satisfy τσ‖L‖² < 1.
    dual_step : float, optional
        The dual step size σ. If only one step size is set, the other is derived from it. If neither is set, both are
        adapted to the iterates.
    accelerate : bool, default True
        Use the accelerated variant if no step size is set and the sum contains a `SquaredL2` of the unknown itself.

    References
    ----------
    A. Chambolle and T. Pock, "A first-order primal-dual algorithm for convex problems with applications to imaging",
    J. Math. Imaging Vis. 40(1), 2011.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.0]) + rv.TV()
    >>> rv.solve(problem, method=rv.ChambollePock(0.5, 0.4), tol=1e-10).x.round(3)
    array([2., 1.])
    """

    name = "chambolle-pock"
    primal_step: float | None = None
    dual_step: float | None = None
    accelerate: bool = True

    def create_iteration(self, problem: Problem) -> Iteration:
        self.require_proxes(problem.terms)
        if self.accelerate and self.primal_step is None and self.dual_step is None:
            splitting = find_strongly_convex_splitting(problem.terms, problem.x0)
            if splitting and splitting.composite:
                return AcceleratedIteration(splitting, problem.objective, problem.x0)
        splitting = Splitting(None, *gather_proximable_terms(problem.terms))
        return CondatVuIteration(self, problem, splitting, self.primal_step, self.dual_step)
