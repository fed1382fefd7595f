import re

import cvxpy as cp
import numpy as np
import oracles
import pytest

import resolvent as rv


def create_problem_data(seed, rows=12, columns=20, perturbation=0.2):
    rng = np.random.default_rng(seed)
    H = rng.normal(size=(rows, columns))
    return H, H.T + perturbation * rng.normal(size=(columns, rows)), rng.normal(size=rows)


def build_unmatched_objective(H, K, z, kappa, **options):
    return rv.SquaredL2(z) @ rv.as_operator(H).with_adjoint(K, **options) + kappa * rv.SquaredL2()


def solve_matched(H, z, kappa, g):
    return rv.solve(rv.SquaredL2(z) @ H + kappa * rv.SquaredL2() + g, tol=1e-13).x


def compute_dense_constants(M):
    S = (M + M.conj().T) / 2
    A = (M - M.conj().T) / 2
    values = np.linalg.eigvalsh(S)
    return values[0], values[-1], 1 / np.linalg.norm(S + A.conj().T @ np.linalg.solve(S, A), 2)


def assert_safe_and_sharp(report, M):
    lowest, highest, beta = compute_dense_constants(M)
    assert lowest - 1e-4 * highest <= report.lambda_min <= lowest
    assert report.basis == "estimated"
    assert highest <= report.lambda_max <= highest * 1.0001
    assert 0.999 * beta <= report.cocoercivity <= beta
    assert report.step_range == (0, 2 * report.cocoercivity)


@pytest.mark.parametrize("seed", range(12))
def test_analysis_matches_dense_eigenvalues(seed):
    H, K, _ = create_problem_data(seed, 5 + 9 * seed, 70 - 5 * seed, 0.1 * seed)
    H, K = (H + 1j * H[::-1], K - 1j * K[:, ::-1]) if seed % 3 == 2 else (H, K)
    min_kappa = max(-np.linalg.eigvalsh(K @ H + (K @ H).conj().T)[0] / 2, 0)
    assert rv.mismatch.analyze(H, K).least_kappa == pytest.approx(min_kappa, rel=2e-3, abs=1e-4)
    assert_safe_and_sharp(
        rv.mismatch.analyze(H, K, 1.5 * min_kappa + 1), K @ H + (1.5 * min_kappa + 1) * np.eye(len(K))
    )


def test_projector_analysis_matches_dense_eigenvalues():
    H = rv.FanBeam((16, 16), np.linspace(0, np.pi, 12, endpoint=False), 40, detectors=10, spacing=2)
    K = H.pixel_driven()
    without_ridge = rv.mismatch.analyze(H, K)
    assert not without_ridge.converges
    assert without_ridge.step_range == (0, 0)
    kappa = 2 * without_ridge.least_kappa
    assert_safe_and_sharp(
        rv.mismatch.analyze(H, K, kappa), oracles.build_dense_matrix(K @ H, (16, 16)) + kappa * np.eye(256)
    )


