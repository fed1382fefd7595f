"""The dual objective −Σ fᵢ*(vᵢ), as a lower bound on the minimum of Σ fᵢ(Lᵢx)."""

import math
from collections.abc import Mapping, Sequence

from resolvent.backend.arrays import Array
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.vectors import dot, norm
from resolvent.certificates.conjugates import evaluate_conjugate, project_dual
from resolvent.certificates.duals import to_double
from resolvent.certificates.stationarity import RESIDUAL_TOL, StationarityResidual
from resolvent.functions.function import Term

# A residual r lowers the bound by ⟨r, x*⟩. The minimiser x* is taken to be at most this many times as long as x.
_MINIMISER_NORM_FACTOR = 10.0
_RELATIVE_ROUNDING = 4e-15


class DualObjective:
    """The dual objective of the convex `terms`, for unknowns of the shape and array library of `like`."""

    def __init__(self, terms: Sequence[Term], like: Array) -> None:
        self.terms = terms
        with disable_gradients():
            self.stationarity = StationarityResidual([term.operator for term in terms], to_double(like))

    def compute_lower_bound(
        self, duals: Sequence[Array], x: Array, conjugate_bounds: Mapping[int, float] | None = None
    ) -> float:
        """Return a lower bound on the minimum from one dual variable per term, or −inf if they are not feasible.

        All arithmetic is in double precision, also for operators that hold float32 data. Each dual variable is
        first projected on the domain of its conjugate; after that, Σ Lᵢ*vᵢ must vanish to rounding. The bound is
        lowered by allowances for that residual, for the error of inexact adjoints and for rounding. `x`, an
        approximate minimiser, only sizes these allowances.

        `conjugate_bounds` maps the index of a term whose conjugate has no formula to an upper bound on fᵢ*(vᵢ).
        """
        known = conjugate_bounds or {}
        with disable_gradients():
            x = to_double(x)
            duals = [
                to_double(dual) if index in known else project_dual(term.function, to_double(dual))
                for index, (term, dual) in enumerate(zip(self.terms, duals))
            ]
            residual = self.stationarity.compute_residual(duals)
            scale = self.stationarity.compute_scale(duals)
            if not self.stationarity.compute_relative_norm(residual, scale) <= RESIDUAL_TOL:
                return -math.inf
            value = 0.0
            magnitude = 0.0
            adjoint_error = -dot(residual, x)
            for index, ((function, operator), dual) in enumerate(zip(self.terms, duals)):
                conjugate_value = known[index] if index in known else evaluate_conjugate(function, dual)
                operator_output = operator(x)
                value -= conjugate_value
                magnitude += abs(conjugate_value) + norm(dual) * norm(operator_output)
                adjoint_error += dot(dual, operator_output)
            residual_effect = norm(residual / scale) * norm(scale * x) + abs(adjoint_error)
            lower = value - _MINIMISER_NORM_FACTOR * residual_effect - _RELATIVE_ROUNDING * magnitude
            return lower if math.isfinite(lower) else -math.inf
