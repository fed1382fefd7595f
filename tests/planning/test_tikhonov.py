import warnings

import numpy as np
import pytest
import scipy.sparse
import torch

import resolvent as rv


def materialise_operator(A):
    units = np.eye(np.prod(A.input_shape))
    return np.transpose([A(unit.reshape(A.input_shape)).ravel() for unit in units])


def create_blur(boundary, shape=(26, 27)):
    return rv.Convolution(rv.gaussian_psf(1.0), shape, boundary=boundary)


def create_ill_conditioned_matrix(rows, columns, rng):
    left, _, right = np.linalg.svd(rng.normal(size=(rows, columns)), full_matrices=False)
    return (left * np.geomspace(1, 1e-4, len(right))) @ right


OPERATORS = {
    "primal": lambda rng: rv.as_operator(create_ill_conditioned_matrix(90, 40, rng)),
    "dual": lambda rng: rv.as_operator(scipy.sparse.csr_array(create_ill_conditioned_matrix(70, 120, rng))),
    "Fourier": lambda rng: create_blur("periodic"),
    "cosine": lambda rng: create_blur("reflect"),
    "conjugate gradients": lambda rng: create_blur("zero"),
}


@pytest.fixture(params=OPERATORS)
def case(request, rng):
    A = OPERATORS[request.param](rng)
    y = A(A.adjoint(rng.normal(size=A.output_shape))) + 0.01 * rng.normal(size=A.output_shape)
    return request.param, A, y


def test_structure_selects_the_solver_and_all_solvers_agree(case):
    name, A, y = case
    M = materialise_operator(A)
    result = rv.tikhonov(A, y, 0.01, tol=1e-14)
    assert name in result.explain()
    assert result.gap <= 1e-14
    assert result.weight == 0.01
    assert result.x.ravel() == pytest.approx(
        np.linalg.solve(M.T @ M + 0.01 * np.eye(len(M.T)), M.T @ y.ravel()), abs=1e-5
    )


def test_rules_match_their_definitions(case):
    name, A, y = case
    left, values, _ = np.linalg.svd(materialise_operator(A), full_matrices=False)
    components = left.T @ y.ravel()
    weights = np.geomspace(1e-6, 1, 1500)
    filters = values**2 / (values**2 + weights[:, None])
    squared_residuals = y.ravel() @ y.ravel() - (2 * filters - filters**2) @ components**2
    squared_norms = filters**2 @ (components / values) ** 2
    scores = squared_residuals / (y.size - filters.sum(1)) ** 2
    last_minimum = weights[np.flatnonzero(np.diff(scores) < 0)[-1] + 1]
    assert rv.tikhonov(A, y).weight == pytest.approx(last_minimum, rel=0.1 if name == "conjugate gradients" else 0.01)
    assert np.linalg.norm(A(rv.tikhonov(A, y, "discrepancy", noise=0.012).x) - y) == pytest.approx(
        0.012 * y.size**0.5, rel=1e-3
    )
    dx = np.gradient(np.log(squared_residuals))
    dy = np.gradient(np.log(squared_norms))
    curvatures = (dx * np.gradient(dy) - dy * np.gradient(dx)) / np.hypot(dx, dy) ** 3
    assert rv.tikhonov(A, y, "l-curve").weight == pytest.approx(weights[curvatures[5:-5].argmax() + 5], rel=0.02)


@pytest.mark.parametrize("shape", [(30, 12), (12, 30)])
def test_zero_weight_gives_the_minimum_norm_solution(shape, rng):
    A = rng.normal(size=(shape[0], 8)) @ rng.normal(size=(8, shape[1]))
    y = rng.normal(size=shape[0])
    assert rv.tikhonov(A, y, 0).x == pytest.approx(np.linalg.pinv(A) @ y)


def test_complex_tensor_and_zero_data_are_supported(rng):
    A = rng.normal(size=(9, 14)) + 1j * rng.normal(size=(9, 14))
    y = rng.normal(size=9)
    assert rv.tikhonov(A, y, 2).x == pytest.approx(A.conj().T @ np.linalg.solve(A @ A.conj().T + 2 * np.eye(9), y))
    image = torch.tensor(rng.random((26, 27)), dtype=torch.float32)
    assert rv.tikhonov(create_blur("periodic"), image).x.dtype == torch.float32
    assert rv.tikhonov(rv.Identity((9,)), y, 1).x == pytest.approx(y / 2)
    assert not rv.tikhonov(A, 0 * y).x.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "discrepancy"}, "needs noise"),
        ({"weight": "discrepancy", "noise": 1e-3}, "closest fit leaves"),
        ({"weight": "best"}, "one of gcv"),
        ({"weight": -1}, "at least 0"),
    ],
)
def test_invalid_option_is_rejected_by_name(options, message, rng):
    with pytest.raises(ValueError, match=message):
        rv.tikhonov(rng.normal(size=(30, 5)), rng.normal(size=30), **options)


def compute_objective(A, y, weight, x):
    x = x.astype(float)
    return (np.sum((A.astype(float) @ x - y) ** 2) + weight * x @ x) / 2


def solve_by_svd(A, y, weight):
    stacked = np.vstack([A, weight**0.5 * np.eye(A.shape[1])])
    norms = np.linalg.norm(stacked, axis=0)
    return np.linalg.lstsq(stacked / norms, np.pad(y, (0, A.shape[1])), rcond=1e-13)[0] / norms


@pytest.mark.parametrize("shape", [(40, 12), (15, 24)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gap_and_objective_describe_the_result_in_mixed_units(shape, dtype, rng):
    A = (create_ill_conditioned_matrix(*shape, rng) * np.geomspace(1e-6, 1e6, shape[1])).astype(dtype)
    y = rng.normal(size=shape[0]).astype(dtype)
    result = rv.tikhonov(A, y, 1e-9, tol=1e-5)
    objective = compute_objective(A, y, 1e-9, result.x)
    minimum = compute_objective(A, y, 1e-9, solve_by_svd(A, y, 1e-9))
    assert result.x.dtype == dtype
    assert result.objective == pytest.approx(objective, rel=1e-10)
    assert objective / minimum - 1 <= result.gap + 1e-11


def test_tolerance_beyond_float32_warns(rng):
    A = rng.normal(size=(30, 10)).astype(np.float32)
    with pytest.warns(rv.ConvergenceWarning):
        result = rv.tikhonov(A, A @ rng.normal(size=10).astype(np.float32), 1e-8)
    assert 1e-10 < result.gap < 1e-4


@pytest.mark.filterwarnings("ignore::resolvent.fixedpoint.result.ConvergenceWarning")
def test_unreachable_tolerance_returns_the_best_iterate(case):
    _, A, y = case
    expected = solve_by_svd(materialise_operator(A), y.ravel(), 1.0)
    assert rv.tikhonov(A, y, 1.0, tol=1e-17).x.ravel() == pytest.approx(expected, abs=1e-7)


def test_conjugate_gradients_do_not_ignore_columns_in_small_units(monkeypatch, rng):
    monkeypatch.setattr("resolvent.planning.ridge.systems._MAX_DENSE_ORDER", 0)
    A = rng.normal(size=(40, 3)) * [1e6, 1e6, 1e-6]
    y = rng.normal(size=40)
    with warnings.catch_warnings(action="ignore"):
        result = rv.tikhonov(A, y, 1e-14, tol=1e-8)
    minimum = compute_objective(A, y, 1e-14, solve_by_svd(A, y, 1e-14))
    assert not result.converged or result.objective == pytest.approx(minimum, rel=1e-7)
