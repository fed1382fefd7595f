import pytest

import resolvent as rv
from resolvent.schemes.scheme import Scheme


class UserScheme(Scheme):
    name = "user-scheme"

    def create_iteration(self, problem):
        return rv.ForwardBackward().create_iteration(problem)


@pytest.fixture
def problem(rng):
    return rv.SquaredL2(rng.normal(size=10)) @ rng.normal(size=(10, 15)) + rv.L1()


def test_compare_plots_every_applicable_method(problem, tmp_path):
    comparison = rv.compare(problem, ["auto", "fista", "gradient", rv.ADMM(1.0)])
    first, *others = comparison.results.values()
    assert all(other.objective == pytest.approx(first.objective, rel=1e-6) for other in others)
    assert len(comparison.figure.axes[0].lines) == 3
    assert "not differentiable" in str(comparison)
    comparison.save(tmp_path / "comparison.png")
    assert (tmp_path / "comparison.png").stat().st_size > 10_000


def test_compare_accepts_user_schemes_and_numbers_repeated_labels(problem):
    comparison = rv.compare(problem, ["fista", UserScheme(), UserScheme()])
    assert list(comparison.results) == ["fista", "user-scheme", "user-scheme (2)"]
    assert comparison.results["user-scheme"].objective == pytest.approx(comparison.results["fista"].objective, rel=1e-5)
    assert list(rv.compare(problem, UserScheme()).results) == ["user-scheme"]


@pytest.mark.parametrize(("methods", "message"), [([], "at least one method"), (["gradient"], "not differentiable")])
def test_compare_rejects_methods_that_do_not_apply(problem, methods, message):
    with pytest.raises(ValueError, match=message):
        rv.compare(problem, methods)
