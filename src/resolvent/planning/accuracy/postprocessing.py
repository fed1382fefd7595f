"""Exact zeros and domains for a solution, whichever term's prox the method returned it from."""

import math
from collections.abc import Sequence
from dataclasses import replace

from resolvent.backend.arrays import Array, max_abs
from resolvent.fixedpoint.iteration import Assessment
from resolvent.functions.function import Function, Term
from resolvent.functions.prox_solvers.splitting import as_function
from resolvent.operators.diagonal import Identity
from resolvent.operators.selection import Selection
from resolvent.schemes.scheme import Problem

# Prox steps at which zeros are sought, as multiples of max|x| / max|v| for the dual variable v.
_RELATIVE_STEPS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-6)
_MAX_PROJECTION_ROUNDS = 30
# A certified point keeps its gap after a move that violates the constraints by at most this much.
_ROUNDING_INFEASIBILITY = 1e-11


def restore_structure(problem: Problem, assessment: Assessment, tol: float) -> Assessment:
    """Return `assessment` for a nearby point that has the zeros of the sparse terms and lies in their domains.

    A splitting method returns the output of one term's prox, and only approaches the structure of the others. Zeros
    are set only if they raise the objective by at most a tenth of `tol`. Domains are always enforced, so the caller
    must test the accuracy again.
    """
    domains = [as_function(term) for term in problem.terms if _acts_on_entries(term)]
    # Clipping comes last, because it is exact and keeps zeros.
    domains.sort(key=lambda function: function.separable)
    best = _move_to_point(problem, assessment, _project_onto_domains(domains, assessment.x))
    mask = None
    for term, dual in assessment.get_duals() if assessment.get_duals else ():
        # A scheme may report terms on a padded domain, which have other shapes.
        is_entrywise = _acts_on_entries(term) and term.operator.input_shape == tuple(best.x.shape)
        if not is_entrywise or term.function.has_grad or not term.function.has_prox:
            continue
        unit_step = max_abs(term.operator(best.x)) / (max_abs(dual) or math.inf)
        for step in (relative * unit_step for relative in _RELATIVE_STEPS if unit_step):
            is_zero = _find_zeros(term, best.x, dual, step)
            if not (is_zero & (best.x != 0)).any():
                break
            joint_mask = ~is_zero if mask is None else mask & ~is_zero
            candidate = _move_to_point(problem, best, _project_onto_domains(domains, best.x * joint_mask, joint_mask))
            if _is_acceptable(candidate, best, tol):
                best, mask = candidate, joint_mask
                break
    return best


def has_several_structured_terms(terms: Sequence[Term]) -> bool:
    """Return whether more than one term competes for the prox from which a method returns its solution."""
    is_structured = [_acts_on_entries(term) and not term.function.strong_convexity for term in terms]
    return sum(is_structured) > 1


def _acts_on_entries(term: Term) -> bool:
    return isinstance(term.operator, Identity | Selection)


def _find_zeros(term: Term, x: Array, dual: Array, step: float) -> Array:
    """Return the mask of the entries of x that the term's prox sets to zero. A solution is fixed by this prox."""
    output = term.operator(x)
    prox = term.function._prox(output + step * dual, step)
    return abs(term.operator.adjoint(0 * output + (prox == 0))) > 0


def _project_onto_domains(domains: Sequence[Function], x: Array, mask: Array = None) -> Array:
    """Return x after alternating projections onto the domains, with the entries outside `mask` kept at zero."""
    for _ in range(_MAX_PROJECTION_ROUNDS):
        previous = x
        for function in domains:
            projection = function.nearest(x)
            if projection is not None and (projection != x).any():
                x = projection if mask is None or function.separable else projection * mask
        if x is previous or max_abs(x - previous) <= 1e-15 * max_abs(x):
            break
    return x


def _move_to_point(problem: Problem, assessment: Assessment, x: Array) -> Assessment:
    """Return `assessment` for the point `x`; an increase of the objective adds to the estimated error."""
    if x is assessment.x:
        return assessment
    moved = problem.objective.assess(x)
    if assessment.lower is not None and not assessment.infeasibility and moved.infeasibility <= _ROUNDING_INFEASIBILITY:
        moved.infeasibility = 0.0
    increase = max((moved.objective or 0.0) - (assessment.objective or 0.0), 0.0)
    return replace(
        assessment, x=x, objective=moved.objective, infeasibility=moved.infeasibility, slack=assessment.slack + increase
    )


def _is_acceptable(candidate: Assessment, reference: Assessment, tol: float) -> bool:
    objective = reference.objective or 0.0
    # A gap holds only for a feasible point, so a certified solution must stay feasible.
    is_certified = reference.lower is not None and not reference.infeasibility
    max_infeasibility = 0.0 if is_certified else max(reference.infeasibility, tol)
    is_low = (candidate.objective or 0.0) <= objective + 0.1 * tol * abs(objective)
    return is_low and candidate.infeasibility <= max_infeasibility
