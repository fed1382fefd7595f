"""Recognition of a sum of terms as a regression on a matrix with a block penalty."""

from collections.abc import Sequence

import numpy as np

from resolvent.backend.arrays import Array, is_complex
from resolvent.functions.calculus.scaling import split_weight
from resolvent.functions.function import Function, Term
from resolvent.functions.losses.classical import Logistic
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.functions.penalties.group_norms import GroupL2
from resolvent.functions.penalties.norms import L1, L21
from resolvent.schemes.scheme import Problem
from resolvent.schemes.working_set.blocks import BlockPenalty
from resolvent.schemes.working_set.datafits import Datafit, LogisticDatafit, QuadraticDatafit
from resolvent.schemes.working_set.design import get_design
from resolvent.schemes.working_set.iteration import WorkingSetIteration


def create_working_set_iteration(problem: Problem, needs_l1: bool = False) -> WorkingSetIteration | None:
    """Return the iteration for a squared or logistic loss of a real matrix plus a block penalty, otherwise None.

    With `needs_l1`, the penalty must also include a norm with a positive weight.
    """
    x0 = problem.x0
    losses = [term for term in problem.terms if not term.is_direct]
    if not isinstance(x0, np.ndarray) or is_complex(x0) or len(losses) != 1:
        return None
    penalty = _match_penalty([term.function for term in problem.terms if term.is_direct], x0)
    if penalty is None or (needs_l1 and not penalty.l1.any()):
        return None
    datafit = _match_datafit(losses[0])
    if datafit is None:
        return None
    # An x0 without zeros has no information about the support, and would put every column in the working set.
    initial_coefs = np.zeros(x0.shape) if x0.all() else np.array(x0, float, order="C")
    return WorkingSetIteration(datafit, penalty, 1.0, initial_coefs)


def _match_datafit(term: Term) -> Datafit | None:
    weight, loss = split_weight(term.function)
    if not isinstance(loss, SquaredL2 | Logistic) or loss.basis != "proved":
        return None
    shape = term.operator.output_shape
    if len(shape) > 1 and (loss.weights.shape or isinstance(loss, Logistic)):
        return None
    if (design := get_design(term.operator)) is None:
        return None
    sample_weights = np.full(shape[0], weight) * loss.weights.host
    if not sample_weights.any():
        return None
    if isinstance(loss, Logistic):
        return LogisticDatafit(design, np.full(shape, loss.labels.host, float), sample_weights, has_intercept=False)
    y = np.broadcast_to(loss.y.host, shape).reshape(shape[0], -1).T
    return QuadraticDatafit(design, np.array(y, float, order="C"), sample_weights, has_intercept=False)


def _match_penalty(functions: Sequence[Function], x0: np.ndarray) -> BlockPenalty | None:
    """Combine at most one norm, any ridge terms and the constraint x ≥ 0; return None for any other function."""
    l1: Array = 0.0
    l2: Array = 0.0
    positive = False
    norm_count = 0
    labels = None
    for function in functions:
        form = function.get_pointwise_form(x0)
        if form and not np.any(form.center) and form.upper is None and not np.any(form.lower):
            l2 = l2 + form.curvature
            positive = positive or form.lower is not None
            continue
        norm_count += 1
        weight, norm = split_weight(function)
        if type(norm) is L1 and norm.y.is_zero and x0.ndim == 1:
            l1 = weight * norm.weights.host.astype(float)
        elif type(norm) is GroupL2 and x0.ndim == 1:
            l1 = weight * norm.weights.host.astype(float)
            labels = norm.index
        elif type(norm) is L21 and x0.ndim == 2 and norm.axis in (1, -1):
            l1 = weight
        else:
            return None
    has_ridge_within_blocks = np.ndim(l2) and (labels is not None or x0.ndim > 1)
    if norm_count > 1 or not (norm_count or positive) or has_ridge_within_blocks:
        return None
    return BlockPenalty.create(l1, l2, positive, labels)
