"""Exact least squares by a Fourier or cosine transform."""

from collections.abc import Sequence

import numpy as np

from resolvent.backend.arrays import Array, conjugate, convert_like, get_namespace, is_complex, max_abs
from resolvent.backend.cpu.jit import MIN_KERNEL_SIZE, jit_kernel
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.fft.bases import CosineBasis, FourierBasis, SpectralBasis
from resolvent.backend.vectors import add_scaled
from resolvent.linalg.aliased import AliasedLeastSquares
from resolvent.linalg.least_squares import LeastSquares, QuadraticTerm, find_transform_axes, list_operators
from resolvent.operators.linear import LinearOperator


@jit_kernel
def _divide_spectrum(start: int, stop: int, spectrum: Array, scale: float, fixed: Array, inverse: Array) -> None:
    inverse = inverse[start:stop]
    for batch in range(len(spectrum)):
        out = spectrum[batch, start:stop]
        fixed_row = fixed[batch, start:stop]
        for i in range(len(out)):
            out[i] = (scale * out[i] + fixed_row[i]) * inverse[i]


@jit_kernel
def _divide_and_filter(
    start: int,
    stop: int,
    spectrum: Array,
    scale: float,
    filtered: Array,
    weight: float,
    response: Array,
    inverse: Array,
) -> None:
    inverse = inverse[start:stop]
    response = response[start:stop]
    for batch in range(len(spectrum)):
        out = spectrum[batch, start:stop]
        filtered_spectrum = filtered[batch, start:stop]
        for i in range(len(out)):
            out[i] = (scale * out[i] + weight * np.conj(response[i]) * filtered_spectrum[i]) * inverse[i]
            filtered_spectrum[i] = response[i] * out[i]


class SpectralLeastSquares(LeastSquares):
    """The solver for operators whose normal operators are all diagonal in one spectral basis."""

    def __init__(
        self,
        fixed: Sequence[QuadraticTerm],
        operators: Sequence[LinearOperator],
        like: Array,
        basis: SpectralBasis,
        normal_spectra: list,
    ) -> None:
        super().__init__(fixed, operators, like)
        self._basis = basis
        self._normal_spectra = normal_spectra
        kind = "Fourier" if isinstance(basis, FourierBasis) else "cosine"
        self.description = f"{kind} transforms of {' x '.join(map(str, basis.shape))}" if basis.axes else "division"
        # Filters are applied in the transform domain, which saves a pair of transforms for each.
        responses = {index: self._get_response(operator) for index, operator in enumerate(operators)}
        self._filters = {index: response for index, response in responses.items() if response is not None}
        self._unfiltered_indices = [index for index in responses if index not in self._filters]
        self._fixed_spectrum: Array = None
        for term in (term for term in fixed if term.target is not None):
            response = self._get_response(term.operator)
            spectrum = basis.forward(term.operator.adjoint(term.target) if response is None else term.target)
            spectrum = spectrum * (term.weight if response is None else term.weight * conjugate(response))
            self._fixed_spectrum = spectrum if self._fixed_spectrum is None else self._fixed_spectrum + spectrum

    @classmethod
    def try_create(
        cls, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array
    ) -> LeastSquares | None:
        all_operators = list_operators(fixed, operators)
        shape = all_operators[0].input_shape
        axes = find_transform_axes(all_operators)
        if axes is None:
            return None
        for basis in CosineBasis(shape, axes), FourierBasis(shape, axes, real=not is_complex(like)):
            normal_spectra = [operator.get_normal_spectrum(basis, like) for operator in all_operators]
            if all(normal is not None for normal in normal_spectra):
                return cls(fixed, operators, like, basis, normal_spectra)
        return AliasedLeastSquares.try_create(fixed, operators, like)

    def _get_response(self, operator: LinearOperator) -> Array | None:
        return operator.get_spectrum(self._basis, self.like) if operator.mixed_axes else None

    def set_weights(self, weights: Sequence[float]) -> None:
        super().set_weights(weights)
        total = sum(w * normal for w, normal in zip(self.all_weights, self._normal_spectra))
        total = convert_like(np.asarray(total), self.like) if isinstance(total, float) else total
        # The right-hand side is zero at frequencies in the null space of all operators, so any finite inverse is valid
        # there.
        is_null = total <= 1e-14 * max_abs(total)
        self._inverse = get_namespace(self.like).where(is_null, 0.0, 1 / (total + is_null))

    def solve(self, targets: Sequence[Array]) -> tuple[Array, dict[int, Array]]:
        basis = self._basis
        scale, adjoint_sum = (
            self.sum_weighted_adjoints(self._unfiltered_indices, targets) if self._unfiltered_indices else (0.0, None)
        )
        spectra = basis.transform_all(
            basis.forward,
            [targets[index] for index in self._filters] + ([adjoint_sum] if self._unfiltered_indices else []),
        )
        spectrum = spectra.pop() if self._unfiltered_indices else None
        filtered = dict(zip(self._filters, spectra))
        del adjoint_sum, spectra
        if not self._try_fused_solve(scale, spectrum, filtered):
            parts = [self.weights[i] * conjugate(self._filters[i]) * filtered[i] for i in filtered]
            parts += [] if self._fixed_spectrum is None else [self._fixed_spectrum]
            if spectrum is not None:
                parts.append(add_scaled(1, parts.pop(), scale, spectrum) if parts else scale * spectrum)
            spectrum = sum(parts[1:], parts[0]) * self._inverse
            filtered = {index: response * spectrum for index, response in self._filters.items()}
        x, *operator_outputs = basis.transform_all(basis.inverse, [spectrum, *filtered.values()])
        return x, dict(zip(filtered, operator_outputs))

    def _try_fused_solve(self, scale: float, spectrum: Array, filtered: dict[int, Array]) -> bool:
        """Do the arithmetic of `solve` in place and in one pass, and return whether that was possible.

        The kernels cover two cases: a fixed right-hand side without varying filters, and one varying filter without a
        fixed right-hand side.
        """
        axes = self._basis.axes
        ndim = len(self._basis.shape)
        if not isinstance(spectrum, np.ndarray) or spectrum.size < MIN_KERNEL_SIZE or not spectrum.flags.c_contiguous:
            return False
        if not axes or axes != tuple(range(axes[0], ndim)) or len(filtered) + (self._fixed_spectrum is not None) != 1:
            return False
        inverse = self._inverse.ravel()
        scalar_type = self._inverse.dtype.type
        rows = spectrum.reshape(-1, inverse.size)
        ranges = split_range(inverse.size, 2 * spectrum.size)
        if not filtered:
            run_parallel(
                _divide_spectrum, ranges, rows, scalar_type(scale), self._fixed_spectrum.reshape(rows.shape), inverse
            )
            return True
        ((index, filtered_spectrum),) = filtered.items()
        if not filtered_spectrum.flags.c_contiguous:
            return False
        weight = scalar_type(self.weights[index])
        response = self._filters[index].ravel()
        run_parallel(
            _divide_and_filter,
            ranges,
            rows,
            scalar_type(scale),
            filtered_spectrum.reshape(rows.shape),
            weight,
            response,
            inverse,
        )
        return True
