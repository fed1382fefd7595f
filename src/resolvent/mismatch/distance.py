"""A computable bound on the distance from any point to the true minimiser.

If r is an ε-subgradient at p of an objective with strong convexity m, then ‖p − x̂‖ ≤ ‖r‖/m + √(ε/m). At a fixed point
of the mismatched iteration, r is (H* − K)(Hp − z). The remainder of r is the iteration error.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from resolvent.backend.arrays import Array, cast, detach_array
from resolvent.backend.vectors import dot, norm
from resolvent.functions.calculus.sums import Sum
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.functions.prox_solvers.dual_iteration import find_strongly_convex_splitting
from resolvent.functions.prox_solvers.iterative_prox import solve_prox
from resolvent.functions.prox_solvers.splitting import Splitting, as_function, sum_adjoints


class Distance(NamedTuple):
    """A bound on the distance to the minimiser, as the sum of two parts."""

    bias: float
    """The part of the bound that is due to the mismatch."""
    iteration: float
    """The part that is due to stopping the iteration early."""


def compute_duals(splitting: Splitting, point: Array, step: float) -> tuple[Splitting, Sequence[Array]]:
    """Return a splitting and dual variables for a method that has none, from the prox of all nonsmooth terms."""
    nonsmooth = Sum([*filter(None, [splitting.simple]), *map(as_function, splitting.composite)])
    strongly_convex = find_strongly_convex_splitting((SquaredL2(y=point) + nonsmooth).terms(tuple(point.shape)), point)
    assert strongly_convex is not None
    duals = solve_prox(nonsmooth, point, step, 1e-12, 2000).state.arrays
    return Splitting(splitting.smooth, strongly_convex.simple, strongly_convex.composite), duals


def bound_distance_to_minimiser(
    x: Array,
    splitting: Splitting,
    duals: Sequence[Array],
    compute_gradients: Callable[[Array], tuple[Array, Array]],
    step: float,
    modulus: float,
) -> Distance | None:
    """Bound the distance from `x`, in double precision, to the minimiser of a `modulus`-strongly convex objective.

    `compute_gradients` returns the mismatched and the true gradient of the smooth part. The result is None if the point
    violates a constraint.
    """
    duals = [cast(detach_array(dual), double=True) for dual in duals]
    point = x - step * sum_adjoints(splitting.composite, duals, compute_gradients(x)[0])
    p = splitting.prox(point, step)
    mismatched_gradient, true_gradient = compute_gradients(p)
    residual = mismatched_gradient + (point - p) / step
    epsilon = 0.0
    for (function, operator), dual in zip(splitting.composite, duals):
        # A short proximal step turns the dual variable into an exact subgradient at a nearby point, regardless of its
        # rounding errors.
        Lp = operator(p)
        sigma = 1e-2 * (norm(dual) or 1.0) / (norm(Lp) or 1.0)
        subgradient_point = function._prox(Lp + dual / sigma, 1 / sigma)
        subgradient = dual + sigma * (Lp - subgradient_point)
        value, domain_distance = function.evaluate_at_projection(Lp)
        if domain_distance > 1e-14 * norm(Lp):
            return None
        epsilon += max(value - function._value(subgradient_point) - dot(subgradient, Lp - subgradient_point), 0.0)
        residual = residual + operator.adjoint(subgradient)
    error = norm(residual) / modulus + math.sqrt(epsilon / modulus) + norm(x - p)
    return Distance(norm(true_gradient - mismatched_gradient) / modulus, error)
