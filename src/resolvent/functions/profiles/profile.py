"""User-defined profiles, their algebra, and the test of admissibility."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, get_namespace
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.bounds import Provenance, get_weakest_provenance
from resolvent.functions.profiles.hull import shrink_by_hulls

# The magnitudes at which admissibility is tested, in units of the profile's scale.
_TEST_GRID = np.geomspace(1e-4, 1e4, 4001)


class Profile:
    """A scalar penalty s(w) of magnitudes w ≥ 0, with s(0) = 0, for `Admissible` and `TV`.

    Profiles combine as ``s + t``, ``c * s``, ``s @ t`` (composition), `s.minimum(t)` and `s.maximum(t)`.

    Parameters
    ----------
    value : callable
        The function s, applied to each entry of an array.
    slope : callable, optional
        The derivative s′, likewise. Default: central differences of `value`.
    weak_convexity : float, default inf
        A ρ ≥ 0 for which s(w) + ρw²/2 is convex.
    scale : float, default 1
        The characteristic magnitude of s, in the units of w. Numerical tests and differences are relative to it.

    Examples
    --------
    >>> (Profile(np.arctan) + 2 * Profile(np.sqrt)).violation is None
    True
    """

    basis: Provenance = "declared"
    """The provenance of `weak_convexity` and `smoothness`."""
    smoothness: float | None = None
    """A Lipschitz constant of the derivative of s(|·|), if it has one."""

    def __init__(
        self,
        value: Callable[[Array], Array],
        slope: Callable[[Array], Array] | None = None,
        *,
        weak_convexity: float = math.inf,
        scale: float = 1.0,
    ) -> None:
        self._value = value
        self._slope = slope
        self.scale = as_positive(scale, "scale")
        if weak_convexity != math.inf:
            weak_convexity = as_positive(weak_convexity, "weak_convexity", or_zero=True)
        self.weak_convexity = weak_convexity

    def __call__(self, w: Array) -> Array:
        """Evaluate s at each entry of the array `w` of non-negative magnitudes."""
        return self._value(w)

    def slope(self, w: Array) -> Array:
        """Evaluate the first derivative.

        Parameters
        ----------
        w : ndarray
            Non-negative magnitudes.

        Returns
        -------
        ndarray
            The values s′(w).
        """
        return self._slope(w) if self._slope else self._estimate_derivative(self, w)

    def curvature(self, w: Array) -> Array:
        """Evaluate the second derivative.

        Parameters
        ----------
        w : ndarray
            Non-negative magnitudes.

        Returns
        -------
        ndarray
            The values s″(w).
        """
        return self._estimate_derivative(self.slope, w)

    def _estimate_derivative(self, function: Callable[[Array], Array], w: Array) -> Array:
        """Differentiate `function` by central differences with a relative step, just right of zero for w = 0."""
        w = w + 1e-9 * self.scale * (w == 0)
        return (function(w * (1 + 1e-5)) - function(w * (1 - 1e-5))) / (2e-5 * w)

    def shrink(self, groups: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Apply the prox of Σ step·s(‖group‖₂).

        Parameters
        ----------
        groups : ndarray
            A real array of shape (group size, group count).
        steps : ndarray
            The step sizes, of shape (1,) or (group count,).

        Returns
        -------
        ndarray
            The global minimiser, with the shape and dtype of `groups`.
        """
        norms = np.linalg.norm(groups.astype(float), axis=0)
        shrunk = shrink_by_hulls(self, self.slope, norms, np.broadcast_to(steps, norms.shape))
        return (groups * (shrunk / (norms + (norms == 0)))).astype(groups.dtype)

    @cached_property
    def has_kink(self) -> bool:
        """Whether s′(0) > 0, so that the prox produces exact zeros."""
        near, nearer = self(self.scale * np.array([1e-4, 1e-6]))
        return bool(nearer > 0.005 * near)

    @cached_property
    def violation(self) -> str | None:
        """The first condition of admissibility that fails on a grid around `scale`, or None if all hold."""
        w = self.scale * _TEST_GRID
        values = np.asarray(self(w), float)
        if (
            values.shape != w.shape
            or not np.isfinite(values).all()
            or not abs(self(np.zeros(1))[0]) <= 1e-12 * abs(values).max()
        ):
            return "s(0) is not 0, or s is not finite at every magnitude"
        increments = np.diff(values, prepend=0.0)
        if len(stalls := np.flatnonzero(increments <= 0)):
            # A profile that saturates smoothly stops increasing only after its increments fall to rounding error.
            index = stalls[0]
            maximum = values.max()
            has_saturated = index > 1 and increments[index - 2] < 1e-13 * maximum
            if not (has_saturated and values[index:].min() > maximum * (1 - 1e-13)):
                return f"s does not rise at w = {w[index]:.3g}"
        ratios = values / w**2
        increases = np.flatnonzero(np.diff(ratios) > 1e-9 * ratios[1:] + 1e-15 * values[len(w) // 2] / w[1:] ** 2)
        return f"s(w)/w² rises at w = {w[increases[0]]:.3g}" if len(increases) else None

    def _create_combination(
        self, other: "Profile", value: Callable, slope: Callable, weak_convexity: float
    ) -> "Profile":
        """Create a profile whose scale and provenance derive from those of `self` and `other`."""
        combined = Profile(value, slope, weak_convexity=weak_convexity, scale=math.sqrt(self.scale * other.scale))
        combined.basis = get_weakest_provenance(self.basis, other.basis)
        return combined

    def __add__(self, other: "Profile") -> "Profile":
        if not isinstance(other, Profile):
            return NotImplemented
        rho = self.weak_convexity + other.weak_convexity
        total = self._create_combination(
            other, lambda w: self(w) + other(w), lambda w: self.slope(w) + other.slope(w), rho
        )
        total.smoothness = self.smoothness and other.smoothness and self.smoothness + other.smoothness
        return total

    def __rmul__(self, weight: float) -> "Profile":
        c = as_positive(weight, "the weight of a profile")
        scaled = self._create_combination(
            self, lambda w: c * self(w), lambda w: c * self.slope(w), c * self.weak_convexity
        )
        scaled.smoothness = self.smoothness and c * self.smoothness
        return scaled

    def _create_extremum(self, other: "Profile", sign: int, weak_convexity: float) -> "Profile":
        """Create the pointwise maximum (`sign` 1) or minimum (`sign` −1) of two profiles."""

        def select_branch(w: Array, first: Array, second: Array) -> Array:
            # Both profiles vanish at zero, so they are compared just to the right of it.
            probe = w + 1e-9 * self.scale * (w == 0)
            return get_namespace(w).where(sign * self(probe) >= sign * other(probe), first, second)

        return self._create_combination(
            other,
            lambda w: select_branch(w, self(w), other(w)),
            lambda w: select_branch(w, self.slope(w), other.slope(w)),
            weak_convexity,
        )

    def maximum(self, other: "Profile") -> "Profile":
        """Return the pointwise maximum of two profiles.

        Parameters
        ----------
        other : Profile
            The second profile.

        Returns
        -------
        Profile
            The maximum, whose weak convexity is the larger of the two.
        """
        return self._create_extremum(other, 1, max(self.weak_convexity, other.weak_convexity))

    def minimum(self, other: "Profile") -> "Profile":
        """Return the pointwise minimum of two profiles.

        Parameters
        ----------
        other : Profile
            The second profile.

        Returns
        -------
        Profile
            The minimum. Its weak convexity is infinite, because it has a concave kink where the two cross.
        """
        return self._create_extremum(other, -1, math.inf)

    def __matmul__(self, inner: "Profile") -> "Profile":
        """Return w ↦ self(inner(w)), or raise `ValueError` if that is not admissible."""
        composed = self._create_combination(
            inner, lambda w: self(inner(w)), lambda w: self.slope(inner(w)) * inner.slope(w), math.inf
        )
        composed.scale = inner.scale
        if composed.violation:
            raise ValueError(f"this composition is not admissible: {composed.violation}")
        return composed
