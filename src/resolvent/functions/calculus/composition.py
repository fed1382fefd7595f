"""The composition of a function with a linear operator."""

import math
from collections.abc import Callable
from functools import cached_property, reduce

from resolvent.backend.arrays import Array, Shape, compute_squared_modulus, conjugate, copy, is_double, is_tensor, zeros
from resolvent.backend.vectors import dot
from resolvent.fixedpoint.bounds import Bound, derive_bound
from resolvent.functions.calculus.scaling import Derived
from resolvent.functions.function import CALCULUS, Function, Pointwise, Term
from resolvent.functions.manifolds import Manifold, Preimage
from resolvent.linalg.least_squares import QuadraticTerm
from resolvent.operators.diagonal import Identity
from resolvent.operators.linear import Composition, LinearOperator


def _list_factors(operator: LinearOperator) -> list[LinearOperator]:
    """Return the factors of a product of operators, outermost first and without identities."""
    if isinstance(operator, Composition):
        return _list_factors(operator.outer) + _list_factors(operator.inner)
    return [] if isinstance(operator, Identity) else [operator]


def as_quadratic_term(term: Term, like: Array) -> QuadraticTerm | None:
    """Express `term` as (weight/2)‖Lx − target‖² up to a constant, or return None if it has another form."""
    form = term.function.get_pointwise_form(like)
    if form is None or form.is_bounded or not isinstance(form.curvature, float):
        return None
    if isinstance(form.center, float | complex) and form.center == 0:
        return QuadraticTerm(form.curvature, term.operator, None)
    shape = term.operator.output_shape
    is_full_array = getattr(form.center, "shape", None) == shape and form.center.dtype == like.dtype
    target = form.center if is_full_array else form.center + zeros(shape, like)
    return QuadraticTerm(form.curvature, term.operator, target)


