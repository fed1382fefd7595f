"""Inpainting of missing pixels."""

from typing import Unpack

import numpy as np

from resolvent.backend.arrays import Array, Shape, convert_like, get_namespace
from resolvent.backend.types import ArrayLike, NumericArray, ScalarOrArray
from resolvent.backend.validation import as_float
from resolvent.imaging.forward_model import ForwardModel
from resolvent.imaging.measurements import as_channel_axis
from resolvent.imaging.priors import PriorChoice
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import SolverOptions, TaskInput, TaskSpec
from resolvent.imaging.task import solve_task
from resolvent.operators.diagonal import as_boolean_mask
from resolvent.operators.filters.gradient import Spacing


class InpaintingModel(ForwardModel):
    """The identity model, with the weight search tuned for many missing pixels."""

    kind = "masked"


class InpaintSpec(TaskSpec):
    name = "inpaint"
    positional_names = ("known",)

    def create_forward_model(self) -> InpaintingModel:
        return InpaintingModel()

    def prepare_input(self) -> TaskInput:
        y = as_float(self.y, "the image")
        if (known := self.options.get("known")) is not None:
            mask = _as_known_mask(known, tuple(y.shape), self.options.get("channel_axis"))
            y = get_namespace(y).where(convert_like(mask, y) > 0, y, np.nan)
        return TaskInput(y, self.create_forward_model(), self.options)


def _as_known_mask(known: Array, shape: Shape, channel_axis: int | None) -> np.ndarray:
    """Validate `known`, and return it as a Boolean array that broadcasts to `shape`."""
    mask = as_boolean_mask(known)
    ndim = len(shape)
    if mask.ndim == ndim - 1 and (axis := as_channel_axis(channel_axis, ndim)) is not None:
        mask = np.expand_dims(mask, axis)
    if mask.ndim != ndim or any(mask_size not in (1, size) for mask_size, size in zip(mask.shape, shape)):
        hint = "; for a colour image pass channel_axis" if channel_axis is None and mask.ndim < ndim else ""
        raise ValueError(f"known has shape {np.shape(known)}, but the image has shape {shape}{hint}")
    if not mask.any():
        raise ValueError("known is False everywhere; it must be True where the image is measured")
    return mask


def inpaint(
    y: ArrayLike,
    known: ArrayLike | None = None,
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
    """Fill in the missing pixels of an image.

    By default, minimises ``0.5 * ||known * (x - y)||² + weight * TV(x)``. The known pixels are denoised too; a small
    `weight` keeps them nearly unchanged.

    Parameters
    ----------
    y : ndarray or torch.Tensor
        Image, with any number of axes. Its values are ignored where `known` is False. NaN also marks a missing pixel.
    known : array_like of bool, optional
        True where `y` is measured. It has the shape of `y`, with or without the channel axis. Default: True wherever
        `y` is not NaN.
    prior, weight, loss, noise, background, spacing, channel_axis, nonnegative : optional
        As in `denoise`. By default the prior is total variation, and its weight is selected from the data.
    contrast : float, optional
        Range of the image's values, for the invex priors. Default: estimated.
    tol, max_iter, certify : optional
        Stopping criteria of the final solve, as in `denoise`.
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
    T. F. Chan and J. Shen, "Mathematical models for local nontexture inpaintings", SIAM Journal on Applied Mathematics
    62(3), 2002.

    Examples
    --------
    >>> inpaint([2.0, 2.0, 9.0, 2.0], [True, True, False, True]).x.round(3)
    array([2., 2., 2., 2.])
    """
    return solve_task(InpaintSpec.from_arguments(locals()))
