"""The built-in profiles: a formula from `formulas`, scaled in width and height."""

import math
from dataclasses import dataclass

import numpy as np

from resolvent.backend.arrays import Array, cast, clip, convert_like, get_namespace, is_tensor
from resolvent.backend.cpu.thread_pool import run_parallel, split_range
from resolvent.backend.validation import as_positive, as_scale
from resolvent.functions.profiles.formulas import compile_shrink_kernel, evaluate_formula
from resolvent.functions.profiles.profile import Profile

# Up to this value of step·ρ the prox equation is well conditioned, and a few Newton iterations suffice.
_WELL_CONDITIONED_LIMIT = 0.45


@dataclass(frozen=True)
class FormulaSpec:
    """A formula with its parameters `a` and `b`, and its constants at scale 1."""

    kind: int
    rho: float
    """The weak convexity."""
    inflection: float = 0.0
    """The inflection point of s′, where s″ is least."""
    a: float = 0.0
    b: float = 0.0
    smoothness: float | None = None


class BuiltinProfile(Profile):
    """The profile w ↦ height·s(w/scale), for the formula s that `spec` describes."""

    basis = "proved"

    def __init__(self, spec: FormulaSpec, scale: float, height: float = 1.0) -> None:
        self._spec = spec
        self._height = height
        self.scale = as_scale(scale, "a profile's scale")
        self.weak_convexity = spec.rho * height / scale**2
        self.smoothness = spec.smoothness and spec.smoothness * height / scale**2
        self.has_kink = spec.smoothness is None
        # A power without an offset has an infinite slope at zero, where its formula gives 0/0.
        origin = np.float64(0.0 if spec.rho == math.inf else 1e-300)
        with np.errstate(all="ignore"):
            slope = float(evaluate_formula(spec.kind, 1, origin, spec.a, spec.b))
        self._slope_at_zero = 0.0 if spec.smoothness else slope if math.isfinite(slope) else math.inf

    def _evaluate_derivative(self, order: int, w: Array) -> Array:
        spec = self._spec
        return self._height / self.scale**order * evaluate_formula(spec.kind, order, w / self.scale, spec.a, spec.b)

    def __call__(self, w: Array) -> Array:
        return self._evaluate_derivative(0, w)

    def slope(self, w: Array) -> Array:
        return self._evaluate_derivative(1, w + 1e-30 * self.scale * (w == 0) if self.has_kink else w)

    def curvature(self, w: Array) -> Array:
        return self._evaluate_derivative(2, w)

    def shrink(self, groups: np.ndarray, steps: np.ndarray) -> np.ndarray:
        spec = self._spec
        out = np.empty_like(groups)
        tolerance = 1e-8 if groups.dtype == np.float64 else 2e-4
        parameters = np.array([spec.a, spec.b, self.scale, spec.inflection, self._slope_at_zero, spec.rho, tolerance])
        chunks = split_range(groups.shape[1], 12 * groups.shape[1])
        scaled_steps = steps * (self._height / self.scale**2)
        run_parallel(compile_shrink_kernel(spec.kind), chunks, groups, out, scaled_steps, parameters)
        return out

    def shrink_on_device(self, magnitudes: Array, step: Array) -> Array:
        """Return the prox at non-negative `magnitudes`, without synchronising with the host.

        Both Newton iterations of the kernel run on every entry for a fixed count. The result is whichever of
        their limits and zero has the lowest cost.
        """
        spec = self._spec
        xp = get_namespace(magnitudes)
        u = cast(magnitudes, double=True) / self.scale
        step = step * (self._height / self.scale**2)
        is_well_conditioned = not is_tensor(step) and 0 < step * spec.rho <= _WELL_CONDITIONED_LIMIT
        limit = max(spec.inflection, 1e-100)
        best = best_cost = 0 * u
        for is_ascending in [True] * (spec.inflection > 0) + [False] * (spec.inflection < math.inf):
            w = 0 * u if is_ascending else clip(u, lower=limit)
            for _ in range(8 if is_well_conditioned else 40):
                slope, curvature = (evaluate_formula(spec.kind, order, w, spec.a, spec.b) for order in (1, 2))
                updated = w - (w + step * slope - u) / clip(1 + step * curvature, lower=1e-12)
                w = clip(updated, w, limit) if is_ascending else clip(updated, limit, w)
            cost = step * evaluate_formula(spec.kind, 0, w, spec.a, spec.b) + w * (w / 2 - u)
            best = xp.where(cost < best_cost, w, best)
            best_cost = xp.minimum(cost, best_cost)
        return convert_like(self.scale * best, magnitudes)

    def __rmul__(self, weight: float) -> Profile:
        return BuiltinProfile(self._spec, self.scale, as_positive(weight, "the weight of a profile") * self._height)
