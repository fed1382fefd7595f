"""Solvers and preconditioners for (A*A + weight·I)x = A*y that use the structure of A."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal

from resolvent.backend.arrays import Array, convert_like, is_complex, sample_normal_like, to_numpy, zeros
from resolvent.backend.fft.bases import CosineBasis, FourierBasis, SpectralBasis
from resolvent.backend.vectors import dot, norm
from resolvent.linalg.cholesky import create_cholesky_solver
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import Matrix, as_dense, is_sparse, to_double_precision
from resolvent.planning.ridge.spectrum import Spectrum

# The largest order of a factorisation: for a dense matrix, a sparse one, and an operator applied to unit vectors.
_MAX_DENSE_ORDER = 4000
_MAX_SPARSE_ORDER = 1500
_MAX_MATERIALISED_ORDER = 600
# A few seconds of work, and at most 160 MB for the dense matrix.
_MAX_SVD_OPERATIONS = 4e9


class RidgeSystem:
    """The system of an operator without structure: no preconditioner, and Lanczos quadrature for the spectrum."""

    description = "conjugate gradients, because the operator has no structure that gives a direct solution"
    is_direct = False
    can_materialise = False
    """Whether A is a matrix that is small enough for `materialise_matrix` and a singular value decomposition."""

    def __init__(self, operator: LinearOperator) -> None:
        self.operator = operator
        self.measurement_count = math.prod(operator.output_shape)

    @cached_property
    def diagonal(self) -> np.ndarray | None:
        """The diagonal of A*A, of shape (n_columns, 1), if A is a matrix."""
        if not isinstance(self.operator, Matrix):
            return getattr(self.operator, "normal_diagonal", None)
        entries = self.operator.entries
        if is_sparse(entries):
            return np.asarray(abs(to_double_precision(entries)).power(2).sum(0)).reshape(-1, 1)
        parts = (entries.real, entries.imag) if is_complex(entries) else (entries,)
        return np.sum([np.einsum("ij,ij->j", part, part, dtype=float) for part in parts], axis=0)[:, None]

    def compute_initial_point(self, y: Array, weight: float) -> Array:
        return zeros(self.operator.input_shape, y)

    def apply_preconditioner(self, v: Array, weight: float) -> Array:
        """Return an approximation of (A*A + weight·I)⁻¹v."""
        return v

    def has_factor(self, weight: float) -> bool:
        """Return whether the preconditioner is a Cholesky factorisation."""
        return False

    def materialise_matrix(self) -> np.ndarray:
        """Return A as a dense array in double precision."""
        raise NotImplementedError

    def bound_objective_error(self, residual: Array, weight: float) -> float:
        """Return a bound on the objective error from the `residual` of the system, or infinity if there is none."""
        return math.inf

    def iterate_spectra(self, y: Array) -> Iterator[Spectrum]:
        """Yield approximations of the spectrum with decreasing `min_weight`."""
        probe_count = max(1, min(20, 20_000 // self.measurement_count))
        probes = (sample_normal_like(y.shape, y, seed) for seed in range(probe_count))
        processes = [self._iterate_lanczos(y), *(self._iterate_lanczos(probe / abs(probe)) for probe in probes)]
        tridiagonals: list[list[tuple[float, float]]] = [[] for _ in processes]
        energy = dot(y, y)
        for step_count in (32, 64, 128, 256, 512, 1024, 2048):
            for process, rows in zip(processes, tridiagonals):
                rows += islice(process, step_count - len(rows))
            (values, fractions), *probe_quadratures = map(_compute_quadrature, tridiagonals)
            nodes, node_weights = map(np.concatenate, zip(*probe_quadratures))
            density = nodes, node_weights * math.prod(y.shape) / probe_count
            spectrum = Spectrum.create(values, energy * fractions, energy, self.measurement_count, density)
            resolution = values.max() * (4 / step_count) ** 2
            if min(values.min(), nodes.min()) > 10 * resolution or max(map(len, tridiagonals)) < step_count:
                yield spectrum
                return
            yield replace(spectrum, min_weight=resolution)

    def _iterate_lanczos(self, vector: Array) -> Iterator[tuple[float, float]]:
        """Yield the diagonal and off-diagonal entries of the Lanczos matrix of AA*, started at `vector`."""
        current = vector / (norm(vector) or 1.0)
        previous = vector
        off_diagonal = 0.0
        while True:
            residual = self.operator(self.operator.adjoint(current)) - off_diagonal * previous
            diagonal = dot(current, residual)
            residual = residual - diagonal * current
            off_diagonal = norm(residual)
            yield diagonal, off_diagonal
            if not off_diagonal > 1e-12 * diagonal:
                return
            current, previous = residual / off_diagonal, current


def _compute_quadrature(rows: list[tuple[float, float]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of the Gauss quadrature of a Lanczos matrix."""
    diagonal, off_diagonal = np.transpose(rows)
    values, vectors = eigh_tridiagonal(diagonal, off_diagonal[:-1])
    return values, vectors[0] ** 2


