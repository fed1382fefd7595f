import numpy as np
import pytest
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg

import resolvent as rv


def test_large_norms_are_estimated_from_above(rng):
    matrix = rng.normal(size=(600, 700))
    bound = rv.as_operator(scipy.sparse.linalg.aslinearoperator(matrix)).get_norm_bound()
    assert bound.basis == "estimated"
    assert 1 <= bound.value / np.linalg.norm(matrix, 2) <= 1.011


@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
def test_large_sparse_products(sparse_format, rng, force_multiple_chunks):
    matrix = scipy.sparse.random_array((700, 900), density=0.11, format=sparse_format, random_state=rng)
    A = rv.as_operator(matrix)
    x = rng.normal(size=900)
    y = rng.normal(size=700)
    assert np.allclose(A(x), matrix @ x)
    assert np.allclose(A.H(y), y @ matrix)
    assert np.allclose(A(1j * x), 1j * A(x))
