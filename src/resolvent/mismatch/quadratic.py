"""The quadratic terms of an objective as one affine map, which is not a gradient if an adjoint is unmatched."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce

from resolvent.backend.arrays import Array
from resolvent.fixedpoint.bounds import Bound
from resolvent.functions.function import Function, Term
from resolvent.operators.diagonal import Diagonal, Identity
from resolvent.operators.linear import (
    Composition,
    LinearOperator,
    OperatorSum,
    ScaledOperator,
    Unmatched,
    as_back_projector,
    find_unmatched,
)

Substitution = Callable[[Unmatched], LinearOperator]


def _replace_unmatched(operator: LinearOperator, substitute: Substitution) -> LinearOperator:
    """Rebuild `operator` with each `Unmatched` node replaced by `substitute(node)`."""
    if isinstance(operator, Unmatched):
        return substitute(operator)
    if not find_unmatched(operator.walk()):
        return operator
    if isinstance(operator, ScaledOperator):
        return operator.factor * _replace_unmatched(operator.operator, substitute)
    if isinstance(operator, Composition | OperatorSum):
        return type(operator)(*(_replace_unmatched(part, substitute) for part in operator.parts))
    raise ValueError(f"{operator!r} contains an unmatched adjoint; call with_adjoint on the outermost operator")


def is_quadratic(term: Term, like: Array) -> bool:
    """Return whether `term` is an unconstrained, separable quadratic function of its operator's output."""
    form = term.function.get_pointwise_form(like)
    return form is not None and not form.is_bounded


class UnmatchedQuadratic(Function):
    """The sum of quadratic `terms`, with its true value but with Σ K∇f(Hx) in place of its gradient.

    The plan sets `bound` to the constant that the scheme must use as the Lipschitz constant of that map.
    """

    bound: Bound | None = None

    def __init__(self, terms: Sequence[Term], like: Array) -> None:
        self._terms = terms
        self.shape = tuple(like.shape)
        self._true_operators = self._rebuild_operators(lambda unmatched: unmatched.projector)
        self._back_projector_adjoints = self._rebuild_operators(lambda unmatched: unmatched.back_projector.H)
        self._curvatures = [form.curvature for term in terms if (form := term.function.get_pointwise_form(like))]
        self._is_ridge = [term.is_direct and isinstance(c, float) for term, c in zip(terms, self._curvatures)]
        self.kappa = sum(c for c, is_ridge in zip(self._curvatures, self._is_ridge) if is_ridge) + 0.0

    def _rebuild_operators(self, substitute: Substitution) -> list[LinearOperator]:
        return [_replace_unmatched(term.operator, substitute) for term in self._terms]

    def build_linear_part(self, *, matched: bool = False) -> LinearOperator:
        """Return the linear part of the map, without the ridge `kappa`. With `matched`, use the true adjoints."""
        parts = [
            K_adjoint.H @ (c * H if isinstance(c, float) else Diagonal(c) @ H)
            for H, K_adjoint, c, is_ridge in zip(
                self._true_operators,
                self._true_operators if matched else self._back_projector_adjoints,
                self._curvatures,
                self._is_ridge,
            )
            if not is_ridge
        ]
        return reduce(OperatorSum, parts) if parts else 0.0 * Identity(self.shape or ())

    def _backproject_gradients(self, x: Array, adjoints: Sequence[LinearOperator]) -> Array:
        return sum(
            K_adjoint.adjoint(term.function._grad(H(x)))
            for term, H, K_adjoint in zip(self._terms, self._true_operators, adjoints)
        )

    def _value(self, x: Array) -> float:
        return sum(term.function._value(H(x)) for term, H in zip(self._terms, self._true_operators))

    def _grad(self, x: Array) -> Array:
        return self._backproject_gradients(x, self._back_projector_adjoints)

    def compute_true_gradient(self, x: Array) -> Array:
        return self._backproject_gradients(x, self._true_operators)

    @cached_property
    def is_varying(self) -> bool:
        """Whether a back-projector changes from step to step."""
        return any(unmatched.varying for term in self._terms for unmatched in find_unmatched(term.operator.walk()))

    def compute_gradient_at_step(self, x: Array, step: int) -> Array:
        def select_back_projector(unmatched: Unmatched) -> LinearOperator:
            return (
                as_back_projector(unmatched.varying(step), unmatched.projector)
                if unmatched.varying
                else unmatched.back_projector
            ).H

        return self._backproject_gradients(x, self._rebuild_operators(select_back_projector))

    def lipschitz(self, like: Array = None) -> Bound | None:
        return self.bound

    def __repr__(self) -> str:
        return " + ".join(map(repr, self._terms))
