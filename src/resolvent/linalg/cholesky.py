"""Least squares by a cached factorisation, for matrices and small operators."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from resolvent.backend.arrays import (
    Array,
    cast,
    convert_like,
    get_namespace,
    is_complex,
    is_double,
    is_on_device,
    is_tensor,
    to_numpy,
    zeros,
)
from resolvent.backend.autograd import apply_linear
from resolvent.backend.constant import DeviceCachedArray
from resolvent.linalg.least_squares import LeastSquares, QuadraticTerm, compute_negative_gradient
from resolvent.linalg.spectral import SpectralLeastSquares
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import (
    Matrix,
    as_dense,
    compute_gram,
    conjugate_transpose,
    is_sparse,
    to_double_precision,
)
from resolvent.operators.selection import Layout

# The largest matrix order for a dense factorisation.
_MAX_DENSE_ORDER = 5000
# The largest order if an operator has no explicit matrix, and must be applied to each unit vector.
_MAX_PROBED_ORDER = 600
_MAX_BANDWIDTH = 32
# The initial diagonal shift, relative to the diagonal, that lets a singular matrix be factorised.
_MIN_RELATIVE_SHIFT = 1e-14

Solver = Callable[[Array], Array]


def _factorise_with_shift(factorise: Callable[[np.ndarray], Any], diagonal: np.ndarray, ridge: float = 0.0) -> Any:
    """Return `factorise(shift)` for the smallest diagonal shift that succeeds, counting the `ridge` already present."""
    for shift in _MIN_RELATIVE_SHIFT * 100.0 ** np.arange(7):
        try:
            return factorise(np.where(diagonal.real > 0, np.maximum(shift * diagonal.real - ridge, 0.0), 1.0))
        except np.linalg.LinAlgError:
            continue
    raise ValueError("a least-squares step could not be factorised: the operators return NaN or infinity")


def compute_cholesky_factor(matrix: Array, ridge: float = 0.0) -> np.ndarray:
    """Return the lower triangular L with ``L L* = matrix``, which must be positive semidefinite up to rounding."""
    return _factorise_with_shift(lambda shift: np.linalg.cholesky(matrix + np.diag(shift)), matrix.diagonal(), ridge)


def create_cholesky_solver(matrix: Array, ridge: float = 0.0) -> tuple[Solver, bool]:
    """Return a function that solves systems with `matrix`, and whether a small pivot makes it lose many digits."""
    from scipy.linalg.blas import get_blas_funcs

    # NumPy factorises and SciPy's single-threaded routine substitutes, so their two thread pools never compete.
    lower = np.asfortranarray(compute_cholesky_factor(matrix, ridge))
    substitute = get_blas_funcs("trsv", (lower,))
    cached_factor = DeviceCachedArray(lower)

    def solve_system(rhs: Array) -> Array:
        if is_complex(rhs) and not is_complex(lower):
            return solve_system(rhs.real) + 1j * solve_system(rhs.imag)
        if not is_tensor(rhs):
            return substitute(lower, substitute(lower, rhs, lower=1), lower=1, trans=2)
        factor = cached_factor.to_match(rhs)
        solve_triangular = get_namespace(rhs).linalg.solve_triangular
        intermediate = solve_triangular(factor, rhs.to(factor.dtype)[:, None], upper=False)
        return solve_triangular(factor.mH, intermediate, upper=True)[:, 0]

    has_small_pivot = bool(np.any(abs(lower.diagonal()) ** 2 < 1e-6 * matrix.diagonal().real))
    return solve_system, has_small_pivot


def _compute_bandwidth(matrix: Any) -> int:
    rows, columns = matrix.nonzero()
    return int(np.abs(rows - columns).max(initial=0))


def _create_banded_solver(matrix: Any) -> Solver:
    import scipy.linalg

    bands = np.array([np.pad(matrix.diagonal(-k), (0, k)) for k in range(_compute_bandwidth(matrix) + 1)])
    factor = _factorise_with_shift(
        lambda shift: scipy.linalg.cholesky_banded([bands[0] + shift, *bands[1:]], lower=True), bands[0]
    )

    def solve_system(rhs: Array) -> Array:
        return convert_like(scipy.linalg.cho_solve_banded((factor, True), to_numpy(rhs), check_finite=False), rhs)

    return lambda rhs: apply_linear(solve_system, solve_system, rhs)


class FactorisedLeastSquares(LeastSquares):
    """The solver that factorises Σ wᵢLᵢ*Lᵢ. Nothing is factorised until `set_weights` is called."""

    description = "a Cholesky factorisation"
    _needs_refining = False

    def __init__(self, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array) -> None:
        super().__init__(fixed, operators, like)
        self._shape = self.all_operators[0].input_shape
        self.order = math.prod(self._shape)
        """The number of rows of the factorised matrix."""
        self._may_need_gradient = any(
            operator.is_learned or (is_tensor(like) and operator.basis != "proved") for operator in self.all_operators
        )

    @classmethod
    def try_create(
        cls, fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array
    ) -> "LeastSquares | None":
        candidates = (
            solver_class(fixed, operators, like)
            for solver_class in (_WideLeastSquares, _BandedLeastSquares, FactorisedLeastSquares)
        )
        return next((candidate for candidate in candidates if candidate.is_applicable()), None)

    @cached_property
    def _matrices(self) -> list[Any]:
        return [None if operator.gram_scale else operator.matrix() for operator in self.all_operators]

    def _has_explicit_matrices(self) -> bool:
        return all(
            matrix is not None or operator.gram_scale for matrix, operator in zip(self._matrices, self.all_operators)
        )

    def is_applicable(self) -> bool:
        return self.order <= _MAX_PROBED_ORDER or (self.order <= _MAX_DENSE_ORDER and self._has_explicit_matrices())

    def estimate_cost(self) -> tuple[float, float]:
        """Return the flop count to build the matrix and factorise it a few times, and the entries read per solve."""
        dense = sum(matrix.size for matrix in self._matrices if isinstance(matrix, np.ndarray))
        return dense * self.order + 4 * self.order**3, self.order**2

    @cached_property
    def _normal_matrices(self) -> list[Any]:
        return [
            operator.gram_scale or self._build_normal_matrix(operator, matrix)
            for operator, matrix in zip(self.all_operators, self._matrices)
        ]

    def _build_normal_matrix(self, operator: LinearOperator, matrix: Any) -> Any:
        if isinstance(operator, Matrix) and len(self._shape) == 1:
            return operator.gram
        if matrix is not None:
            return compute_gram(matrix)
        unit_vectors = convert_like(
            np.eye(self.order, dtype=complex if is_complex(self.like) else float), cast(self.like, double=True)
        )
        return np.stack([to_numpy(operator.adjoint(operator(u.reshape(self._shape)))).ravel() for u in unit_vectors], 1)

    @cached_property
    def _fixed_rhs(self) -> Array:
        return sum(term.weight * term.operator.adjoint(term.target) for term in self.fixed if term.target is not None)

    def _split_weighted_normals(self) -> tuple[float, list[Any]]:
        """Return Σ wᵢLᵢ*Lᵢ as the coefficient of the identity and a list of the other terms."""
        scaled = [w * normal for w, normal in zip(self.all_weights, self._normal_matrices)]
        ridge = sum(normal for normal in scaled if isinstance(normal, float))
        return ridge, [normal for normal in scaled if not isinstance(normal, float)]

    def set_weights(self, weights: Sequence[float]) -> None:
        super().set_weights(weights)
        ridge, others = self._split_weighted_normals()
        self._solve, self._needs_refining = create_cholesky_solver(
            sum(map(as_dense, others), ridge * np.eye(self.order)), ridge
        )

    def solve(self, targets: Sequence[Array]) -> tuple[Array, dict[int, Array]]:
        if self._needs_refining and not is_double(self.like):
            return self._solve_in_double(targets), {}
        scale, adjoint_sum = self.sum_weighted_adjoints(range(len(targets)), targets)
        x = self._apply_inverse(self._fixed_rhs + scale * adjoint_sum)
        if self._needs_refining or self._may_need_gradient:
            # One step of iterative refinement, with the residual computed through the operators, restores the digits
            # lost in forming L*L. It also gives autograd the dependence of the solution on the operators.
            x = x + self._apply_inverse(compute_negative_gradient(self.list_terms(targets), x))
        return x, {}

    def _solve_in_double(self, targets: Sequence[Array]) -> Array:
        """Solve a nearly singular system, which would amplify float32 rounding errors in its right-hand side."""
        terms = [
            QuadraticTerm(weight, operator, None if target is None else cast(target, double=True))
            for weight, operator, target in self.list_terms(targets)
        ]
        x = zeros(self._shape, cast(self.like, double=True))
        for _ in range(2):
            x = x + self._apply_inverse(compute_negative_gradient(terms, x))
        return cast(x, double=False)

    def _apply_inverse(self, rhs: Array) -> Array:
        like = cast(self.like, double=True) if is_double(rhs) else self.like
        return convert_like(self._solve(rhs.reshape(-1)).reshape(self._shape), like)


class _BandedLeastSquares(FactorisedLeastSquares):
    """The solver for sparse operators whose normal matrices are banded."""

    description = "a banded Cholesky factorisation"

    def is_applicable(self) -> bool:
        matrices = [matrix for matrix in self._matrices if matrix is not None]
        if (
            is_on_device(self.like)
            or self.order < 100
            or not self._has_explicit_matrices()
            or not all(map(is_sparse, matrices))
        ):
            return False
        # L*L couples any two columns that have a non-zero entry in the same row.
        csr_matrices = [matrix.tocsr().sorted_indices() for matrix in matrices]
        nonempty_rows = [np.flatnonzero(np.diff(csr.indptr)) for csr in csr_matrices]
        spans = [
            csr.indices[csr.indptr[i + 1] - 1] - csr.indices[csr.indptr[i]]
            for csr, i in zip(csr_matrices, nonempty_rows)
        ]
        return all(span.max(initial=0) <= _MAX_BANDWIDTH for span in spans)

    def estimate_cost(self) -> tuple[float, float]:
        return 1e4 * self.order, 50 * self.order

    def set_weights(self, weights: Sequence[float]) -> None:
        import scipy.sparse

        self.weights = list(weights)
        ridge, others = self._split_weighted_normals()
        self._solve = _create_banded_solver(sum(others, ridge * scipy.sparse.eye_array(self.order, format="csr")))


class _WideLeastSquares(FactorisedLeastSquares):
    """The solver for a multiple of the identity plus a matrix A with few rows. It factorises AA* plus a diagonal."""

    description = "a Cholesky factorisation over the matrices' rows"

    def is_applicable(self) -> bool:
        self._wide_positions = [index for index, operator in enumerate(self.all_operators) if not operator.gram_scale]
        self._isometry_positions = [index for index, operator in enumerate(self.all_operators) if operator.gram_scale]
        self._sizes = [math.prod(self.all_operators[index].output_shape) for index in self._wide_positions]
        columns = self.order
        self.order = sum(self._sizes)
        has_few_rows = (
            0 < self.order <= min(0.75 * columns, _MAX_DENSE_ORDER) and columns > 100 and not self._may_need_gradient
        )
        return (
            has_few_rows
            and bool(self._isometry_positions)
            and all(term.weight for term in self.fixed)
            and self._has_explicit_matrices()
        )

    @cached_property
    def _row_gram(self) -> np.ndarray:
        blocks = [to_double_precision(self._matrices[index]) for index in self._wide_positions]
        return np.block([[as_dense(a @ conjugate_transpose(b)) for b in blocks] for a in blocks])

    def set_weights(self, weights: Sequence[float]) -> None:
        self.weights = list(weights)
        self._term_weights = self.all_weights
        self._ridge = sum(
            self._term_weights[index] * (self.all_operators[index].gram_scale or 0.0)
            for index in self._isometry_positions
        )
        self._row_shifts = [self._ridge / self._term_weights[index] for index in self._wide_positions]
        self._solve, _ = create_cholesky_solver(self._row_gram + np.diag(np.repeat(self._row_shifts, self._sizes)))

    def solve(self, targets: Sequence[Array]) -> tuple[Array, dict[int, Array]]:
        all_targets = [*(term.target for term in self.fixed), *targets]
        all_targets = [
            zeros(operator.output_shape, self.like) if t is None else t
            for operator, t in zip(self.all_operators, all_targets)
        ]
        x: Array = sum(
            self._term_weights[i] / self._ridge * self.all_operators[i].adjoint(all_targets[i])
            for i in self._isometry_positions
        )
        layout = Layout(tuple(self.all_operators[i].output_shape for i in self._wide_positions))
        residual = layout.join([all_targets[i] - self.all_operators[i](x) for i in self._wide_positions])
        multipliers = layout.split(self._solve(residual))
        operator_outputs = {}
        for index, multiplier, row_shift in zip(self._wide_positions, multipliers, self._row_shifts):
            multiplier = convert_like(multiplier, self.like)
            x = x + self.all_operators[index].adjoint(multiplier)
            operator_outputs[index - len(self.fixed)] = all_targets[index] - row_shift * multiplier
        return x, operator_outputs


def create_exact_solver(
    fixed: Sequence[QuadraticTerm], operators: Sequence[LinearOperator], like: Array
) -> LeastSquares | None:
    """Return the cheapest exact solver for these operators, or None if there is none."""
    spectral = SpectralLeastSquares.try_create(fixed, operators, like)
    return spectral or FactorisedLeastSquares.try_create(fixed, operators, like)
