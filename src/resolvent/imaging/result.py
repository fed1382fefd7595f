"""The result of an imaging task."""

from dataclasses import dataclass, field
from typing import NamedTuple

from resolvent.backend.arrays import Array
from resolvent.backend.types import NumericArray
from resolvent.fixedpoint.result import Result
from resolvent.imaging.forward_model import InverseProblem
from resolvent.imaging.measurements import ChannelLayout


class FittedProblem(NamedTuple):
    """A problem with its solution before cropping, both in the solver's channel layout."""

    problem: InverseProblem
    padded_x: Array
    layout: ChannelLayout


@dataclass(frozen=True, kw_only=True)
class Restoration(Result):
    """The result of an imaging task: a `Result` with the noise level, cautions and the data residual.

    `x` is the restored image, in the units and channel layout of the input and on its device. `weight` is the
    regularisation weight that was used.

    Parameters
    ----------
    x, converged, iterations, objective, gap, residual, method, guarantee, history, state : object
        See `Result`.
    outcome, notes, weight, error_bound, feasible, points, interrupted, missing_gap_reason : object
        See `Result`.
    noise : float or None
        The noise level for which the weight was selected, in the units of the measurements. None if no noise level
        was passed or needed.
    cautions : tuple of str
        The notes that a user should read even without calling `explain()`.
    _fit : FittedProblem
        Internal data for `misfit` and `naive`.

    Examples
    --------
    >>> import resolvent as rv
    >>> result = rv.denoise([0.0, 0.0, 1.0, 1.0], weight=0.2, tol=1e-12)
    >>> result.weight, result.misfit().round(4)
    (0.2, array([-0.1, -0.1,  0.1,  0.1]))
    """

    noise: float | None = None
    cautions: tuple[str, ...] = field(default=(), repr=False)
    _fit: FittedProblem = field(repr=False)

    def misfit(self) -> NumericArray:
        """Compute the data residual ``y - A(x)``.

        Returns
        -------
        ndarray or torch.Tensor
            The residual, with the shape of the measurements. It is zero where a measurement is missing.
        """
        problem, padded_x, layout = self._fit
        return layout.to_user(problem.compute_residual(padded_x))

    def naive(self) -> NumericArray:
        """Return the unregularised estimate from which the solver starts by default.

        Returns
        -------
        ndarray or torch.Tensor
            The data itself, its interpolation or its back-projection, depending on the task. It has the shape of `x`.
        """
        problem, _, layout = self._fit
        return layout.to_user(problem.model.crop_image(problem.initial_estimate))
