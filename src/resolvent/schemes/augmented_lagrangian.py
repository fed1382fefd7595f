"""Basis pursuit by the method of multipliers: a short sequence of lassos, exact once the support is identified."""

import numpy as np

from resolvent.backend.arrays import Array, clip, convert_like, is_complex
from resolvent.backend.vectors import dot, norm
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import ObjectiveError
from resolvent.functions.calculus.scaling import split_weight
from resolvent.functions.constraints.affine import AffineSet
from resolvent.functions.constraints.balls import L2Ball
from resolvent.functions.function import Term
from resolvent.functions.losses.quadratic import SquaredL2
from resolvent.operators.matrix import Matrix
from resolvent.schemes.scheme import Problem
from resolvent.schemes.working_set.problem_matching import create_working_set_iteration

# The initial and the minimum inverse penalty μ, as fractions of the smallest μ whose lasso solution is zero.
_INITIAL_MU_FRACTION = 3e-2
_MIN_MU_FRACTION = 1e-8
# With a larger factor, the support of a lasso can exceed the number of equations, where it converges slowly.
_MU_DECREASE_FACTOR = 3.0
_MAX_LASSO_STEPS = 50
_FEASIBILITY_TOLERANCE = 1e-14


class AugmentedLagrangianIteration(Iteration):
    """Minimises a norm g(x) subject to Ax = y, with the multiplier u and the inverse penalty μ.

    Each step sets x to the minimiser of g(x) + ‖Ax − y − μu‖²/(2μ), and then u ← u + (y − Ax)/μ.
    """

    name = "multipliers"
    stationary = False
    assessment_cost = 0.0
    first_check_step = 1

    def __init__(self, problem: Problem, direct_terms: list[Term], operator: Matrix, y: np.ndarray) -> None:
        self._problem = problem
        self._direct_terms = direct_terms
        self._operator = operator
        self._y = y
        self._norms = [term.function for term in direct_terms if not term.function.is_constraint]
        self._max_mu = self._compute_dual_norm(y) if len(self._norms) == 1 else 0.0
        self._mu = _INITIAL_MU_FRACTION * self._max_mu

    @classmethod
    def try_create(cls, problem: Problem) -> "AugmentedLagrangianIteration | None":
        """Return the iteration if `problem` is basis pursuit with a wide real matrix, and otherwise None."""
        x0 = problem.x0
        if not isinstance(x0, np.ndarray) or is_complex(x0):
            return None
        terms = [
            term.function.as_equations() if isinstance(term.function, AffineSet) and term.is_direct else term
            for term in problem.terms
        ]
        composite_terms = [term for term in terms if not term.is_direct]
        if len(composite_terms) != 1:
            return None
        function, operator = composite_terms[0]
        is_wide_matrix = isinstance(operator, Matrix) and operator.output_shape < operator.input_shape
        ball = split_weight(function)[1]
        if not is_wide_matrix or type(ball) is not L2Ball or ball.radius:
            return None
        assert isinstance(operator, Matrix)
        # Only the remaining tests read the matrix.
        y = ball.center.host + np.zeros(operator.output_shape)
        iteration = cls(problem, [term for term in terms if term.is_direct], operator, y)
        return iteration if iteration._max_mu and iteration._create_lasso(0 * x0, 0 * y) else None

    def _compute_dual_norm(self, u: np.ndarray) -> float:
        """Return the divisor that makes `u` dual feasible, or 0 if the penalty is not a norm."""
        adjoint_output = self._operator.adjoint(u)
        # A second direct term is x ≥ 0, the only constraint that working sets support.
        if len(self._direct_terms) != 1:
            adjoint_output = clip(adjoint_output, lower=0.0)
        return self._norms[0].gauge(adjoint_output) or 0.0

    def _create_lasso(self, x: Array, u: np.ndarray) -> Iteration | None:
        """Create the working-set iteration for the subproblem with multiplier `u`, warm-started at `x`."""
        data_term = Term(SquaredL2(self._y + self._mu * u, weights=1 / self._mu), self._operator)
        return create_working_set_iteration(Problem([data_term, *self._direct_terms], x), needs_l1=True)

    def create_initial_state(self) -> State:
        return np.zeros(self._problem.x0.shape), 0 * self._y

    def step(self, z: State, assess: bool) -> Step:
        x, u = z
        lasso = self._create_lasso(x, u)
        assert lasso is not None
        rule = ObjectiveError(max(self.tol / 100, 1e-13), 0.0)
        x = Run.create(lasso, rule, x).take_steps(_MAX_LASSO_STEPS).last.x
        residual = self._y - self._operator(x)
        u = u + residual / self._mu
        self._mu = max(self._mu / _MU_DECREASE_FACTOR, _MIN_MU_FRACTION * self._max_mu)
        assessment = Assessment(convert_like(x, self._problem.x0), objective=self._norms[0](x))
        assessment.lower = dot(u, self._y) / (self._compute_dual_norm(u) or 1.0)
        relative_residual = norm(residual) / norm(self._y)
        assessment.infeasibility = relative_residual if relative_residual > _FEASIBILITY_TOLERANCE else 0.0
        assessment.get_duals = lambda: self._compute_duals(u)
        return (x, u), assessment

    def _compute_duals(self, u: np.ndarray) -> list[tuple[Term, Array]]:
        """Return the dual variable of the equations, which is −u, or −A*u if they are an `AffineSet`."""
        term = next(term for term in self._problem.terms if term not in self._direct_terms)
        return [(term, -self._operator.adjoint(u) if term.is_direct else -u)]

    @property
    def parameters(self) -> tuple[float, ...]:
        return (self._mu,)

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        (self._mu,) = parameters

    def describe(self) -> list[str]:
        return ["Splitting: the equations by a multiplier; each step solves a lasso on a working set."]
