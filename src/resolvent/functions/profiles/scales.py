"""Robust losses by name, scaled to the noise level, and a robust estimate of that level."""

from typing import Literal

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.functions.profiles import catalogue
from resolvent.functions.profiles.profiled import Profiled

# Each loss with its delta in standard deviations. The first three then have 95 % of the efficiency of least squares.
ROBUST_LOSSES = {
    "cauchy": (catalogue.Cauchy, 2.385),
    "geman-mcclure": (catalogue.GemanMcClure, 1.894),
    "welsch": (catalogue.Welsch, 2.111),
    "barron": (catalogue.Barron, 1.3),
    "log-fractional": (catalogue.SquaredLogFractional, 1.0),
}
# The median of |z| for a standard normal z.
_NORMAL_MAD = 0.6745


def create_robust_loss(name: str, deviation: float, y: Array = None, weights: Array = None) -> Profiled:
    """Create the loss `name` for noise with this standard `deviation`.

    The loss is normalised to r²/2 for small residuals r, so regularisation weights mean the same as for least squares.
    """
    loss_class, delta = ROBUST_LOSSES[name]
    loss = loss_class(delta=delta * deviation, y=y, weights=weights)
    assert loss.profile.smoothness
    loss._set_profile(1 / loss.profile.smoothness * loss.profile, float(loss.weights.host.max()))
    return loss


def estimate_mad_scale(residuals: np.ndarray, weights: np.ndarray | None = None, *, interpolate: bool = False) -> float:
    """Estimate the standard deviation of normal errors from the weighted median of the absolute `residuals`.

    The median of an even count is the lower middle value, or with `interpolate`, which takes no weights, their mean.
    """
    method: Literal["linear", "inverted_cdf"] = "linear" if interpolate else "inverted_cdf"
    return float(np.quantile(abs(residuals), 0.5, weights=weights, method=method)) / _NORMAL_MAD
