"""The convex surrogate of a problem with a robust loss or an invex prior. It sets the weight, scales and start."""

from dataclasses import replace

import numpy as np

from resolvent.backend.arrays import Array, convert_like, is_complex, max_abs, to_numpy
from resolvent.functions.profiles.scales import estimate_mad_scale
from resolvent.imaging.forward_model import InverseProblem
from resolvent.imaging.losses import Loss, RobustLoss

# TV removes an isolated outlier once its weight is this fraction of the loss's largest derivative.
_OUTLIER_REMOVAL_RATIO = 0.6
# Quantiles are computed on about this many samples.
_MAX_QUANTILE_SAMPLES = 10**5


def build_convex_surrogate(problem: InverseProblem) -> InverseProblem:
    """Return `problem` with a convex prior and, in place of a robust loss, least squares on data without outliers."""
    prior = problem.prior.get_convex_surrogate(problem.operator.input_shape)
    if not isinstance(problem.loss, RobustLoss):
        return problem if prior is problem.prior else replace(problem, prior=prior)
    y = _remove_outliers(problem.y, prior.channel_axis)
    return replace(problem, y=y, prior=prior, loss=Loss(problem.loss.background))


def _take_subsample(values: np.ndarray) -> np.ndarray:
    return values.ravel()[:: 1 + values.size // _MAX_QUANTILE_SAMPLES]


def _remove_outliers(y: Array, channel_axis: int | None) -> Array:
    """Replace each value by its local median if it deviates from that by far more than the noise and the texture."""
    from scipy.ndimage import median_filter

    # Adjacent k-space samples are not correlated, so their median predicts nothing.
    if is_complex(y):
        return y
    values = to_numpy(y)
    axes = [axis for axis, size in enumerate(values.shape) if axis != channel_axis and size > 1][-2:]
    window_size = 3 if len(axes) == 2 else 7
    # The second pass finds the outliers that clusters of outliers masked in the first.
    for _ in range(2 if axes else 0):
        medians = median_filter(values, window_size, axes=axes, mode="mirror")
        deviations = abs(values - medians)
        local_deviations = median_filter(deviations, window_size, axes=axes, mode="mirror")
        threshold = 3 * estimate_mad_scale(_take_subsample(deviations)) + 3 * local_deviations
        values = np.where(deviations > threshold, medians, values)
    return convert_like(values, y)


def scale_problem(
    problem: InverseProblem, surrogate: InverseProblem, noise: float | None, contrast: float | None
) -> InverseProblem:
    """Scale the loss of `problem` to `noise`, and its prior to `contrast`, which is estimated if it is None."""
    if problem is surrogate:
        return problem
    loss = problem.loss
    if isinstance(loss, RobustLoss):
        loss = replace(loss, noise=max(noise or 0.0, 1e-6 * max_abs(surrogate.y)) or 1.0)
    contrast = contrast or _estimate_value_range(to_numpy(surrogate.initial_estimate))
    return replace(problem, loss=loss, prior=replace(problem.prior, contrast=contrast))


def _estimate_value_range(image: np.ndarray) -> float:
    """Return the distance between the 1st and 99th percentiles, or a positive fallback for a constant image."""
    values = abs(image) if is_complex(image) else image
    return float(np.ptp(np.quantile(_take_subsample(values), [0.01, 0.99]))) or max_abs(values) or 1.0


def convert_weight(weight: float, problem: InverseProblem) -> float:
    """Convert a weight that was selected for least squares to the equivalent for the loss of `problem`."""
    loss = problem.loss
    if not isinstance(loss, RobustLoss) or loss.name not in ("l1", "huber"):
        return weight
    # The derivative of these losses does not vanish at an outlier. Without a blur, only the prior can outweigh it.
    if problem.model.kind in ("direct", "masked"):
        weight = max(weight, _OUTLIER_REMOVAL_RATIO * 1.3 * loss.noise)
    return weight / loss.get_scale(problem.y)
