"""Convex feasibility: finding a common point of several convex sets, or detecting that there is none."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal

from resolvent.backend.arrays import Array, cast, convert_like
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_finite
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.bounds import Bound, get_weakest_provenance
from resolvent.fixedpoint.fixed_point import DEFAULT_MAX_ITER, run_loop
from resolvent.fixedpoint.iteration import (
    Acceleration,
    Assessment,
    Iteration,
    State,
    Step,
    combine_states,
    compute_state_norm,
)
from resolvent.fixedpoint.loop import Callback, warn_unless_converged
from resolvent.fixedpoint.relaxation import Relaxation
from resolvent.fixedpoint.result import Guarantee, Result
from resolvent.fixedpoint.stopping import DistanceError, compute_relative_error
from resolvent.functions.function import Function

ProjectionMethod = Literal["pocs", "parallel", "dykstra"]


class _ProjectionIteration(Iteration):
    """A projection method. An assessment's `slack` is the largest distance from the iterate to any of `points`."""

    assessment_cost = 1.0
    first_check_step = 2

    def __init__(self, method: ProjectionMethod, sets: Sequence[Function], x0: Array) -> None:
        self.name = method
        self._sets = sets
        self._x0 = x0
        self.basis = get_weakest_provenance(*(constraint.basis for constraint in sets))
        self.averaged = Bound(0.5 if method == "parallel" else len(sets) / (len(sets) + 1))
        self.stationary = method != "dykstra"
        self.points: list[Array] = []
        """The projections onto the sets at the last assessed step."""

    def create_initial_state(self) -> State:
        correction_count = len(self._sets) if self.name == "dykstra" else 0
        return (self._x0, *[0 * self._x0] * correction_count)

    def step(self, z: State, assess: bool) -> Step:
        x, *corrections = z
        if self.name == "parallel":
            points = [constraint.prox(x) for constraint in self._sets]
            Tz: State = (sum(points) / len(points),)
        elif self.name == "pocs":
            points = list(accumulate(self._sets, lambda point, constraint: constraint.prox(point), initial=x))[1:]
            Tz = (points[-1],)
        else:
            points = []
            for index, constraint in enumerate(self._sets):
                corrected = x + corrections[index]
                x = constraint.prox(corrected)
                corrections[index] = corrected - x
                points.append(x)
            Tz = (x, *corrections)
        if not assess:
            return Tz, None
        self.points = points
        spread = max(norm(point - Tz[0]) for point in points)
        residual = compute_state_norm(combine_states(1, Tz, -1, z))
        return Tz, Assessment(Tz[0], residual, norm(Tz[0]), slack=spread)


class _FeasibilityRule(DistanceError):
    """Stops when the projections coincide, or when they have converged to distinct points."""

    def __init__(self, tol: float, floor: float, is_dykstra: bool) -> None:
        super().__init__(tol, floor)
        self._is_dykstra = is_dykstra

    def compute_relative_spread(self, assessment: Assessment) -> float:
        return compute_relative_error(assessment.slack, max(assessment.size, self.floor))

    def compute_error(self, iteration: int, assessment: Assessment) -> float:
        spread = self.compute_relative_spread(assessment)
        if self._is_dykstra:
            return max(spread, super().compute_error(iteration, assessment))
        if not assessment.slack:
            return spread
        # If the sets intersect, the distance to the limit is at least the spread, so this ratio never reaches `tol`.
        return min(spread, compute_relative_error(self.estimate_distance(iteration, assessment), assessment.slack))


