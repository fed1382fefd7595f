"""A sum arranged as ℓ + g + Σ hᵢ∘Lᵢ, and the lower bound on its minimum that duality gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from resolvent.backend.arrays import Array, cast, copy, detach_array, get_epsilon, zeros
from resolvent.backend.vectors import add_scaled, dot, norm
from resolvent.functions.calculus.composition import Composed
from resolvent.functions.calculus.sums import Sum, sum_functions
from resolvent.functions.function import Function, Term


def as_function(term: Term) -> Function:
    return term.function if term.is_direct else Composed(term.function, term.operator)


def sum_adjoints(terms: Sequence[Term], duals: Sequence[Array], start: Array = None) -> Array:
    """Return start + Σ Lᵢ*vᵢ, or None if there are no terms and no `start`."""
    for term, dual in zip(terms, duals):
        adjoint_output = term.operator.adjoint(dual)
        start = adjoint_output if start is None else add_scaled(1, start, 1, adjoint_output)
    return start


def take_primal_step(
    x: Array, step: float, terms: Sequence[Term], duals: Sequence[Array], gradient: Array = None
) -> Array:
    """Return x − step·(gradient + Σ Lᵢ*vᵢ), accumulated in one new array."""
    result = copy(x) if gradient is None else add_scaled(1, x, -step, gradient)
    for term, dual in zip(terms, duals):
        result = term.operator.add_adjoint(dual, result, -step)
    return result


def gather_proximable_terms(terms: Sequence[Term], *required: Function) -> tuple[Function | None, list[Term]]:
    """Greedily add `terms` to the `required` functions while their sum has a direct prox.

    Terms without an operator are tried first, and constraints before penalties. Returns the sum and the other terms.
    """
    members, remaining = list(required), []
    for term in sorted(terms, key=lambda term: (not term.is_direct, not term.function.is_constraint)):
        function = as_function(term)
        if function.has_prox and (not members or Sum([*members, function]).has_prox):
            members.append(function)
        else:
            remaining.append(term)
    return sum_functions(members), remaining


@dataclass(frozen=True)
class Splitting:
    """The assignment of the terms of a sum to the roles in ℓ + g + Σ hᵢ∘Lᵢ."""

    smooth: Function | None
    """ℓ, used through its gradient."""
    simple: Function | None
    """g, used through its prox."""
    composite: Sequence[Term] = ()
    """Each h is used through its prox, and each L through itself and its adjoint."""

    @classmethod
    def from_terms(cls, terms: Sequence[Term]) -> "Splitting":
        """Use the gradient of each differentiable term that has a known Lipschitz constant or has no prox."""
        is_smooth = [f.has_grad and (f.lipschitz() is not None or not f.has_prox) for f, _ in terms]
        smooth = sum_functions([as_function(term) for term, flag in zip(terms, is_smooth) if flag])
        return cls(smooth, *gather_proximable_terms([term for term, flag in zip(terms, is_smooth) if not flag]))

    def gradient(self, x: Array) -> Array:
        return zeros(x.shape, x) if self.smooth is None else self.smooth._grad(x)

    def prox(self, x: Array, step: float) -> Array:
        return x if self.simple is None else self.simple._prox(x, step)

    @cached_property
    def modulus(self) -> float:
        """The strong convexity μ of ℓ."""
        return self.smooth.strong_convexity if self.smooth else 0.0

    def compute_lower_bound(self, x: Array, duals: Sequence[Array], steps: Sequence[float]) -> float:
        """Return a lower bound on the minimum, in float64, from any `x` and `duals`. ℓ must be strongly convex.

        ℓ is at least its tangent plus (μ/2)‖· − x‖², and each h is at least a tangent. One prox minimises the sum
        of these minorants and g. `steps` are the dual step sizes.
        """
        assert self.smooth is not None
        # The bound is compared with an objective whose terms were rounded in the precision of x.
        epsilon, x = get_epsilon(x), cast(detach_array(x), double=True)
        gradient, parts = self.smooth._grad(x), [self.smooth._value(x)]
        for (function, operator), dual, step in zip(self.composite, duals, steps):
            # One more prox turns the dual variable into an exact subgradient, regardless of its rounding errors.
            Lx = operator(x)
            point = add_scaled(1, Lx, 1 / step, cast(detach_array(dual), double=True))
            tangent_point = function._prox(point, 1 / step)
            subgradient = add_scaled(step, point, -step, tangent_point)
            gradient = gradient + operator.adjoint(subgradient)
            parts += [function._value(tangent_point), dot(subgradient, Lx - tangent_point)]
        minimiser = self.prox(x - gradient / self.modulus, 1 / self.modulus)
        displacement = minimiser - x
        parts += [dot(gradient, displacement), self.modulus / 2 * norm(displacement) ** 2]
        parts += [self.simple._value(minimiser)] if self.simple else []
        return sum(parts) - 1e-14 * sum(map(abs, parts)) - epsilon * abs(sum(parts))

    def describe(self) -> list[str]:
        roles = [f"{self.smooth!r} by its gradient"] if self.smooth else []
        roles += [f"{self.simple!r} by its prox"] if self.simple else []
        roles += [f"{term!r} by a dual variable" for term in self.composite]
        return [f"Splitting: {'; '.join(roles)}."]
