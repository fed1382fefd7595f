"""Exact least squares with one decimated blur. Each set of aliased frequencies forms a rank-one system."""

import math
from collections.abc import Sequence

import numpy as np

from resolvent.backend.arrays import Array, conjugate, convert_like, copy, get_namespace, is_complex, max_abs, zeros
from resolvent.backend.constant import DeviceCachedArray
from resolvent.backend.cpu.jit import MIN_KERNEL_SIZE, is_kernel_compatible, jit_kernel
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.fft.bases import FourierBasis
from resolvent.backend.vectors import add_scaled
from resolvent.linalg.least_squares import LeastSquares, QuadraticTerm, find_transform_axes, list_operators
from resolvent.operators.filters.downsample import Downsample
from resolvent.operators.linear import LinearOperator


@jit_kernel
def _filter_and_sum(
    start: int, stop: int, out: Array, spectrum: Array, scale: float, inverse: Array, response: Array, aliases: Array
) -> None:
    for coarse in range(start, stop):
        total = out[coarse]
        for row in aliases[coarse]:
            values = spectrum[row]
            damping = inverse[row]
            gain = response[row]
            for i in range(len(total)):
                values[i] = value = scale * damping[i] * values[i]
                total[i] += gain[i] * value


@jit_kernel
def _add_upsampled_rows(start: int, stop: int, spectrum: Array, repeated: Array, gains: Array, aliases: Array) -> None:
    for coarse in range(start, stop):
        source = repeated[coarse]
        for row in aliases[coarse]:
            values = spectrum[row]
            gain = gains[row]
            for i in range(len(source)):
                values[i] += gain[i] * source[i]


class _Aliasing:
    """The maps between the spectrum of an image and the full spectrum of its decimated samples.

    A spectrum is processed as rows, each of which spans the last transformed axis and all later axes.
    """

    def __init__(self, basis: FourierBasis, operator: Downsample) -> None:
        last_axis = basis.axes[-1]
        shape = basis.shape
        coarse_shape = operator.output_shape
        self.coarse = FourierBasis(coarse_shape, basis.axes, real=False)
        self._alias_count = math.prod(operator.factors)
        self._length = shape[last_axis]
        self._stored_length = basis.get_frequencies(last_axis).size
        self._coarse_length = coarse_shape[last_axis]
        self.shape = (*shape[:last_axis], self._stored_length, *shape[last_axis + 1 :])
        self._coarse_row_count = math.prod(coarse_shape[:last_axis])
        mirrored = np.arange(self._coarse_row_count).reshape(coarse_shape[:last_axis])
        self._coarse_rows = DeviceCachedArray(np.tile(mirrored, operator.factors[:last_axis]).ravel())
        self._aliases = DeviceCachedArray(
            np.argsort(self._coarse_rows.host, kind="stable").reshape(self._coarse_row_count, -1)
        )
        for axis in basis.axes[:-1]:
            mirrored = mirrored.take(-np.arange(coarse_shape[axis]), axis)
        self._mirrored = DeviceCachedArray(mirrored.ravel())

    def to_rows(self, spectrum: Array) -> Array:
        full = get_namespace(spectrum).broadcast_to(spectrum, self.shape)
        return (spectrum if spectrum.shape == self.shape else copy(full)).reshape(len(self._coarse_rows.host), -1)

    def _sum_last_axis_aliases(self, summed: Array) -> Array:
        """Sum the aliases within each row, after restoring the half of the spectrum that a real FFT omits."""
        xp = get_namespace(summed)
        summed = summed.reshape(self._coarse_row_count, self._stored_length, -1)
        if self._stored_length < self._length:
            missing = xp.flip(
                summed[self._mirrored.to_match(summed), 1 : self._length - self._stored_length + 1], axis=1
            )
            summed = xp.concat([summed, conjugate(missing)], axis=1)
        parts = [
            summed[:, first : first + self._coarse_length] for first in range(0, self._length, self._coarse_length)
        ]
        return (sum(parts[1:], parts[0]) * (1 / self._alias_count)).reshape(self.coarse.shape)

    def sum_aliases(self, rows: Array) -> Array:
        """Return the spectrum of the decimated samples of the image whose spectrum is `rows`."""
        return self._sum_last_axis_aliases(rows[self._aliases.to_match(rows)].sum(1))

    def filter_and_sum_aliases(self, rows: Array, scale: float, inverse: Array, response: Array) -> tuple[Array, Array]:
        """Return ``rows * scale * inverse``, possibly in place, and `sum_aliases` of that times `response`."""
        if not is_kernel_compatible(inverse):
            rows = rows * (scale * inverse)
            return rows, self.sum_aliases(rows * response)
        summed = np.zeros((self._coarse_row_count, rows.shape[1]), rows.dtype)
        ranges = split_range(self._coarse_row_count, 5 * rows.size)
        run_parallel(
            _filter_and_sum, ranges, summed, rows, inverse.dtype.type(scale), inverse, response, self._aliases.host
        )
        return rows, self._sum_last_axis_aliases(summed)

    def add_upsampled(self, rows: Array, coarse: Array, gains: Array) -> Array:
        """Return the spectrum ``rows + gains * U``, where U is that of the `coarse` samples with zeros inserted."""
        coarse = coarse.reshape(self._coarse_row_count, self._coarse_length, -1)
        parts = [
            coarse[:, : self._stored_length - first] for first in range(0, self._stored_length, self._coarse_length)
        ]
        repeated = get_namespace(coarse).concat(parts, axis=1).reshape(self._coarse_row_count, -1)
        if not isinstance(rows, np.ndarray) or rows.size < MIN_KERNEL_SIZE:
            return (rows + gains * repeated[self._coarse_rows.to_match(rows)]).reshape(self.shape)
        run_parallel(
            _add_upsampled_rows,
            split_range(self._coarse_row_count, 5 * rows.size),
            rows,
            repeated,
            gains,
            self._aliases.host,
        )
        return rows.reshape(self.shape)


