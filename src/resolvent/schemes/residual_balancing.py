"""Automatic selection of ADMM penalties and dual step sizes.

The penalty of a term is the conversion factor from its primal variable to its dual variable. Convergence is fastest
when it equalises their distances to the solution, which are estimated by their recent displacements.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from resolvent.backend.arrays import Array, detach_array, get_namespace, is_tensor
from resolvent.backend.constant import Constant
from resolvent.backend.vectors import norm
from resolvent.functions.function import Function, Term
from resolvent.schemes.scheme import NEGLIGIBLE_START_RATIO, Problem

PrimalDualPair = tuple[Array, Array]

# After this number of updates the map is constant, so its convergence theorem applies.
_MAX_UPDATE_COUNT = 50
# One update changes a penalty by at most the first factor. It is skipped unless some change exceeds the second.
_MAX_UPDATE_FACTOR = 10.0
_MIN_UPDATE_FACTOR = 1.3
_FIRST_UPDATE_STEP = 3
_SKETCH_SIZE = 4001
# If ‖Lx‖ is below this fraction of ‖L‖‖x‖, then Lx is zero up to rounding errors.
_ZERO_OUTPUT_RATIO = 1e-11
# The limit on penalty·‖L‖², relative to the curvature of the smooth terms.
_MAX_PENALTY_RATIO = 1e8


def compute_initial_penalties(
    terms: Sequence[Term], x: Array, problem: Problem, norms: Sequence[float] = ()
) -> list[float]:
    """Estimate one penalty per term from `x`, which is `problem.x0` on the domain of `terms`.

    If the operator `norms` are passed, the primal distance of a term is ‖L‖‖x‖ instead of ‖Lx‖.
    """
    centred_x = x - problem.constant_offset if problem.constant_offset else x
    x_norm = norm(centred_x)
    penalties = []
    for index, (function, operator) in enumerate(terms):
        if (lipschitz := function.lipschitz(x)) and lipschitz.value:
            penalties.append(lipschitz.value)
            continue
        Lx = operator(x)
        output_norm = norm(Lx)
        value = function.evaluate_at_projection(Lx)[0]
        operator_norm = norms[index] if norms else operator.exact_norm.value if operator.exact_norm else 1.0
        output_norm *= output_norm > _ZERO_OUTPUT_RATIO * operator_norm * x_norm
        if (
            function.has_grad
            and output_norm
            and not norms
            and (curvature := _estimate_radial_curvature(function, Lx, value))
        ):
            penalties.append(curvature / output_norm**2)
            continue
        if output_norm and problem.constant_offset:
            output_norm = norm(operator(centred_x))
        primal_distance = operator_norm * x_norm if norms else output_norm
        if 0 < primal_distance < NEGLIGIBLE_START_RATIO * operator_norm * problem.initial_distance:
            scale = operator_norm * problem.initial_distance / primal_distance
            output_norm *= scale
            primal_distance *= scale
            value = function.evaluate_at_projection(scale * Lx)[0]
        # A function that is homogeneous of degree one has a subgradient of norm about value/‖Lx‖. A constraint has no
        # such value, and uses that of the entire objective.
        value = value if 0 < value < math.inf else problem.start_value
        penalty = value / (output_norm * primal_distance) if 0 < value < math.inf and output_norm else 1.0
        penalties.append(_cap_penalty(penalty, operator_norm, problem))
    return penalties


def _cap_penalty(penalty: float, operator_norm: float, problem: Problem) -> float:
    """Limit `penalty` so that rounding does not erase the smooth terms, which may alone determine an image's mean."""
    smooth = [(bound.value, L) for f, L in problem.terms if (bound := f.lipschitz(problem.x0)) and bound.value]
    if all(penalty * operator_norm**2 <= _MAX_PENALTY_RATIO * lipschitz for lipschitz, _ in smooth):
        return penalty
    curvature = sum(lipschitz * operator.get_norm_bound(problem.x0).value ** 2 for lipschitz, operator in smooth)
    return min(penalty, _MAX_PENALTY_RATIO * curvature / operator_norm**2) if curvature else penalty


def _estimate_radial_curvature(function: Function, Lx: Array, value: float) -> float:
    """Return the second derivative of t ↦ f(t·Lx) near t = 1, or 0 if it is negligible. `value` is f(Lx).

    It is the only available scale of a likelihood at a perfect fit, where the value and the gradient are zero.
    """
    middle_value, end_value = (function.evaluate_at_projection(t * Lx)[0] for t in (1.1, 1.2))
    second_difference = end_value - 2 * middle_value + value
    return 100 * second_difference if 1e-3 * abs(end_value) < second_difference < math.inf else 0.0


@cache
def _get_random_signs(count: int) -> Constant:
    return Constant(np.random.default_rng(0).choice([-1.0, 1.0], count), "the signs")


def compute_sketch(x: Array) -> Array:
    """Return a short vector that is linear in `x` and has approximately its norm.

    It is a random signed sum and not a subsample, because only a few entries may change between steps.
    """
    flat = detach_array(x).reshape(-1)
    row_count = len(flat) // _SKETCH_SIZE
    if row_count < 2:
        return flat + 0
    signs = _get_random_signs(row_count).to_match(flat)
    matrix = flat[: row_count * _SKETCH_SIZE].reshape(row_count, _SKETCH_SIZE)
    signed_sum = (signs + 0 * flat[0]) @ matrix if is_tensor(x) else np.einsum("i,ij->j", signs, matrix)
    return get_namespace(x).concat([signed_sum, flat[row_count * _SKETCH_SIZE :]])


