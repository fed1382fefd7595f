"""`add_certificate` on general sums, against CVXPY and HiGHS, and the reasons for a missing gap."""

import re

import cvxpy as cp
import numpy as np
import pytest
import scipy.ndimage
import scipy.sparse
import torch
from oracles import compute_minimum
from scipy.optimize import linprog

import resolvent as rv
from resolvent.certificates.dual_objective import DualObjective
from resolvent.certificates.duals import estimate_duals
from resolvent.certificates.iteration import add_certificate
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.functions.prox_solvers.splitting import sum_adjoints
from resolvent.planning.planner import SCHEMES, create_plan
from resolvent.schemes.scheme import Problem

RNG = np.random.default_rng(0)
A, WIDE = RNG.standard_normal((60, 30)), RNG.standard_normal((12, 30))
SCALED = A * np.logspace(-3, 0, 30)
SPARSE = scipy.sparse.csr_array(A * (RNG.random(A.shape) < 0.2))
Y, B = RNG.standard_normal(60), WIDE @ RNG.random(30)
KEPT, UNPENALISED = RNG.random(60) < 0.7, np.r_[0.0, np.ones(29)]
X = cp.Variable(30)
FIRST, SECOND = rv.unknowns(10, 20)
INAPPLICABLE_METHODS = {"gradient", "dual-forward-backward", "newton", "peaceman-rachford"}


class UserNorm(rv.Function):
    """The l1 norm, without a formula for its conjugate."""

    def _value(self, x):
        return float(abs(x).sum())

    def _prox(self, x, step):
        return np.sign(x) * np.maximum(abs(x) - step, 0)


class NonNegativeUserNorm(UserNorm):
    never_negative = True


# Each case is the sum, its CVXPY objective and its CVXPY constraints.
CASES = {
    "l1 loss": (rv.L1(Y) @ A + 2 * rv.L1(), cp.norm1(A @ X - Y) + 2 * cp.norm1(X), []),
    "no penalty": (rv.L1(Y) @ A, cp.norm1(A @ X - Y), []),
    "masked loss": (rv.L1(Y) @ rv.Mask(KEPT) @ A + rv.L2(), cp.norm1((KEPT[:, None] * A) @ X - Y) + cp.norm2(X), []),
    "sparse matrix": (rv.L2(Y) @ SPARSE + 0.1 * rv.L1(), cp.norm2(SPARSE @ X - Y) + 0.1 * cp.norm1(X), []),
    "mixed units": (rv.Huber(Y) @ SCALED + rv.NonNegative(), cp.sum(cp.huber(SCALED @ X - Y)) / 2, [X >= 0]),
    "intercept": (
        rv.Hinge(np.sign(Y)) @ A + 2 * rv.L1(weights=UNPENALISED),
        cp.sum(cp.pos(1 - cp.multiply(np.sign(Y), A @ X))) + 2 * cp.norm1(X[1:]),
        [],
    ),
    "fused": (rv.L1(Y) @ A + rv.L1() + 2 * rv.TV(), cp.norm1(A @ X - Y) + cp.norm1(X) + 2 * cp.tv(X), []),
    "signal variation": (rv.L1(Y) @ A + 2 * rv.TV1D(), cp.norm1(A @ X - Y) + 2 * cp.tv(X), []),
    "two boxes": (rv.L1(Y) @ A + rv.Box(-1, 0.1) + rv.NonNegative(), cp.norm1(A @ X - Y), [X >= 0, X <= 0.1]),
    "simplex": (rv.LInf(Y) @ A + rv.Simplex(), cp.norm_inf(A @ X - Y), [X >= 0, cp.sum(X) == 1]),
    "equations": (rv.L1() + rv.L2Ball(0, B) @ WIDE, cp.norm1(X), [WIDE @ X == B]),
    "affine set": (rv.L2() + rv.AffineSet(WIDE, B) + rv.NonNegative(), cp.norm2(X), [WIDE @ X == B, X >= 0]),
    "noise ball": (rv.L1() + rv.L2Ball(1, B) @ WIDE, cp.norm1(X), [cp.norm2(WIDE @ X - B) <= 1]),
    "two unknowns": (
        rv.L1(Y) @ (A[:, :10] @ FIRST + A[:, 10:] @ SECOND) + rv.L2() @ FIRST + rv.L1() @ SECOND,
        cp.norm1(A @ X - Y) + cp.norm2(X[:10]) + cp.norm1(X[10:]),
        [],
    ),
    "user function": (rv.L1(Y) @ A + NonNegativeUserNorm(), cp.norm1(A @ X - Y) + cp.norm1(X), []),
}


