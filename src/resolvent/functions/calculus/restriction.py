"""Functions on the enlarged domain of a periodically embedded operator."""

from functools import cached_property

import numpy as np

from resolvent.backend.arrays import Array, Shape, convert_like, copy, embed_in_zeros, get_namespace, zeros
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.jit import is_kernel_compatible
from resolvent.fixedpoint.bounds import Bound
from resolvent.functions.calculus.scaling import Derived
from resolvent.functions.constraints.sets import Set
from resolvent.functions.function import Function, GroupNorm, Pointwise
from resolvent.functions.penalties.group_kernels import reshape_to_groups, sum_group_norms
from resolvent.linalg.periodic_embedding import EmbeddedOperator
from resolvent.operators.filters.padding import Extension


class Restricted(Derived):
    """A function of the valid outputs of an embedded operator. The prox leaves the other entries unchanged."""

    def __init__(self, function: Function, embedded: EmbeddedOperator) -> None:
        super().__init__(function)
        self.is_constraint = function.is_constraint
        self.shape: Shape = embedded.operator.output_shape
        self._window = embedded.window
        self._window_mask = embedded.mask

    @staticmethod
    def can_restrict(function: Function, embedded: EmbeddedOperator) -> bool:
        """Return whether the prox stays direct, which requires that masked entries do not affect the others."""
        return embedded.mask is None or function.separable or function.sign_symmetric

    def lipschitz(self, like: Array = None) -> Bound | None:
        return self.function.lipschitz(like)

    @cached_property
    def _mask_constant(self) -> Constant:
        return Constant(self._window_mask, "the mask")

    @cached_property
    def _full_mask(self) -> np.ndarray:
        """An array of the full shape that is 1 at the valid entries and 0 elsewhere."""
        mask = np.zeros(self.shape, np.uint8)
        mask[self._window] = 1 if self._window_mask is None else self._window_mask
        return mask

    def _extract_valid(self, x: Array) -> Array:
        """Return the window of `x`, with zeros at the masked entries."""
        return x[self._window] if self._window_mask is None else x[self._window] * self._mask_constant.to_match(x)

    def _replace_valid(self, x: Array, values: Array) -> Array:
        """Return a copy of `x` whose valid entries are taken from `values`, which has the shape of the window."""
        out = copy(x)
        if self._window_mask is not None:
            values = get_namespace(x).where(self._mask_constant.to_match(x) > 0, values, x[self._window])
        out[self._window] = values
        return out

    def _value(self, x: Array) -> float:
        form = self.get_group_norm(x.ndim) if is_kernel_compatible(x) else None
        if form is None:
            return self.function._value(self._extract_valid(x))
        return form.weight * sum_group_norms(reshape_to_groups(x, form.axes), reshape_to_groups(form.mask, form.axes))

    def evaluate_at_projection(self, x: Array) -> tuple[float, float]:
        if self.function.get_group_norm(x.ndim):
            return self._value(x), 0.0
        return self.function.evaluate_at_projection(self._extract_valid(x))

    def _prox(self, x: Array, step: Array) -> Array:
        step = step[self._window] if tuple(getattr(step, "shape", ())) == self.shape else step
        return self._replace_valid(x, self.function._prox(self._extract_valid(x), step))

    def get_pointwise_form(self, like: Array) -> Pointwise | None:
        form = self.function.get_pointwise_form(like)
        if form is None or form.is_bounded or self._window_mask is not None:
            return None
        if isinstance(form.curvature, float):
            curvature = convert_like(self._full_mask, like) * form.curvature
        else:
            curvature = embed_in_zeros(form.curvature, self.shape, self._window)
        center = zeros(self._full_mask[self._window].shape, like) + form.center
        return Pointwise(curvature, embed_in_zeros(center, self.shape, self._window))

    def get_group_norm(self, ndim: int) -> GroupNorm | None:
        form = self.function.get_group_norm(ndim)
        return form and form._replace(mask=self._full_mask)

    def __repr__(self) -> str:
        return repr(self.function)


class BoundaryConstraint(Set):
    """The range of `extension`: the arrays whose padding satisfies its boundary condition."""

    def __init__(self, extension: Extension) -> None:
        self.shape = extension.output_shape
        self._extension = extension
        self._copy_counts = Constant(extension.gram_scale or extension.count_copies(), "the copy counts")

    def nearest(self, x: Array) -> Array:
        return self._extension(self._extension.adjoint(x) / self._copy_counts.to_match(x))

    def __repr__(self) -> str:
        return "the boundary condition"
