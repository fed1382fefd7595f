"""Seeded convex problems that are hard to solve accurately, each with a CVXPY reference.

Run this file to check many seeds: ``python tests/stress_problems.py 0 1000``.
"""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse

import resolvent as rv

CATEGORIES = (
    *("plain", "mixed units", "mixed units", "ill-conditioned", "ill-conditioned"),
    *("units and conditioning", "float32", "degenerate", "linear program", "unsolvable"),
)
# The reference is itself accurate only to about this relative error.
REFERENCE_ERROR = 3e-8


@dataclass
class StressProblem:
    """A sum for Resolvent, and the same sum for CVXPY as a function of an expression for x."""

    category: str
    function: rv.Function
    build_reference: object
    matrix: np.ndarray
    units: np.ndarray
    tol: float


def draw_matrix(rng, row_count, column_count, condition_number):
    rank = min(row_count, column_count)
    left, right = (np.linalg.qr(rng.normal(size=(size, rank)))[0] for size in (row_count, column_count))
    singular_values = np.geomspace(1, 1 / condition_number, rank)
    if rng.random() < 0.4:
        singular_values[: -rng.integers(1, 3)] = 1
    return np.sqrt(row_count) * (left * singular_values) @ right.T


def draw_loss(rng, y, dtype):
    """Return a loss of the matrix product, and its CVXPY form."""
    size = float(np.abs(y).mean())
    labels = np.where(y / size + rng.normal(size=y.size) > 0, 1, -1).astype(dtype)
    y = y.astype(dtype)
    y64 = y.astype(float)
    choices = [
        (rv.SquaredL2(y), lambda z: cp.sum_squares(z - y64) / 2),
        (rv.SquaredL2(y), lambda z: cp.sum_squares(z - y64) / 2),
        (rv.Huber(y, 0.1 * size), lambda z: cp.sum(cp.huber(z - y64, 0.1 * size)) / 2),
        (rv.L1(y), lambda z: cp.norm1(z - y64)),
        (rv.L2(y), lambda z: cp.norm2(z - y64)),
        (rv.LInf(y), lambda z: cp.norm_inf(z - y64)),
        (rv.Pinball(y, 0.25), lambda z: cp.sum(cp.maximum(0.25 * (y64 - z), 0.75 * (z - y64)))),
        (rv.Hinge(labels), lambda z: cp.sum(cp.pos(1 - cp.multiply(labels, z)))),
        (rv.Logistic(labels), lambda z: cp.sum(cp.logistic(-cp.multiply(labels, z)))),
    ]
    return choices[rng.integers(len(choices))]


def draw_regulariser(rng, point, dtype):
    """Return a penalty or a constraint that `point` satisfies, and its CVXPY form (value, constraints)."""
    n = point.size
    weight = 10 ** rng.uniform(-4, 0.5) / np.median(point)
    upper = (point * rng.uniform(1.01, 3, n)).astype(dtype)
    groups = np.arange(n) // 3
    radius = float(np.linalg.norm(point))
    mass = float(point.sum())
    rows = (rng.normal(size=(2, n)) / point).astype(dtype)
    targets = (rows @ point).astype(dtype)
    bounds = targets + dtype(0.01)
    choices = [
        (weight * rv.L1(), lambda x: (weight * cp.norm1(x), [])),
        (weight * rv.L1(), lambda x: (weight * cp.norm1(x), [])),
        (weight**2 * rv.SquaredL2(), lambda x: (weight**2 * cp.sum_squares(x) / 2, [])),
        (weight * rv.L2(), lambda x: (weight * cp.norm2(x), [])),
        (weight * rv.TV(), lambda x: (weight * cp.norm1(cp.diff(x)), [])),
        (
            weight * rv.GroupL2(groups),
            lambda x: (weight * sum(cp.norm2(x[groups == group]) for group in set(groups)), []),
        ),
        (rv.NonNegative(), lambda x: (0, [x >= 0])),
        (rv.NonNegative(), lambda x: (0, [x >= 0])),
        (rv.Box(0, upper), lambda x: (0, [x / upper >= 0, x / upper <= 1])),
        (rv.L1Ball(1.01 * mass), lambda x: (0, [cp.norm1(x / mass) <= 1.01])),
        (rv.L2Ball(1.01 * radius), lambda x: (0, [cp.norm2(x / radius) <= 1.01])),
        (rv.Box(upper=bounds) @ rows, lambda x: (0, [rows.astype(float) @ x <= bounds])),
    ]
    exclusive = [
        (rv.Simplex(mass), lambda x: (0, [x >= 0, cp.sum(x / mass) == 1])),
        (rv.L2Ball(0, targets) @ rows, lambda x: (0, [rows.astype(float) @ x == targets])),
    ]
    choices += exclusive
    return choices[rng.integers(len(choices))]


