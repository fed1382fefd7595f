"""The forward model of an imaging task, and the inverse problem that it defines.

The unknown x may be larger than the image that the task returns: a model can add margins, which are cropped at the
end. The unknown with its margins is called the padded image.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, Shape, convert_like, get_namespace, is_complex, is_tensor, max_abs, to_numpy
from resolvent.fixedpoint.notes import Note, NoteKind
from resolvent.functions.constraints.sets import NonNegative
from resolvent.functions.function import Function
from resolvent.imaging.estimation.noise_level import estimate_image_noise
from resolvent.imaging.losses import Loss, create_named_loss
from resolvent.imaging.priors import Prior
from resolvent.operators.diagonal import Identity
from resolvent.operators.linear import LinearOperator

type ValidationSplit = tuple[InverseProblem, Callable[[Array], float]]
"""A problem without some of its measurements, and the error of a padded image in predicting those."""


class ForwardModel:
    """The identity model, in which the image is measured directly. The other forward models subclass it."""

    notes: tuple[Note, ...] = ()
    kind = "direct"
    """The key of the model's entry in `WEIGHT_SEARCH_CONFIGS`."""
    preserves_sign = False
    """Whether non-negative measurements imply the constraint x ≥ 0 by default."""

    @property
    def max_psf_length(self) -> int:
        """The length of the PSF's longest axis."""
        return 1

    def bind_shape(self, shape: Shape, channel_axis: int | None) -> "ForwardModel":
        """Return the model for measurements of this shape and layout; raise ValueError if it does not fit them."""
        return self

    def create_operator(self, data_shape: Shape) -> LinearOperator:
        """Return the operator from the padded image to measurements of shape `data_shape`."""
        return Identity(data_shape)

    def create_loss(self, name: str, background: Array) -> Loss:
        return create_named_loss(name, background)

    def create_stabilising_term(self) -> Function | None:
        """Return a penalty on unobserved pixels, if the prior alone would determine them too slowly."""
        return None

    def get_nonnegativity_reason(self, y: Array) -> str | None:
        """Return the reason to constrain x ≥ 0 by default, or None if x is unconstrained by default."""
        is_nonnegative = self.preserves_sign and not is_complex(y) and not (y < 0).any()
        return "No measurement is negative" if is_nonnegative else None

    def estimate_contrast(self, y: Array) -> float:
        return max_abs(y - y.mean())

    def estimate_noise(self, y: Array, channel_axis: int | None) -> float:
        return estimate_image_noise(to_numpy(y), channel_axis)

    def compute_initial_estimate(self, y: Array) -> Array:
        """Return an unregularised padded image, from measurements `y` without missing values."""
        return self.pad_image(y)

    def pad_image(self, image: Array) -> Array:
        return image

    def crop_image(self, padded_image: Array) -> Array:
        return padded_image

    def get_psf_extent(self, ndim: int) -> Shape:
        """Return, for each axis, the number of measurements that one pixel contributes to, minus 1."""
        return (0,) * ndim

    def get_upscaling_factors(self, ndim: int) -> Shape:
        """Return, for each axis, the number of image pixels per measurement."""
        return (1,) * ndim

    def with_unknown_boundary(self) -> "ForwardModel":
        """Return the model for patches cut from the measurements, where the boundary condition does not hold."""
        return self

    def split_for_validation(self, problem: "InverseProblem") -> ValidationSplit | None:
        """Hold out some measurements for cross-validation, if the model supports that."""
        return None


def resolve_nonnegativity(nonnegative: bool | None, model: ForwardModel, y: Array) -> tuple[bool, list[Note]]:
    """Return whether to constrain x ≥ 0, with a note if `nonnegative` is None and the model's default does so."""
    if nonnegative is None and (reason := model.get_nonnegativity_reason(y)):
        text = f"{reason}, so x ≥ 0 is required; pass nonnegative=False to remove that constraint."
        return True, [Note(NoteKind.NONNEGATIVITY, text)]
    return bool(nonnegative), []


