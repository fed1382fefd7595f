"""Selection of a method for a nonconvex objective."""

from resolvent.fixedpoint.iteration import Iteration
from resolvent.schemes.admm.scheme import ADMM
from resolvent.schemes.forward_backward import FISTA, ForwardBackward
from resolvent.schemes.gradient import ProximalPoint
from resolvent.schemes.scheme import Problem, Scheme


def plan_nonconvex(problem: Problem, scheme: Scheme | None) -> tuple[Iteration, str]:
    """Return the iteration of `scheme`, or of an automatically selected scheme if it is None, and the reason."""
    if scheme is not None:
        if not isinstance(scheme, ForwardBackward | ADMM) or isinstance(scheme, ProximalPoint):
            nonconvex_term = next(term for term in problem.terms if not term.function.convex)
            raise scheme.build_unsuitable_error(repr(nonconvex_term), "it is not convex")
        return scheme.create_iteration(problem), "as asked"
    if not problem.splitting.composite or not all(term.function.has_prox for term in problem.terms):
        return FISTA().create_iteration(problem), "because the sum is a smooth part plus a prox, and is not convex"
    return ADMM().create_iteration(problem), "because the sum is not convex, and each term has an exact prox"
