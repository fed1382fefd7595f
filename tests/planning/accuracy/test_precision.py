import numpy as np
import oracles
import pytest
import scipy.signal

import resolvent as rv


@pytest.mark.parametrize("seed", [19, 35])
def test_gap_and_objective_describe_the_float32_solution(seed):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 6)))[0] for rows in (6, 10))
    A = ((left * np.geomspace(1, 1 / 200, 6)) @ right.T).astype(np.float32)
    y = rng.normal(size=6).astype(np.float32)

    def compute_objective(x):
        return np.linalg.norm(A.astype(float) @ x - y) + 1e-5 / 2 * x @ x

    result = rv.solve(rv.L2(y) @ A + 1e-5 * rv.SquaredL2(), tol=1e-3)
    objective = compute_objective(result.x.astype(float))
    assert result.x.dtype == np.float32
    assert result.objective == pytest.approx(objective, rel=1e-9)
    assert objective / compute_objective(np.linalg.pinv(A.astype(float)) @ y) - 1 <= result.gap


def test_float32_continues_in_double_after_a_plateau(rng, photograph):
    psf = rv.gaussian_psf(1.5)
    y = scipy.signal.convolve2d(photograph[:48, :48], psf, "valid")
    y = (y + 0.01 * rng.normal(size=y.shape)).astype(np.float32)
    double, single = (rv.deblur(data, psf, weight=3.0) for data in (y.astype(float), y))
    assert single.iterations < 5 * double.iterations
    assert single.objective == pytest.approx(double.objective, rel=2e-4)


@pytest.mark.parametrize("offset", [3e4, 1e7])
@pytest.mark.parametrize("task", ["denoise", "deblur", "inpaint"])
def test_accuracy_does_not_depend_on_a_constant_offset(rng, photograph, offset, task):
    y = photograph[:32, :32].astype(float) + 0.05 * rng.normal(size=(32, 32))
    arguments = {"denoise": (), "deblur": (rv.gaussian_psf(1.0),), "inpaint": (rng.random(y.shape) < 0.3,)}[task]
    restore = getattr(rv, task)
    expected = restore(y + 1, *arguments, weight=0.05, tol=1e-7).objective
    result = restore(y + offset, *arguments, weight=0.05)
    assert result.objective / expected - 1 <= (result.gap or 2e-4)
    assert "floor" not in result.outcome


def test_floor_is_named_where_it_replaces_the_optimum(rng):
    A = rng.normal(size=(5, 8))
    result = rv.solve(rv.SquaredL2(rng.normal(size=5)) @ A)
    assert result.objective < 1e-14
    assert "floor" in result.explain()


def test_small_positive_optimum_is_reached_to_tol(rng):
    A = rng.normal(size=(30, 5))
    y = A @ rng.normal(size=5) + 1e-6 * rng.normal(size=30)
    result = rv.solve(rv.SquaredL2(y) @ A, method="fista", tol=1e-3)
    assert result.objective == pytest.approx(np.linalg.lstsq(A, y)[1][0] / 2, rel=1e-3)


def test_tighter_tol_is_never_worse(rng):
    y = rng.random((12, 12)).astype(np.float32)
    problem = rv.L1(y) + 0.7 * rv.TV()
    solutions = [rv.solve(problem, tol=tol).x.astype(float) for tol in (1e-2, 1e-4, 1e-6)]
    objectives = [abs(x - y).sum() + 0.7 * oracles.compute_tv(x) for x in solutions]
    assert np.all(np.diff(objectives) <= 1e-7 * objectives[-1])


@pytest.mark.parametrize("seed", range(3))
def test_underdetermined_float32_problem_satisfies_its_constraint(seed):
    rng = np.random.default_rng(seed)
    A, C = (rng.normal(size=(rows, 22)).astype(np.float32) for rows in (13, 2))
    problem = rv.Hinge(np.sign(rng.normal(size=13))) @ A + rv.L2Ball(0, np.ones(2, np.float32)) @ C
    result = rv.solve(problem, tol=1e-4, method="admm")
    assert abs(result.x).max() < 100
    assert C @ result.x == pytest.approx([1, 1], abs=3e-4)
