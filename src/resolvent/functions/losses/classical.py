"""Convex losses other than least squares."""

from functools import cached_property, partial

import numpy as np

from resolvent.backend.arrays import Array, clip, get_epsilon, get_namespace, is_complex, is_tensor
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.jit import is_kernel_compatible, jit_kernel
from resolvent.backend.elementwise import (
    apply_blockwise,
    apply_elementwise_kernel,
    move_towards_clipped,
    subtract_clipped,
)
from resolvent.backend.scalars import get_newton_iterations, is_known_below
from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import dot, sum_entries
from resolvent.functions.function import Function, dot_with_constant, get_common_shape
from resolvent.functions.losses.data_fidelity import DataFidelity, as_weights
from resolvent.functions.thresholding import clip_modulus, safe_sqrt


def compute_x_log_y(x: Array, y: Array) -> Array:
    """Return x·ln y, with 0·ln 0 = 0."""
    with np.errstate(divide="ignore"):
        return x * get_namespace(y).log(y + (x == 0))


def sigmoid(x: Array) -> Array:
    """Return 1/(1 + exp(−x)) without overflow."""
    if is_tensor(x):
        return x.sigmoid()
    decay = np.exp(-abs(x))
    return np.maximum(decay, x > 0) / (1 + decay)


class Huber(DataFidelity):
    """Huber's loss Σ weights·h(x − y), where h(r) is |r|²/2 for |r| ≤ delta and delta·(|r| − delta/2) beyond.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        The positive residual at which the loss changes from quadratic to linear, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    P. J. Huber, "Robust estimation of a location parameter", Annals of Mathematical Statistics, 1964.

    Examples
    --------
    >>> Huber(delta=1.0)([0.5, 3.0])
    2.625
    """

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        delta: float = 1.0,
        *,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        super().__init__(data, y=y, weights=weights)
        self.delta = as_positive(delta, "delta")
        self.smoothness = float(self.weights.host.max())

    def _value(self, x: Array) -> float:
        residual = self._compute_residual(x)
        clipped = clip_modulus(residual, self.delta)
        gradient = self._apply_weights(clipped)
        return dot(gradient, residual) - dot(gradient, clipped) / 2

    def _shrink_residual(self, residual: Array, step: Array) -> Array:
        threshold = self.delta * (1 + step)
        fraction = step / (1 + step)
        if is_complex(residual):
            return residual - fraction * clip_modulus(residual, threshold)
        return subtract_clipped(residual, -threshold, threshold, fraction)

    def _grad(self, x: Array) -> Array:
        return self._apply_weights(clip_modulus(self._compute_residual(x), self.delta))

    def _curvature(self, x: Array) -> Array | None:
        if is_complex(x):
            return None
        return self.weights.to_match(x) * (1 + 0 * x) * (abs(self._compute_residual(x)) <= self.delta)

    def _evaluate_conjugate(self, v: Array) -> float:
        weights = self.weights.to_match(v)
        return dot(v, v / (2 * weights + (weights == 0)) + self.y.to_match(v))

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return clip_modulus(v, self.delta * self.weights.to_match(v))


class Pinball(DataFidelity):
    """The quantile loss Σ weights·max(q·(y − x), (1 − q)·(x − y)), for real x.

    The constant that minimises it is the quantile q of `y`.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    quantile : float, default 0.5
        The quantile q, in [0, 1].
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    R. Koenker and G. Bassett, "Regression quantiles", Econometrica 46(1), 1978.

    Examples
    --------
    >>> Pinball([1.0, 1.0], quantile=0.75)([0.0, 2.0])
    1.0
    """

    real_only = True

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        quantile: float = 0.5,
        *,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        super().__init__(data, y=y, weights=weights)
        if not 0 <= quantile <= 1:
            raise ValueError(f"quantile must lie in [0, 1], got {quantile}")
        self.quantile = float(quantile)

    def _evaluate_penalty(self, residual: Array) -> Array:
        return clip(residual, lower=0.0) - self.quantile * residual

    def _shrink_residual(self, residual: Array, step: Array) -> Array:
        return subtract_clipped(residual, -self.quantile * step, (1 - self.quantile) * step)

    def _evaluate_conjugate(self, v: Array) -> float:
        return dot_with_constant(v, self.y)

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        weights = self.weights.to_match(v)
        return clip(v, -self.quantile * weights, (1 - self.quantile) * weights)


