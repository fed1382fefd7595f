"""One approximate dual variable per term, from the dual variables that a scheme reports."""

from collections.abc import Iterator, Sequence

from resolvent.backend.arrays import Array, cast, copy, detach_array, is_complex, zeros
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.vectors import add_scaled, norm
from resolvent.fixedpoint.iteration import Assessment
from resolvent.functions.calculus.composition import Composed
from resolvent.functions.calculus.restriction import Restricted
from resolvent.functions.calculus.sums import Sum
from resolvent.functions.function import Function, Term
from resolvent.functions.penalties.tv1d import TV1D
from resolvent.functions.prox_solvers.splitting import sum_adjoints
from resolvent.operators.filters.gradient import Gradient

_MAX_SWEEPS = 30
_SWEEP_TOL = 1e-10


def to_double(x: Array) -> Array:
    """Return `x` in double precision, detached from autograd. The result may share the memory of `x`."""
    return cast(detach_array(x), double=True)


def estimate_duals(terms: Sequence[Term], assessment: Assessment) -> list[Array]:
    """Return, for each term fᵢ∘Lᵢ, an approximate subgradient vᵢ of fᵢ at Lᵢx, in double precision.

    `assessment.get_duals` supplies the variables that the scheme maintains. A reported term that joins several of
    `terms` is split among them. The other differentiable terms get their gradients at `assessment.x`, and the
    remaining terms get the values that best satisfy stationarity, Σ Lᵢ*vᵢ = 0. The result is not dual feasible in
    general: both stationarity and membership of the conjugates' domains hold only approximately.
    """
    with disable_gradients():
        x = to_double(assessment.x)
        duals: dict[int, Array] = {}
        joint_duals = []
        for reported, dual in assessment.get_duals() if assessment.get_duals else ():
            index = next((i for i, term in enumerate(terms) if i not in duals and _is_same(term, reported)), None)
            if index is not None:
                duals[index] = copy(to_double(dual))
            elif reported.is_direct:
                joint_duals.append((reported.function, to_double(dual)))
        for index, (function, operator) in enumerate(terms):
            if index not in duals and function.has_grad:
                duals[index] = function._grad(operator(x))
        for function, dual in joint_duals:
            members = list(_iterate_members(function))
            indices = [index for index, term in enumerate(terms) if any(_is_member(term, f) for f in members)]
            if len(indices) >= sum(not isinstance(f, Sum | Restricted) for f in members):
                _fill_missing_duals(terms, duals, indices, dual, x)
        _fill_missing_duals(terms, duals, range(len(terms)), zeros(x.shape, x), x)
        return [duals[index] for index in range(len(terms))]


def _is_same(term: Term, other: Term) -> bool:
    return term.function is other.function and (term.operator is other.operator or (term.is_direct and other.is_direct))


def _iterate_members(function: Function) -> Iterator[Function]:
    """Yield the summands of a function that a scheme has assembled from terms."""
    yield function
    if isinstance(function, Sum | Restricted):
        for part in function.parts:
            yield from _iterate_members(part)


def _is_member(term: Term, function: Function) -> bool:
    if term.is_direct:
        return function is term.function
    return isinstance(function, Composed) and function.function is term.function and function.operator is term.operator


def _fill_missing_duals(
    terms: Sequence[Term], duals: dict[int, Array], indices: Sequence[int], target: Array, x: Array
) -> None:
    """Add the missing `duals` among `indices`, so that Σ Lᵢ*vᵢ over `indices` is close to `target`.

    It runs block coordinate ascent on the dual of the missing terms' prox at x + step·target. One sweep is exact
    for a single term whose operator is a tight frame.
    """
    missing = [index for index in indices if index not in duals]
    if not missing:
        return
    known = [index for index in indices if index in duals]
    residual = sum_adjoints([terms[index] for index in known], [duals[index] for index in known], -target)
    initial_norm = norm(residual)
    step = norm(x) / (initial_norm or 1.0) or 1.0
    for index in missing:
        duals[index] = zeros(terms[index].operator.output_shape, x)
    for _ in range(_MAX_SWEEPS):
        largest_change = 0.0
        for index in missing:
            updated = _update_dual(terms[index], duals[index], add_scaled(1, x, -step, residual), step)
            change = terms[index].operator.adjoint(updated - duals[index])
            residual = residual + change
            largest_change = max(largest_change, norm(change))
            duals[index] = updated
        if largest_change <= _SWEEP_TOL * initial_norm:
            break


def _update_dual(term: Term, dual: Array, primal: Array, step: float) -> Array:
    """Return `dual` after one ascent step, where `primal` is the point that the current dual variables imply."""
    function, operator = term
    is_signal_gradient = isinstance(operator, Gradient) and primal.ndim == 1 and not operator.periodic
    groups = function.get_group_norm(2) if is_signal_gradient and not is_complex(primal) else None
    if isinstance(operator, Gradient) and groups and groups.axes <= 1:
        # The total variation of a signal has a direct prox, which maximises over the whole block.
        point = add_scaled(1, primal, step, operator.adjoint(dual))
        shrinkage = point - TV1D()._prox(point, step * groups.weight / operator.spacing[0])
        return -operator.spacing[0] / step * shrinkage.cumsum(0)[None]
    dual_step = 1 / (step * (operator.get_norm_bound(primal).value or 1.0) ** 2)
    point = add_scaled(1, dual, dual_step, operator(primal))
    return add_scaled(1, point, -dual_step, function._prox(point / dual_step, 1 / dual_step))
