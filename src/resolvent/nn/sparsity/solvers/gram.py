"""The default solver: Douglas-Rachford on the Gram matrix of the inputs, with all mini-batches pooled.

‖e‖² is majorised by the squared distance to the projection of the current pre-activation onto the preimage. This
majorant is a quadratic whose Hessian is the Gram matrix, so a step costs one small matrix product, and the data is read
only when the majorant is updated.
"""

import torch
from torch import Tensor

from resolvent.fixedpoint.stopping import DistanceError
from resolvent.functions.thresholding import soft_threshold
from resolvent.nn.sparsity.solvers.problem import LayerProblem
from resolvent.nn.sparsity.solvers.splitting import ProxOnly, create_run

_STEP = 6.0
_RELAXATION = 1.5
_STEPS_PER_STAGE = 10
_REFIT_STAGES = 3
# A unit that is often saturated has a lower curvature than the majorant. Any ratio above 1/2 still gives descent.
_MIN_CURVATURE_RATIO = 0.55


def compute_l1_weights(weights: Tensor) -> Tensor:
    """Return the coefficients of the weighted l1 norm that is tangent at `weights` to Σ |w|/(|w| + ε).

    That penalty approximates the number of nonzero weights.
    """
    magnitudes = weights.abs()
    mean_magnitude = float(magnitudes.sum() / magnitudes.count_nonzero()) if magnitudes.any() else 1.0
    return (1 + magnitudes / (0.3 * mean_magnitude)) ** -2


class _QuadraticMajorant(ProxOnly):
    """½⟨u, (H + δI)u⟩ − ⟨linear_term, u⟩, where the damping δ regularises towards the dense weights."""

    linear_term: Tensor

    def __init__(self, problem: LayerProblem, damping: float) -> None:
        self._apply_inverse = problem.correlation.create_shifted_inverse(damping + 1 / _STEP)

    def _prox(self, x: Tensor, step: float) -> Tensor:
        return self._apply_inverse(torch.add(self.linear_term, x, alpha=1 / step))


class _SparsityPenalty(ProxOnly):
    """λ·Σ l1_weights·|u| on `support`, with the smallest λ for which the prox has at most `max_nonzeros` nonzeros."""

    l1_weights: Tensor

    def __init__(self, support: Tensor) -> None:
        self.support = support
        self.max_nonzeros = support.numel()

    def _prox(self, x: Tensor, step: float) -> Tensor:
        x = x * self.support
        if self.max_nonzeros >= x.numel():
            return x
        ratios = x.div_(self.l1_weights)
        return soft_threshold(ratios, _find_threshold(ratios.abs().flatten(), self.max_nonzeros)).mul_(self.l1_weights)


def _find_threshold(values: Tensor, count: int) -> float:
    """Return the (count + 1)-th largest entry of `values`, which may be reordered in place."""
    rank = len(values) - count - 1
    # On a CPU, NumPy's selection is many times faster than PyTorch's.
    if values.is_cpu:
        values.numpy().partition(rank)
        return float(values[rank])
    return float(values.kthvalue(rank + 1).values)


class GramSolver:
    """A solver for u = weights·`scales`, in whose units all inputs have RMS 1 and all outputs the same importance.

    Weights that are zero in the dense layer stay zero. Each call continues from the result of the previous one.
    """

    def __init__(self, problem: LayerProblem, importance: Tensor | None = None) -> None:
        self._problem = problem
        teacher = problem.teacher
        self._unit_scales = torch.ones_like(teacher[:, :1])
        if importance is not None and importance.any():
            # Both a unit's importance and its inclusion error include only the rows in which it is active.
            importance = importance * (_MIN_CURVATURE_RATIO / problem.active_fraction.clamp(0.02, _MIN_CURVATURE_RATIO))
            self._unit_scales = (importance / importance.mean()).clamp(min=1e-4).sqrt()[:, None]
        self.scales = self._unit_scales * problem.input_scales
        # With few rows per input, much of the measured correlation is sampling noise.
        self._damping = 1e-3 + 0.05 * self.scales.shape[1] / len(problem.inputs)
        self._dense_u = teacher[:, :-1] * self.scales
        self._majorant = _QuadraticMajorant(problem, self._damping)
        self._penalty = _SparsityPenalty(self._dense_u != 0)
        self._run = create_run(
            self._penalty, self._majorant, self._dense_u, _STEP, DistanceError(0.0, 1.0), _RELAXATION
        )
        self._run.iteration.first_check_step = _STEPS_PER_STAGE
        self._u = self._dense_u
        self._bias = teacher[:, -1]
        self._update_majorant(is_initial=True)

    @property
    def theta(self) -> Tensor:
        return torch.column_stack([self._u / self.scales, self._bias])

    def _update_majorant(self, is_initial: bool = False) -> None:
        """Make the majorant tangent at the current weights. For an invertible activation, the first one is exact."""
        problem = self._problem
        if problem.preimage.is_point and not is_initial:
            return
        residual = problem.compute_residual(problem.compute_outputs(self.theta))
        gradient = problem.apply_adjoint(residual) / len(residual)
        if not problem.preimage.is_point:
            gradient /= residual.sign_().abs_().mean(0).clamp(min=_MIN_CURVATURE_RATIO)[:, None]
        self._bias = self._bias - gradient[:, -1]
        scaled_gradient = gradient[:, :-1] * self._unit_scales**2 / self.scales
        linear_term = problem.correlation.multiply_weight(self._u) - scaled_gradient
        self._majorant.linear_term = linear_term + self._damping * self._dense_u

    def _run_stage(self) -> None:
        self._u = self._run.take_steps(_STEPS_PER_STAGE).last.x

    def _run_sparsifying_stage(self, max_nonzeros: int, reweight: bool = True) -> None:
        self._penalty.support = self._dense_u != 0
        self._penalty.max_nonzeros = max_nonzeros
        self._penalty.l1_weights = compute_l1_weights(self._u) if reweight else torch.ones_like(self._u)
        self._run_stage()

    def select_support(self, max_nonzeros: int, reweightings: int) -> Tensor:
        """Return θ with at most `max_nonzeros` weights. The support starts larger and shrinks with each reweighting."""
        initial_expansion = min(4.0, (self._u.numel() / max(max_nonzeros, 1)) ** 0.7)
        for stage in range(reweightings + 1):
            exponent = max(0.0, 1 - (stage + 1) / max(1, reweightings - 1))
            self._run_sparsifying_stage(round(max_nonzeros * initial_expansion**exponent), reweight=stage > 0)
            if stage % 2 == 0:
                self._update_majorant()
        return self.theta

    def refit_on_support(self, theta: Tensor) -> Tensor:
        """Return the θ that minimises the error among those with the support of `theta`."""
        self._penalty.support = theta[:, :-1] != 0
        self._penalty.max_nonzeros = self._u.numel()
        for _ in range(_REFIT_STAGES):
            self._run_stage()
            self._update_majorant()
        return self.theta

    def run_trial(self, max_nonzeros: int) -> Tensor:
        """Approximate `select_support` cheaply, for a `max_nonzeros` moderately below that of the previous call."""
        for _ in range(2):
            self._run_sparsifying_stage(max_nonzeros)
            self._update_majorant()
        return self.theta
