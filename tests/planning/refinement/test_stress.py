"""A sample of the seeded hard problems against CVXPY. `tests/stress_problems.py` runs any number of them."""

import pytest
from stress_problems import check_seed, draw_problem

from resolvent import UnsuitableError


@pytest.mark.parametrize("seed", range(100))
def test_default_method_is_accurate_or_says_that_it_is_not(seed):
    problem, result, violations = check_seed(seed)
    assert violations == []
    # Only an optimum of zero may be out of reach: rounding the solution then costs more than tol times the floor.
    assert result.converged or problem.build_reference is None or "floor" in result.outcome


@pytest.mark.parametrize("seed", range(100, 120))
@pytest.mark.parametrize("method", ["admm", "chambolle-pock", "condat-vu", "fista"])
def test_named_methods_claim_no_false_accuracy(seed, method):
    try:
        violations = check_seed(seed, method=method, max_iter=60 if method == "fista" else 400)[2]
    except UnsuitableError:
        pytest.skip(f"{method} does not take this sum")
    assert violations == []


@pytest.mark.parametrize("seed", [seed for seed in range(120, 150) if draw_problem(seed).build_reference])
def test_certify_gives_a_gap(seed):
    _, result, violations = check_seed(seed, certify=True)
    assert violations == []
    assert result.gap is not None
    assert result.guarantee.accuracy == "certified"
