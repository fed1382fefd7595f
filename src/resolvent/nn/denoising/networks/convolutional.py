"""DnCNN and SimpleCNN: stacks of 3 x 3 convolutions that predict the noise."""

import math

from torch import Tensor, nn

from resolvent.fixedpoint.bounds import Bound
from resolvent.nn.denoising.networks.base import Certificate, DenoisingNetwork
from resolvent.nn.denoising.networks.tiling import apply_tiled
from resolvent.nn.lipschitz.layers import compute_layer_bound

_NEGATIVE_SLOPE = 0.01


class DnCNN(DenoisingNetwork):
    """A residual convolutional denoiser, J(x) = x − residual(x).

    `DnCNN(depth=17, batch_norm=True)` is the architecture of Zhang et al., and `DnCNN(depth=20, leaky=True)` is that
    of Pesquet et al. The weights are random until the network is trained.

    Parameters
    ----------
    channels : int, default 1
        Number of image channels.
    depth : int, default 17
        Number of 3 x 3 convolutions.
    width : int, default 64
        Number of channels of the hidden layers.
    batch_norm : bool, default False
        Whether batch normalisation follows every convolution except the first and the last.
    leaky : bool, default False
        Whether the activation is a leaky ReLU with slope 0.01 instead of a ReLU.
    noise : float, default 0.04
        Standard deviation of the noise to remove, on values in [0, 1].

    Attributes
    ----------
    residual : torch.nn.Sequential
        The layers that predict the noise.

    References
    ----------
    Zhang, Zuo, Chen, Meng and Zhang, "Beyond a Gaussian denoiser: residual learning of deep CNN for image denoising",
    IEEE Transactions on Image Processing, 2017.

    Pesquet, Repetti, Terris and Wiaux, "Learning maximally monotone operators for image recovery", SIAM Journal on
    Imaging Sciences, 2021.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> rv.nn.DnCNN(depth=3, width=4)(torch.rand(1, 1, 8, 8)).shape
    torch.Size([1, 1, 8, 8])
    """

    kind = "dncnn"

    def __init__(
        self,
        channels: int = 1,
        depth: int = 17,
        width: int = 64,
        batch_norm: bool = False,
        leaky: bool = False,
        noise: float = 0.04,
    ) -> None:
        super().__init__(channels, noise, depth=depth, width=width, batch_norm=batch_norm, leaky=leaky)
        channel_counts = [channels, *[width] * (depth - 1), channels]
        layers: list[nn.Module] = []
        for index in range(depth):
            has_norm = batch_norm and 0 < index < depth - 1
            convolution = nn.Conv2d(channel_counts[index], channel_counts[index + 1], 3, padding=1, bias=not has_norm)
            layers.append(convolution)
            if has_norm:
                layers.append(nn.BatchNorm2d(width))
            if index < depth - 1:
                nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
                layers.append(nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True) if leaky else nn.ReLU(inplace=True))
        self.residual = nn.Sequential(*layers)
        self.depth = depth
        # The fingerprint of the weights, and the Lipschitz bound of their residual.
        self._cached_bound = "", 0.0

    def _predict_noise(self, x: Tensor, *_: slice) -> Tensor:
        # In units of the noise level all weights have the same magnitude, which makes training much faster.
        # The scaling cancels, so it does not change the Lipschitz constant.
        inputs = ((x - 0.5) / (4 * self.noise)).movedim(1, -1).contiguous().movedim(-1, 1)
        return 4 * self.noise * self.residual(inputs).to(x.dtype)

    def denoise(self, x: Tensor) -> Tensor:
        # Batch statistics depend on the full image, so they rule out tiling.
        is_local = not (self.training and self.arguments.get("batch_norm"))
        return x - (apply_tiled(self._predict_noise, x, self.depth) if is_local else self._predict_noise(x))

    def _derive_certificate(self) -> Certificate:
        if self.training:
            return Certificate()
        if self._cached_bound[0] != (fingerprint := self.compute_fingerprint()):
            self._cached_bound = fingerprint, math.prod(map(compute_layer_bound, self.residual))
        return Certificate(residual=Bound(self._cached_bound[1]))


class SimpleCNN(DnCNN):
    """A shallow `DnCNN` without batch normalisation.

    With few layers, the product of the layers' norms is a useful bound on the Lipschitz constant of the residual.

    Parameters
    ----------
    channels : int, default 1
        Number of image channels.
    depth : int, default 4
        Number of 3 x 3 convolutions.
    width : int, default 64
        Number of channels of the hidden layers.
    noise : float, default 0.04
        Standard deviation of the noise to remove, on values in [0, 1].

    References
    ----------
    Ryu, Liu, Wang, Chen, Wang and Yin, "Plug-and-play methods provably converge with properly trained denoisers",
    International Conference on Machine Learning, 2019.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.nn.SimpleCNN(width=4).eval().certificate.residual.basis
    'proved'
    """

    kind = "simplecnn"

    def __init__(self, channels: int = 1, depth: int = 4, width: int = 64, noise: float = 0.04) -> None:
        super().__init__(channels, depth, width, noise=noise)
        self.arguments = {"channels": channels, "depth": depth, "width": width}
