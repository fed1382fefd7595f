"""The l1 norm, and the sum of Euclidean norms along axes."""

from collections.abc import Sequence

from resolvent.backend.arrays import Array, compute_squared_modulus, get_namespace, max_abs
from resolvent.backend.cpu.buffer_pool import empty_like
from resolvent.backend.cpu.jit import is_kernel_compatible
from resolvent.backend.vectors import can_view_as_real, sum_entries
from resolvent.functions.constraints.balls import L1Ball
from resolvent.functions.function import Function, GroupNorm, dot_with_constant
from resolvent.functions.losses.data_fidelity import DataFidelity
from resolvent.functions.manifolds import Groups, Manifold, Signs
from resolvent.functions.penalties.group_kernels import (
    project_groups,
    reshape_to_groups,
    shrink_groups,
    sum_group_norms,
)
from resolvent.functions.thresholding import clip_modulus, compute_ball_scaling, safe_sqrt, soft_threshold
from resolvent.operators.filters.gradient import as_axes


class L1(DataFidelity):
    """The l1 norm Σ weights·|x − y|, with the modulus for complex entries.

    Parameters
    ----------
    data : array_like, optional
        The centre `y`, passed by position. A non-zero scalar is rejected, since it could be meant as a weight.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> L1().prox([3.0, -0.5], 1.0)
    array([2., 0.])
    """

    @property
    def is_homogeneous(self) -> bool:  # type: ignore[override]
        return self.y.is_zero

    def _evaluate_penalty(self, residual: Array) -> Array:
        return abs(residual)

    def _shrink_residual(self, residual: Array, step: Array) -> Array:
        return soft_threshold(residual, step)

    def _evaluate_conjugate(self, v: Array) -> float:
        return dot_with_constant(v, self.y)

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return clip_modulus(v, self.weights.to_match(v))

    def manifold(self, point: Array) -> Manifold:
        return Signs(point, self.weights.to_match(point), self.y.to_match(point))

    def gauge(self, v: Array) -> float | None:
        return max_abs(v / self.weights.to_match(v)) if self.y.is_zero and self.weights.host.all() else None

    def get_sublevel_set(self, level: float) -> Function | None:
        if not self.weights.scalar_value or level < 0:
            return None
        return L1Ball(level / self.weights.value, self.y.original_value)

    def get_group_norm(self, ndim: int) -> GroupNorm | None:
        return GroupNorm(self.weights.value, 0) if self.y.is_zero and self.weights.shape is None else None


class L21(Function):
    """The mixed l2,1 norm: the sum of the Euclidean norms taken along `axis`.

    Parameters
    ----------
    axis : int or sequence of int, default 0
        The axes that each group spans. The sum runs over the other axes.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> L21()([[3.0, 0.0], [4.0, 1.0]])
    6.0
    """

    never_negative = True
    sign_symmetric = True
    is_group_norm = True
    is_homogeneous = True

    def __init__(self, axis: int | Sequence[int] = 0) -> None:
        if isinstance(axis, float):
            raise TypeError(f"axis must be an integer, got {axis}; for a weight write {axis} * rv.L21()")
        self.axis = axis
        self._form_by_ndim: dict[int, GroupNorm | None] = {}

    def get_group_norm(self, ndim: int) -> GroupNorm | None:
        if ndim not in self._form_by_ndim:
            axes = sorted(as_axes(self.axis, ndim, "axis"))
            self._form_by_ndim[ndim] = GroupNorm(1.0, len(axes)) if axes == list(range(len(axes))) else None
        return self._form_by_ndim[ndim]

    def _get_kernel_form(self, x: Array) -> GroupNorm | None:
        """Return the layout of the groups if the compiled kernels accept `x`, and None otherwise."""
        return self.get_group_norm(x.ndim) if is_kernel_compatible(x) or can_view_as_real(x) else None

    def _compute_norms(self, x: Array) -> Array:
        axes = as_axes(self.axis, x.ndim, "axis")
        return safe_sqrt(get_namespace(x).sum(compute_squared_modulus(x), axis=axes, keepdims=True))

    def _value(self, x: Array) -> float:
        form = self._get_kernel_form(x)
        return sum_group_norms(reshape_to_groups(x, form.axes)) if form else sum_entries(self._compute_norms(x))

    def _prox(self, x: Array, step: float) -> Array:
        form = self._get_kernel_form(x)
        if form is None:
            return x * (1 - compute_ball_scaling(self._compute_norms(x), step))
        groups = reshape_to_groups(x, form.axes)
        return shrink_groups(groups, empty_like(groups), step).reshape(x.shape)

    def _evaluate_conjugate(self, v: Array) -> float:
        return 0.0

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        form = self._get_kernel_form(v)
        return project_groups(v, form.axes, 1.0) if form else v * compute_ball_scaling(self._compute_norms(v), 1.0)

    def manifold(self, point: Array) -> Manifold:
        xp = get_namespace(point)
        axes = as_axes(self.axis, point.ndim, "axis")
        return Groups(point, 1.0, lambda values: xp.broadcast_to(xp.sum(values, axis=axes, keepdims=True), point.shape))

    def gauge(self, v: Array) -> float:
        return max_abs(self._compute_norms(v))
