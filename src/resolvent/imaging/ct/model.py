"""The forward model of computed tomography."""

import math
from dataclasses import dataclass, replace

import numpy as np

from resolvent.backend.arrays import Array, Shape, convert_like, copy, is_on_device, max_abs, pad_edges, to_numpy
from resolvent.backend.vectors import dot
from resolvent.fixedpoint.notes import Note
from resolvent.imaging.ct.preprocessing import estimate_sinogram_noise
from resolvent.imaging.forward_model import ForwardModel, InverseProblem, ValidationSplit
from resolvent.imaging.losses import Loss, TransmissionLoss
from resolvent.operators.tomography.projection import Projector

_VALIDATION_VIEW_STRIDE = 8


@dataclass(frozen=True)
class CTModel(ForwardModel):
    """The projection of each slice of the padded image."""

    projector: Projector
    """Projects one slice, including its margins."""
    margin: int = 0
    """The number of pixels that are cropped from each side of a slice."""
    photons: np.ndarray | None = None
    """The incident counts, flat − dark, if the measurements were computed from counts."""
    notes: tuple[Note, ...] = ()
    kind = "projected"

    def create_operator(self, data_shape: Shape) -> Projector:
        if len(data_shape) == 2:
            return self.projector
        return self.projector.with_shape((*data_shape[:-2], *self.projector.input_shape))

    def create_loss(self, name: str, background: Array) -> Loss:
        if name == "poisson" and self.photons is not None:
            return TransmissionLoss(background, self.photons)
        return super().create_loss(name, background)

    def get_nonnegativity_reason(self, y: Array) -> str | None:
        return "Attenuation cannot be negative"

    def estimate_contrast(self, y: Array) -> float:
        return max_abs(y)

    def estimate_noise(self, y: Array, channel_axis: int | None) -> float:
        return estimate_sinogram_noise(to_numpy(y))

    def compute_initial_estimate(self, y: Array) -> Array:
        """Return the filtered back-projection of `y`."""
        projector = self.create_operator(tuple(y.shape))
        sinogram = y if is_on_device(y) else to_numpy(y)
        if self.margin:
            # Ramping truncated views down to zero beyond the detector avoids a bright ring.
            extra_bins = math.ceil(self.margin / projector.pitch)
            sinogram = np.pad(to_numpy(y), [*[(0, 0)] * (y.ndim - 1), (extra_bins, extra_bins)], "linear_ramp")
            sinogram = convert_like(sinogram, y) if is_on_device(y) else sinogram
            projector = projector.with_shape(projector.input_shape, extra_bins=extra_bins)
        return convert_like(projector.fbp(sinogram, "hann"), y)

    def pad_image(self, image: Array) -> Array:
        widths = [*[(0, 0)] * (image.ndim - 2), *[(self.margin, self.margin)] * 2]
        return pad_edges(image, widths) if self.margin else image

    def crop_image(self, padded_image: Array) -> Array:
        interior = slice(self.margin, -self.margin)
        return copy(padded_image[..., interior, interior]) if self.margin else padded_image

    def split_for_validation(self, problem: InverseProblem) -> ValidationSplit | None:
        """Hold out every eighth view, of the three slices around the one with the most energy.

        The error is measured after ramp filtering, which makes it approximate the squared error of the image.
        """
        view_count, bin_count = self.projector.output_shape
        if view_count < 4:
            return None
        y = problem.get_masked_measurements()
        first_view = min(_VALIDATION_VIEW_STRIDE, view_count) // 2
        is_held_out = np.zeros(view_count, bool)
        is_held_out[np.argsort(self.projector.angles)[first_view::_VALIDATION_VIEW_STRIDE]] = True
        slices: tuple = (...,)
        if y.ndim == 3 and problem.prior.is_named and problem.prior.channel_axis is None:
            first_slice = max(int(np.nansum(y**2, axis=(1, 2)).argmax()) - 1, 0)
            slices = (slice(first_slice, first_slice + 3),)

        def select_views(array: Array, view_mask: np.ndarray) -> np.ndarray:
            return np.broadcast_to(to_numpy(array), y.shape)[slices][..., view_mask, :]

        def select_training_views(value: Array) -> Array:
            if not np.ndim(value):
                return value
            views = select_views(value, ~is_held_out)
            return convert_like(views, problem.y) if is_on_device(problem.y) else views

        loss_parameters = {name: select_training_views(value) for name, value in vars(problem.loss).items()}
        training_problem = InverseProblem.from_measurements(
            select_training_views(y),
            bool(np.isnan(select_views(y, ~is_held_out)).any()),
            replace(self, projector=self.projector.with_shape(self.projector.input_shape, ~is_held_out)),
            problem.prior,
            replace(problem.loss, **loss_parameters),
            problem.nonnegative,
        )
        validation_projector = self.projector.with_shape(training_problem.operator.input_shape, is_held_out)
        validation_y = select_views(y, is_held_out)
        root_ramp = np.fft.rfftfreq(2 * bin_count) ** 0.5

        def compute_validation_error(x: Array) -> float:
            residual = np.nan_to_num(validation_y - to_numpy(validation_projector(x)))
            spectrum = root_ramp * np.fft.rfft(residual, 2 * bin_count)
            return dot(spectrum, spectrum)

        return training_problem, compute_validation_error
