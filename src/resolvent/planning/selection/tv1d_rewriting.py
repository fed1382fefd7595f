"""The two forms of one-dimensional total variation: a direct prox, or a norm of differences."""

import numpy as np

from resolvent.certificates.conjugates import expand_signal_variation
from resolvent.functions.function import Term
from resolvent.functions.penalties.tv1d import TV1D
from resolvent.operators.diagonal import Identity
from resolvent.operators.filters.gradient import Gradient
from resolvent.schemes.scheme import Problem


def use_direct_tv1d(problem: Problem) -> Problem:
    """Return the problem with the total variation of a real NumPy vector as `TV1D`, whose prox is direct."""
    x0 = problem.x0
    if not isinstance(x0, np.ndarray) or x0.ndim != 1 or x0.dtype.kind != "f":
        return problem

    def rewrite_term(term: Term) -> Term:
        function, operator = term
        if not isinstance(operator, Gradient) or operator.periodic:
            return term
        groups = function.get_group_norm(2)
        if groups is None or groups.axes > 1:
            return term
        return Term(groups.weight / operator.spacing[0] * TV1D(), Identity(x0.shape))

    return Problem(list(map(rewrite_term, problem.terms)), x0)


def use_tv1d_differences(problem: Problem) -> Problem:
    """Return the problem with each `TV1D` as a norm of differences, since its direct prox is a sequential loop."""
    terms = expand_signal_variation(problem.terms)
    return problem if terms == list(problem.terms) else Problem(terms, problem.x0)
