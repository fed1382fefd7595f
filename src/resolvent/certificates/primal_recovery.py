"""A feasible point near an iterate that violates its constraints slightly, and its objective in float64."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice

from resolvent.backend.arrays import Array, convert_like, get_epsilon, is_complex
from resolvent.certificates.convex_sets import ConvexSet
from resolvent.certificates.duals import to_double
from resolvent.certificates.restoration import Block, FeasibilityRestorer
from resolvent.certificates.stationarity import StationarityResidual
from resolvent.functions.constraints.affine import AffineSet
from resolvent.functions.function import Term
from resolvent.functions.prox_solvers.objective import Objective
from resolvent.functions.prox_solvers.splitting import gather_proximable_terms
from resolvent.operators.selection import unknowns
from resolvent.operators.stack import Stack

# The relative violation that the exact correction of equality constraints may leave in double precision.
_FEASIBILITY_TOL = 1e-11
_MIN_CG_STEPS = 300


class PrimalRecovery:
    """Moves iterates into the domains of `terms`, whose unknown is of the kind of the float64 array `like`."""

    def __init__(self, terms: Sequence[Term], like: Array) -> None:
        self._like = like
        self._objective = Objective(terms)
        restricted = [term for term in terms if term.function.nearest(term.operator(like)) is not None]
        if len(restricted) > 1:
            restricted = [
                term.function.as_equations() if isinstance(term.function, AffineSet) and term.is_direct else term
                for term in restricted
            ]
        self._direct, self._coupled = gather_proximable_terms(restricted)

    def evaluate_objective(self, x: Array) -> float | None:
        """Return the objective at `x`, or None if `x` violates a constraint by more than its own rounding."""
        assessment = self._objective.assess(to_double(x))
        is_feasible = assessment.infeasibility <= max(10 * get_epsilon(x), _FEASIBILITY_TOL)
        return assessment.objective if is_feasible else None

    def find_feasible_point(self, x: Array, max_projections: int) -> tuple[Array, float] | None:
        """Return a feasible point near `x`, of the same dtype, and its objective; None if none was found.

        Constraints with a direct projection are enforced by it. The others need `FeasibilityRestorer`, which takes
        up to `max_projections` steps.
        """
        if (objective := self.evaluate_objective(x)) is not None:
            return x, objective
        point = to_double(x)
        if self._direct:
            point = self._direct.nearest(point)
            if (objective := self.evaluate_objective(rounded := convert_like(point, x))) is not None:
                return rounded, objective
        if self._restorer is None:
            return None
        points = [point, *(term.function.nearest(term.operator(point)) for term in self._coupled)]
        max_steps = max(_MIN_CG_STEPS, 2 * max_projections)
        feasible = self._restorer.restore_on_face(points, max_steps, keep_zeros=True)
        if feasible is None:
            points = next(islice(self._restorer.iterate_projections(points), max_projections, None))
            feasible = self._restorer.restore_by_anchor(points, max_steps)
            feasible = feasible or self._restorer.restore_on_face(points, max_steps)
        if feasible is None:
            return None
        point = feasible.points[0]
        rounded = convert_like(self._direct.nearest(point) if self._direct else point, x)
        return None if (objective := self.evaluate_objective(rounded)) is None else (rounded, objective)

    @cached_property
    def _restorer(self) -> FeasibilityRestorer | None:
        """For the variables (x, y₁, y₂, …), each in its domain, and the equations Lᵢx − yᵢ = 0."""
        outputs = [term.operator(self._like) for term in self._coupled]
        if len({is_complex(output) for output in outputs}) != 1:
            return None
        stack = Stack([term.operator for term in self._coupled])
        selections = unknowns(*(tuple(output.shape) for output in outputs))
        direct = self._direct
        sets = [ConvexSet(direct.nearest if direct else lambda _: None, self._like, not direct or direct.separable)]
        sets += [ConvexSet(f.nearest, output, f.separable) for (f, _), output in zip(self._coupled, outputs)]
        stationarity = StationarityResidual([stack.H, *(-selection for selection in selections)], stack(self._like))
        return FeasibilityRestorer(stationarity, [Block(convex_set) for convex_set in sets])
