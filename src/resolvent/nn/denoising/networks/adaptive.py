"""A ridge denoiser with a second network that computes one gate per filter and pixel from a guide image."""

from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resolvent.nn.denoising.networks.base import BatchFunction
from resolvent.nn.denoising.networks.filter_bank import (
    PHASE_COUNT,
    apply_analysis,
    pad_symmetric,
    split_phases,
    to_polyphase_kernel,
)
from resolvent.nn.denoising.networks.ridge import LOG_PARAMETER_SCALE, RidgeNetwork, RidgeStep
from resolvent.nn.denoising.networks.tiling import apply_tiled
from resolvent.nn.lipschitz.eigenvectors import compute_inner_products, run_lanczos
from resolvent.planning.plug_and_play.denoiser_scaling import DenoiserScaling

# `guided` limits the largest eigenvalue of Wᵀ·gates·W, as estimated by the Lanczos method, to this value.
_MAX_EIGENVALUE = 0.92
_LANCZOS_STEPS = 10


class AdaptiveRidge(RidgeNetwork):
    """A ridge denoiser, J(x) = x − Wᵀ(gates · clip(Wx)), whose gates can adapt to a guide image.

    Called directly, the network uses the same gates at every pixel; `guided` computes them from a guide. In both cases
    J is a fixed map with ∇J ⪯ I by construction. The condition ∇J ⪰ 0 is only estimated: training penalises its
    violation, and `guided` checks it numerically.

    Parameters
    ----------
    channels : int, default 1
        Number of image channels.
    filters : int, default 32
        Number of filters in W.
    size : int, default 5
        Side length of the filters, in pixels; odd and at least 3.
    depth : int, default 8
        Number of hidden convolutions of the gate network; even.
    width : int, default 64
        Number of channels of the gate network.
    noise : float, default 0.025
        Reference noise level, on values in [0, 1]. The clipping thresholds are proportional to it.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> network = rv.nn.AdaptiveRidge(filters=4, depth=2, width=8)
    >>> x = torch.rand(1, 1, 8, 8)
    >>> network.guided(x)(x).shape
    torch.Size([1, 1, 8, 8])
    """

    kind = "adaptive"
    strength = DenoiserScaling(0.06, noise_factor=0.88)
    is_adaptive = True

    def __init__(
        self, channels: int = 1, filters: int = 32, size: int = 5, depth: int = 8, width: int = 64, noise: float = 0.025
    ) -> None:
        super().__init__(channels, noise, filters, size, depth=depth, width=width)
        if depth % 2:
            raise ValueError(f"depth must be even, because each residual block has two layers, got {depth}")
        # These attribute names are the keys of stored state dicts.
        self.log_thresholds = nn.Parameter(torch.zeros(filters))
        self.log_odds = nn.Parameter(torch.zeros(filters))
        self.guided_log_thresholds = nn.Parameter(torch.zeros(filters))
        self.from_responses = nn.Conv2d(PHASE_COUNT * filters, width, 1)
        self.from_pixels = nn.Conv2d(2 * PHASE_COUNT * channels, width, 3, padding=1)
        self.pairs = nn.ModuleList(_create_residual_branch(width) for _ in range(depth // 2))
        self.to_gates = nn.Conv2d(width, PHASE_COUNT * filters, 1)
        self.to_gates.weight.data *= 0.1
        self._halo = 2 * (depth + 1) + size

    def _normalise_filters(self) -> Tensor:
        return F.normalize(self._centre_filters().flatten(1)).view_as(self.filters)

    def _build_bank(self) -> Tensor:
        return self._normalise_filters() * (2 * self.channels / len(self.filters)) ** 0.5

    def _compute_thresholds(self, log_thresholds: Tensor, factor: float) -> Tensor:
        initial_threshold = factor * self.noise * (self.channels / len(log_thresholds)) ** 0.5
        return initial_threshold * (LOG_PARAMETER_SCALE * log_thresholds).exp()

    def build_step(self) -> RidgeStep:
        gains = torch.sigmoid(LOG_PARAMETER_SCALE * self.log_odds - 1).sqrt()
        return RidgeStep.from_filters(
            self._build_bank() * gains[:, None, None, None], gains * self._compute_thresholds(self.log_thresholds, 0.8)
        )

    def _compute_gates(self, inputs: Tensor, bfloat16: bool) -> Tensor:
        """Run the gate network on `inputs`, the guide and the denoised guide concatenated along the channel axis."""
        guide, denoised = inputs.chunk(2, 1)
        height, width = inputs.shape[2:]
        kernel = to_polyphase_kernel(self._normalise_filters().detach())
        energies = apply_analysis(denoised, kernel * (2 / self.noise)).abs().log1p()
        details = denoised - F.avg_pool2d(pad_symmetric(denoised, 1), 3, 1)[..., :height, :width]
        pixels = torch.cat([guide - denoised, details], 1) * (2 / self.noise)
        with torch.autocast(inputs.device.type, torch.bfloat16) if bfloat16 else nullcontext():
            hidden = self.from_responses(energies) + self.from_pixels(split_phases(pad_symmetric(pixels.asinh(), 0)))
            for branch in self.pairs:
                hidden = hidden + branch(hidden)
            return torch.sigmoid(self.to_gates(hidden).to(inputs.dtype) - 2)

    def build_guided_step(self, guide: Tensor, denoised_guide: Tensor, bfloat16: bool = False) -> RidgeStep:
        """Build the map J with gates from `guide`, without the eigenvalue check of `guided`.

        Parameters
        ----------
        guide : torch.Tensor
            Guide images, of shape (batch, channels, height, width).
        denoised_guide : torch.Tensor
            Output of the unguided network for `guide`.
        bfloat16 : bool, default False
            Whether to run the gate network in bfloat16.

        Returns
        -------
        RidgeStep
            The map, differentiable with respect to the weights.
        """
        inputs = torch.cat([guide, denoised_guide], 1)
        gates = apply_tiled(lambda tile, *_: self._compute_gates(tile, bfloat16), inputs, self._halo, stride=2)
        thresholds = self._compute_thresholds(self.guided_log_thresholds, 2.0)
        return RidgeStep.from_filters(self._build_bank(), thresholds, gates)

    def guided(self, guide: Tensor) -> BatchFunction:
        """Return the denoiser with its strength adapted to each pixel of `guide`.

        Training cannot cover every guide, so the largest eigenvalue of Wᵀ·gates·W is estimated for this one, and the
        gates are scaled down if it exceeds 0.92.

        Parameters
        ----------
        guide : torch.Tensor
            Estimate of the clean images, of shape (batch, channels, height, width).

        Returns
        -------
        callable
            A denoiser for tensors with the shape of `guide`.
        """
        guide = self._merge_channels_into_batch(guide)
        step = self.build_guided_step(guide, self.denoise(guide))
        assert step.gates is not None
        initial_vector = torch.randn(guide.shape, generator=torch.Generator().manual_seed(0)).to(guide)
        with torch.no_grad():
            eigenvector = run_lanczos(step.apply_hessian_bound, initial_vector, _LANCZOS_STEPS)
        eigenvalue = compute_inner_products(eigenvector, step.apply_hessian_bound(eigenvector))
        scale = _MAX_EIGENVALUE / eigenvalue.clamp(min=_MAX_EIGENVALUE)
        gates = step.gates * scale if torch.is_grad_enabled() else step.gates.mul_(scale)
        return self._wrap_step(replace(step, gates=gates))


def _create_residual_branch(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
    )
