"""The step size and noise level of a denoiser, as functions of the data's noise and a total-variation weight."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DenoiserScaling:
    """Calibration constants of a denoiser. The defaults suit one that was trained on white noise.

    The prox of step·weight·TV removes noise in proportion to step·weight. Among all pairs of step and noise level with
    that strength, this class selects the one whose level is the data's noise times √step, as for a Bayesian denoiser.
    The methods accept numbers or tensors.
    """

    step_scale: float = 0.15
    """The step is `step_scale * (noise / weight)**2`."""
    noise_factor: float = 1.0
    """Factor on a task's noise level, tuned on images that were held out of training."""
    weight_factor: float = 1.0
    """Factor on a task's weight, tuned in the same way."""

    def compute_step(self, noise: Any, weight: Any, min_step: float) -> Any:
        step = self.step_scale * (noise / weight) ** 2
        # This is max(step, min_step), in a form that works for both numbers and tensors.
        return (step + min_step + abs(step - min_step)) / 2

    def compute_noise_level(self, step: Any, weight: Any) -> Any:
        return step * weight / self.step_scale**0.5
