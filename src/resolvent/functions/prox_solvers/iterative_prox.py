"""The prox of a sum that has no direct one, computed iteratively with a bound on its error."""

from collections.abc import Callable
from dataclasses import replace

from resolvent.backend.arrays import Array, cast, convert_like, is_double, is_gradient_tracked, is_tensor
from resolvent.backend.autograd import disable_gradients
from resolvent.fixedpoint.acceleration import wrap_iteration
from resolvent.fixedpoint.implicit import Linearisation
from resolvent.fixedpoint.loop import Run, warn_unless_converged
from resolvent.fixedpoint.result import Checkpoint, Result
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.functions.calculus.composition import as_quadratic_term
from resolvent.functions.function import Function
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.functions.prox_solvers.accelerated_iteration import AcceleratedIteration
from resolvent.functions.prox_solvers.dual_iteration import DualIteration, find_strongly_convex_splitting
from resolvent.functions.prox_solvers.objective import Objective
from resolvent.linalg.cholesky import create_exact_solver
from resolvent.operators.diagonal import Identity

# The relative duality gaps to which `compute_iterative_prox` solves.
_SINGLE_TOL = 1e-5
_DOUBLE_TOL = 1e-8


def solve_prox(
    function: Function,
    x: Array,
    step: float,
    tol: float,
    max_iter: int,
    warm_start: Checkpoint | None = None,
    allow_fused: bool = False,
) -> Result:
    """Minimise `function` + ‖· − x‖²/(2·step) by a dual method. The result's `gap` bounds the error.

    `allow_fused` permits the fused TV kernels. Their step sizes decrease during the run, so the state that they
    return is not a valid `warm_start` for another `x`.
    """
    if is_tensor(step):
        function = step * function
        step = 1.0
    terms = (SquaredL2(y=x, weights=1 / step) + function).terms(tuple(x.shape))
    if nonconvex_terms := [term for term in terms if not term.function.convex]:
        raise ValueError(f"{nonconvex_terms[0]!r} is not convex and has no direct prox here; use rv.solve")
    splitting = find_strongly_convex_splitting(terms, x)
    if splitting is None:
        unsupported = next(f for f, _ in terms if not f.has_prox)
        raise TypeError(f"{function!r} has no prox, because {unsupported!r} has none")
    objective = Objective(terms)
    stopping_rule = ObjectiveError(tol, 1e-10 * terms[0].function._value(0 * x))
    if allow_fused and splitting.composite and (accelerated := AcceleratedIteration(splitting, objective, x)).fused:
        run = Run.create(accelerated, stopping_rule, x, warm_start).take_steps(max_iter)
        return run.build_result("global minimum", [])
    iteration = DualIteration(splitting, objective, x)
    with disable_gradients():
        run = Run.create(wrap_iteration(iteration, None, "inertia", x), stopping_rule, x, warm_start).take_steps(
            max_iter
        )
    if is_tensor(x) and is_gradient_tracked(iteration.compute_primal(iteration.step(run.state, False)[0])):
        run.last.x = Linearisation(iteration, run.state, x).attach_gradient(run.last.x, tol**0.5)
    return run.build_result("global minimum", [])


def create_least_squares_prox(function: Function, like: Array) -> Callable[[Array, float], Array] | None:
    """Return the exact prox if `function` is a sum of quadratics that permits a direct solve, and None otherwise."""
    quadratics = [as_quadratic_term(term, like) for term in function.terms(tuple(like.shape))]
    if not all(quadratics):
        return None
    solver = create_exact_solver([term for term in quadratics if term], [Identity(like.shape)], like)
    if solver is None:
        return None

    def prox(x: Array, step: float) -> Array:
        if solver.weights != [1 / step]:
            solver.set_weights([1 / step])
        return solver.solve([x])[0]

    return prox


def compute_iterative_prox(function: Function, x: Array, step: float) -> Array:
    """Return the prox: exactly for quadratics, and otherwise to a relative duality gap that depends on the precision.

    Warns if the iteration does not reach that gap.
    """
    if not is_tensor(step) and (exact_prox := create_least_squares_prox(function, x)):
        return exact_prox(x, step)
    x = x if is_tensor(x) else convert_like(x, x)
    double = is_double(x)
    warm_start = None
    if not (double or is_tensor(x)):
        # Single precision takes half the time, and a short run shows whether it suffices.
        result = solve_prox(function, x, step, _SINGLE_TOL, 1000, allow_fused=True)
        if result.converged:
            return result.x
        warm_start = result.state
    tol = _DOUBLE_TOL if double else _SINGLE_TOL
    result = solve_prox(function, cast(x, double=True), step, tol, 100_000, warm_start, allow_fused=True)
    return cast(warn_unless_converged(result).x, double=double)


class InexactProx:
    """A prox that an outer iteration calls repeatedly. A `function` of None gives the identity.

    If the prox is iterative, each call is warm-started, and its tolerance decreases as the outer iteration converges.
    """

    def __init__(self, function: Function | None, like: Array) -> None:
        self._function = function
        self.is_direct = function is None or function.has_prox
        self._exact_prox = function and (
            function._prox if self.is_direct else create_least_squares_prox(function, like)
        )
        self._warm_start: Checkpoint | None = None
        self._tol = 1e-3
        self._objective_scale = 0.0
        self.error = 0.0
        """A bound on the suboptimality of the last result for f + ‖· − x‖²/(2·step)."""

    def __call__(self, x: Array, step: float) -> Array:
        if self._function is None:
            return x
        if self._exact_prox:
            return self._exact_prox(x, step)
        result = solve_prox(self._function, x, step, self._tol, 200, self._warm_start)
        self._warm_start = replace(result.state, iterations=0)
        self._objective_scale = abs(result.objective or 0.0)
        self.error = min(result.residual, 1.0) * self._objective_scale
        return result.x

    @property
    def duals(self) -> tuple[Array, ...]:
        """The dual variables of the last iterative solve; empty if there was none."""
        return self._warm_start.arrays if self._warm_start else ()

    def tighten_tolerance(self, outer_error: float) -> None:
        """Reduce the tolerance to `outer_error`, in units of the objective, and at least by half."""
        # Halving makes the errors summable over the convergence checks.
        self._tol = max(min(self._tol / 2, outer_error / (self._objective_scale or 1.0)), 1e-13)

    def describe(self) -> list[str]:
        if self.is_direct or self._exact_prox:
            return []
        return [f"The prox is iterative; its last error was at most {self.error:.2g}."]
