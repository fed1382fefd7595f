"""One term h∘L of ADMM: the reflected prox before the x-step and the update after it."""

import math
from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, get_namespace, is_gradient_tracked, is_tensor
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.jit import is_kernel_compatible, jit_kernel
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.vectors import add_scaled, add_scaled3
from resolvent.functions.function import GroupNorm, Term
from resolvent.functions.penalties.group_kernels import shrink_groups
from resolvent.operators.filters.gradient import Gradient


@jit_kernel
def _reflect_quadratic(
    start: int, stop: int, s: Array, out: Array, curvature: Array, center: Array, penalty: float
) -> None:
    s, out, curvature, center = s[start:stop], out[start:stop], curvature[start:stop], center[start:stop]
    for i in range(len(s)):
        out[i] = s[i] + (curvature[i] + curvature[i]) * (center[i] - s[i]) / (curvature[i] + penalty)


@jit_kernel
def _reflect_bounds(start: int, stop: int, s: Array, out: Array, lower: float, upper: float) -> None:
    s, out = s[start:stop], out[start:stop]
    for i in range(len(s)):
        projected = min(max(s[i], lower), upper)
        out[i] = projected + projected - s[i]


class Split:
    """A term h∘L with the auxiliary variable y = Lx. `like` has the dtype and array library of the unknown."""

    def __init__(self, term: Term, like: Array) -> None:
        self.function, self.operator = term
        self._groups = self.function.get_group_norm(len(self.operator.output_shape))
        self._form = self.function.get_pointwise_form(like)
        self._buffer: Array = None

    def reflect(self, s: Array, penalty: float) -> Array:
        """Return 2·prox_{h/penalty}(s) − s, possibly in a buffer that the next call overwrites."""
        if is_kernel_compatible(s):
            self._buffer = np.empty_like(s) if self._buffer is None else self._buffer
            if self._reflect_by_kernel(s, self._buffer, penalty):
                return self._buffer
        if (
            self._groups
            and self._groups.axes
            and is_tensor(s)
            and not (is_gradient_tracked(s) or self.function.is_learned)
        ):
            return self._reflect_groups(s, self._groups, penalty)
        return add_scaled(2, self.function._prox(s, 1 / penalty), -1, s)

    def _reflect_groups(self, s: Array, groups: GroupNorm, penalty: float) -> Array:
        """Reflect a tensor for a group norm, with a third of the memory passes of the general prox."""
        masked = s if self._mask is None else s * self._mask.to_match(s)
        group_norms = get_namespace(s).linalg.vector_norm(masked, axis=tuple(range(groups.axes)), keepdims=True)
        radius = groups.weight / penalty
        return s.addcdiv(masked, group_norms.clamp_(min=radius), value=-2 * radius) if radius else s

    @cached_property
    def _mask(self) -> Constant | None:
        return None if self._groups is None or self._groups.mask is None else Constant(self._groups.mask, "the mask")

    def _reflect_by_kernel(self, s: Array, out: Array, penalty: float) -> bool:
        """Write the reflection to `out` with a compiled kernel. Return False if the function has no kernel."""
        groups = self._groups
        form = self._form
        to_scalar = s.dtype.type
        chunks = split_range(s.size, s.size)
        if groups:
            layout = math.prod(s.shape[: groups.axes]), -1
            mask = None if groups.mask is None else groups.mask.reshape(layout)
            shrink_groups(s.reshape(layout), out.reshape(layout), groups.weight / penalty, mask, reflect=True)
        elif form and not form.is_bounded and is_kernel_compatible(s, form.curvature, form.center):
            arrays = (x.ravel() for x in (s, out, form.curvature, form.center))
            run_parallel(_reflect_quadratic, chunks, *arrays, to_scalar(penalty))
        elif form and all(isinstance(field, float | None) for field in form) and not form.curvature:
            lower = -np.inf if form.lower is None else form.lower
            upper = np.inf if form.upper is None else form.upper
            run_parallel(_reflect_bounds, chunks, s.ravel(), out.ravel(), to_scalar(lower), to_scalar(upper))
        else:
            return False
        return True

    def combine_with_output(
        self, a: float, s: Array, b: float, other: Array, c: float, x: Array, Lx: Array | None
    ) -> Array:
        """Return a·s + b·other + c·Lx, overwriting `s` where possible. `Lx` is computed from `x` if it is None."""
        if Lx is None and isinstance(self.operator, Gradient) and is_kernel_compatible(s, other, x):
            self.operator.blend_in_place(a, s, b, other, c, x)
            return s
        return add_scaled3(a, s, b, other, c, self.operator(x) if Lx is None else Lx)
