"""The built-in robust losses and invex penalties."""

import math

from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.validation import as_positive, as_scale
from resolvent.functions.profiles import formulas
from resolvent.functions.profiles.builtin import BuiltinProfile, FormulaSpec
from resolvent.functions.profiles.profiled import Profiled


class _ScaledPenalty(Profiled):
    """Base class of the functions Σ weights·height·s(|x − y|/(width·delta)), where `_spec` describes s."""

    _spec: FormulaSpec
    _width = 1.0
    _height = 1.0

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        delta: float = 1.0,
        *,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        self.delta = as_positive(delta, "delta")
        super().__init__(BuiltinProfile(self._spec, self._width * self.delta, self._height), data, y, weights)


class LogSum(_ScaledPenalty):
    """The log-sum penalty Σ weights·ln(1 + t), with t = |x − y|/delta.

    It is non-convex, and its prox produces exact zeros.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    E. J. Candès, M. B. Wakin and S. P. Boyd, "Enhancing sparsity by reweighted l1 minimization", Journal of Fourier
    Analysis and Applications, 2008.

    Examples
    --------
    >>> LogSum().prox([7.0], 12.0)
    array([5.])
    """

    _spec = FormulaSpec(formulas.LOG, rho=1.0)


class Fractional(_ScaledPenalty):
    """The bounded penalty Σ weights·t/(2 + 2t), with t = |x − y|/delta.

    It is non-convex, and its prox produces exact zeros.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> Fractional()([1.0])
    0.25
    """

    _spec = FormulaSpec(formulas.FRACTION, rho=1.0)


class LogFractional(_ScaledPenalty):
    """The penalty Σ weights·(ln(1 + t) − t/(2 + 2t)), with t = |x − y|/delta.

    It is non-convex, and its prox produces exact zeros.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> round(LogFractional()([1.0]), 4)
    0.4431
    """

    _spec = FormulaSpec(formulas.LOG_FRACTION, rho=4 / 27, inflection=0.5)


class SquaredFractional(_ScaledPenalty):
    """The bounded loss Σ weights·t²/(1 + t²), with t = |x − y|/delta.

    It is smooth and non-convex.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> SquaredFractional()([1.0])
    0.5
    """

    _spec = FormulaSpec(formulas.SQUARED_FRACTION, rho=0.5, inflection=1.0, smoothness=2.0)


class SquaredLogFractional(_ScaledPenalty):
    """The loss Σ weights·(ln(1 + t²) − t²/(2 + 2t²)), with t = |x − y|/delta.

    It is smooth and non-convex.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> round(SquaredLogFractional()([1.0]), 4)
    0.4431
    """

    _spec = FormulaSpec(formulas.SQUARED_LOG_FRACTION, rho=17 / 108, inflection=math.sqrt(5), smoothness=1.0)


class Cauchy(_ScaledPenalty):
    """The Cauchy (Lorentzian) loss Σ weights·ln(1 + t²), with t = |x − y|/delta.

    It is smooth and non-convex.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> Cauchy().grad([1.0, 3.0])
    array([1. , 0.6])
    """

    _spec = FormulaSpec(formulas.CAUCHY, rho=0.25, inflection=math.sqrt(3), smoothness=2.0)


class GemanMcClure(_ScaledPenalty):
    """The bounded Geman-McClure loss Σ weights·2t²/(t² + 4), with t = |x − y|/delta.

    It is smooth and non-convex.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> GemanMcClure()([2.0])
    1.0
    """

    _spec = SquaredFractional._spec
    _width = 2.0
    _height = 2.0


class Welsch(_ScaledPenalty):
    """The bounded Welsch loss Σ weights·(1 − exp(−t²/2)), with t = |x − y|/delta.

    It is smooth and non-convex.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> round(Welsch()([1.0]), 4)
    0.3935
    """

    _spec = FormulaSpec(formulas.WELSCH, rho=2 * math.exp(-1.5), inflection=math.sqrt(3), smoothness=1.0)


class Barron(_ScaledPenalty):
    """Barron's general robust loss Σ weights·(b/a)·((t²/b + 1)^(a/2) − 1), with t = |x − y|/delta.

    Here a = `alpha` and b = |a − 2|. At a = 2, 0 and −∞ the loss is the limit of this formula: least squares, a
    Cauchy loss and the Welsch loss.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    alpha : float, default 0.5
        The shape a, at most 2. The loss is convex for a ≥ 1, and lower values reduce the influence of outliers.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    J. T. Barron, "A general and adaptive robust loss function", CVPR, 2019.

    Examples
    --------
    >>> round(Barron(alpha=1)([0.75]), 4)
    0.25
    """

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        delta: float = 1.0,
        *,
        alpha: float = 0.5,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        if not alpha <= 2:
            raise ValueError(f"alpha must be at most 2 for the loss to be admissible, got {alpha}")
        a = float(alpha)
        b = 2.0 - alpha or 1.0
        if a == 0:
            self._spec = Cauchy._spec
            self._width = math.sqrt(2)
        elif a == -math.inf:
            self._spec = Welsch._spec
        else:
            rho = 2 * ((4 - a) / (1 - a)) ** (a / 2 - 2) if a < 1 else 0.0
            inflection = math.sqrt(3 * b / (1 - a)) if a < 1 else math.inf
            self._spec = FormulaSpec(formulas.BARRON, rho, inflection, a, b, smoothness=1.0)
        super().__init__(data, delta, y=y, weights=weights)


def _validate_exponent(p: float) -> float:
    if not 0 < p <= 1:
        raise ValueError(f"p must be above 0 and at most 1, got {p}")
    return float(p)