def find_feasible(
    sets: Sequence[Function],
    x0: ArrayLike,
    *,
    method: ProjectionMethod = "pocs",
    tol: float = 1e-8,
    max_iter: int = DEFAULT_MAX_ITER,
    relaxation: Relaxation | None = None,
    acceleration: Acceleration = "auto",
    resume: Result | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Find a point in the intersection of closed convex sets.

    Parameters
    ----------
    sets : sequence of Function
        Convex constraints with a direct projection, such as `Box`, `L2Ball` or `HalfSpace`.
    x0 : array_like
        Initial point. It determines the shape, library and precision of the result.
    method : {"pocs", "parallel", "dykstra"}, default "pocs"
        "pocs" projects onto the sets cyclically, and "parallel" averages the projections. "dykstra" finds the common
        point nearest to `x0`.
    tol : float, default 1e-8
        Largest distance from the result to any set, relative to the norm of the result.
    max_iter : int, default 20000
        Maximum number of iterations.
    relaxation : float or callable, optional
        Relaxation factor, or a schedule that maps the iteration number to a factor. Default: the method's preference.
    acceleration : {"auto", "none", "inertia", "anderson"}, default "auto"
        Acceleration scheme. "auto" uses the method's preference, or none if `relaxation` is given.
    resume : Result, optional
        Earlier result of the same problem and method, from whose state the run continues.
    callback : callable, optional
        Called with a `Snapshot` after every iteration. Returning True stops the run.
    progress : bool, default False
        Show a progress bar on standard error.

    Returns
    -------
    Result
        `feasible` is True if the sets intersect, False if they do not, and None if the run stopped before deciding.
        `points` contains one point of every set. For two disjoint sets, these are the nearest pair and `objective` is
        their distance. For more sets without a common point they solve no problem, and `converged` is False.

    Warns
    -----
    ConvergenceWarning
        If the run stops before it reaches `tol`, or if three or more sets have no common point.

    References
    ----------
    H. H. Bauschke and J. M. Borwein, "On projection algorithms for solving convex feasibility problems", SIAM Review
    38(3), 1996.

    Examples
    --------
    >>> import resolvent as rv
    >>> result = rv.find_feasible([rv.Box(0, 1), rv.L2Ball(1.0)], [3.0, 3.0])
    >>> result.feasible, result.x.round(3)
    (True, array([0.707, 0.707]))
    """
    _validate_arguments(sets, method)
    output_template = as_finite(x0, "x0")
    start = cast(output_template, double=True)
    # Dykstra's iterates can stagnate for many steps, so cyclic projections first decide whether the sets intersect.
    stages: list[ProjectionMethod] = ["pocs", method] if method == "dykstra" else [method]
    for name in stages:
        iteration = _ProjectionIteration(name, sets, start)
        rule = _FeasibilityRule(tol, 1e-3 * norm(start), is_dykstra=name == "dykstra")
        if name == method:
            run = run_loop(
                iteration,
                rule,
                start,
                max_iter=max_iter,
                relaxation=relaxation,
                acceleration=acceleration,
                resume=resume,
                callback=callback,
                progress=progress,
            )
        else:
            run = run_loop(iteration, rule, start, max_iter=max_iter)
        is_infeasible = run.status == "converged" and rule.compute_relative_spread(run.last) > tol
        if is_infeasible:
            break
    notes = [f"Method: {name}, on {len(sets)} sets."]
    result = run.build_result("global minimum" if name == "dykstra" else "fixed point", notes)
    points = tuple(convert_like(point, output_template) for point in iteration.points)
    result = replace(result, x=convert_like(result.x, output_template), points=points)
    if is_infeasible:
        return warn_unless_converged(_build_infeasible_result(result, iteration))
    return warn_unless_converged(replace(result, feasible=result.converged or None))


def _validate_arguments(sets: Sequence[Function], method: str) -> None:
    if method not in ("pocs", "parallel", "dykstra"):
        raise ValueError(f"method must be 'pocs', 'parallel' or 'dykstra', not {method!r}")
    if not sets:
        raise ValueError("sets is empty, but find_feasible needs at least one set")
    for f in sets:
        if not (isinstance(f, Function) and f.is_constraint and f.convex and f.has_prox):
            raise TypeError(f"sets must contain convex sets with a direct projection, not {f!r}; use rv.solve")


def _build_infeasible_result(result: Result, iteration: _ProjectionIteration) -> Result:
    """Return `result` amended for projections that converged to distinct points."""
    if len(result.points) == 2:
        distance = norm(iteration.points[0] - iteration.points[1])
        outcome = f"The sets are disjoint: `points` is their nearest pair, {distance:.6g} apart, and x is the second."
        return replace(
            result,
            x=result.points[1],
            feasible=False,
            objective=distance,
            outcome=outcome,
            guarantee=Guarantee("global minimum", iteration.basis),
        )
    limit = "a compromise between" if iteration.name == "parallel" else "a limit cycle through"
    outcome = (
        f"Not converged: the sets have no common point. The projections converged to {limit} `points`, "
        "which is not a solution."
    )
    return replace(
        result, converged=False, feasible=False, outcome=outcome, guarantee=Guarantee("none", iteration.basis)
    )
