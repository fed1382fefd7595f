"""The active manifolds that proximal operators identify, on which non-smooth penalties are smooth."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, conjugate, convert_like, get_namespace, is_complex, to_numpy, zeros
from resolvent.operators.linear import LinearOperator


class Manifold:
    """A smooth set through `point` on which a function g is smooth. The base class is the whole space.

    `Function.identify` returns one for ``method="newton"``, which minimises ℓ + g for a smooth ℓ. A subclass sets
    `dimension` and `slope`, and overrides the methods that differ from those of the whole space.

    Parameters
    ----------
    point : ndarray or torch.Tensor
        The point of the manifold at which the tangent space and the derivatives are taken.

    Examples
    --------
    >>> import resolvent as rv
    >>> manifold = rv.L1().identify(np.array([3.0, 0.5]), 1.0)
    >>> manifold.point, manifold.dimension
    (array([2., 0.]), 1)
    """

    point: Array
    dimension: int
    """The dimension of the tangent space, over the real numbers."""
    slope: Array = 0.0
    """The gradient at `point` of any smooth function that equals g on the manifold."""
    free: Array = None
    """For a subspace that fixes or ties entries, a mask with one true entry per degree of freedom."""
    has_basis = False
    """Whether `basis` is implemented, and `curvature` accepts a stack of tangent vectors."""

    def __init__(self, point: Array) -> None:
        self.point = point
        self.dimension = math.prod(point.shape)

    def project(self, v: Array) -> Array:
        """Project a vector onto the tangent space at `point`.

        Parameters
        ----------
        v : ndarray or torch.Tensor
            A vector with the shape of `point`.

        Returns
        -------
        ndarray or torch.Tensor
            The tangent component of `v`.
        """
        return v

    def curvature(self, v: Array, gradient: Array) -> Array:
        """Apply the part of the Riemannian Hessian that comes from g and from the curvature of the manifold.

        Parameters
        ----------
        v : ndarray or torch.Tensor
            A tangent vector.
        gradient : ndarray or torch.Tensor
            The gradient of the smooth term ℓ at `point`.

        Returns
        -------
        ndarray or torch.Tensor or float
            The vector to add to the product of the Hessian of ℓ with `v`, or 0.
        """
        return 0.0

    def basis(self) -> Array:
        """Compute an orthonormal basis of the tangent space, if `has_basis` is True.

        Returns
        -------
        ndarray
            The basis vectors, stacked along the first axis.
        """
        raise NotImplementedError

    def retract(self, moved: Array) -> Array:
        """Map the result of a tangent step back to the manifold.

        Parameters
        ----------
        moved : ndarray or torch.Tensor
            The sum of `point` and a tangent vector.

        Returns
        -------
        ndarray or torch.Tensor
            A nearby point of the manifold or of its boundary.
        """
        return moved


class Entries(Manifold):
    """The subspace in which the `free` entries vary and the others are fixed. `retraction` enforces any bounds."""

    def __init__(self, point: Array, free: Array, retraction: Callable[[Array], Array] | None = None) -> None:
        self.point = point
        self.free = free
        self._retraction = retraction

    @cached_property
    def dimension(self) -> int:  # type: ignore[override]
        return int(self.free.sum()) * (1 + is_complex(self.point))

    def project(self, v: Array) -> Array:
        return v * self.free

    def retract(self, moved: Array) -> Array:
        return self._retraction(moved) if self._retraction else moved


class Groups(Entries):
    """The manifold of Σ weights·‖group − centre‖, in which the groups that differ from the centre are free.

    `sum_groups` replaces each entry of an array by the sum over its group.
    """

    def __init__(self, point: Array, weights: Array, sum_groups: Callable[[Array], Array], centre: Array = 0.0) -> None:
        self._sum_groups = sum_groups
        self._centre = centre
        self._is_penalised = weights > 0
        offset = point - centre
        norms = get_namespace(point).sqrt(self._compute_group_dot(offset, offset))
        super().__init__(point, (norms > 0) | (weights == 0))
        inverse_norms = (norms > 0) / (norms + (norms == 0))
        self._radial = offset * inverse_norms
        self._curvatures = weights * inverse_norms
        self.slope = weights * self._radial

    def _compute_group_dot(self, first: Array, second: Array) -> Array:
        return self._sum_groups((conjugate(first) * second).real)

    def curvature(self, v: Array, gradient: Array) -> Array:
        return self._curvatures * (v - self._radial * self._compute_group_dot(self._radial, v))

    def retract(self, moved: Array) -> Array:
        # A group that would cross the centre, where the norm is not differentiable, is set to the centre.
        has_crossed = (self._compute_group_dot(self._radial, moved - self._centre) < 0) & self._is_penalised
        return get_namespace(moved).where(has_crossed, self._centre + 0 * moved, moved)


class Signs(Groups):
    """The manifold of the l1 norm: groups of one entry. For real entries the norm is linear on it."""

    def __init__(self, point: Array, weights: Array, centre: Array) -> None:
        super().__init__(point, weights, lambda values: values, centre)

    def curvature(self, v: Array, gradient: Array) -> Array:
        return super().curvature(v, gradient) if is_complex(v) else 0.0


class CurvedSigns(Signs):
    """The manifold of a profile of each real entry, whose first and second derivatives are `slope` and `curvatures`."""

    def __init__(self, point: Array, weights: Array, centre: Array, slope: Array, curvatures: Array) -> None:
        super().__init__(point, weights, centre)
        self.slope = slope
        self._curvatures = curvatures

    def curvature(self, v: Array, gradient: Array) -> Array:
        return self._curvatures * v


class Segments(Entries):
    """The piecewise constant signals with the jump positions of `point`. The first entry of each segment is free."""

    def __init__(self, point: Array) -> None:
        values = to_numpy(point)
        signs = np.sign(np.diff(values))
        is_start = np.concatenate([[True], signs != 0])
        super().__init__(point, convert_like(is_start * 1.0, point) > 0)
        self._starts = is_start.nonzero()[0]
        self._signs = signs[is_start[1:]]
        self._sizes = np.diff(self._starts, append=len(values))
        self.slope = convert_like(-np.diff(signs, prepend=0, append=0), point)

    def project(self, v: Array) -> Array:
        means = np.add.reduceat(to_numpy(v), self._starts) / self._sizes
        return convert_like(np.repeat(means, self._sizes), v)

    def retract(self, moved: Array) -> Array:
        # Neighbouring segments are merged if the jump between them would change sign.
        values = to_numpy(moved)
        starts = self._starts[np.concatenate([[True], np.diff(values[self._starts]) * self._signs > 0])]
        sizes = np.diff(starts, append=len(values))
        return convert_like(np.repeat(np.add.reduceat(values, starts) / sizes, sizes), moved)


class Intersection(Entries):
    """The manifold of a sum of functions whose manifolds are subspaces with commuting projections."""

    def __init__(self, parts: Sequence[Manifold]) -> None:
        super().__init__(parts[0].point, math.prod((part.free for part in parts[1:]), start=parts[0].free))
        self._parts = parts
        self.slope = sum(part.slope for part in parts)

    def project(self, v: Array) -> Array:
        for part in self._parts:
            v = part.project(v)
        return v

    def curvature(self, v: Array, gradient: Array) -> Array:
        return sum(part.curvature(v, gradient) for part in self._parts)

    def retract(self, moved: Array) -> Array:
        for part in self._parts:
            moved = part.retract(moved)
        return moved


class Weighted(Manifold):
    """The manifold of weight·g, where `inner` is that of g."""

    def __init__(self, inner: Manifold, weight: float) -> None:
        self._inner = inner
        self._weight = weight
        self.point = inner.point
        self.dimension = inner.dimension
        self.slope = weight * inner.slope
        self.free = inner.free
        self.has_basis = inner.has_basis
        self.project = inner.project  # type: ignore[method-assign]
        self.retract = inner.retract  # type: ignore[method-assign]
        self.basis = inner.basis  # type: ignore[method-assign]

    def curvature(self, v: Array, gradient: Array) -> Array:
        return self._weight * self._inner.curvature(v, gradient / self._weight)


class Preimage(Manifold):
    """The manifold of Σ gᵢ∘Lᵢ, where LᵢLᵢ* = cᵢI and the row spaces of the Lᵢ are orthogonal."""

    def __init__(self, x: Array, parts: Sequence[tuple[Manifold, LinearOperator]]) -> None:
        self._parts = parts
        self.point = self._replace_outputs(x, lambda manifold, Lx: manifold.point)
        codimension = sum(math.prod(part.point.shape) * (1 + is_complex(x)) - part.dimension for part, _ in parts)
        self.dimension = math.prod(x.shape) * (1 + is_complex(x)) - codimension
        self.slope = sum(L.adjoint(part.slope + zeros(L.output_shape, x)) for part, L in parts)

    def _replace_outputs(self, x: Array, transform: Callable[[Manifold, Array], Array]) -> Array:
        """Return the point nearest to `x` at which each Lᵢ has the output `transform(manifoldᵢ, Lᵢx)`."""
        for part, L in self._parts:
            Lx = L(x)
            x = x - L.adjoint(Lx / L.frame_scale) + L.adjoint(transform(part, Lx) / L.frame_scale)
        return x

    def project(self, v: Array) -> Array:
        return self._replace_outputs(v, lambda manifold, Lv: manifold.project(Lv))

    def curvature(self, v: Array, gradient: Array) -> Array:
        products = ((part.curvature(L(v), L(gradient) / L.frame_scale), L) for part, L in self._parts)
        return sum(L.adjoint(product) for product, L in products if not isinstance(product, float))

    def retract(self, moved: Array) -> Array:
        return self._replace_outputs(moved, lambda manifold, Lx: manifold.retract(Lx))


class FixedRank(Manifold):
    """The manifold of the nuclear norm at U·diag(values)·V*, with positive singular values.

    U and V are the first `len(values)` columns of `left` and `right`; any further columns lie in their orthogonal
    complements.
    """

    has_basis = True

    def __init__(self, left: Array, values: Array, right: Array) -> None:
        rank = len(values)
        self._frames = left, right
        self._left, self._values, self._right = left[:, :rank], values, right[:, :rank]
        self.point = (self._left * values) @ conjugate_transpose(self._right)
        self.slope = self._left @ conjugate_transpose(self._right)
        self.dimension = rank * (len(left) + len(right) - rank) * (1 + is_complex(left))

    def _project_normal(self, v: Array) -> Array:
        """Project `v` onto the normal space."""
        v = v - self._left @ (conjugate_transpose(self._left) @ v)
        return v - (v @ self._right) @ conjugate_transpose(self._right)

    def project(self, v: Array) -> Array:
        return v - self._project_normal(v)

    def curvature(self, v: Array, gradient: Array) -> Array:
        left, values, right = self._left, self._values, self._right
        normal = self._project_normal(gradient)
        # Split v into its core block and the changes of the left and right singular subspaces.
        v_right = v @ right
        core = conjugate_transpose(left) @ v_right
        left_change = (v_right - left @ core) / values
        right_change = (conjugate_transpose(v) @ left - right @ conjugate_transpose(core)) / values
        rotation = (core - conjugate_transpose(core)) / (values[:, None] + values)
        left_factor = left @ rotation + left_change + normal @ right_change
        right_factor = right_change + conjugate_transpose(normal) @ left_change
        return left_factor @ conjugate_transpose(right) + left @ conjugate_transpose(right_factor)

    def basis(self) -> Array:
        left, right = (
            frame if len(frame) == len(frame.T) else np.linalg.qr(frame, "complete")[0] for frame in self._frames
        )
        rows, columns = np.nonzero(np.minimum.outer(np.arange(len(left)), np.arange(len(right))) < len(self._values))
        return left.T[rows, :, None] * right.T[columns, None]

    def retract(self, moved: Array) -> Array:
        xp = get_namespace(moved)
        left, values, right = xp.linalg.svd(moved, full_matrices=False)
        rank = len(self._values)
        left, values, right = left[:, :rank], values[:rank], right[:rank]
        # A singular value that would cross zero is set to zero.
        keeps_sign = xp.sum(conjugate(left) * (self.slope @ conjugate_transpose(right)), axis=0).real > 0
        return (left * (values * keeps_sign)) @ right


def conjugate_transpose(x: Array) -> Array:
    return conjugate(x).mT
