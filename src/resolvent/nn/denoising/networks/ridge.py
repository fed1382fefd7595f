"""Ridge denoisers: one gradient step on a convex sum of Huber functions of filter responses.

J = I − Wᵀ(gates · clip(Wx)) has a symmetric Jacobian that is at most I everywhere. J is therefore firmly nonexpansive,
and the prox of a convex function, whenever Wᵀ·gates·W ⪯ I.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resolvent.nn.denoising.networks.base import BatchFunction, Certificate, DenoisingNetwork
from resolvent.nn.denoising.networks.filter_bank import (
    PHASE_COUNT,
    apply_analysis,
    apply_synthesis,
    to_polyphase_kernel,
)
from resolvent.nn.denoising.networks.tiling import apply_tiled, downsample_slice
from resolvent.nn.lipschitz.convolution import convolution_bound
from resolvent.planning.plug_and_play.denoiser_scaling import DenoiserScaling

# Thresholds and gates are stored as logarithms divided by this, so that they can share the filters' learning rate.
LOG_PARAMETER_SCALE = 3.0
_NORM_BOUND_SLACK = 0.004
_OPPONENT_COLOURS = [[1.0, 1.0, 1.0], [1.2, 0.0, -1.2], [1.0, 1.0, 1.0], [0.7, -1.4, 0.7]]


@dataclass(frozen=True)
class RidgeStep:
    """The map J for fixed weights. The thresholds are absorbed in the two kernels, so responses clip to [−1, 1]."""

    analysis: Tensor
    synthesis: Tensor
    gates: Tensor | None = None
    """One factor in [0, 1] per response; None stands for 1 everywhere."""
    is_paired: bool = False
    """Whether corresponding filters of the two halves of the bank are clipped jointly, to the unit disc."""

    @classmethod
    def from_filters(
        cls, filters: Tensor, thresholds: Tensor, gates: Tensor | None = None, is_paired: bool = False
    ) -> "RidgeStep":
        kernel = to_polyphase_kernel(filters)
        thresholds = thresholds.repeat(PHASE_COUNT)[:, None, None, None]
        return cls(kernel / thresholds, kernel * thresholds, gates, is_paired)

    def _compute_gradient(self, x: Tensor, clip: bool) -> Tensor:
        """Return Wᵀ(gates · clip(Wx)), or Wᵀ·gates·Wx if `clip` is False."""

        def process_tile(tile: Tensor, rows: slice, columns: slice) -> Tensor:
            responses = apply_analysis(tile, self.analysis)
            in_place = not torch.is_grad_enabled()
            if clip:
                responses = _project_pairs(responses) if self.is_paired else F.hardtanh(responses, inplace=in_place)
            if self.gates is not None:
                gates = self.gates[..., downsample_slice(rows, 2), downsample_slice(columns, 2)]
                responses = responses.mul_(gates) if in_place else responses * gates
            return apply_synthesis(responses, self.synthesis, tile)

        return apply_tiled(process_tile, x, 2 * (self.analysis.shape[-1] - 1))

    def __call__(self, x: Tensor) -> Tensor:
        return x - self._compute_gradient(x, clip=True)

    def apply_hessian_bound(self, v: Tensor) -> Tensor:
        """Return Wᵀ·gates·W v. This operator is an upper bound on I − ∇J at every x."""
        return self._compute_gradient(v, clip=False)


def _project_pairs(responses: Tensor) -> Tensor:
    """Project each pair of responses onto the unit disc."""
    pairs = responses.movedim(1, -1).unflatten(-1, (PHASE_COUNT, 2, -1))
    first, second = pairs.unbind(-2)
    shrinkage = torch.addcmul(first * first, second, second).clamp(min=1).rsqrt()
    return (pairs * shrinkage.unsqueeze(-2)).flatten(-3).movedim(-1, 1)


class RidgeNetwork(DenoisingNetwork):
    """Base class of the networks whose forward pass is a `RidgeStep`."""

    is_for_equilibria = True

    def __init__(self, channels: int, noise: float, filters: int, size: int, **architecture: int) -> None:
        super().__init__(channels, noise, filters=filters, size=size, **architecture)
        if size % 2 == 0 or size < 3:
            raise ValueError(f"size, the side length of the filters, must be odd and at least 3, got {size}")
        window = torch.hann_window(size + 2, periodic=False)[1:-1]
        if channels == 3:
            # Luminance and two colour differences are nearly independent in photographs.
            colours = torch.tensor(_OPPONENT_COLOURS).repeat(filters, 1)[:filters]
        else:
            colours = torch.randn(filters, channels)
        patterns = 0.3 * torch.randn(filters, 1, size, size) * window * window[:, None]
        self.filters = nn.Parameter(patterns * (colours[:, :, None, None] if channels > 1 else 1))

    def _centre_filters(self) -> Tensor:
        """Return the filters with zero mean, so that the denoiser preserves constant images."""
        return self.filters - self.filters.mean((2, 3), keepdim=True)

    def build_step(self) -> RidgeStep:
        """Return the unguided map J for the current weights."""
        raise NotImplementedError

    def denoise(self, x: Tensor) -> Tensor:
        return self.build_step()(x)

    def _wrap_step(self, step: RidgeStep) -> BatchFunction:
        """Return `step` as a function that accepts the same shapes as `forward`."""
        return lambda x: step(self._merge_channels_into_batch(x)).reshape(x.shape)

    def precompute_forward(self) -> BatchFunction:
        return self._wrap_step(self.build_step())


class ConvexRidge(RidgeNetwork):
    """A ridge denoiser, J(x) = x − Wᵀclip(Wx), that is firmly nonexpansive for any weights.

    In evaluation mode, the filter bank W is divided by a proved bound on its norm. The bank contains each filter with
    its three mirror images, which extends that bound to symmetric boundary conditions.

    Parameters
    ----------
    channels : int, default 1
        Number of image channels.
    filters : int, default 12
        Number of learned filters. It must be even, because the responses are clipped in pairs.
    size : int, default 7
        Side length of the filters, in pixels; odd and at least 3.
    noise : float, default 0.01
        Reference noise level, on values in [0, 1]. The clipping thresholds are proportional to it.

    References
    ----------
    Goujon, Neumayer, Bohra, Ducotterd and Unser, "A neural-network-based convex regularizer for inverse problems",
    IEEE Transactions on Computational Imaging, 2023.

    Examples
    --------
    >>> import resolvent as rv
    >>> print(rv.nn.ConvexRidge(filters=2, size=3).eval().certificate)
    firmly nonexpansive (proved)
    """

    kind = "ridge"
    strength = DenoiserScaling(0.011, weight_factor=0.87)

    def __init__(self, channels: int = 1, filters: int = 12, size: int = 7, noise: float = 0.01) -> None:
        super().__init__(channels, noise, filters, size)
        if filters % 2:
            raise ValueError(f"filters must be even, because this network clips them in pairs, got {filters}")
        self.log_thresholds = nn.Parameter(torch.zeros(filters // 2))
        # A filter bank, and the proved bound on its norm.
        self._cached_bound: tuple[Tensor, float] | None = None

    def _compute_bank_norm(self, bank: Tensor) -> Tensor:
        """Return the operator norm of `bank`: a proved bound in evaluation mode, and an estimate in training mode.

        The gradient is that of a smooth maximum over the frequencies.
        """
        spectra = torch.fft.rfft2(bank, (24, 24)).flatten(2)
        squared_gains = torch.linalg.eigvalsh(torch.einsum("kaf,kbf->fab", spectra.conj(), spectra))[:, -1]
        smooth_max = torch.linalg.vector_norm(squared_gains / squared_gains.detach().max(), 16).sqrt()
        if self.training:
            value = squared_gains.detach().max().sqrt()
        else:
            cache_key = bank.detach().double().cpu()
            if self._cached_bound is None or not torch.equal(self._cached_bound[0], cache_key):
                self._cached_bound = cache_key, convolution_bound(bank, _NORM_BOUND_SLACK)
            value = self._cached_bound[1] or 1.0
        return value * (smooth_max / smooth_max.detach()).nan_to_num(1.0)

    def build_step(self) -> RidgeStep:
        halves = self._centre_filters().unflatten(0, (2, -1))
        halves = torch.cat([halves, halves.flip(-2)], 1)
        bank = torch.cat([halves, halves.flip(-1)], 1).flatten(0, 1)
        initial_threshold = 0.3 * self.noise * (self.channels / len(bank)) ** 0.5
        thresholds = initial_threshold * (LOG_PARAMETER_SCALE * self.log_thresholds).exp()
        return RidgeStep.from_filters(bank / self._compute_bank_norm(bank), thresholds.repeat(8), is_paired=True)

    def _derive_certificate(self) -> Certificate:
        return Certificate() if self.training else Certificate._create_firmly_nonexpansive("proved")
