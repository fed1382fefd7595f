"""The convex conjugate."""

from resolvent.backend.arrays import Array
from resolvent.functions.calculus.scaling import Derived
from resolvent.functions.function import Function


class Conjugate(Derived):
    """The function v ↦ sup Re⟨v, x⟩ − f(x). It is 1/μ-smooth if f is μ-strongly convex, and conversely."""

    def __init__(self, function: Function) -> None:
        if not function.convex:
            raise ValueError(f"{function!r} is not convex, so its prox does not determine that of its conjugate")
        super().__init__(function)
        self.sign_symmetric = function.sign_symmetric
        self.never_negative = False
        bound = function.lipschitz()
        if bound and bound.value and bound.basis != "estimated":
            self.strong_convexity = 1 / bound.value
        if function.strong_convexity:
            self.smoothness = 1 / function.strong_convexity

    @property
    def has_grad(self) -> bool:
        return self.smoothness is not None and self.function.has_prox

    def _value(self, v: Array) -> float:
        return self.function._evaluate_conjugate(v)

    def nearest(self, v: Array) -> Array | None:
        return self.function._project_onto_conjugate_domain(v)

    def _prox(self, v: Array, step: Array) -> Array:
        return v - step * self.function._prox(v / step, 1 / step)

    def _grad(self, v: Array) -> Array:
        if not self.has_grad:
            return Function._grad(self, v)
        # The maximiser solves x = prox(x + step·v, step), and this step makes that map a contraction by 1e-9.
        step = 1e9 / self.function.strong_convexity
        x = 0 * v
        for _ in range(2):
            x = self.function._prox(x + step * v, step)
        return x

    def _evaluate_conjugate(self, x: Array) -> float:
        # f** = f. Without a direct prox, `nearest` does not enforce the domain of f.
        return self.function._value(x) if self.function.has_prox else super()._evaluate_conjugate(x)

    def _project_onto_conjugate_domain(self, x: Array) -> Array | None:
        return self.function.nearest(x) if self.function.has_prox else None

    def conjugate(self) -> Function:
        return self.function

    def __repr__(self) -> str:
        return f"({self.function!r}).conjugate()"