@dataclass(frozen=True)
class InverseProblem:
    """Everything that defines a task's objective, except the weight."""

    y: Array
    """The measurements without their background, and with missing values interpolated."""
    known: np.ndarray | None
    """True where `y` is measured; None if no value is missing."""
    model: ForwardModel
    prior: Prior
    loss: Loss
    nonnegative: bool

    @classmethod
    def from_measurements(
        cls, y: Array, has_missing: bool, model: ForwardModel, prior: Prior, loss: Loss, nonnegative: bool
    ) -> "InverseProblem":
        """Create the problem from measurements `y` in which NaN marks the missing values."""
        known = to_numpy(~get_namespace(y).isnan(y)) if has_missing else None
        return cls(y if known is None else fill_missing_values(y, known), known, model, prior, loss, nonnegative)

    @cached_property
    def operator(self) -> LinearOperator:
        return self.model.create_operator(tuple(self.y.shape))

    @cached_property
    def penalty(self) -> Function:
        """The prior as a function of the padded image, with weight 1."""
        return self.prior.create_penalty(self.operator.input_shape)

    @cached_property
    def initial_estimate(self) -> Array:
        return self.model.compute_initial_estimate(self.y)

    @property
    def measurement_count(self) -> int:
        return int(np.prod(self.y.shape) if self.known is None else self.known.sum())

    def build_objective(self, weight: float, y: Array = None) -> Function:
        """Return the objective with the prior multiplied by `weight`; `y` replaces the measurements if passed."""
        return self.build_objective_with(weight * self.penalty, y)

    def build_objective_with(self, prior_term: Function, y: Array = None) -> Function:
        """Return the sum of the loss, `prior_term` and the constraints; `y` replaces the measurements if passed."""
        objective = self.loss.create_term(self.y if y is None else y, self.known) @ self.operator + prior_term
        if stabilising_term := self.model.create_stabilising_term():
            objective = objective + stabilising_term
        return objective + NonNegative() if self.nonnegative else objective

    def compute_residual(self, x: Array, y: Array = None) -> Array:
        """Return y − Ax for the padded image `x`, with zeros where a measurement is missing."""
        residual = (self.y if y is None else y) - self.operator(x)
        return residual if self.known is None else residual * convert_like(self.known, residual)

    def get_masked_measurements(self) -> np.ndarray:
        """Return the measurements as a NumPy array, with NaN for the missing values."""
        return to_numpy(self.y) if self.known is None else np.where(self.known, to_numpy(self.y), np.nan)


def fill_missing_values(y: Array, known: np.ndarray) -> Array:
    """Replace each missing value by the mean of the smallest dyadic block around it that has a measurement."""
    values = to_numpy(y)
    # Along an axis on which the mask is constant, such as the channel axis, the neighbours are missing too.
    axes = [axis for axis in range(known.ndim) if (known != known.take([0], axis)).any()]
    means = _compute_block_means(np.where(known, values, 0), known.astype(values.real.dtype), axes)
    if is_tensor(y):
        return get_namespace(y).where(convert_like(known, y.real) > 0, y, convert_like(means, y))
    return means


def _compute_block_means(sums: np.ndarray, counts: np.ndarray, axes: list[int]) -> np.ndarray:
    """Return `sums / counts`, taking entries with a zero count from a grid that is coarser by 2 along `axes`."""
    if counts.all():
        return sums / counts
    coarse_means = _compute_block_means(_sum_pairs(sums, axes), _sum_pairs(counts, axes), axes)
    for axis in reversed(axes):
        coarse_means = coarse_means.take(np.arange(sums.shape[axis]) // 2, axis)
    return (sums + coarse_means * (counts == 0)) / np.maximum(counts, 1)


def _sum_pairs(array: np.ndarray, axes: list[int]) -> np.ndarray:
    """Add adjacent pairs of entries along each of `axes`; an unpaired last entry is kept."""
    for axis in axes:
        leading = (slice(None),) * axis
        odd = array[(*leading, slice(1, None, 2))]
        array = array[(*leading, slice(0, None, 2))].copy()
        array[(*leading, slice(odd.shape[axis]))] += odd
    return array
