"""Mathematical constants, such as Lipschitz bounds, with their provenance. None represents an unknown constant."""

from collections.abc import Callable
from typing import Literal, NamedTuple

Provenance = Literal["proved", "declared", "estimated"]
"""How a property is known: proved by this package, declared by the user, or estimated numerically."""

_STRONGEST_FIRST: tuple[Provenance, ...] = ("proved", "declared", "estimated")


class Bound(NamedTuple):
    """A constant, such as a Lipschitz bound, together with how it is known.

    Parameters
    ----------
    value : float
        The constant.
    basis : {"proved", "declared", "estimated"}, default "proved"
        Whether the constant was proved by this package, declared by the user, or estimated numerically.

    Examples
    --------
    >>> import resolvent as rv
    >>> print(rv.Map(abs, lipschitz=1).lipschitz)
    1 (declared)
    """

    value: float
    basis: Provenance = "proved"

    def __str__(self) -> str:
        return f"{self.value:.4g} ({self.basis})"


def get_weakest_provenance(*provenances: Provenance) -> Provenance:
    return max(provenances, key=_STRONGEST_FIRST.index, default="proved")


def get_strongest_provenance(*provenances: Provenance) -> Provenance:
    return min(provenances, key=_STRONGEST_FIRST.index)


def derive_bound(formula: Callable[..., float], *premises: Bound | None) -> Bound | None:
    """Apply `formula` to the values of `premises`. The result has their weakest provenance, or is None if any is."""
    known = [premise for premise in premises if premise is not None]
    if len(known) < len(premises):
        return None
    value = formula(*(premise.value for premise in known))
    return Bound(value, get_weakest_provenance(*(premise.basis for premise in known)))


def sum_bounds(*premises: Bound | None) -> Bound | None:
    return derive_bound(lambda *values: sum(values), *premises)


def select_tightest_bound(*candidates: Bound | None) -> Bound | None:
    """Return the smallest known upper bound. Ties go to the strongest provenance."""
    known = [bound for bound in candidates if bound is not None]
    return min(known, key=lambda bound: (bound.value, _STRONGEST_FIRST.index(bound.basis)), default=None)


def declare_bound(value: float | Bound | None) -> Bound | None:
    """Convert a user's number to a declared bound. A `Bound` or None is returned unchanged."""
    return value if value is None or isinstance(value, Bound) else Bound(float(value), "declared")


def get_provenance(owner: object) -> Provenance:
    """Return the provenance of the properties that `owner` states: proved for this package's classes, else declared."""
    return "proved" if type(owner).__module__.startswith("resolvent.") else "declared"
