"""The objective of a float32 solution, evaluated in float64."""

from dataclasses import replace

from resolvent.backend.arrays import cast, detach_array, get_epsilon, is_double
from resolvent.backend.autograd import disable_gradients
from resolvent.fixedpoint.iteration import Assessment
from resolvent.operators.diagonal import Identity
from resolvent.operators.filters.gradient import Gradient
from resolvent.schemes.scheme import SMALL_PROBLEM_SIZE, Problem


def reassess_in_double(problem: Problem, assessment: Assessment) -> Assessment:
    """Return `assessment` with the float64 objective of x rounded to float32, which is the point that is returned.

    The change of the objective adds to the estimated error: it is either the cost of rounding x, or the error with
    which a float32 run evaluated its objective.
    """
    if assessment.objective is None or not (is_double(assessment.x) or _has_inexact_objective(problem)):
        return assessment
    single = cast(detach_array(assessment.x), double=False)
    with disable_gradients():
        rounded = problem.objective.assess(cast(single, double=True))
    change = abs((rounded.objective or 0.0) - assessment.objective)
    # Rounding may move x off a constraint by a few units in the last place.
    is_infeasible = rounded.infeasibility > 10 * get_epsilon(single)
    return replace(
        assessment,
        objective=rounded.objective,
        slack=assessment.slack + change,
        infeasibility=rounded.infeasibility if is_infeasible else assessment.infeasibility,
    )


def _has_inexact_objective(problem: Problem) -> bool:
    """Return whether float32 may lose digits of the objective. Differences and entrywise functions lose none."""
    is_entrywise = all(isinstance(term.operator, Identity | Gradient) for term in problem.terms)
    return problem.size <= SMALL_PROBLEM_SIZE or not is_entrywise
