"""A change of units that gives the columns of a problem's matrices about equal norms."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from resolvent.backend.arrays import Array, compute_squared_modulus, convert_like, to_numpy
from resolvent.backend.constant import Constant
from resolvent.fixedpoint.iteration import Iteration, IterationWrapper, State, Step
from resolvent.functions.calculus.composition import Composed
from resolvent.functions.calculus.scaling import split_weight
from resolvent.functions.constraints.affine import Linear
from resolvent.functions.function import Term
from resolvent.operators.diagonal import Diagonal
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import Matrix, is_sparse
from resolvent.schemes.scheme import Problem

# Column norms within this ratio of each other are left as they are.
MAX_NORM_RATIO = 100.0
_PROBE_COUNT = 8


def compute_column_scales(column_norms: Sequence[np.ndarray], shape: int | tuple[int, ...]) -> np.ndarray:
    """Return powers of two that give the columns of several matrices about equal norms.

    A column that is zero in every matrix gets the scale 1.
    """
    log_sums = np.zeros(shape)
    counts = np.zeros(shape)
    for norms in column_norms:
        if (is_used := norms > 0).any():
            logarithms = np.log2(norms[is_used])
            log_sums[is_used] += logarithms - np.median(logarithms)
            counts += is_used
    return 2.0 ** -np.round(log_sums / np.maximum(counts, 1))


def find_equilibration(problem: Problem) -> np.ndarray | None:
    """Return the scales s for which x = s·u equilibrates the problem, or None if it needs none."""
    shape = tuple(problem.x0.shape)
    coupling = [term for term in problem.terms if _has_arbitrary_columns(term.operator)]
    if not coupling:
        return None
    # A smooth term of the unknown itself gives every column at least its own curvature.
    ridge = sum(_get_curvature(term) for term in problem.terms if term.is_direct)
    column_norms = [
        np.sqrt(_compute_column_norms(term.operator, problem.x0) ** 2 + ridge / (_get_curvature(term) or 1.0))
        for term in coupling
    ]
    scales = compute_column_scales(column_norms, shape)
    # An unknown that only a linear term uses is scaled by its slope, so that a small slope is not overlooked.
    for term in problem.terms:
        if term.is_direct and isinstance(linear := split_weight(term.function)[1], Linear):
            slopes = abs(linear.c.host) + np.zeros(shape)
            is_isolated = (sum(column_norms) == 0) & (slopes > 0)
            if is_isolated.any():
                typical = max(float((scales * np.maximum(slopes, sum(column_norms))).max()), 1.0)
                scales[is_isolated] = 2.0 ** np.round(np.log2(typical / slopes[is_isolated]))
    return scales if scales.max() > MAX_NORM_RATIO * scales.min() else None


def _get_curvature(term: Term) -> float:
    bound = term.function.lipschitz() if term.function.has_grad else None
    return bound.value if bound else 0.0


def _has_arbitrary_columns(operator: LinearOperator) -> bool:
    """Return whether the operator contains a matrix, or a user's operator on vectors, as opposed to imaging physics."""
    is_users = operator.basis != "proved" and len(operator.input_shape) == 1
    return is_users or any(isinstance(node, Matrix) for node in operator.walk())


def _compute_column_norms(operator: LinearOperator, like: Array) -> np.ndarray:
    """Return the norm of the operator's response to each entry: exact for a matrix, and otherwise from probes."""
    if isinstance(operator, Matrix):
        entries = operator.entries
        if is_sparse(entries):
            squares = (abs(entries).astype(float) ** 2).sum(axis=0)
        else:
            squares = np.einsum("ij,ij->j", entries.conj(), entries, dtype=np.result_type(entries, float)).real
        trailing_axes = (1,) * (len(operator.input_shape) - 1)
        return np.sqrt(squares).reshape(-1, *trailing_axes) + np.zeros(operator.input_shape)
    probes = np.random.default_rng(0).normal(size=(_PROBE_COUNT, *operator.output_shape))
    responses = (to_numpy(operator.adjoint(convert_like(probe, like))) for probe in probes)
    return np.sqrt(sum(compute_squared_modulus(response).astype(float) for response in responses) / _PROBE_COUNT)


def rescale_problem(problem: Problem, scales: np.ndarray) -> Problem:
    """Return the problem in the unknown u = x / `scales`."""
    diagonal = Diagonal(scales)
    terms = [rescaled for term in problem.terms for rescaled in _rescale_term(term, diagonal, scales)]
    return Problem(terms, problem.x0 / Constant(scales, "the scales").to_match(problem.x0))


def _rescale_term(term: Term, diagonal: Diagonal, scales: np.ndarray) -> list[Term]:
    function, operator = term
    if term.is_direct:
        return Composed(function, diagonal).terms(scales.shape)
    if isinstance(operator, Matrix) and scales.ndim == 1:
        # Multiplication by powers of two is exact, and a plain matrix keeps its fast paths.
        return [Term(function, type(operator)(operator.entries * scales))]
    return [Term(function, operator @ diagonal)]


class RescaledIteration(IterationWrapper):
    """Runs an iteration for `rescale_problem`, and reports its iterates in the original units."""

    def __init__(self, inner: Iteration, scales: np.ndarray) -> None:
        super().__init__(inner)
        self.stationary = False
        self._scales = Constant(scales, "the scales")

    def step(self, z: State, assess: bool) -> Step:
        self.inner.tol = self.tol
        z, assessment = self.inner.step(z, assess)
        return z, assessment and replace(assessment, x=assessment.x * self._scales.to_match(assessment.x))

    def describe(self) -> list[str]:
        ratio = self._scales.host.max() / self._scales.host.min()
        note = f"Equilibration: the unknowns were rescaled, because the column norms differ by a factor of {ratio:.1g}."
        return [note, *self.inner.describe()]