class Lp(_ScaledPenalty):
    """The lp penalty Σ weights·((t + epsilon)^p − epsilon^p), with t = |x − y|/delta.

    It is non-convex for p < 1, and its prox produces exact zeros.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    p : float, default 0.5
        The exponent, in (0, 1].
    epsilon : float, default 0
        A non-negative offset, in units of `delta`. A positive value makes the weak convexity finite.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> Lp(p=0.5)([4.0, -9.0])
    5.0
    """

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        p: float = 0.5,
        *,
        epsilon: float = 0.0,
        delta: float = 1.0,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        p = _validate_exponent(p)
        epsilon = as_positive(epsilon, "epsilon", or_zero=True)
        rho = 0.0 if p == 1 else p * (1 - p) * epsilon ** (p - 2) if epsilon else math.inf
        self._spec = FormulaSpec(formulas.POWER, rho, a=p, b=epsilon)
        super().__init__(data, delta, y=y, weights=weights)


class LogPower(_ScaledPenalty):
    """The penalty Σ weights·(ln(1 + (t + epsilon)^p) − ln(1 + epsilon^p)), with t = |x − y|/delta.

    It is non-convex, and its prox produces exact zeros.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    p : float, default 0.5
        The exponent, in (0, 1].
    epsilon : float, default 0.1
        A positive offset, in units of `delta`.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> round(LogPower(p=0.5, epsilon=1.0)([8.0]), 4)
    0.6931
    """

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        p: float = 0.5,
        *,
        epsilon: float = 0.1,
        delta: float = 1.0,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        p = _validate_exponent(p)
        epsilon = as_positive(epsilon, "epsilon")
        rho = p * epsilon ** (p - 2) * (1 - p + epsilon**p) / (1 + epsilon**p) ** 2
        self._spec = FormulaSpec(formulas.LOG_POWER, rho, a=p, b=epsilon)
        super().__init__(data, delta, y=y, weights=weights)


class LLp(_ScaledPenalty):
    """The penalty Σ weights·ln(1 + beta·t^p)/beta, with t = |x − y|/delta.

    It is non-convex, and its prox produces exact zeros.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    p : float, default 0.85
        The exponent, in (0, 1].
    beta : float, default 1
        The positive strength of the logarithm. The penalty tends to t^p as `beta` tends to 0.
    delta : float, default 1
        Positive scale of the residuals, in the units of `x`.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Examples
    --------
    >>> round(LLp()([1.0]), 4)
    0.6931
    """

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        p: float = 0.85,
        *,
        beta: float = 1.0,
        delta: float = 1.0,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        p = _validate_exponent(p)
        beta = as_positive(beta, "beta")
        self._spec = FormulaSpec(formulas.LOG_OF_POWER, math.inf, a=p, b=beta) if p < 1 else LogSum._spec
        self._width = self._height = 1.0 if p < 1 else 1 / beta
        super().__init__(data, delta, y=y, weights=weights)


class _FoldedConcavePenalty(_ScaledPenalty):
    """Base class of `MCP` and `SCAD`, whose slope falls linearly to zero at gamma·threshold."""

    _kind: int
    _linear_width: float
    """The magnitude up to which the slope is constant, in units of `threshold`."""

    def _configure_formula(self, threshold: float, gamma: float) -> None:
        b = self._linear_width
        if not b < gamma < math.inf:
            raise ValueError(f"gamma must be finite and above {b:g}, got {gamma}")
        self._spec = FormulaSpec(self._kind, rho=1 / (gamma - b), inflection=b * (1 + gamma) / 2, a=float(gamma), b=b)
        self._height = as_scale(threshold, "threshold") ** 2


class MCP(_FoldedConcavePenalty):
    """The minimax concave penalty, summed over the entries of |x − y| with `weights`.

    Its slope falls linearly from `threshold` at zero to 0 at gamma·threshold, so larger values are not shrunk.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    threshold : float, default 1
        The positive slope at zero, in the units of `x`.
    gamma : float, default 3
        The multiple of `threshold` from which the penalty is constant. It must be finite and above 0.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    C.-H. Zhang, "Nearly unbiased variable selection under minimax concave penalty", Annals of Statistics, 2010.

    Examples
    --------
    >>> MCP().prox([0.5, 5.0])
    array([0., 5.])
    """

    _kind = formulas.MCP
    _linear_width = 0.0

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        *,
        threshold: float = 1.0,
        gamma: float = 3.0,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        self._configure_formula(threshold, gamma)
        super().__init__(data, threshold, y=y, weights=weights)


class SCAD(_FoldedConcavePenalty):
    """The smoothly clipped absolute deviation penalty, summed over the entries of |x − y| with `weights`.

    Its slope is `threshold` up to the magnitude `threshold`, then falls linearly to 0 at gamma·threshold.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    threshold : float, default 1
        The positive slope at zero, in the units of `x`.
    gamma : float, default 3.7
        The multiple of `threshold` from which the penalty is constant. It must be finite and above 1.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    J. Fan and R. Li, "Variable selection via nonconcave penalized likelihood and its oracle properties", Journal of
    the American Statistical Association, 2001.

    Examples
    --------
    >>> SCAD().prox([0.5, 5.0])
    array([0., 5.])
    """

    _kind = formulas.SCAD
    _linear_width = 1.0

    def __init__(
        self,
        data: ArrayLike | None = None,
        /,
        *,
        threshold: float = 1.0,
        gamma: float = 3.7,
        y: ScalarOrArray | None = None,
        weights: ScalarOrArray | None = None,
    ) -> None:
        self._configure_formula(threshold, gamma)
        super().__init__(data, threshold, y=y, weights=weights)
