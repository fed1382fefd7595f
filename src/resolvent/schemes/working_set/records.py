"""Named tuples of arrays that are passed to the Numba kernels of the quadratic model."""

from typing import NamedTuple

from resolvent.backend.arrays import Array

# Minimum Cholesky pivot, relative to the diagonal. A singular system then gives a long step along its null space.
DAMPING = 1e-12


class HessianColumns(NamedTuple):
    """The Hessian H in compressed-column form: its own columns, or those of A in H = AᵀA − mmᵀ."""

    kind: int
    """GRAM if `values` holds H; DENSE or SPARSE if it holds A."""
    starts: Array
    rows: Array
    """Row indices of `values`; empty unless `kind` is SPARSE."""
    values: Array
    means: Array
    """The vector m."""
    n_rows: int
    n_targets: int
    """Coordinate k belongs to column k // n_targets and to target k % n_targets."""


class PenaltyArrays(NamedTuple):
    """The penalty on the working set. Block b holds the coordinates from starts[b] to starts[b + 1]."""

    starts: Array
    l1: Array
    l2: Array
    violation_scales: Array
    """The divisor that makes the optimality violation of each block dimensionless."""
    lipschitz: Array
    """An upper bound on the norm of each diagonal block of H."""
    positive: bool


class Face(NamedTuple):
    """The coordinates on which the objective is smooth, and its derivatives there."""

    coordinates: Array
    starts: Array
    """The offset of each active block in `coordinates`."""
    blocks: Array
    gradient: Array
    radial: Array
    """The unit vector w_b/‖w_b‖ of each active block."""
    curvatures: Array
    """l1/‖w_b‖ for each active block. The Hessian of the penalty is curvature·(I − radial radialᵀ) + l2·I."""
