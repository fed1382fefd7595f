"""Comparison of several methods on one problem."""

import os
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.figure import Figure

from resolvent.backend.types import ArrayLike
from resolvent.fixedpoint.implicit import GradientMode
from resolvent.fixedpoint.iteration import Acceleration
from resolvent.fixedpoint.loop import Callback
from resolvent.fixedpoint.relaxation import Relaxation
from resolvent.fixedpoint.result import Result
from resolvent.functions.function import Function
from resolvent.planning.planner import SCHEMES
from resolvent.planning.solver import Solver
from resolvent.schemes.scheme import Scheme, UnsuitableError

# Matplotlib's default colour cycle repeats after this many curves.
_COLOUR_COUNT = 10


@dataclass(frozen=True)
class Comparison:
    """The results of `compare`. Printing it gives the time and the iteration count of each method.

    Parameters
    ----------
    results : dict of str to Result
        The result of each method that applies to the problem, by label.
    refused : dict of str to str
        The reason why each other method does not apply, by label.
    figure : matplotlib.figure.Figure
        The relative objective error of each method against time.

    Examples
    --------
    >>> import resolvent as rv
    >>> comparison = rv.compare(rv.SquaredL2([3.0, 0.5]) + rv.L1(), ["fista", "gradient"])
    >>> list(comparison.results), list(comparison.refused)
    (['fista'], ['gradient'])
    """

    results: dict[str, Result]
    refused: dict[str, str]
    figure: Figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the plot to a file.

        Parameters
        ----------
        path : str or path-like
            The output file. Its suffix selects the format, such as .png, .svg or .pdf.
        """
        self.figure.savefig(path, dpi=130)

    def __str__(self) -> str:
        lines = [
            f"{label:24} {result.history.seconds[-1] if result.history else 0:8.3f} s {result.iterations:6} steps"
            + ("" if result.converged else "  not converged")
            for label, result in self.results.items()
        ]
        return "\n".join([*lines, *self.refused.values()])


def compare(
    problem: Function,
    methods: str | Scheme | Sequence[str | Scheme] = ("auto", *SCHEMES),
    *,
    tol: float = 1e-6,
    max_iter: int = 20_000,
    x0: ArrayLike | None = None,
    real: bool = False,
    certify: bool | None = None,
    relaxation: Relaxation | None = None,
    acceleration: Acceleration = "auto",
    gradient: GradientMode = "implicit",
    resume: Result | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    checkpoint: None = None,
) -> Comparison:
    """Solve a problem with several methods, and plot the relative objective error against time.

    Times include planning. The error is measured from the lowest objective among the converged runs, and is plotted
    down to `tol / 10`. A run that does not converge is marked in the result and issues no warning.

    Parameters
    ----------
    problem : Function
        The sum to minimise, as for `solve`.
    methods : str, Scheme or sequence of these, optional
        Method names and scheme objects, including instances of your own `Scheme` subclass. A name is its own label.
        An object is labelled by its `repr`, or by its `name` if it defines no `repr`. Repeated labels are numbered.
        Default: "auto" and every built-in method.
    tol : float, default 1e-6
        The relative objective error at which each run stops.
    max_iter : int, default 20000
        The maximum number of iterations of each run.
    x0 : array_like, optional
        The initial point of each run.
    real : bool, default False
        Constrain the unknown to be real in a problem with complex terms.
    certify : bool, optional
        Whether each run stops on a duality gap; see `solve`.
    relaxation : float or callable, optional
        The relaxation factor, or a function of the iteration number. Default: that of each method.
    acceleration : {"auto", "none", "inertia", "anderson"}, default "auto"
        The acceleration of each run.
    gradient : {"implicit", "unrolled"}, default "implicit"
        How autograd differentiates the solutions; see `solve`.
    resume : Result, optional
        An earlier result from which each run continues.
    callback : callable, optional
        Called with a `Snapshot` after every iteration. Returning True stops that run.
    progress : bool, default False
        Show a progress bar.
    checkpoint : None
        Not supported, because every method is timed from its first iteration.

    Returns
    -------
    Comparison
        The result of each method, the reasons why the others do not apply, and the plot.

    Raises
    ------
    ValueError
        If no method applies to the problem, or if `checkpoint` is not None.

    Examples
    --------
    >>> import resolvent as rv
    >>> comparison = rv.compare(rv.SquaredL2([3.0, 0.5]) + rv.L1(), ["fista", "admm"])
    >>> [round(result.objective, 3) for result in comparison.results.values()]
    [2.625, 2.625]
    """
    if checkpoint is not None:
        raise ValueError(f"compare times every method from its start, so it takes no checkpoint; got {checkpoint!r}")
    solver = Solver(
        tol=tol,
        max_iter=max_iter,
        x0=x0,
        real=real,
        certify=certify,
        relaxation=relaxation,
        acceleration=acceleration,
        gradient=gradient,
        resume=resume,
        callback=callback,
        progress=progress,
    )
    results: dict[str, Result] = {}
    refused: dict[str, str] = {}
    for method in [methods] if isinstance(methods, str | Scheme) else methods:
        label = _make_unique_label(method, {*results, *refused})
        try:
            # A warm-up iteration keeps kernel loading and norm estimation out of the measured time.
            replace(solver, method=method, max_iter=1, callback=None).minimise_objective(problem)
            results[label] = replace(solver, method=method).minimise_objective(problem)
        except UnsuitableError as error:
            refused[label] = str(error)
    if not results:
        raise ValueError("; ".join(refused.values()) or "methods must contain at least one method")
    return Comparison(results, refused, _plot_objective_errors(results, tol))


def _make_unique_label(method: str | Scheme, used_labels: Container[str]) -> str:
    if isinstance(method, str):
        base_label = method
    elif type(method).__repr__ is object.__repr__:
        base_label = getattr(method, "name", type(method).__name__)
    else:
        base_label = repr(method)
    label = base_label
    number = 1
    while label in used_labels:
        number += 1
        label = f"{base_label} ({number})"
    return label


def _plot_objective_errors(results: dict[str, Result], tol: float) -> Figure:
    reference_results = [result for result in results.values() if result.converged] or list(results.values())
    min_objective = min(np.inf if result.objective is None else result.objective for result in reference_results)
    error_floor = max(tol, 1e-15) / 10
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (label, result) in enumerate(results.items()):
        errors = abs(np.array(result.history.objective, float) - min_objective) / (abs(min_objective) or 1.0)
        axes.loglog(
            result.history.seconds,
            np.maximum(errors, error_floor),
            label=label,
            marker="o",
            markersize=3,
            linestyle="--" if index >= _COLOUR_COUNT else "-",
        )
    axes.set(xlabel="seconds", ylabel="relative objective error")
    figure.legend(loc="outside right upper", fontsize="small")
    return figure
