"""Regression data for the tests of the estimators."""

import numpy as np
import pandas as pd
import scipy.sparse


def make_regression(n_samples, n_features, n_targets=None, seed=0):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(n_samples, n_features)) + rng.normal(size=(n_samples, 1))) * (
        rng.random((n_samples, n_features)) < 0.6
    )
    Y = X[:, :6] @ rng.normal(size=(6, n_targets or 1)) + 0.3 * rng.normal(size=(n_samples, n_targets or 1)) + 2
    return X, Y if n_targets else Y[:, 0]


def convert_to_int64_csc(X):
    X = scipy.sparse.csc_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def convert_to_duplicated_csr(X):
    X = scipy.sparse.csr_array(X)
    return scipy.sparse.csr_array((X.data.repeat(2) / 2, X.indices.repeat(2), 2 * X.indptr), X.shape)


MATRIX_FORMATS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "big-endian": lambda X: X.astype(">f8"),
    "frame": pd.DataFrame,
    "CSR": scipy.sparse.csr_matrix,
    "CSC with 64-bit indices": convert_to_int64_csc,
    "repeated entries": convert_to_duplicated_csr,
}
