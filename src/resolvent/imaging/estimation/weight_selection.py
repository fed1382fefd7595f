"""Selection of the regularisation weight from the data.

Stein's unbiased risk estimate (SURE) needs the noise level and the sensitivity of the solution to the data, which is
measured by a second solve on slightly perturbed data. Both solves have low accuracy, and run on a sample of patches.
Where views or photons can be held out, the weight is selected by cross-validation instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import (
    Array,
    Shape,
    cast,
    convert_like,
    detach_array,
    get_epsilon,
    is_complex,
    is_on_device,
    is_tensor,
    max_abs,
    to_numpy,
)
from resolvent.backend.vectors import dot, norm
from resolvent.fixedpoint.result import Result
from resolvent.imaging.forward_model import InverseProblem, ValidationSplit
from resolvent.operators.filters.gradient import Gradient
from resolvent.planning.solver import Solver
from resolvent.planning.variable_spec import is_in_single_range


@dataclass(frozen=True)
class WeightSearchConfig:
    """The constants of the weight search for one kind of forward model."""

    initial_ratio: float
    """The initial weight, as a multiple of the Bayesian weight."""
    powers: tuple[int, int]
    """The candidates are the initial weight times the powers of 2 in this inclusive range."""
    steps: int
    """The iteration limit of one trial solve."""
    min_relative_noise: float = 0.0
    """A fraction of the contrast. A lower noise level gains nothing visible, and takes thousands of iterations."""
    min_sample_size: float = math.inf
    """The smallest number of measurements in the sample of patches; infinity disables sampling."""
    uses_pilot: bool = True
    """Whether the trial solves start from one longer solve, which also reveals the model error."""
    sure_correction: float = 1.0
    """Multiplies SURE's weight. SURE covers only the measured pixels, and the missing ones need a smaller weight."""


# In deconvolution too small a weight does far more damage than too large a weight, and real errors are never exactly
# white, so its candidates extend only one power of 2 below the initial weight.
WEIGHT_SEARCH_CONFIGS = {
    "direct": WeightSearchConfig(1.3, (-5, 6), steps=48, min_sample_size=20_000, uses_pilot=False),
    "masked": WeightSearchConfig(
        0.5, (-3, 4), steps=24, min_relative_noise=2e-3, min_sample_size=40_000, sure_correction=0.7
    ),
    "blurred": WeightSearchConfig(0.4, (-1, 3), steps=12, min_relative_noise=5e-4, min_sample_size=160_000),
    "decimated": WeightSearchConfig(0.2, (-1, 1), steps=12, min_relative_noise=2e-3, min_sample_size=40_000),
    "projected": WeightSearchConfig(1.0, (-4, 8), steps=40, min_relative_noise=1e-3),
    "sampled": WeightSearchConfig(0.5, (0, 2), steps=12, min_relative_noise=1e-5),
}
_TRIAL_TOL = 2e-3
# A residual of more than this multiple of the noise level indicates an inexact forward model.
_MODEL_ERROR_RATIO = 1.2


@dataclass(frozen=True)
class WeightSelection:
    weight: float
    noise: float
    """The noise level for which `weight` was selected."""
    reason: str


