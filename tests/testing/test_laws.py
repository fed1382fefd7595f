"""The law checks detect incorrect functions, operators and maps."""

import numpy as np
import pytest

import resolvent as rv


class Square(rv.Function):
    smoothness = strong_convexity = 2.0

    def _value(self, x):
        return x @ x

    def _prox(self, x, step):
        return x / (1 + 2 * step)

    def _grad(self, x):
        return 2 * x

    def _evaluate_conjugate(self, v):
        return v @ v / 4


def test_correct_user_function_passes_and_solves():
    rv.testing.check_function(Square(), 5)
    result = rv.solve(Square() + rv.L1([0.2, 3.0]))
    assert result.x == pytest.approx([0.2, 0.5], abs=1e-3)
    assert result.guarantee.basis == "declared"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"_prox": lambda self, x, step: x / (1 + step)}, "does not minimise"),
        ({"_prox": lambda self, x, step: x / (1 + 2.1 * step)}, "does not minimise"),
        ({"_grad": lambda self, x: 1.99 * x}, "finite differences"),
        ({"_evaluate_conjugate": lambda self, v: v @ v / 2}, "conjugate"),
        ({"smoothness": 1.9}, "less smooth"),
        ({"strong_convexity": 2.1}, "less convex"),
    ],
)
def test_incorrect_function_fails(override, message):
    with pytest.raises(AssertionError, match=message):
        rv.testing.check_function(type("Incorrect", (Square,), override)(), 5)


@pytest.mark.parametrize(
    ("A", "message"),
    [
        (rv.Operator(np.cumsum, np.cumsum, 9, 9), "adjoint"),
        (rv.Operator(np.abs, np.abs, 9, 9), "not linear"),
        (rv.Operator(np.flip, np.flip, 9, 9, norm=0.99), "above its norm"),
    ],
)
def test_incorrect_operator_fails(A, message):
    with pytest.raises(AssertionError, match=message):
        rv.testing.check_operator(A)


def test_incorrect_averagedness_fails():
    with pytest.raises(AssertionError, match="averaged"):
        rv.testing.check_map(rv.Map(lambda x: -x, averaged=0.9), 3)
