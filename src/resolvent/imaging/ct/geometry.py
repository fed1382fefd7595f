"""The geometry of a CT scan, and the parts of it that are estimated from the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from resolvent.backend.arrays import Shape, max_abs
from resolvent.backend.validation import as_positive, as_shape, require_magnitude
from resolvent.fixedpoint.notes import Note, NoteKind
from resolvent.imaging.ct.center_of_rotation import find_center
from resolvent.imaging.ct.preprocessing import estimate_sinogram_noise, is_square_object, is_truncated
from resolvent.io.images.image import require_within_limit
from resolvent.operators.tomography.projection import FanBeam, Projector, Radon, as_angles

# The radius of the reconstructed region, relative to the object's visible radius, with and without truncation.
_TRUNCATED_RADIUS_RATIO = 1.5
_COMPLETE_RADIUS_RATIO = 1.05
# Slightly more than half the diagonal of the unit square.
_HALF_DIAGONAL = 0.72


@dataclass(frozen=True)
class ScanGeometry:
    """A parallel or fan beam for sinograms of shape (..., angle, detector). Distances are in pixels."""

    data_shape: Shape
    angles: np.ndarray
    source_distance: float | None
    detector_distance: float
    bin_width: float | None

    @classmethod
    def from_options(cls, options: Mapping[str, Any], data_shape: Shape) -> "ScanGeometry":
        """Validate the geometry options of `ct`."""
        angles = as_angles(options["angles"])
        require_magnitude(max_abs(angles), "an angle")
        bin_width = options.get("bin_width")
        if bin_width is not None and not 1e-3 <= as_positive(bin_width, "bin_width") <= 1e3:
            raise ValueError(f"bin_width must be from 0.001 to 1000 pixels, got {bin_width:g}")
        return cls(data_shape, angles, options.get("source_distance"), options.get("detector_distance", 0.0), bin_width)

    @property
    def bin_count(self) -> int:
        return self.data_shape[-1]

    def create_projector(self, size: int, center: float | None) -> Projector:
        """Return the projector of one slice of `size` x `size` pixels."""
        require_within_limit((*self.data_shape[:-2], size, size), "the reconstructed region would have")
        shape = size, size
        if self.source_distance is None:
            return Radon(shape, self.angles, self.bin_count, center, 1.0 if self.bin_width is None else self.bin_width)
        return FanBeam(
            shape, self.angles, self.source_distance, self.detector_distance, self.bin_count, center, self.bin_width
        )

    @cached_property
    def _unit_projector(self) -> Projector:
        """The projector of a single pixel, for the properties that do not depend on the image or the centre."""
        return self.create_projector(1, None)

    def resolve_size(self, size: int | None) -> int:
        """Validate the image's side length, which defaults to the detector's width."""
        if size is None:
            size = max(1, round(self.bin_count * self._unit_projector.pitch))
        (size,) = as_shape(size, "size")
        return size

    def resolve_center(self, center: float | None, sinogram: np.ndarray) -> tuple[float, list[Note]]:
        """Validate `center`, or estimate it from the 2-D `sinogram` if it is None."""
        if center is not None:
            if not 0 <= as_positive(center, "center", or_zero=True) <= self.bin_count - 1:
                raise ValueError(f"center={center:g} is outside the detector's bins, 0 to {self.bin_count - 1}")
            return center, []
        fan_angle_per_bin = self._unit_projector.pitch * self._unit_projector.inverse_source_distance
        estimate = find_center(sinogram, self.angles, fan_angle_per_bin)
        text = f"The axis of rotation is at bin {estimate.center:.2f}: {estimate.description}."
        return estimate.center, [Note(NoteKind.CENTER_OF_ROTATION, text, is_caution=not estimate.is_determined)]

    def resolve_margin(
        self, margin: int | None, wide: bool | None, sinogram: np.ndarray, center: float, size: int
    ) -> tuple[int, list[Note]]:
        """Validate `margin`, or estimate it from the 2-D `sinogram` if it is None."""
        if margin is None:
            margin = self._estimate_margin(wide, sinogram, center, size)
        elif margin:
            (margin,) = as_shape(margin, "margin")
        if self.source_distance is not None:
            # The corners of the reconstructed region must stay inside the source's orbit.
            margin = max(0, min(margin, math.floor(self.source_distance / math.sqrt(2) - size / 2) - 1))
        text = (
            f"The object is wider than the image, so a width of {size + 2 * margin} pixels is solved for and cropped."
        )
        return margin, [Note(NoteKind.MARGIN, text)] if margin else []

    def _estimate_margin(self, wide: bool | None, sinogram: np.ndarray, center: float, size: int) -> int:
        """Return the margin that makes the region contain the object, whose parts outside the image also attenuate."""
        has_signal = sinogram.max(axis=0) > 0.05 * sinogram.max() + 5 * estimate_sinogram_noise(sinogram)
        object_radius = abs(self.create_projector(1, center).offsets[has_signal]).max(initial=0)
        image_radius = _HALF_DIAGONAL * size + 1
        if wide is None:
            is_parallel = not self._unit_projector.inverse_source_distance
            fills_image = is_parallel and is_square_object(sinogram, self.angles) and object_radius < image_radius
            wide = not fills_image and (is_truncated(sinogram) or object_radius > image_radius)
        if not wide:
            return 0
        ratio = _TRUNCATED_RADIUS_RATIO if is_truncated(sinogram) else _COMPLETE_RADIUS_RATIO
        return math.ceil(max(ratio * object_radius - size / 2, size / 8))
