"""One primal-dual step for total variation with bounds and a quadratic or l1 data term, in one pass over memory.

Images have the shape (channel, row, column), where the rows of a volume run through y and then z. `extents` is
(height, depth). The dual variable has the shape (component, channel, row, column). `axes` is a tuple with one entry
per component; only its length is used, to specialise the compiled code.
"""

import math
from collections.abc import Sequence

import numpy as np

from resolvent.backend.arrays import Array, get_epsilon
from resolvent.backend.cpu.buffer_pool import allocate_aligned_zeros
from resolvent.backend.cpu.jit import is_kernel_compatible, jit_inline, jit_kernel
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.fixedpoint.iteration import Assessment
from resolvent.functions.calculus.scaling import split_weight
from resolvent.functions.function import Function, GroupNorm, Pointwise, Term
from resolvent.functions.penalties.norms import L1
from resolvent.operators.filters.gradient import Gradient


@jit_inline
def _get_dual_rows(dual: Array, channel: int, z_row: int, y_row: int, x_row: int, axes: tuple) -> tuple:
    """Return one row of each of the z, y and x components. Those of absent axes are never read."""
    rank = len(axes)
    return dual[0, channel, z_row], dual[max(rank - 2, 0), channel, y_row], dual[rank - 1, channel, x_row]


