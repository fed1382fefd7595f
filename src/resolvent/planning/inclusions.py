"""Monotone inclusions: zeros of sums of maximally monotone operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from resolvent.backend.arrays import Array
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_finite
from resolvent.fixedpoint.bounds import Bound, derive_bound
from resolvent.fixedpoint.fixed_point import DEFAULT_MAX_ITER, fixed_point
from resolvent.fixedpoint.forward_backward import validate_step
from resolvent.fixedpoint.implicit import GradientMode
from resolvent.fixedpoint.iteration import Acceleration
from resolvent.fixedpoint.loop import Callback
from resolvent.fixedpoint.maps import Map
from resolvent.fixedpoint.relaxation import Relaxation
from resolvent.fixedpoint.result import Result
from resolvent.functions.function import Function
from resolvent.schemes.scheme import SMALL_PROBLEM_SIZE

Resolvent = Callable[[Array, float], Array]


class _SplittingMap(NamedTuple):
    name: str
    T: Map
    extract_solution: Map
    """Maps a fixed point of `T` to a zero of the sum."""


def find_zero(
    *operators: Map | Function | Resolvent,
    x0: ArrayLike,
    step: float | None = None,
    tol: float | None = None,
    gradient: GradientMode = "unrolled",
    max_iter: int = DEFAULT_MAX_ITER,
    relaxation: Relaxation | None = None,
    acceleration: Acceleration = "auto",
    resume: Result | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Find x such that 0 ∈ A₁x + ... + Aₙx, for maximally monotone operators Aᵢ.

    The method follows from the operators' properties: proximal point, forward-backward, Tseng, Douglas-Rachford or
    Davis-Yin. A small problem uses Anderson acceleration unless `acceleration` or `relaxation` is given.

    Parameters
    ----------
    *operators : Map, Function or callable
        A `Map` is evaluated explicitly. The sum of all maps must be cocoercive, or monotone and Lipschitz. A convex
        `Function` represents its subdifferential. A callable `(x, step)` that returns (I + step·A)⁻¹x represents A.
        There may be at most two functions and callables, or one if the maps are not cocoercive.
    x0 : array_like
        Initial point.
    step : float, optional
        Step size. Default: β for a β-cocoercive sum of maps, 0.7/L for an L-Lipschitz one, and 1 without maps.
    tol : float, optional
        Relative distance to a fixed point of the splitting. Default: 1e-8, or 4e-5 in single precision.
    gradient : {"unrolled", "implicit"}, default "unrolled"
        How autograd differentiates the solution; see `fixed_point`.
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
        `x` is the zero, and `method` names the splitting.

    Warns
    -----
    ConvergenceWarning
        If the run stops before it reaches `tol`.

    References
    ----------
    H. H. Bauschke and P. L. Combettes, Convex Analysis and Monotone Operator Theory in Hilbert Spaces, 2nd edition,
    Springer, 2017.

    Examples
    --------
    >>> import resolvent as rv
    >>> result = rv.find_zero(rv.Map(lambda x: x - 3, cocoercive=1), rv.L1(), x0=[0.0])
    >>> result.method, result.x.round(6)
    ('forward-backward', array([2.]))
    """
    start = as_finite(x0, "x0")
    maps = [operator for operator in operators if isinstance(operator, Map)]
    implicit_operators = [operator for operator in operators if not isinstance(operator, Map)]
    if not operators or len(implicit_operators) > 2 or not all(map(callable, implicit_operators)):
        raise ValueError("find_zero takes maps and at most two resolvents or functions; add functions with +")
    for operator in implicit_operators:
        if isinstance(operator, Function) and not operator.convex:
            raise ValueError(f"{operator!r} is not convex, so its subdifferential is not monotone")
    B = sum(maps[1:], maps[0]) if maps else Map(lambda x: 0 * x, lipschitz=Bound(0.0), cocoercive=Bound(math.inf))
    step = _select_step(B, len(implicit_operators), step)
    splitting = _build_splitting(B, implicit_operators, step, has_maps=bool(maps))
    if math.prod(start.shape) <= SMALL_PROBLEM_SIZE and acceleration == "auto" and not relaxation:
        acceleration = "anderson"
    result = fixed_point(
        splitting.T,
        start,
        tol=tol,
        gradient=gradient,
        max_iter=max_iter,
        relaxation=relaxation,
        acceleration=acceleration,
        resume=resume,
        callback=callback,
        progress=progress,
    )
    method_note = f"Method: {splitting.name}, with step {step:.4g}, because of the operators' properties."
    return replace(
        result, x=splitting.extract_solution(result.x), method=splitting.name, notes=(method_note, *result.notes[1:])
    )


def _select_step(B: Map, resolvent_count: int, step: float | None) -> float:
    """Validate `step` against the convergent range for the explicit operator `B`, or choose a default."""
    if B.cocoercive:
        max_step = 2 * B.cocoercive.value
    elif B.monotone and B.lipschitz and resolvent_count < 2:
        max_step = 1 / (B.lipschitz.value or 1e-300)
    else:
        requirement = (
            "cocoercive beside two resolvents"
            if B.monotone and B.lipschitz
            else "cocoercive, or monotone and Lipschitz"
        )
        raise ValueError(
            f"the maps must be {requirement}: declare rv.Map(fn, cocoercive=...) or (monotone=True, lipschitz=...)"
        )
    if step is not None:
        return validate_step(step, max_step, "step")
    is_unbounded = max_step > 1e290
    return 1.0 if is_unbounded else max_step * (0.5 if B.cocoercive else 0.7)


def _create_resolvent_map(operator: Function | Resolvent | None, step: float) -> Map:
    """Return (I + step·A)⁻¹ for the operator A that `operator` represents. None represents zero."""
    if operator is None:
        return Map(lambda x: x, averaged=Bound(0.5))
    if isinstance(operator, Function):
        return operator.prox_map(step)
    return Map(lambda x: operator(x, step), averaged=0.5)


def _build_splitting(
    B: Map, implicit_operators: Sequence[Function | Resolvent], step: float, has_maps: bool
) -> _SplittingMap:
    first, second = (_create_resolvent_map(operator, step) for operator in [*implicit_operators, None, None][:2])

    def apply_forward_backward(x: Array) -> Array:
        return first(x - step * B(x))

    def apply_tseng(x: Array) -> Array:
        Bx = B(x)
        p = first(x - step * Bx)
        return p - step * (B(p) - Bx)

    def apply_davis_yin(z: Array) -> Array:
        x = first(z)
        return z + second(2 * x - z - step * B(x)) - x

    # The unused premises of `derive_bound` contribute only their provenance.
    if not B.cocoercive:
        alpha = derive_bound(lambda nu, *_: (1 + step * nu) / 2, B.lipschitz, B.monotone, first.averaged)
        return _SplittingMap("tseng", Map(apply_tseng, averaged=alpha), Map(apply_forward_backward))
    alpha = derive_bound(lambda beta, *_: 1 / (2 - step / (2 * beta)), B.cocoercive, first.averaged, second.averaged)
    if len(implicit_operators) < 2:
        name = "forward-backward" if has_maps else "proximal-point"
        return _SplittingMap(name, Map(apply_forward_backward, averaged=alpha), Map(lambda x: x))
    return _SplittingMap("davis-yin" if has_maps else "douglas-rachford", Map(apply_davis_yin, averaged=alpha), first)
