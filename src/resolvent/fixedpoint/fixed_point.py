"""`fixed_point`, which iterates an arbitrary map."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from resolvent.backend.arrays import Array, copy, get_epsilon, is_gradient_tracked
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_finite
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.acceleration import wrap_iteration
from resolvent.fixedpoint.implicit import GradientMode, Linearisation, is_implicit
from resolvent.fixedpoint.iteration import Acceleration, Iteration
from resolvent.fixedpoint.loop import Callback, Run, warn_unless_converged
from resolvent.fixedpoint.map_iterations import BlockIteration, Inexact, InexactIteration, MapIteration, RandomBlocks
from resolvent.fixedpoint.maps import Map
from resolvent.fixedpoint.relaxation import Relaxation
from resolvent.fixedpoint.result import Result
from resolvent.fixedpoint.run_monitor import RunMonitor
from resolvent.fixedpoint.stopping import DistanceError, StoppingRule

DEFAULT_MAX_ITER = 20_000


def run_loop(
    iteration: Iteration,
    rule: StoppingRule,
    x0: Array,
    *,
    max_iter: int = DEFAULT_MAX_ITER,
    relaxation: Relaxation | None = None,
    acceleration: Acceleration = "auto",
    resume: Result | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Run:
    """Run `iteration` until `rule` stops it, with relaxation, acceleration and Ctrl-C handling."""
    wrapped = wrap_iteration(iteration, relaxation, acceleration, x0)
    run = Run.create(wrapped, rule, x0, resume.state if resume else None)
    run.monitor = RunMonitor()
    return run.take_steps(max_iter, callback, progress)


def resolve_tol(tol: float | None, x: Array) -> float:
    """Return `tol`, or if it is None a default that the precision of `x` can reach."""
    return max(1e-8, 300 * get_epsilon(x)) if tol is None else tol


def fixed_point(
    T: Map | Callable[[Array], Array],
    x0: ArrayLike,
    *,
    tol: float | None = None,
    errors: Inexact | None = None,
    blocks: RandomBlocks | None = None,
    gradient: GradientMode = "unrolled",
    max_iter: int = DEFAULT_MAX_ITER,
    relaxation: Relaxation | None = None,
    acceleration: Acceleration = "auto",
    resume: Result | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Find x such that x = T(x).

    A contraction is iterated directly (Picard iteration). An averaged map is iterated with Krasnosel'skii-Mann steps,
    x ← x + λ(T(x) − x). A map without known properties is also iterated, but the result carries no guarantee.

    Parameters
    ----------
    T : Map or callable
        The map. It takes and returns an array of the shape of `x0`, and may modify its argument.
    x0 : array_like
        Initial point.
    tol : float, optional
        Distance to a fixed point, relative to the norm of x. Default: 1e-8, or 4e-5 in single precision.
    errors : Inexact, optional
        Inexact evaluation of `T` to use in the steps. It cannot be combined with `blocks` or with acceleration.
    blocks : RandomBlocks, optional
        Blocks of x, of which every step updates a random subset. It cannot be combined with acceleration.
    gradient : {"unrolled", "implicit"}, default "unrolled"
        Whether autograd differentiates through every step or through the fixed-point equation. The default is
        "unrolled" because the limit may depend on `x0`.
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
        `x` is the fixed point. For a contraction, `error_bound` bounds its distance to the exact fixed point.

    Warns
    -----
    ConvergenceWarning
        If the run stops before it reaches `tol`.

    References
    ----------
    P. L. Combettes and J.-C. Pesquet, "Fixed point strategies in data science", IEEE Transactions on Signal
    Processing 69, 2021.

    Examples
    --------
    >>> import resolvent as rv
    >>> result = rv.fixed_point(rv.Map(lambda x: x / 2 + 1, lipschitz=0.5), [0.0])
    >>> result.x.round(6), str(result.guarantee)
    (array([2.]), 'estimated fixed point (declared properties)')
    """
    T = T if isinstance(T, Map) else Map(T)
    start = as_finite(x0, "x0")
    if (errors and blocks) or ((errors or blocks) and acceleration not in ("auto", "none")):
        raise ValueError(
            "errors=, blocks= and acceleration= exclude each other: no convergence theorem covers two of them together"
        )
    if errors:
        iteration: MapIteration = InexactIteration(T, start, errors, relaxation)
    elif blocks:
        iteration = BlockIteration(T, start, blocks, relaxation)
    else:
        iteration = MapIteration(T, start)
    rule = DistanceError(resolve_tol(tol, start), 1e-3 * norm(start), iteration.contraction)
    with disable_gradients() if is_implicit(gradient) else nullcontext():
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
    x = run.last.x
    if is_implicit(gradient) and is_gradient_tracked(T(copy(x))):
        run.last.x = Linearisation(MapIteration(T, x), (x,), x).attach_gradient(x, rule.tol)
    result = run.build_result("fixed point" if T.averaged else "none", [f"Method: {iteration.name}."])
    error_bound = rule.compute_distance_bound(run.last) if run.history else None
    return warn_unless_converged(replace(result, error_bound=error_bound))
