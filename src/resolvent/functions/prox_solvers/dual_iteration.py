"""Forward-backward splitting on the dual of a strongly convex sum."""

from collections.abc import Sequence

from resolvent.backend.arrays import Array, zeros
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.bounds import Bound, get_weakest_provenance
from resolvent.fixedpoint.forward_backward import ForwardBackwardIteration, validate_step
from resolvent.fixedpoint.iteration import Assessment, State, combine_states, compute_state_norm
from resolvent.functions.calculus.sums import Sum, sum_functions
from resolvent.functions.function import Term
from resolvent.functions.prox_solvers.objective import Objective
from resolvent.functions.prox_solvers.splitting import Splitting, gather_proximable_terms, sum_adjoints


def find_strongly_convex_splitting(terms: Sequence[Term], like: Array) -> Splitting | None:
    """Split the sum as q + g + Σ hᵢ∘Lᵢ, or return None if that is impossible.

    Here q is a strongly convex diagonal quadratic, and q + g and each hᵢ have a direct prox.
    """
    forms = [term.function.get_pointwise_form(like) if term.is_direct else None for term in terms]
    is_quadratic = [form is not None and not form.is_bounded for form in forms]
    quadratic = sum_functions([term.function for term, flag in zip(terms, is_quadratic) if flag])
    if quadratic is None or not quadratic.strong_convexity:
        return None
    joint, composite = gather_proximable_terms([term for term, flag in zip(terms, is_quadratic) if not flag], quadratic)
    if not all(term.function.has_prox for term in composite):
        return None
    simple_parts = joint.parts[sum(is_quadratic) :] if isinstance(joint, Sum) else ()
    return Splitting(quadratic, sum_functions(simple_parts), composite)


class DualIteration(ForwardBackwardIteration):
    """Each step computes x(v) = argmin ℓ + g + Σ⟨vᵢ, Lᵢ·⟩, then sets vᵢ to the prox of γhᵢ* at vᵢ + γLᵢx(v)."""

    name = "dual-forward-backward"
    assessment_cost = 4.0

    def __init__(self, splitting: Splitting, objective: Objective, like: Array, step: float | None = None) -> None:
        assert splitting.smooth is not None
        self.splitting = splitting
        self._objective = objective
        self._like = like
        form = splitting.smooth.get_pointwise_form(like)
        assert form is not None
        self._center = form.center + zeros(like.shape, like)
        self._inverse_curvature = 1 / form.curvature
        self.first_check_step = self.first_check_step if splitting.composite else 1
        norms = [term.operator.get_norm_bound(like) for term in splitting.composite]
        self.basis = get_weakest_provenance(*(norm.basis for norm in norms))
        # Unless the user sets `step`, each block has a separate one, which makes the scales of the terms irrelevant.
        scales = tuple(1.0 if step else 1 / (norm.value or 1.0) ** 2 for norm in norms)
        lipschitz = sum(scale * norm.value**2 for scale, norm in zip(scales, norms)) / splitting.modulus or 1.0
        step = validate_step(step, 2 / lipschitz, "step") if step else 1 / lipschitz
        super().__init__(step, Bound(lipschitz, self.basis), scales)

    def create_initial_state(self) -> State:
        return tuple(zeros(term.operator.output_shape, self._like) for term in self.splitting.composite)

    def compute_primal(self, duals: State) -> Array:
        """Return x(v), the minimiser of the Lagrangian at these dual variables."""
        adjoint_sum = sum_adjoints(self.splitting.composite, duals)
        if adjoint_sum is None:
            point = self._center + 0
        elif isinstance(self._inverse_curvature, float):
            point = add_scaled(1, self._center, -self._inverse_curvature, adjoint_sum)
        else:
            point = self._center - self._inverse_curvature * adjoint_sum
        return self.splitting.prox(point, self._inverse_curvature)

    def forward(self, z: State) -> State:
        negated_x = -self.compute_primal(z)
        return tuple(term.operator(negated_x) for term in self.splitting.composite)

    def backward(self, block: int, point: Array, step: float) -> Array:
        return self.splitting.composite[block].function.conjugate_prox(point, step)

    def assess(self, z: State, direction: State, next_state: State) -> Assessment:
        assessment = self._objective.assess(self.compute_primal(next_state))
        weights = self.get_metric_weights()
        assessment.residual = compute_state_norm(combine_states(1, next_state, -1, z), weights)
        assessment.size = compute_state_norm(next_state, weights)
        steps = [1 / weight for weight in weights]
        assessment.lower = self.splitting.compute_lower_bound(assessment.x, next_state, steps)
        return assessment

    def describe(self) -> list[str]:
        steps = ", ".join(f"{1 / weight:.4g}" for weight in self.get_metric_weights())
        return [
            *self.splitting.describe(),
            f"Dual steps: {steps}." if steps else "The minimiser is one prox.",
        ]
