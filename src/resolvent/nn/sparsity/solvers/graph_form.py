"""A faster solver for the published constraints: Douglas-Rachford on pairs of weights and outputs.

With the outputs as separate unknowns, the projection onto the constraints is explicit, and the projection onto the
graph of the layer needs one factorisation. There is no inner loop.
"""

import math

import torch
from torch import Tensor

from resolvent.fixedpoint.iteration import Acceleration
from resolvent.fixedpoint.loop import Run
from resolvent.functions.function import Function
from resolvent.functions.penalties.norms import L1
from resolvent.functions.thresholding import compute_ball_scaling
from resolvent.nn.sparsity.solvers.problem import LayerProblem
from resolvent.nn.sparsity.solvers.splitting import ConstrainedObjectiveError, ProxOnly, create_run

# The norm of the scaled outputs relative to that of the scaled weights, for uncorrelated inputs.
_OUTPUT_WEIGHT = 1.5
# The soft threshold, as a multiple of the mean magnitude of the weights.
_RELATIVE_STEP = 3.0
_RELAXATION = 1.6
# Anderson acceleration stores forty copies of the state.
_MAX_ACCELERATED_SIZE = 2**18


class _GraphIndicator(ProxOnly):
    """The indicator of outputs = Wx + b, on a vector that holds the scaled θ followed by the scaled outputs."""

    def __init__(self, problem: LayerProblem) -> None:
        self._problem = problem
        self.scales = torch.column_stack([problem.input_scales, torch.ones_like(problem.teacher[:, -1])])
        self._output_scale = _OUTPUT_WEIGHT / math.sqrt(len(problem.inputs))
        self._apply_inverse = problem.correlation.create_shifted_inverse(_OUTPUT_WEIGHT**-2)

    def pack_vector(self, theta: Tensor, outputs: Tensor) -> Tensor:
        return torch.cat([(theta * self.scales).flatten(), self._output_scale * outputs.flatten()])

    def unpack_vector(self, x: Tensor) -> tuple[Tensor, Tensor]:
        theta, outputs = x.tensor_split([self.scales.numel()])
        return theta.view_as(self.scales) / self.scales, outputs.view_as(self._problem.targets) / self._output_scale

    def _prox(self, x: Tensor, step: float) -> Tensor:
        theta, outputs = self.unpack_vector(x)
        rhs = theta * self.scales + self._output_scale**2 * self._problem.apply_adjoint(outputs) / self.scales
        # The inputs are centred, so the bias decouples from the weights.
        bias = rhs[:, -1] * self._problem.has_bias / (1 + _OUTPUT_WEIGHT**2)
        theta = torch.column_stack([self._apply_inverse(rhs[:, :-1]) / _OUTPUT_WEIGHT**2, bias]) / self.scales
        return self.pack_vector(theta, self._problem.compute_outputs(theta))


class _PenaltyAndConstraints(Function):
    """The `penalty` on θ, plus the indicator of the constraints with tolerances `etas` on the outputs."""

    def __init__(self, problem: LayerProblem, graph: _GraphIndicator, penalty: L1, etas: Tensor) -> None:
        self._problem = problem
        self._graph = graph
        self._penalty = penalty
        self._etas = etas

    def _value(self, x: Tensor) -> float:
        return self._penalty(self._graph.unpack_vector(x)[0])

    def _prox(self, x: Tensor, step: float) -> Tensor:
        problem = self._problem
        theta, outputs = self._graph.unpack_vector(x)
        residual = problem.compute_residual(outputs)
        radii = (self._etas * problem.batch_sample_counts).sqrt()
        shrinkage = compute_ball_scaling(problem.sum_squares_by_batch(residual).sqrt(), radii)
        outputs = outputs - (1 - shrinkage)[problem.batch_index_by_row, None] * residual
        return self._graph.pack_vector(self._penalty._prox(theta, step / self._graph.scales**2), outputs)


class GraphSolver:
    """A solver that minimises Σ l1_weights·|θ| under the constraints. Each call warm-starts from the previous one."""

    def __init__(self, problem: LayerProblem) -> None:
        self._problem = problem
        self._graph = _GraphIndicator(problem)
        self._state = self._graph.pack_vector(problem.teacher, problem.compute_outputs(problem.teacher))

    def minimise_l1(self, l1_weights: Tensor, etas: Tensor, tol: float, max_iter: int) -> tuple[Tensor, Run]:
        """Return θ and the finished run, for one tolerance in `etas` per mini-batch."""
        problem = self._problem
        graph = self._graph
        penalty = L1(weights=l1_weights)
        rule = ConstrainedObjectiveError(
            tol,
            tol * penalty(problem.teacher),
            lambda x: problem.compute_relative_violation(graph.unpack_vector(x)[0], etas),
        )
        mean_magnitude = (problem.teacher * graph.scales)[:, :-1].abs().mean()
        step = _RELATIVE_STEP * float(mean_magnitude / (l1_weights / graph.scales).mean()) or 1.0
        acceleration: Acceleration = "anderson" if len(self._state) <= _MAX_ACCELERATED_SIZE else "none"
        sparsity_term = _PenaltyAndConstraints(problem, graph, penalty, etas)
        run = create_run(sparsity_term, graph, self._state, step, rule, _RELAXATION, acceleration).take_steps(max_iter)
        (self._state,) = run.state
        return graph.unpack_vector(run.last.x)[0], run
