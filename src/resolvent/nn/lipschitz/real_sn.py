"""Real spectral normalisation, which uses the norm of the convolution operator and not that of its reshaped kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from resolvent.backend.validation import as_positive
from resolvent.nn.lipschitz.convolution import compute_grouped_bound
from resolvent.nn.lipschitz.eigenvectors import compute_inner_products, run_power_iteration

# The minimum side length of the image on which the power iteration runs.
_VECTOR_SIDE = 40
_INITIAL_POWER_STEPS = 50


class RealSpectralNorm(nn.Module):
    """A parametrisation that scales a kernel so that its convolution has the operator norm `bound`.

    In training mode, each call takes one power step and divides by the estimate. In evaluation mode, it divides by a
    proved bound.
    """

    vector: Tensor

    def __init__(self, kernel: Tensor, bound: float = 1.0, groups: int = 1) -> None:
        super().__init__()
        self.bound = as_positive(bound, "bound")
        self.groups = groups
        shape = (1, kernel.shape[1] * groups, *(max(_VECTOR_SIDE, 2 * size) for size in kernel.shape[2:]))
        self.register_buffer("vector", torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(kernel))
        self._update_vector(kernel, _INITIAL_POWER_STEPS)
        # A kernel, and the proved bound on its norm.
        self._cached_bound: tuple[Tensor, float] | None = None

    def _apply_kernel(self, kernel: Tensor, v: Tensor) -> Tensor:
        return F.conv2d(v, kernel, padding=[size // 2 for size in kernel.shape[2:]], groups=self.groups)

    @torch.no_grad()
    def _update_vector(self, kernel: Tensor, steps: int) -> None:
        padding = [size // 2 for size in kernel.shape[2:]]

        def apply_gram(v: Tensor) -> Tensor:
            return F.conv_transpose2d(self._apply_kernel(kernel, v), kernel, padding=padding, groups=self.groups)

        self.vector.copy_(run_power_iteration(apply_gram, self.vector, steps))

    def forward(self, kernel: Tensor) -> Tensor:
        if not self.training:
            cache_key = kernel.detach().double().cpu()
            if self._cached_bound is None or not torch.equal(self._cached_bound[0], cache_key):
                self._cached_bound = cache_key.clone(), compute_grouped_bound(kernel, self.groups)
            return kernel * (self.bound / (self._cached_bound[1] or 1.0))
        with torch.autocast(kernel.device.type, enabled=False):
            self._update_vector(kernel, 1)
            output = self._apply_kernel(kernel, self.vector.clone())
            return kernel * (self.bound / compute_inner_products(output, output).sqrt().clamp(min=1e-30))


def real_spectral_norm(layer: nn.Conv2d, bound: float = 1.0) -> nn.Conv2d:
    """Register a parametrisation that limits the operator norm of a convolution layer.

    In training mode the limit is approximate, because the norm is estimated by one power step per call. After `eval()`
    it is proved.

    Parameters
    ----------
    layer : torch.nn.Conv2d
        A layer with zero or circular padding, stride 1 and dilation 1. It is modified in place.
    bound : float, default 1.0
        The operator norm to which the kernel is scaled.

    Returns
    -------
    torch.nn.Conv2d
        The same `layer`.

    References
    ----------
    Ryu, Liu, Wang, Chen, Wang and Yin, "Plug-and-play methods provably converge with properly trained denoisers",
    International Conference on Machine Learning, 2019.

    Examples
    --------
    >>> from torch import nn
    >>> import resolvent as rv
    >>> layer = rv.nn.real_spectral_norm(nn.Conv2d(1, 1, 3, padding=1)).eval()
    >>> rv.nn.lipschitz_bound(layer) < 1.000001
    True
    """
    if not isinstance(layer, nn.Conv2d):
        raise TypeError(f"layer must be a torch.nn.Conv2d, got {type(layer).__name__}")
    if layer.padding_mode not in ("zeros", "circular") or {*layer.stride, *layer.dilation} != {1}:
        raise ValueError(
            "real spectral normalisation needs zero or circular padding, stride 1 and dilation 1, got "
            f"padding_mode={layer.padding_mode!r}, stride={layer.stride}, dilation={layer.dilation}"
        )
    parametrize.register_parametrization(layer, "weight", RealSpectralNorm(layer.weight, bound, layer.groups))
    return layer
