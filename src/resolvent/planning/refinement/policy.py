"""When the interior-point method is affordable, and when a first-order error estimate cannot be trusted."""

import math

import numpy as np

from resolvent.backend.arrays import is_complex
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import Matrix, as_dense
from resolvent.planning.accuracy.equilibration import MAX_NORM_RATIO, find_equilibration
from resolvent.planning.refinement.newton_system import factorise_gram
from resolvent.planning.selection.cost_model import SECONDS_PER_ENTRY, SECONDS_PER_OPERATION
from resolvent.schemes.scheme import Problem

MAX_UNKNOWNS = 2000
MAX_MATRIX_ENTRIES = 20_000_000
# Up to this many unknowns a problem counts as small: it needs no matrix, and may be certified by default.
SMALL_SIZE = 300
# The reciprocal condition number of a Gram matrix below which slow directions can hide from the error estimate.
_MIN_GRAM_RCOND = 1e-6
_OVERHEAD_SECONDS_PER_STEP = 4e-4
_PASSES_PER_STEP = 40


def estimate_refinement_seconds(problem: Problem) -> float | None:
    """Return the modelled time of the interior-point method, or None if the problem is too large for it."""
    factor = 2 if is_complex(problem.x0) else 1
    column_count = factor * problem.size
    row_count = factor * sum(math.prod(term.operator.output_shape) for term in problem.terms)
    if column_count > MAX_UNKNOWNS or row_count * column_count > MAX_MATRIX_ENTRIES:
        return None
    operations = 2 * row_count * column_count**2
    entries = _PASSES_PER_STEP * row_count * column_count
    step_seconds = _OVERHEAD_SECONDS_PER_STEP + SECONDS_PER_OPERATION * operations + SECONDS_PER_ENTRY * entries
    # From about 12 steps for a thousand matrix entries to 30 for a million.
    step_count = 12 + 6 * math.log10(max(row_count * column_count / 1000, 1.0))
    return step_count * step_seconds


def is_estimate_unreliable(problem: Problem) -> bool:
    """Return whether the problem may have directions along which a first-order method moves too slowly to be seen.

    These come from a linear term, from unknowns or constraints in very different units, and from ill-conditioned
    matrices.
    """
    if not all(term.function.never_negative for term in problem.terms) or find_equilibration(problem) is not None:
        return True
    for function, operator in problem.terms:
        for root in operator, *(inner for node in function.walk() for inner in node.operators):
            if any(map(_is_ill_conditioned, root.walk())):
                return True
    return False


def _is_ill_conditioned(operator: LinearOperator) -> bool:
    if operator.diagonal is not None:
        moduli = abs(operator.diagonal.host)
        return bool(((moduli > 0) & (MAX_NORM_RATIO * moduli < moduli.max())).any())
    if not isinstance(operator, Matrix):
        return False
    row_count, column_count = operator.entries.shape
    gram = np.asarray(as_dense(operator.gram if row_count >= column_count else operator.outer))
    # The estimate is for the 1-norm, which exceeds the 2-norm condition number by up to the size of the matrix.
    return factorise_gram(gram)[1] ** 2 * len(gram) < _MIN_GRAM_RCOND