class _DirectSystem(RidgeSystem):
    """A system whose preconditioner is its inverse, up to rounding."""

    is_direct = True

    def compute_initial_point(self, y: Array, weight: float) -> Array:
        return self.apply_preconditioner(self.operator.adjoint(y), weight)

    def _build_spectrum(self, y: Array, eigenvalues: np.ndarray, adjoint_energies: np.ndarray) -> Spectrum:
        """Return the spectrum from the eigenvalues of A*A and the squared components of A*y along its eigenvectors."""
        energies = adjoint_energies / np.maximum(eigenvalues, 1e-300)
        return Spectrum.create(eigenvalues, energies, dot(y, y), self.measurement_count)


def _invert_eigenvalues(eigenvalues: Array, weight: float) -> Array:
    """Return 1 / (eigenvalues + weight); for weight 0, the eigenvalues of the pseudo-inverse."""
    is_invertible = eigenvalues + weight > (0 if weight else 1e-13 * eigenvalues.max())
    return is_invertible / (eigenvalues + weight + ~is_invertible)


class _DiagonalSystem(_DirectSystem):
    def __init__(self, operator: LinearOperator, basis: SpectralBasis, eigenvalues: Array) -> None:
        super().__init__(operator)
        self._basis = basis
        self._eigenvalues = eigenvalues
        name = "cosine" if isinstance(basis, CosineBasis) else "Fourier"
        self.description = f"a division in the {name} basis, where the operator is diagonal"

    def apply_preconditioner(self, v: Array, weight: float) -> Array:
        return self._basis.inverse(self._basis.forward(v) * _invert_eigenvalues(self._eigenvalues, weight))

    def iterate_spectra(self, y: Array) -> Iterator[Spectrum]:
        import scipy.fft

        basis = self._basis
        adjoint_output = to_numpy(self.operator.adjoint(y))
        is_cosine = isinstance(basis, CosineBasis)
        full_basis = basis if is_cosine else FourierBasis(basis.shape, basis.axes, real=False)
        eigenvalues = np.asarray(self.operator.get_normal_spectrum(full_basis, adjoint_output))
        eigenvalues = np.broadcast_to(eigenvalues, adjoint_output.shape)
        components = (scipy.fft.dctn if is_cosine else scipy.fft.fftn)(adjoint_output, axes=basis.axes, norm="ortho")
        yield self._build_spectrum(y, eigenvalues.real.ravel(), abs(components).ravel() ** 2)


def factorise_shifted(matrix: np.ndarray, weight: float) -> tuple[Callable[[np.ndarray], np.ndarray], bool]:
    """Return a solver for matrix + weight·I, and whether a small pivot makes it lose many digits."""
    shifted = matrix.astype(np.result_type(matrix, float))
    shifted.flat[:: len(matrix) + 1] += weight
    return create_cholesky_solver(shifted, weight)


