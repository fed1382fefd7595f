"""The problem of one layer, against CVXPY."""

from functools import partial

import cvxpy as cp
import numpy as np
import pytest
import scipy.special
import torch

import resolvent as rv
from resolvent.functions.penalties.activations import compute_preimage

SQUASH = 8 / (3 * np.sqrt(3))
ETA = 0.05
BATCH_SIZE = 12


def _compute_row_norms(y):
    return np.linalg.norm(y, axis=1, keepdims=True)


def _centre_rows(d):
    return d - cp.sum(d, axis=1, keepdims=True) @ np.ones((1, d.shape[1])) / d.shape[1]


def _compute_saturated_error(a, y, cap):
    return cp.multiply(y < cap, cp.pos(a - y)) + cp.multiply(y > 0, cp.pos(y - a))


# Each activation R, and its inclusion error e(a, y) up to the sign, as a function of the original output y.
ACTIVATIONS = {
    (None, None): (lambda a: a, lambda a, y: a - y),
    ("relu", None): (lambda a: np.maximum(a, 0), lambda a, y: _compute_saturated_error(a, y, np.inf)),
    ("capped_relu", 1.0): (lambda a: np.clip(a, 0, 1), lambda a, y: _compute_saturated_error(a, y, 1)),
    ("leaky_relu", 0.2): (lambda a: np.maximum(a, 0.2 * a), lambda a, y: a - np.minimum(y, y / 0.2)),
    ("elu", 0.5): (
        lambda a: np.where(a > 0, a, 0.5 * np.expm1(a)),
        lambda a, y: a - np.where(y > 0, y, np.log1p(y / 0.5)),
    ),
    ("sigmoid", None): (scipy.special.expit, lambda a, y: a - scipy.special.logit(y)),
    ("tanh", None): (np.tanh, lambda a, y: a - np.arctanh(y)),
    ("elliot", None): (lambda a: a / (1 + abs(a)), lambda a, y: a - y / (1 - abs(y))),
    ("softmax", None): (lambda a: scipy.special.softmax(a, axis=1), lambda a, y: _centre_rows(a - np.log(y))),
    ("squash", None): (
        lambda a: SQUASH * _compute_row_norms(a) * a / (1 + _compute_row_norms(a) ** 2),
        lambda a, y: a - y / np.sqrt(_compute_row_norms(y) * (SQUASH - _compute_row_norms(y))),
    ),
}


@pytest.fixture
def layer(rng):
    inputs = rng.normal(size=(36, 6)) @ (np.eye(6) + 0.3 * rng.normal(size=(6, 6))) + 0.3
    return 0.7 * rng.normal(size=(3, 6)) * rng.random((3, 6)), 0.3 * rng.normal(size=3), inputs


def compute_batch_errors(layer, activation, weight, bias):
    """Return Σ‖e‖²/|B| for each mini-batch, as CVXPY expressions."""
    (activate, compute_inclusion_error) = ACTIVATIONS[activation]
    inputs = layer[2]
    outputs = activate(inputs @ layer[0].T + (0 if layer[1] is None else layer[1]))
    residual = compute_inclusion_error(inputs @ weight.T + np.ones((len(inputs), 1)) @ bias[None], outputs)
    return [
        cp.sum_squares(residual[start : start + BATCH_SIZE]) / BATCH_SIZE for start in range(0, len(inputs), BATCH_SIZE)
    ]


def compute_max_error(layer, activation, result):
    return max(
        error.value
        for error in compute_batch_errors(layer, activation, cp.Constant(result.weight), cp.Constant(result.bias))
    )


def solve_with_cvxpy(layer, activation):
    weight = cp.Variable(layer[0].shape)
    bias = cp.Constant(np.zeros(3)) if layer[1] is None else cp.Variable(3)
    constraints = [error <= ETA for error in compute_batch_errors(layer, activation, weight, bias)]
    cp.Problem(cp.Minimize(cp.sum(cp.abs(weight))), constraints).solve(cp.CLARABEL)
    return weight.value


def create_convex_recipe(solver, **options):
    return rv.nn.Recipe(solver, reweightings=0, refit=False, **options)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_both_solvers_of_the_convex_problem_match_cvxpy(layer, activation):
    expected = solve_with_cvxpy(layer, activation)
    solve = partial(rv.nn.sparsify_layer, *layer, *activation, eta=ETA, batch_size=BATCH_SIZE)
    graph_result = solve(method=create_convex_recipe("graph", tol=1e-7, max_iter=5000))
    # The published solver's error is inversely proportional to the number of projection steps.
    with pytest.warns(rv.ConvergenceWarning):
        subgradient_result = solve(
            method=create_convex_recipe("subgradient", tol=1e-7, max_iter=60, projection_steps=90)
        )
    assert np.allclose(graph_result.weight, expected, atol=1e-3)
    assert np.array_equal(graph_result.weight == 0, abs(expected) < 1e-5)
    assert (graph_result.weight == 0).any()
    assert compute_max_error(layer, activation, graph_result) == pytest.approx(ETA, rel=1e-5)
    assert abs(subgradient_result.weight).sum() == pytest.approx(abs(expected).sum(), rel=0.01)
    assert np.allclose(subgradient_result.weight, expected, atol=0.02)
    assert subgradient_result.violation == pytest.approx(
        max(compute_max_error(layer, activation, subgradient_result) - ETA, 0), abs=1e-9
    )
    assert subgradient_result.violation <= 0.03 * ETA


