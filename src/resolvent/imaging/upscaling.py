"""Super-resolution."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from resolvent.backend.arrays import Array, Shape, convert_like, to_numpy
from resolvent.backend.types import ArrayLike, NumericArray, ScalarOrArray
from resolvent.imaging.deblurring import BlurModel, Boundary
from resolvent.imaging.priors import PriorChoice
from resolvent.imaging.psf import prepare_psf
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import SolverOptions, TaskSpec
from resolvent.imaging.task import solve_task
from resolvent.io.images.image import require_within_limit
from resolvent.operators.filters.downsample import Downsample, as_factors, make_block_mean_kernel
from resolvent.operators.filters.gradient import Spacing
from resolvent.operators.linear import LinearOperator


class DecimatedBlurModel(BlurModel):
    """A blur followed by decimation. If `psf` is None, each measurement is the mean of a block of pixels.

    The factors and the PSF have no channel axis until `bind_shape` is called.
    """

    kind = "decimated"

    def __init__(self, factor: int | Sequence[int], psf: np.ndarray | None, boundary: Boundary, ndim: int = 1) -> None:
        self._requested_factor = factor
        self._requested_psf = psf
        self.factors = as_factors(factor, ndim) if ndim > 1 or np.ndim(factor) == 0 else (1,)
        if psf is None:
            # Blocks do not extend beyond the frame, so no margins are needed.
            super().__init__(make_block_mean_kernel(self.factors), "periodic")
            return
        if psf.ndim == ndim:
            # Zero padding makes the PSF of the last sample extend to the border of the frame.
            psf = np.pad(psf, [(max(step - 1 - size // 2, 0),) * 2 for step, size in zip(self.factors, psf.shape)])
        super().__init__(psf, boundary)
        if boundary == "unknown":
            self.margins = [(before, after - step + 1) for (before, after), step in zip(self.margins, self.factors)]

    @property
    def max_psf_length(self) -> int:
        return 1 if self._requested_psf is None else max(self._requested_psf.shape)

    def bind_shape(self, shape: Shape, channel_axis: int | None) -> "DecimatedBlurModel":
        factors = list(as_factors(self._requested_factor, len(shape) - (channel_axis is not None)))
        if channel_axis is not None:
            factors.insert(channel_axis, 1)
        upscaled_shape = tuple(size * factor for size, factor in zip(shape, factors))
        require_within_limit(upscaled_shape, "the upscaled image would have")
        psf = self._requested_psf
        if psf is not None:
            psf = BlurModel(psf, self.boundary).bind_shape(upscaled_shape, channel_axis).psf
        return DecimatedBlurModel(factors if len(shape) > 1 else factors[0], psf, self.boundary, len(shape))

    def with_unknown_boundary(self) -> "DecimatedBlurModel":
        return DecimatedBlurModel(self._requested_factor, self._requested_psf, "unknown", len(self.factors))

    def create_operator(self, data_shape: Shape) -> LinearOperator:
        padded_shape = tuple(
            size * factor + sum(margins) for size, factor, margins in zip(data_shape, self.factors, self.margins)
        )
        psf = None if self._requested_psf is None else self.psf
        return Downsample(padded_shape, self.factors, psf, "valid" if self.boundary == "unknown" else self.boundary)

    def get_psf_extent(self, ndim: int) -> Shape:
        if self._requested_psf is None:
            return (0,) * len(self.factors)
        return tuple((size - 1) // factor for size, factor in zip(self.psf.shape, self.factors))

    def get_upscaling_factors(self, ndim: int) -> Shape:
        return tuple(self.factors)

    def compute_initial_estimate(self, y: Array) -> Array:
        """Interpolate `y` linearly."""
        image = to_numpy(y)
        # A block mean is located at the centre of its block, and a blurred sample at the block's first pixel.
        sample_offset = 0.5 if self._requested_psf is None else 0.0
        for axis, factor in enumerate(self.factors):
            size = y.shape[axis]
            positions = ((np.arange(size * factor) - sample_offset * (factor - 1)) / factor).clip(0, size - 1)
            lower = image.take(positions.astype(int), axis)
            upper = image.take(np.ceil(positions).astype(int), axis)
            fractions = convert_like(positions % 1, lower).reshape(-1, *[1] * (y.ndim - 1 - axis))
            image = lower + fractions * (upper - lower)
        return self.pad_image(convert_like(image, y))


class UpscaleSpec(TaskSpec):
    name = "upscale"
    positional_names = ("factor", "psf")
    keyword_names = ("boundary", "psf_origin")
    required_names = ("factor",)

    def create_forward_model(self) -> DecimatedBlurModel:
        psf, psf_origin = self.options.get("psf"), self.options.get("psf_origin")
        if psf is not None:
            psf = prepare_psf(psf, psf_origin)
        elif psf_origin is not None:
            raise ValueError(f"psf_origin needs a psf, got psf_origin={psf_origin} and psf=None")
        return DecimatedBlurModel(self.options["factor"], psf, self.options.get("boundary", "unknown"))


def upscale(
    y: ArrayLike,
    factor: int | Sequence[int],
    psf: ArrayLike | None = None,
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
    """Enlarge an image by inverting its blur and decimation.

    By default, minimises ``0.5 * ||A(x) - y||² + weight * TV(x)``. Without a PSF, `A` takes the mean of each block of
    `x`. With a PSF, ``A(x) = (psf ∗ x)[::factor]``, where ∗ is convolution.

    Parameters
    ----------
    y : ndarray or torch.Tensor
        Low-resolution image, with any number of axes. NaN marks a missing measurement.
    factor : int or sequence of int
        Upscaling factor, for all spatial axes or for each.
    psf : array_like, optional
        Point-spread function, sampled on the fine grid. Default: the block mean.
    boundary : {"unknown", "periodic", "reflect", "zero"}, default "unknown"
        Boundary condition of the blur, as in `deblur`. It has no effect without `psf`.
    psf_origin : sequence of float, optional
        Origin of `psf`, in fine pixels; may be fractional. Default: ``size // 2`` on each axis.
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
        ``result.x`` is `factor` times as long as `y` along each spatial axis, and has its units and device.

    Warns
    -----
    ConvergenceWarning
        If the solver stops before it reaches `tol`.

    References
    ----------
    A. Marquina and S. J. Osher, "Image super-resolution by TV-regularization and Bregman iteration", Journal of
    Scientific Computing 37, 2008.

    Examples
    --------
    >>> upscale([[1.0, 1.0]], 2).x.round(3)
    array([[1., 1., 1., 1.],
           [1., 1., 1., 1.]])
    """
    return solve_task(UpscaleSpec.from_arguments(locals()))