@jit_inline
def _get_forward_rows(x: Array, channel: int, row: int, height: int, depth: int) -> tuple:
    """Return a row and its successors in y and z. A last row is its own successor, so its difference is zero."""
    next_y = row + 1 if (row + 1) % height else row
    next_z = row + height if (row // height + 1) % depth else row
    return x[channel, row], x[channel, next_y], x[channel, next_z]


@jit_inline
def _compute_differences(rows: tuple, i: int, right: int, scales: tuple, axes: tuple) -> tuple:
    """Return the scaled forward differences in z, y and x at column `i`, whose successor is column `right`."""
    current, next_y, next_z = rows
    zero = current.dtype.type(0)
    return (
        scales[0] * (next_z[i] - current[i]) if len(axes) > 2 else zero,
        scales[1] * (next_y[i] - current[i]) if len(axes) > 1 else zero,
        scales[2] * (current[right] - current[i]),
    )


@jit_inline
def _get_dual_entries(duals: tuple, i: int, axes: tuple) -> tuple:
    zero = duals[2].dtype.type(0)
    return duals[0][i] if len(axes) > 2 else zero, duals[1][i] if len(axes) > 1 else zero, duals[2][i]


@jit_inline
def _add_differences(duals: tuple, rows: tuple, i: int, right: int, scales: tuple, axes: tuple) -> tuple:
    """Return the dual vector at column `i` plus the scaled forward differences."""
    vz, vy, vx = _get_dual_entries(duals, i, axes)
    gz, gy, gx = _compute_differences(rows, i, right, scales, axes)
    return vz + gz, vy + gy, vx + gx


@jit_inline
def _sum_squares(vector: tuple) -> float:
    return vector[0] * vector[0] + vector[1] * vector[1] + vector[2] * vector[2]


@jit_inline
def _write_relaxed(row: Array, i: int, new: float, overrelaxation: float | None) -> None:
    """Store `new` in `row[i]`, extrapolated by `overrelaxation`, which is the relaxation factor minus 1, or None."""
    row[i] = new if overrelaxation is None else new + overrelaxation * (new - row[i])


@jit_inline
def _project_dual(
    duals: tuple, i: int, vector: tuple, square: float, ball: tuple, isotropic: bool, axes: tuple
) -> None:
    """Store the projection of `vector`, whose squared norm is `square`. `ball` is (radius, overrelaxation)."""
    radius, overrelaxation = ball
    factor = radius / np.sqrt(max(square, radius * radius))
    if len(axes) > 2:
        _write_relaxed(
            duals[0], i, factor * vector[0] if isotropic else min(max(vector[0], -radius), radius), overrelaxation
        )
    if len(axes) > 1:
        _write_relaxed(
            duals[1], i, factor * vector[1] if isotropic else min(max(vector[1], -radius), radius), overrelaxation
        )
    _write_relaxed(
        duals[2], i, factor * vector[2] if isotropic else min(max(vector[2], -radius), radius), overrelaxation
    )


@jit_inline
def _update_dual_row(
    dual: Array,
    x: Array,
    row: int,
    extents: tuple,
    scales: tuple,
    ball: tuple,
    isotropic: bool,
    squares: Array,
    axes: tuple,
) -> None:
    """Take the dual step on one row of all channels. `squares` is a workspace of one row."""
    last = x.shape[2] - 1
    is_coupled = len(x) > 1
    if is_coupled:
        squares[:] = 0
        for channel in range(len(x)):
            duals = _get_dual_rows(dual, channel, row, row, row, axes)
            rows = _get_forward_rows(x, channel, row, *extents)
            for i in range(last):
                squares[i] += _sum_squares(_add_differences(duals, rows, i, i + 1, scales, axes))
            squares[last] += _sum_squares(_add_differences(duals, rows, last, last, scales, axes))
    for channel in range(len(x)):
        duals = _get_dual_rows(dual, channel, row, row, row, axes)
        rows = _get_forward_rows(x, channel, row, *extents)
        for i in range(last):
            vector = _add_differences(duals, rows, i, i + 1, scales, axes)
            _project_dual(duals, i, vector, squares[i] if is_coupled else _sum_squares(vector), ball, isotropic, axes)
        vector = _add_differences(duals, rows, last, last, scales, axes)
        _project_dual(duals, last, vector, squares[last] if is_coupled else _sum_squares(vector), ball, isotropic, axes)


@jit_inline
def _get_adjoint_rows(dual: Array, channel: int, row: int, extents: tuple, axes: tuple) -> tuple:
    """Return the dual rows at `row` and at its predecessors. A first row follows the last, where the dual is zero."""
    height, depth = extents
    previous_y = row - 1 if row % height else row + height - 1
    previous_z = row - height if row // height % depth else row + (depth - 1) * height
    return _get_dual_rows(dual, channel, row, row, row, axes), _get_dual_rows(
        dual, channel, previous_z, previous_y, row, axes
    )


@jit_inline
def _apply_adjoint(adjoint_rows: tuple, i: int, left: int, scales: tuple, axes: tuple) -> float:
    """Return the scaled adjoint of the gradient at column `i`, whose predecessor is column `left`."""
    current, previous = adjoint_rows
    total = scales[2] * (previous[2][left] - current[2][i])
    if len(axes) > 1:
        total += scales[1] * (previous[1][i] - current[1][i])
    if len(axes) > 2:
        total += scales[0] * (previous[0][i] - current[0][i])
    return total


@jit_inline
def _get_optional_row(array: Array, channel: int, row: int) -> Array:
    return None if array is None else array[channel, row]


@jit_inline
def _apply_soft_threshold(value: float, threshold: float | None) -> float:
    return value if threshold is None else value - min(max(value, -threshold), threshold)


@jit_inline
def _update_primal(rows: tuple, dampings: Array, i: int, adjoint_value: float, scalars: tuple) -> None:
    """Take the primal step at column `i`. If `dampings` is not None, it replaces the damping in `scalars`."""
    x, extrapolated, center = rows
    scalar_damping, threshold, theta, overrelaxation, lower, upper = scalars
    damping = scalar_damping if dampings is None else dampings[i]
    old = x[i]
    new = min(
        max(center[i] + damping * _apply_soft_threshold(old - center[i] - adjoint_value, threshold), lower), upper
    )
    _write_relaxed(x, i, new, overrelaxation)
    extrapolated[i] = new + theta * (new - old)


@jit_kernel
def _sweep_rows(
    start: int,
    stop: int,
    x: Array,
    extrapolated: Array,
    dual: Array,
    center: Array,
    dampings: Array,
    extents: tuple,
    dual_scales: tuple,
    primal_scales: tuple,
    scalars: tuple,
    ball: tuple,
    isotropic: bool,
    axes: tuple,
    halo: int,
    halo_only: bool,
) -> None:
    """Take one primal-dual step on the rows from `start` to `stop`.

    The last `halo` rows of a chunk read the next chunk, so an earlier call with `halo_only` takes their dual step.
    """
    squares = np.empty(x.shape[2], x.dtype)
    last = x.shape[2] - 1
    first_halo_row = stop if stop == x.shape[1] else stop - halo
    for row in range(first_halo_row if halo_only else start, stop):
        if halo_only or row < first_halo_row:
            _update_dual_row(dual, extrapolated, row, extents, dual_scales, ball, isotropic, squares, axes)
        for channel in range(0 if halo_only else len(x)):
            adjoint_rows = _get_adjoint_rows(dual, channel, row, extents, axes)
            rows = x[channel, row], extrapolated[channel, row], center[channel, row]
            row_dampings = _get_optional_row(dampings, channel, row)
            _update_primal(rows, row_dampings, 0, _apply_adjoint(adjoint_rows, 0, last, primal_scales, axes), scalars)
            for i in range(last):
                _update_primal(
                    rows, row_dampings, i + 1, _apply_adjoint(adjoint_rows, i + 1, i, primal_scales, axes), scalars
                )


@jit_inline
def _compute_tv_terms(
    duals: tuple, rows: tuple, i: int, right: int, scales: tuple, isotropic: bool, axes: tuple
) -> tuple:
    """Return the squared norm (if anisotropic, the l1 norm) of the differences, and their dot product with the dual."""
    vz, vy, vx = _get_dual_entries(duals, i, axes)
    gz, gy, gx = _compute_differences(rows, i, right, scales, axes)
    return _sum_squares((gz, gy, gx)) if isotropic else abs(gz) + abs(gy) + abs(gx), vz * gz + vy * gy + vx * gx


@jit_inline
def _compute_fidelity_terms(x: float, center: float, shift: float, lower: float, upper: float) -> tuple:
    """Return twice the quadratic and twice its Fenchel-Young gap, computed from differences to avoid cancellation."""
    excess = x - center + shift
    clipped = min(max(-shift, lower - center), upper - center) + shift
    return (x - center) * (x - center), excess * excess - clipped * clipped


@jit_kernel
def _sum_gap_terms(
    start: int,
    stop: int,
    x: Array,
    dual: Array,
    center: Array,
    extents: tuple,
    scales: tuple,
    shift_scales: tuple,
    bounds: tuple,
    isotropic: bool,
    axes: tuple,
) -> tuple[float, float, float, float]:
    """Return the sums of both `_compute_fidelity_terms`, the total variation and ⟨dual, ∇x⟩ over a range of rows."""
    squares = np.empty(x.shape[2], x.dtype)
    last = x.shape[2] - 1
    fidelity = fidelity_gap = tv = pairing = 0.0
    for row in range(start, stop):
        squares[:] = 0
        for channel in range(len(x)):
            adjoint_rows = _get_adjoint_rows(dual, channel, row, extents, axes)
            rows = _get_forward_rows(x, channel, row, *extents)
            data = center[channel, row]
            for i in range(last):
                square, product = _compute_tv_terms(adjoint_rows[0], rows, i, i + 1, scales, isotropic, axes)
                squares[i] += square
                pairing += product
            for i in range(last):
                value, gap = _compute_fidelity_terms(
                    rows[0][i + 1], data[i + 1], _apply_adjoint(adjoint_rows, i + 1, i, shift_scales, axes), *bounds
                )
                fidelity, fidelity_gap = fidelity + value, fidelity_gap + gap
            square, product = _compute_tv_terms(adjoint_rows[0], rows, last, last, scales, isotropic, axes)
            value, gap = _compute_fidelity_terms(
                rows[0][0], data[0], _apply_adjoint(adjoint_rows, 0, last, shift_scales, axes), *bounds
            )
            squares[last] += square
            fidelity, fidelity_gap, pairing = fidelity + value, fidelity_gap + gap, pairing + product
        for i in range(last + 1):
            tv += np.sqrt(squares[i]) if isotropic else squares[i]
    return fidelity, fidelity_gap, tv, pairing


class FusedDenoising:
    """Runs the fused kernels for `form` + l1_weight·‖x − form.center‖₁ + `groups`∘`gradient`."""

    def __init__(
        self, form: Pointwise, l1_weight: float, groups: GroupNorm, gradient: Gradient, channel_count: int
    ) -> None:
        shape = gradient.input_shape
        rank = len(gradient.axes)
        self._layout = (channel_count, math.prod(shape[:-1]) // channel_count, shape[-1])
        self._scalar_type = form.center.dtype.type
        self._center = form.center.reshape(self._layout)
        self._curvature = form.curvature
        self._l1_weight = l1_weight
        self._tv_weight = groups.weight
        self._isotropic = groups.axes > 0
        lower = -np.inf if form.lower is None else form.lower
        upper = np.inf if form.upper is None else form.upper
        self._bounds = self._scalar_type(lower), self._scalar_type(upper)
        self._axes = (0,) * rank
        self._spacing = (1.0,) * (3 - rank) + gradient.spacing
        self._extents = shape[-2] if rank > 1 else 1, shape[-3] if rank > 2 else 1
        self._halo = self._extents[0] if rank > 2 else 1
        slabs = split_range(self._layout[1] // self._halo, 4 * form.center.size)
        self._chunks = [(start * self._halo, stop * self._halo) for start, stop in slabs]
        # With one curvature per pixel, the dampings are cached for the last primal step size.
        self._dampings: Array = None
        self._dampings_tau = math.nan

    @classmethod
    def try_create(
        cls, direct: Function, terms: Sequence[Term], x: Array, any_data_fidelity: bool = False
    ) -> "FusedDenoising | None":
        """Return an instance for `direct` + Σ `terms`, or None if the kernels do not apply.

        `any_data_fidelity` also accepts one curvature per pixel, or the l1 norm; `assess` supports neither.
        """
        penalty, gradient = terms[0]
        form = direct.get_pointwise_form(x)
        l1_weight = 0.0
        weight, loss = split_weight(direct)
        if any_data_fidelity and type(loss) is L1 and loss.weights.scalar_value:
            form = Pointwise(0.0, loss.y.to_match(x))
            l1_weight = weight * loss.weights.scalar_value
        if (
            len(terms) > 1
            or form is None
            or not isinstance(gradient, Gradient)
            or not is_kernel_compatible(x, form.center)
        ):
            return None
        groups = penalty.get_group_norm(x.ndim + 1)
        rank = len(gradient.axes)
        has_scalar_bounds = all(isinstance(bound, float | None) for bound in (form.lower, form.upper))
        if any_data_fidelity and not l1_weight:
            is_curvature_supported = is_kernel_compatible(x, form.curvature)
        else:
            is_curvature_supported = isinstance(form.curvature, float)
        has_trailing_axes = rank <= 3 and gradient.axes[0] == x.ndim - rank and not gradient.periodic
        if not (has_scalar_bounds and is_curvature_supported and has_trailing_axes):
            return None
        if not groups or groups.axes > 1 + (rank < x.ndim):
            return None
        return cls(form, l1_weight, groups, gradient, x.shape[0] if groups.axes == 2 else 1)

    def start(self, x0: Array) -> tuple[Array, Array, Array]:
        """Allocate the state (x, extrapolated x, dual variable) at `x0`."""
        x, extrapolated = allocate_aligned_zeros(x0.shape, x0), allocate_aligned_zeros(x0.shape, x0)
        x[...] = extrapolated[...] = x0
        return x, extrapolated, allocate_aligned_zeros((len(self._axes), *x0.shape), x0)

    def _compute_scales(self, factor: float) -> tuple:
        """Return `factor` divided by the pixel spacing in z, y and x."""
        scalar = self._scalar_type
        dz, dy, dx = self._spacing
        return scalar(factor / dz), scalar(factor / dy), scalar(factor / dx)

    def step_in_place(
        self,
        x: Array,
        extrapolated: Array,
        dual: Array,
        tau: float,
        sigma: float,
        theta: float,
        relaxation: float = 1.0,
    ) -> None:
        """Take the dual step `sigma` at `extrapolated`, then the primal step `tau`, then extrapolate by `theta`."""
        scalar = self._scalar_type
        layout = self._layout
        is_uniform = isinstance(self._curvature, float)
        if not is_uniform and self._dampings_tau != tau:
            self._dampings = (1 / (1 + scalar(tau) * self._curvature)).reshape(layout)
            self._dampings_tau = tau
        overrelaxation = None if relaxation == 1 else scalar(relaxation - 1)
        damping = scalar(1 / (1 + tau * self._curvature) if is_uniform else 1)
        threshold = scalar(tau * self._l1_weight) if self._l1_weight else None
        arguments = (
            x.reshape(layout),
            extrapolated.reshape(layout),
            dual.reshape(-1, *layout),
            self._center,
            self._dampings,
            self._extents,
            self._compute_scales(sigma),
            self._compute_scales(tau),
            (damping, threshold, scalar(theta), overrelaxation, *self._bounds),
            (scalar(self._tv_weight), overrelaxation),
            self._isotropic,
            self._axes,
            self._halo,
        )
        for chunk in self._chunks[:-1]:
            _sweep_rows(*chunk, *arguments, True)
        run_parallel(_sweep_rows, self._chunks, *arguments, False)

    def assess(self, x: Array, dual: Array) -> Assessment:
        """Return the objective without its constant term, and the lower bound from the duality gap."""
        arrays = x.reshape(self._layout), dual.reshape(-1, *self._layout), self._center
        scales = self._compute_scales(1.0), self._compute_scales(1 / self._curvature)
        sums = run_parallel(
            _sum_gap_terms, self._chunks, *arrays, self._extents, *scales, self._bounds, self._isotropic, self._axes
        )
        fidelity, fidelity_gap, tv, pairing = map(sum, zip(*sums))
        objective = self._curvature * fidelity / 2 + self._tv_weight * tv
        gap = self._curvature * fidelity_gap / 2 + self._tv_weight * tv - pairing
        # Each entry's contribution was rounded in the data's precision, and the dual may exceed its ball by as much.
        return Assessment(x, objective=objective, lower=objective - gap - 8 * get_epsilon(x) * objective)
