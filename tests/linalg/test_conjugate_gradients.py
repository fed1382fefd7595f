import numpy as np

from resolvent.linalg.conjugate_gradients import solve_cg


def test_cg_solves_a_positive_definite_system(rng):
    A = rng.normal(size=(12, 8))
    rhs = rng.normal(size=8)
    x, iteration_count = solve_cg(lambda v: A.T @ (A @ v), rhs, 1e-12, 100)
    assert np.allclose(A.T @ A @ x, rhs)
    assert iteration_count < 20


def test_cg_stops_at_negative_curvature():
    x, iteration_count = solve_cg(np.negative, np.ones(3), 1e-12, 100)
    assert not x.any()
    assert iteration_count == 0