def _compute_poisson_prox(mean: Array, step: Array, counts: Array) -> Array:
    """Return the positive root m of m² − (mean − step)·m − step·counts, in a form without cancellation."""
    half = (mean - step) / 2
    product = step * counts
    magnitude = abs(half)
    larger_root = magnitude + safe_sqrt(half * half + product)
    return half + magnitude + product / (larger_root + (larger_root == 0))


@jit_kernel
def _write_poisson_prox(start: int, stop: int, out: Array, means: Array, counts: Array, step: float) -> None:
    """Write `_compute_poisson_prox` of the entries from `start` to `stop` into `out`."""
    out, means, counts = out[start:stop], means[start:stop], counts[start:stop]
    scalar_type = out.dtype.type
    for i in range(out.size):
        half = (means[i] - scalar_type(step)) * scalar_type(0.5)
        product = scalar_type(step) * counts[i]
        larger_root = abs(half) + np.sqrt(half * half + product)
        out[i] = larger_root if not half < 0 else product / larger_root


class Poisson(Function):
    """The Poisson loss Σ weights·(m − y + y·ln(y/m)), for counts y with the mean m = gain·x + background ≥ 0.

    This is the negative log-likelihood up to a constant, and is zero at m = y.

    Parameters
    ----------
    y : float or array_like
        The non-negative counts, with the shape of `x`. They need not be integers.
    gain : float, default 1
        The positive number of counts per unit of `x`.
    background : float or array_like, default 0
        The expected counts at x = 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> Poisson([4.0]).prox([1.0])
    array([2.])
    """

    never_negative = True
    separable = True
    real_only = True

    def __init__(
        self,
        y: ScalarOrArray,
        gain: float = 1.0,
        background: ScalarOrArray = 0.0,
        *,
        weights: ScalarOrArray | None = None,
    ) -> None:
        self.y = Constant(y, "the counts")
        self.background = Constant(background, "background")
        if is_complex(self.y.value) or self.y.host.min() < 0:
            raise ValueError(
                f"Poisson counts must be real and at least 0, but the minimum of y is {self.y.host.min()}; "
                "pass an offset as background="
            )
        self.gain = as_positive(gain, "gain")
        self.weights = as_weights(weights)
        self.data = (self.y,)
        self.constants = (self.background, self.weights)
        self.shape = get_common_shape("Poisson's arrays", self.y.shape, self.background.shape, self.weights.shape)

    def _compute_mean(self, x: Array) -> Array:
        return x if self.gain == 1 and self.background.is_zero else self.gain * x + self.background.to_match(x)

    def nearest(self, x: Array) -> Array:
        return move_towards_clipped(x, lower=-self.background.to_match(x) / self.gain)

    def _value(self, x: Array) -> float:
        mean = clip(self._compute_mean(x), lower=0.0)
        y, weights = self.y.to_match(x), self.weights.to_match(x)
        return sum_entries(weights * (mean - y) - compute_x_log_y(weights * y, mean / (y + (y == 0))))

    def _grad(self, x: Array) -> Array:
        y = self.y.to_match(x)
        mean = self._compute_mean(x)
        # The denominator is 1 where y is zero, which avoids 0/0.
        return self.gain * self.weights.to_match(x) * (1 - y / (mean + (y == 0) * (1 - mean)))

    def _curvature(self, x: Array) -> Array:
        y = self.y.to_match(x)
        return self.gain**2 * self.weights.to_match(x) * y / (self._compute_mean(x) ** 2 + (y == 0))

    def _prox(self, x: Array, step: Array) -> Array:
        mean = self._compute_mean(x)
        step = step * self.gain**2 * self.weights.to_match(x)
        counts = self.y.to_match(x)
        if type(step) is float and is_kernel_compatible(mean, counts):
            mean = apply_elementwise_kernel(_write_poisson_prox, mean, counts.ravel(), step)
        else:
            mean = apply_blockwise(_compute_poisson_prox, mean, step, counts)
        return mean if self.gain == 1 and self.background.is_zero else (mean - self.background.to_match(x)) / self.gain

    def _evaluate_conjugate(self, v: Array) -> float:
        weights = self.weights.to_match(v)
        slack = clip(1 - v / (self.gain * weights + (weights == 0)), lower=0.0)
        return -sum_entries(
            compute_x_log_y(weights * self.y.to_match(v), slack) + v * self.background.to_match(v) / self.gain
        )

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return clip(v, upper=self.gain * self.weights.to_match(v))


