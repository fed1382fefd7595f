"""`solve`: minimise a sum of terms."""

import os
from collections.abc import Callable
from typing import Any, TypedDict

from resolvent.backend.types import ArrayLike
from resolvent.fixedpoint.implicit import GradientMode
from resolvent.fixedpoint.iteration import Acceleration
from resolvent.fixedpoint.loop import Callback, warn_unless_converged
from resolvent.fixedpoint.relaxation import Relaxation
from resolvent.fixedpoint.result import Result
from resolvent.functions.function import Function
from resolvent.planning.checkpointing import solve_with_checkpointing
from resolvent.planning.plug_and_play.denoiser import Denoiser
from resolvent.planning.plug_and_play.run import SOLVE_DEFAULTS
from resolvent.planning.solver import Solver
from resolvent.schemes.scheme import Scheme


class SolveOptions(TypedDict, total=False):
    """The keyword arguments of `solve`, for functions that pass them on."""

    method: str | Scheme
    tol: float
    max_iter: int
    certify: bool | None
    x0: ArrayLike | None
    real: bool
    relaxation: Relaxation | None
    acceleration: Acceleration
    gradient: GradientMode
    resume: Result | None
    callback: Callback | None
    progress: bool
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: float


def solve(
    problem: Function,
    *,
    denoiser: Callable[..., Any] | Denoiser | None = None,
    method: str | Scheme = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    certify: bool | None = None,
    x0: ArrayLike | None = None,
    real: bool = False,
    relaxation: Relaxation | None = None,
    acceleration: Acceleration = "auto",
    gradient: GradientMode = "implicit",
    resume: Result | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
) -> Result:
    """Minimise a sum of functions of linear operators.

    Parameters
    ----------
    problem : Function
        The sum, such as ``rv.SquaredL2(y) @ A + 0.1 * rv.L1()``.
    denoiser : callable, torch.nn.Module or Denoiser, optional
        A denoiser to use as the prior. The result is then a fixed point, and `tol` a relative distance to it.
    method : str or Scheme, default "auto"
        The name of a method, or a scheme object with your own step sizes.
    tol : float, optional
        The objective error relative to the optimum. Default: 1e-6, or 1e-4 with a denoiser.
    max_iter : int, optional
        The maximum number of steps. Default: 20,000, or 2000 with a denoiser.
    certify : bool, optional
        If True, stop only on a duality gap, or say in ``result.explain()`` why there is none. By default a gap is
        computed where it is cheap. If False, it is computed only where an estimate would be unreliable or the method
        provides it anyway.
    x0 : array_like, optional
        The initial point, or a tuple of them for several unknowns. It also gives the shape if no term does.
        Default: computed from the data.
    real : bool, default False
        Keep the unknown real although some terms are complex.
    relaxation : float or callable, optional
        A relaxation factor, or a schedule that maps the step number to one. Default: the best for the method.
    acceleration : {"auto", "none", "inertia", "anderson"}, default "auto"
        The extrapolation between steps.
    gradient : {"implicit", "unrolled"}, default "implicit"
        Whether autograd differentiates the fixed-point equation or every step.
    resume : Result, optional
        An earlier result, whose run is continued.
    callback : callable, optional
        Receives a `Snapshot` after every step; returning True stops the run.
    progress : bool, default False
        Show a progress bar on standard error.
    checkpoint : str or path, optional
        A file to which the state is saved, and from which the same call resumes.
    checkpoint_every : float, default 60
        The interval between saves, in seconds.

    Returns
    -------
    Result
        The solution ``result.x``, with the precision and device of the data, and its guarantee.

    Warns
    -----
    ConvergenceWarning
        If the run ends before it reaches `tol`.

    References
    ----------
    .. [1] P. L. Combettes and J.-C. Pesquet, "Fixed point strategies in data science", IEEE Transactions on Signal
       Processing, 2021.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.solve(rv.SquaredL2([3.0, 0.5]) + rv.L1()).x
    array([2., 0.])
    """
    defaults = {"tol": Solver.tol, "max_iter": Solver.max_iter}
    if denoiser is not None and isinstance(problem, Function):
        problem = problem + Denoiser.from_callable(denoiser).create_term()
        defaults = dict(SOLVE_DEFAULTS)
    solver = Solver(
        method=method,
        tol=defaults["tol"] if tol is None else tol,
        max_iter=int(defaults["max_iter"]) if max_iter is None else max_iter,
        x0=x0,
        real=real,
        certify=certify,
        gradient=gradient,
        relaxation=relaxation,
        acceleration=acceleration,
        resume=resume,
        callback=callback,
        progress=progress,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
    )
    return warn_unless_converged(solve_with_checkpointing(solver, problem))