def create_problem(function, x0=None):
    x0 = np.zeros(function.shape) if x0 is None else x0
    return Problem(function.terms(tuple(x0.shape)), x0)


def run_with_certificate(problem, method="auto", tol=1e-5, max_iter=30_000):
    """Return the run and its snapshots. It bypasses `solve`, which may certify a small problem in another way."""
    iteration, reason = add_certificate(create_plan(problem, method, tol).iteration, problem)
    assert reason is None
    snapshots = []
    return Run.create(iteration, ObjectiveError(tol, 1e-12), problem.x0).take_steps(
        max_iter, snapshots.append
    ), snapshots


def assert_gaps_are_true(run, snapshots, minimum):
    assert run.status == "converged"
    assert run.last.lower <= minimum + 1e-8 * abs(minimum)
    for snapshot in snapshots:
        assert snapshot.objective - minimum <= (snapshot.residual + 1e-8) * abs(minimum)


@pytest.mark.parametrize("name", CASES)
def test_the_gap_bounds_the_error_of_a_feasible_point(name):
    function, objective, constraints = CASES[name]
    run, snapshots = run_with_certificate(create_problem(function), tol=1e-4)
    assert_gaps_are_true(run, snapshots, compute_minimum(objective, constraints))
    X.value = run.last.x
    assert objective.value == pytest.approx(run.last.objective, rel=1e-10)
    assert all(np.max(constraint.violation()) < 1e-10 for constraint in constraints)


@pytest.mark.parametrize("method", sorted(SCHEMES.keys() - INAPPLICABLE_METHODS))
def test_every_method_supplies_dual_variables(method):
    problem = create_problem(rv.SquaredL2(B) @ WIDE + rv.L1() + rv.NonNegative() + rv.L1() @ A[:5])
    run, snapshots = run_with_certificate(problem, method, tol=1e-4)
    objective = cp.sum_squares(WIDE @ X - B) / 2 + cp.norm1(X) + cp.norm1(A[:5] @ X)
    assert_gaps_are_true(run, snapshots, compute_minimum(objective, [X >= 0]))
    duals = estimate_duals(problem.terms, run.iteration.inner.step(run.state, True)[1])
    assert np.linalg.norm(sum_adjoints(problem.terms, duals)) < 0.05 * np.linalg.norm(duals[1])


def test_complex_tensors_are_certified():
    matrix, x = A + 1j * A[::-1], cp.Variable(30, complex=True)
    function = rv.L1(torch.tensor(Y + 0j)) @ torch.tensor(matrix) + 3 * rv.L1()
    run, snapshots = run_with_certificate(create_problem(function, torch.zeros(30, dtype=torch.complex128)))
    assert_gaps_are_true(run, snapshots, compute_minimum(cp.norm1(matrix @ x - Y) + 3 * cp.norm1(x)))


