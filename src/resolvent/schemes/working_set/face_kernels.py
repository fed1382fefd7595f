"""Numba kernels that build the face on which the objective is smooth, and the matrices of a Newton step on it."""

import math

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_kernel
from resolvent.schemes.working_set.records import DAMPING, Face, HessianColumns, PenaltyArrays

# Unsigned indices let Numba omit the check for negative indices.
uint = np.uint64


@jit_kernel
def build_face(penalty: PenaltyArrays, gradient: Array, w: Array) -> Face:
    """Return the face of `w`. The caller must add the Hessian's product with the displacement to its gradient."""
    coordinates = np.empty(len(w), np.int64)
    radial = np.empty(len(w))
    face_gradient = np.empty(len(w))
    starts = np.zeros(len(w) + 1, np.int64)
    blocks = np.empty(len(w), np.int64)
    curvatures = np.empty(len(w))
    count = block_count = 0
    for b in range(len(penalty.l1)):
        norm = 0.0
        for k in range(penalty.starts[b], penalty.starts[b + 1]):
            norm += w[k] ** 2
        if norm > 0:
            norm = math.sqrt(norm)
            for k in range(penalty.starts[b], penalty.starts[b + 1]):
                if w[k] != 0 or not penalty.positive:
                    coordinates[count] = k
                    radial[count] = w[k] / norm
                    face_gradient[count] = gradient[k] + penalty.l2[b] * w[k] + penalty.l1[b] * radial[count]
                    count += 1
            blocks[block_count] = b
            starts[block_count + 1] = count
            curvatures[block_count] = penalty.l1[b] / norm if count > starts[block_count] + 1 else 0.0
            block_count += 1
    return Face(
        coordinates[:count],
        starts[: block_count + 1],
        blocks[:block_count],
        face_gradient[:count],
        radial[:count],
        curvatures[:block_count],
    )


@jit_kernel
def build_face_hessian(columns: HessianColumns, penalty: PenaltyArrays, face: Face) -> Array:
    """Return the damped Hessian of the objective on `face`, for a Gram model with one target."""
    coordinates = face.coordinates
    hessian = np.empty((len(coordinates), len(coordinates)))
    for b in range(len(face.blocks)):
        for i in range(face.starts[b], face.starts[b + 1]):
            row = hessian[i]
            source = columns.values[columns.starts[coordinates[i]] :]
            for other in range(len(coordinates)):
                row[other] = source[uint(coordinates[other])]
            row[i] += DAMPING * row[i] + penalty.l2[face.blocks[b]] + face.curvatures[b]
            for other in range(face.starts[b], face.starts[b + 1]):
                row[other] -= face.curvatures[b] * face.radial[i] * face.radial[other]
    return hessian


@jit_kernel
def scale_block_columns(
    first: int,
    last: int,
    columns: HessianColumns,
    intercept_column: Array,
    face: Face,
    tangential_scales: Array,
    radial_scales: Array,
) -> Array:
    """Return, as rows, the centred dense columns of the active blocks from `first` to `last`.

    Each block is multiplied by `radial_scales` in its radial direction and by `tangential_scales` in the others.
    """
    offset = face.starts[first]
    n_rows = columns.n_rows
    out = np.empty((face.starts[last] - offset, n_rows))
    radial = np.empty(n_rows)
    for b in range(first, last):
        for i in range(n_rows):
            radial[i] = 0.0
        for position in range(face.starts[b], face.starts[b + 1]):
            j = face.coordinates[position]
            row = out[position - offset]
            source = columns.values[columns.starts[j] :]
            mean = columns.means[j]
            radial_factor = face.radial[position]
            for i in range(n_rows):
                row[i] = source[i] - mean * intercept_column[i]
                radial[i] += radial_factor * row[i]
        for position in range(face.starts[b], face.starts[b + 1]):
            row = out[position - offset]
            tangential_scale = tangential_scales[b]
            radial_factor = (radial_scales[b] - tangential_scales[b]) * face.radial[position]
            for i in range(n_rows):
                row[i] = tangential_scale * row[i] + radial_factor * radial[i]
    return out
