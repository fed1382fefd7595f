"""The quadratic model of the loss on a working set, and its minimisation together with the penalty.

Costs come from an approximate machine model. Their unit is the time to read one dense matrix entry.
"""

import math

import numpy as np

from resolvent.backend.vectors import dot
from resolvent.linalg.cholesky import compute_cholesky_factor
from resolvent.schemes.working_set import design_kernels, face_kernels, factor_kernels
from resolvent.schemes.working_set import model_kernels as kernels
from resolvent.schemes.working_set.design import Design
from resolvent.schemes.working_set.records import Face, HessianColumns, PenaltyArrays

CALL_COST = 200_000
SPARSE_ENTRY_COST = 10
_MAX_NEWTON_STEPS = 60
# Conjugate gradients use these limits while the support changes. Each Newton step on a stable support extends them.
_INITIAL_CG_MAX_ITER = 30
_INITIAL_CG_RTOL = 0.1
# Relative to the diagonal. A smaller value would lose more digits in the sample-space system than it gains.
_RADIAL_DAMPING = 1e-7
_NO_ROWS = np.empty(0, np.uint32)


def estimate_matmul_cost(multiply_add_count: float) -> float:
    return multiply_add_count / 6


def estimate_cholesky_cost(size: int) -> float:
    return CALL_COST + 40 * size**2 + 2 * estimate_matmul_cost(size**3 / 6)


def allocate_sweep_workspace(penalty: PenaltyArrays, w: np.ndarray) -> np.ndarray | None:
    """Return the buffer for sweeps over blocks, or None if every block is a single coordinate."""
    return None if len(penalty.l1) == len(w) else np.empty(len(w))


