"""The interface of the solvers for argmin Σ (wᵢ/2)‖Lᵢx − tᵢ‖², which is the x-step of ADMM."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.bounds import Provenance
from resolvent.fixedpoint.iteration import State
from resolvent.operators.linear import LinearOperator


class QuadraticTerm(NamedTuple):
    """The term (weight/2)‖operator(x) − target‖². A `target` of None means zero."""

    weight: float
    operator: LinearOperator
    target: Array


class LeastSquaresStep(NamedTuple):
    """The result of `LeastSquares.step`."""

    x: Array
    operator_outputs: dict[int, Array]
    """Lᵢx by index of the varying term, for the terms where it is a by-product of the solve."""
    memory: State = ()
    squared_displacement: float = 0.0
    """The squared displacement of the memory, in the solver's metric."""


def list_operators(fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator]) -> list[LinearOperator]:
    """Return the operators of the `fixed` terms, followed by `operators`."""
    return [*(term.operator for term in fixed), *operators]


def compute_negative_gradient(terms: Sequence[QuadraticTerm], x: Array) -> Array:
    """Return Σ wᵢLᵢ*(tᵢ − Lᵢx), the residual of the normal equations of `terms` at `x`."""
    return sum(w * L.adjoint(-L(x) if t is None else t - L(x)) for w, L, t in terms)


def find_transform_axes(operators: Sequence[LinearOperator]) -> tuple[int, ...] | None:
    """Return the axes that a transform needs to diagonalise every L*L, or None if an operator is not a filter."""
    if any(operator.mixed_axes is None and operator.gram_scale is None for operator in operators):
        return None
    return tuple(sorted({axis for operator in operators for axis in operator.mixed_axes or ()}))


class LeastSquares:
    """A solver for the sum of the `fixed` terms and one varying term for each of `operators`.

    The weights of the varying terms are set by `set_weights`, and their targets are passed to each solve. `like`
    determines the library, device and dtype of the solution.
    """

    description: str
    basis: Provenance = "proved"
    is_exact = True

    def __init__(self, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array) -> None:
        self.fixed = fixed
        self.operators = operators
        self.like = like
        self.weights: list[float] = []
        self.all_operators = list_operators(fixed, operators)

    @staticmethod
    def accepts_fixed_term(operator: LinearOperator) -> bool:
        """Return whether a quadratic term with `operator` should be a fixed term, instead of an ADMM split."""
        return True

    @classmethod
    def try_create(
        cls, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array
    ) -> "LeastSquares | None":
        """Return a solver, or None if the operators lack the structure that this class needs."""
        raise NotImplementedError

    def set_weights(self, weights: Sequence[float]) -> None:
        """Set the weights of the varying terms. This must precede `solve` and `step`."""
        self.weights = list(weights)

    @property
    def all_weights(self) -> list[float]:
        """The weights of the fixed and the varying terms, in the order of `all_operators`."""
        return [*(term.weight for term in self.fixed), *self.weights]

    def list_terms(self, targets: Sequence[Array]) -> list[QuadraticTerm]:
        """Return the fixed terms, followed by the varying terms with these `targets`."""
        return [*self.fixed, *map(QuadraticTerm, self.weights, self.operators, targets)]

    def solve(self, targets: Sequence[Array]) -> tuple[Array, dict[int, Array]]:
        """Return a minimiser x, and Lᵢx by index for the varying terms where it is a by-product."""
        raise NotImplementedError

    def create_memory(self, x0: Array) -> State:
        """Return the initial state of a solver that starts from its previous solution. An exact solver has none."""
        return ()

    def get_memory_weights(self) -> list[float]:
        """Return the weight of each array of the memory in the metric of the iteration."""
        return []

    def step(self, targets: Sequence[Array], memory: State, factor: float, measure: bool) -> LeastSquaresStep:
        """Take the x-step of ADMM, and relax `memory` by `factor`, possibly in place.

        The displacement of the memory is required only if `measure` is true.
        """
        return LeastSquaresStep(*self.solve(targets))

    def sum_weighted_adjoints(self, indices: Sequence[int], targets: Sequence[Array]) -> tuple[float, Array]:
        """Return `(scale, total)` with ``scale * total`` equal to Σ wᵢLᵢ*tᵢ over `indices`."""
        scale = self.weights[indices[0]]
        total = self.operators[indices[0]].adjoint(targets[indices[0]])
        for index in indices[1:]:
            adjoint_output = self.operators[index].adjoint(targets[index])
            # An adjoint may return its argument, or a view of it.
            can_overwrite = isinstance(total, np.ndarray) and not np.may_share_memory(total, targets[indices[0]])
            total = add_scaled(1, total, self.weights[index] / scale, adjoint_output, reuse=can_overwrite)
        return scale, total