class PrimalSystem(_DirectSystem):
    """Factorises A*A + weight·I. `products` provides A as `entries`, A*A as `gram` and AA* as `outer`."""

    description = "a factorisation of A*A (the primal form), because there are no more unknowns than measurements"

    def __init__(self, operator: LinearOperator, products: Any) -> None:
        super().__init__(operator)
        self._products = products
        self._factor_weight = math.nan
        self._has_small_pivot = True
        self._solve_factor: Callable[[np.ndarray], np.ndarray]

    def _get_product_matrix(self) -> Any:
        return self._products.gram

    def materialise_matrix(self) -> np.ndarray:
        return to_double_precision(as_dense(self._products.entries))

    @cached_property
    def matrix(self) -> np.ndarray:
        """The dense matrix that is factorised, without the weight."""
        matrix = self._get_product_matrix()
        return matrix.toarray() if is_sparse(matrix) else matrix

    @cached_property
    def _trace(self) -> float:
        return float(self.matrix.trace().real)

    @cached_property
    def eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(self.matrix)
        return np.maximum(values, 0), vectors

    def _to_eigenbasis(self, v: Array) -> np.ndarray:
        return self.eigenpairs[1].conj().T @ to_numpy(v).reshape(len(self.matrix), -1)

    def _has_accurate_factor(self, weight: float) -> bool:
        """Factorise the matrix for `weight` if necessary, and return whether it has no small pivot."""
        if weight != self._factor_weight:
            self._solve_factor, self._has_small_pivot = factorise_shifted(self.matrix, weight)
            self._factor_weight = weight
        return not self._has_small_pivot

    def has_factor(self, weight: float) -> bool:
        # Cholesky pivots distinguish a column in small units from a null space, but eigenvalues do not.
        return self._has_accurate_factor(weight) or weight >= 1e-11 * self._trace

    def bound_objective_error(self, residual: Array, weight: float) -> float:
        if not self._has_accurate_factor(weight):
            return math.inf
        # This is twice the exact error, as a margin for the rounding errors of the factor.
        return dot(residual, self._solve_shifted(residual, weight))

    def _solve_shifted(self, v: Array, weight: float) -> Array:
        """Return (matrix + weight·I)⁻¹v."""
        if self.has_factor(weight):
            columns = to_numpy(v).reshape(len(self.matrix), -1).T
            solution = np.array([self._solve_factor(column) for column in columns]).T
        else:
            values, vectors = self.eigenpairs
            solution = vectors @ (_invert_eigenvalues(values, weight)[:, None] * self._to_eigenbasis(v))
        return convert_like(solution.reshape(v.shape), v)

    def apply_preconditioner(self, v: Array, weight: float) -> Array:
        return self._solve_shifted(v, weight)

    def iterate_spectra(self, y: Array) -> Iterator[Spectrum]:
        energies = abs(self._to_eigenbasis(self.operator.adjoint(y))) ** 2
        yield self._build_spectrum(y, self.eigenpairs[0].repeat(energies.shape[1]), energies.ravel())


class DualSystem(PrimalSystem):
    """Factorises AA* + weight·I."""

    description = "a factorisation of AA* (the dual form), because there are fewer measurements than unknowns"

    def _get_product_matrix(self) -> Any:
        return self._products.outer

    def bound_objective_error(self, residual: Array, weight: float) -> float:
        return math.inf

    def compute_initial_point(self, y: Array, weight: float) -> Array:
        return self.operator.adjoint(self._solve_shifted(y, weight))

    def apply_preconditioner(self, v: Array, weight: float) -> Array:
        if weight > 1e-8 * self._trace:
            return (v - self.compute_initial_point(self.operator(v), weight)) / weight
        # Woodbury's identity would cancel here. This form is nearly equal on the range of A*, where all iterates lie.
        return self.compute_initial_point(self._solve_shifted(self.operator(v), weight), weight)

    def iterate_spectra(self, y: Array) -> Iterator[Spectrum]:
        energies = abs(self._to_eigenbasis(y)) ** 2
        eigenvalues = self.eigenpairs[0].repeat(energies.shape[1])
        yield Spectrum.create(eigenvalues, energies.ravel(), dot(y, y), self.measurement_count)


def create_matrix_system(
    operator: LinearOperator, products: Any, shape: tuple[int, int], is_dense: bool
) -> RidgeSystem:
    """Return the smaller of the primal and dual systems for a matrix of `shape`, unless both are too large."""
    if min(shape) > (_MAX_DENSE_ORDER if is_dense else _MAX_SPARSE_ORDER):
        return RidgeSystem(operator)
    system = (PrimalSystem if shape[0] >= shape[1] else DualSystem)(operator, products)
    system.can_materialise = math.prod(shape) * max(min(shape), 200) <= _MAX_SVD_OPERATIONS
    return system


def create_system(operator: LinearOperator, like: Array) -> RidgeSystem:
    """Return the system that makes the best use of the structure of `operator`, for data of the type of `like`."""
    shape = operator.input_shape
    axes = operator.mixed_axes
    if axes is not None or operator.gram_scale:
        for basis in CosineBasis(shape, axes or ()), FourierBasis(shape, axes or (), real=not is_complex(like)):
            if (eigenvalues := operator.get_normal_spectrum(basis, like)) is not None:
                eigenvalues = convert_like(np.full(1, eigenvalues), like) if np.isscalar(eigenvalues) else eigenvalues
                return _DiagonalSystem(operator, basis, eigenvalues)
    if isinstance(operator, Matrix):
        matrix = operator
    elif math.prod(shape) <= _MAX_MATERIALISED_ORDER and not is_complex(like):
        unit_vectors = convert_like(np.eye(math.prod(shape)), like)
        matrix = Matrix(np.transpose([to_numpy(operator(unit.reshape(shape))).ravel() for unit in unit_vectors]))
    else:
        return RidgeSystem(operator)
    return create_matrix_system(operator, matrix, matrix.entries.shape, not is_sparse(matrix.entries))
