"""The regression data sets: three public and four synthetic."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

NAMES = "tiny", "colon", "leukemia", "a9a", "correlated", "tall", "sparse"


def _create_correlated_design(
    rng: np.random.Generator, n_samples: int, n_features: int, correlation: float
) -> np.ndarray:
    X = rng.normal(size=(n_features, n_samples))
    for j in range(1, n_features):
        X[j] = correlation * X[j - 1] + np.sqrt(1 - correlation**2) * X[j]
    return X.T


def _add_targets(rng: np.random.Generator, X: Any, support_size: int) -> tuple[Any, np.ndarray]:
    """Return X and y, with `support_size` nonzero true coefficients and a signal-to-noise ratio of 3."""
    w = np.zeros(X.shape[1])
    w[rng.choice(len(w), support_size, replace=False)] = rng.normal(size=support_size)
    y = X @ w
    return X, y + y.std() / 3 * rng.normal(size=len(y))


@functools.lru_cache(3)
def load_dataset(name: str, data_directory: Path, seed: int) -> tuple[Any, np.ndarray]:
    """Return X and y. X is in Fortran order or CSC format, the native layouts of the peers."""
    rng = np.random.default_rng(seed)
    if name in ("colon", "leukemia"):
        with np.load(data_directory / "regression" / f"{name}.npz") as file:
            X = file["X"]
            y = file["y"].astype(float)
        return np.asfortranarray((X - X.mean(0)) / X.std(0)), y
    if name == "a9a":
        from sklearn.datasets import load_svmlight_file

        X, y = load_svmlight_file(data_directory / "regression" / "a9a.bz2", n_features=123)
        return _to_int32_csc(X), y
    if name == "tiny sparse":
        X, y = load_dataset("tiny", data_directory, seed)
        return _to_int32_csc(scipy.sparse.csc_matrix(X)), y
    if name == "sparse":
        X = scipy.sparse.random(20_000, 1_000_000, 2.5e-4, "csc", rng=rng, data_rvs=rng.standard_normal)
        return _add_targets(rng, _to_int32_csc(X), 5000)
    n_samples, n_features, support_size = {
        "tiny": (100, 20, 5),
        "correlated": (1000, 5000, 100),
        "tall": (100_000, 200, 40),
    }[name]
    return _add_targets(rng, _create_correlated_design(rng, n_samples, n_features, 0.6), support_size)


def _to_int32_csc(X: Any) -> Any:
    X = X.tocsc()
    return scipy.sparse.csc_matrix((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape)
