"""The result of a run, and its guarantee."""

from dataclasses import dataclass, field
from typing import Literal

from resolvent.backend.types import NumericArray
from resolvent.fixedpoint.bounds import Provenance
from resolvent.fixedpoint.iteration import State

Kind = Literal["global minimum", "stationary point", "fixed point", "none"]
Accuracy = Literal["certified", "estimated"]

_BASIS_LABELS = {"declared": "declared properties", "estimated": "estimated constants"}
_BASIS_EXPLANATIONS = {
    "proved": "every premise of the convergence theorem holds",
    "declared": "convergence rests on properties that you declared",
    "estimated": "convergence rests on a numerically estimated constant",
}


class ConvergenceWarning(UserWarning):
    """A run ended before it reached its tolerance.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", ConvergenceWarning)  # raise an exception instead
    """


@dataclass(frozen=True)
class Guarantee:
    """What is known about a result.

    Parameters
    ----------
    kind : {"global minimum", "stationary point", "fixed point", "none"}
        What the iteration converges to; "none" for a run that did not reach its tolerance.
    basis : {"proved", "declared", "estimated"}
        How the weakest premise of the convergence theorem is known.
    accuracy : {"certified", "estimated"}, default "estimated"
        "certified" if a duality gap bounds the error of the returned solution.

    Examples
    --------
    >>> print(Guarantee("global minimum", "proved", "certified"))
    certified global minimum (proved)
    >>> print(Guarantee("global minimum", "proved", "estimated"))
    estimated global minimum
    """

    kind: Kind
    basis: Provenance
    accuracy: Accuracy = "estimated"

    def __str__(self) -> str:
        if self.kind == "none":
            return "none"
        if self.basis != "proved":
            return f"{self.accuracy} {self.kind} ({_BASIS_LABELS[self.basis]})"
        return f"certified {self.kind} (proved)" if self.accuracy == "certified" else f"estimated {self.kind}"


@dataclass
class History:
    """The progress of a run, with one entry per convergence check.

    Parameters
    ----------
    iteration : list of int
        The number of steps taken. Checks are spaced out, so it skips numbers.
    seconds : list of float
        The time since the start of the run.
    objective : list of float or None
        The objective, if the method minimises one.
    residual : list of float
        The relative error that is compared with `tol`.
    gap : list of float or None
        The relative duality gap, where there is one.
    dimension : list of int or None
        The dimension of the manifold that Newton's method has identified; None for other methods.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.solve(rv.SquaredL2([3.0, 0.5]) + rv.L1()).history.objective
    [2.625]
    """

    iteration: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    objective: list[float | None] = field(default_factory=list)
    residual: list[float] = field(default_factory=list)
    gap: list[float | None] = field(default_factory=list)
    dimension: list[int | None] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.iteration)


@dataclass(frozen=True)
class Checkpoint:
    """The state at which a run ended, as plain arrays and numbers."""

    method: str
    arrays: State
    parameters: tuple[float, ...]
    iterations: int


@dataclass(frozen=True)
class Result:
    """A solution and what is known about it. Pass it as ``resume=`` to continue the run.

    Parameters
    ----------
    x : ndarray or torch.Tensor
        The solution, with the precision and device of the data; a tuple of arrays for several unknowns.
    converged : bool
        Whether `residual` reached `tol`.
    iterations : int
        The number of steps taken.
    objective : float or None
        The objective at `x` without the constraints, or None if no objective is minimised.
    gap : float or None
        A proved upper bound on the relative objective error of `x`, where there is one.
    residual : float
        The error that was compared with `tol`: `gap`, or else an estimate of the relative error.
    method : str
        The name of the method that produced `x`.
    guarantee : Guarantee
        What `x` approximates, and whether its accuracy is certified or estimated.
    history : History
        The objective, the error and the time at each convergence check.
    state : Checkpoint
        The method's final state, from which ``resume=`` continues.
    outcome : str
        A sentence on why the run ended.
    notes : tuple of str, default ()
        Sentences on the problem, the splitting and the step sizes.
    weight : float, optional
        The regularisation weight, for calls that select one.
    error_bound : float, optional
        A bound on the distance from `x` to the fixed point of a contraction, or to the minimiser under an unmatched
        adjoint.
    feasible : bool, optional
        From `find_feasible`: whether the sets intersect, if that was determined.
    points : tuple of arrays, default ()
        From `find_feasible`: one point of each set.
    interrupted : bool, default False
        Whether Ctrl-C ended the run; `x` is then the best iterate so far.
    missing_gap_reason : str, optional
        Why there is no duality gap although ``certify=True`` was passed.

    Examples
    --------
    >>> import resolvent as rv
    >>> result = rv.solve(rv.SquaredL2([3.0, 0.5]) + rv.L1())
    >>> result.x, result.converged, result.guarantee.accuracy
    (array([2., 0.]), True, 'certified')
    """

    x: NumericArray = field(repr=False)
    converged: bool
    iterations: int
    objective: float | None
    gap: float | None
    residual: float
    method: str
    guarantee: Guarantee
    history: History = field(repr=False)
    state: Checkpoint = field(repr=False)
    outcome: str = field(repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    weight: float | None = None
    error_bound: float | None = field(default=None, repr=False)
    feasible: bool | None = field(default=None, repr=False)
    points: tuple[NumericArray, ...] = field(default=(), repr=False)
    interrupted: bool = field(default=False, repr=False)
    missing_gap_reason: str | None = field(default=None, repr=False)

    def explain(self) -> str:
        """Describe the problem, the splitting, the step sizes, why the run ended, and the guarantee.

        Returns
        -------
        str
            One sentence per line.
        """
        guarantee = f"Guarantee: {self.guarantee}"
        if self.guarantee.kind != "none":
            guarantee += f"; {_BASIS_EXPLANATIONS[self.guarantee.basis]}"
        return "\n".join([*self.notes, *filter(None, [self.missing_gap_reason]), self.outcome, guarantee + "."])
