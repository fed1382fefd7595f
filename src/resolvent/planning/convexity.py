"""When a stationary point of a sum with nonconvex terms is a global minimum."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from resolvent.backend.arrays import Array, convert_like, is_complex, max_abs, to_numpy
from resolvent.backend.fft.bases import CosineBasis, FourierBasis
from resolvent.fixedpoint.bounds import Provenance, get_weakest_provenance
from resolvent.fixedpoint.result import Kind
from resolvent.functions.function import Term
from resolvent.linalg.least_squares import find_transform_axes
from resolvent.operators.linear import LinearOperator
from resolvent.schemes.scheme import Problem

# Up to this many unknowns the matrix of the convexity test is formed explicitly.
_MAX_DENSE_SIZE = 1000
_ROUNDING_MARGIN = 1e-13

Curvatures = Sequence[tuple[float, LinearOperator]]


def certify_convexity(problem: Problem) -> Provenance | None:
    """Return how it is known that the sum is convex, or None if it is not known.

    The test is Σ μ·A*A − Σ ρ·D*D ⪰ 0, over the μ-strongly convex and the ρ-weakly convex terms.
    """
    if problem.is_convex:
        return "proved"
    parts = [(f.strong_convexity if f.convex else -f.weak_convexity, L) for f, L in problem.terms]
    like = problem.x0
    parts = [(curvature, L) for curvature, L in parts if curvature]
    if not all(math.isfinite(curvature) for curvature, _ in parts) or max(c for c, _ in parts) < 0:
        return None
    if _is_convex_by_spectra(parts, like) or _is_convex_by_eigenvalues(parts, like):
        return "proved"
    norms = [(curvature, L.get_norm_bound(like)) for curvature, L in parts if curvature < 0]
    strong_convexity = sum(curvature * L.min_singular_value_bound**2 for curvature, L in parts if curvature > 0)
    is_convex = (
        strong_convexity * (1 + _ROUNDING_MARGIN) + sum(curvature * norm.value**2 for curvature, norm in norms) >= 0
    )
    return get_weakest_provenance(*(norm.basis for _, norm in norms)) if is_convex else None


def _is_convex_by_spectra(parts: Curvatures, like: Array) -> bool:
    """Return whether the test holds at every frequency of a basis that diagonalises all the operators."""
    axes = find_transform_axes([L for _, L in parts])
    template = np.zeros(1, complex if is_complex(like) else float)
    if axes is None:
        return False
    for basis in CosineBasis(like.shape, axes), FourierBasis(like.shape, axes, real=not is_complex(like)):
        spectra = [L.get_normal_spectrum(basis, template) for _, L in parts]
        if all(spectrum is not None for spectrum in spectra):
            weighted = [curvature * np.asarray(spectrum) for (curvature, _), spectrum in zip(parts, spectra)]
            return bool(np.all(sum(weighted) >= -_ROUNDING_MARGIN * sum(map(abs, weighted))))
    return False


def _is_convex_by_eigenvalues(parts: Curvatures, like: Array) -> bool:
    size = math.prod(like.shape)
    if size > _MAX_DENSE_SIZE or is_complex(like):
        return False
    unit_vectors = convert_like(np.eye(size), like).reshape(size, *like.shape)
    matrix = np.array([to_numpy(sum(c * L.normal(unit) for c, L in parts)).ravel() for unit in unit_vectors])
    # In single precision the products are too inexact to decide a borderline case.
    margin = -_ROUNDING_MARGIN if matrix.dtype == np.float64 else 1e-5 * size**0.5
    return bool(np.linalg.eigvalsh(matrix.astype(float))[0] >= margin * max_abs(matrix))


def _is_at_lower_bound(terms: Sequence[Term], objective: float, floor: float, tol: float) -> bool:
    """Return whether nonnegative terms sum to zero, that is, to far less than the cost of one entry of any profile."""
    costs = [term.function.unit_cost for term in terms if not term.function.convex and not term.function.is_constraint]
    threshold = min((1e-6 * cost if cost else tol * floor for cost in costs), default=math.inf)
    return all(term.function.never_negative for term in terms) and objective <= min(floor, threshold)


def classify_solution(
    problem: Problem, convexity: Provenance | None, objective: float | None, floor: Callable[[], float], tol: float
) -> tuple[Kind, list[str]]:
    """Return the kind of point that a converged run with this `objective` has found, and the notes that say why."""
    if problem.is_convex:
        return "global minimum", []
    if convexity:
        return "global minimum", ["The sum is convex: its quadratic part outweighs the rest."]
    if _is_at_lower_bound(problem.terms, objective or 0.0, floor(), tol):
        return "global minimum", ["The objective has reached zero, its lower bound."]
    return "stationary point", [
        "The sum is not known to be convex, so there may be lower points, and errors are from this one."
    ]
