"""Special cases of forward-backward: gradient descent and the proximal point method."""

from dataclasses import dataclass

from resolvent.functions.calculus.sums import sum_functions
from resolvent.functions.prox_solvers.splitting import Splitting, as_function
from resolvent.schemes.forward_backward import ForwardBackward
from resolvent.schemes.scheme import Problem


@dataclass(frozen=True)
class GradientDescent(ForwardBackward):
    """Gradient descent, for a sum ℓ of differentiable terms with a ν-Lipschitz gradient.

    x ← x − γ∇ℓ(x).

    Parameters
    ----------
    step : float, optional
        The step size γ, in (0, 2/ν), or in (0, 1/ν) if the sum is not convex. The default is 1/ν, or 0.99/ν if the sum
        is not convex. If ν is unknown, γ is adapted by backtracking.

    References
    ----------
    H. H. Bauschke and P. L. Combettes, "Convex Analysis and Monotone Operator Theory in Hilbert Spaces", second
    edition, Springer, 2017.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 1.0]) + rv.SquaredL2()
    >>> rv.solve(problem, method=rv.GradientDescent(), tol=1e-10).x.round(3)
    array([1.5, 0.5])
    """

    name = "gradient"

    def _build_splitting(self, problem: Problem) -> Splitting:
        for term in problem.terms:
            if not term.function.has_grad:
                raise self.build_unsuitable_error(repr(term), "it is not differentiable", "forward-backward")
        return Splitting(sum_functions(list(map(as_function, problem.terms))), None)


@dataclass(frozen=True)
class ProximalPoint(ForwardBackward):
    """The proximal point method, which treats the entire sum as one function g.

    x ← prox_{γg}(x). The prox is computed iteratively if it has no direct form.

    Parameters
    ----------
    step : float, optional
        The step size γ > 0. By default it is estimated from the initial point and its objective value.

    References
    ----------
    R. T. Rockafellar, "Monotone operators and the proximal point algorithm", SIAM J. Control Optim. 14(5), 1976.

    Examples
    --------
    >>> import resolvent as rv
    >>> problem = rv.SquaredL2([3.0, 0.5]) + rv.L1()
    >>> rv.solve(problem, method=rv.ProximalPoint(step=2.0), tol=1e-10).x.round(3)
    array([2., 0.])
    """

    name = "proximal-point"

    def _build_splitting(self, problem: Problem) -> Splitting:
        self.require_proxes(problem.terms)
        return Splitting(None, sum_functions(list(map(as_function, problem.terms))))