@pytest.mark.parametrize("form", ["equalities", "inequalities", "free variables"])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_sparse_linear_programs_are_certified(form, convert):
    rng = np.random.default_rng(1)
    matrix = scipy.sparse.csr_array(scipy.sparse.random_array((30, 90), density=0.1, rng=rng) + np.tile(np.eye(30), 3))
    if form == "equalities":
        cost, b = rng.random(90), matrix @ rng.random(90)
        constraint, expected = rv.Box(b, b) @ matrix + rv.NonNegative(), linprog(cost, A_eq=matrix, b_eq=b)
    elif form == "inequalities":
        cost, b = -rng.random(90), 1 + rng.random(30)
        constraint, expected = rv.Box(upper=b) @ matrix + rv.NonNegative(), linprog(cost, matrix, b)
    else:
        cost, b = -matrix @ rng.random(90), 1 + rng.random(90)
        constraint, expected = rv.Box(upper=b) @ matrix.T, linprog(cost, matrix.T, b, bounds=(None, None))
    problem = create_problem(rv.Linear(cost) + constraint, convert(np.zeros(len(cost))))
    run, snapshots = run_with_certificate(problem, tol=1e-4)
    assert_gaps_are_true(run, snapshots, expected.fun)
    assert constraint.evaluate_at_projection(np.asarray(run.last.x))[1] < 1e-11


def test_an_unbounded_sum_never_converges():
    function = rv.Linear(np.full(30, -1e-9)) + rv.NonNegative() + rv.L1(Y) @ (A * UNPENALISED)
    run, _ = run_with_certificate(create_problem(function), max_iter=600)
    assert run.status != "converged"
    assert run.last.lower is None
    assert "no dual-feasible point was found" in run.iteration.describe()[-1]


def test_an_infeasible_sum_never_converges():
    run, _ = run_with_certificate(create_problem(rv.L1() + rv.Box(Y - 1e-3, Y + 1e-3) @ A), max_iter=600)
    assert run.status != "converged"
    assert run.last.lower is None
    assert "no point was found that satisfies all constraints" in run.iteration.describe()[-1]


def test_the_dual_objective_rejects_a_residual_in_a_column_with_small_units():
    matrix = (A * np.r_[1e-12, np.ones(29)]).astype(np.float32)
    terms = (rv.SquaredL2(Y) @ matrix).terms((30,))
    bases = [np.linalg.qr(columns.astype(float))[0] for columns in (matrix, matrix[:, 1:])]
    optimal, suboptimal = (basis @ (basis.T @ Y) - Y for basis in bases)
    assert DualObjective(terms, np.ones(30)).compute_lower_bound([optimal], np.ones(30)) == pytest.approx(
        optimal @ optimal / 2, rel=1e-10
    )
    assert DualObjective(terms, np.ones(30)).compute_lower_bound([suboptimal], np.ones(30)) == -np.inf


IMAGE = RNG.random((16, 16))
BLUR = rv.Convolution(np.ones((3, 3)) / 9, IMAGE.shape, "periodic")
FIT = rv.SquaredL2(IMAGE)


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (rv.Cauchy(Y) @ A + rv.L1(), {}, r"because Cauchy.* is not convex"),
        (FIT @ BLUR, {"denoiser": lambda x: scipy.ndimage.gaussian_filter(x, 1)}, "because the denoiser .* is not"),
        (FIT @ BLUR.with_adjoint(0.99 * BLUR.H) + 0.1 * rv.SquaredL2(), {}, "SquaredL2 @ .* has an unmatched adjoint"),
    ],
)
def test_the_result_says_why_there_is_no_gap(function, options, reason):
    result = rv.solve(function, certify=True, tol=1e-3, **options)
    assert result.gap is None
    assert re.search(f"No duality gap exists, .*{reason}", result.missing_gap_reason)
    assert result.missing_gap_reason in result.explain()


SINGLE_MATRIX = A.astype(np.float32)
SINGLE_OPERATOR = rv.Operator(
    lambda x: SINGLE_MATRIX @ x.astype(np.float32), lambda y: SINGLE_MATRIX.T @ y.astype(np.float32), (30,), (60,)
)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (rv.L1(Y) @ A + UserNorm(), "the conjugate of UserNorm has no formula"),
        (rv.L1(Y) @ SINGLE_OPERATOR + rv.L1(), "the adjoint in L1 @ Operator has a relative error"),
    ],
)
def test_an_iteration_without_a_computable_gap_is_unchanged(function, reason):
    problem = create_problem(function)
    iteration = create_plan(problem, "chambolle-pock", 1e-4).iteration
    returned, message = add_certificate(iteration, problem)
    assert returned is iteration
    assert reason in message