def select_weight(problem: InverseProblem, noise: float, real: bool = False) -> WeightSelection:
    """Select the weight with the least estimated error, for the noise level `noise` or the model error if larger."""
    config = WEIGHT_SEARCH_CONFIGS[problem.model.kind]
    y = detach_array(problem.y)
    if not is_on_device(y) and problem.prior.is_named and not is_tensor(problem.loss.background):
        # This saves each of the many short solves a conversion to NumPy and back.
        y = to_numpy(y)
    problem = replace(problem, y=y if is_in_single_range([y]) else cast(y, double=True))
    problem = _sample_patches(problem, config.min_sample_size)
    split = problem.model.split_for_validation(problem) or _split_by_noise_model(problem, noise)
    problem, compute_validation_error = split or (problem, None)

    search = _WeightSearch(problem, config.steps, real)
    prior_per_pixel = search.compute_prior_per_pixel(problem.initial_estimate)
    loss_scale = problem.loss.get_scale(problem.y)
    is_constant = problem.prior.is_named and prior_per_pixel < 10 * get_epsilon(y) * max_abs(problem.initial_estimate)
    # Only the identity model can take the weight 0; any other would amplify the rounding errors.
    if is_constant and prior_per_pixel and problem.model.kind == "direct":
        return WeightSelection(0.0, noise, "the data is constant up to rounding errors")
    if is_constant or not 0 < prior_per_pixel < math.inf:
        weight = max(noise, 1e-3 * max_abs(y)) / loss_scale
        return WeightSelection(weight, noise, "the data is so nearly constant that any weight is suitable")

    min_noise = config.min_relative_noise * problem.model.estimate_contrast(problem.y)
    noise = max(noise, 10 * get_epsilon(y) * max_abs(y), min_noise)
    noise_description = f"noise {noise:.3g}"

    def compute_initial_weight() -> float:
        """Scale the Bayesian weight: the noise variance, in the units of the loss, over the prior's value per pixel."""
        return config.initial_ratio * noise**2 / (loss_scale * prior_per_pixel)

    if config.uses_pilot:
        pilot_x = search.run_pilot(compute_initial_weight())
        prior_per_pixel = max(prior_per_pixel, search.compute_prior_per_pixel(pilot_x))
        model_error = _estimate_model_error(problem.compute_residual(pilot_x), problem)
        if model_error > _MODEL_ERROR_RATIO * noise:
            noise_description = f"a model error of {model_error:.3g}, which exceeds the {noise_description}"
            noise = model_error

    if compute_validation_error:
        weight = _minimise_over_powers(
            lambda weight: compute_validation_error(search.solve(weight).x), compute_initial_weight(), *config.powers
        )
        return WeightSelection(weight, noise, "it best predicts measurements that were held out")
    weight = _minimise_over_powers(
        lambda weight: search.estimate_risk(weight, noise), compute_initial_weight(), *config.powers
    )
    reason = f"it has the least estimated risk (SURE) for {noise_description}"
    return WeightSelection(config.sure_correction * weight, noise, reason)


def _split_by_noise_model(problem: InverseProblem, noise: float) -> ValidationSplit | None:
    parts = problem.loss.split_measurements(problem.y, problem.known, noise)
    if parts is None:
        return None
    training_y, validation_y = parts
    return replace(problem, y=training_y), lambda x: norm(problem.compute_residual(x, validation_y)) ** 2


def _estimate_model_error(residual: Array, problem: InverseProblem) -> float:
    """Return the level of white noise that has the same gradient norm as `residual`.

    Deconvolution does not amplify a smooth error, so such an error contributes little.
    """
    extents = problem.model.get_psf_extent(residual.ndim)
    axes = [axis for axis, extent in enumerate(extents) if extent and residual.shape[axis] > 1]
    if not axes:
        return 0.0
    return norm(Gradient(residual.shape, axes=axes)(residual)) / math.sqrt(2 * len(axes) * problem.measurement_count)


class _WeightSearch:
    """Low-accuracy solves of one problem with trial weights."""

    def __init__(self, problem: InverseProblem, max_iter: int, real: bool) -> None:
        self._problem = problem
        self._max_iter = max_iter
        self._real = real
        self._pilot: Result | None = None

    @cached_property
    def _perturbation(self) -> Array:
        """A fixed array like the measurements, with random signs and unit modulus."""
        y = self._problem.y
        signs = 2 * np.random.default_rng(0).integers(2, size=(1 + is_complex(y), *y.shape), dtype=np.int8) - 1
        signs = (signs[0] + 1j * signs[1]) / math.sqrt(2) if is_complex(y) else signs[0].astype(np.float32)
        return convert_like(signs, y)

    def compute_prior_per_pixel(self, x: Array) -> float:
        """Return the prior's value at the padded image `x`, divided by the number of measured pixels."""
        problem = self._problem
        pixel_count = math.prod(problem.model.crop_image(x).shape)
        measured_count = pixel_count * problem.measurement_count / math.prod(problem.y.shape)
        return problem.penalty.evaluate_at_projection(x)[0] / measured_count

    def solve(self, weight: float, y: Array = None, max_iter: int | None = None, tol: float = _TRIAL_TOL) -> Result:
        solver = Solver(
            is_trial=True,
            tol=tol,
            max_iter=max_iter or self._max_iter,
            acceleration="none",
            real=self._real,
            x0=self._problem.initial_estimate,
            x0_is_from_data=True,
            resume=self._pilot,
        )
        return solver.minimise_objective(self._problem.build_objective(weight, y))

    def run_pilot(self, weight: float) -> Array:
        """Run a longer solve, from which all later solves resume, and return its solution."""
        self._pilot = self.solve(weight, max_iter=2 * self._max_iter)
        return self._pilot.x

    def estimate_risk(self, weight: float, noise: float) -> float:
        """Return SURE up to a constant, with the divergence estimated by a random finite difference."""
        problem = self._problem
        result = self.solve(weight)
        # The perturbed solve takes the same number of iterations, so that only the data differs.
        iteration_count = result.iterations - (self._pilot.iterations if self._pilot else 0)
        residual = problem.compute_residual(result.x)
        # Release the first solve's state before the second allocates its own.
        del result
        amplitude = noise / 10
        perturbed = self.solve(weight, problem.y + amplitude * self._perturbation, iteration_count, _TRIAL_TOL / 100)
        divergence = dot(self._perturbation, residual - problem.compute_residual(perturbed.x)) / amplitude
        return dot(residual, residual) + 2 * noise**2 * divergence


