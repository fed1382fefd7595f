"""The block penalty (a norm plus a ridge term on each block of coefficients) and its optimality conditions."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from resolvent.backend.arrays import Array
from resolvent.backend.cpu.jit import jit_inline_no_refcount, jit_kernel
from resolvent.schemes.working_set.design import ALL_INDICES

# A zero block is a candidate for the working set if its gradient norm exceeds this fraction of its threshold.
_CANDIDATE_FRACTION = 0.85


@dataclass(frozen=True)
class BlockPenalty:
    """Σ l1[b]·‖w_b‖ + l2[b]·‖w_b‖²/2 over blocks of features, with the constraint w ≥ 0 if `positive`.

    `l1` and `l2` hold one weight per block, or a single weight for all blocks. Block b consists of the features
    members[starts[b]:starts[b + 1]], or of feature b alone if `starts` is empty. It includes the coefficients
    of these features for all targets.
    """

    l1: np.ndarray
    l2: np.ndarray
    positive: bool = False
    starts: np.ndarray = field(default_factory=lambda: ALL_INDICES)
    members: np.ndarray = field(default_factory=lambda: ALL_INDICES)

    @classmethod
    def create(cls, l1: Array, l2: Array = 0.0, positive: bool = False, labels: Array = None) -> "BlockPenalty":
        """Create the penalty. `labels` holds the zero-based block index of each feature."""
        l1 = np.array(l1, float, ndmin=1)
        l2 = np.array(l2, float, ndmin=1)
        if labels is None:
            return cls(l1, l2, bool(positive))
        starts = np.concatenate([[0], np.cumsum(np.bincount(labels))])
        return cls(l1, l2, bool(positive), starts, np.argsort(labels, kind="stable"))

    def count_blocks(self, n_features: int) -> int:
        return len(self.starts) - 1 if len(self.starts) else n_features

    def expand_blocks(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated features of `blocks`, and the offset of each block among them."""
        if not len(self.starts):
            return blocks, np.arange(len(blocks) + 1)
        sizes = self.starts[blocks + 1] - self.starts[blocks]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        member_indices = np.repeat(self.starts[blocks] - starts[:-1], sizes) + np.arange(starts[-1])
        return self.members[member_indices], starts

    def compute_norms(self, values: np.ndarray) -> np.ndarray:
        """Return the Euclidean norm of each block of `values`, which has shape (n_features, n_targets)."""
        if values.shape[1] == 1 and not len(self.starts):
            return np.abs(values[:, 0])
        squares = np.einsum("ij,ij->i", values, values)
        return np.sqrt(np.add.reduceat(squares[self.members], self.starts[:-1]) if len(self.starts) else squares)

    def compute_gradient_norms(self, gradient: np.ndarray) -> np.ndarray:
        """Return the norm of each block of `gradient`, without the entries that w ≥ 0 would make infeasible."""
        return self.compute_norms(np.minimum(gradient, 0) if self.positive else gradient)


