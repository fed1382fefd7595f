"""Closed forms for the conjugate of a sum. `Sum` selects the rule that applies to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from resolvent.backend.arrays import Array, clip, get_namespace, zeros
from resolvent.backend.vectors import dot
from resolvent.functions.function import Function, Pointwise
from resolvent.functions.thresholding import soft_threshold
from resolvent.operators.selection import Selection


class ConjugateRule(Protocol):
    def compute_value(self, v: Array) -> float:
        """Implement `Function._evaluate_conjugate`."""

    def project_dual(self, v: Array) -> Array | None:
        """Implement `Function._project_onto_conjugate_domain`."""


@dataclass
class LinearShiftRule:
    """The conjugate of g + Re⟨shift, ·⟩ is v ↦ g*(v − shift). A `function` g of None is zero."""

    function: Function | None
    shift: Array

    def compute_value(self, v: Array) -> float:
        return self.function._evaluate_conjugate(v - self.shift) if self.function else 0.0

    def project_dual(self, v: Array) -> Array | None:
        projected = self.function._project_onto_conjugate_domain(v - self.shift) if self.function else 0 * v
        return None if projected is None else projected + self.shift


@dataclass
class BlockRule:
    """The conjugate separates over the unknowns. The dual variable of an unknown without a term must be zero."""

    blocks: Mapping[Selection, Function]

    def compute_value(self, v: Array) -> float:
        return sum(function._evaluate_conjugate(selection(v)) for selection, function in self.blocks.items())

    def project_dual(self, v: Array) -> Array:
        out = zeros(v.shape, v)
        for selection, function in self.blocks.items():
            projected = function._project_onto_conjugate_domain(selection(v))
            out[selection.flat_slice] = (selection(v) if projected is None else projected).reshape(-1)
        return out


@dataclass
class HomogeneousRule:
    """The conjugate of a positively homogeneous function is an indicator; Moreau's identity gives its projection."""

    function: Function

    def compute_value(self, v: Array) -> float:
        return 0.0

    def project_dual(self, v: Array) -> Array:
        return v - self.function._prox(v, 1.0)


@dataclass
class StronglyConvexRule:
    """For a quadratic `form` with positive curvature plus `prox_chain`, one prox gives the maximiser of ⟨v, ·⟩ − f."""

    function: Function
    form: Pointwise
    prox_chain: Sequence[Function]

    def compute_value(self, v: Array) -> float:
        step = 1 / self.form.curvature
        x = self.form.center + step * v
        for part in self.prox_chain:
            x = part._prox(x, step)
        x = clip(x, self.form.lower, self.form.upper)
        return dot(v, x) - self.function._value(x)

    def project_dual(self, v: Array) -> None:
        return None


@dataclass
class PiecewiseQuadraticRule:
    """For a real quadratic `form` plus l1_weight·‖x‖₁, the maximiser of ⟨v, ·⟩ − f is found entry by entry.

    Where the curvature is zero, it is the bound that `v` points to, or the feasible point nearest to zero if
    |v| ≤ l1_weight.
    """

    function: Function
    form: Pointwise
    l1_weight: float

    def _broadcast_form(self, v: Array) -> tuple[Array, Array, Array]:
        """Return the curvature and both bounds as arrays like `v`, with infinities for absent bounds."""
        zero = zeros(v.shape, v)
        lower = -math.inf if self.form.lower is None else self.form.lower
        upper = math.inf if self.form.upper is None else self.form.upper
        return zero + self.form.curvature, zero + lower, zero + upper

    def compute_value(self, v: Array) -> float:
        xp = get_namespace(v)
        curvature, lower, upper = self._broadcast_form(v)
        # Without the projection, a rounding error in v could select an infinite bound.
        slope = soft_threshold(self.project_dual(v) + curvature * self.form.center, self.l1_weight)
        linear_maximiser = xp.where(slope > 0, upper, xp.where(slope < 0, lower, slope))
        x = clip(xp.where(curvature > 0, slope / (curvature + (curvature == 0)), linear_maximiser), lower, upper)
        return dot(v, x) - self.function._value(x)

    def project_dual(self, v: Array) -> Array:
        xp = get_namespace(v)
        curvature, lower, upper = self._broadcast_form(v)
        is_unbounded = (curvature == 0) & xp.where(v > 0, upper == math.inf, lower == -math.inf)
        return xp.where(is_unbounded, clip(v, -self.l1_weight, self.l1_weight), v)
