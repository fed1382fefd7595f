"""Convex-concave saddle points."""

import math
from dataclasses import replace
from typing import Any

from resolvent.backend.arrays import Array, cast, convert_like
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_finite
from resolvent.backend.vectors import dot
from resolvent.fixedpoint.bounds import get_weakest_provenance
from resolvent.fixedpoint.fixed_point import DEFAULT_MAX_ITER, run_loop
from resolvent.fixedpoint.iteration import Acceleration, State, Step
from resolvent.fixedpoint.loop import Callback, warn_unless_converged
from resolvent.fixedpoint.relaxation import Relaxation
from resolvent.fixedpoint.result import Result
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.functions.function import Function, Term
from resolvent.functions.prox_solvers.splitting import Splitting
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import as_operator
from resolvent.planning.variable_spec import VariableSpec
from resolvent.schemes.primal_dual.chambolle_pock import ChambollePock
from resolvent.schemes.primal_dual.condat_vu import CondatVuIteration
from resolvent.schemes.scheme import Problem


class _SaddleIteration(CondatVuIteration):
    """Chambolle-Pock with the primal-dual gap as its stopping criterion, wherever that gap is finite."""

    def finish_step(
        self, z: State, Tz: State, subgradient_points: Any, assess: bool, solution_state: State = ()
    ) -> Step:
        Tz, assessment = super().finish_step(z, Tz, subgradient_points, assess, solution_state)
        if assessment is None:
            return Tz, None
        f = self.splitting.simple
        ((g_conjugate, operator),) = self.splitting.composite
        assert f is not None
        self.dual = Tz[1]
        try:
            conjugate_value = f.conjugate()(-operator.adjoint(self.dual))
        except TypeError:
            return Tz, assessment
        if conjugate_value < math.inf:
            # v is a subgradient of g* at p, so the Fenchel-Young equality gives g(v) = ⟨v, p⟩ − g*(p).
            p = subgradient_points[0]
            assessment.lower = -conjugate_value - (dot(self.dual, p) - g_conjugate._value(p))
        return Tz, assessment


def saddle_point(
    f: Function,
    A: LinearOperator | ArrayLike,
    g: Function,
    *,
    x0: ArrayLike | None = None,
    tol: float = 1e-6,
    max_iter: int = DEFAULT_MAX_ITER,
    relaxation: Relaxation | None = None,
    acceleration: Acceleration = "auto",
    resume: Result | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Solve the saddle-point problem min over x, max over v, of f(x) + Re⟨Ax, v⟩ − g(v).

    The method is Chambolle-Pock. For a coupling that is not bilinear, pass the map (∇ₓ, −∇ᵥ) to `find_zero`.

    Parameters
    ----------
    f : Function
        Convex function of x with a direct prox.
    A : LinearOperator or array_like
        The coupling operator, or anything that `as_operator` accepts.
    g : Function
        Convex function of v with a direct prox.
    x0 : array_like, optional
        Initial x, of shape `A.input_shape`. Default: derived from the data of `f` and `g`, or zero.
    tol : float, default 1e-6
        Error of the saddle value, relative to that value or to 0.001·‖A‖‖x‖‖v‖ at the initial point, whichever is
        larger. The second scale applies if the value is near zero, as in a fair game.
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
        `x` is the pair (x, v), and `objective` is the saddle value.

    Warns
    -----
    ConvergenceWarning
        If the run stops before it reaches `tol`.

    References
    ----------
    A. Chambolle and T. Pock, "A first-order primal-dual algorithm for convex problems with applications to imaging",
    Journal of Mathematical Imaging and Vision 40(1), 2011.

    Examples
    --------
    >>> import numpy as np
    >>> import resolvent as rv
    >>> payoff = np.array([[2.0, -1.0], [-1.0, 1.0]])
    >>> x, v = rv.saddle_point(rv.Simplex(), payoff, rv.Simplex()).x
    >>> x.round(3)
    array([0.4, 0.6])
    """
    operator = as_operator(A)
    for name, function in ("f", f), ("g", g):
        if not (function.convex and function.has_prox):
            raise ValueError(f"saddle_point needs convex functions with a direct prox, but {name} is {function!r}")
    x0 = None if x0 is None else as_finite(x0, "x0")
    spec = VariableSpec.from_function(f + g.conjugate() @ operator, x0, tol, real=False)
    start: Array = f.prox(cast(spec.get_initial_point(x0), double=True))
    splitting = Splitting(None, f, [Term(g.conjugate(), operator)])
    iteration = _SaddleIteration(ChambollePock(), Problem(spec.terms, start), splitting, None, None)
    iteration.basis = get_weakest_provenance(iteration.basis, f.basis, g.basis)
    iteration.preferred_acceleration = "anderson"
    dual_start = g.prox(0 * operator(start))
    coupling_scale = 1e-3 * iteration.norms[0] * (dot(start, start) * dot(dual_start, dual_start)) ** 0.5
    rule = ObjectiveError(tol, max(coupling_scale, spec.compute_objective_floor()), 4.0, 0.5)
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
    result = run.build_result("global minimum", [f"Problem: a saddle point of {f!r} + ⟨{operator!r} x, v⟩ − {g!r}."])
    pair: Any = tuple(convert_like(x, spec.output_template) for x in (result.x, getattr(iteration, "dual", dual_start)))
    return warn_unless_converged(replace(result, x=pair))
