"""`sparsify_layer`: the problem of one layer, on arrays."""

import operator
import warnings
from typing import NamedTuple

import torch

from resolvent.backend.arrays import convert_like, is_complex, is_tensor
from resolvent.backend.types import ArrayLike, NumericArray
from resolvent.backend.validation import as_finite, as_positive
from resolvent.fixedpoint.result import ConvergenceWarning
from resolvent.nn.sparsity.recipe import Recipe, SparsityTarget, as_recipe
from resolvent.nn.sparsity.solvers.layer_solver import LayerSolver
from resolvent.nn.sparsity.solvers.problem import LayerProblem
from resolvent.nn.sparsity.tracing.layers import Activation


class SparseLayer(NamedTuple):
    """The result of `sparsify_layer`.

    Parameters
    ----------
    weight : ndarray or torch.Tensor
        The sparse weights, of shape (units, n), with the array type of the original weights.
    bias : ndarray or torch.Tensor or None
        The fitted bias, of shape (units,), or None if the layer has none.
    eta : float
        The requested tolerance, or the squared error per sample that corresponds to the requested sparsity.
    violation : float
        The largest amount by which a mini-batch's error per sample exceeds `eta`.
    converged : bool
        False if the solver reached `max_iter`.

    Examples
    --------
    >>> import numpy as np
    >>> import resolvent as rv
    >>> layer = rv.nn.sparsify_layer([[2.0, 0.01]], None, np.eye(2), eta=1e-3)
    >>> layer.bias, layer.eta, layer.converged
    (None, 0.001, True)
    """

    weight: NumericArray
    bias: NumericArray | None
    eta: float
    violation: float
    converged: bool


def sparsify_layer(
    weight: ArrayLike,
    bias: ArrayLike | None,
    inputs: ArrayLike,
    activation: str | None = None,
    parameter: float | None = None,
    *,
    sparsity: float | None = None,
    eta: float | None = None,
    batch_size: int | None = None,
    method: str | Recipe = "auto",
) -> SparseLayer:
    """Sparsify one layer x ↦ R(weight·x + bias) for a set of inputs.

    With `eta`, the methods "convex" and "sis" minimise ‖W‖₁ subject to Σ‖e(Wx + b, y)‖² ≤ |B|·η over each mini-batch
    B. Here y is the output of the original layer, R is the prox of φ, and e is the distance from Wx + b − y to ∂φ(y).

    Parameters
    ----------
    weight : array_like
        Real weights, of shape (units, n).
    bias : array_like or None
        Bias, of shape (units,), or None for a layer without one.
    inputs : array_like
        Inputs x, of shape (samples, n).
    activation : str, optional
        Name of R in the catalogue of `rv.activation`. Default: the identity.
    parameter : float, optional
        Parameter of the activation, such as the slope of "leaky_relu".
    sparsity : float, optional
        Minimum fraction of zero weights, in [0, 1). Default: 0.9, unless `eta` is set.
    eta : float, optional
        Alternative to `sparsity`: the tolerance η, as a squared error per sample.
    batch_size : int, optional
        Number of consecutive rows of `inputs` per mini-batch. Default: all rows.
    method : {"auto", "sis", "convex"} or Recipe, default "auto"
        The algorithm; see `sparsify`.

    Returns
    -------
    SparseLayer
        The new weight and bias, the tolerance, and its violation.

    Warns
    -----
    ConvergenceWarning
        If the solver reaches `max_iter` before `tol`.

    References
    ----------
    Verma and Pesquet, "Sparsifying networks via subdifferential inclusion", International Conference on Machine
    Learning, 2021.

    Examples
    --------
    >>> import resolvent as rv
    >>> layer = rv.nn.sparsify_layer([[2.0, 0.01]], None, [[1.0, 0.0], [0.0, 1.0]], "tanh", eta=1e-3)
    >>> layer.weight != 0
    array([[ True, False]])
    """
    target = SparsityTarget.from_options(sparsity, eta)
    recipe = as_recipe(method)
    dense_weight = as_finite(weight, "weight")
    arrays = [dense_weight, as_finite(inputs, "inputs"), *([] if bias is None else [as_finite(bias, "bias")])]
    if any(map(is_complex, arrays)):
        raise TypeError(f"weight, inputs and bias must be real, got {', '.join(str(array.dtype) for array in arrays)}")
    template = dense_weight if is_tensor(dense_weight) else torch.from_numpy(convert_like(dense_weight, dense_weight))
    matrix, rows, *optional_bias = (convert_like(array, template).detach().clone() for array in arrays)
    bias_vector = optional_bias[0] if optional_bias else None
    has_valid_bias = bias_vector is None or bias_vector.shape == matrix.shape[:1]
    if matrix.ndim != 2 or rows.shape[1:] != matrix.shape[1:] or not has_valid_bias:
        shapes = ", ".join(str(tuple(array.shape)) for array in arrays)
        raise ValueError(f"weight, inputs and bias must be (units, n), (samples, n) and (units,), got {shapes}")
    rows_per_batch = len(rows) if batch_size is None else int(as_positive(operator.index(batch_size), "batch_size"))
    row_counts = [len(batch) for batch in rows.split(rows_per_batch)]
    targets = torch.nn.functional.linear(rows, matrix, bias_vector)
    problem = LayerProblem(
        matrix, bias_vector, rows, targets, Activation(activation, parameter), row_counts, row_counts
    )
    solver = LayerSolver(problem, recipe)
    if target.eta:
        solution = solver.solve_for_tolerance(target.eta)
    else:
        solution = solver.solve_for_count(target.count_nonzeros(matrix.numel()))
    if not solution.converged:
        message = f"The solver reached max_iter before tol; the violation is {solution.violation:.3g}."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    # Adding 0.0 converts −0.0 to 0.0.
    new_weight, new_bias = (convert_like(tensor + 0.0, dense_weight) for tensor in problem.split_theta(solution.theta))
    return SparseLayer(
        new_weight, None if bias is None else new_bias, solution.eta, solution.violation, solution.converged
    )
