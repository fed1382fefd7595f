"""The training data of a fit and its validation, which follows scikit-learn's rules."""

import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_array, validate_data

from resolvent.backend.arrays import max_abs
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import require_magnitude
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import is_sparse, to_double_precision
from resolvent.schemes.working_set.design import Design, get_design

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

type MatrixLike = ArrayLike | sparray | spmatrix | LinearOperator
"""The argument X: an array, a data frame, a sparse matrix, or a matrix that is sharded into row blocks."""

FLOAT_DTYPES = [np.float64, np.float32]
SPARSE_FORMATS = ["csc", "csr"]


class TrainingData(NamedTuple):
    X: Any
    y: np.ndarray
    sample_weight: np.ndarray

    def select_rows(self, indices: np.ndarray) -> "TrainingData":
        return TrainingData(self.X[indices], self.y[indices], self.sample_weight[indices])

    @property
    def normalised_sample_weight(self) -> np.ndarray:
        """`sample_weight` divided by its sum."""
        total = self.sample_weight.sum()
        if not total > 0:
            raise ValueError("sample_weight is zero for all samples of a fit; at least one must be positive")
        return self.sample_weight / total

    @property
    def targets(self) -> np.ndarray:
        """`y` in float64, with shape (n_targets, n_samples)."""
        return np.array(self.y.T, float, order="C", ndmin=2)


def promote_local_matrix(X: Any) -> Any:
    """Return a local matrix in float64. A sharded design is returned unchanged."""
    return X if isinstance(X, Design) else to_double_precision(X)


def get_remote_design(X: Any) -> Design | None:
    """Return the design of a sharded matrix, or None if X is not an operator."""
    design = X if isinstance(X, Design) else get_design(X)
    if isinstance(X, LinearOperator) and not (design and design.is_remote):
        raise TypeError(f"X must be a matrix, or one sharded into blocks of real rows; got {X!r}")
    return design


def _is_already_valid(X: Any, y: Any, multi_output: bool) -> bool:
    """Return whether scikit-learn's validation would accept X and y without converting them."""
    if not (type(y) is np.ndarray and (type(X) is np.ndarray or (is_sparse(X) and X.format in SPARSE_FORMATS))):
        return False
    has_valid_shapes = (
        X.ndim == 2 and X.shape[1] and y.size and y.shape[:1] == X.shape[:1] and y.ndim <= 1 + multi_output
    )
    return bool(has_valid_shapes and X.dtype in FLOAT_DTYPES and y.dtype.kind in "fi" and np.isfinite(y).all())


def validate_training_data(
    estimator: Any, X: Any, y: Any, sample_weight: Any, *, multi_output: bool, y_numeric: bool = True
) -> TrainingData:
    """Validate the arguments of `fit`, and set `n_features_in_` on `estimator`.

    X is neither copied nor scanned for NaN: the first pass of the solver detects non-finite entries.
    """
    y_options = {"multi_output": multi_output, "y_numeric": y_numeric}
    if _is_already_valid(X, y, multi_output):
        # scikit-learn's validation takes longer than a small fit.
        estimator.n_features_in_ = X.shape[1]
        vars(estimator).pop("feature_names_in_", None)
    elif design := get_remote_design(X):
        X = design
        y = validate_data(estimator, y=y, **y_options)
        estimator.n_features_in_ = design.n_features
        if len(y) != design.n_samples:
            raise ValueError(f"X has {design.n_samples} samples, but y has {len(y)}")
    else:
        x_options = {"accept_sparse": SPARSE_FORMATS, "dtype": FLOAT_DTYPES, "ensure_all_finite": False}
        X, y = validate_data(estimator, X, y, **x_options, **y_options)
        y = check_array(y, ensure_2d=False, dtype=float, input_name="y") if y_numeric else y
    weights = validate_weights(sample_weight, len(y), "sample_weight")
    if y_numeric:
        require_magnitude(max_abs(y), "y")
    if sample_weight is not None:
        require_magnitude(weights.max(), "sample_weight")
    return TrainingData(X, y, weights)


def validate_weights(weights: Any, count: int, name: str) -> np.ndarray:
    """Return `count` non-negative float64 weights from an array, a scalar, or None for ones."""
    if weights is None:
        return np.ones(count)
    if isinstance(weights, float) and 0 <= weights < np.inf:
        return np.full(count, weights)
    array = np.full(count, weights) if isinstance(weights, numbers.Real) else weights
    array = check_array(array, ensure_2d=False, dtype=float, order="C", copy=True, input_name=name)
    if array.shape != (count,):
        raise ValueError(f"{name} has shape {array.shape}, but {count} values are needed")
    if array.min() < 0:
        raise ValueError(f"{name} must not be negative, but its smallest value is {array.min():g}")
    return array


def validate_fraction(value: Any, name: str) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
    return float(value)


def parse_groups(groups: Any, n_features: int) -> np.ndarray:
    """Return the zero-based group index of each feature, from any form of the parameter `groups`."""
    if isinstance(groups, numbers.Integral):
        if int(groups) < 1:
            raise ValueError(f"groups must be at least 1 if it is a group size, got {groups}")
        return np.arange(n_features) // int(groups)
    if isinstance(groups, str) or not hasattr(groups, "__len__") or not len(groups):
        raise ValueError(f"groups must be a size, a list of sizes, lists of columns or labels, got {groups!r}")
    if np.ndim(next(iter(groups))):
        members = np.concatenate(list(groups))
        sizes = list(map(len, groups))
        if not np.array_equal(np.sort(members), np.arange(n_features)) or not all(sizes):
            raise ValueError(
                f"groups must contain each of the columns 0 to {n_features - 1} exactly once, and no empty group"
            )
        return np.repeat(np.arange(len(groups)), sizes)[np.argsort(members)]
    values = np.asarray(groups)
    are_sizes = values.dtype.kind in "iu" and values.min() > 0 and values.sum() == n_features
    if are_sizes and len(values) == n_features > 1:
        raise ValueError(
            f"groups of all ones is ambiguous: pass groups=1 for single features, or groups={n_features} for one group"
        )
    if are_sizes:
        return np.repeat(np.arange(len(values)), values)
    if len(values) != n_features:
        raise ValueError(
            f"groups has {len(values)} entries: they are neither {n_features} labels nor sizes that sum to {n_features}"
        )
    return np.unique(values, return_inverse=True)[1]
