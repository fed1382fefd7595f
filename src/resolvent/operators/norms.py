"""Iterative estimates and bounds of operator norms."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from resolvent.backend.arrays import Array, cast, clip, convert_like, sample_normal_like, zeros
from resolvent.backend.fft.bases import SpectralBasis
from resolvent.backend.vectors import add_scaled, dot, norm
from resolvent.fixedpoint.bounds import Bound

if TYPE_CHECKING:
    from resolvent.operators.linear import LinearOperator

_MAX_STEPS = 50
# Lanczos iteration approaches the norm from below. After _MAX_STEPS steps, the deficit is well within this factor.
_NORM_MARGIN = 1.01
# An analytic bound is preferred to the estimate if it exceeds the estimate by at most this factor.
_MAX_ANALYTIC_RATIO = 1.02
# An envelope is only a preconditioner, so a wide margin costs less than many Lanczos steps.
_ENVELOPE_STEPS = 10
_ENVELOPE_MARGIN = 1.1


def iterate_lanczos(
    apply_symmetric: Callable[[Array], Array], start: Array
) -> Iterator[tuple[list[float], list[float]]]:
    """Run Lanczos iteration on a self-adjoint map, and yield the tridiagonal matrix after each step.

    The two yielded lists, the diagonal and the off-diagonal, have the same length and grow in place. The last
    off-diagonal entry is the norm of the residual.
    """
    current = start / norm(start)
    previous = start
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    while not off_diagonal or off_diagonal[-1]:
        product = apply_symmetric(current)
        diagonal.append(dot(current, product))
        product = add_scaled(
            1, add_scaled(1, product, -diagonal[-1], current), -sum(off_diagonal[-1:]), previous, reuse=True
        )
        off_diagonal.append(norm(product))
        yield diagonal, off_diagonal
        current, previous = product / (off_diagonal[-1] or 1.0), current


def compute_max_ritz_value(diagonal: list[float], off_diagonal: list[float]) -> float:
    """Return the largest eigenvalue of a tridiagonal matrix from `iterate_lanczos`, or 0 if it is negative."""
    return max(float(np.linalg.eigvalsh(np.diag(diagonal) + np.diag(off_diagonal[:-1], -1))[-1]), 0.0)


def estimate_envelope_scale(
    operator: "LinearOperator", basis: SpectralBasis, envelope: np.ndarray, like: Array
) -> Bound:
    """Estimate, with a margin, the smallest c for which the filter ``c * envelope`` majorises ``L* L``."""
    inverse_root = convert_like(envelope**-0.5, like)

    def apply_whitening(x: Array) -> Array:
        return basis.inverse(basis.forward(x) * inverse_root)

    steps = iterate_lanczos(
        lambda x: apply_whitening(operator.normal(apply_whitening(x))), sample_normal_like(operator.input_shape, like)
    )
    *_, (diagonal, off_diagonal) = islice(steps, _ENVELOPE_STEPS)
    return Bound(_ENVELOPE_MARGIN * compute_max_ritz_value(diagonal, off_diagonal) or 1.0, "estimated")


def bound_norm(operator: "LinearOperator", like: Array) -> Bound:
    """Return the operator's analytic norm bound if it is tight, or else a seeded Lanczos estimate with a margin."""
    analytic_bound = operator.get_analytic_norm_bound()
    steps = iterate_lanczos(operator.normal, sample_normal_like(operator.input_shape, like))
    for diagonal, off_diagonal in islice(steps, _MAX_STEPS):
        if not math.isfinite(diagonal[-1]):
            raise ValueError(f"{operator!r} returns NaN or infinity on finite input")
        estimate = math.sqrt(compute_max_ritz_value(diagonal, off_diagonal))
        if analytic_bound and analytic_bound.value <= _MAX_ANALYTIC_RATIO * estimate:
            return analytic_bound
        if off_diagonal[-1] <= 1e-7 * estimate**2:
            break
    return Bound(_NORM_MARGIN * estimate, "estimated")


def bound_nonnegative_norm(operator: "LinearOperator", like: Array = None) -> Bound:
    """Return a proved bound on the norm of an operator without negative matrix entries.

    By the Collatz-Wielandt formula, ``‖L‖² <= max((L* L v) / v)`` for any v > 0. Power iteration on v tightens it.
    """
    v = 1 + zeros(operator.input_shape, np.zeros(1) if like is None else cast(like, double=True, complex_=False))
    for _ in range(_MAX_STEPS):
        product = operator.normal(v)
        upper = float((product / v).max())
        if upper <= _NORM_MARGIN**2 * dot(v, product) / dot(v, v):
            break
        v = clip(product / product.max(), lower=1e-30)
    return Bound(math.sqrt(upper) * (1 + 1e-12))
