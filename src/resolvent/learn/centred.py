"""The weighted and centred design matrix as a linear operator, without a centred copy."""

from functools import cached_property

import numpy as np
import scipy.sparse

from resolvent.learn.training import promote_local_matrix
from resolvent.operators.linear import LinearOperator
from resolvent.operators.matrix import as_dense, is_sparse
from resolvent.planning.ridge.systems import RidgeSystem, create_matrix_system
from resolvent.schemes.working_set.datafits import QuadraticDatafit
from resolvent.schemes.working_set.design import as_design


class CentredDesign(LinearOperator):
    """A: w ↦ √weights·(X − means)w, so that ½‖Aw − targets‖² is the loss with the optimal intercept."""

    def __init__(self, datafit: QuadraticDatafit, shape: tuple[int, ...]) -> None:
        """`shape` is that of w, whose size is a multiple of the number of features."""
        design = datafit.design
        self.datafit = datafit
        self._row_scale = np.sqrt(datafit.curvature)[:, None]
        self._matrix = promote_local_matrix(design.matrix)
        # Transposing a sparse matrix takes as long as a small product.
        self._transposed = self._matrix.T if is_sparse(self._matrix) else None
        self.targets = self._row_scale * datafit.y.T
        self.input_shape = shape
        self.output_shape = design.n_samples, int(np.prod(shape)) // design.n_features
        self.cost_per_apply = datafit.pass_cost
        self._is_gram_faster = design.n_features <= 3000 and design.n_features**2 < 2 * design.n_entries
        self.has_cheap_gram = self._is_gram_faster or design.n_features <= min(design.n_samples, 1500)

    def _forward(self, x: np.ndarray) -> np.ndarray:
        return self._row_scale * self.combine_columns(x.reshape(self.datafit.design.n_features, -1))

    def _adjoint(self, y: np.ndarray) -> np.ndarray:
        return self.apply_adjoint_to_columns(y).reshape(self.input_shape)

    def combine_columns(self, w: np.ndarray) -> np.ndarray:
        """Return (X − means) @ w, without the weights."""
        return self._matrix @ w - self.datafit.means @ w

    def correlate_columns(self, v: np.ndarray) -> np.ndarray:
        """Return (X − means)ᵀ @ v, without the weights."""
        products = (v.T @ self._matrix).T if self._transposed is None else self._transposed @ v
        return products - np.multiply.outer(self.datafit.means, v.sum(0))

    def apply_adjoint_to_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return Aᵀ @ columns, for any number of columns."""
        return self.correlate_columns(self._row_scale * columns)

    def multiply_rows(self, rows: slice, vectors: np.ndarray) -> np.ndarray:
        """Return A[rows] @ vectors."""
        return self._row_scale[rows] * (self._matrix[rows] @ vectors - self.datafit.means @ vectors)

    @cached_property
    def correlations(self) -> np.ndarray:
        """Aᵀ @ targets, of shape (n_features, n_targets)."""
        return -self.datafit.gradient_at_zero

    def normal(self, x: np.ndarray) -> np.ndarray:
        if self._is_gram_faster:
            return (self.gram @ x.reshape(self.datafit.design.n_features, -1)).reshape(x.shape)
        return self.apply_adjoint_to_columns(self._forward(x)).reshape(x.shape)

    @cached_property
    def gram(self) -> np.ndarray:
        """AᵀA."""
        return self.datafit.compute_gram(np.arange(self.datafit.design.n_features))

    @cached_property
    def outer(self) -> np.ndarray:
        """AAᵀ."""
        means = self.datafit.means
        corrections = self._matrix @ means - means @ means / 2
        products = self._matrix @ self._matrix.T
        products = products.toarray() if self.datafit.design.is_sparse else products
        products -= corrections
        products -= corrections[:, None]
        products *= self._row_scale * self._row_scale.T
        return products

    @property
    def normal_diagonal(self) -> np.ndarray:
        """The diagonal of AᵀA, of shape (n_features, 1)."""
        return self.datafit.column_norms[:, None] ** 2

    @property
    def entries(self) -> np.ndarray:
        """A as a dense array."""
        return self._row_scale * (as_dense(self._matrix) - self.datafit.means)

    def merge_columns(self, features: np.ndarray, starts: np.ndarray, scales: np.ndarray) -> "CentredDesign":
        """Return the operator whose column k is scales[k] times the sum of features[starts[k]:starts[k + 1]]."""
        datafit = self.datafit
        if datafit.design.is_sparse:
            indptr = np.append(starts, len(features))
            csc_arrays = scales.repeat(np.diff(indptr)), features, indptr
            matrix = self._matrix @ scipy.sparse.csc_array(csc_arrays, (datafit.design.n_features, len(starts)))
        else:
            matrix = np.add.reduceat(self._matrix[:, features], starts, axis=1) * scales
        merged = QuadraticDatafit(as_design(matrix), datafit.y, datafit.curvature, datafit.has_intercept)
        return CentredDesign(merged, (len(starts),))

    def create_ridge_system(self) -> RidgeSystem:
        design = self.datafit.design
        # The dual form needs the products of all pairs of rows, which separate row blocks cannot compute.
        if design.is_remote and design.n_samples < design.n_features:
            return JacobiSystem(self)
        system = create_matrix_system(self, self, (design.n_samples, design.n_features), not design.is_sparse)
        system.can_materialise &= not design.is_remote
        return system if system.is_direct else JacobiSystem(self)


class JacobiSystem(RidgeSystem):
    """Conjugate gradients with a diagonal preconditioner, except on a wide matrix, whose spectrum it would widen."""

    def __init__(self, operator: CentredDesign) -> None:
        super().__init__(operator)
        design = operator.datafit.design
        self._is_tall = design.n_samples >= design.n_features

    def apply_preconditioner(self, v: np.ndarray, weight: float) -> np.ndarray:
        # With weight 0, preconditioned iterates would not converge to the minimum-norm solution.
        return v / (self.diagonal + weight) if weight and self._is_tall and self.diagonal is not None else v
