"""Functions of the singular values or eigenvalues of a matrix."""

from resolvent.backend.arrays import (
    Array,
    cast,
    clip,
    detach_array,
    get_namespace,
    is_double,
    is_gradient_tracked,
    is_on_device,
    is_tensor,
    max_abs,
)
from resolvent.backend.autograd import make_gradient_carrier
from resolvent.backend.vectors import norm, sum_entries
from resolvent.functions.constraints.sets import Set
from resolvent.functions.function import Function
from resolvent.functions.manifolds import FixedRank, Manifold, conjugate_transpose


def _require_matrix(owner: Function, x: Array, square: bool = False) -> Array:
    if x.ndim != 2 or (square and x.shape[0] != x.shape[1]):
        raise ValueError(f"{owner!r} takes a {'square ' * square}matrix, got shape {tuple(x.shape)}")
    return x


def _compute_ramp_differences(values: Array) -> Array:
    """Return the divided differences of max(·, 0) between all pairs of `values`."""
    magnitude_sums = abs(values)[:, None] + abs(values)
    return (clip(values, lower=0.0)[:, None] + clip(values, lower=0.0)) / (magnitude_sums + (magnitude_sums == 0))


def _make_spectral_carrier(matrix: Array, vectors: Array, differences: Array) -> Array:
    """Return zeros whose derivative is that of a spectral function of the Hermitian `matrix`.

    `vectors` are the eigenvectors, and `differences` the function's divided differences between the eigenvalues.
    Autograd would instead differentiate the eigenvectors, whose derivative is infinite at a repeated eigenvalue.
    """
    adjoint = conjugate_transpose(vectors)
    return vectors @ (differences * (adjoint @ make_gradient_carrier(matrix) @ vectors)) @ adjoint


class Nuclear(Function):
    """The nuclear norm: the sum of the singular values of a matrix.

    The prox applies soft thresholding to the singular values, which favours a low rank.

    References
    ----------
    J.-F. Cai, E. J. Candès and Z. Shen, "A singular value thresholding algorithm for matrix completion", SIAM
    Journal on Optimization, 2010.

    Examples
    --------
    >>> Nuclear()([[3.0, 0.0], [0.0, -2.0]])
    5.0
    """

    never_negative = True
    prox_cost = 300

    def _value(self, x: Array) -> float:
        return sum_entries(get_namespace(x).linalg.svdvals(_require_matrix(self, x)))

    def _prox(self, x: Array, step: float) -> Array:
        xp = get_namespace(_require_matrix(self, x))
        if x.shape[0] > x.shape[1]:
            return self._prox(x.T, step).T + 0
        double = is_double(x)
        if is_on_device(x) or is_gradient_tracked(x) or is_tensor(step) or step < (1e-4 if double else 1e-7) * norm(x):
            return self._shrink_by_svd(x, step)
        # The Gram matrix gives the large singular values as accurately as the SVD does, in half the time.
        x_double = cast(x, double=True)
        squares, vectors = xp.linalg.eigh(x_double @ conjugate_transpose(x_double))
        is_above = squares > step**2
        vectors = cast(vectors[:, is_above], double=double)
        factors = cast(1 - step / xp.sqrt(squares[is_above]), double=double)
        return (vectors * factors) @ (conjugate_transpose(vectors) @ x)

    def _shrink_by_svd(self, x: Array, step: Array) -> Array:
        left, values, right = get_namespace(x).linalg.svd(detach_array(x), full_matrices=False)
        shrunk = (left * clip(values - step, lower=0.0)) @ right
        if not is_gradient_tracked(x):
            return shrunk
        # The prox is h(xx*)·x with h(σ²) = 1 − step/max(σ, step), so the product rule gives two derivative terms.
        step = detach_array(step)
        floored = clip(values, lower=step + 1e-15 * (step == 0))
        pair_sums = clip(values[:, None] + values, floored)
        differences = _compute_ramp_differences(values - step) * (step / floored) / floored[:, None] / pair_sums
        direct_term = (left * (1 - step / floored)) @ (conjugate_transpose(left) @ make_gradient_carrier(x))
        spectral_term = _make_spectral_carrier(x @ conjugate_transpose(x), left, differences) @ detach_array(x)
        return shrunk + direct_term + spectral_term

    def identify(self, x: Array, step: float) -> Manifold:
        left, values, right = get_namespace(x).linalg.svd(_require_matrix(self, x), full_matrices=False)
        rank = int((values > step).sum())
        return FixedRank(left, values[:rank] - step, conjugate_transpose(right))

    def gauge(self, v: Array) -> float:
        return max_abs(get_namespace(v).linalg.svdvals(v))

    def _evaluate_conjugate(self, v: Array) -> float:
        return 0.0

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return v - self._prox(v, 1.0)


class PSDCone(Set):
    """The constraint that a square matrix is Hermitian and positive semidefinite.

    References
    ----------
    N. Parikh and S. Boyd, "Proximal algorithms", Foundations and Trends in Optimization 1(3), 2014.

    Examples
    --------
    >>> PSDCone().prox([[2.0, 0.0], [0.0, -1.0]]).diagonal()
    array([2., 0.])
    """

    prox_cost = 300

    def nearest(self, x: Array) -> Array:
        hermitian = (_require_matrix(self, x, square=True) + conjugate_transpose(x)) / 2
        values, vectors = get_namespace(x).linalg.eigh(detach_array(hermitian))
        if is_tensor(x):
            projected = (vectors * clip(values, lower=0.0)) @ conjugate_transpose(vectors)
            if not is_gradient_tracked(x):
                return projected
            return projected + _make_spectral_carrier(hermitian, vectors, _compute_ramp_differences(values))
        values, vectors = values[values > 0], vectors[:, values > 0]
        return (vectors * values) @ conjugate_transpose(vectors)

    def _evaluate_conjugate(self, v: Array) -> float:
        return 0.0

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        return v - self.nearest(v)
