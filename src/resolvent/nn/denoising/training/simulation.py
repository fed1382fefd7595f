"""Random inverse problems on patches: deblurring, missing frequencies, inpainting and denoising."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from torch import Tensor

from resolvent.nn.denoising.networks.base import TYPICAL_NOISE, DenoisingNetwork

_INPAINTING_PROBABILITY = 0.1
_INPAINTING_WEIGHT_FACTOR = 0.35
# With a smaller step size, the few iterations of a training step would not reach the fixed point.
_MIN_STEP = 0.15
_MIN_NOISE = 0.002
_MAX_NOISE = 0.12


def _compute_radial_frequencies(side: int) -> np.ndarray:
    return np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))


def _sample_motion_blur(side: int, rng: np.random.Generator) -> np.ndarray:
    """Return the frequency response of a camera trajectory with a smooth random velocity."""
    path = gaussian_filter1d(rng.standard_normal((2, 256)), rng.uniform(8, 40)).cumsum(1)
    path -= path.mean(1, keepdims=True)
    path *= rng.uniform(2, 0.28 * side + 2) / abs(path).max()
    psf = np.histogramdd(path.T + side // 2 + 0.5, bins=side, range=[(0, side)] * 2)[0]
    psf = gaussian_filter(psf, rng.uniform(0.3, 0.7))
    return np.fft.rfft2(np.fft.ifftshift(psf / psf.sum()))


def _sample_defocus_blur(side: int, rng: np.random.Generator) -> np.ndarray:
    """Return the frequency response of a Gaussian or a disc of random width."""
    offsets = np.fft.fftfreq(side, 1 / side)
    distance = np.hypot(offsets[:, None], offsets)
    width = rng.uniform(0.5, 2.5)
    psf = np.exp(-0.5 * (distance / width) ** 2) if rng.random() < 0.7 else (2 * width + 0.5 - distance).clip(0, 1)
    return np.fft.rfft2(psf / psf.sum())


def _sample_frequency_mask(side: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random mask that retains low frequencies with a higher probability."""
    probabilities = (rng.uniform(0.06, 0.2) / _compute_radial_frequencies(side).clip(1e-3)) ** 1.5
    draws = rng.random((side, side))
    draws = np.where(np.tri(side, dtype=bool), draws, np.roll(draws[::-1, ::-1], 1, (0, 1)))
    return 1.0 * (draws[:, : side // 2 + 1] < probabilities)


def _create_identity_response(side: int, rng: np.random.Generator) -> np.ndarray:
    return np.ones((side, side // 2 + 1))


class _Degradation(NamedTuple):
    sample_response: Callable[[int, np.random.Generator], np.ndarray]
    probability: float
    weight_factor: float
    """The typical total-variation weight, as a multiple of noise² / mean gradient magnitude."""


# The blurs come first, and motion blur has index 0.
_BLUR_COUNT = 2
_DEGRADATIONS = (
    _Degradation(_sample_motion_blur, 0.6, 0.4),
    _Degradation(_sample_defocus_blur, 0.14, 0.4),
    _Degradation(_sample_frequency_mask, 0.08, 0.8),
    _Degradation(_create_identity_response, 0.18, 1.3),
)


@dataclass(frozen=True)
class ProblemBatch:
    """Inverse problems in the units of the network. The prox of the data term is z ↦ apply_resolvent(z) + offset."""

    ground_truth: Tensor
    initial_estimate: Tensor
    offset: Tensor
    damping: Tensor
    """The diagonal of (I + step·AᵀA)⁻¹: in the Fourier domain if `is_spectral`, and otherwise per pixel."""
    is_spectral: bool

    def apply_resolvent(self, z: Tensor) -> Tensor:
        return _apply_filter(z, self.damping) if self.is_spectral else z * self.damping


def _apply_filter(x: Tensor, response: Tensor) -> Tensor:
    return torch.fft.irfft2(torch.fft.rfft2(x) * response, x.shape[-2:])


def _to_tensor(values: np.ndarray, device: torch.device) -> Tensor:
    """Convert to single precision. A vector holds one value per patch, and is reshaped to broadcast over the batch."""
    values = values.astype(np.complex64 if np.iscomplexobj(values) else np.float32)
    return torch.as_tensor(values.reshape(-1, 1, 1, 1) if values.ndim == 1 else values, device=device)


def _sample_noise_levels(kinds: np.ndarray, is_adaptive: bool, rng: np.random.Generator) -> np.ndarray:
    """Return one level per index in `kinds`: near `TYPICAL_NOISE` for most blurs, and otherwise log-uniform."""
    count = len(kinds)
    log_uniform = np.exp(rng.uniform(np.log(_MIN_NOISE), np.log(_MAX_NOISE), count))
    is_typical = (kinds < _BLUR_COUNT) & (rng.random(count) < (0.6 if is_adaptive else 1.0))
    return np.where(is_typical, TYPICAL_NOISE * rng.lognormal(0, 0.3, count), log_uniform)


def simulate_problems(
    clean: Tensor, mean_gradient: Tensor, network: DenoisingNetwork, rng: np.random.Generator
) -> ProblemBatch:
    """Draw one problem per patch of `clean`, with the strength that an imaging task would select for its image.

    A network that is not adaptive receives only motion blurs. It gains nothing from other problems, because the
    regularisation weight alone transfers it between tasks.
    """
    count = len(clean)
    device = clean.device
    is_spectral = not network.is_adaptive or rng.random() >= _INPAINTING_PROBABILITY
    probabilities = [degradation.probability for degradation in _DEGRADATIONS]
    kinds = rng.choice(len(_DEGRADATIONS), count, p=probabilities) * network.is_adaptive
    noise = _to_tensor(_sample_noise_levels(kinds, network.is_adaptive, rng), device)
    factors = [_DEGRADATIONS[kind].weight_factor if is_spectral else _INPAINTING_WEIGHT_FACTOR for kind in kinds]
    perturbed_factors = _to_tensor(np.array(factors) * rng.lognormal(0, 0.25, count), device)
    weight = perturbed_factors * noise**2 / torch.hypot(1.77 * noise, 0.7 * mean_gradient)
    step = network.strength.compute_step(noise, weight, _MIN_STEP)
    scale = network.noise / network.strength.compute_noise_level(step, weight)
    ground_truth = scale * clean
    errors = scale * noise * _to_tensor(rng.standard_normal(clean.shape), device)
    if not is_spectral:
        return _simulate_inpainting(ground_truth, errors, step, rng)
    responses = np.stack([_DEGRADATIONS[kind].sample_response(clean.shape[-1], rng) + 0j for kind in kinds])
    response = _to_tensor(responses[:, None], device)
    return _simulate_filtering(ground_truth, errors, step, response, network.strength.step_scale)


def _simulate_inpainting(ground_truth: Tensor, errors: Tensor, step: Tensor, rng: np.random.Generator) -> ProblemBatch:
    count, _, _, side = ground_truth.shape
    is_observed = rng.random((count, 1, side, side)) < rng.uniform(0.15, 0.9, (count, 1, 1, 1))
    mask = _to_tensor(is_observed, ground_truth.device)
    y = mask * (ground_truth + errors)
    damping = 1 / (1 + step * mask)
    # A missing pixel starts at the mean of its observed 3 x 3 neighbours, or of its 9 x 9 ones if there are none.
    narrow, wide = (F.avg_pool2d(torch.cat([mask, y], 1), size, 1, size // 2) for size in (3, 9))
    pooled = narrow + 1e-3 * wide
    initial_estimate = y + (1 - mask) * pooled[:, 1:] / pooled[:, :1].clamp(min=1e-9)
    return ProblemBatch(ground_truth, initial_estimate, step * damping * y, damping, is_spectral=False)


def _simulate_filtering(
    ground_truth: Tensor, errors: Tensor, step: Tensor, response: Tensor, step_scale: float
) -> ProblemBatch:
    adjoint_data = _apply_filter(_apply_filter(ground_truth, response) + errors, response.conj())
    gain = step * response.abs() ** 2
    # Starting from a Wiener estimate halves the number of iterations.
    frequencies = np.minimum(2 * np.pi * _compute_radial_frequencies(ground_truth.shape[-1]), 2.5)
    smoothing = step_scale * _to_tensor(frequencies[None, None] ** 2, ground_truth.device)
    initial_estimate = _apply_filter(step * adjoint_data, (1 + smoothing) / (gain + smoothing))
    damping = 1 / (1 + gain)
    offset = _apply_filter(step * adjoint_data, damping)
    return ProblemBatch(ground_truth, initial_estimate, offset, damping, is_spectral=True)
