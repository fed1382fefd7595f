"""A search, at and near sample images, for a point where a denoiser is not firmly nonexpansive."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from resolvent.backend.arrays import convert_like
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_finite
from resolvent.nn.denoising.networks.adaptive import AdaptiveRidge
from resolvent.nn.denoising.networks.base import DenoisingNetwork
from resolvent.nn.denoising.networks.ridge import ConvexRidge
from resolvent.nn.lipschitz.jacobian import Network, jacobian_norm, reflection

_ROUNDING_TOLERANCE = 1e-5
_DEFAULT_NOISE = 0.03


@dataclass(frozen=True)
class Audit:
    """The worst case that `audit` found.

    A violation is real, but the absence of one does not prove firm nonexpansiveness.

    Parameters
    ----------
    norm : float
        The largest ‖∇(2J − I)‖ that was found, estimated from below.
    image : int
        Index of the image at or near which it was found.
    point : torch.Tensor
        The input at which it was found, of shape (1, channels, height, width).

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> result = rv.nn.audit(lambda x: 1.5 * x, [torch.zeros(4, 4)])
    >>> result.violated, result.image, round(result.norm, 3)
    (True, 0, 2.0)
    """

    norm: float
    image: int
    point: Tensor = field(repr=False)

    @property
    def violated(self) -> bool:
        """Whether `norm` exceeds 1, so that the denoiser is not firmly nonexpansive."""
        return self.norm > 1


def audit(
    denoiser: Network,
    images: Iterable[ArrayLike],
    noise: Sequence[float] | None = None,
    steps: int = 30,
    seed: int = 0,
) -> Audit:
    """Search for a point at which a denoiser J is not firmly nonexpansive.

    The norm ‖∇(2J − I)‖ is estimated at each image, and at each image with each level of noise added. A value above 1
    is a violation. An adaptive network is also tested with each of these points as its guide.

    Parameters
    ----------
    denoiser : callable
        Differentiable map on tensors of shape (1, channels, height, width).
    images : iterable of array_like
        Real images, of shape (height, width) or (channels, height, width).
    noise : sequence of float, optional
        Standard deviations of the added Gaussian noise, in the units of the images. Default: `denoiser.noise`, or
        0.03 if there is no such attribute.
    steps : int, default 30
        Number of Lanczos steps per estimate.
    seed : int, default 0
        Seed of the noise and of the initial Lanczos vector.

    Returns
    -------
    Audit
        The largest norm, and the point at which it was found.

    Raises
    ------
    ValueError
        If `images` is empty, an image is invalid, or the Jacobian is not finite.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> rv.nn.audit(torch.nn.Softshrink(0.1), [torch.rand(8, 8)]).violated
    False
    """
    noise_levels = [0.0, *([getattr(denoiser, "noise", _DEFAULT_NOISE)] if noise is None else noise)]
    parameter = next(iter(denoiser.parameters()), None) if isinstance(denoiser, torch.nn.Module) else None
    template = torch.zeros(1) if parameter is None else parameter.detach()
    generator = torch.Generator().manual_seed(seed)
    # The exact type is tested because a subclass may override `forward` with a map whose Jacobian is not symmetric.
    is_symmetric = type(denoiser) in (AdaptiveRidge, ConvexRidge)
    worst = None
    for index, image in enumerate(images):
        batch = _convert_to_batch(image, index, template)
        for level in noise_levels:
            point = batch + level * torch.randn(batch.shape, generator=generator).to(batch)
            for variant in _list_variants(denoiser, point):
                norm = float(jacobian_norm(reflection(variant), point, steps, "lanczos", seed, is_symmetric))
                if math.isnan(norm):
                    raise ValueError(f"the denoiser's Jacobian is not finite at images[{index}]")
                # A denoiser that preserves constants has a norm of exactly 1; rounding must not make it a violation.
                norm = min(norm, max(norm - _ROUNDING_TOLERANCE, 1.0))
                if worst is None or norm > worst.norm:
                    worst = Audit(norm, index, point)
    if worst is None:
        raise ValueError("images is empty: there are no images to audit")
    return worst


def _convert_to_batch(image: ArrayLike, index: int, template: Tensor) -> Tensor:
    """Return `image` with shape (1, channels, height, width), in the precision and on the device of `template`."""
    tensor = convert_like(as_finite(image, f"images[{index}]"), template)
    if tensor.ndim not in (2, 3) or tensor.is_complex():
        raise ValueError(
            f"images[{index}] must be real with shape (height, width) or (channels, height, width), "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    return tensor.reshape(1, -1, *tensor.shape[-2:])


@torch.no_grad()
def _list_variants(denoiser: Network, guide: Tensor) -> list[Network]:
    """Return the denoiser and, if it is adaptive, its guided variant."""
    if isinstance(denoiser, DenoisingNetwork) and denoiser.is_adaptive:
        return [denoiser, denoiser.guided(guide)]
    return [denoiser]
