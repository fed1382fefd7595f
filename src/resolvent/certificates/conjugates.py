"""The values and domains of the terms' conjugates."""

from collections.abc import Sequence

from resolvent.backend.arrays import Array, compute_squared_modulus, get_namespace, zeros
from resolvent.functions.calculus.composition import Composed
from resolvent.functions.calculus.scaling import split_weight
from resolvent.functions.function import Function, Term
from resolvent.functions.penalties.norms import L1
from resolvent.functions.penalties.tv1d import TV1D
from resolvent.operators.filters.gradient import Gradient

# The prox at 0 with this step gives a subgradient at 0, to about half of the digits.
_SUBGRADIENT_STEP = 1e-8


def project_dual(function: Function, dual: Array) -> Array:
    """Return the point of the closed domain of the conjugate of `function` that is nearest to `dual`."""
    projected = function._project_onto_conjugate_domain(dual)
    return dual if projected is None else projected


def evaluate_conjugate(function: Function, dual: Array) -> float:
    """Return the conjugate of `function` at a `dual` in its domain. Raise TypeError if there is no formula."""
    weight, inner = split_weight(function)
    if not (weight and isinstance(inner, Composed) and inner.separable and inner.operator.diagonal):
        return float(function._evaluate_conjugate(dual))
    # For f(d·x), the conjugate is the minimum of f*(u) subject to conj(d)·u = v. Where d is zero, any u in the
    # domain of f* gives an upper bound, which is exact if u is a subgradient of f at 0.
    xp, diagonal = get_namespace(dual), inner.operator.diagonal.to_match(dual) + zeros(dual.shape, dual)
    is_masked = diagonal == 0
    outer_dual = dual / weight * diagonal / (compute_squared_modulus(diagonal) + is_masked)
    if inner.function.has_grad and inner.function.nearest(outer_dual) is None:
        subgradient = inner.function._grad(0 * outer_dual)
    else:
        subgradient = inner.function._prox(0 * outer_dual, _SUBGRADIENT_STEP) / -_SUBGRADIENT_STEP
    outer_dual = xp.where(is_masked, project_dual(inner.function, subgradient), outer_dual)
    return weight * evaluate_conjugate(inner.function, outer_dual)


def has_conjugate_formula(term: Term, like: Array) -> bool:
    """Return whether `evaluate_conjugate` accepts the function of `term`, for unknowns of the kind of `like`."""
    try:
        evaluate_conjugate(term.function, project_dual(term.function, term.operator(zeros(like.shape, like))))
    except TypeError:
        return False
    return True


def expand_signal_variation(terms: Sequence[Term]) -> list[Term]:
    """Return `terms` with each `TV1D` written as an l1 norm of differences."""
    expanded = []
    for term in terms:
        weight, function = split_weight(term.function)
        if isinstance(function, TV1D):
            gradient = Gradient(term.operator.output_shape)
            term = Term(weight * L1(), gradient if term.is_direct else gradient @ term.operator)
        expanded.append(term)
    return expanded
