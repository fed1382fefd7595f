"""`find_zero` and `saddle_point` on complementarity problems and matrix games."""

import numpy as np
import pytest
import scipy.optimize

import resolvent as rv

RNG = np.random.default_rng(7)
MATRIX = RNG.normal(size=(6, 6))
OFFSET = RNG.normal(size=6)
SKEW = MATRIX - MATRIX.T
DEFINITE = MATRIX @ MATRIX.T / 6 + np.eye(6) + SKEW / 3


@pytest.mark.parametrize(
    ("operators", "expected_method"),
    [
        ((rv.affine_map(DEFINITE, OFFSET), rv.NonNegative()), "forward-backward"),
        ((rv.NonNegative(), rv.linear_resolvent(DEFINITE, OFFSET)), "douglas-rachford"),
        ((rv.NonNegative(), rv.linear_resolvent(DEFINITE / 2), rv.affine_map(DEFINITE / 2, OFFSET)), "davis-yin"),
        ((rv.affine_map(SKEW), rv.affine_map(DEFINITE - SKEW, OFFSET), rv.NonNegative()), "tseng"),
    ],
)
def test_linear_complementarity_problem(operators, expected_method):
    result = rv.find_zero(*operators, x0=np.ones(6))
    assert result.method == expected_method
    assert result.guarantee.kind == "fixed point"
    assert np.allclose(np.minimum(result.x, DEFINITE @ result.x + OFFSET), 0, atol=1e-6)


def compute_game_value(payoff):
    """Return min over x of max(payoff @ x) on the simplex, from a linear program in (x, value)."""
    row_count, column_count = payoff.shape
    cost = np.eye(column_count + 1)[-1]
    return scipy.optimize.linprog(
        cost,
        A_ub=np.c_[payoff, -np.ones(row_count)],
        b_ub=np.zeros(row_count),
        A_eq=[1 - cost],
        b_eq=[1],
        bounds=[(0, None)] * column_count + [(None, None)],
    ).fun


PAYOFFS = [RNG.normal(size=(8, 11)), np.array([[0.0, 1, -2], [-1, 0, 3], [2, -3, 0]])]


@pytest.mark.parametrize("payoff", PAYOFFS)
def test_matrix_game_as_saddle_point(payoff):
    result = rv.saddle_point(rv.Simplex(), payoff, rv.Simplex())
    x, v = result.x
    assert result.gap <= 1e-6
    assert (payoff @ x).max() - (v @ payoff).min() < 1e-6
    assert result.objective == pytest.approx(compute_game_value(payoff), abs=1e-6)


@pytest.mark.parametrize("payoff", PAYOFFS)
def test_matrix_game_as_monotone_inclusion(payoff):
    column_strategy, row_strategy = rv.unknowns(*payoff.shape[::-1])
    constraints = rv.Simplex() @ column_strategy + rv.Simplex() @ row_strategy
    z = rv.find_zero(rv.skew_map(payoff), constraints, x0=np.ones(sum(payoff.shape))).x
    assert row_strategy(z) @ payoff @ column_strategy(z) == pytest.approx(compute_game_value(payoff), abs=1e-6)


def test_smooth_saddle_point():
    x, v = rv.saddle_point(rv.SquaredL2(OFFSET), MATRIX, rv.SquaredL2(), tol=1e-12).x
    assert np.allclose(x, np.linalg.solve(np.eye(6) + MATRIX.T @ MATRIX, OFFSET), atol=1e-5)
    assert np.allclose(v, MATRIX @ x, atol=1e-5)


@pytest.mark.parametrize(
    ("operators", "options", "message"),
    [
        ((rv.affine_map(-np.eye(6)),), {}, "cocoercive, or monotone"),
        ((rv.affine_map(np.eye(6)),), {"step": 2}, r"range \(0, 2\)"),
        ((rv.affine_map(SKEW), rv.L1(), rv.L2()), {}, "beside two resolvents"),
    ],
)
def test_invalid_arguments_are_rejected(operators, options, message):
    with pytest.raises(ValueError, match=message):
        rv.find_zero(*operators, x0=OFFSET, **options)
