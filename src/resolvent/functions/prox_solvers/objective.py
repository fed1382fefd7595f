"""Evaluation of a sum of terms at points that may violate its constraints slightly."""

from collections.abc import Sequence

from resolvent.backend.arrays import Array, get_epsilon, zeros
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.iteration import Assessment
from resolvent.functions.function import Term


class Objective:
    """The sum of `terms`, evaluated as a finite value and a relative constraint violation."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms
        self.values: list[float] = []
        """The value of each term at the point that was last assessed."""
        self._max_norm = 0.0
        self._origin_distances: dict[int, float] = {}

    def assess(self, x: Array) -> Assessment:
        """Return the objective at `x` without its constraints, and the largest relative distance to a constraint."""
        assessment = Assessment(x, objective=0.0)
        values = self.values = []
        for term in self.terms:
            Lx = term.operator(x)
            value, distance = term.function.evaluate_at_projection(Lx)
            values.append(value)
            assessment.infeasibility = max(assessment.infeasibility, self._normalise_distance(distance, term, x, Lx))
        assessment.objective = sum(values)
        return assessment

    def _normalise_distance(self, distance: float, term: Term, x: Array, Lx: Array) -> float:
        """Return `distance` relative to ‖Lx‖, or to a small fraction of ‖L‖·‖x‖ if Lx tends to zero."""
        if not distance:
            return 0.0
        x_norm = norm(x)
        self._max_norm = max(self._max_norm, x_norm)
        min_scale = term.operator.get_norm_bound(x).value * max(1e-3 * x_norm, 1e-7 * self._max_norm)
        if id(term) not in self._origin_distances:
            self._origin_distances[id(term)] = term.function.evaluate_at_projection(zeros(Lx.shape, Lx))[1]
        if origin_distance := self._origin_distances[id(term)]:
            # A set that excludes the origin has a scale of its own, which a huge x must not hide.
            min_scale = min(min_scale, max(100 * origin_distance, 1e-6 * min_scale))
        ratio = distance / max(norm(Lx), distance, min_scale)
        return ratio if ratio > 10 * get_epsilon(x) else 0.0
