"""The interior-point method on the conic form of each function, against first-order runs on the function's prox."""

import numpy as np
import pytest

import resolvent as rv
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.planning.refinement.conic_terms import has_conic_form
from resolvent.planning.refinement.iteration import refine_solution
from resolvent.schemes.scheme import Problem

rng = np.random.default_rng(1)
SHAPE = (3, 4)
REAL = rng.normal(size=SHAPE)
COMPLEX = REAL + 1j * rng.normal(size=SHAPE)
WEIGHTS = rng.random(SHAPE) * (rng.random(SHAPE) < 0.8)
LABELS = np.sign(rng.normal(size=SHAPE))
GROUPS = rng.integers(4, size=SHAPE)
FLATTEN = rv.Operator(np.ravel, lambda vector: vector.reshape(SHAPE), SHAPE, 12)


def list_common_functions(y):
    return [
        rv.SquaredL2(y, weights=WEIGHTS),
        rv.L1(y, weights=WEIGHTS),
        rv.Huber(y, 0.3, weights=WEIGHTS),
        0.7 * rv.L2(y),
        rv.LInf(y),
        rv.Linear(y),
        0.5 * rv.L21(1),
        rv.GroupL2(GROUPS, [0.5, 0, 1, 2]),
        0.2 * rv.TV(),
        rv.HuberTV(delta=0.2),
        rv.L1().translated(y),
        rv.L1() @ rv.Diagonal(WEIGHTS),
        rv.Distance(rv.L1Ball(1.0)),
        rv.SquaredDistance(rv.L2Ball(1.0, y)),
        rv.L1Ball(2.0, y),
        rv.L2Ball(1.0, y),
        rv.L2Ball(0.0, y),
        rv.LInfBall(0.5, y),
        rv.HalfSpace(y, -3.0),
    ]


REAL_ONLY = [
    rv.Pinball(REAL, 0.2, weights=WEIGHTS),
    rv.Hinge(LABELS, weights=WEIGHTS),
    rv.Logistic(LABELS, weights=WEIGHTS),
    rv.Poisson(rng.poisson(2, SHAPE), 2.0, 0.5, weights=WEIGHTS),
    rv.Box(np.where(WEIGHTS > 0.5, -np.inf, 0.0), np.where(WEIGHTS > 0, 0.3, 0.0)),
    rv.NonNegative(),
    rv.Simplex(2.0),
    rv.Simplex(axis=0),
    rv.AffineSet(rng.normal(size=(3, 12)), [1.0, 2.0, 3.0]) @ FLATTEN,
    rv.TV1D() @ FLATTEN,
]
CASES = [(f, float) for f in list_common_functions(REAL) + REAL_ONLY]
CASES += [(f, complex) for f in list_common_functions(COMPLEX)]


@pytest.mark.parametrize(("function", "dtype"), CASES, ids=repr)
def test_conic_form_has_the_same_minimum(function, dtype, monkeypatch):
    target = 2 * np.flip(COMPLEX if dtype is complex else REAL)
    total = rv.SquaredL2(target) + function
    problem = Problem(total.terms(SHAPE), np.zeros(SHAPE, dtype))
    assert has_conic_form(problem.terms)
    refinement = refine_solution(problem, problem.x0, ObjectiveError(1e-8, 1e-10), is_single=False)

    monkeypatch.setattr("resolvent.planning.refinement.verification.has_conic_form", lambda terms: False)
    expected = rv.solve(total, tol=1e-9)
    assert refinement.gap <= 1e-8
    assert refinement.lower_bound == pytest.approx(expected.objective, rel=1e-7)
    assert refinement.best.objective == pytest.approx(expected.objective, rel=1e-7)


def test_subclass_has_no_conic_form():
    class ShiftedL1(rv.L1):
        def _value(self, x):
            return super()._value(x) + 1

    assert not has_conic_form(ShiftedL1().terms(SHAPE))
