"""A denoiser as a task's prior. Its strength is derived from the noise level and the weight that TV would get."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from resolvent.backend.arrays import detach_array, is_complex, is_gradient_tracked, is_tensor, to_numpy
from resolvent.backend.constant import Constant
from resolvent.backend.optional_dependencies import import_optional
from resolvent.backend.scalars import Scalar
from resolvent.fixedpoint.notes import Note, NoteKind
from resolvent.functions.function import Function
from resolvent.imaging.forward_model import InverseProblem
from resolvent.imaging.losses import Loss
from resolvent.imaging.priors import is_denoiser
from resolvent.imaging.regulariser import Regulariser
from resolvent.operators.diagonal import Identity
from resolvent.planning.plug_and_play.denoiser import BatchLayout, Denoiser
from resolvent.planning.plug_and_play.denoiser_scaling import DenoiserScaling
from resolvent.schemes.plug_and_play import DenoiserTerm

# The standard deviation, in pixels, of the Gaussian that extracts the smooth phase of a complex image.
_PHASE_SMOOTHING_SIGMA = 4.0
# Lower limits of the step, as fractions of 1/ν, where ν is the Lipschitz constant of the loss's gradient.
# Shorter steps converge too slowly.
_MIN_RELATIVE_STEP = 0.015
# From this step on, denoising is a contraction for any network whose residual has a Lipschitz constant ε ≤ 1.
_MIN_CONTRACTIVE_RELATIVE_STEP = 0.55


def create_regulariser(problem: InverseProblem, surrogate: InverseProblem) -> tuple[Regulariser, InverseProblem]:
    """Return the regulariser for the prior of `problem`, and the problem to solve with it.

    Constant data gives a denoiser no intensity scale, so its problem gets the prior of `surrogate` instead.
    """
    if not is_denoiser(problem.prior.choice):
        return Regulariser(surrogate), problem
    regulariser = _DenoiserRegulariser(problem, surrogate)
    if regulariser.needs_noise and not problem.model.estimate_contrast(detach_array(problem.y)):
        return Regulariser(surrogate), replace(problem, prior=surrogate.prior)
    return regulariser, problem


def _create_batch_layout(image: np.ndarray, plane: tuple[int, int], channel_axis: int | None) -> BatchLayout:
    """Return the layout in which a network sees `plane` of `image`.

    The smooth phase of a complex image is removed, so that the real part holds nearly all of the signal.
    """
    from scipy.ndimage import gaussian_filter

    if not is_complex(image):
        return BatchLayout(plane, channel_axis, image.mean().item())
    rotation = np.exp(-1j * np.angle(gaussian_filter(image, _PHASE_SMOOTHING_SIGMA, axes=plane)))
    return BatchLayout(plane, channel_axis, (rotation * image).mean().item(), Constant(rotation, "the phase"))


def _get_lipschitz_constant(problem: InverseProblem) -> float:
    """Return the Lipschitz constant of the least-squares gradient, or 1 for a zero operator."""
    return problem.operator.get_norm_bound(problem.y).value ** 2 or 1.0


class _DenoiserRegulariser(Regulariser):
    """A plug-and-play prior. For a denoiser that takes no noise level, the weight is the reciprocal of the step."""

    def __init__(self, problem: InverseProblem, surrogate: InverseProblem) -> None:
        super().__init__(surrogate)
        channel_axis = problem.prior.channel_axis
        self._channel_count = 1 if channel_axis is None else problem.operator.input_shape[channel_axis]
        choice: Any = problem.prior.choice
        if isinstance(choice, str | Path):
            import_optional("torch", "torch")
            from resolvent.nn.denoising.weights import load_denoiser

            choice = load_denoiser(choice, self._channel_count)
            choice = choice.to(problem.y.device) if is_tensor(problem.y) else choice
        self._denoiser = Denoiser.from_callable(choice)
        network_channels = getattr(self._denoiser.fn, "channels", 1) if self._denoiser.is_network else 1
        if network_channels not in (1, self._channel_count):
            hint = "; for a colour image pass channel_axis" if channel_axis is None else ""
            raise ValueError(
                f"the denoiser takes {network_channels} channels, but the image has {self._channel_count}{hint}"
            )
        self.needs_noise = self._denoiser.is_network or self._denoiser.requires_noise

    def get_default_weight(self, problem: InverseProblem) -> float | None:
        return None if self.needs_noise else _get_lipschitz_constant(problem) / problem.loss.get_scale(problem.y)

    def get_warm_start_objective(self, objective: Function, weight: Scalar) -> Function | None:
        return self.surrogate.build_objective(weight) if self.needs_noise else None

    def build_objective(
        self, problem: InverseProblem, weight: Scalar, noise: float, is_weight_automatic: bool
    ) -> tuple[Function, list[Note]]:
        if is_weight_automatic and weight == 0:
            return self.surrogate.build_objective(weight), []
        if is_gradient_tracked(weight):
            raise ValueError(
                "weight must not require a gradient with a denoiser, where it only sets the step; "
                "train the network instead"
            )
        weight = float(weight)
        if not weight > 0:
            raise ValueError(f"a denoiser needs a weight above 0, got weight={weight:g}")
        # Only a PyTorch module is restricted to planes; any other denoiser receives the full array.
        planes = problem.prior.get_plane_weights(problem.operator.input_shape) if self._denoiser.is_module else {}
        if not self.needs_noise:
            return problem.build_objective_with(self._create_term(problem, planes, 1 / weight)), []
        step, noise_level = self._compute_strength(problem, weight, noise, is_volume=len(planes) > 1)
        text = f"Strength: the denoiser is set to the noise level {noise_level:.3g} and the step {step:.3g}."
        term = self._create_term(problem, planes, step, noise_level)
        return problem.build_objective_with(term), [Note(NoteKind.DENOISER_STRENGTH, text)]

    def _compute_strength(
        self, problem: InverseProblem, weight: float, noise: float, is_volume: bool
    ) -> tuple[float, float]:
        """Return the step and the denoiser's noise level that correspond to the TV weight `weight`."""
        denoiser = self._denoiser
        scaling: DenoiserScaling = denoiser.fn.strength if denoiser.is_network else DenoiserScaling()
        loss_scale = problem.loss.get_scale(problem.y)
        # TV takes the norm over the channels, and over the real and imaginary parts, as one vector.
        component_count = self._channel_count * (2 if is_complex(problem.initial_estimate) else 1)
        component_weight = scaling.weight_factor * weight * loss_scale / math.sqrt(component_count)
        if is_volume:
            # Each plane of a volume contains two of the three differences that TV sums.
            component_weight *= 1.5**0.5
        component_noise = scaling.noise_factor * noise / math.sqrt(2 if is_complex(problem.y) else 1)

        is_single_pass = not getattr(denoiser.fn, "is_for_equilibria", False)
        is_gaussian_denoising = isinstance(problem.operator, Identity) and type(problem.loss) is Loss
        relative_step = (
            _MIN_CONTRACTIVE_RELATIVE_STEP if is_single_pass and is_gaussian_denoising else _MIN_RELATIVE_STEP
        )
        step = scaling.compute_step(component_noise, component_weight, relative_step / _get_lipschitz_constant(problem))
        return step * loss_scale, scaling.compute_noise_level(step, component_weight)

    def _create_term(
        self,
        problem: InverseProblem,
        plane_weights: dict[tuple[int, int], float],
        step: float,
        noise_level: float | None = None,
    ) -> DenoiserTerm:
        """Return the denoiser as a term, averaged over the planes in `plane_weights` if there are any."""
        if not plane_weights:
            return self._denoiser.create_term(None, step, noise_level)
        image = to_numpy(problem.initial_estimate)
        layouts = [_create_batch_layout(image, plane, problem.prior.channel_axis) for plane in plane_weights]
        terms = [self._denoiser.create_term(layout, step, noise_level) for layout in layouts]
        return DenoiserTerm.mean(terms, list(plane_weights.values()))
