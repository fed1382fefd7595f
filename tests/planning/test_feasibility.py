"""`find_feasible` on intersecting and disjoint convex sets."""

import cvxpy as cp
import numpy as np
import oracles
import pytest

import resolvent as rv

METHODS = "pocs", "parallel", "dykstra"
X0 = np.array([3.0, 2.0])


@pytest.mark.parametrize("method", METHODS)
def test_intersecting_sets_give_a_common_point(method):
    result = rv.find_feasible([rv.L2Ball(1), rv.HalfSpace([1.0, 2], -1), rv.Box(-0.5, 2)], X0, method=method)
    assert result.feasible
    assert np.linalg.norm(result.x) < 1 + 1e-7
    assert result.x @ [1, 2] < -1 + 1e-7
    assert result.x.min() > -0.5 - 1e-7
    if method == "dykstra":
        x = cp.Variable(2)
        oracles.compute_minimum(cp.sum_squares(x - X0), [cp.norm(x) <= 1, x[0] + 2 * x[1] <= -1, x >= -0.5])
        assert np.allclose(result.x, x.value, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_two_disjoint_sets_give_the_nearest_pair(method):
    result = rv.find_feasible([rv.L2Ball(1), rv.L2Ball(2, [3.0, 4])], X0, method=method)
    assert result.feasible is False
    assert result.objective == pytest.approx(2)
    assert np.allclose(result.points, [[0.6, 0.8], [1.8, 2.4]])


@pytest.mark.parametrize("method", METHODS)
def test_three_disjoint_sets_do_not_converge(method):
    balls = [rv.L2Ball(1, center) for center in ([0.0, 0], [4.0, 0], [0.0, 5])]
    with pytest.warns(rv.ConvergenceWarning, match="compromise" if method == "parallel" else "limit cycle"):
        result = rv.find_feasible(balls, X0, method=method)
    assert result.converged is False
    assert result.feasible is False
    assert result.guarantee.kind == "none"
    if method != "parallel":
        for index, ball in enumerate(balls):
            assert np.allclose(ball.prox(result.points[index - 1]), result.points[index])


def test_slow_convergence_leaves_feasibility_undetermined():
    lines = [rv.AffineSet([[0.0, 1]], 0), rv.AffineSet([[1e-3, 1]], 0)]
    with pytest.warns(rv.ConvergenceWarning, match="max_iter"):
        result = rv.find_feasible(lines, X0, max_iter=500)
    assert result.feasible is None


def test_non_indicator_function_is_rejected():
    with pytest.raises(TypeError, match="convex sets"):
        rv.find_feasible([rv.L1()], X0)
