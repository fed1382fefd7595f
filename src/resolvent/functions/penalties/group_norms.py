"""Norms of the full array and of labelled groups, and their usual mixtures with the l1 norm."""

import numpy as np

from resolvent.backend.arrays import Array, compute_squared_modulus, convert_like, is_tensor, max_abs, to_numpy, zeros
from resolvent.backend.constant import Constant, DeviceCachedArray
from resolvent.backend.elementwise import multiply_elementwise
from resolvent.backend.scalars import to_python_scalar
from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.vectors import norm, sum_entries
from resolvent.functions.constraints.balls import L1Ball, L2Ball, find_l1_threshold
from resolvent.functions.function import Function, dot_with_constant
from resolvent.functions.losses.data_fidelity import as_centre, as_weights, shift_by_centre
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.functions.manifolds import Groups, Manifold
from resolvent.functions.penalties.norms import L1
from resolvent.functions.thresholding import clip_modulus, compute_ball_scaling, compute_l2_ball_scaling, safe_sqrt


class L2(Function):
    """The Euclidean norm ‖x − y‖₂ of the full array, not squared.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> L2()([3.0, 4.0])
    5.0
    """

    never_negative = True

    def __init__(self, data: ArrayLike | None = None, /, *, y: ScalarOrArray | None = None) -> None:
        self._y = as_centre("L2", data, y)
        self.data = (self._y,)
        self.shape = self._y.shape
        self.sign_symmetric = self.is_group_norm = self._y.is_zero

    def _value(self, x: Array) -> float:
        return norm(shift_by_centre(x, -1, self._y))

    def _prox(self, x: Array, step: float) -> Array:
        offset = shift_by_centre(x, -1, self._y)
        shrunk = multiply_elementwise(1 - compute_l2_ball_scaling(offset, step), offset)
        return shift_by_centre(shrunk, 1, self._y, reuse=True)

    def _evaluate_conjugate(self, v: Array) -> float:
        return dot_with_constant(v, self._y)

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return multiply_elementwise(compute_l2_ball_scaling(v, 1.0), v)

    def get_sublevel_set(self, level: float) -> Function | None:
        return None if level < 0 else L2Ball(level, self._y.original_value)


class LInf(Function):
    """The maximum norm max|x − y|.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> LInf()([3.0, -4.0])
    4.0
    """

    never_negative = True

    def __init__(self, data: ArrayLike | None = None, /, *, y: ScalarOrArray | None = None) -> None:
        self._y = as_centre("LInf", data, y)
        self.data = (self._y,)
        self.shape = self._y.shape
        self.sign_symmetric = self._y.is_zero

    def _value(self, x: Array) -> float:
        magnitudes = abs(shift_by_centre(x, -1, self._y))
        return to_python_scalar(magnitudes.max()) if is_tensor(magnitudes) else float(magnitudes.max())

    def _prox(self, x: Array, step: float) -> Array:
        offset = shift_by_centre(x, -1, self._y)
        return shift_by_centre(clip_modulus(offset, find_l1_threshold(offset, step)), 1, self._y, reuse=True)

    def _evaluate_conjugate(self, v: Array) -> float:
        return dot_with_constant(v, self._y)

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return L1Ball(1.0).nearest(v)


