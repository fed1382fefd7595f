import re

import numpy as np
import oracles
import pytest

import resolvent as rv
from resolvent.linalg.cholesky import create_exact_solver
from resolvent.linalg.conjugate_gradients import IterativeLeastSquares
from resolvent.linalg.least_squares import QuadraticTerm
from resolvent.linalg.majorised import MajorisedLeastSquares
from resolvent.operators.transforms.sensing import Flatten


def test_solve_does_not_modify_its_targets(rng):
    operators = [Flatten((40, 40)), rv.Identity((40, 40))]
    targets = [rng.normal(size=1600), rng.normal(size=(40, 40))]
    system = create_exact_solver([], operators, targets[0])
    expected = (targets[0].reshape(40, 40) + targets[1]) / 2
    system.set_weights([1.0, 1.0])
    assert np.allclose(system.solve(targets)[0], expected)
    assert np.allclose(system.solve(targets)[0], expected)


def solve_dense(terms):
    """Return the minimiser of the sum of `terms`, by `np.linalg.lstsq` on their explicit matrices."""
    shape = terms[0].operator.input_shape
    matrix = np.vstack([term.weight**0.5 * oracles.build_dense_matrix(term.operator, shape) for term in terms])
    rhs = np.concatenate([term.weight**0.5 * term.target.ravel() for term in terms])
    return np.linalg.lstsq(matrix, rhs)[0].reshape(shape)


def create_terms(fixed_operator, varying_operator, rng):
    return [
        QuadraticTerm(weight, operator, rng.normal(size=operator.output_shape))
        for weight, operator in ((0.7, fixed_operator), (1.3, varying_operator))
    ]


PSF = np.outer([1.0, 2.0, 1.0], [1.0, 3.0, 1.0])
ENTRIES = np.random.default_rng(1).normal(size=(20, 120))


@pytest.mark.parametrize(
    ("fixed_operator", "varying_operator", "description"),
    [
        (rv.Convolution(PSF, (6, 5), "reflect"), rv.Gradient((6, 5)), "cosine transforms"),
        (rv.Convolution(PSF, (6, 5)), rv.Gradient((6, 5), boundary="periodic"), "Fourier transforms"),
        (rv.Downsample((6, 4), 2, PSF), rv.Identity((6, 4)), "aliases"),
        (rv.as_operator(ENTRIES.T), rv.Identity(20), "^a Cholesky factorisation$"),
        (rv.as_operator(ENTRIES), rv.Identity(120), "rows"),
        (rv.Diagonal(ENTRIES[0]), rv.Gradient(120), "banded"),
    ],
    ids=["cosine", "fourier", "aliased", "dense", "wide", "banded"],
)
def test_exact_solvers_match_dense_least_squares(fixed_operator, varying_operator, description, rng):
    fixed, varying = create_terms(fixed_operator, varying_operator, rng)
    solver = create_exact_solver([fixed], [varying_operator], np.zeros(fixed_operator.input_shape))
    solver.set_weights([varying.weight])
    x, operator_outputs = solver.solve([varying.target])
    assert re.search(description, solver.description)
    assert np.allclose(x, solve_dense([fixed, varying]))
    if 0 in operator_outputs:
        assert np.allclose(operator_outputs[0], varying_operator(x))


@pytest.mark.parametrize("solver_class", [IterativeLeastSquares, MajorisedLeastSquares])
def test_repeated_inexact_steps_converge_to_the_minimiser(solver_class, rng):
    A = rv.Radon((6, 6), [0.1, 1.0, 2.0])
    fixed, varying = create_terms(5 * rv.Identity((6, 6)), A, rng)
    x0 = np.zeros(A.input_shape)
    solver = solver_class.try_create([fixed], [A], x0)
    solver.set_weights([varying.weight])
    memory = solver.create_memory(x0)
    for _ in range(200):
        step = solver.step([varying.target], memory, 1.0, True)
        memory = step.memory
    assert np.allclose(step.x, solve_dense([fixed, varying]))