def compute_offset_sketch(problem: Problem, like: Array, operator: Callable[[Array], Array] = lambda x: x) -> Array:
    """Return the sketch of `operator` applied to an array like `like` filled with the problem's offset, or 0."""
    if not problem.constant_offset:
        return 0.0
    return compute_sketch(operator(0 * detach_array(like) + problem.constant_offset))


class PenaltyBalancer:
    """Proposes penalties from the displacements of each term's primal and dual variables.

    `origins` has one sketch per term, which is subtracted from its primal sketch. `is_linearised` is True for ADMM with
    a linearised x-step.
    """

    def __init__(
        self, terms: Sequence[Term], penalties: Sequence[float], origins: Sequence[Array], is_linearised: bool = False
    ) -> None:
        self._origins = origins
        self._functions = [term.function for term in terms]
        self._initial_penalties = list(penalties)
        # A high penalty on a tomographic projector shortens a linearised x-step.
        self._target_scales = [0.3 if term.operator.envelope_axes and is_linearised else 1.0 for term in terms]
        self._previous_pairs: Sequence[PrimalDualPair] | None = [(0.0, 0.0)] * len(penalties)
        self._update_count = 0
        self._step_count = 0
        self._next_update_step: float = _FIRST_UPDATE_STEP

    def is_due(self, steps: int) -> bool:
        """Record that `steps` steps have been taken, and return whether `propose_penalties` should be called."""
        if steps > self._step_count + 1:
            # A resumed run keeps its penalties until new displacements have been measured.
            self._previous_pairs = None
            self._next_update_step = 1.6 * steps
        self._step_count = steps
        return self._update_count < _MAX_UPDATE_COUNT and steps >= self._next_update_step

    def propose_penalties(self, penalties: Sequence[float], pairs: Sequence[PrimalDualPair]) -> list[float] | None:
        """Return new penalties from the (primal, dual) sketches in `pairs`, or None to keep `penalties`."""
        pairs = [(primal - origin, dual) for (primal, dual), origin in zip(pairs, self._origins)]
        previous_pairs = self._previous_pairs
        self._previous_pairs = pairs
        self._next_update_step = self._step_count * (2.0 if self._step_count < 100 and previous_pairs else 1.3)
        if previous_pairs is None:
            return None
        initial_penalties = self._initial_penalties
        targets = map(_compute_target_penalty, self._functions, penalties, initial_penalties, pairs, previous_pairs)
        ratios = []
        for target, current, initial, scale in zip(targets, penalties, initial_penalties, self._target_scales):
            proposal = _clamp_ratio(target if target == current else scale * target, current, _MAX_UPDATE_FACTOR)
            ratios.append(_clamp_ratio(proposal, initial, 1e8) / initial)
        # If the penalties diverged further from each other, rounding errors would dominate the steps.
        middle_ratio = math.sqrt(max(ratios, default=1.0) * min(ratios, default=1.0))
        proposals = [
            initial * _clamp_ratio(ratio, middle_ratio, 1e4) for ratio, initial in zip(ratios, initial_penalties)
        ]
        if all(_clamp_ratio(new, old, _MIN_UPDATE_FACTOR) == new for new, old in zip(proposals, penalties)):
            return None
        self._update_count += 1
        return proposals


def _clamp_ratio(value: float, reference: float, factor: float) -> float:
    """Clamp `value` to [reference/factor, reference·factor]."""
    return min(max(value, reference / factor), reference * factor)


def _compute_target_penalty(
    function: Function, penalty: float, initial_penalty: float, pair: PrimalDualPair, previous_pair: PrimalDualPair
) -> float:
    """Return the penalty that balances one term's displacements from `previous_pair` to `pair`."""
    primal, dual = pair
    primal_displacement = norm(primal - previous_pair[0])
    dual_displacement = norm(dual - previous_pair[1])
    # The displacements of a converged pair are noise.
    if primal_displacement <= 1e-9 * norm(primal) and dual_displacement <= 1e-5 * norm(dual):
        return penalty
    if not (primal_displacement and math.isfinite(primal_displacement + dual_displacement)):
        # A term fixed at a nondifferentiable point acts as an equality constraint. A high penalty helps there, but is
        # limited because it reduces the precision of the x-step.
        return max(1e3 * initial_penalty, penalty) if dual_displacement > primal_displacement else penalty
    balanced = dual_displacement / primal_displacement
    if function.is_constraint:
        # An inactive constraint may become active, and in a large problem a low penalty takes long to increase again.
        return max(0.7 * balanced, penalty / (2 if len(primal) >= _SKETCH_SIZE else _MAX_UPDATE_FACTOR))
    if function.has_grad or not norm(primal):
        return 0.7 * balanced
    # A nonsmooth term makes the objective error first-order in the primal error, which favours a higher penalty. Its
    # nondifferentiable point is also a natural origin, so the ratio of the norms stabilises the estimate.
    return math.sqrt(3 * balanced * norm(dual) / norm(primal))