class _MarginLoss(Function):
    """Base class of the losses Σ weights·φ(label·x), where the derivative of φ lies in [−1, 0]."""

    never_negative = True
    separable = True
    real_only = True

    def __init__(self, labels: ScalarOrArray, *, weights: ScalarOrArray | None = None) -> None:
        self.labels = Constant(labels, "labels")
        self.weights = as_weights(weights)
        if not (is_valid := np.isin(self.labels.host, (-1, 1))).all():
            raise ValueError(
                f"labels must be -1 or +1, got {self.labels.host[~is_valid][0]}; for labels 0 and 1 pass 2 * labels - 1"
            )
        self.constants = self.labels, self.weights
        self.shape = get_common_shape("the labels and weights", self.labels.shape, self.weights.shape)

    def _normalise_dual(self, v: Array) -> Array:
        """Return −φ′, clipped to [0, 1], at the point where the gradient is `v`."""
        weights = self.weights.to_match(v)
        return clip(-self.labels.to_match(v) * v / (weights + (weights == 0)), 0.0, 1.0)

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return -self.labels.to_match(v) * self.weights.to_match(v) * self._normalise_dual(v)


class Hinge(_MarginLoss):
    """The hinge loss Σ weights·max(0, 1 − labels·x) of support vector machines.

    Parameters
    ----------
    labels : array_like
        The class labels, each −1 or +1, with the shape of `x`.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    C. Cortes and V. Vapnik, "Support-vector networks", Machine Learning 20, 1995.

    Examples
    --------
    >>> Hinge([1, -1])([2.0, 0.5])
    1.5
    """

    def _value(self, x: Array) -> float:
        return sum_entries(self.weights.to_match(x) * clip(1 - self.labels.to_match(x) * x, lower=0.0))

    def _prox(self, x: Array, step: Array) -> Array:
        def increase_margin(x: Array, labels: Array, step: Array) -> Array:
            return x + labels * move_towards_clipped(1 - labels * x, 0.0, step)

        return apply_blockwise(increase_margin, x, self.labels.to_match(x), step * self.weights.to_match(x))

    def _evaluate_conjugate(self, v: Array) -> float:
        return dot_with_constant(v, self.labels)


class Logistic(_MarginLoss):
    """The logistic loss Σ weights·ln(1 + exp(−labels·x)).

    Parameters
    ----------
    labels : array_like
        The class labels, each −1 or +1, with the shape of `x`.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> Logistic([1, -1]).grad([0.0, 0.0])
    array([-0.5,  0.5])
    """

    @cached_property
    def smoothness(self) -> float:  # type: ignore[override]
        return float(self.weights.host.max()) / 4

    def _value(self, x: Array) -> float:
        xp = get_namespace(x)
        margin = self.labels.to_match(x) * x
        return sum_entries(self.weights.to_match(x) * (xp.log1p(xp.exp(-abs(margin))) + (abs(margin) - margin) / 2))

    def _grad(self, x: Array) -> Array:
        labels = self.labels.to_match(x)
        return -self.weights.to_match(x) * labels * sigmoid(-labels * x)

    def _curvature(self, x: Array) -> Array:
        decay = get_namespace(x).exp(-abs(x))
        return self.weights.to_match(x) * decay / (1 + decay) ** 2

    def _prox(self, x: Array, step: Array) -> Array:
        solve = partial(self._solve_prox_equation, get_newton_iterations(x, step, 4 * self.smoothness))
        return apply_blockwise(solve, x, self.labels.to_match(x), step * self.weights.to_match(x))

    def _solve_prox_equation(self, iterations: range, x: Array, labels: Array, step: Array) -> Array:
        """Solve margin = labels·x + step·sigmoid(−margin) by Newton's method, and return labels·margin."""
        input_margin = labels * x
        # The iteration is monotone from the point of the root's bracket that is nearest to the inflection at zero.
        margin = clip(0 * input_margin, input_margin, input_margin + step)
        for _ in iterations:
            probability = sigmoid(-margin)
            update = (input_margin + step * probability - margin) / (1 + step * probability * (1 - probability))
            margin = margin + update
            # The next update would be about the square of this one.
            if is_known_below(update, get_epsilon(x) ** 0.5):
                break
        return labels * margin

    def _evaluate_conjugate(self, v: Array) -> float:
        p = self._normalise_dual(v)
        return sum_entries(self.weights.to_match(v) * (compute_x_log_y(p, p) + compute_x_log_y(1 - p, 1 - p)))