def _compute_upper_factor(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(compute_cholesky_factor(matrix).T)


class QuadraticModel:
    """The Hessian H of the loss for a list of features. An intercept has been eliminated by minimisation.

    In the methods, `gradient` is the gradient of the loss at the expansion point, `w` the flattened coefficients,
    and `product` the product of `columns` with the displacement of `w` from the expansion point.
    """

    def __init__(self, columns: HessianColumns, diagonal: np.ndarray, intercept_column: np.ndarray = _NO_ROWS) -> None:
        """`intercept_column` is the unit vector whose inner products with the columns are `columns.means`."""
        self.columns = columns
        self.diagonal = diagonal
        self._intercept_column = intercept_column
        entries_per_column = len(columns.values) / max(len(diagonal), 1)
        is_sparse = columns.kind == kernels.SPARSE
        self._column_cost = SPARSE_ENTRY_COST * (4 + entries_per_column) if is_sparse else columns.n_rows + 40
        self._last_cg_iterations = 10
        self._cg_max_iter = _INITIAL_CG_MAX_ITER
        self._cg_rtol = _INITIAL_CG_RTOL
        self.cost = 0.0
        """The cost of the last call to `minimise_objective`."""
        self._lipschitz: np.ndarray | None = None
        # The Cholesky factor of H + diag(_factor_ridge) on the coordinates _factor_order[:_factor_size].
        self._factor = np.empty((0, 0))
        self._factor_order = np.empty(0, np.int64)
        self._factor_size = 0
        self._factor_ridge = np.empty(0)

    @classmethod
    def from_gram(cls, gram: np.ndarray, size: int, n_targets: int) -> "QuadraticModel":
        """Create the model with H = gram[:size, :size]."""
        starts = np.arange(size) * len(gram)
        columns = HessianColumns(kernels.GRAM, starts, _NO_ROWS, gram.ravel(), np.zeros(size), size, n_targets)
        return cls(columns, gram.diagonal()[:size].copy())

    @classmethod
    def from_columns(
        cls, design: Design, features: np.ndarray, weights: np.ndarray, has_intercept: bool, n_targets: int
    ) -> "QuadraticModel":
        """Create a model that applies H through a weighted copy of the columns `features`."""
        scale = np.sqrt(weights)
        starts, rows, values = design.extract_columns(features, scale)
        sums, squares = design_kernels.compute_column_sums(starts, rows, values, scale)
        scale_norm = math.sqrt(weights.sum())
        means = sums * (has_intercept / scale_norm)
        kind = kernels.SPARSE if design.is_sparse else kernels.DENSE
        columns = HessianColumns(kind, starts, rows, values, means, design.n_samples, n_targets)
        return cls(columns, squares - means**2, scale / scale_norm)

    @property
    def is_gram(self) -> bool:
        return self.columns.kind == kernels.GRAM

    def reuse_factor(self, previous: "QuadraticModel") -> None:
        """Take over the Cholesky factor of a model whose features are a prefix of this model's."""
        self._factor = previous._factor
        self._factor_order = previous._factor_order
        self._factor_size = previous._factor_size
        self._factor_ridge = previous._factor_ridge

    def get_lipschitz_bounds(self, starts: np.ndarray) -> np.ndarray:
        """Return cached bounds on the norms of the diagonal blocks of H that begin at the columns `starts`."""
        if self._lipschitz is None:
            is_diagonal = len(starts) > len(self.diagonal)
            self._lipschitz = self.diagonal if is_diagonal else kernels.bound_block_norms(self.columns, starts)
        return self._lipschitz

    def create_zero_product(self) -> np.ndarray:
        """Return `product` for a zero displacement. Its shape is (n_targets·(columns.n_rows + 1),)."""
        return np.zeros(self.columns.n_targets * (self.columns.n_rows + 1))

    def estimate_sweep_costs(self, penalty: PenaltyArrays, w: np.ndarray) -> tuple[float, float, float]:
        """Return the cost of a sweep, the cost of a Newton step in sweeps, and the support change threshold.

        A support with at most that many changes per sweep counts as stable.
        """
        size = int(np.count_nonzero(w)) or len(w) // 2
        cost = self._column_cost * (size if self.is_gram else size + len(w)) + 20 * len(w)
        if self.is_gram and len(penalty.l1) == len(w):
            update_count = abs(size - self._factor_size) + 4
            return cost, (CALL_COST + min(update_count * size**2, estimate_cholesky_cost(size))) / cost, 1.0
        return cost, CALL_COST / cost + 4, 0.002 * size

    def minimise_objective(
        self,
        penalty: PenaltyArrays,
        gradient: np.ndarray,
        w: np.ndarray,
        target: float,
        max_cost: float,
        product: np.ndarray,
    ) -> None:
        """Update `w` and `product` in place until all violations are below `target` or `max_cost` is exceeded."""
        workspace = allocate_sweep_workspace(penalty, w)
        self.cost = 0.0
        self._cg_max_iter = _INITIAL_CG_MAX_ITER
        self._cg_rtol = _INITIAL_CG_RTOL
        for _ in range(_MAX_NEWTON_STEPS):
            sweep_cost, sweeps_per_newton_step, change_threshold = self.estimate_sweep_costs(penalty, w)
            violation, sweep_count, change_count = kernels.run_sweeps(
                self.columns, penalty, gradient, w, product, workspace, target, sweeps_per_newton_step, change_threshold
            )
            self.cost += sweep_count * sweep_cost
            if not violation > target or self.cost > max_cost:
                return
            if workspace is None and self.is_gram:
                self.cost += sweeps_per_newton_step * sweep_cost
            self.take_newton_step(penalty, gradient, w, target, product, is_stable=not change_count)

    def take_newton_step(
        self,
        penalty: PenaltyArrays,
        gradient: np.ndarray,
        w: np.ndarray,
        target: float,
        product: np.ndarray,
        is_stable: bool,
    ) -> None:
        """Take one or more Newton steps on the support. `is_stable` means that the last sweep did not change it."""
        has_scalar_blocks = len(penalty.l1) == len(w)
        if has_scalar_blocks and self.is_gram:
            return self._minimise_on_support(penalty, gradient, w, product)
        face = self._build_face(penalty, gradient, w, product)
        if not len(face.coordinates):
            return
        direction = self._compute_direction(penalty, face, target, is_stable)
        if has_scalar_blocks:
            kernels.search_line_exactly(
                self.columns, penalty, face.coordinates, face.gradient, direction, self.diagonal, w, product
            )
        else:
            kernels.backtrack_blocks(self.columns, penalty, face, direction, w, product)

    def predict_newton_decrease(self, penalty: PenaltyArrays, gradient: np.ndarray, w: np.ndarray) -> float:
        """Return the decrease from a full Newton step on the face of `w`, for a Gram model with one target.

        Unlike in the other methods, `gradient` is the gradient of the loss at `w`.
        """
        face = face_kernels.build_face(penalty, gradient, w)
        if not len(face.coordinates):
            return 0.0
        factor = _compute_upper_factor(face_kernels.build_face_hessian(self.columns, penalty, face))
        return dot(face.gradient, factor_kernels.solve_cholesky(factor, face.gradient.copy())) / 2

    def _build_face(self, penalty: PenaltyArrays, gradient: np.ndarray, w: np.ndarray, product: np.ndarray) -> Face:
        face = face_kernels.build_face(penalty, gradient, w)
        face.gradient[:] += kernels.correlate_columns(self.columns, face.coordinates, product)
        return face

    def _compute_direction(self, penalty: PenaltyArrays, face: Face, target: float, is_stable: bool) -> np.ndarray:
        """Return the Newton direction by conjugate gradients, or by a factorisation once they cost about as much."""
        columns = self.columns
        size = len(face.coordinates)
        cg_step_cost = self._column_cost * size * (1 if self.is_gram else 2) + 30 * size
        if self.is_gram:
            direct_cost = estimate_cholesky_cost(size)
        else:
            assembly_cost = estimate_matmul_cost(size * columns.n_rows**2 / 2) + cg_step_cost
            direct_cost = assembly_cost + estimate_cholesky_cost(columns.n_rows)
        # Single coordinates leave the support too often for a factor that cannot be updated.
        can_factorise = self.is_gram or (columns.kind == kernels.DENSE and size > len(face.blocks))
        if can_factorise and columns.n_targets == 1 and direct_cost < 2 * self._last_cg_iterations * cg_step_cost:
            self.cost += direct_cost
            if not self.is_gram:
                return self._compute_direction_in_sample_space(penalty, face)
            factor = _compute_upper_factor(face_kernels.build_face_hessian(columns, penalty, face))
            return factor_kernels.solve_cholesky(factor, -face.gradient)
        # Far beyond `size` iterations, conjugate gradients only accumulate rounding errors.
        self._cg_max_iter = min(2 * self._cg_max_iter, 100 + 20 * size, 100_000) if is_stable else _INITIAL_CG_MAX_ITER
        self._cg_rtol = self._cg_rtol * 0.1 if is_stable else _INITIAL_CG_RTOL
        direction, self._last_cg_iterations = kernels.solve_newton_cg(
            columns, penalty, face, self.diagonal, target / 3, self._cg_rtol, self._cg_max_iter
        )
        self.cost += self._last_cg_iterations * cg_step_cost
        return direction

    def _compute_direction_in_sample_space(self, penalty: PenaltyArrays, face: Face) -> np.ndarray:
        """Apply (AᵀA + D)⁻¹ by Woodbury's identity. D is the Hessian of the penalty, damped to be invertible."""
        columns = self.columns
        intercept_column = self._intercept_column
        sizes = np.diff(face.starts)
        ridge = penalty.l2[face.blocks] + _RADIAL_DAMPING * penalty.lipschitz[face.blocks]
        tangential_inverse = 1 / (ridge + face.curvatures)
        radial_inverse = 1 / ridge

        def solve_penalty_hessian(v: np.ndarray) -> np.ndarray:
            radial = (radial_inverse - tangential_inverse) * np.add.reduceat(face.radial * v, face.starts[:-1])
            return tangential_inverse.repeat(sizes) * v + radial.repeat(sizes) * face.radial

        system = np.eye(len(intercept_column))
        blocks_per_slab = max(len(intercept_column), 1000) * len(sizes) // len(face.radial) + 1
        scales = np.sqrt(tangential_inverse), np.sqrt(radial_inverse)
        for first in range(0, len(sizes), blocks_per_slab):
            last = min(first + blocks_per_slab, len(sizes))
            rows = face_kernels.scale_block_columns(first, last, columns, intercept_column, face, *scales)
            system += rows.T @ rows
        product = kernels.combine_columns(columns, face.coordinates, solve_penalty_hessian(face.gradient))
        centred_product = product[:-1] - product[-1] * intercept_column
        product[:-1] = factor_kernels.solve_cholesky(_compute_upper_factor(system), centred_product)
        product[-1] = dot(intercept_column, product[:-1])
        return solve_penalty_hessian(kernels.correlate_columns(columns, face.coordinates, product) - face.gradient)

    def _minimise_on_support(
        self, penalty: PenaltyArrays, gradient: np.ndarray, w: np.ndarray, product: np.ndarray
    ) -> None:
        """Take exact Newton steps until one of them sets no coordinate to zero."""
        self._prepare_factor(penalty, gradient, w, product)
        has_removed = True
        while has_removed:
            factor = self._factor, self._factor_order, self._factor_size, self._factor_ridge
            face_gradient, direction = factor_kernels.compute_newton_direction(
                self.columns, penalty, gradient, w, product, *factor
            )
            self._factor_size = len(direction)
            support = self._factor_order[: len(direction)]
            has_removed = kernels.search_line_exactly(
                self.columns, penalty, support, face_gradient, direction, self.diagonal, w, product
            )

    def _prepare_factor(self, penalty: PenaltyArrays, gradient: np.ndarray, w: np.ndarray, product: np.ndarray) -> None:
        """Size the factor for the support of `w`, and refactorise if that costs less than updating it."""
        size = int(np.count_nonzero(w))
        retained_count = int(np.count_nonzero(w[self._factor_order[: self._factor_size]]))
        # A slightly outdated ridge term only makes the step inexact.
        ridge = penalty.l2[: len(self._factor_ridge)]
        is_stale = self._factor_size and ridge.any() and (abs(self._factor_ridge - ridge) > 0.2 * ridge).any()
        if is_stale or not self._factor_size:
            self._factor_size = retained_count = 0
            self._factor_ridge = penalty.l2
        if len(self._factor_ridge) < len(w):
            self._factor_ridge = np.concatenate([self._factor_ridge, penalty.l2[len(self._factor_ridge) :]])
        if size > len(self._factor_order):
            self._resize_factor(size + size // 4 + 16)
        update_cost = (size + self._factor_size - 2 * retained_count) * size**2 / 2
        if update_cost > estimate_cholesky_cost(size):
            face = self._build_face(penalty, gradient, w, product)
            self._factor_size = size = len(face.coordinates)
            hessian = face_kernels.build_face_hessian(self.columns, penalty, face)
            self._factor[:size, :size] = _compute_upper_factor(hessian)
            self._factor_order[:size] = face.coordinates
            self._factor_ridge = penalty.l2

    def _resize_factor(self, capacity: int) -> None:
        size = self._factor_size
        factor = np.empty((capacity, capacity))
        factor[:size, :size] = self._factor[:size, :size]
        order = np.empty(capacity, np.int64)
        order[:size] = self._factor_order[:size]
        self._factor = factor
        self._factor_order = order