def test_both_error_bounds_hold_on_100_random_cases():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        H, K, z = create_problem_data(seed, *rng.integers(2, 16, 2), perturbation=10 ** rng.uniform(-3, 0))
        kappa = 1.5 * rv.mismatch.analyze(H, K).least_kappa + rng.uniform(0.1, 2)
        mu = 0.5 * (seed % 2)
        g = [rv.ElasticNet(l1_ratio=1 - mu), rv.ElasticNet(l1_ratio=1 - mu) + rv.NonNegative()][seed % 4 // 2]
        result = rv.solve(build_unmatched_objective(H, K, z, kappa) + g, tol=1e-9)
        exact = solve_matched(H, z, kappa, g)
        distance = np.linalg.norm(result.x - exact)
        formula = np.linalg.norm((H.T - K) @ (H @ result.x - z))
        assert str(result.guarantee) == "estimated fixed point (estimated constants)"
        assert result.gap is None
        assert distance <= result.error_bound == pytest.approx(formula / (mu + kappa), rel=1e-3, abs=1e-6)
        assert distance <= rv.mismatch.analyze(H, K, kappa).error_bound(exact, z, mu)


def test_the_bound_is_attained():
    result = rv.solve(build_unmatched_objective([[1.0]], [[0.5]], [1.0], 1.0), tol=1e-12)
    assert result.x == pytest.approx([1 / 3])
    assert result.error_bound == pytest.approx(1 / 3)
    assert rv.mismatch.analyze([[1.0]], [[0.5]], 1.0).error_bound([0.5], [1.0]) == pytest.approx(1 / 6, rel=1e-4)


METHODS = "auto", "forward-backward", "tseng", "condat-vu", "loris-verhoeven", "combettes-pesquet"


@pytest.mark.parametrize("method", METHODS)
def test_every_scheme_solves_the_inclusion(method):
    H, K, z = create_problem_data(0)
    g = 0.5 * rv.TV() + rv.Box(-0.1, 0.2)
    result = rv.solve(build_unmatched_objective(H, K, z, 4.0) + g, method=method, tol=1e-7)
    # The limit minimises g plus the linear term that the mismatched gradient defines at that point.
    x = cp.Variable(20)
    point = result.x - K @ (H @ result.x - z) - 4 * result.x
    oracles.compute_minimum(cp.sum_squares(x - point) / 2 + 0.5 * cp.tv(x), [x >= -0.1, x <= 0.2])
    assert np.allclose(x.value, result.x, atol=2e-4)
    assert result.guarantee.kind == "fixed point"
    formula = np.linalg.norm((H.T - K) @ (H @ result.x - z)) / 4
    assert np.linalg.norm(result.x - solve_matched(H, z, 4.0, g)) <= result.error_bound <= 1.02 * formula


@pytest.mark.parametrize("method", METHODS)
def test_the_bound_covers_an_unfinished_run(method):
    H, _, z = create_problem_data(1)
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.solve(build_unmatched_objective(H, H.T, z, 0.5) + 0.5 * rv.TV(), method=method, max_iter=5)
    assert result.guarantee.kind == "none"
    assert 0.01 < np.linalg.norm(result.x - solve_matched(H, z, 0.5, 0.5 * rv.TV())) <= result.error_bound


def test_error_message_gives_a_sufficient_kappa():
    H, K, z = create_problem_data(2)
    with pytest.raises(ValueError, match="kappa") as error_info:
        rv.solve(build_unmatched_objective(H, K, z, 0.01) + rv.L1())
    kappa = float(re.search(r"kappa = (\S+)", str(error_info.value))[1])
    assert rv.solve(build_unmatched_objective(H, K, z, kappa) + rv.L1()).converged
    assert compute_dense_constants(K @ H + 0.99 * kappa * np.eye(20))[0] < 0


def test_a_varying_back_projector_reaches_the_limit_of_the_fixed_one():
    H, K, z = create_problem_data(3)
    requested_steps = []

    def get_back_projector(step):
        requested_steps.append(step)
        # The back-projector stays constant for long enough that the iterates appear to have converged.
        return H.T if step < 1500 else K

    result = rv.solve(build_unmatched_objective(H, K, z, 4.0, varying=get_back_projector) + rv.L1())
    assert requested_steps == list(range(result.iterations))
    assert result.method == "forward-backward"
    assert np.allclose(result.x, rv.solve(build_unmatched_objective(H, K, z, 4.0) + rv.L1()).x, atol=1e-5)


def test_unmatched_preconditioning(rng):
    H, _, z = create_problem_data(4, 30, 10)
    Q = rng.uniform(1, 2, 10)
    problem = rv.SquaredL2(z) @ H + rv.SquaredL2() + rv.L1()
    exact = rv.solve(problem, tol=1e-13).x
    P = np.diag(1 / Q) + 0.02 * rng.normal(size=(10, 10))
    assert np.allclose(rv.solve(problem, method=rv.mismatch.Preconditioned(1 / Q, Q)).x, exact, atol=1e-5)
    result = rv.solve(problem, method=rv.mismatch.Preconditioned(P, Q), tol=1e-10)
    gradient = Q * (P @ (H.T @ (H @ result.x - z) + result.x))
    assert np.allclose(rv.L1().prox(result.x - gradient), result.x, atol=1e-7)
    assert 1e-4 < np.linalg.norm(result.x - exact) <= result.error_bound


def test_weights_masks_and_single_precision(rng):
    H, K, z = create_problem_data(5, 30, 10)
    mask = rng.random(30) < 0.8
    A = rv.Mask(mask) @ (2 * rv.as_operator(H).with_adjoint(K))
    result = rv.solve(rv.SquaredL2(np.float32(z * mask)) @ A)
    assert result.x.dtype == np.float32
    assert np.allclose(result.x, np.linalg.solve(2 * K[:, mask] @ H[mask], K[:, mask] @ z[mask]), atol=1e-5)
    assert np.linalg.norm(result.x - np.linalg.lstsq(2 * H[mask], z[mask])[0]) <= result.error_bound


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda H, K, z: rv.solve(build_unmatched_objective(H, K, z, 4.0), method="fista"), "no theorem"),
        (lambda H, K, z: rv.solve(build_unmatched_objective(H, K, z, 4.0), method="admm"), "no theorem"),
        (
            lambda H, K, z: rv.solve(build_unmatched_objective(H, K, z, 4.0), method=rv.ForwardBackward(1.0)),
            "convergent range",
        ),
        (
            lambda H, K, z: rv.solve(build_unmatched_objective(H, K, z, 4.0, varying=lambda n: K), method="condat-vu"),
            "varies",
        ),
        (lambda H, K, z: rv.solve(rv.L1(z) @ rv.as_operator(H).with_adjoint(K)), "only under SquaredL2"),
        (lambda H, K, z: rv.solve(rv.SquaredL2(z) @ H, method=rv.mismatch.Preconditioned(-1.0)), "preconditioner"),
        (lambda H, K, z: rv.saddle_point(rv.L1(), rv.as_operator(H).with_adjoint(K), rv.SquaredL2(z)), "only rv.solve"),
        (lambda H, K, z: rv.solve(rv.SquaredL2(z) @ rv.Operator(H.dot, K.dot, 20, 12)), "with_adjoint"),
        (lambda H, K, z: rv.as_operator(H).with_adjoint(H), "K must map"),
        (lambda H, K, z: rv.as_operator(H).with_adjoint(K.dot), "true adjoint of K"),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call(*create_problem_data(0))
