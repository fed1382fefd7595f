"""A scheme written with only the public API runs in `solve` and `compare`."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import resolvent as rv


def compute_norm(x):
    return math.sqrt(float((x * x).sum()))


class UserIteration(rv.Iteration):
    name = "user-method"

    def __init__(self, problem, step_size, nu):
        self.problem = problem
        self.step_size = step_size
        self.averaged = rv.Bound(1 / (2 - step_size * nu / 2), "declared")

    def create_initial_state(self):
        return (self.problem.x0,)

    def step(self, z, assess):
        (x,) = z
        splitting = self.problem.splitting
        next_x = splitting.simple.prox(x - self.step_size * splitting.smooth.grad(x), self.step_size)
        if not assess:
            return (next_x,), None
        assessment = self.problem.objective.assess(next_x)
        assert isinstance(assessment, rv.Assessment)
        assessment.residual = compute_norm(next_x - x) / math.sqrt(self.step_size)
        assessment.size = compute_norm(next_x) / math.sqrt(self.step_size)
        return (next_x,), assessment

    def describe(self):
        return ["Step: written by the user."]


@dataclass(frozen=True)
class UserScheme(rv.Scheme):
    name = "user-method"
    step_factor: float = 1.0

    def create_iteration(self, problem):
        assert isinstance(problem, rv.Problem)
        splitting = problem.splitting
        if splitting.composite:
            raise self.build_unsuitable_error(repr(splitting.composite[0]), "it has no direct prox")
        nu = splitting.smooth.lipschitz(problem.x0).value
        return UserIteration(problem, self.step_factor / nu, nu)


def build_data_term(convert=np.asarray):
    rng = np.random.default_rng(0)
    return rv.SquaredL2(convert(rng.normal(size=40))) @ convert(rng.normal(size=(40, 20)))


@pytest.fixture
def lasso():
    return build_data_term() + 3 * rv.L1()


@pytest.fixture
def minimum(lasso):
    return rv.solve(lasso, tol=1e-13).objective


@pytest.mark.parametrize(
    "options", [{}, {"relaxation": 1.4}, {"acceleration": "inertia"}, {"acceleration": "anderson"}], ids=str
)
def test_solve_reaches_the_tolerance(lasso, minimum, options):
    result = rv.solve(lasso, method=UserScheme(), tol=1e-9, **options)
    assert result.converged
    assert result.method == "user-method"
    assert result.objective == pytest.approx(minimum, rel=1e-9)
    assert "written by the user" in result.explain()


def test_solve_passes_tensors(minimum):
    result = rv.solve(build_data_term(torch.tensor) + 3 * rv.L1(), method=UserScheme())
    assert isinstance(result.x, torch.Tensor)
    assert result.objective == pytest.approx(minimum, rel=1e-6)


def test_solve_resumes(lasso, minimum):
    with pytest.warns(rv.ConvergenceWarning):
        partial = rv.solve(lasso, method=UserScheme(), max_iter=3)
    result = rv.solve(lasso, method=UserScheme(), resume=partial)
    assert result.objective == pytest.approx(minimum, rel=1e-6)


def test_a_relaxation_beyond_the_declared_limit_is_refused(lasso):
    with pytest.raises(ValueError, match=r"outside \(0, 1.5\)"):
        rv.solve(lasso, method=UserScheme(), relaxation=1.6)


def test_compare_labels_scheme_objects_by_repr(lasso, minimum):
    comparison = rv.compare(lasso, [UserScheme(), UserScheme(1.8), "fista"])
    assert list(comparison.results) == ["UserScheme(step_factor=1.0)", "UserScheme(step_factor=1.8)", "fista"]
    assert [result.objective for result in comparison.results.values()] == pytest.approx([minimum] * 3, rel=1e-6)


def test_an_unsuitable_problem_is_refused(lasso):
    problem = lasso + rv.L1() @ np.random.default_rng(1).normal(size=(5, 20))
    with pytest.raises(rv.UnsuitableError, match=r"user-method cannot take .*no direct prox"):
        rv.solve(problem, method=UserScheme())
    assert list(rv.compare(problem, [UserScheme(), "admm"]).refused) == ["UserScheme(step_factor=1.0)"]


def test_a_scheme_without_create_iteration_is_refused(lasso):
    class Incomplete(rv.Scheme):
        name = "incomplete"

    with pytest.raises(NotImplementedError, match="Incomplete must implement create_iteration"):
        rv.solve(lasso, method=Incomplete())
