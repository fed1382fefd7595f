"""Deblurring."""

from collections.abc import Sequence
from typing import Literal, Unpack, get_args

import numpy as np

from resolvent.backend.arrays import Array, Shape, copy, pad_edges
from resolvent.backend.types import ArrayLike, NumericArray, ScalarOrArray
from resolvent.fixedpoint.notes import Note, NoteKind
from resolvent.imaging.forward_model import ForwardModel
from resolvent.imaging.priors import PriorChoice
from resolvent.imaging.psf import prepare_psf
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import SolverOptions, TaskSpec
from resolvent.imaging.task import solve_task
from resolvent.operators.filters.convolution import Convolution
from resolvent.operators.filters.gradient import Spacing
from resolvent.operators.linear import LinearOperator

Boundary = Literal["unknown", "periodic", "reflect", "zero"]


class BlurModel(ForwardModel):
    """Convolution with a PSF. With an unknown boundary, the image has margins of the PSF's extent."""

    kind = "blurred"
    preserves_sign = True

    def __init__(self, psf: np.ndarray, boundary: Boundary) -> None:
        if boundary not in get_args(Boundary):
            raise ValueError(f"boundary must be one of {', '.join(get_args(Boundary))}, got {boundary!r}")
        self.psf = psf
        self.boundary = boundary
        self.margins = [(0, 0)] * psf.ndim
        if boundary == "unknown":
            self.margins = [(size - 1 - size // 2, size // 2) for size in psf.shape]
            text = "The image is extended beyond the frame by the extent of the PSF, solved for, and then cropped."
            self.notes = (Note(NoteKind.MARGIN, text),)

    @property
    def max_psf_length(self) -> int:
        return max(self.psf.shape)

    def bind_shape(self, shape: Shape, channel_axis: int | None) -> "BlurModel":
        spatial_shape = tuple(size for axis, size in enumerate(shape) if axis != channel_axis)
        if self.psf.ndim != len(spatial_shape):
            may_be_colour = channel_axis is None and self.psf.ndim == len(shape) - 1
            hint = "; for a colour image pass channel_axis" if may_be_colour else ""
            raise ValueError(
                f"the PSF has {self.psf.ndim} axes, but the image of shape {shape} has {len(spatial_shape)} "
                f"spatial axes{hint}"
            )
        # The extra pixel allows for centring, which may lengthen a PSF of even size.
        if any(psf_size > 2 * image_size + 1 for psf_size, image_size in zip(self.psf.shape, spatial_shape)):
            raise ValueError(
                f"the PSF of shape {self.psf.shape} is over twice as large as the image of shape {spatial_shape}; "
                "check whether they are swapped"
            )
        return self if channel_axis is None else BlurModel(np.expand_dims(self.psf, channel_axis), self.boundary)

    def with_unknown_boundary(self) -> "BlurModel":
        return BlurModel(self.psf, "unknown")

    def create_operator(self, data_shape: Shape) -> LinearOperator:
        padded_shape = tuple(size + sum(margins) for size, margins in zip(data_shape, self.margins))
        return Convolution(self.psf, padded_shape, "valid" if self.boundary == "unknown" else self.boundary)

    def get_psf_extent(self, ndim: int) -> Shape:
        return tuple(size - 1 for size in self.psf.shape)

    def pad_image(self, image: Array) -> Array:
        return pad_edges(image, self.margins) if self.boundary == "unknown" else image

    def crop_image(self, padded_image: Array) -> Array:
        if self.boundary != "unknown":
            return padded_image
        window = tuple(slice(before, size - after) for size, (before, after) in zip(padded_image.shape, self.margins))
        return copy(padded_image[window])


class DeblurSpec(TaskSpec):
    name = "deblur"
    positional_names = ("psf",)
    keyword_names = ("boundary", "psf_origin")
    required_names = ("psf",)

    def create_forward_model(self) -> BlurModel:
        psf = prepare_psf(self.options["psf"], self.options.get("psf_origin"))
        return BlurModel(psf, self.options.get("boundary", "unknown"))


def deblur(
    y: ArrayLike,
    psf: ArrayLike,
    *,
    boundary: Boundary = "unknown",
    psf_origin: Sequence[float] | None = None,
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
    """Deconvolve an image with a known point-spread function (PSF).

    By default, minimises ``0.5 * ||psf ∗ x - y||² + weight * TV(x)``, where ∗ is convolution.

    Parameters
    ----------
    y : ndarray or torch.Tensor
        Blurred image, with any number of axes. Integers are converted to floats without rescaling. NaN marks a
        missing measurement.
    psf : array_like
        Real convolution kernel, with one axis per spatial axis of `y`. It is normalised to sum 1.
    boundary : {"unknown", "periodic", "reflect", "zero"}, default "unknown"
        Boundary condition. "unknown" extends `x` by the extent of the PSF and crops the solution, which avoids
        ringing at the border of a photograph.
    psf_origin : sequence of float, optional
        Origin of `psf`, in pixels; may be fractional. Default: ``size // 2`` on each axis.
    prior, weight, loss, noise, background, spacing, channel_axis : optional
        As in `denoise`. By default the prior is total variation, and its weight is selected from the data.
    nonnegative : bool, optional
        Constrain ``x >= 0``. Default: True if `y` is real and has no negative value.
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
    M. S. C. Almeida and M. A. T. Figueiredo, "Deconvolving images with unknown boundaries using the alternating
    direction method of multipliers", IEEE Transactions on Image Processing 22(8), 2013.

    Examples
    --------
    >>> deblur([0.0, 0.0, 1.0, 2.0, 1.0, 0.0, 0.0], [1, 2, 1], weight=1e-4).x.round(1)
    array([0., 0., 0., 4., 0., 0., 0.])
    """
    return solve_task(DeblurSpec.from_arguments(locals()))
