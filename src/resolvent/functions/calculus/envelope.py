"""Translation, the Moreau envelope, and distances to a set."""

import numpy as np

from resolvent.backend.arrays import Array, Shape, is_tensor, zeros
from resolvent.backend.constant import Constant
from resolvent.backend.elementwise import interpolate_linearly, multiply_elementwise
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import add_scaled, compute_squared_distance, dot
from resolvent.fixedpoint.bounds import Bound
from resolvent.functions.calculus.scaling import Derived
from resolvent.functions.function import Function, Pointwise, Term, dot_with_constant, get_common_shape
from resolvent.functions.thresholding import compute_l2_ball_scaling


class Translated(Derived):
    """The function x ↦ f(x − offset)."""

    def __init__(self, function: Function, offset: Array) -> None:
        super().__init__(function)
        self.offset = Constant(offset, "the offset")
        self.data = (self.offset,)
        self.shape = get_common_shape("a translation", function.shape, self.offset.shape)
        self.is_constraint = function.is_constraint
        self.strong_convexity = function.strong_convexity

    def lipschitz(self, like: Array = None) -> Bound | None:
        return self.function.lipschitz(like)

    def _value(self, x: Array) -> float:
        return self.function._value(x - self.offset.to_match(x))

    def evaluate_at_projection(self, x: Array) -> tuple[float, float]:
        return self.function.evaluate_at_projection(x - self.offset.to_match(x))

    def nearest(self, x: Array) -> Array | None:
        projected = self.function.nearest(x - self.offset.to_match(x))
        return None if projected is None else projected + self.offset.to_match(x)

    def _prox(self, x: Array, step: Array) -> Array:
        return self.function._prox(x - self.offset.to_match(x), step) + self.offset.to_match(x)

    def _grad(self, x: Array) -> Array:
        return self.function._grad(x - self.offset.to_match(x))

    def _evaluate_conjugate(self, v: Array) -> float:
        return self.function._evaluate_conjugate(v) + dot_with_constant(v, self.offset)

    def _project_onto_conjugate_domain(self, v: Array) -> Array | None:
        return self.function._project_onto_conjugate_domain(v)

    def get_pointwise_form(self, like: Array) -> Pointwise | None:
        form = self.function.get_pointwise_form(like)
        offset = self.offset.to_match(like)
        return form and Pointwise(form.curvature, *(None if field is None else field + offset for field in form[1:]))

    def terms(self, shape: Shape) -> list[Term]:
        offset = self.offset.original_value
        # An operator needs an array as its input, so a scalar offset is broadcast.
        full_offset = (
            offset if self.offset.shape else offset + zeros(shape, offset if is_tensor(offset) else np.float32(0))
        )
        return [
            Term(Translated(term.function, offset if term.is_direct else term.operator(full_offset)), term.operator)
            for term in self.function.terms(shape)
        ]

    def __repr__(self) -> str:
        return f"({self.function!r}).translated"


class Envelope(Derived):
    """The Moreau envelope x ↦ min f + ‖· − x‖²/(2·width), which is smooth and has the minimisers of f."""

    def __init__(self, function: Function, width: float) -> None:
        if not (function.convex and function.has_prox):
            raise ValueError(f"the envelope needs a convex function with a direct prox, got {function!r}")
        super().__init__(function)
        self.width = as_positive(width, "width")
        self.sign_symmetric = function.sign_symmetric
        self.smoothness = 1 / self.width
        self.strong_convexity = function.strong_convexity / (1 + self.width * function.strong_convexity)

    @property
    def has_grad(self) -> bool:
        return True

    def _value(self, x: Array) -> float:
        minimiser = self.function._prox(x, self.width)
        return self.function._value(minimiser) + compute_squared_distance(x, minimiser) / (2 * self.width)

    def _grad(self, x: Array) -> Array:
        # For a norm the gradient is a projection, whereas x − prox(x) suffers cancellation if the width is small.
        projected = (
            self.function._project_onto_conjugate_domain(x / self.width) if self.function.is_homogeneous else None
        )
        if projected is not None:
            return projected
        return multiply_elementwise(1 / self.width, add_scaled(1, x, -1, self.function._prox(x, self.width)))

    def _prox(self, x: Array, step: Array) -> Array:
        return self.function._move_towards_prox(x, step + self.width, step / (step + self.width))

    def _evaluate_conjugate(self, v: Array) -> float:
        return self.function._evaluate_conjugate(v) + self.width * dot(v, v) / 2

    def _project_onto_conjugate_domain(self, v: Array) -> Array | None:
        return self.function._project_onto_conjugate_domain(v)

    def __repr__(self) -> str:
        return f"({self.function!r}).envelope({self.width:g})"


def _require_projection(constraint: Function) -> Function:
    if not (isinstance(constraint, Function) and constraint.is_constraint and constraint.has_prox):
        raise TypeError(f"a distance needs a set with a direct projection, got constraint={constraint!r}")
    return constraint


def SquaredDistance(constraint: Function) -> Function:
    """Half the squared Euclidean distance to a convex set, ½·dist(x, set)².

    Parameters
    ----------
    constraint : Function
        A constraint with a direct projection, such as `Box` or `L2Ball`.

    Returns
    -------
    Function
        A smooth function whose gradient has the Lipschitz constant 1.

    References
    ----------
    H. H. Bauschke and P. L. Combettes, "Convex Analysis and Monotone Operator Theory in Hilbert Spaces", second
    edition, Springer, 2017.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.SquaredDistance(rv.NonNegative())([-3.0, -4.0, 1.0])
    12.5
    """
    return Envelope(_require_projection(constraint), 1.0)


class Distance(Derived):
    """The Euclidean distance to a convex set.

    Parameters
    ----------
    constraint : Function
        A constraint with a direct projection, such as `Box` or `L2Ball`.

    References
    ----------
    H. H. Bauschke and P. L. Combettes, "Convex Analysis and Monotone Operator Theory in Hilbert Spaces", second
    edition, Springer, 2017.

    Examples
    --------
    >>> import resolvent as rv
    >>> rv.Distance(rv.NonNegative())([-3.0, -4.0, 1.0])
    5.0
    """

    has_grad = False

    def __init__(self, constraint: Function) -> None:
        super().__init__(_require_projection(constraint))
        self.separable = False

    def _value(self, x: Array) -> float:
        return compute_squared_distance(x, self.function._prox(x, 1.0)) ** 0.5

    def _prox(self, x: Array, step: float) -> Array:
        projected = self.function._prox(x, 1.0)
        if is_tensor(x):
            return interpolate_linearly(projected, x, 1 - compute_l2_ball_scaling(x - projected, step))
        distance = compute_squared_distance(x, projected) ** 0.5
        return interpolate_linearly(projected, x, 1 - step / distance if distance > step else 0.0)

    def _evaluate_conjugate(self, v: Array) -> float:
        return self.function._evaluate_conjugate(v)

    def _project_onto_conjugate_domain(self, v: Array) -> Array:
        # The domain of the set's conjugate is a cone, so the projections onto it and onto the unit ball compose.
        in_cone = self.function._project_onto_conjugate_domain(v)
        v = v if in_cone is None else in_cone
        return v * compute_l2_ball_scaling(v, 1.0)

    def __repr__(self) -> str:
        return f"Distance({self.function!r})"
