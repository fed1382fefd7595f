"""An approximate model of running times, in seconds. Only the ratios of its results matter."""

import math

from resolvent.schemes.scheme import Problem

SECONDS_PER_TERM = 3e-5
"""Python's overhead for one term in one step."""
SECONDS_PER_ENTRY = 3e-10
"""One pass over one array entry."""
SECONDS_PER_OPERATION = 2e-11
"""One floating-point operation of a dense factorisation."""


def estimate_step_seconds(problem: Problem) -> float:
    """Return the time to apply every operator, its adjoint and every prox once."""
    entries = 0.0
    for function, operator in problem.terms:
        passes = 6 + max(node.prox_cost for node in function.walk())
        entries += passes * math.prod(operator.output_shape)
        entries += 2 * sum(node.cost_per_apply or 0 for node in operator.walk())
    return SECONDS_PER_TERM * len(problem.terms) + SECONDS_PER_ENTRY * entries
