import cvxpy as cp
import numpy as np
import oracles
import pytest
import scipy.sparse
import scipy.sparse.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import resolvent as rv

FORMS = [np.asarray, scipy.sparse.csr_array, scipy.sparse.linalg.aslinearoperator]


@pytest.fixture
def without_interior_point(monkeypatch):
    """Make every problem count as too large for the interior-point method."""
    monkeypatch.setattr("resolvent.planning.refinement.policy.MAX_UNKNOWNS", 0)


def draw_regression():
    rng = np.random.default_rng(2)
    A = rng.normal(size=(24, 12))
    return A, A @ (0.5 + rng.random(12)) + 0.1 * rng.normal(size=24)


def compute_huber_minimum():
    """Return CVXPY's minimum in common units, at which all coefficients are positive."""
    A, y = draw_regression()
    return oracles.compute_minimum(cp.sum(cp.huber(A @ cp.Variable(12) - y, 0.1)) / 2)


@pytest.mark.usefixtures("without_interior_point")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["auto", "fista", "admm", "condat-vu", "chambolle-pock"])
def test_small_column_is_not_overlooked(form, method):
    A, y = draw_regression()
    units = np.r_[1e-6, np.ones(11)]
    loss = rv.Huber(y, delta=0.1)
    iterates = []
    result = rv.solve(loss @ form(A * units) + rv.NonNegative(), method=method, callback=lambda s: iterates.append(s.x))
    assert loss(A @ (units * result.x)) == pytest.approx(compute_huber_minimum(), rel=1e-6)
    assert "Equilibration" in result.explain()
    assert np.allclose(iterates[-1], result.x)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(-8, 8), min_size=12, max_size=12))
def test_solution_is_covariant_with_the_units(exponents):
    A, y = draw_regression()
    units = 10.0 ** np.array(exponents)
    expected = rv.solve(rv.L1(y) @ A + rv.L1() + rv.Box(0, 1), tol=1e-9)
    result = rv.solve(rv.L1(y) @ (A * units) + rv.L1(weights=units) + rv.Box(0, 1 / units))
    assert result.objective == pytest.approx(expected.objective, rel=1e-6)


@pytest.mark.usefixtures("without_interior_point")
def test_unbounded_slope_on_an_unused_column_is_not_converged(rng):
    A = np.c_[rng.normal(size=(10, 3)), np.zeros(10)]
    with pytest.warns(rv.ConvergenceWarning):
        rv.solve(rv.SquaredL2(np.arange(10.0)) @ A + rv.Linear([0, 0, 0, 1e-5]), max_iter=500)


@pytest.mark.usefixtures("without_interior_point")
def test_equilibrated_run_resumes():
    A, y = draw_regression()
    problem = rv.Huber(y, delta=0.1) @ (A * np.geomspace(1e-4, 1e4, 12)) + rv.NonNegative()
    coarse = rv.solve(problem, tol=1e-2)
    resumed = rv.solve(problem, resume=coarse)
    assert resumed.iterations > coarse.iterations
    assert resumed.objective == pytest.approx(compute_huber_minimum(), rel=1e-6)


@pytest.mark.usefixtures("without_interior_point")
def test_conflicting_units_are_certified():
    A, y = draw_regression()
    units = np.r_[1e-6, np.ones(11)]
    result = rv.solve(rv.Huber(y, delta=0.1) @ (A * units) + rv.L2Ball(1e7))
    assert result.guarantee.accuracy == "certified"
    assert result.objective == pytest.approx(compute_huber_minimum(), rel=1e-6)
