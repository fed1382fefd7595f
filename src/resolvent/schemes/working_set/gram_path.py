"""A regularisation path on the Gram matrix of all columns, for problems where the outer iteration would dominate."""

import numpy as np

from resolvent.schemes.working_set import model_kernels as kernels
from resolvent.schemes.working_set.blocks import BlockPenalty, select_weights
from resolvent.schemes.working_set.datafits import QuadraticDatafit
from resolvent.schemes.working_set.quadratic_model import allocate_sweep_workspace
from resolvent.schemes.working_set.records import PenaltyArrays

# Up to this many features, the Gram matrix is worthwhile even if it is singular.
_MAX_SINGULAR_FEATURES = 64


def can_use_gram_path(datafit: QuadraticDatafit, penalty: BlockPenalty, weights: np.ndarray) -> bool:
    is_narrow = datafit.design.n_features <= _MAX_SINGULAR_FEATURES or datafit.should_use_full_gram(1.0, len(weights))
    return bool(is_narrow and penalty.l1.all() and weights.all())


def solve_gram_path(
    datafit: QuadraticDatafit, penalty: BlockPenalty, weights: np.ndarray, tol: float, max_step_cost: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coefficients, objectives and duality gaps for the longest prefix of `weights` that reaches `tol`.

    The coefficients have shape (count, n_features, n_targets), and count can be zero. `max_step_cost` limits
    the Newton steps for one weight.
    """
    n_targets = datafit.n_targets
    blocks = np.arange(penalty.count_blocks(datafit.design.n_features))
    features, starts = penalty.expand_blocks(blocks)
    l1 = select_weights(penalty.l1, blocks)
    l2 = select_weights(penalty.l2, blocks)
    datafit.prefers_gram = True
    model = datafit.build_model(features, 0)
    gradient = datafit.gradient_at_zero[features].ravel()
    target = tol / 4
    arrays = PenaltyArrays(starts * n_targets, l1, l2, l1, model.get_lipschitz_bounds(starts), penalty.positive)
    product = model.create_zero_product()
    path, gradients = np.zeros((2, len(weights), len(gradient)))
    workspace = allocate_sweep_workspace(arrays, gradient)
    arguments = model.columns, arrays, gradient, path, gradients, product, workspace, target, datafit.value_at_zero
    index = 0
    while True:
        _, sweeps_per_newton_step, change_threshold = model.estimate_sweep_costs(arrays, path[index - 1])
        index = kernels.sweep_path(*arguments, sweeps_per_newton_step, change_threshold, weights, index)
        if index == len(weights):
            break
        weight = weights[index]
        scaled = arrays._replace(l1=weight * l1, l2=weight * l2, violation_scales=weight * l1)
        model.take_newton_step(scaled, gradient, path[index], target, product, is_stable=False)
        model.minimise_objective(scaled, gradient, path[index], target, max_step_cost, product)
        gradients[index] = gradient + product.reshape(n_targets, -1)[:, :-1].T.ravel()
        index += 1
        if model.cost > max_step_cost:
            break

    def compute_block_norms(rows: np.ndarray) -> np.ndarray:
        if len(blocks) == len(gradient):
            return abs(rows)
        return np.sqrt(np.add.reduceat(rows * rows, starts[:-1] * n_targets, axis=1))

    batch = datafit.evaluate_path(features, path, gradients)
    norms = compute_block_norms(path)
    # The dual point counts the ridge terms as part of the loss.
    gradients += np.outer(weights, l2.repeat(np.diff(starts) * n_targets)) * path
    dual_norms = (compute_block_norms(np.minimum(gradients, 0) if penalty.positive else gradients) / l1).max(1)
    dual_scales = weights / np.maximum(dual_norms, weights)
    ridge_values = weights * (norms**2 @ l2) / 2
    lower = batch.compute_dual_value(dual_scales) - dual_scales**2 * ridge_values - batch.rounding_error
    objectives = batch.value + ridge_values + weights * (norms @ l1)
    gaps = objectives - lower
    count = int(np.argmin(np.append((gaps <= tol * lower)[:index], False)))
    coefs = path[:count].reshape(count, len(features), n_targets)[:, np.argsort(features)]
    return coefs, objectives[:count], gaps[:count]
