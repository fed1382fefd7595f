"""The forward-backward step, shared by the schemes of that family and by iterative proxes."""

from resolvent.backend.arrays import Array
from resolvent.backend.validation import as_positive
from resolvent.backend.vectors import add_scaled
from resolvent.fixedpoint.bounds import Bound, derive_bound
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step


def validate_step(step: float, limit: float, name: str, *, closed: bool = False) -> float:
    """Return `step` as a float, after checking that it lies in (0, limit), or in (0, limit] if `closed`."""
    step = as_positive(step, name)
    if step > limit * (1 + 1e-12) or (step >= limit and not closed):
        bracket = "]" if closed else ")"
        raise ValueError(f"{name} = {step:g} is outside the convergent range (0, {limit:.6g}{bracket}")
    return step


class ForwardBackwardIteration(Iteration):
    """T = backward(z − γ·forward(z)), for a 1/ν-cocoercive `forward` and a resolvent `backward`.

    The state may have several blocks. Block i has the step size γ·scales[i].
    """

    def __init__(self, step: float, lipschitz: Bound | None, scales: tuple[float, ...] = (1.0,)) -> None:
        self.gamma = step
        self.lipschitz = lipschitz
        self._scales = scales
        self.averaged = derive_bound(lambda nu: 1 / (2 - step * nu / 2), lipschitz)
        self.is_descent_step = lipschitz is None or step * lipschitz.value <= 1 + 1e-12

    def forward(self, z: State) -> State:
        """Evaluate the explicit operator, usually a gradient, at `z`."""
        raise NotImplementedError

    def backward(self, block: int, point: Array, step: float) -> Array:
        """Apply the resolvent of block number `block`, usually a prox, to `point`."""
        raise NotImplementedError

    def assess(self, z: State, direction: State, next_state: State) -> Assessment:
        """Assess the step from `z` to `next_state`, where `direction` is `forward(z)`."""
        raise NotImplementedError

    def apply_forward_backward(self, z: State, direction: State) -> State:
        """Return backward(z − γ·direction), block by block."""
        return tuple(
            self.backward(block, add_scaled(1, x, -self.gamma * scale, block_direction), self.gamma * scale)
            for block, (x, block_direction, scale) in enumerate(zip(z, direction, self._scales))
        )

    def step(self, z: State, assess: bool) -> Step:
        direction = self.forward(z)
        next_state = self.apply_forward_backward(z, direction)
        return next_state, self.assess(z, direction, next_state) if assess else None

    def get_metric_weights(self) -> list[float]:
        return [1 / (self.gamma * scale) for scale in self._scales]
