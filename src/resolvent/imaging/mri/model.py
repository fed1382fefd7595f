"""The forward model of Cartesian magnetic resonance imaging."""

import math
from dataclasses import dataclass

import numpy as np

from resolvent.backend.arrays import Array, Shape, convert_like, to_numpy
from resolvent.fixedpoint.notes import Note
from resolvent.functions.function import Function
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.imaging.forward_model import ForwardModel
from resolvent.imaging.mri.coils import extract_noise_samples
from resolvent.operators.transforms.fourier import Sense


@dataclass(frozen=True)
class MRIModel(ForwardModel):
    """The SENSE model. The measurements and `maps` are (coil, [slice,] row, column); `mask` has the image's shape."""

    maps: np.ndarray
    mask: np.ndarray
    is_real: bool = False
    notes: tuple[Note, ...] = ()
    kind = "sampled"

    def create_operator(self, data_shape: Shape) -> Sense:
        return Sense(self.maps, self.mask, axes=(-2, -1))

    def estimate_noise(self, y: Array, channel_axis: int | None) -> float:
        samples = extract_noise_samples(to_numpy(y), self.mask)
        return math.sqrt(np.median(np.mean(abs(samples.astype(complex)) ** 2, axis=1)))

    def compute_initial_estimate(self, y: Array) -> Array:
        """Return the zero-filled reconstruction, divided by the coils' total sensitivity."""
        sensitivity = self._compute_total_sensitivity()
        divisor = convert_like(sensitivity.clip(0.1 * sensitivity.max() or 1.0), y)
        image = self.create_operator(tuple(y.shape)).adjoint(y) / divisor
        # Adding 0 turns the strided view of the real part into a contiguous array.
        return image.real + 0 if self.is_real else image

    def create_stabilising_term(self) -> Function | None:
        sensitivity = self._compute_total_sensitivity()
        return None if sensitivity.all() else SquaredL2(weights=0.1 * sensitivity.max() * (sensitivity == 0))

    def _compute_total_sensitivity(self) -> np.ndarray:
        return (abs(self.maps) ** 2).sum(axis=0)
