"""Forward-backward on the dual problem."""

from dataclasses import dataclass

from resolvent.fixedpoint.iteration import Iteration
from resolvent.functions.prox_solvers.dual_iteration import DualIteration, find_strongly_convex_splitting
from resolvent.schemes.scheme import Problem, Scheme


@dataclass(frozen=True)
class DualForwardBackward(Scheme):
    """Forward-backward on the dual of ½‖x − y‖² + g(x) + h(Lx), where g and h have proxes.

    ``x = prox_g(y − L*v)``, ``v ← prox_{γh*}(v + γLx)``. The sum must contain a `SquaredL2` of the unknown itself.

    Parameters
    ----------
    step : float, optional
        The dual step size γ, in (0, 2/‖L‖²). By default it is derived from ‖L‖, and the iteration uses inertia.

    References
    ----------
    P. L. Combettes, Đ. Dũng and B. C. Vũ, "Dualization of signal recovery problems", Set-Valued Var. Anal. 18, 2010.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.0]) + rv.TV()
    >>> rv.solve(problem, method=rv.DualForwardBackward(), tol=1e-10).x.round(3)
    array([2., 1.])
    """

    name = "dual-forward-backward"
    step: float | None = None

    def create_iteration(self, problem: Problem) -> Iteration:
        self.require_proxes(problem.terms)
        splitting = find_strongly_convex_splitting(problem.terms, problem.x0)
        if splitting is None:
            raise self.build_unsuitable_error(
                "this sum", "it needs a SquaredL2 of the unknown itself, with positive weights"
            )
        iteration = DualIteration(splitting, problem.objective, problem.x0, self.step)
        iteration.preferred_acceleration = "none" if self.step else "inertia"
        return iteration