def draw_linear_program(rng, A, point, units):
    """Return a bounded program in standard or inequality form, with a degenerate vertex half of the time."""
    row_count, n = A.shape
    is_degenerate = rng.random() < 0.5
    if rng.random() < 0.5:
        A = A[: max(1, min(row_count, n // 2))]
        b = A @ (point * (rng.random(n) < (0.25 if is_degenerate else 1)) + point * (np.arange(n) == 0))
        c = A.T @ rng.normal(size=len(A)) + units * rng.random(n) * (rng.random(n) < (0.7 if is_degenerate else 1))
        function = rv.Linear(c) + rv.L2Ball(0, b) @ A + rv.NonNegative()
        return function, lambda x: (c @ x, [A @ x == b, cp.multiply(units, x) >= 0])
    b = A @ point + rng.random(row_count) * (rng.random(row_count) < (0.6 if is_degenerate else 1))
    c = -A.T @ (rng.random(row_count) * (rng.random(row_count) < 0.5) + 0.1 * (np.arange(row_count) == 0))
    return rv.Linear(c) + rv.Box(upper=b) @ A, lambda x: (c @ x, [A @ x <= b])


def draw_unsolvable(rng, A, y, units):
    """Return the category and a sum that is infeasible or unbounded, often by a small margin."""
    n = A.shape[1]
    margin = 10 ** rng.uniform(-5, 0)
    loss, _ = draw_loss(rng, y, np.float64)
    if rng.random() < 0.5:
        row = rng.random(n) * units
        # The rows contradict each other by at least 1 %, far more than any tol.
        conflict = rv.Box(upper=[1.0, -1.01 - margin]) @ np.stack([row, -row])
        return "infeasible", loss @ A + (conflict if rng.random() < 0.5 else conflict + rv.NonNegative())
    slope = np.zeros(n)
    slope[0] = -margin * units[0]
    A = A.copy()
    # Either the first column is zero, or the first two cancel along a nonnegative direction.
    A[:, 0] = 0 if rng.random() < 0.5 else -A[:, 1] * 2.0 ** np.round(np.log2(units[0] / units[1]))
    function = loss @ A + rv.Linear(slope)
    return "unbounded", function if rng.random() < 0.5 else function + rv.NonNegative()


def draw_problem(seed):
    rng = np.random.default_rng(seed)
    category = CATEGORIES[seed % len(CATEGORIES)]
    n = int(rng.integers(4, 40))
    row_count = int(n * rng.choice([0.6, 1.3, 2, 3]))
    dtype = np.float32 if category == "float32" else np.float64
    tol = float(rng.choice([1e-3, 1e-4] if category == "float32" else [1e-3, 1e-4, 1e-6, 1e-6]))

    has_units = "units" in category or (category != "plain" and "condition" not in category and rng.random() < 0.5)
    units = np.ones(n)
    if has_units and rng.random() < 0.5:
        units = 10 ** rng.uniform(-4, 4, n)
    elif has_units:
        units[rng.integers(n)] = 10.0 ** rng.choice([-8, -6, -3, 3, 6])
    largest_exponent = 8 if "condition" in category else 3 if category in ("float32", "linear program") else 1
    A = draw_matrix(rng, row_count, n, 10 ** rng.uniform(largest_exponent / 2, largest_exponent))
    if category == "degenerate":
        A[:, 1] = A[:, 0]
        A[:, 2] *= rng.integers(2)
        A[-1] = A[0]
    A = (A * units).astype(dtype)
    A64 = A.astype(float)
    point = (0.5 + rng.random(n)) / units
    y = A64 @ (point * rng.choice([1, 1, -1, 0], n)) + 10 ** rng.uniform(-2, 0) * rng.normal(size=row_count)

    if category == "unsolvable":
        category, function = draw_unsolvable(rng, A, y, units)
        return StressProblem(category, function, None, A64, units, tol)
    if category == "linear program":
        return StressProblem(category, *draw_linear_program(rng, A, point, units), A64, units, tol)

    loss, build_loss = draw_loss(rng, y, dtype)
    regularisers = [draw_regulariser(rng, point, dtype) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
    terms = [loss @ (scipy.sparse.csr_array(A) if rng.random() < 0.15 else A), *(term for term, _ in regularisers)]

    def build_reference(x):
        parts = [build(x) for _, build in regularisers]
        return build_loss(A64 @ x) + sum(value for value, _ in parts), [c for _, group in parts for c in group]

    function = sum(terms[index] for index in rng.permutation(len(terms)))
    return StressProblem(category, function, build_reference, A64, units, tol)


def evaluate_reference(problem, x):
    """Return the objective at `x` in float64, and the largest violation of a constraint."""
    objective, constraints = problem.build_reference(cp.Constant(np.asarray(x, float)))
    return float(objective.value), max((float(np.max(c.violation())) for c in constraints), default=0.0)


def solve_reference(problem):
    """Return the lowest objective that CVXPY attains at a feasible point, in unit-free and in whitened variables."""
    n = problem.units.size
    _, singular_values, right = np.linalg.svd(problem.matrix / problem.units)
    gains = np.ones(n)
    gains[: singular_values.size] = np.where(singular_values > 1e-11, singular_values, 1)
    optimum = np.inf
    for basis in np.eye(n), right.T / gains:
        x = (basis / problem.units[:, None]) @ cp.Variable(n)
        objective, constraints = problem.build_reference(x)
        try:
            cp.Problem(cp.Minimize(objective), constraints).solve(
                cp.CLARABEL, tol_gap_abs=1e-13, tol_gap_rel=1e-11, tol_feas=1e-12
            )
        except cp.SolverError:
            continue
        if x.value is not None:
            value, violation = evaluate_reference(problem, x.value)
            optimum = min(optimum, value) if violation < 1e-9 else optimum
    return optimum


def check_seed(seed, optimum=None, **options):
    """Solve one problem. Return it, the result, and the list of the promises that the result breaks."""
    problem = draw_problem(seed)
    with warnings.catch_warnings(action="ignore"):
        result = rv.solve(problem.function, **({"tol": problem.tol} | options))
        if problem.build_reference is None:
            return problem, result, ["converged without a solution"] * result.converged
        optimum = solve_reference(problem) if optimum is None else optimum
        objective, violation = evaluate_reference(problem, result.x)
        at_zero = abs(evaluate_reference(problem, 0 * result.x)[0])
    # An optimum below this is zero to the reference, so the error is taken relative to it.
    scale = max(abs(min(optimum, objective)), 1e-6 * at_zero)
    error = (objective - optimum) / scale
    violations = {
        f"error {error:.2g} at tol {problem.tol:g}": result.converged and error > 10 * problem.tol,
        f"constraint violated by {violation:.2g}": result.converged and violation > 100 * problem.tol,
        f"gap {result.gap} below error {error:.2g}": result.gap is not None and result.gap < error - REFERENCE_ERROR,
        f"objective {result.objective} is {objective}": result.converged
        and abs(result.objective - objective) > 1e-6 * scale,
    }
    return problem, result, [message for message, is_violated in violations.items() if is_violated]


def main(first_seed, last_seed):
    counts = {category: Counter() for category in (*CATEGORIES[:-1], "infeasible", "unbounded")}
    for seed in range(first_seed, last_seed):
        problem, result, violations = check_seed(seed)
        certified = result.converged and result.gap is not None
        counts[problem.category].update(
            total=1, converged=result.converged, certified=certified, wrong=bool(violations)
        )
        if violations or (problem.build_reference and not result.converged):
            print(seed, problem.category, violations or result.outcome)
    for category, count in counts.items():
        print(category, dict(count))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