class Composed(Derived):
    """The function x ↦ f(Lx). The prox is direct if LL* = cI, or if L is diagonal and f is separable."""

    def __init__(self, function: Function, operator: LinearOperator) -> None:
        if function.shape not in (None, operator.output_shape):
            raise ValueError(
                f"{function!r} takes shape {function.shape}, but {operator!r} has output shape {operator.output_shape}"
            )
        super().__init__(function)
        self.operator = operator
        self.operators = (operator,)
        self.shape = operator.input_shape
        self.separable = function.separable and operator.diagonal is not None
        self.is_constraint = function.is_constraint
        self._adjoint_targets: dict[object, Array] = {}
        """L*y for a quadratic with target y, by dtype and device."""
        self._is_direct = self.separable or operator.frame_scale is not None
        if not self.convex and self.weak_convexity < math.inf:
            norm_bound = operator.get_analytic_norm_bound()
            self.weak_convexity = self.weak_convexity * norm_bound.value**2 if norm_bound else math.inf

    def get_convex_surrogate(self) -> Function | None:
        inner = self.function.get_convex_surrogate()
        return self if self.convex else inner and Composed(inner, self.operator)

    @property
    def has_prox(self) -> bool:
        return self.function.has_prox and self._is_direct

    @cached_property
    def strong_convexity(self) -> float:  # type: ignore[override]
        modulus = self.function.strong_convexity
        return modulus and modulus * self.operator.min_singular_value_bound**2

    def lipschitz(self, like: Array = None) -> Bound | None:
        bound = self.function.lipschitz(like)
        return bound and derive_bound(lambda nu, norm: nu * norm**2, bound, self.operator.get_norm_bound(like))

    def _value(self, x: Array) -> float:
        return self.function._value(self.operator(x))

    def evaluate_at_projection(self, x: Array) -> tuple[float, float]:
        value, distance = self.function.evaluate_at_projection(self.function._validate_input(self.operator(x)))
        return value, distance and distance / (self.operator.get_norm_bound(x).value or 1e-300)

    def _grad(self, x: Array) -> Array:
        operator = self.operator
        is_normal_cheap = operator.has_fast_normal or (operator.has_cheap_gram and is_double(x) and not is_tensor(x))
        quadratic = None
        if is_normal_cheap and not (is_tensor(x) and self.is_learned):
            quadratic = as_quadratic_term(Term(self.function, operator), x)
        if quadratic is None or quadratic.target is None:
            return operator.adjoint(self.function._grad(operator(x)))
        if (key := (str(x.dtype), x.device)) not in self._adjoint_targets:
            self._adjoint_targets[key] = operator.adjoint(quadratic.target)
        return quadratic.weight * (operator.normal(x) - self._adjoint_targets[key])

    def _create_hessian_product(self, x: Array) -> Callable[[Array], Array]:
        if quadratic := as_quadratic_term(Term(self.function, self.operator), x):
            return lambda v: quadratic.weight * self.operator.normal(v)
        inner = self.function._create_hessian_product(self.operator(x))
        return lambda v: self.operator.adjoint(inner(self.operator(v)))

    def identify(self, x: Array, step: float) -> Manifold | None:
        scale = self.operator.frame_scale
        inner = self.function.identify(self.operator(x), step * scale) if scale else None
        return inner and Preimage(x, [(inner, self.operator)])

    def _compute_frame_diagonal(self, x: Array) -> Array:
        """Return the diagonal of LL*, with its zeros replaced by ones; L* discards those entries."""
        if self.operator.frame_scale is not None or self.operator.diagonal is None:
            return self.operator.frame_scale
        squares = compute_squared_modulus(self.operator.diagonal.to_match(x))
        return squares + (squares == 0)

    def _project_onto_preimage(self, x: Array, Lx: Array, target: Array) -> Array:
        """Return the point u nearest to `x` that satisfies Lu = target."""
        if self.operator.frame_scale:
            return self.operator.add_adjoint(target - Lx, copy(x), 1 / self.operator.frame_scale)
        return x + self.operator.adjoint((target - Lx) / self._compute_frame_diagonal(x))

    def nearest(self, x: Array) -> Array | None:
        if not self._is_direct:
            return None
        Lx = self.operator(x)
        projected = self.function.nearest(Lx)
        return None if projected is None else self._project_onto_preimage(x, Lx, projected)

    def _prox(self, x: Array, step: Array) -> Array:
        if not self._is_direct:
            return CALCULUS.compute_iterative_prox(self, x, step)
        Lx = self.operator(x)
        return self._project_onto_preimage(x, Lx, self.function._prox(Lx, step * self._compute_frame_diagonal(x)))

    def _evaluate_conjugate(self, v: Array) -> float:
        if not self._is_direct:
            return super()._evaluate_conjugate(v)
        dual = self.operator(v) / self._compute_frame_diagonal(v)
        if self.operator.frame_scale or self.operator.min_singular_value_bound:
            return self.function._evaluate_conjugate(dual)
        if self.operator.diagonal is None or not (self.function.convex and self.function.has_prox):
            return super()._evaluate_conjugate(v)
        # An entry where the diagonal is zero contributes −fᵢ(0), but only sums over all entries can be evaluated.
        # So use the dual value −pᵢ there, for p = prox(0), and subtract its conjugate fᵢ*(−pᵢ) = −|pᵢ|² − fᵢ(pᵢ).
        p = self.function._prox(0 * dual, 1.0)
        masked = p * (self.operator.diagonal.to_match(v) == 0)
        correction = dot(masked, masked) + (self.function._value(p) - self.function._value(p - masked))
        return self.function._evaluate_conjugate(dual - masked) + correction

    def _project_onto_conjugate_domain(self, v: Array) -> Array | None:
        if not self._is_direct:
            return None
        dual = self.operator(v) / self._compute_frame_diagonal(v)
        projected = self.function._project_onto_conjugate_domain(dual)
        return self.operator.adjoint(dual if projected is None else projected)

    def get_pointwise_form(self, like: Array) -> Pointwise | None:
        form = self.function.get_pointwise_form(like) if self.operator.diagonal else None
        if form is None or form.is_bounded or self.operator.diagonal is None:
            return None
        diagonal = self.operator.diagonal.to_match(like)
        squares = self.operator.frame_scale or compute_squared_modulus(diagonal)
        center = form.center * conjugate(diagonal) / self._compute_frame_diagonal(like)
        return Pointwise(form.curvature * squares, center)

    def terms(self, shape: Shape) -> list[Term]:
        terms = []
        for function, outer in self.function.terms(self.operator.output_shape):
            factors = _list_factors(outer) + _list_factors(self.operator)
            # A separable prox absorbs a diagonal factor at no cost, which exposes the structure of the other factors.
            while factors and function.separable and factors[0].diagonal:
                function = Composed(function, factors.pop(0))
            terms.append(Term(function, reduce(Composition, factors) if factors else Identity(shape)))
        return terms

    def __repr__(self) -> str:
        return f"{self.function!r} @ {self.operator!r}"
