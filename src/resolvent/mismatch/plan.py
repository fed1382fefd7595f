"""Selection of a convergent iteration for an objective with an unmatched adjoint."""

import math
from collections.abc import Sequence
from dataclasses import replace

from resolvent.backend.arrays import Array, cast, detach_array, get_epsilon
from resolvent.backend.vectors import norm
from resolvent.fixedpoint.bounds import Bound
from resolvent.fixedpoint.iteration import Iteration
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.result import Result
from resolvent.functions.function import Term
from resolvent.mismatch.analysis import Monotonicity
from resolvent.mismatch.distance import bound_distance_to_minimiser, compute_duals
from resolvent.mismatch.forward_backward import Preconditioned, UnmatchedForwardBackward
from resolvent.mismatch.quadratic import UnmatchedQuadratic, is_quadratic
from resolvent.operators.diagonal import Diagonal, Identity
from resolvent.operators.linear import find_unmatched
from resolvent.schemes.forward_backward import ForwardBackward, build_two_term_splitting
from resolvent.schemes.gradient import GradientDescent
from resolvent.schemes.primal_dual.condat_vu import CondatVu
from resolvent.schemes.primal_dual.loris_verhoeven import LorisVerhoeven
from resolvent.schemes.scheme import Problem, Scheme
from resolvent.schemes.tseng import CombettesPesquet, Tseng

_FORWARD_BACKWARD_SCHEMES = ForwardBackward, GradientDescent, Preconditioned
_PRIMAL_DUAL_SCHEMES = CondatVu, LorisVerhoeven, CombettesPesquet
# These schemes need only monotonicity, at the cost of two operator applications per step.
_MONOTONE_SCHEMES = Tseng, CombettesPesquet


# The cheap lower bound on the cocoercivity β is used if its product with lambda_max exceeds this value.
_MIN_QUICK_COCOERCIVITY = 0.5
# If β times the Lipschitz constant is below this value, the methods that need only monotonicity are faster.
_MAX_SKEW_COCOERCIVITY = 0.2
_MAX_ANDERSON_SIZE = 5000


