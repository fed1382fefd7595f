"""Numba kernels that minimise a quadratic plus a block penalty: sweeps, Newton directions and line searches.

The quadratic is gradient·δ + δ·Hδ/2, where δ is the displacement from the expansion point. H is either stored
explicitly, or is AᵀA − mmᵀ for dense or sparse columns A with means m. `product` holds Hδ in the first case and
(Aδ, m·δ) otherwise, so every kernel accesses H only through `_correlate_column` and `_add_column`.
"""

import math

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_inline_no_refcount, jit_inline_scalar, jit_kernel
from resolvent.schemes.working_set.records import DAMPING, Face, HessianColumns, PenaltyArrays

GRAM, DENSE, SPARSE = range(3)
# Unsigned indices let Numba omit the check for negative indices.
uint = np.uint64


@jit_inline_no_refcount
def _locate_coordinate(columns: HessianColumns, k: int) -> tuple:
    """Return the column of coordinate k, and the offset of its target in `product`."""
    if columns.n_targets == 1:
        return uint(k), uint(0)
    j = uint(np.uint32(k) // np.uint32(columns.n_targets))
    return j, (uint(k) - j * uint(columns.n_targets)) * uint(columns.n_rows + 1)


@jit_inline_scalar
def _correlate_sparse_column(columns: HessianColumns, j: int, offset: int, product: Array) -> float:
    total = 0.0
    for q in range(uint(columns.starts[j]), uint(columns.starts[j + uint(1)])):
        total += columns.values[q] * product[offset + uint(columns.rows[q])]
    return total


@jit_inline_no_refcount
def _correlate_column(columns: HessianColumns, k: int, product: Array) -> float:
    """Return (Hδ)ₖ."""
    j, offset = _locate_coordinate(columns, k)
    if columns.kind == GRAM:
        return product[offset + j]
    values = columns.values
    start = uint(columns.starts[j])
    total = 0.0
    if columns.kind == DENSE:
        for i in range(uint(columns.n_rows)):
            total += values[start + i] * product[offset + i]
    else:
        total = _correlate_sparse_column(columns, j, offset, product)
    return total - columns.means[j] * product[offset + uint(columns.n_rows)]


@jit_inline_no_refcount
def _add_column(columns: HessianColumns, k: int, amount: float, product: Array) -> None:
    """Update `product` for δₖ += amount."""
    j, offset = _locate_coordinate(columns, k)
    values = columns.values
    start = uint(columns.starts[j])
    product[offset + uint(columns.n_rows)] += amount * columns.means[j]
    if columns.kind == SPARSE:
        for q in range(start, uint(columns.starts[j + uint(1)])):
            product[offset + uint(columns.rows[q])] += amount * values[q]
    else:
        for i in range(uint(columns.n_rows)):
            product[offset + i] += amount * values[start + i]


@jit_kernel
def combine_columns(columns: HessianColumns, coordinates: Array, amounts: Array) -> Array:
    """Return `product` for the δ that equals `amounts` at `coordinates` and is zero elsewhere."""
    product = np.zeros(columns.n_targets * (columns.n_rows + 1))
    for i in range(len(coordinates)):
        if amounts[i] != 0:
            _add_column(columns, coordinates[i], amounts[i], product)
    return product


@jit_kernel
def correlate_columns(columns: HessianColumns, coordinates: Array, product: Array) -> Array:
    """Return (Hδ)[coordinates]."""
    out = np.empty(len(coordinates))
    for i in range(len(coordinates)):
        out[i] = _correlate_column(columns, coordinates[i], product)
    return out


@jit_kernel
def bound_block_norms(columns: HessianColumns, starts: Array) -> Array:
    """Return the smaller of the Gershgorin and Frobenius bounds on the norm of each diagonal block of H."""
    lipschitz = np.empty(len(starts) - 1)
    product = np.zeros(columns.n_rows + 1)
    for b in range(len(lipschitz)):
        max_row_sum = squares = 0.0
        for j in range(starts[b], starts[b + 1]):
            if columns.kind != GRAM:
                _add_column(columns, j * columns.n_targets, 1.0, product)
            total = 0.0
            for other in range(starts[b], starts[b + 1]):
                if columns.kind == GRAM:
                    entry = columns.values[columns.starts[j] + other]
                else:
                    entry = _correlate_column(columns, other * columns.n_targets, product)
                total += abs(entry)
                squares += entry**2
            if columns.kind != GRAM:
                _add_column(columns, j * columns.n_targets, -1.0, product)
            max_row_sum = max(max_row_sum, total)
        lipschitz[b] = min(max_row_sum, math.sqrt(squares))
    return lipschitz


@jit_inline_no_refcount
def _sweep_coordinates(
    columns: HessianColumns, penalty: PenaltyArrays, gradient: Array, w: Array, product: Array
) -> tuple[float, int]:
    """Minimise over each coordinate in order. Return the largest relative violation and the number of sign changes."""
    violation = 0.0
    change_count = 0
    for k in range(len(w)):
        old = w[k]
        bound = penalty.lipschitz[k]
        threshold = penalty.l1[k]
        unshrunk = bound * old - gradient[k] - _correlate_column(columns, k, product)
        shrunk = max(unshrunk - threshold, 0.0) + (0.0 if penalty.positive else min(unshrunk + threshold, 0.0))
        if shrunk != 0 or old != 0:
            curvature = bound + penalty.l2[k]
            new = shrunk / curvature if bound > 0 else 0.0
            w[k] = new
            _add_column(columns, k, new - old, product)
            violation = max(violation, abs(new - old) * curvature / penalty.violation_scales[k])
            change_count += new * old <= 0
    return violation, change_count


@jit_inline_no_refcount
def _sweep_blocks(
    columns: HessianColumns, penalty: PenaltyArrays, gradient: Array, w: Array, product: Array, workspace: Array
) -> tuple[float, int]:
    """Take a proximal gradient step on each block. Return the largest violation and the number of support changes."""
    violation = 0.0
    change_count = 0
    for b in range(len(penalty.l1)):
        first = uint(penalty.starts[b])
        last = uint(penalty.starts[b + 1])
        bound = penalty.lipschitz[b]
        old_square = unshrunk_square = step_square = 0.0
        for k in range(first, last):
            unshrunk = bound * w[k] - gradient[k] - _correlate_column(columns, k, product)
            workspace[k] = max(unshrunk, 0.0) if penalty.positive else unshrunk
            old_square += w[k] ** 2
            unshrunk_square += workspace[k] ** 2
        is_active = bound > 0 and unshrunk_square > penalty.l1[b] ** 2
        if is_active or old_square > 0:
            curvature = bound + penalty.l2[b]
            shrinkage = (1 - penalty.l1[b] / math.sqrt(unshrunk_square)) / curvature if is_active else 0.0
            for k in range(first, last):
                step = shrinkage * workspace[k] - w[k]
                w[k] = shrinkage * workspace[k]
                step_square += step**2
                _add_column(columns, k, step, product)
            violation = max(violation, math.sqrt(step_square) * curvature / penalty.violation_scales[b])
            change_count += is_active != (old_square > 0)
    return violation, change_count


@jit_inline_no_refcount
def _should_continue(
    count: int,
    violation: float,
    previous_violation: float,
    change_count: int,
    target: float,
    sweeps_per_newton_step: float,
    change_threshold: float,
) -> bool:
    """Return whether sweeps should reach `target` sooner than a Newton step, or the support is still changing."""
    if violation <= target or count > 20 + 3 * sweeps_per_newton_step:
        return False
    is_faster_than_newton = violation < previous_violation and math.log(
        target / violation
    ) > sweeps_per_newton_step * math.log(violation / previous_violation)
    return count < 2 or is_faster_than_newton or change_count > change_threshold or count < sweeps_per_newton_step / 4


@jit_kernel
def run_sweeps(
    columns: HessianColumns,
    penalty: PenaltyArrays,
    gradient: Array,
    w: Array,
    product: Array,
    workspace: Array,
    target: float,
    sweeps_per_newton_step: float,
    change_threshold: float,
) -> tuple[float, int, int]:
    """Sweep until the violation is below `target` or a Newton step is preferable.

    Return the violation, the number of sweeps, and the number of support changes in the last sweep. `workspace` has
    the shape of `w`. It is None if every block is one coordinate, and `_sweep_blocks` is then not compiled.
    """
    count = 0
    previous_violation = math.inf
    while True:
        if workspace is None:
            violation, change_count = _sweep_coordinates(columns, penalty, gradient, w, product)
        else:
            violation, change_count = _sweep_blocks(columns, penalty, gradient, w, product, workspace)
        count += 1
        if not _should_continue(
            count, violation, previous_violation, change_count, target, sweeps_per_newton_step, change_threshold
        ):
            return violation, count, change_count
        previous_violation = violation


@jit_kernel
def sweep_path(
    columns: HessianColumns,
    penalty: PenaltyArrays,
    gradient: Array,
    path: Array,
    gradients: Array,
    product: Array,
    workspace: Array,
    target: float,
    value_at_zero: float,
    sweeps_per_newton_step: float,
    change_threshold: float,
    weights: Array,
    first: int,
) -> int:
    """Fill `path` and `gradients` from row `first` on, starting each row by linear extrapolation of the last two.

    H must be stored explicitly. Return the first row at which sweeps alone did not reach `target`, or len(weights).
    """
    l1 = np.empty(len(penalty.l1))
    l2 = np.empty(len(penalty.l1))
    scaled = PenaltyArrays(penalty.starts, l1, l2, l1, penalty.lipschitz, penalty.positive)
    for row in range(first, len(weights)):
        decrease = weights[row - 1] - weights[row]
        previous_decrease = weights[max(row - 2, 0)] - weights[max(row - 1, 0)]
        ratio = decrease / previous_decrease if 0 < decrease < 2 * previous_decrease else 0.0
        w = path[row]
        last_w = path[max(row - 1, 0)]
        older_w = path[max(row - 2, 0)]
        last_gradient = gradients[max(row - 1, 0)]
        older_gradient = gradients[max(row - 2, 0)]
        # Extrapolating `product` amplifies its rounding errors, so it is recomputed periodically.
        is_recomputed = row % 32 < 2 or target < 1e-8
        for k in range(len(w)):
            j, offset = _locate_coordinate(columns, k)
            extrapolated = last_gradient[k] - gradient[k] + ratio * (last_gradient[k] - older_gradient[k])
            product[offset + j] = (not is_recomputed) * extrapolated
        for k in range(len(w)):
            predicted = last_w[k] + ratio * (last_w[k] - older_w[k])
            w[k] = predicted if last_w[k] != 0 else 0.0
            amount = w[k] - (not is_recomputed) * predicted
            if amount != 0:
                _add_column(columns, k, amount, product)
        for b in range(len(l1)):
            l1[b] = weights[row] * penalty.l1[b]
            l2[b] = weights[row] * penalty.l2[b]
        # The gap is about the violation times the penalty, whose value at the last solution is −w·gradient.
        loss = value_at_zero
        penalty_value = 0.0
        for k in range(len(w)):
            loss += last_w[k] * (gradient[k] + last_gradient[k]) / 2
            penalty_value -= last_w[k] * last_gradient[k]
        is_close_to_last = row > 0 and decrease < weights[row] / 4
        row_target = target * (1 + max(loss, 0.0) / max(penalty_value, loss / 9, 1e-300) * is_close_to_last)
        violation, _, _ = run_sweeps(
            columns, scaled, gradient, w, product, workspace, row_target, sweeps_per_newton_step, change_threshold
        )
        if not violation <= row_target:
            return row
        for k in range(len(w)):
            gradients[row, k] = gradient[k] + _correlate_column(columns, k, product)
    return len(weights)


@jit_kernel
def run_reweighted_sweeps(
    columns: HessianColumns,
    penalty: PenaltyArrays,
    gradient: Array,
    w: Array,
    product: Array,
    target: float,
    abscissae: Array,
    derivatives: Array,
) -> None:
    """Run up to 30 sweeps, each with thresholds scaled by `derivatives` interpolated at the magnitudes of `w`."""
    l1 = np.empty(len(w))
    reweighted = PenaltyArrays(
        penalty.starts, l1, penalty.l2, penalty.violation_scales, penalty.lipschitz, penalty.positive
    )
    for _ in range(30):
        for k in range(len(w)):
            magnitude = min(abs(w[k]), abscissae[-1])
            i = 1
            while abscissae[i] < magnitude:
                i += 1
            fraction = (magnitude - abscissae[i - 1]) / (abscissae[i] - abscissae[i - 1])
            l1[k] = penalty.l1[k] * (derivatives[i - 1] + fraction * (derivatives[i] - derivatives[i - 1]))
        if _sweep_coordinates(columns, reweighted, gradient, w, product)[0] <= target:
            return


@jit_kernel
def _add_penalty_curvature(penalty: PenaltyArrays, face: Face, vector: Array, out: Array) -> None:
    """Add the product of the penalty's Hessian on `face` with `vector` to `out`."""
    for b in range(len(face.blocks)):
        first = uint(face.starts[b])
        last = uint(face.starts[b + 1])
        radial_part = 0.0
        for i in range(first, last):
            radial_part += face.radial[i] * vector[i]
        for i in range(first, last):
            tangential = vector[i] - radial_part * face.radial[i]
            out[i] += penalty.l2[face.blocks[b]] * vector[i] + face.curvatures[b] * tangential


@jit_kernel
def solve_newton_cg(
    columns: HessianColumns,
    penalty: PenaltyArrays,
    face: Face,
    diagonal: Array,
    target: float,
    rtol: float,
    max_iter: int,
) -> tuple[Array, int]:
    """Return a truncated Newton direction, and the number of conjugate-gradient iterations.

    The iteration stops at a violation of `target`, or at `rtol` times the initial residual. The preconditioner is
    the diagonal of H plus the exact Hessian of the penalty.
    """
    count = len(face.coordinates)
    has_scalar_blocks = len(face.coordinates) == len(face.blocks)
    inverse = np.empty(count)
    ridge = np.empty(count)
    scales = np.empty(count)
    rank_one_factors = np.empty(len(face.blocks))
    for b in range(len(face.blocks)):
        denominator = 0.0
        for i in range(face.starts[b], face.starts[b + 1]):
            ridge[i] = penalty.l2[face.blocks[b]]
            scales[i] = 1 / penalty.violation_scales[face.blocks[b]]
            diagonal_entry = diagonal[face.coordinates[i] // columns.n_targets] + ridge[i]
            inverse[i] = 1 / (diagonal_entry + face.curvatures[b]) if diagonal_entry > 0 else 0.0
            denominator += face.radial[i] ** 2 * diagonal_entry * inverse[i]
        rank_one_factors[b] = face.curvatures[b] / denominator if denominator > 0 else 0.0
    direction = np.zeros(count)
    residual = -face.gradient
    search = np.zeros(count)
    preconditioned = np.empty(count)
    initial_energy = previous_energy = 0.0
    for iteration in range(max_iter):
        energy = violation = 0.0
        for i in range(count):
            preconditioned[i] = inverse[i] * residual[i]
            violation = max(violation, abs(residual[i]) * scales[i])
        for b in range(0 if has_scalar_blocks else len(face.blocks)):
            first = uint(face.starts[b])
            last = uint(face.starts[b + 1])
            radial_part = 0.0
            for i in range(first, last):
                radial_part += face.radial[i] * preconditioned[i]
            for i in range(first, last):
                preconditioned[i] += rank_one_factors[b] * radial_part * inverse[i] * face.radial[i]
        for i in range(count):
            energy += residual[i] * preconditioned[i]
        initial_energy = initial_energy or energy
        if iteration and (violation <= target or energy <= rtol**2 * initial_energy):
            return direction, iteration
        beta = energy / previous_energy if iteration else 0.0
        for i in range(count):
            search[i] = preconditioned[i] + beta * search[i]
        search_product = combine_columns(columns, face.coordinates, search)
        hessian_product = correlate_columns(columns, face.coordinates, search_product)
        if not has_scalar_blocks:
            _add_penalty_curvature(penalty, face, search, hessian_product)
        curvature = 0.0
        for i in range(count):
            hessian_product[i] += ridge[i] * search[i] if has_scalar_blocks else 0.0
            curvature += search[i] * hessian_product[i]
        if not energy > 0:
            return direction, iteration + 1
        step = energy / max(curvature, DAMPING * energy)
        for i in range(count):
            direction[i] += step * search[i]
            residual[i] -= step * hessian_product[i]
        if curvature < DAMPING * energy:
            return direction, iteration + 1
        previous_energy = energy
    return direction, max_iter


@jit_kernel
def search_line_exactly(
    columns: HessianColumns,
    penalty: PenaltyArrays,
    coordinates: Array,
    face_gradient: Array,
    direction: Array,
    diagonal: Array,
    w: Array,
    product: Array,
) -> int:
    """Move `w` along `direction` to the first local minimum, fixing each coordinate that reaches zero.

    Return the number of coordinates that were fixed.
    """
    direction_product = combine_columns(columns, coordinates, direction)
    hessian_product = correlate_columns(columns, coordinates, direction_product)
    breakpoints = np.full(len(coordinates), np.inf)
    derivative = curvature = 0.0
    for i, k in enumerate(coordinates):
        derivative += face_gradient[i] * direction[i]
        curvature += direction[i] * (hessian_product[i] + penalty.l2[k] * direction[i])
        if w[k] * direction[i] < 0 and (penalty.l1[k] > 0 or penalty.positive):
            breakpoints[i] = -w[k] / direction[i]
    crossing = np.flatnonzero(breakpoints < 2)
    fixed_product = np.zeros(len(direction_product))
    step = 0.0
    removed_count = 0
    for i in crossing[np.argsort(breakpoints[crossing])]:
        if derivative + (breakpoints[i] - step) * curvature >= 0:
            break
        k = coordinates[i]
        component = direction[i]
        derivative += (breakpoints[i] - step) * curvature
        step = breakpoints[i]
        hessian_entry = _correlate_column(columns, k, direction_product) + penalty.l2[k] * component
        partial_derivative = face_gradient[i] + step * hessian_entry + _correlate_column(columns, k, fixed_product)
        derivative -= component * partial_derivative
        curvature += component * (component * (diagonal[k] + penalty.l2[k]) - 2 * hessian_entry)
        _add_column(columns, k, -component, direction_product)
        _add_column(columns, k, -w[k], fixed_product)
        w[k] = 0.0
        direction[i] = 0.0
        removed_count += 1
    if derivative < 0 < curvature:
        step = min(step - derivative / curvature, 2.0)
    for i, k in enumerate(coordinates):
        w[k] += step * direction[i]
    for i in range(len(product)):
        product[i] += step * direction_product[i] + fixed_product[i]
    return removed_count


@jit_kernel
def backtrack_blocks(
    columns: HessianColumns, penalty: PenaltyArrays, face: Face, direction: Array, w: Array, product: Array
) -> float:
    """Move `w` along `direction` by backtracking, and return the step. A block that would cross zero is set to zero."""
    coordinates = face.coordinates
    breakpoints = np.full(len(face.blocks), np.inf)
    norms = np.zeros(len(face.blocks))
    displacement = np.empty(len(direction))
    for b in range(len(face.blocks)):
        inward = 0.0
        for i in range(face.starts[b], face.starts[b + 1]):
            norms[b] += face.radial[i] * w[coordinates[i]]
            inward -= face.radial[i] * direction[i]
        if inward > 0 and penalty.l1[face.blocks[b]] > 0:
            breakpoints[b] = norms[b] / inward
    step = 1.0
    first_breakpoint = breakpoints.min()
    for _ in range(30):
        change = 0.0
        for b in range(len(face.blocks)):
            radial_part = squares = 0.0
            for i in range(face.starts[b], face.starts[b + 1]):
                displacement[i] = step * direction[i] if step < breakpoints[b] else -w[coordinates[i]]
                displacement[i] = max(displacement[i], -w[coordinates[i]]) if penalty.positive else displacement[i]
                radial_part += face.radial[i] * displacement[i]
                squares += displacement[i] ** 2
            # The increase of the norm above its linearisation, in a form that avoids cancellation.
            new_radial = norms[b] + radial_part
            tangential_square = max(squares - radial_part**2, 0.0)
            new_norm = math.sqrt(new_radial**2 + tangential_square)
            norm_increase = tangential_square / (new_norm + new_radial) if new_radial > 0 else new_norm - new_radial
            change += penalty.l1[face.blocks[b]] * norm_increase + penalty.l2[face.blocks[b]] * squares / 2
        step_product = combine_columns(columns, coordinates, displacement)
        hessian_product = correlate_columns(columns, coordinates, step_product)
        for i in range(len(coordinates)):
            change += displacement[i] * (face.gradient[i] + hessian_product[i] / 2)
        if change < 0:
            for i in range(len(coordinates)):
                w[coordinates[i]] += displacement[i]
            product += step_product
            return step
        step = max(step / 3, first_breakpoint) if step > first_breakpoint else step / 3
    return 0.0
