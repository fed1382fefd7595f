"""Least squares plus a non-separable norm, by a specialised method if the data permits and otherwise by `solve`."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from resolvent.fixedpoint.iteration import Iteration
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.functions.function import Function
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.functions.penalties.spectral import Nuclear
from resolvent.learn.barrier.solver import can_use_barrier
from resolvent.learn.barrier.terms import BarrierTerm, DifferenceTerm, GroupNormTerm, NonNegativeTerm, NuclearNormTerm
from resolvent.learn.centred import CentredDesign
from resolvent.learn.fused import FusedIteration, FusedNorm
from resolvent.learn.solvers import (
    BarrierFallback,
    PathSolver,
    Solution,
    SolverOptions,
    build_dense_solutions,
    estimate_gap,
)
from resolvent.learn.stacked import DiagonalisedLoss, StackedIteration
from resolvent.planning.solver import Solver
from resolvent.schemes.working_set.datafits import EPSILON, QuadraticDatafit

# Eigenvalues below this fraction of the largest are treated as zero.
_RANK_RTOL = 1e-8
_BATCH_ENTRIES = 2**17
# The largest n_samples for which a matrix of shape (n_samples, n_samples) is formed.
_MAX_OUTER_SAMPLES = 3000
_MAX_FUSED_NEWTON_STEPS = 150
_MAX_STEPS_BEFORE_FALLBACK = 100


class NormSolver(PathSolver):
    """Minimises a squared loss plus alpha times `norm` of the coefficients reshaped to `shape`."""

    datafit: QuadraticDatafit
    penalty_lipschitz = 2.0
    _max_batch_steps: int
    """After this many Douglas-Rachford steps, the remaining alphas of a batch are solved one at a time."""

    def __init__(
        self,
        datafit: QuadraticDatafit,
        norm: Function,
        shape: tuple[int, ...],
        options: SolverOptions,
        initial_coefs: Any,
    ) -> None:
        self.datafit = datafit
        self._operator = CentredDesign(datafit, shape)
        self._norm = norm
        self.options = options
        self._x = np.zeros(shape) if initial_coefs is None else np.reshape(initial_coefs, shape).astype(float)
        self._has_few_samples = datafit.design.n_samples <= _MAX_OUTER_SAMPLES and not datafit.design.is_remote
        self._fallback = BarrierFallback(datafit) if can_use_barrier(datafit) else None

    @cached_property
    def _loss(self) -> Function:
        return SquaredL2(self._operator.targets) @ self._operator

    def compute_alpha_max(self) -> float:
        # The null space of every supported norm is zero or the constants.
        null_solution = np.ones(self._x.shape)
        if self._norm(null_solution):
            null_solution *= 0
        else:
            prediction = self._operator(null_solution)
            null_solution *= np.vdot(prediction, self._operator.targets) / (np.vdot(prediction, prediction) or 1.0)
        # Bisect for the dual norm of the gradient: the smallest step whose prox maps it to the null space.
        descent = -self._loss.grad(null_solution)
        high = float(abs(descent).sum())
        low = high / 2 / descent.size**2
        while high > 1.0001 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._norm(self._norm.prox(descent, middle)) else (low, middle)
        return high

    def _run_iteration(self, iteration: Iteration, tol: float, max_iter: int) -> Run:
        rule = ObjectiveError(tol, self.objective_floor, never_negative=True)
        return Run.create(iteration, rule, self._x).take_steps(min(max_iter, self.options.max_iter))

    def compute_penalty(self, alpha: float, features: np.ndarray, values: np.ndarray) -> float:
        return alpha * float(self._norm(values.reshape(self._x.shape)))

    def _bound_centring_error(self, coefs: np.ndarray) -> np.ndarray:
        """Return the error of a loss that is evaluated through the implicitly centred Gram matrix."""
        return 4 * EPSILON * self.datafit.total_weight * ((abs(self.datafit.means) @ abs(coefs)) ** 2).sum(-1)

    def _list_barrier_terms(self, alpha: float) -> list[BarrierTerm]:
        raise NotImplementedError

    def _solve_unbatched(self, alpha: float) -> Solution:
        datafit = self.datafit
        max_iter = self.options.max_iter
        max_iter = min(max_iter, _MAX_STEPS_BEFORE_FALLBACK) if self._fallback else max_iter
        result = Solver("newton", self.options.tol, max_iter, self._x).minimise_objective(
            self._loss + alpha * self._norm
        )
        self._x = np.asarray(result.x)
        values = self._x.reshape(datafit.design.n_features, -1)
        objective = result.objective or 0.0
        is_reliable = result.converged or result.gap is not None
        solution = Solution(
            np.arange(len(values)),
            values,
            datafit.compute_intercept(values),
            objective,
            gap=estimate_gap(result.residual, objective, self.objective_floor, is_reliable),
            iterations=result.iterations,
            failure=None if result.converged else result.outcome,
        )
        is_certified = result.converged and result.gap is not None
        return solution if is_certified or not self._fallback else self._solve_by_barrier(alpha, solution)

    def _solve_by_barrier(self, alpha: float, previous: Solution) -> Solution:
        assert self._fallback is not None
        solution = self._fallback.improve_solution(previous, self.options, self._list_barrier_terms(alpha))
        self._x = solution.values.reshape(self._x.shape)
        return solution

    @cached_property
    def _diagonalised_loss(self) -> DiagonalisedLoss | None:
        """The loss in the eigenbasis of the Gram matrix, or None unless that matrix is small and invertible."""
        design = self.datafit.design
        if not (self._operator.has_cheap_gram and design.n_features < design.n_samples):
            return None
        values, vectors = np.linalg.eigh(self._operator.gram)
        if not values[0] > _RANK_RTOL * values[-1]:
            return None
        return DiagonalisedLoss(values, vectors, self._operator.correlations.T @ vectors, self.datafit.value_at_zero)

    def _apply_batch_prox(self, batch: np.ndarray, steps: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _to_unknown(self, coefs: np.ndarray) -> np.ndarray:
        """Convert coefficients of shape (n_features, n_targets) to the unknown of `_diagonalised_loss`."""
        return coefs.T

    def _to_coefs(self, batch: np.ndarray) -> np.ndarray:
        """Invert `_to_unknown` for one unknown or a batch."""
        return batch.mT

    def _can_batch(self, alphas: np.ndarray) -> bool:
        return self._diagonalised_loss is not None

    def solve_alpha(self, alpha: float) -> Solution:
        return self.solve_path(np.array([alpha]))[0]

    def solve_path(self, alphas: np.ndarray) -> list[Solution]:
        datafit = self.datafit
        if not (datafit.value_at_zero and self._can_batch(alphas) and self._diagonalised_loss):
            return list(map(self._solve_unbatched, alphas.tolist()))
        # This duality gap is tight, and the error of the coefficients is its square root, so `tol` is reduced.
        tol = min(self.options.tol, max(self.options.tol / 100, 1e-10))
        solutions = []
        for batch in np.array_split(alphas, min(len(alphas), 1 + len(alphas) * self._x.size // _BATCH_ENTRIES)):
            x0 = self._to_unknown(self._x.reshape(datafit.design.n_features, -1))
            iteration = StackedIteration(self._diagonalised_loss, self._apply_batch_prox, batch, x0)
            steps = self._run_iteration(iteration, tol, self._max_batch_steps).total_steps
            coefs = self._to_coefs(iteration.coefs)
            gaps = iteration.gaps + self._bound_centring_error(coefs)
            batch_solutions = build_dense_solutions(datafit, coefs, iteration.objectives, gaps, steps)
            for alpha, solution in zip(batch.tolist(), batch_solutions):
                self._x = solution.values.reshape(self._x.shape)
                solutions.append(solution if solution.gap < math.inf else self._solve_unbatched(alpha))
        return solutions


class LowRankSolver(NormSolver):
    """Solves for the nuclear norm.

    If W has one column per target, the norm is invariant under rotations of the features and the solution lies in
    the row space of X. The unknown is then W in an eigenbasis of that space.
    """

    _max_batch_steps = 1000

    def __init__(
        self, datafit: QuadraticDatafit, shape: tuple[int, ...], options: SolverOptions, initial_coefs: Any
    ) -> None:
        super().__init__(datafit, Nuclear(), shape, options, initial_coefs)
        self._is_rotation_invariant = shape == (datafit.design.n_features, datafit.n_targets)

    def _list_barrier_terms(self, alpha: float) -> list[BarrierTerm]:
        return [NuclearNormTerm(alpha, self._x.shape)] if alpha else []

    @cached_property
    def _eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The positive eigenvalues of the Gram matrix, and their eigenvectors."""
        operator = self._operator
        is_wide = self.datafit.design.n_features > self.datafit.design.n_samples and self._has_few_samples
        values, vectors = np.linalg.eigh(operator.outer if is_wide else operator.gram)
        is_positive = values > _RANK_RTOL * values[-1]
        values = values[is_positive]
        vectors = vectors[:, is_positive]
        return values, operator.apply_adjoint_to_columns(vectors / np.sqrt(values)) if is_wide else vectors

    @cached_property
    def _diagonalised_loss(self) -> DiagonalisedLoss | None:
        if not self._is_rotation_invariant:
            return super()._diagonalised_loss
        correlations = self._to_unknown(self._operator.correlations)
        return DiagonalisedLoss(self._eigenpairs[0], None, correlations, self.datafit.value_at_zero)

    def _can_batch(self, alphas: np.ndarray) -> bool:
        if not self._is_rotation_invariant:
            return super()._can_batch(alphas)
        design = self.datafit.design
        is_basis_small = design.n_samples * design.n_features <= max(2 * design.n_entries, 2**23)
        if not (self._operator.has_cheap_gram or (self._has_few_samples and is_basis_small)):
            return False
        if not len(self._eigenpairs[0]):
            return False
        # The gradient must be negligible in the discarded directions, which can fail for columns in tiny units.
        correlations = self._operator.correlations
        discarded = correlations - self._to_coefs(self._to_unknown(correlations))
        return bool(np.linalg.norm(discarded) <= 0.01 * math.sqrt(self.options.tol) * alphas.min())

    def _to_unknown(self, coefs: np.ndarray) -> np.ndarray:
        return coefs.T @ self._eigenpairs[1] if self._is_rotation_invariant else coefs.T

    def _to_coefs(self, batch: np.ndarray) -> np.ndarray:
        return (np.tensordot(batch, self._eigenpairs[1].T, 1) if self._is_rotation_invariant else batch).mT

    def _apply_batch_prox(self, batch: np.ndarray, steps: np.ndarray) -> np.ndarray:
        matrices = batch if self._is_rotation_invariant else batch.reshape(-1, *self._x.shape)
        left, values, right = np.linalg.svd(matrices.mT, full_matrices=False)
        shrunk_values = np.maximum(values - steps[:, None], 0)
        return ((right.mT * shrunk_values[:, None]) @ left.mT).reshape(batch.shape)


