"""Denoising."""

from typing import Unpack

from resolvent.backend.types import ArrayLike, NumericArray, ScalarOrArray
from resolvent.imaging.priors import PriorChoice
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import SolverOptions, TaskSpec
from resolvent.imaging.task import solve_task
from resolvent.operators.filters.gradient import Spacing


class DenoiseSpec(TaskSpec):
    name = "denoise"


def denoise(
    y: ArrayLike,
    *,
    prior: PriorChoice = "tv",
    weight: float | NumericArray | None = None,
    loss: str = "gaussian",
    noise: float | None = None,
    background: ScalarOrArray | None = None,
    spacing: Spacing = None,
    channel_axis: int | None = None,
    nonnegative: bool | None = None,
    contrast: float | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    certify: bool | None = None,
    **solver_options: Unpack[SolverOptions],
) -> Restoration:
    """Remove noise from a signal, an image or a volume.

    By default, minimises ``0.5 * ||x - y||² + weight * TV(x)``.

    Parameters
    ----------
    y : ndarray or torch.Tensor
        Noisy data, with any number of axes. Integers are converted to floats without rescaling. NaN marks a missing
        measurement.
    prior : str, Path, Function or callable, default "tv"
        The regulariser: "tv" (total variation), "wavelet", an invex prior ("invex-tv", "quasi-invex-tv", "lp-tv"), a
        shipped network ("learned", "certified", "realsn"), the path of a .safetensors denoiser, or your own function
        or denoiser.
    weight : float or torch.Tensor, optional
        Regularisation weight, in the units of `y` (dimensionless for ``loss="poisson"``). Default: selected from the
        data.
    loss : str, default "gaussian"
        The noise model: "gaussian", "poisson" for counts, or a loss that tolerates outliers, such as "cauchy", "l1"
        or "huber".
    noise : float, optional
        Standard deviation of the noise, in the units of `y`. It is used to select the weight, and to scale a robust
        loss or a denoiser. Default: estimated.
    background : float or array_like, optional
        Known offset in `y`: a number, or an array with the shape of `y`. Default: 0.
    spacing : float or sequence of float, optional
        Pixel size along each spatial axis; ``inf`` disables regularisation along an axis. Only for a prior that is
        selected by name. Default: 1.
    channel_axis : int, optional
        The colour axis. Default: every axis is spatial.
    nonnegative : bool, optional
        Constrain ``x >= 0``. Default: unconstrained.
    contrast : float, optional
        Range of the image's values. The scale parameter of an invex prior is a fixed fraction of it. Default:
        estimated.
    tol : float, optional
        Relative objective error at which to stop; with a denoiser, relative distance to the fixed point. Default:
        1e-4, or 5e-3 with a denoiser.
    max_iter : int, optional
        Iteration limit. Default: 20,000, or 2000 with a denoiser.
    certify : bool, optional
        As in `solve`. It applies to the final solve, not to the solves that select the weight or the initial point.
    **solver_options
        Other options of `solve`, such as `x0`, `callback` and `checkpoint`.

    Returns
    -------
    Restoration
        ``result.x`` has the shape, units and device of `y`; ``result.weight`` is the weight used.

    Warns
    -----
    ConvergenceWarning
        If the solver stops before it reaches `tol`.

    References
    ----------
    L. I. Rudin, S. Osher and E. Fatemi, "Nonlinear total variation based noise removal algorithms", Physica D 60, 1992.

    Examples
    --------
    >>> denoise([0.0, 0.0, 1.0, 1.0], weight=0.2, tol=1e-12).x.round(4)
    array([0.1, 0.1, 0.9, 0.9])
    """
    return solve_task(DenoiseSpec.from_arguments(locals()))
