"""A least-squares step for operators that no basis diagonalises, but whose L*L has a diagonal upper bound C.

The step from the point w minimises the objective plus ½‖x − w‖² in the metric C − L*L. That proximal term cancels the
non-diagonal part of the normal equations.
"""

from collections.abc import Sequence

import numpy as np

from resolvent.backend.arrays import Array, convert_like, copy, detach_array, is_complex, max_abs
from resolvent.backend.fft.bases import CosineBasis, FourierBasis, SpectralBasis
from resolvent.backend.vectors import add_scaled, dot
from resolvent.fixedpoint.bounds import Bound, get_weakest_provenance
from resolvent.fixedpoint.iteration import State
from resolvent.linalg.least_squares import LeastSquares, LeastSquaresStep, QuadraticTerm, list_operators
from resolvent.operators.linear import LinearOperator


class MajorisedLeastSquares(LeastSquares):
    """The linearised solver. Its memory is w, followed by Lw for each varying operator that is majorised."""

    is_exact = False

    def __init__(
        self, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array, basis: SpectralBasis
    ) -> None:
        super().__init__(fixed, operators, like)
        self._basis = basis
        self._normal_spectra: list[Array] = [
            operator.get_normal_spectrum(basis, like) for operator in self.all_operators
        ]
        self._majorised_positions = [position for position, normal in enumerate(self._normal_spectra) if normal is None]
        for position in self._majorised_positions:
            envelope, scale = self.all_operators[position].get_normal_envelope(basis, like) or (1.0, Bound(np.nan))
            self._normal_spectra[position] = scale.value * (
                envelope if isinstance(envelope, float) else convert_like(envelope, like)
            )
            self.basis = get_weakest_provenance(self.basis, scale.basis)
        self._cached_indices = [
            position - len(fixed) for position in self._majorised_positions if position >= len(fixed)
        ]
        self._fixed_adjoints = [None if term.target is None else term.operator.adjoint(term.target) for term in fixed]
        names = ", ".join(repr(self.all_operators[position]) for position in self._majorised_positions)
        self.description = f"linearised, with a bound on {names} that transforms make diagonal"

    @staticmethod
    def accepts_fixed_term(operator: LinearOperator) -> bool:
        # Splitting off an ill-conditioned term gives it a separate penalty, which can greatly reduce its weight in the
        # bound.
        return operator.has_fast_normal or operator.mixed_axes is not None or operator.gram_scale is not None

    @classmethod
    def try_create(
        cls, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array
    ) -> "LeastSquares | None":
        all_operators = list_operators(fixed, operators)
        shape = all_operators[0].input_shape
        axes = tuple(
            sorted({a for operator in all_operators for a in (*(operator.mixed_axes or ()), *operator.envelope_axes)})
        )
        for basis in CosineBasis(shape, axes), FourierBasis(shape, axes, real=not is_complex(like)):
            non_diagonal = [operator for operator in all_operators if operator.get_normal_spectrum(basis, like) is None]
            if non_diagonal and all(operator.get_normal_envelope(basis, like) for operator in non_diagonal):
                return cls(fixed, operators, like, basis)
        return None

    def set_weights(self, weights: Sequence[float]) -> None:
        super().set_weights(weights)
        self._term_weights = self.all_weights
        total = sum(scale * normal for scale, normal in zip(self._term_weights, self._normal_spectra))
        self._inverse = 1 / (total or 1.0) if isinstance(total, float) else 1 / (total + 1e-14 * max_abs(total))
        # Computed once here, because reading it from a device at every step would synchronise the host.
        self._mean_inverse = (
            self._inverse if isinstance(self._inverse, float) else float(detach_array(self._inverse).mean())
        )

    def create_memory(self, x0: Array) -> State:
        return copy(x0), *(self.operators[index](x0) for index in self._cached_indices)

    def get_memory_weights(self) -> list[float]:
        return [1 / self._mean_inverse, *(self.weights[index] for index in self._cached_indices)]

    def step(self, targets: Sequence[Array], memory: State, factor: float, measure: bool) -> LeastSquaresStep:
        w = memory[0]
        cached_outputs = dict(zip(self._cached_indices, memory[1:]))
        negative_gradient = 0 * w
        for term, adjoint_output in zip(self.fixed, self._fixed_adjoints):
            negative_gradient = add_scaled(1, negative_gradient, -term.weight, term.operator.normal(w), reuse=True)
            negative_gradient = (
                negative_gradient
                if adjoint_output is None
                else add_scaled(1, negative_gradient, term.weight, adjoint_output, reuse=True)
            )
        for index, (operator, target) in enumerate(zip(self.operators, targets)):
            residual = add_scaled(
                1, target, -1, cached_outputs[index] if index in cached_outputs else operator._forward(w)
            )
            negative_gradient = operator.add_adjoint(residual, negative_gradient, self.weights[index])
        if isinstance(self._inverse, float):
            displacement = self._inverse * negative_gradient
        else:
            displacement = self._basis.inverse(self._basis.forward(negative_gradient) * self._inverse)
        x = add_scaled(1, w, 1, displacement)
        outputs = {index: self.operators[index]._forward(x) for index in cached_outputs}
        squared_displacement = dot(displacement, negative_gradient) if measure else 0.0
        for position, (scale, operator) in enumerate(zip(self._term_weights, self.all_operators) if measure else ()):
            if (index := position - len(self.fixed)) in cached_outputs:
                change = outputs[index] - cached_outputs[index]
                squared_displacement -= scale * dot(change, change)
            else:
                squared_displacement -= scale * dot(displacement, operator.normal(displacement))
        relaxed_outputs = (
            add_scaled(1 - factor, cached_outputs[index], factor, outputs[index], reuse=True)
            for index in cached_outputs
        )
        return LeastSquaresStep(
            x,
            outputs,
            (add_scaled(1, w, factor, displacement, reuse=True), *relaxed_outputs),
            abs(squared_displacement),
        )