class AliasedLeastSquares(LeastSquares):
    """The solver for one periodic `Downsample` among Fourier-diagonal operators, by Woodbury's identity.

    `position` is the index of the `Downsample` in `all_operators`. `_varying_index` is negative if its term is fixed.
    """

    def __init__(
        self,
        fixed: Sequence[QuadraticTerm],
        operators: Sequence[LinearOperator],
        like: Array,
        basis: FourierBasis,
        position: int,
    ) -> None:
        super().__init__(fixed, operators, like)
        self._basis = basis
        self._position = position
        self._varying_index = position - len(fixed)
        decimated = self.all_operators[position]
        assert isinstance(decimated, Downsample)
        self._aliasing = _Aliasing(basis, decimated)
        self._response = self._aliasing.to_rows(decimated.blur.get_spectrum(basis, like))
        self._other_indices = [index for index in range(len(operators)) if index != self._varying_index]
        others = [term for index, term in enumerate(fixed) if index != position and term.target is not None]
        self._fixed_rhs = sum(term.weight * term.operator.adjoint(term.target) for term in others) if others else None
        target = fixed[position].target if self._varying_index < 0 else None
        self._target = 0.0 if target is None else self._aliasing.coarse.forward(target)
        self.description = f"Fourier transforms of {' x '.join(map(str, basis.shape))}, with aliases folded"

    @classmethod
    def try_create(
        cls, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array
    ) -> "LeastSquares | None":
        all_operators = list_operators(fixed, operators)
        positions = [
            position
            for position, operator in enumerate(all_operators)
            if isinstance(operator, Downsample) and operator.has_exact_aliasing
        ]
        if len(positions) != 1 or not (axes := find_transform_axes(all_operators)):
            return None
        basis = FourierBasis(all_operators[0].input_shape, axes, real=not is_complex(like))
        others = [operator for position, operator in enumerate(all_operators) if position != positions[0]]
        if not any(position != positions[0] for position in range(len(fixed), len(all_operators))):
            return None
        if any(operator.get_normal_spectrum(basis, like) is None for operator in others):
            return None
        return cls(fixed, operators, like, basis, positions[0])

    def set_weights(self, weights: Sequence[float]) -> None:
        super().set_weights(weights)
        term_weights = self.all_weights
        self._weight = term_weights[self._position]
        total = zeros(self._aliasing.shape, self._response.real)
        for scale, operator in zip(term_weights, self.all_operators):
            normal = operator.get_normal_spectrum(self._basis, self.like)
            total = total if normal is None else total + scale * normal
        # A frequency in the null space of all other operators is determined by the samples alone.
        null_threshold = 1e-14 * (max_abs(total) or self._weight)
        inverse = self._aliasing.to_rows(1 / (total + null_threshold))
        self._inverse = inverse * self._aliasing.to_rows(total > null_threshold)
        self._gains = inverse * conjugate(self._response)
        aliased_gain = self._aliasing.sum_aliases(self._gains * self._response).real
        self._coarse_inverse = convert_like(self._weight / (1 + self._weight * aliased_gain), self.like)

    def solve(self, targets: Sequence[Array]) -> tuple[Array, dict[int, Array]]:
        aliasing = self._aliasing
        scale, adjoint_sum = self.sum_weighted_adjoints(self._other_indices, targets)
        spectrum = self._basis.forward(
            adjoint_sum if self._fixed_rhs is None else add_scaled(1, adjoint_sum, 1 / scale, self._fixed_rhs)
        )
        rows, predicted = aliasing.filter_and_sum_aliases(
            aliasing.to_rows(spectrum), scale, self._inverse, self._response
        )
        target = self._target if self._varying_index < 0 else aliasing.coarse.forward(targets[self._varying_index])
        multiplier = (target - predicted) * self._coarse_inverse
        x = self._basis.inverse(aliasing.add_upsampled(rows, multiplier, self._gains))
        if self._varying_index < 0:
            return x, {}
        samples = aliasing.coarse.inverse(target - multiplier * (1 / self._weight))
        return x, {self._varying_index: samples if is_complex(x) else samples.real + 0}
