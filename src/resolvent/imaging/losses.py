"""The losses that the tasks accept by name. Each compares Ax with measurements whose background is subtracted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from resolvent.backend.arrays import (
    Array,
    clip,
    convert_like,
    detach_array,
    get_epsilon,
    get_namespace,
    is_complex,
    to_numpy,
)
from resolvent.functions.function import Function
from resolvent.functions.losses.classical import Huber, Poisson
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.functions.losses.transmission import Transmission
from resolvent.functions.penalties.norms import L1
from resolvent.functions.profiles.scales import ROBUST_LOSSES, create_robust_loss
from resolvent.operators.diagonal import Mask

_HELD_OUT_PHOTON_FRACTION = 0.2


@dataclass(frozen=True)
class Loss:
    """Least squares, the loss for Gaussian noise. The other losses subclass it."""

    background: Array = 0.0

    def validate_measurements(self, measurements: Array) -> None:
        """Raise ValueError if the noise model cannot have produced `measurements`, which include the background."""

    @property
    def is_uniform(self) -> bool:
        """Whether the loss has no per-measurement parameters, and so applies to any subset of the measurements."""
        return True

    def create_term(self, y: Array, known: np.ndarray | None) -> Function:
        """Return the loss as a function of the predicted measurements, restricted to the mask `known`."""
        if known is None:
            return SquaredL2(y=y)
        mask = Mask(known)
        return SquaredL2(y=mask(y)) @ mask

    def compute_variances(self, y: Array) -> Array:
        """Return the variances for which the loss is locally weighted least squares; proportional to the noise's."""
        return 1.0

    def get_scale(self, y: Array) -> float:
        """Return the ratio of the least-squares loss to this loss, for residuals of typical size."""
        variances = self.compute_variances(detach_array(y))
        return (variances if isinstance(variances, float) else float(variances.mean())) or 1.0

    def split_measurements(self, y: Array, known: np.ndarray | None, noise: float) -> tuple[Array, Array] | None:
        """Split `y` into a training and a validation measurement with independent noise, if the noise model allows."""
        return None


class PoissonLoss(Loss):
    """The negative log-likelihood of Poisson counts with mean Ax + background."""

    def validate_measurements(self, measurements: Array) -> None:
        if is_complex(measurements):
            raise ValueError("loss='poisson' takes real counts, but the measurements are complex")
        if (measurements < 0).any():
            raise ValueError(
                "loss='poisson' takes counts, but some measurements are negative; "
                "pass an offset as background= instead of subtracting it"
            )

    @property
    def is_uniform(self) -> bool:
        return np.ndim(self.background) == 0

    def create_term(self, y: Array, known: np.ndarray | None) -> Function:
        term = Poisson(self.compute_variances(y), background=self.background)
        return term if known is None else Poisson(term.y.value, background=self.background, weights=known)

    def compute_variances(self, y: Array) -> Array:
        return clip(y + self.background, lower=0.0)

    def split_measurements(self, y: Array, known: np.ndarray | None, noise: float) -> tuple[Array, Array]:
        """Assign each photon at random to one of the two parts (binomial thinning)."""
        counts = to_numpy(self.compute_variances(y)).astype(float)
        gain = _estimate_gain(counts.ravel() if known is None else counts[known], noise, get_epsilon(y))
        photon_counts = (counts / gain).round().astype(int)
        held_out = gain * np.random.default_rng(0).binomial(photon_counts, _HELD_OUT_PHOTON_FRACTION)
        training = (counts - held_out).clip(0) / (1 - _HELD_OUT_PHOTON_FRACTION)
        validation = held_out / _HELD_OUT_PHOTON_FRACTION
        return convert_like(training, y) - self.background, convert_like(validation, y) - self.background


def _estimate_gain(counts: np.ndarray, noise: float, epsilon: float) -> float:
    """Return the signal per photon, from the 1-D array `counts` with noise level `noise` and precision `epsilon`."""
    gain = max(noise**2 / (counts.mean() or 1.0), 1e-9 * counts.max() or 1.0)
    # One photon is at least one quantisation step, which is known more accurately than the noise level.
    differences = np.diff(np.unique(counts[:100_000]))
    rounding_error = 4 * epsilon * counts.max()
    quantisation_step = differences.min(where=differences > rounding_error, initial=np.inf)
    is_quantised = 3 * rounding_error < quantisation_step < np.inf
    return quantisation_step if is_quantised and gain < 2 * quantisation_step else gain


@dataclass(frozen=True)
class TransmissionLoss(Loss):
    """The negative log-likelihood of Poisson counts with mean photons·exp(−Ax − background), from line integrals."""

    photons: Array = 1.0

    @property
    def is_uniform(self) -> bool:
        return False

    def create_term(self, y: Array, known: np.ndarray | None) -> Function:
        mask = 1.0 if known is None else convert_like(known, y)
        return Transmission(y=y, weights=mask / self.compute_variances(y))

    def compute_variances(self, y: Array) -> Array:
        return get_namespace(y).exp(y + self.background) / convert_like(self.photons, y)


@dataclass(frozen=True)
class RobustLoss(Loss):
    """A loss for measurements with outliers, whose other errors have the standard deviation `noise`."""

    name: str = "cauchy"
    noise: float = 1.0

    def get_scale(self, y: Array) -> float:
        return 1.25 * self.noise if self.name == "l1" else 1.0

    def create_term(self, y: Array, known: np.ndarray | None) -> Function:
        if self.name == "l1":
            return L1(y=y, weights=known)
        if self.name == "huber":
            # The standard threshold, which has 95 % efficiency under Gaussian noise.
            return Huber(y=y, delta=1.345 * self.noise, weights=known)
        return create_robust_loss(self.name, self.noise, y, known)


_LOSSES: dict[str, Callable[[Array], Loss]] = {"gaussian": Loss, "poisson": PoissonLoss}
_LOSSES |= {name: partial(RobustLoss, name=name) for name in ("l1", "huber", *ROBUST_LOSSES)}


def create_named_loss(name: str, background: Array) -> Loss:
    if not isinstance(name, str) or name not in _LOSSES:
        raise ValueError(f"loss must be one of {', '.join(map(repr, _LOSSES))}, got {name!r}")
    return _LOSSES[name](background)