def select_weights(weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return the weight of each of `blocks`, from one weight per block or a single weight for all."""
    return weights.take(blocks, mode="clip")


class OptimalityReport(NamedTuple):
    """The optimality conditions at one point.

    The violation of a block is the distance from its negative gradient to the subdifferential of its penalty.
    """

    penalty: float
    prediction_bound: float
    """Σ‖X_j‖·‖w_j‖ over the features, which bounds the terms that cancel in the residual."""
    relative_violation: float
    """The largest violation divided by the block's threshold."""
    scaled_violation: float
    """The largest violation, with each coordinate divided by the norm of its column."""
    unpenalised_violation: float
    """`scaled_violation` among the blocks that have no penalty."""
    dual_norm: float
    """The factor, at least 1, by which the gradient exceeds the dual ball, among blocks without a ridge term."""
    conjugate: float
    """The conjugate of the penalty, summed over the blocks that have a ridge term."""
    augmented_dual_norm: float
    """`dual_norm` over all blocks, with the ridge terms counted as part of the loss."""
    ridge: float
    """The value of the ridge terms."""
    support_size: int
    n_candidates: int
    n_violators: int


@jit_inline_no_refcount
def _measure_block(
    members: Array,
    first: int,
    last: int,
    w: Array,
    gradient: Array,
    n_targets: int,
    l1: float,
    l2: float,
    positive: bool,
    feature_norms: Array,
) -> tuple[float, float, float, float, float, float]:
    """Measure one block.

    Return its norm, its gradient norm without and with the ridge term, its plain and its scaled violation, and its
    part of `prediction_bound`.
    """
    norm = gradient_norm = augmented_norm = violation = scaled_violation = prediction_bound = 0.0
    for position in range(first, last):
        j = members[position] if len(members) else position
        for k in range(j * n_targets, (j + 1) * n_targets):
            derivative = gradient[k]
            augmented = gradient[k] + l2 * w[k]
            norm += w[k] ** 2
            gradient_norm += (min(derivative, 0.0) if positive else derivative) ** 2
            augmented_norm += (min(augmented, 0.0) if positive else augmented) ** 2
    norm = math.sqrt(norm)
    gradient_norm = math.sqrt(gradient_norm)
    augmented_norm = math.sqrt(augmented_norm)
    if norm == 0 and gradient_norm <= l1:
        return norm, gradient_norm, augmented_norm, gradient_norm - l1, 0.0, 0.0
    for position in range(first, last):
        j = members[position] if len(members) else position
        squares = row_squares = 0.0
        for k in range(j * n_targets, (j + 1) * n_targets):
            total = gradient[k] + (l2 + l1 / norm) * w[k] if norm > 0 else gradient[k] * (1 - l1 / gradient_norm)
            squares += (min(total, 0.0) if positive and w[k] == 0 else total) ** 2
            row_squares += w[k] ** 2
        prediction_bound += feature_norms[j] * math.sqrt(row_squares)
        violation += squares
        # The norm of the block would hide the violation of a column in small units.
        scaled_violation += squares / feature_norms[j] ** 2 if feature_norms[j] > 0 else 0.0
    return norm, gradient_norm, augmented_norm, math.sqrt(violation), math.sqrt(scaled_violation), prediction_bound


@jit_kernel
def _scan_blocks(
    unscreened: Array,
    starts: Array,
    members: Array,
    l1: Array,
    l2: Array,
    weight: float,
    positive: bool,
    w: Array,
    gradient: Array,
    feature_norms: Array,
    column_norms: Array,
    residual_scale: float,
    in_working_set: Array,
    candidates: Array,
    scores: Array,
) -> tuple:
    """Return the fields of the `OptimalityReport` for the `unscreened` blocks, or for all if that is empty.

    Blocks that are near their threshold and not `in_working_set` are written to `candidates`, with their `scores`.
    `feature_norms` holds the norm of each column of X, and `column_norms` that of each block of columns.
    The relative violation of a block without a threshold is measured against `residual_scale`·‖X_b‖.
    """
    penalty = prediction_bound = conjugate = ridge = 0.0
    relative_violation = scaled_violation = unpenalised_violation = 0.0
    dual_norm = augmented_dual_norm = 1.0
    support_size = n_candidates = n_violators = 0
    flat_w = w.ravel()
    flat_gradient = gradient.ravel()
    n_targets = w.shape[1]
    has_scalar_blocks = len(starts) == 0 and n_targets == 1
    one = np.uint64(1)
    # Among a million features, most need only this branch-free test. The next loop reuses `candidates` in place.
    count = 0
    for index in range(np.uint64(len(unscreened) or len(column_norms))):
        b = np.uint64(unscreened[index]) if len(unscreened) else index
        candidates[np.uint64(count)] = b
        threshold = weight * l1[b if len(l1) > 1 else np.uint64(0)]
        is_near_threshold = abs(flat_gradient[b]) > _CANDIDATE_FRACTION * threshold
        count += (not has_scalar_blocks) | in_working_set[b] | is_near_threshold
    for position in range(count):
        b = np.uint64(candidates[position])
        threshold = weight * l1[b if len(l1) > 1 else np.uint64(0)]
        mu = weight * l2[b if len(l2) > 1 else np.uint64(0)]
        gradient_norm = max(-flat_gradient[b], 0.0) if positive else abs(flat_gradient[b])
        augmented_norm = gradient_norm
        violation = gradient_norm - threshold
        block_scaled_violation = violation / column_norms[b] if column_norms[b] > 0 else 0.0
        if in_working_set[b] or not has_scalar_blocks:
            first, last = (starts[b], starts[b + one]) if len(starts) else (np.int64(b), np.int64(b) + 1)
            norm, gradient_norm, augmented_norm, violation, block_scaled_violation, block_bound = _measure_block(
                members, first, last, flat_w, flat_gradient, n_targets, threshold, mu, positive, feature_norms
            )
            support_size += norm > 0
            prediction_bound += block_bound
            ridge += mu * norm**2 / 2
            penalty += threshold * norm
        if column_norms[b] == 0:
            continue
        if not in_working_set[b] and gradient_norm > _CANDIDATE_FRACTION * threshold:
            candidates[n_candidates] = b
            scores[n_candidates] = violation / column_norms[b]
            n_candidates += 1
            n_violators += violation > 0
        relative_violation = max(relative_violation, violation / (threshold or residual_scale * column_norms[b]))
        scaled_violation = max(scaled_violation, block_scaled_violation)
        if mu > 0:
            conjugate += max(gradient_norm - threshold, 0.0) ** 2 / (2 * mu)
            augmented_dual_norm = max(augmented_dual_norm, augmented_norm / max(threshold, 1e-300))
        elif threshold > 0:
            dual_norm = max(dual_norm, gradient_norm / threshold)
        else:
            unpenalised_violation = max(unpenalised_violation, block_scaled_violation)
    violations = relative_violation, scaled_violation, unpenalised_violation
    dual_terms = dual_norm, conjugate, max(augmented_dual_norm, dual_norm), ridge
    return (penalty + ridge, prediction_bound, *violations, *dual_terms, support_size, n_candidates, n_violators)


def check_optimality(penalty: BlockPenalty, weight: float, unscreened: np.ndarray, *arrays: Array) -> OptimalityReport:
    """Return the report for weight·penalty. `arrays` are the arguments of `_scan_blocks` from `w` on."""
    parameters = penalty.starts, penalty.members, penalty.l1, penalty.l2, weight, penalty.positive
    return OptimalityReport(*_scan_blocks(unscreened, *parameters, *arrays))