class FusedSolver(NormSolver):
    """Solves for the fused norm: single alphas by `FusedIteration`, and longer paths in batches."""

    _max_batch_steps = 100

    def __init__(self, datafit: QuadraticDatafit, norm: FusedNorm, options: SolverOptions, initial_coefs: Any) -> None:
        super().__init__(datafit, norm.to_function(), (datafit.design.n_features,), options, initial_coefs)
        self._fused_norm = norm
        self._recent_solutions: list[tuple[float, np.ndarray]] = []

    def _list_barrier_terms(self, alpha: float) -> list[BarrierTerm]:
        size = self._x.size
        l1_weight = alpha * self._fused_norm.l1_ratio
        terms: list[BarrierTerm] = [DifferenceTerm(alpha - l1_weight, size)] if alpha > l1_weight else []
        if l1_weight:
            terms.append(GroupNormTerm(np.arange(size), np.full(size, l1_weight)))
        if self._fused_norm.positive:
            terms.append(NonNegativeTerm(size))
        return terms

    def _can_batch(self, alphas: np.ndarray) -> bool:
        return len(alphas) > 3 and super()._can_batch(alphas)

    def _apply_batch_prox(self, batch: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.array([self._fused_norm.prox(v[0], step) for v, step in zip(batch, steps.tolist())])[:, None]

    def _solve_unbatched(self, alpha: float) -> Solution:
        if not (alpha and (self._operator.has_cheap_gram or self._has_few_samples)):
            return super()._solve_unbatched(alpha)
        iteration = FusedIteration(self._operator, self._fused_norm, alpha, self._extrapolate_path(alpha))
        run = self._run_iteration(iteration, self.options.tol, _MAX_FUSED_NEWTON_STEPS)
        self._x = run.last.x
        self._recent_solutions = [*self._recent_solutions[-1:], (alpha, self._x)]
        values = self._x[:, None]
        intercept = self.datafit.compute_intercept(values)
        solution = Solution.from_run(run, self.objective_floor, np.arange(len(values)), values, intercept)
        if not solution.failure:
            return solution._replace(gap=solution.gap + float(self._bound_centring_error(values)))
        return self._solve_by_barrier(alpha, solution) if self._fallback else super()._solve_unbatched(alpha)

    def _extrapolate_path(self, alpha: float) -> np.ndarray:
        """Return a start on the line through the last two solutions, since the path is piecewise linear."""
        if len(self._recent_solutions) == 2:
            (older_alpha, older_x), (last_alpha, last_x) = self._recent_solutions
            if last_x is self._x and 0 < last_alpha - alpha < 2 * (older_alpha - last_alpha):
                return last_x + (last_alpha - alpha) / (older_alpha - last_alpha) * (last_x - older_x)
        return self._x
