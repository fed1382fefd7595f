"""The published solver: Douglas-Rachford with a block-iterative subgradient projection onto the constraints."""

from itertools import accumulate, pairwise

from torch import Tensor

from resolvent.backend.vectors import dot, norm
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import StoppingRule
from resolvent.functions.penalties.activations import compute_preimage
from resolvent.functions.penalties.norms import L1
from resolvent.nn.sparsity.solvers.problem import LayerProblem
from resolvent.nn.sparsity.solvers.splitting import ConstrainedObjectiveError, ProxOnly, create_run

# The soft threshold, as a multiple of the mean magnitude of the weights.
_RELATIVE_STEP = 0.1


def project_haugazeau(anchor: Tensor, point: Tensor, displacement: Tensor) -> Tensor:
    """Project `anchor` onto the intersection of two half-spaces, by Haugazeau's formula.

    The half-spaces are ⟨z − point, anchor − point⟩ ≤ 0 and ⟨z − (point − displacement), displacement⟩ ≤ 0.
    """
    normal = anchor - point
    overlap = dot(normal, displacement)
    normal_squared = dot(normal, normal)
    displacement_squared = dot(displacement, displacement)
    determinant = normal_squared * displacement_squared - overlap**2
    if determinant <= 1e-14 * normal_squared * displacement_squared:
        if overlap < 0:
            raise ValueError("the constraints are infeasible: no weights satisfy them")
        return point - displacement
    if overlap * displacement_squared >= determinant:
        return anchor - (1 + overlap / displacement_squared) * displacement
    return point + (displacement_squared / determinant) * (overlap * normal - normal_squared * displacement)


class _SubgradientProjection(Iteration):
    """One mini-batch per step. The iterates approach the projection of `anchor` from outside the feasible set."""

    name = "subgradient projection"
    stationary = False

    def __init__(self, problem: LayerProblem, etas: Tensor) -> None:
        self._problem = problem
        self._error_limits = (etas * problem.batch_sample_counts).tolist()
        self._batch_rows = [slice(*ends) for ends in pairwise(accumulate(problem.batch_row_counts, initial=0))]
        self._preimages = [compute_preimage(problem.targets[rows], *problem.activation) for rows in self._batch_rows]
        batch_count = len(self._batch_rows)
        self._violations = [0.0] * batch_count
        self._batch_index = 0
        self.anchor = problem.teacher
        self.first_check_step = batch_count
        self.assessment_cost = batch_count

    def create_initial_state(self) -> State:
        return (self.anchor,)

    def step(self, z: State, assess: bool) -> Step:
        (theta,) = z
        problem = self._problem
        self._batch_index = index = (self._batch_index + 1) % len(self._batch_rows)
        rows = self._batch_rows[index]
        pre_activations = problem.compute_outputs(theta, rows) + problem.offsets[rows]
        residual = pre_activations - self._preimages[index].nearest(pre_activations)
        excess = float(residual.square().sum()) - self._error_limits[index]
        self._violations[index] = excess / self._error_limits[index]
        if excess > 0:
            gradient = 2 * problem.apply_adjoint(residual, rows)
            theta = project_haugazeau(self.anchor, theta, gradient * (excess / dot(gradient, gradient)))
        return (theta,), Assessment(theta, size=norm(theta), infeasibility=max(self._violations)) if assess else None


class _FeasibilityRule(StoppingRule):
    def compute_error(self, iteration: int, assessment: Assessment) -> float:
        return max(assessment.infeasibility, 0.0)

    def record_assessment(self, iteration: int, assessment: Assessment) -> None:
        """Record nothing: this iteration has no fixed-point residual."""


class _ConstraintIndicator(ProxOnly):
    """The indicator of the constraints. Its prox is truncated, so it is not a `Set`, whose projection is exact."""

    def __init__(self, problem: LayerProblem, etas: Tensor, tol: float, max_steps: int) -> None:
        self._projection = _SubgradientProjection(problem, etas)
        self._tol = tol
        self._max_steps = max_steps

    def _prox(self, x: Tensor, step: float) -> Tensor:
        self._projection.anchor = x
        return Run.create(self._projection, _FeasibilityRule(self._tol), x).take_steps(self._max_steps).last.x


class SubgradientSolver:
    """A solver that minimises Σ l1_weights·|θ| under the constraints. Each call warm-starts from the previous one."""

    def __init__(self, problem: LayerProblem, projection_steps: int) -> None:
        self._problem = problem
        self._projection_steps = projection_steps
        self._state = problem.teacher

    def minimise_l1(self, l1_weights: Tensor, etas: Tensor, tol: float, max_iter: int) -> tuple[Tensor, Run]:
        """Return θ and the finished run, for one tolerance in `etas` per mini-batch."""
        problem = self._problem
        penalty = L1(weights=l1_weights)
        rule = ConstrainedObjectiveError(
            tol, tol * penalty(problem.teacher), lambda theta: problem.compute_relative_violation(theta, etas)
        )
        step = _RELATIVE_STEP * float(problem.teacher[:, :-1].abs().mean() / l1_weights[:, :-1].mean()) or 1.0
        constraints = _ConstraintIndicator(problem, etas, tol / 2, self._projection_steps)
        run = create_run(penalty, constraints, self._state, step, rule, relaxation=1.0).take_steps(max_iter)
        (self._state,) = run.state
        return run.last.x, run
