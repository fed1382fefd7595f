"""Corrections of the vᵢ that make Σ Lᵢ*vᵢ vanish to rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from resolvent.backend.arrays import Array, convert_like, get_namespace, is_complex, max_abs, sample_normal_like
from resolvent.backend.fft.bases import CosineBasis, FourierBasis, SpectralBasis
from resolvent.backend.vectors import add_scaled, dot, norm
from resolvent.certificates.stationarity import RESIDUAL_TOL, StationarityResidual
from resolvent.operators.filters.gradient import Gradient
from resolvent.operators.linear import LinearOperator

type LinearMap = Callable[[Array], Array]

_TARGET_RESIDUAL = RESIDUAL_TOL / 100
_REFINEMENT_COUNT = 3
_POWER_ITERATIONS = 12
_MIN_STAGNATION_STEPS = 100


def _create_bases(like: Array, axes: tuple[int, ...]) -> tuple[SpectralBasis, SpectralBasis]:
    return CosineBasis(tuple(like.shape), axes), FourierBasis(tuple(like.shape), axes, real=not is_complex(like))


def _create_spectral_inverse(basis: SpectralBasis, spectrum: Array) -> LinearMap:
    """Return the pseudo-inverse of the operator that has the eigenvalues `spectrum` in `basis`."""
    is_null = spectrum <= 1e-14 * max_abs(spectrum)
    inverse = get_namespace(spectrum).where(is_null, 0.0, 1 / (spectrum + is_null))
    return lambda residual: basis.inverse(basis.forward(residual) * inverse)


def uses_diagonal_preconditioner(stationarity: StationarityResidual) -> bool:
    """Return whether the preconditioner is diagonal, in which case a block's weight may be an array."""
    return stationarity.has_matrix and not any(isinstance(L, Gradient) for L in stationarity.operators)


def create_preconditioner(stationarity: StationarityResidual, weights: Sequence[Array]) -> LinearMap:
    """Return the inverse of an upper bound on Σ weightsᵢ·Lᵢ*Lᵢ that is diagonal, or diagonal in a transform."""
    if uses_diagonal_preconditioner(stationarity):
        return _create_diagonal_preconditioner(stationarity, weights)
    operators, like = stationarity.operators, stationarity.like
    gradient = next((operator for operator in operators if isinstance(operator, Gradient)), None)
    axes = tuple(sorted({axis for L in operators for axis in (*(L.mixed_axes or ()), *L.envelope_axes)}))
    cosine, fourier = _create_bases(like, axes)
    is_periodic = (
        gradient.periodic
        if gradient
        else any(
            L.get_normal_spectrum(cosine, like) is None and L.get_normal_spectrum(fourier, like) is not None
            for L in operators
        )
    )
    basis = fourier if is_periodic else cosine
    spectrum = sum(weight * _bound_normal_spectrum(L, basis, like) for weight, L in zip(weights, operators) if weight)
    if not getattr(spectrum, "shape", ()):
        return lambda residual: residual / (float(spectrum) or 1.0)
    return _create_spectral_inverse(basis, spectrum)


def _bound_normal_spectrum(operator: LinearOperator, basis: SpectralBasis, like: Array) -> Array:
    if (spectrum := operator.get_normal_spectrum(basis, like)) is not None:
        return spectrum
    if envelope := operator.get_normal_envelope(basis, like):
        shape, scale = envelope
        return scale.value * (shape if isinstance(shape, float) else convert_like(shape, like))
    return operator.get_norm_bound(like).value ** 2


def _create_diagonal_preconditioner(stationarity: StationarityResidual, weights: Sequence[Array]) -> LinearMap:
    diagonal = sum(weight * squares for weight, squares in zip(weights, stationarity.squared_column_norms))
    diagonal = diagonal + (diagonal == 0)
    root = diagonal**0.5
    vector, eigenvalue = sample_normal_like(stationarity.like.shape, stationarity.like), 1.0
    for _ in range(_POWER_ITERATIONS):
        vector = vector / (root * (norm(vector) or 1.0))
        vector = sum(w * L.adjoint(L(vector)) for w, L in zip(weights, stationarity.operators)) / root
        eigenvalue = norm(vector) or 1.0
    inverse = 1 / (1.1 * eigenvalue * diagonal)
    return lambda residual: inverse * residual


@dataclass(frozen=True)
class DirectSolver:
    """The block whose operator has a cheap pseudo-inverse, and which cancels the residual within its range."""

    index: int
    solve: LinearMap
    """Maps a residual r to the least-norm δ for which L*δ is the component of r in the range."""
    project_on_complement: LinearMap | None
    """The projection on what is left; None if the range is the whole space."""