def _round_up(value: float) -> float:
    """Round a positive `value` up to four significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 3)
    return math.ceil(value / unit) * unit


class MismatchPlan:
    """The iteration for `problem`, by `scheme` or, if that is None, by an automatically selected scheme.

    The constructor raises a `ValueError` if no step size is known to converge.
    """

    def __init__(self, problem: Problem, scheme: Scheme | None) -> None:
        like = problem.x0
        quadratics = [term for term in problem.terms if is_quadratic(term, problem.x0)]
        others = [term for term in problem.terms if not is_quadratic(term, like)]
        for term in others:
            nested_nodes = (node for f in term.function.walk() for operator in f.operators for node in operator.walk())
            if find_unmatched([*term.operator.walk(), *nested_nodes]):
                raise ValueError(f"an unmatched adjoint is supported only under SquaredL2, not in {term!r}")
        if scheme and type(scheme) not in (*_FORWARD_BACKWARD_SCHEMES, *_PRIMAL_DUAL_SCHEMES, Tseng):
            raise scheme.build_unsuitable_error("an unmatched adjoint", "no theorem covers that", "condat-vu")
        self._quadratic = UnmatchedQuadratic(quadratics, like)
        self._original_problem = problem
        self._problem = Problem([Term(self._quadratic, Identity(like.shape)), *others], like)
        self.monotonicity = self._analyse_monotonicity(scheme, like)
        # This provisional bound makes the splitting classify the quadratic as smooth.
        self._quadratic.bound = Bound(self.monotonicity.lambda_max, "estimated")
        self._scheme = scheme or self._choose_scheme()
        self.reason = "as asked" if scheme else "because an adjoint is unmatched"
        self.iteration = self._create_iteration(self._scheme)

    def _analyse_monotonicity(self, scheme: Scheme | None, like: Array) -> Monotonicity:
        M = self._quadratic.build_linear_part()
        kappa = self._quadratic.kappa
        like = detach_array(like)
        if isinstance(scheme, Preconditioned):
            P, Q = scheme.build_operators(like)
            root = Diagonal(Q.to_match(like) ** 0.5 + 0 * cast(like, double=True, complex_=False))
            inverse = Diagonal(1 / root.diagonal.value)
            monotonicity = Monotonicity(root @ P @ (M + kappa * Identity(like.shape)) @ inverse, 0.0, like)
            if not monotonicity.converges:
                raise ValueError(
                    f"with this preconditioner no step is known to converge: the symmetric part of Q^½PNQ^-½ has an "
                    f"eigenvalue near {monotonicity.lambda_min:.3g}. "
                    "Bring P closer to 1/Q, or add kappa * rv.SquaredL2()"
                )
            return monotonicity
        monotonicity = Monotonicity(M, kappa, like)
        if not monotonicity.converges:
            min_kappa = _round_up(monotonicity.least_kappa or 1e-300)
            raise ValueError(
                f"with this unmatched adjoint no step is known to converge: the symmetric part of KH + kappa has an "
                f"eigenvalue near {monotonicity.lambda_min:.3g}. "
                f"The term kappa * rv.SquaredL2() needs kappa = {min_kappa:.4g} "
                f"or more, got {kappa:g}; twice that value converges much faster, but any kappa biases the solution"
            )
        return monotonicity

    def _select_cocoercivity(self, scheme: Scheme | None) -> float:
        """Return the cheap cocoercivity bound if it is nearly sharp, or else the sharp one from linear solves."""
        has_steps = scheme and any(value is not None for name, value in vars(scheme).items() if name.endswith("step"))
        quick = self.monotonicity.quick_cocoercivity
        return (
            quick
            if quick * self.monotonicity.lambda_max > _MIN_QUICK_COCOERCIVITY and not has_steps
            else self.monotonicity.cocoercivity
        )

    def _choose_scheme(self) -> Scheme:
        if self._quadratic.is_varying:
            return ForwardBackward()
        is_skew = self._select_cocoercivity(None) * self.monotonicity.lipschitz < _MAX_SKEW_COCOERCIVITY
        if self._problem.splitting.composite:
            return CombettesPesquet() if is_skew else CondatVu()
        return Tseng() if is_skew else ForwardBackward()

    def _create_iteration(self, scheme: Scheme) -> Iteration:
        problem = self._problem
        quadratic = self._quadratic
        bound = (
            self.monotonicity.lipschitz
            if isinstance(scheme, _MONOTONE_SCHEMES)
            else 1 / self._select_cocoercivity(scheme)
        )
        quadratic.bound = Bound(bound, "estimated")
        if not isinstance(scheme, _FORWARD_BACKWARD_SCHEMES):
            if quadratic.is_varying:
                raise scheme.build_unsuitable_error(
                    "a K that varies by step", "no theorem covers that", "forward-backward"
                )
            iteration = scheme.create_iteration(problem)
            iteration.preferred_acceleration = "anderson" if problem.size <= _MAX_ANDERSON_SIZE else "none"
            return iteration
        splitting = build_two_term_splitting(scheme, problem)
        total_bound = splitting.smooth and splitting.smooth.lipschitz(problem.x0)
        if not total_bound or (isinstance(scheme, GradientDescent) and splitting.simple):
            raise scheme.build_unsuitable_error("this sum", "a term has no Lipschitz gradient", "condat-vu")
        if isinstance(scheme, Preconditioned):
            g = splitting.simple
            is_uniform = scheme.build_operators(problem.x0)[1].shape is None
            if splitting.smooth is not quadratic:
                raise scheme.build_unsuitable_error(repr(splitting.smooth), "its smooth part must be least squares")
            if g and not (is_uniform or (g.separable and g.has_prox)):
                raise scheme.build_unsuitable_error(repr(g), "with an array Q the prox must act entry by entry")
        return UnmatchedForwardBackward(scheme, problem, splitting, quadratic, total_bound)

    def _compute_strong_convexity(self) -> float:
        """Return the strong convexity of the true objective: μ + κ or, if that is zero, that of the data term."""
        dualised = [term.function for term in self._problem.splitting.composite]
        direct = [
            term.function for term in self._original_problem.terms if term.is_direct and term.function not in dualised
        ]
        modulus = sum(function.strong_convexity for function in direct)
        return (
            modulus
            or Monotonicity(
                self._quadratic.build_linear_part(matched=True), 0.0, detach_array(self._original_problem.x0)
            ).lambda_min
        )

    def build_result(self, run: Run, x: Array, output_template: Array, notes: list[str]) -> Result:
        """Return the result with a bound on the distance to the true minimiser.

        The bound includes the error of rounding `x` to the dtype of `output_template`.
        """
        splitting = self._problem.splitting
        quadratic = self._quadratic
        monotonicity = self.monotonicity
        x = cast(detach_array(x), double=True)
        P, Q = self._scheme.build_operators(x) if isinstance(self._scheme, Preconditioned) else (None, None)

        def compute_gradients(x: Array) -> tuple[Array, Array]:
            mismatched = splitting.gradient(x)
            true_gradient = mismatched - quadratic._grad(x) + quadratic.compute_true_gradient(x)
            return Q.to_match(x) * P(mismatched) if P and Q else mismatched, true_gradient

        step = 1 / monotonicity.lambda_max
        duals: Sequence[Array] = run.state[1 : 1 + len(splitting.composite)]
        if splitting.composite and not isinstance(self._scheme, _PRIMAL_DUAL_SCHEMES):
            splitting, duals = compute_duals(splitting, x - step * compute_gradients(x)[0], step)
        modulus = self._compute_strong_convexity()
        distance = (
            bound_distance_to_minimiser(x, splitting, duals, compute_gradients, step, modulus) if modulus > 0 else None
        )
        notes = [
            *notes,
            f"Mismatch: the symmetric part of the iteration's linear map has eigenvalues in "
            f"[{monotonicity.lambda_min:.4g}, {monotonicity.lambda_max:.4g}] (estimated). "
            "The limit is a fixed point, and in general not the minimiser.",
            "Its distance from the minimiser cannot be bounded here."
            if distance is None
            else f"Its distance from the minimiser is at most {distance.bias:.3g} from the mismatch "
            f"plus {distance.iteration:.3g} from the iteration.",
        ]
        bound = distance and sum(distance) + get_epsilon(output_template) * norm(x)
        return replace(run.build_result("fixed point", notes), error_bound=bound)
