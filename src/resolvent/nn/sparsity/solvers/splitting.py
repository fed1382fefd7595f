"""The Douglas-Rachford run and the stopping rule that the three layer solvers share."""

from collections.abc import Callable

from torch import Tensor

from resolvent.fixedpoint.acceleration import wrap_iteration
from resolvent.fixedpoint.iteration import Acceleration, Assessment
from resolvent.fixedpoint.loop import Run
from resolvent.fixedpoint.stopping import ObjectiveError, StoppingRule
from resolvent.functions.function import Function
from resolvent.schemes.douglas_rachford import DouglasRachford
from resolvent.schemes.scheme import Problem


class ProxOnly(Function):
    """A function whose value is reported as 0: an indicator evaluated only on its set, or a term with unused value."""

    def _value(self, x: Tensor) -> float:
        return 0.0


def create_run(
    sparsity_term: Function,
    data_term: Function,
    x0: Tensor,
    step: float | None,
    rule: StoppingRule,
    relaxation: float,
    acceleration: Acceleration = "none",
) -> Run:
    """Create a Douglas-Rachford run on the sum. Its solution is a prox of `sparsity_term`, so it has exact zeros."""
    shape = tuple(x0.shape)
    problem = Problem([*sparsity_term.terms(shape), *data_term.terms(shape)], x0)
    iteration = DouglasRachford(step).create_iteration(problem)
    return Run.create(wrap_iteration(iteration, relaxation, acceleration), rule, x0)


class ConstrainedObjectiveError(ObjectiveError):
    """The larger of the relative error of the l1 norm and the relative violation of the constraints."""

    def __init__(self, tol: float, floor: float, compute_violation: Callable[[Tensor], float]) -> None:
        super().__init__(tol, floor)
        self._compute_violation = compute_violation

    def compute_error(self, iteration: int, assessment: Assessment) -> float:
        return max(super().compute_error(iteration, assessment), self._compute_violation(assessment.x))
