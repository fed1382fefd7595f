import numpy as np
import pytest

import resolvent as rv

rng = np.random.default_rng(4)
A = rng.normal(size=(30, 60)) @ np.diag(np.geomspace(1, 0.1, 60))
y = rng.normal(size=30)
LASSO = rv.SquaredL2(y) @ A + 0.3 * rv.L1()
ignore_convergence_warning = pytest.mark.filterwarnings("ignore::resolvent.ConvergenceWarning")


def test_max_iter_warns_and_reports_not_converged():
    with pytest.warns(rv.ConvergenceWarning, match="max_iter") as caught:
        result = rv.solve(LASSO, max_iter=3, method="fista")
    assert caught[0].filename == __file__
    assert (result.converged, result.guarantee.kind, result.iterations) == (False, "none", 3)


@pytest.mark.parametrize("acceleration", ["inertia", "anderson"])
def test_acceleration_reaches_same_minimum_in_fewer_steps(acceleration):
    unaccelerated = rv.solve(LASSO, method="forward-backward", tol=1e-8, acceleration="none")
    accelerated = rv.solve(LASSO, method="forward-backward", tol=1e-8, acceleration=acceleration)
    assert accelerated.objective == pytest.approx(unaccelerated.objective, rel=1e-8)
    assert accelerated.iterations < unaccelerated.iterations / 2


@ignore_convergence_warning
def test_relaxation_is_krasnoselskii_mann():
    x0 = np.ones(60)
    step = 1e-3
    Tx = rv.L1().prox(x0 - step * A.T @ (A @ x0 - y), 0.3 * step)
    result = rv.solve(LASSO, method=rv.ForwardBackward(step), x0=x0, relaxation=1.5, max_iter=1)
    assert np.allclose(result.state.arrays[0], x0 + 1.5 * (Tx - x0))
    assert np.allclose(result.x, Tx)
    with pytest.raises(ValueError, match=r"outside \(0, 1.5\)"):
        rv.solve(LASSO, method="forward-backward", relaxation=1.6)


@ignore_convergence_warning
@pytest.mark.parametrize("method", [rv.ForwardBackward(), rv.ADMM(1.0), rv.CondatVu(1e-3), "chambolle-pock"])
def test_resuming_continues_exactly(method):
    problem = LASSO + rv.SquaredL2() + rv.TV() if method == "chambolle-pock" else LASSO
    first = rv.solve(problem, method=method, tol=0, max_iter=10)
    saved_arrays = [array.copy() for array in first.state.arrays]
    resumed = rv.solve(problem, method=method, tol=0, max_iter=15, resume=first)
    assert resumed.iterations == 25
    assert all(map(np.array_equal, saved_arrays, first.state.arrays))
    assert np.allclose(resumed.x, rv.solve(problem, method=method, tol=0, max_iter=25).x, atol=1e-12)


def test_resuming_with_a_tighter_tolerance_keeps_the_method():
    problem = rv.SquaredL2(np.random.default_rng(0).random((40, 40))) + 0.1 * rv.TV()
    coarse = rv.solve(problem, tol=1e-3)
    refined = rv.solve(problem, tol=1e-5, resume=coarse)
    assert refined.method == coarse.method != rv.solve(problem, tol=1e-5).method
    assert refined.gap <= 1e-5


def test_resuming_another_method_is_rejected():
    with pytest.raises(ValueError, match="cannot resume"):
        rv.solve(LASSO, method="admm", resume=rv.solve(LASSO, method="fista"))


def test_callback_receives_copies_and_does_not_change_result():
    iterations = []
    result = rv.solve(LASSO, callback=lambda snapshot: (iterations.append(snapshot.iteration), snapshot.x.fill(0)))
    assert iterations == list(range(1, result.iterations + 1))
    assert np.array_equal(result.x, rv.solve(LASSO).x)
    with pytest.warns(rv.ConvergenceWarning, match="callback"):
        assert rv.solve(LASSO, callback=lambda snapshot: snapshot.iteration == 2).iterations == 2


def test_divergence_returns_no_nan():
    understated = rv.Operator(lambda x: A @ x, lambda r: A.T @ r, 60, 30, norm=0.01)
    with pytest.warns(rv.ConvergenceWarning, match="infinite"):
        result = rv.solve(rv.SquaredL2(y) @ understated + rv.L1(), method="fista")
    assert np.isfinite(result.x).all()
    assert result.guarantee.kind == "none"


def test_history_and_explanation(capsys):
    result = rv.solve(LASSO, progress=True)
    assert result.history.iteration[-1] == result.iterations
    assert result.history.objective[-1] == result.objective
    assert all(word in result.explain() for word in (result.method, "Splitting", "Converged", "global minimum"))
    assert capsys.readouterr().out == ""
