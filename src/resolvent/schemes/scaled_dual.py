"""A duality gap for a loss plus a norm, from the loss's gradient scaled into the dual ball."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from resolvent.backend.arrays import Array, cast, detach_array, zeros
from resolvent.functions.function import Function, Term


@dataclass(frozen=True)
class ScaledDual:
    """Lower bounds on the minimum of `loss` + `penalty`, where `loss` is smooth and `penalty` is a norm."""

    loss: Term
    penalty: Function

    @classmethod
    def try_create(cls, terms: Sequence[Term], penalty: Function | None, like: Array) -> "ScaledDual | None":
        """Return None unless one term is smooth, it is convex and has a conjugate, and `penalty` is a norm."""
        smooth = [term for term in terms if term.function.has_grad]
        if penalty is None or len(smooth) != 1 or not smooth[0].function.convex or penalty.gauge(like) is None:
            return None
        try:
            smooth[0].function._evaluate_conjugate(zeros(smooth[0].operator.output_shape, like))
        except TypeError:
            return None
        return cls(smooth[0], penalty)

    def compute_lower_bound(self, x: Array) -> float:
        """Return the dual objective at the scaled gradient of the loss at `x`, less a rounding margin."""
        function, operator = self.loss
        gradient = function._grad(operator(cast(detach_array(x), double=True)))
        gauge = self.penalty.gauge(-operator.adjoint(gradient))
        lower = -function._evaluate_conjugate(gradient / max(1.0, math.inf if gauge is None else gauge))
        return lower - 1e-15 * abs(lower)
