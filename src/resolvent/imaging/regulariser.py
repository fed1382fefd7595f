"""How a task's prior enters its objective. `denoiser_prior` overrides each step for a denoiser."""

from resolvent.backend.arrays import is_complex
from resolvent.backend.scalars import Scalar
from resolvent.fixedpoint.notes import Note
from resolvent.functions.function import Function
from resolvent.imaging.forward_model import InverseProblem


class Regulariser:
    """A prior that is a function, and is added to the loss after multiplication by the weight."""

    needs_noise = False
    """Whether `build_objective` needs the noise level even if the user passed a weight."""

    def __init__(self, surrogate: InverseProblem) -> None:
        """`surrogate` is the task's problem with a convex loss and a convex prior."""
        self.surrogate = surrogate

    def get_default_weight(self, problem: InverseProblem) -> float | None:
        """Return a weight that makes the weight search unnecessary, if there is one."""
        return None

    def build_objective(
        self, problem: InverseProblem, weight: Scalar, noise: float, is_weight_automatic: bool
    ) -> tuple[Function, list[Note]]:
        """Return the objective of `problem`, and notes on it."""
        return problem.build_objective(weight), []

    def get_warm_start_objective(self, objective: Function, weight: Scalar) -> Function | None:
        """Return a convex objective whose approximate minimiser is the initial point, if the result depends on it."""
        if objective.convex:
            return None
        if is_complex(self.surrogate.y):
            # The surrogate problem cannot remove outliers from k-space.
            return objective.get_convex_surrogate() or objective
        return self.surrogate.build_objective(weight)