class GroupL2(Function):
    """The group lasso penalty: the sum over groups g of ``weights[g]·‖x[groups == g]‖₂``.

    Parameters
    ----------
    groups : array_like
        The group label of each entry, with the shape of `x`. Labels may be integers or strings.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or one per group in the order of the sorted labels. Default: 1.

    References
    ----------
    M. Yuan and Y. Lin, "Model selection and estimation in regression with grouped variables", Journal of the Royal
    Statistical Society B, 2006.

    Examples
    --------
    >>> GroupL2([0, 0, 1])([3.0, 4.0, -2.0])
    7.0
    """

    never_negative = True
    sign_symmetric = True
    is_group_norm = True
    is_homogeneous = True

    def __init__(self, groups: ArrayLike, weights: ScalarOrArray | None = None) -> None:
        labels = to_numpy(groups)
        if not labels.ndim or not labels.size:
            raise ValueError(f"groups must be an array with one label per entry of x, got shape {labels.shape}")
        distinct_labels, index = np.unique(labels, return_inverse=True)
        self.index = index.ravel()
        self.shape = labels.shape
        self.weights: Constant = as_weights(weights)
        self.constants = (self.weights,) if self.weights.is_learned else ()
        self._group_count = len(distinct_labels)
        self._device_index = DeviceCachedArray(self.index)
        if self.weights.shape not in (None, (self._group_count,)):
            raise ValueError(f"there are {self._group_count} groups, but weights has shape {self.weights.shape}")

    def _sum_by_group(self, values: Array) -> Array:
        if not is_tensor(values):
            return convert_like(np.bincount(self.index, values.reshape(-1), self._group_count), values)
        index = self._device_index.to_match(values)
        return zeros((self._group_count,), values).index_add(0, index, values.reshape(-1))

    def _broadcast_to_entries(self, per_group: Array) -> Array:
        """Give each entry the value of its group. A scalar is returned unchanged."""
        if not np.ndim(per_group):
            return per_group
        return per_group[self._device_index.to_match(per_group)].reshape(self.shape)

    def _compute_norms(self, x: Array) -> Array:
        return safe_sqrt(self._sum_by_group(compute_squared_modulus(x)))

    def _compute_scaling(self, x: Array, radius: float) -> Array:
        """Return the factor that projects each group onto the ball whose radius is `radius` times its weight."""
        return compute_ball_scaling(self._compute_norms(x), radius * self.weights.to_match(x))

    def manifold(self, point: Array) -> Manifold:
        weights = self._broadcast_to_entries(self.weights.to_match(point))
        return Groups(point, weights, lambda values: self._broadcast_to_entries(self._sum_by_group(values)))

    def gauge(self, v: Array) -> float | None:
        return max_abs(self._compute_norms(v) / self.weights.to_match(v)) if self.weights.host.all() else None

    def _value(self, x: Array) -> float:
        return sum_entries(self.weights.to_match(x) * self._compute_norms(x))

    def _prox(self, x: Array, step: float) -> Array:
        return multiply_elementwise(self._broadcast_to_entries(1 - self._compute_scaling(x, step)), x)

    def _evaluate_conjugate(self, v: Array) -> float:
        return 0.0

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return multiply_elementwise(self._broadcast_to_entries(self._compute_scaling(v, 1.0)), v)


def _combine_with_l1(l1_ratio: float, other: Function) -> Function:
    if not 0 <= l1_ratio <= 1:
        raise ValueError(f"l1_ratio must lie in [0, 1], got {l1_ratio}")
    return l1_ratio * L1() + (1 - l1_ratio) * other


def ElasticNet(*, l1_ratio: float = 0.5) -> Function:
    """The elastic net penalty l1_ratio·‖x‖₁ + (1 − l1_ratio)·½‖x‖².

    Parameters
    ----------
    l1_ratio : float, default 0.5
        The weight of the l1 norm, in [0, 1].

    Returns
    -------
    Function
        The penalty, which has a direct prox.

    References
    ----------
    H. Zou and T. Hastie, "Regularization and variable selection via the elastic net", Journal of the Royal
    Statistical Society B, 2005.

    Examples
    --------
    >>> ElasticNet(l1_ratio=0.5)([2.0, 0.0])
    2.0
    """
    return _combine_with_l1(l1_ratio, SquaredL2())


def SparseGroup(groups: ArrayLike, weights: ScalarOrArray | None = None, *, l1_ratio: float = 0.5) -> Function:
    """The sparse-group lasso penalty l1_ratio·‖x‖₁ + (1 − l1_ratio)·GroupL2(groups, weights).

    Parameters
    ----------
    groups : array_like
        The group label of each entry, with the shape of `x`.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or one per group in the order of the sorted labels. Default: 1.
    l1_ratio : float, default 0.5
        The weight of the l1 norm, in [0, 1].

    Returns
    -------
    Function
        The penalty, which has a direct prox.

    References
    ----------
    N. Simon, J. Friedman, T. Hastie and R. Tibshirani, "A sparse-group lasso", Journal of Computational and
    Graphical Statistics, 2013.

    Examples
    --------
    >>> SparseGroup([0, 0])([3.0, 4.0])
    6.0
    """
    return _combine_with_l1(l1_ratio, GroupL2(groups, weights))
