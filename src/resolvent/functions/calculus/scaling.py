"""The product of a function and a non-negative weight."""

from collections.abc import Callable

from resolvent.backend.arrays import Array, Shape, is_tensor, zeros
from resolvent.backend.constant import Constant
from resolvent.backend.scalars import Scalar
from resolvent.fixedpoint.bounds import Bound, derive_bound
from resolvent.functions.function import Function, GroupNorm, Pointwise, Term
from resolvent.functions.manifolds import Manifold, Weighted


class Derived(Function):
    """Base class of the functions that wrap one other function, whose shape and properties are the defaults."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.parts = (function,)
        self.shape = function.shape
        self.convex = function.convex
        self.weak_convexity = function.weak_convexity
        self.separable = function.separable
        self.real_only = function.real_only
        self.never_negative = function.never_negative
        self.unit_cost = function.unit_cost

    @property
    def has_prox(self) -> bool:
        return self.function.has_prox

    @property
    def has_grad(self) -> bool:
        return self.function.has_grad


class Scaled(Derived):
    """The function weight·f. A weight of zero removes a penalty; a constraint applies at any weight."""

    def __init__(self, weight: Scalar | Constant, function: Function) -> None:
        super().__init__(function)
        self._learned_weight: Constant | None = None
        if not isinstance(weight, float | int):
            constant = weight if isinstance(weight, Constant) else Constant(weight, f"the weight of {function!r}")
            self._learned_weight = constant
            self.constants = (constant,)
            weight = constant.value
        self.weight: float = weight if weight or not function.is_constraint else 1.0
        self.is_constraint = function.is_constraint
        self.sign_symmetric = function.sign_symmetric
        self.is_group_norm = function.is_group_norm
        self.preserves_order = function.preserves_order
        self.is_homogeneous = function.is_homogeneous
        if not function.convex:
            self.convex = not self.weight
            self.weak_convexity = self.weight and self.weight * function.weak_convexity
            self.unit_cost = function.unit_cost and self.weight * function.unit_cost

    def _get_weight(self, x: Array) -> Scalar:
        """Return the weight, as a tensor if autograd must differentiate with respect to it."""
        return self._learned_weight.to_match(x) if self._learned_weight else self.weight

    def with_function(self, function: Function) -> "Scaled":
        """Return `function` multiplied by this weight."""
        return Scaled(self._learned_weight or self.weight, function)

    def get_convex_surrogate(self) -> Function | None:
        inner = self.function.get_convex_surrogate() if self.weight else self
        return self if self.convex else inner and Scaled(self.weight, inner)

    @property
    def strong_convexity(self) -> float:  # type: ignore[override]
        return self.weight * self.function.strong_convexity

    def lipschitz(self, like: Array = None) -> Bound | None:
        return derive_bound(lambda bound: self.weight * bound, self.function.lipschitz(like))

    def _value(self, x: Array) -> float:
        value = self.weight and self.function._value(x)
        return (self._get_weight(x) if is_tensor(value) else self.weight) * value

    def evaluate_at_projection(self, x: Array) -> tuple[float, float]:
        value, distance = self.function.evaluate_at_projection(x)
        return self.weight and self.weight * value, distance

    def nearest(self, x: Array) -> Array | None:
        return self.function.nearest(x)

    def _prox(self, x: Array, step: Array) -> Array:
        if is_tensor(weight := self._get_weight(x)) or weight:
            return self.function._prox(x, weight * step)
        projected = self.nearest(x)
        return x + 0 if projected is None else projected

    def _grad(self, x: Array) -> Array:
        return self._get_weight(x) * self.function._grad(x)

    def _curvature(self, x: Array) -> Array | None:
        diagonal = self.function._curvature(x)
        return None if diagonal is None else self.weight * diagonal

    def _create_hessian_product(self, x: Array) -> Callable[[Array], Array]:
        inner = self.function._create_hessian_product(x)
        return lambda v: self.weight * inner(v)

    def manifold(self, point: Array) -> Manifold | None:
        inner = self.function.manifold(point)
        return inner and Weighted(inner, self.weight)

    def identify(self, x: Array, step: float) -> Manifold | None:
        inner = self.function.identify(x, self.weight * step)
        return inner and Weighted(inner, self.weight)

    def gauge(self, v: Array) -> float | None:
        return self.function.gauge(v / self.weight) if self.weight else None

    def _evaluate_conjugate(self, v: Array) -> float:
        return self.weight and self.weight * self.function._evaluate_conjugate(v / self.weight)

    def _project_onto_conjugate_domain(self, v: Array) -> Array | None:
        if not self.weight:
            return zeros(v.shape, v)
        projected = self.function._project_onto_conjugate_domain(v / self._get_weight(v))
        return None if projected is None else self._get_weight(v) * projected

    def get_pointwise_form(self, like: Array) -> Pointwise | None:
        # The exact solvers convert the weight of a quadratic to a float, which would lose its gradient.
        form = None if self._learned_weight and not self.is_constraint else self.function.get_pointwise_form(like)
        return form and form._replace(curvature=self.weight * form.curvature)

    def get_group_norm(self, ndim: int) -> GroupNorm | None:
        # With a weight of zero, the kernels would divide zero by zero.
        form = self.function.get_group_norm(ndim) if self.weight else None
        return form and form._replace(weight=self.weight * form.weight)

    def get_sublevel_set(self, level: float) -> Function | None:
        return self.function.get_sublevel_set(level / self.weight) if self.weight and not self._learned_weight else None

    def terms(self, shape: Shape) -> list[Term]:
        return [
            Term(self.with_function(function), operator)
            for function, operator in self.function.terms(shape)
            if self._learned_weight or self.weight or function.is_constraint
        ]

    def __repr__(self) -> str:
        return f"{self.weight:.4g} * {self.function!r}"


def split_weight(function: Function) -> tuple[float, Function]:
    """Return the product of the weights that multiply `function`, and the function without them."""
    if not isinstance(function, Scaled):
        return 1.0, function
    weight, inner = split_weight(function.function)
    return weight * function.weight, inner
