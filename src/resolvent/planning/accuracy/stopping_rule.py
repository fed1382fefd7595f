"""The stopping rule of `solve`: its floor, and the calibration of its error estimate."""

import math

from resolvent.backend.arrays import Array, is_double, zeros
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.iteration import Iteration
from resolvent.fixedpoint.stopping import ObjectiveError, compute_relative_error
from resolvent.functions.function import Term
from resolvent.planning.variable_spec import VariableSpec
from resolvent.schemes.scheme import SMALL_PROBLEM_SIZE, Problem

_TINY_PROBLEM_SIZE = 300
_MAX_ROUNDING_ERROR_SCALE = 1e4
# For the ratio of the loss at the constant offset to the loss at zero: the value below which the data is constant to
# rounding error, and the least factor on the floor, which must stay above the cost of rounding the offset.
_DOUBLE_RATIOS = 1e-24, 1e-10
_SINGLE_RATIOS = 1e-13, 1e-6


def create_objective_rule(
    tol: float, spec: VariableSpec, problem: Problem, iteration: Iteration, is_convex: bool
) -> ObjectiveError:
    """Return the rule for running `iteration` on `problem`. `is_convex` also covers sums with nonconvex terms."""
    never_negative = all(term.function.never_negative for term in spec.terms)
    rule = ObjectiveError(tol, _compute_floor(spec, problem), *_select_calibration(problem, iteration), never_negative)
    rule.avoids_floor = is_convex
    rule.stops_on_single_precision_plateau = is_convex
    # In a large nonconvex problem some entries are always leaving a saddle point, yet the iterate is stationary.
    rule.treats_stall_as_unconverged = is_convex or problem.size <= SMALL_PROBLEM_SIZE
    if problem.constant_offset and not is_double(problem.x0):
        ratio = compute_relative_error(norm(problem.x0), problem.centred_start_norm)
        rule.rounding_error_scale = min(ratio, _MAX_ROUNDING_ERROR_SCALE)
    return rule


def _select_calibration(problem: Problem, iteration: Iteration) -> tuple[float, float]:
    """Return the margin and the caution of the error estimate. Extra steps on a small problem cost little."""
    if problem.size <= SMALL_PROBLEM_SIZE:
        return 4.0, 0.7 if problem.size <= _TINY_PROBLEM_SIZE else 0.15
    # On MRI the general margin would put FISTA's estimate at 10 to 100 times its true error.
    is_mri_fista = iteration.name == "fista" and any(term.operator.has_fast_normal for term in problem.terms)
    return 0.5 if is_mri_fista else 2.5, 0.0


def _compute_floor(spec: VariableSpec, problem: Problem) -> float:
    """Return the objective that counts as zero. A constant offset in the data does not raise it."""
    floor = spec.compute_objective_floor()
    if not floor:
        return 1e-10 * problem.start_value if problem.start_value < math.inf else 0.0
    if not problem.constant_offset or floor == math.inf:
        return floor
    zero = zeros(problem.x0.shape, problem.x0)
    at_zero = sum(_evaluate_term(term, zero) for term in problem.terms)
    at_offset = sum(_evaluate_term(term, zero + problem.constant_offset) for term in problem.terms)
    ratio = compute_relative_error(at_offset, at_zero)
    constant_ratio, min_ratio = _DOUBLE_RATIOS if is_double(spec.output_template) else _SINGLE_RATIOS
    return floor if ratio < constant_ratio else floor * min(max(ratio, min_ratio), 1.0)


def _evaluate_term(term: Term, x: Array) -> float:
    """Return the absolute value of a term that has data, and 0 for any other."""
    if term.function.is_constraint or not any(node.data for node in term.function.walk()):
        return 0.0
    return abs(term.function.evaluate_at_projection(term.operator(x))[0])
