import itertools

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn.covariance import graphical_lasso

import resolvent as rv


class LogDet(rv.Function):
    def _value(self, x):
        eigenvalues = np.linalg.eigvalsh((x + x.T) / 2)
        return -np.log(eigenvalues).sum() if eigenvalues[0] > 0 and np.allclose(x, x.T) else np.inf

    def _prox(self, x, step):
        eigenvalues, vectors = np.linalg.eigh((x + x.T) / 2)
        return (vectors * ((eigenvalues + np.sqrt(eigenvalues**2 + 4 * step)) / 2)) @ vectors.T


class Entropy(rv.Function):
    separable = True

    def _value(self, x):
        return scipy.special.xlogy(x, x).sum() if x.min() >= 0 else np.inf

    def _prox(self, x, step):
        return step * scipy.special.wrightomega(x / step - 1 - np.log(step))

    def nearest(self, x):
        return np.maximum(x, 0)


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_graphical_lasso_has_exact_zeros_in_any_order(rng, order):
    covariance = np.corrcoef(rng.normal(size=(8, 20)))
    terms = LogDet(), rv.Linear(covariance), 0.15 * rv.L1(weights=1 - np.eye(8))
    result = rv.solve(sum(terms[index] for index in order))
    expected = graphical_lasso(covariance, 0.15, tol=1e-8, enet_tol=1e-10)[1]
    assert np.array_equal(result.x == 0, expected == 0)


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_overlapping_sparse_terms_keep_their_zeros(rng, order):
    y = rng.normal(size=(6, 6))
    terms = rv.SquaredL2(y) @ rv.Diagonal(1 + rng.random((6, 6))), 1.2 * rv.L21(0), 1.2 * rv.L21(1)
    problem = sum(terms[index] for index in order)
    expected = rv.solve(problem, tol=1e-10).x
    result = rv.solve(problem, certify=False)
    assert 0 < np.count_nonzero(abs(expected) < 1e-7) < 36
    assert np.array_equal(result.x == 0, abs(expected) < 1e-7)


@pytest.mark.parametrize("method", ["loris-verhoeven", "combettes-pesquet", "condat-vu", "davis-yin"])
def test_named_methods_return_exact_zeros(rng, method):
    problem = rv.SquaredL2(rng.normal(size=20)) @ rng.normal(size=(20, 30)) + 3 * rv.L1()
    assert np.array_equal(rv.solve(problem, method=method).x == 0, rv.solve(problem).x == 0)


def test_solution_lies_in_a_declared_domain():
    size = 12
    grid = np.linspace(0, 1, size)
    source, target = np.exp(-((grid - 0.3) ** 2) / 0.02), np.exp(-((grid - 0.7) ** 2) / 0.05)
    marginals = np.r_[source / source.sum(), target / target.sum()]
    ones, identity = np.ones((1, size)), scipy.sparse.eye(size)
    A = scipy.sparse.vstack([scipy.sparse.kron(identity, ones), scipy.sparse.kron(ones, identity)]).tocsr()
    cost = ((grid[:, None] - grid) ** 2).ravel()
    result = rv.solve(rv.Linear(cost) + 0.01 * Entropy() + rv.L2Ball(0.0, marginals) @ A)
    assert result.x.min() >= 0
    assert np.linalg.norm(A @ result.x - marginals) <= 1e-6 * np.linalg.norm(marginals)