def test_layer_without_bias_returns_no_bias(layer):
    layer = layer[0], None, layer[2]
    result = rv.nn.sparsify_layer(
        *layer, "relu", eta=ETA, batch_size=BATCH_SIZE, method=create_convex_recipe("graph", tol=1e-7)
    )
    assert result.bias is None
    assert np.allclose(result.weight, solve_with_cvxpy(layer, ("relu", None)), atol=1e-3)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_default_method_is_feasible_and_as_sparse_as_l1_optimum(layer, activation):
    result = rv.nn.sparsify_layer(*layer, *activation, eta=ETA, batch_size=BATCH_SIZE)
    assert compute_max_error(layer, activation, result) <= ETA
    assert result.violation == 0
    assert np.count_nonzero(result.weight) <= np.count_nonzero(abs(solve_with_cvxpy(layer, activation)) > 1e-5)


@pytest.mark.parametrize("activation", [(None, None), ("relu", None), ("softmax", None)], ids=str)
def test_refit_is_near_optimal_on_its_support(layer, activation):
    result = rv.nn.sparsify_layer(*layer, *activation, sparsity=0.6)
    weight = cp.Variable((3, 6))
    bias = cp.Variable(3)
    mean = sum(compute_batch_errors(layer, activation, cp.multiply(weight, result.weight != 0), bias)) / 3
    best = cp.Problem(cp.Minimize(mean)).solve(cp.CLARABEL)
    assert np.count_nonzero(result.weight) == 7
    assert best <= result.eta <= 1.1 * best


def test_correlated_inputs_allow_accurate_sparse_layer(rng):
    inputs = rng.normal(size=(400, 10)) @ rng.normal(size=(10, 10))
    # Each input is duplicated, so one weight can replace two.
    inputs = np.hstack([inputs, inputs])
    weight = rng.uniform(0.5, 1, size=(4, 20))
    result = rv.nn.sparsify_layer(weight, None, inputs + 1e-3 * rng.normal(size=inputs.shape), sparsity=0.5)
    assert np.linalg.norm(inputs @ (result.weight - weight).T) < 0.1 * np.linalg.norm(inputs @ weight.T)


def test_truncated_run_warns_and_reports_violation(layer):
    method = create_convex_recipe("subgradient", max_iter=30, projection_steps=1)
    with pytest.warns(rv.ConvergenceWarning, match="max_iter"):
        result = rv.nn.sparsify_layer(*layer, "relu", eta=ETA, batch_size=BATCH_SIZE, method=method)
    assert not result.converged
    assert result.violation == pytest.approx(compute_max_error(layer, ("relu", None), result) - ETA)
    assert result.violation > 0


def test_dtype_is_preserved_and_inputs_are_not_modified(layer):
    tensors = [torch.tensor(array, dtype=torch.float32) for array in layer]
    result = rv.nn.sparsify_layer(*tensors, "relu", sparsity=0.5)
    assert result.weight.dtype == result.bias.dtype == torch.float32
    assert all(np.allclose(tensor, array, atol=1e-6) for tensor, array in zip(tensors, layer))


@pytest.mark.parametrize("activation", [key for key in ACTIVATIONS if key[0]], ids=str)
def test_preimage_projection_preserves_activation_output(rng, activation):
    pre_activation, other = 2 * rng.normal(size=(2, 5, 4))
    preimage = compute_preimage(pre_activation, *activation)
    activate = ACTIVATIONS[activation][0]
    assert np.allclose(activate(preimage.nearest(other)), activate(pre_activation))
    rv.testing.check_prox(preimage)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 90}, "fraction below 1"),
        ({"sparsity": 0.5, "eta": 0.1}, "not both"),
        ({"eta": 0.0}, "above 0"),
        ({"method": "obs"}, "auto, convex, sis"),
        ({"activation": "gelu"}, "not proxes"),
        ({"inputs": np.ones((4, 5))}, r"\(3, 6\), \(4, 5\)"),
        ({"inputs": np.full((4, 6), np.nan)}, "inputs"),
    ],
)
def test_invalid_arguments_are_rejected(layer, options, message):
    with pytest.raises(ValueError, match=message):
        rv.nn.sparsify_layer(**dict(zip(("weight", "bias", "inputs"), layer)) | options)
