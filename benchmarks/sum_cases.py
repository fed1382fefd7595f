"""Ten sums of different forms.

Each `create_*` function returns a function that builds the Resolvent problem, and a library-independent list of terms
for the objective and the peers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.signal
import scipy.sparse as sparse
import scipy.special

import resolvent as rv
from benchmarks.harness import Case
from benchmarks.imaging import load_photograph


class Term(NamedTuple):
    """The term weight·kind(matrix @ x − data) on flat arrays. For "groups" and "nuclear", `data` is the row count."""

    kind: str
    weight: float = 1.0
    data: Any = 0.0
    matrix: Any = None
    size: int = 0
    """For a term without a matrix, the number of entries of x that it covers. Such terms cover consecutive ranges."""

    def compute_value(self, z):
        formulas = {
            "squares": lambda: np.sum((z - self.data) ** 2) / 2,
            "l1": lambda: np.sum(abs(z - self.data)),
            "groups": lambda: np.linalg.norm(z.reshape(self.data, -1), axis=0).sum(),
            "nuclear": lambda: np.linalg.norm(z.reshape(self.data, -1), "nuc"),
            "hinge": lambda: np.maximum(1 - z, 0).sum(),
            "poisson": lambda: scipy.special.kl_div(self.data, np.maximum(z, 0)).sum(),
        }
        return self.weight * formulas[self.kind]() if self.kind in formulas else 0.0


def _create_difference_matrix(n):
    return sparse.diags_array([np.r_[-np.ones(n - 1), 0], np.ones(n - 1)], offsets=[0, 1], format="csr")


def _create_gradient_matrix(n):
    D = _create_difference_matrix(n)
    return sparse.vstack([sparse.kron(D, sparse.eye(n)), sparse.kron(sparse.eye(n), D)], "csr")


def _create_regression_data(rng, row_count, column_count, truth):
    """Return A and y. Adjacent columns of A have correlation 0.6."""
    A = scipy.signal.lfilter([0.8], [1, -0.6], rng.normal(size=(row_count, column_count)), axis=1) / np.sqrt(row_count)
    return A, A @ truth + 0.05 * rng.normal(size=row_count)


def _create_sparse_vector(rng, size, density):
    return rng.normal(size=size) * (rng.random(size) < density)


def create_tv_l1(rng, is_large):
    n = 256 if is_large else 64
    y = np.where(rng.random((n, n)) < 0.2, rng.random((n, n)), load_photograph("camera", n))
    terms = [Term("l1", 1, y.ravel(), size=n * n), Term("groups", 0.7, 2, _create_gradient_matrix(n))]
    return lambda: rv.L1(y) + 0.7 * rv.TV(), terms


def create_tgv(rng, is_large):
    n = 160 if is_large else 48
    y = load_photograph("astronaut", n) + 0.05 * rng.normal(size=(n, n))
    D = _create_gradient_matrix(n)
    D_vertical = D[: n * n]
    D_horizontal = D[n * n :]
    sqrt_half = np.sqrt(0.5)
    second_order = sparse.block_array(
        [
            [0 * D_vertical, D_vertical, None],
            [None, None, D_horizontal],
            [None, sqrt_half * D_horizontal, sqrt_half * D_vertical],
        ],
        format="csr",
    )

    def build_problem():
        image, vector_field = rv.unknowns((n, n), (2, n, n))
        return rv.SquaredL2(y) @ image + 0.05 * rv.TGV(image, vector_field)

    first_order = sparse.hstack([D, -sparse.eye(2 * n * n)], "csr")
    direct_terms = [Term("squares", 1, y.ravel(), size=n * n), Term("zero", size=2 * n * n)]
    return build_problem, [*direct_terms, Term("groups", 0.05, 2, first_order), Term("groups", 0.1, 3, second_order)]


def create_basis_pursuit(rng, is_large):
    row_count, column_count = (500, 2000) if is_large else (50, 200)
    A = rng.normal(size=(row_count, column_count)) / np.sqrt(row_count)
    y = A @ _create_sparse_vector(rng, column_count, 0.04)
    return lambda: rv.L1() + rv.L2Ball(0, y) @ A, [Term("l1", size=column_count), Term("equal", 1, y, A)]


def create_nnls(rng, is_large):
    row_count, column_count = (2000, 1500) if is_large else (120, 100)
    A, y = _create_regression_data(rng, row_count, column_count, abs(_create_sparse_vector(rng, column_count, 0.5)))
    terms = [Term("positive", size=column_count), Term("squares", 1, y, A)]
    return lambda: rv.SquaredL2(y) @ A + rv.NonNegative(), terms


def create_lasso(rng, is_large):
    row_count, column_count = (1000, 3000) if is_large else (100, 300)
    A, y = _create_regression_data(rng, row_count, column_count, _create_sparse_vector(rng, column_count, 0.05))
    weight = abs(A.T @ y).max() / 100
    terms = [Term("l1", weight, size=column_count), Term("squares", 1, y, A)]
    return lambda: rv.SquaredL2(y) @ A + weight * rv.L1(), terms


def create_fused_lasso(rng, is_large):
    row_count, column_count = (600, 2000) if is_large else (80, 200)
    A, y = _create_regression_data(
        rng, row_count, column_count, _create_sparse_vector(rng, column_count // 20, 0.4).repeat(20)
    )
    terms = [
        Term("l1", 0.02, size=column_count),
        Term("squares", 1, y, A),
        Term("l1", 0.2, 0.0, _create_difference_matrix(column_count)),
    ]
    return lambda: rv.SquaredL2(y) @ A + 0.02 * rv.L1() + 0.2 * rv.TV(), terms


def create_matrix_completion(rng, is_large):
    n = 300 if is_large else 40
    known = rng.random((n, n)) < 0.3
    M = known * (rng.normal(size=(n, n // 20)) @ rng.normal(size=(n // 20, n)) + 0.1 * rng.normal(size=(n, n)))
    terms = [Term("nuclear", 1, n, size=n * n), Term("squares", 1, M.ravel(), sparse.diags_array(known.ravel() * 1.0))]
    return lambda: rv.SquaredL2(M) @ rv.Mask(known) + rv.Nuclear(), terms


def create_robust_pca(rng, is_large):
    n = 200 if is_large else 40
    M = (
        rng.normal(size=(n, 3)) @ rng.normal(size=(3, n))
        + 10 * _create_sparse_vector(rng, (n, n), 0.05)
        + 0.05 * rng.normal(size=(n, n))
    )

    def build_problem():
        low_rank, outliers = rv.unknowns(M.shape, M.shape)
        return rv.SquaredL2(M) @ (low_rank + outliers) + rv.Nuclear() @ low_rank + n**-0.5 * rv.L1() @ outliers

    direct_terms = [Term("nuclear", 1, n, size=n * n), Term("l1", n**-0.5, size=n * n)]
    return build_problem, [*direct_terms, Term("squares", 1, M.ravel(), sparse.hstack([sparse.eye(n * n)] * 2, "csr"))]


def create_poisson_deblurring(rng, is_large):
    n = 256 if is_large else 64
    psf = np.outer(*[np.array([1, 4, 6, 4, 1]) / 16] * 2)
    blur_1d = sparse.csr_array(scipy.linalg.circulant(np.roll(np.pad(psf.sum(axis=0), (0, n - 5)), -2)))
    blur = sparse.kron(blur_1d, blur_1d, "csr")
    y = rng.poisson(blur @ (100 * load_photograph("camera", n) + 1).ravel()) * 1.0
    terms = [
        Term("positive", size=n * n),
        Term("poisson", 1, y, blur),
        Term("groups", 0.05, 2, _create_gradient_matrix(n)),
    ]
    return lambda: rv.Poisson(y.reshape(n, n)) @ rv.Convolution(psf, (n, n)) + 0.05 * rv.TV() + rv.NonNegative(), terms


def create_support_vectors(rng, is_large):
    row_count, column_count = (5000, 300) if is_large else (200, 30)
    A, y = _create_regression_data(rng, row_count, column_count, rng.normal(size=column_count))
    A = A * np.sqrt(row_count)
    labels = np.sign(y + 0.3 * y.std() * rng.normal(size=row_count))
    terms = [Term("squares", size=column_count), Term("hinge", 1, 0.0, labels[:, None] * A)]
    return lambda: rv.SquaredL2() + rv.Hinge(labels) @ A, terms


IMAGE_FORMS = {"tv_l1": create_tv_l1, "tgv": create_tgv, "poisson_deblurring": create_poisson_deblurring}
FORMS = IMAGE_FORMS | {
    "basis_pursuit": create_basis_pursuit,
    "nnls": create_nnls,
    "lasso": create_lasso,
    "fused_lasso": create_fused_lasso,
    "matrix_completion": create_matrix_completion,
    "robust_pca": create_robust_pca,
    "support_vectors": create_support_vectors,
}


@dataclass
class SumCase(Case):
    form: str
    is_large: bool
    solution: np.ndarray | None = None

    def __post_init__(self):
        self.tol = 1e-4 if self.form in IMAGE_FORMS else 1e-6
        self.build_problem, self.terms = FORMS[self.form](np.random.default_rng(0), self.is_large)

    def __reduce__(self):
        return SumCase, (self.form, self.is_large, self.solution)

    def compute_objective(self, x):
        """Return the objective after projecting `x` onto the constraints."""
        x = np.concatenate([np.ravel(block) for block in x]) if isinstance(x, tuple) else np.ravel(x)
        for term in self.terms:
            if term.kind == "equal":
                x = x + term.matrix.T @ np.linalg.solve(term.matrix @ term.matrix.T, term.data - term.matrix @ x)
            x = np.maximum(x, 0) if term.kind == "positive" else x
        ends = np.cumsum([term.size for term in self.terms])
        return sum(
            term.compute_value(x[end - term.size : end] if term.matrix is None else term.matrix @ x)
            for term, end in zip(self.terms, ends)
        )

    def solve(self, **options):
        return rv.solve(self.build_problem(), **options)
