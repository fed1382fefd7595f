"""Seeded random sums of one to four terms, a third of them badly scaled, compared with CVXPY."""

import warnings

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse

import resolvent as rv


def sample_operator(rng, size, decades):
    """Return a random operator and its dense matrix. Scale factors lie between 10**-decades and 10**decades."""
    kind = rng.choice(["identity", "dense", "dense", "wide", "differences", "sparse", "diagonal"])
    column_scales = 10 ** rng.uniform(-decades, decades, size)
    scale = 10 ** rng.uniform(-decades, decades)
    if kind == "identity":
        return rv.Identity(size), np.eye(size)
    if kind == "differences":
        return rv.Gradient(size), np.diff(np.eye(size), axis=0, append=np.eye(size)[-1:])
    if kind == "diagonal":
        return rv.Diagonal(column_scales), np.diag(column_scales)
    row_count = size // 2 if kind == "wide" else rng.integers(size, 2 * size)
    matrix = scale * rng.normal(size=(row_count, size)) * column_scales
    if kind == "sparse":
        matrix *= rng.random(matrix.shape) < 0.3
        return rv.as_operator(scipy.sparse.csr_array(matrix)), matrix
    return rv.as_operator(matrix), matrix


def sample_function(rng, shape, point, z):
    """Return a random function that is finite at `point`, with its CVXPY value and constraints at the expression `z`.

    `point` and `z` are flat; the function takes arrays of `shape`.
    """
    size = point.size
    scale = np.sqrt(np.mean(point**2)) or 1.0
    y = point + scale * rng.normal(size=size)
    labels = rng.choice([-1, 1], size)
    center = point + 0.1 * scale * rng.normal(size=size)
    lower = point - scale * rng.random(size)
    l2_radius = 0.3 * (scale * np.sqrt(size))
    l1_radius = 0.3 * scale * size
    Y = y.reshape(shape)
    factories = [
        lambda: (rv.SquaredL2(Y), cp.sum_squares(z - y) / 2, []),
        lambda: (rv.SquaredL2(Y), cp.sum_squares(z - y) / 2, []),
        lambda: (rv.L1(), cp.norm1(z), []),
        lambda: (rv.L1(Y), cp.norm1(z - y), []),
        lambda: (rv.L2(Y), cp.norm2(z - y), []),
        lambda: (rv.LInf(Y), cp.norm_inf(z - y), []),
        lambda: (rv.Huber(Y, scale), cp.sum(cp.huber(z - y, scale)) / 2, []),
        lambda: (rv.Pinball(Y, 0.3), cp.sum(cp.maximum(0.3 * (y - z), 0.7 * (z - y))), []),
        lambda: (rv.Hinge(labels.reshape(shape)), cp.sum(cp.pos(1 - cp.multiply(labels, z))), []),
        lambda: (rv.Logistic(labels.reshape(shape)), cp.sum(cp.logistic(-cp.multiply(labels, z))), []),
        lambda: (rv.ElasticNet(), cp.norm1(z) / 2 + cp.sum_squares(z) / 4, []),
        lambda: (rv.Box(lower.reshape(shape)), 0, [z >= lower]),
        lambda: (rv.L2Ball(l2_radius, center.reshape(shape)), 0, [cp.norm2(z - center) <= l2_radius]),
        lambda: (rv.AtMost(rv.L1(center.reshape(shape)), l1_radius), 0, [cp.norm1(z - center) <= l1_radius]),
    ]
    return factories[rng.integers(len(factories))]()


def sample_problem(seed):
    """Return a feasible problem, the same problem in CVXPY, and its CVXPY variable."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(4, 30))
    decades = 1.5 if seed % 3 == 0 else 0.0
    x = cp.Variable(size)
    feasible_point = rng.normal(size=size)
    terms = []
    objective = 0
    constraints = []
    for _ in range(rng.integers(1, 5)):
        A, matrix = sample_operator(rng, size, decades)
        function, value, term_constraints = sample_function(rng, A.output_shape, matrix @ feasible_point, matrix @ x)
        weight = 10 ** rng.uniform(-0.5 - decades, 0.5 + decades)
        terms.append(weight * function @ A)
        objective += weight * value
        constraints += term_constraints
    return sum(terms), cp.Problem(cp.Minimize(objective), constraints), x


def compute_relative_violation(constraint):
    return np.max(constraint.violation()) / max(np.abs(side.value).max() for side in constraint.args)


def solve_and_measure_errors(seed, **options):
    """Return the result, and the relative objective error and constraint violation of its `x` according to CVXPY."""
    problem, reference, x = sample_problem(seed)
    with warnings.catch_warnings(action="ignore"):
        result = rv.solve(problem, **options)
        x.value = np.zeros(x.size)
        objective_scale = abs(reference.objective.value) or 1
        try:
            reference.solve(cp.CLARABEL, tol_gap_abs=1e-13, tol_gap_rel=1e-11, tol_feas=1e-11)
        except cp.SolverError:
            reference.solve(cp.SCS, eps=1e-10)
        optimum = reference.objective.value
        x.value = result.x
        objective_error = (reference.objective.value - optimum) / max(abs(optimum), 1e-3 * objective_scale)
    return result, objective_error, max(map(compute_relative_violation, reference.constraints), default=0)


@pytest.mark.parametrize("seed", range(200))
def test_automatic_plan_matches_cvxpy(seed):
    result, objective_error, violation = solve_and_measure_errors(seed, tol=1e-8)
    assert abs(objective_error) <= 1e-6
    assert violation <= 1e-6
    if not result.converged:
        # A logistic loss on separable data does not attain its infimum.
        assert "Logistic" in result.explain()
        assert result.objective < 1e-9


# certify=False skips the optional certification of small problems, so the error estimate is tested too.
@pytest.mark.parametrize("certify", [None, False])
@pytest.mark.parametrize("seed", range(200, 260))
@pytest.mark.parametrize("tol", [1e-3, 1e-6])
def test_converged_result_is_within_tolerance(seed, tol, certify):
    result, objective_error, violation = solve_and_measure_errors(seed, tol=tol, max_iter=2000, certify=certify)
    if result.converged:
        assert objective_error <= tol
        assert violation <= 30 * tol