def _minimise_over_powers(
    compute_risk: Callable[[float], float], initial_weight: float, min_power: int, max_power: int
) -> float:
    """Descend from `initial_weight` by factors of 2, then return the vertex of the parabola around the minimum."""
    risks = {0: compute_risk(initial_weight)}
    while True:
        best_power = min(risks, key=risks.__getitem__)
        if best_power in (min_power, max_power):
            return initial_weight * 2.0**best_power
        next_power = next((power for power in (best_power - 1, best_power + 1) if power not in risks), None)
        if next_power is None:
            left, middle, right = risks[best_power - 1], risks[best_power], risks[best_power + 1]
            vertex = best_power + (left - right) / (2 * (left + right - 2 * middle) or 1.0)
            return initial_weight * 2.0**vertex
        risks[next_power] = compute_risk(initial_weight * 2.0**next_power)


def select_patch_indices(
    shape: Shape, psf_extent: Shape, channel_axis: int | None, sample_size: float, min_side: int = 24
) -> dict[int, np.ndarray]:
    """Return, for each subsampled axis, the indices of evenly spaced patches with about `sample_size` entries in total.

    Adjacent patches are separated by as many entries of −1 as the PSF's extent along that axis.
    """
    sides = {axis: max(min_side, 5 * extent) for axis, extent in enumerate(psf_extent) if axis != channel_axis}
    long_axes = sorted((axis for axis, side in sides.items() if shape[axis] >= 2 * side), key=shape.__getitem__)
    indices_by_axis = {}
    current_size = math.prod(shape)
    for position, axis in enumerate(long_axes):
        length, side, separation = shape[axis], sides[axis], psf_extent[axis]
        period = side + separation
        fraction = (sample_size / current_size) ** (1 / (len(long_axes) - position))
        patch_count = max(1, round(length * fraction / side))
        if patch_count * period < length:
            starts = ((np.arange(patch_count) + 0.5) * length / patch_count - side / 2).astype(int)
            indices = np.add.outer(starts, np.arange(period)).ravel()[: patch_count * period - separation]
            indices_by_axis[axis] = np.where(np.arange(len(indices)) % period < side, indices.clip(0, length - 1), -1)
            current_size = current_size // length * len(indices)
    return indices_by_axis


def _sample_patches(problem: InverseProblem, min_sample_size: float) -> InverseProblem:
    """Return the problem on a mosaic of evenly spaced patches. Missing values between them decouple their blurs."""
    y, prior, model = problem.y, problem.prior, problem.model
    size = math.prod(y.shape)
    sample_size = max(min_sample_size, min(size / 8, 2**19))
    if not (prior.is_named and problem.loss.is_uniform) or size < 2 * sample_size:
        return problem
    mosaic = problem.get_masked_measurements()
    indices_by_axis = select_patch_indices(y.shape, model.get_psf_extent(y.ndim), prior.channel_axis, sample_size)
    for axis, indices in indices_by_axis.items():
        mosaic = mosaic.take(indices, axis)
        mosaic[(slice(None),) * axis + (indices < 0,)] = np.nan
    is_missing = np.isnan(mosaic)
    if is_missing.all():
        return problem
    return InverseProblem.from_measurements(
        convert_like(mosaic, y),
        bool(is_missing.any()),
        model.with_unknown_boundary(),
        prior,
        problem.loss,
        problem.nonnegative,
    )