def _create_direct_solver(index: int, operator: LinearOperator, mask: Array, like: Array) -> DirectSolver | None:
    is_full = bool(mask.all())
    if (gram_scale := operator.gram_scale) and is_full:
        return DirectSolver(index, lambda residual: operator(residual) / gram_scale, None)
    if frame_scale := operator.frame_scale:
        factor = mask / frame_scale
        return DirectSolver(
            index, lambda residual: factor * operator(residual), lambda r: r - operator.adjoint(factor * operator(r))
        )
    if not (isinstance(operator, Gradient) and is_full):
        return None
    axes = operator.axes
    basis = _create_bases(like, axes)[operator.periodic]
    solve_poisson = _create_spectral_inverse(basis, operator.get_normal_spectrum(basis, like))
    return DirectSolver(
        index,
        lambda residual: operator(solve_poisson(residual)),
        lambda residual: get_namespace(like).mean(residual, axis=axes, keepdims=True) + like,
    )


def select_direct_solver(
    stationarity: StationarityResidual, masks: Sequence[Array], priorities: Sequence[int]
) -> DirectSolver | None:
    """Return the solver with the largest range; among those with nearly full range, the one of highest priority."""
    best, best_rank = None, (0.0, 0, False)
    for index, (operator, mask) in enumerate(zip(stationarity.operators, masks)):
        coverage = float(mask.sum()) / math.prod(stationarity.like.shape)
        rank = min(coverage, 0.9), priorities[index], not isinstance(operator, Gradient)
        if (
            coverage
            and rank > best_rank
            and (solver := _create_direct_solver(index, operator, mask, stationarity.like))
        ):
            best, best_rank = solver, rank
    return best


@dataclass(frozen=True)
class Corrector:
    """Cancels the residual by changing only the entries in `masks`.

    `direct_solver` cancels the component in its range. Conjugate gradients on the other blocks, weighted by
    `weights`, cancel the rest, which for total variation is only the mean of each channel.
    """

    stationarity: StationarityResidual
    masks: Sequence[Array]
    weights: Sequence[Array]
    precondition: LinearMap
    direct_solver: DirectSolver | None

    def cancel_residual(self, points: Sequence[Array], max_cg_steps: int) -> list[Array] | None:
        """Return the corrected `points`, or None if their residual does not fall to rounding level."""
        points, solver = list(points), self.direct_solver
        scale = self.stationarity.compute_scale(points)
        residual = self.stationarity.compute_residual(points)
        for _ in range(_REFINEMENT_COUNT):
            if self.stationarity.compute_relative_norm(residual, scale) <= _TARGET_RESIDUAL:
                break
            if solver is None or solver.project_on_complement:
                multiplier, has_converged = self._solve_normal_equations(residual, scale, max_cg_steps)
                if not has_converged:
                    return None
                for index, change in self._compute_changes(multiplier):
                    points[index] = points[index] - change
                    residual = residual - self.stationarity.operators[index].adjoint(change)
            if solver:
                points[solver.index] = points[solver.index] - solver.solve(residual)
            residual = self.stationarity.compute_residual(points)
        return points if self.stationarity.compute_relative_norm(residual, scale) <= RESIDUAL_TOL / 2 else None

    def _compute_changes(self, multiplier: Array) -> list[tuple[int, Array]]:
        excluded = self.direct_solver.index if self.direct_solver else None
        blocks = enumerate(zip(self.stationarity.operators, self.masks, self.weights))
        return [
            (index, weight * mask * operator(multiplier))
            for index, (operator, mask, weight) in blocks
            if index != excluded and mask.any()
        ]

    def _project_on_complement(self, array: Array) -> Array:
        solver = self.direct_solver
        return solver.project_on_complement(array) if solver and solver.project_on_complement else array

    def _solve_normal_equations(self, residual: Array, scale: Array, max_steps: int) -> tuple[Array, bool]:
        """Return the multiplier from preconditioned conjugate gradients, and whether it cancels `residual`."""
        residual = self._project_on_complement(residual)
        multiplier = direction = self.stationarity.like
        energy, best_error, best_step = 1.0, math.inf, 0
        for step in range(max_steps + 1):
            error = self.stationarity.compute_relative_norm(residual, scale)
            if error < best_error / 2:
                best_error, best_step = error, step
            # The system is singular and inconsistent if the movable entries cannot cancel the residual.
            has_stagnated = step > 2 * best_step + _MIN_STAGNATION_STEPS or not error < 1e4 * best_error
            if error <= _TARGET_RESIDUAL or has_stagnated or step == max_steps:
                break
            preconditioned = self._project_on_complement(self.precondition(residual))
            previous_energy, energy = energy, dot(residual, preconditioned)
            direction = add_scaled(1, preconditioned, energy / previous_energy, direction)
            product = self.stationarity.like
            for index, change in self._compute_changes(direction):
                product = product + self.stationarity.operators[index].adjoint(change)
            curvature = dot(direction, product)
            if not (curvature > 0 and energy > 0):
                break
            multiplier = add_scaled(1, multiplier, energy / curvature, direction)
            residual = add_scaled(1, residual, -energy / curvature, self._project_on_complement(product))
        return multiplier, error <= RESIDUAL_TOL / 4
