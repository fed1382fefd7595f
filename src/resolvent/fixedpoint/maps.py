"""Maps with Lipschitz, averagedness and cocoercivity constants, and their calculus."""

import math
import numbers
from collections.abc import Callable, Sequence

from resolvent.backend.arrays import Array
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.bounds import Bound, declare_bound, derive_bound, select_tightest_bound, sum_bounds


def _filter_bound(condition: Callable[[float], bool], bound: Bound | None) -> Bound | None:
    return bound if bound is not None and condition(bound.value) else None


class Map:
    """A map T on arrays, together with its known Lipschitz, averagedness and cocoercivity constants.

    A constant given as a number counts as declared, and is not verified; see `rv.testing.check_map`. Every constant
    implies the others where it can. The combinations ``S @ T``, ``S + T`` and ``c * T``, and the methods of this class,
    derive the constants of their result.

    Parameters
    ----------
    fn : callable
        The map. It takes an array and returns an array.
    averaged : float, optional
        α in (0, 1] such that I + (T − I)/α is nonexpansive. α = 1/2 means that T is firmly nonexpansive.
    lipschitz : float, optional
        L such that ‖Tx − Ty‖ ≤ L‖x − y‖.
    cocoercive : float, optional
        β > 0 such that βT is firmly nonexpansive.
    monotone : bool, optional
        True if ⟨Tx − Ty, x − y⟩ ≥ 0.
    metric : callable, optional
        Positive definite linear map V, if the constants hold in the norm √⟨x, V(x)⟩ and not in the Euclidean norm.
        Such constants are discarded when the map is combined with another map.

    Attributes
    ----------
    averaged, lipschitz, cocoercive, monotone : Bound or None
        The given or derived constant, as `value` with its provenance `basis`. None if it is not known.

    References
    ----------
    H. H. Bauschke and P. L. Combettes, "Convex Analysis and Monotone Operator Theory in Hilbert Spaces", second
    edition, Springer, 2017.

    Examples
    --------
    >>> import numpy as np
    >>> import resolvent as rv
    >>> T = rv.Map(np.tanh, averaged=0.5)
    >>> print((T @ T).averaged)
    0.6667 (declared)
    """

    __array_ufunc__ = None

    def __init__(
        self,
        fn: Callable[[Array], Array],
        *,
        averaged: float | Bound | None = None,
        lipschitz: float | Bound | None = None,
        cocoercive: float | Bound | None = None,
        monotone: bool | Bound | None = None,
        metric: Callable[[Array], Array] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
        alpha = declare_bound(averaged)
        bound = declare_bound(lipschitz)
        beta = declare_bound(cocoercive)
        if alpha and not 0 < alpha.value <= 1:
            raise ValueError(f"averaged must lie in (0, 1], not {alpha.value:g}")
        if bound:
            as_positive(bound.value, "lipschitz", or_zero=True)
        if beta and not beta.value > 0:
            raise ValueError(f"cocoercive must be above 0, not {beta.value:g}")
        self._fn = fn
        self.metric = metric
        self.lipschitz = select_tightest_bound(
            bound, derive_bound(lambda b: 1 / b, beta), derive_bound(lambda _: 1.0, alpha)
        )
        self.averaged = select_tightest_bound(
            alpha,
            derive_bound(lambda rho: (1 + rho) / 2, _filter_bound(lambda rho: rho <= 1, self.lipschitz)),
            derive_bound(lambda _: 0.5, _filter_bound(lambda b: b >= 1, beta)),
        )
        self.cocoercive = beta or derive_bound(lambda _: 1.0, _filter_bound(lambda a: a <= 0.5, self.averaged))
        # The modulus of monotonicity; only its sign is used.
        self.monotone = Bound(0.0, "declared") if monotone is True else monotone or None
        self.monotone = self.monotone or derive_bound(lambda _: 0.0, self.cocoercive)

    def __call__(self, x: Array) -> Array:
        return self._fn(x)

    def _to_euclidean(self) -> "Map":
        """Return the map with only those constants that hold in the Euclidean norm."""
        return self if self.metric is None else Map(self._fn)

    def __repr__(self) -> str:
        names = ("lipschitz", "averaged", "cocoercive")
        return f"Map({', '.join(f'{name}={getattr(self, name)}' for name in names if getattr(self, name))})"

    def __matmul__(self, inner: "Map") -> "Map":
        if not isinstance(inner, Map):
            return NotImplemented
        if self.metric or inner.metric:
            return self._to_euclidean() @ inner._to_euclidean()
        return Map(
            lambda x: self(inner(x)),
            lipschitz=derive_bound(lambda a, b: a * b, self.lipschitz, inner.lipschitz),
            averaged=derive_bound(compose_averagedness, self.averaged, inner.averaged),
        )

    def __add__(self, other: "Map") -> "Map":
        if not isinstance(other, Map):
            return NotImplemented
        if self.metric or other.metric:
            return self._to_euclidean() + other._to_euclidean()
        return Map(
            lambda x: self(x) + other(x),
            lipschitz=sum_bounds(self.lipschitz, other.lipschitz),
            cocoercive=derive_bound(_compute_sum_cocoercivity, self.cocoercive, other.cocoercive),
            monotone=sum_bounds(self.monotone, other.monotone),
        )

    def __rmul__(self, c: float) -> "Map":
        if not isinstance(c, numbers.Real):
            return NotImplemented
        return Map(
            lambda x: c * self(x),
            lipschitz=derive_bound(lambda bound: abs(c) * bound, self.lipschitz),
            cocoercive=derive_bound(lambda beta: beta / c, self.cocoercive) if c > 0 else None,
            monotone=derive_bound(lambda modulus: c * modulus, self.monotone) if c > 0 else None,
            metric=self.metric,
        )

    def relaxed(self, factor: float) -> "Map":
        """Return the relaxed map I + factor·(T − I).

        Parameters
        ----------
        factor : float
            Positive relaxation factor. A factor of 2 gives the reflection 2T − I.

        Returns
        -------
        Map
            The relaxed map. It is (factor·α)-averaged if T is α-averaged and that product is at most 1.
        """
        factor = as_positive(factor, "the relaxation")
        return Map(
            lambda x: x + factor * (self(x) - x),
            lipschitz=derive_bound(lambda bound: abs(1 - factor) + factor * bound, self.lipschitz),
            averaged=_filter_bound(lambda a: a <= 1, derive_bound(lambda alpha: factor * alpha, self.averaged)),
            metric=self.metric,
        )

    def forward_step(self, step: float) -> "Map":
        """Return the forward step I − step·T.

        Parameters
        ----------
        step : float
            Positive step size.

        Returns
        -------
        Map
            The forward step. It is averaged if T is β-cocoercive and step < 2β.
        """
        step = as_positive(step, "the step")
        alpha = derive_bound(lambda beta: step / (2 * beta), self.cocoercive)
        return Map(
            lambda x: x - step * self(x),
            lipschitz=derive_bound(lambda bound: 1 + step * bound, self.lipschitz),
            averaged=_filter_bound(lambda a: 0 < a <= 1, alpha),
            metric=self.metric,
        )

    @staticmethod
    def mean(maps: Sequence["Map"], weights: Sequence[float] | None = None) -> "Map":
        """Return the convex combination of `maps`.

        Parameters
        ----------
        maps : sequence of Map
            The maps to average.
        weights : sequence of float, optional
            One positive weight per map. They are normalised to sum 1. Default: equal weights.

        Returns
        -------
        Map
            The weighted mean. Its Lipschitz and averagedness constants are the weighted means of those of `maps`.
        """
        weights = [as_positive(weight, "a weight") for weight in ([1] * len(maps) if weights is None else weights)]
        if not maps or len(weights) != len(maps):
            raise ValueError(f"maps must be non-empty with one weight per map, got {len(maps)} and {len(weights)}")
        weight_sum = sum(weights)
        maps = [T._to_euclidean() for T in maps]

        def compute_mean(*values: Array) -> Array:
            return sum(weight * value for weight, value in zip(weights, values)) / weight_sum

        return Map(
            lambda x: compute_mean(*(T(x) for T in maps)),
            lipschitz=derive_bound(compute_mean, *(T.lipschitz for T in maps)),
            averaged=derive_bound(lambda *alphas: min(compute_mean(*alphas), 1), *(T.averaged for T in maps)),
        )


def compose_averagedness(first: float, second: float) -> float:
    """Return the averagedness constant of the composition of a `first`-averaged and a `second`-averaged map."""
    if max(first, second) == 1:
        return 1.0
    return min((first + second - 2 * first * second) / (1 - first * second), 1.0)


def _compute_sum_cocoercivity(first: float, second: float) -> float:
    return math.inf if min(first, second) == math.inf else 1 / (1 / first + 1 / second)
