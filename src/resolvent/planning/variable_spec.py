"""The shape, array library, precision and initial point that a sum implies for its unknown."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from resolvent.backend.arrays import (
    Array,
    Shape,
    cast,
    convert_like,
    is_complex,
    is_double,
    is_gradient_tracked,
    is_tensor,
    max_abs,
    zeros,
)
from resolvent.backend.constant import Constant
from resolvent.backend.validation import as_finite, require_magnitude
from resolvent.backend.vectors import dot
from resolvent.functions.constraints.sets import Box
from resolvent.functions.function import Function, Term
from resolvent.operators.diagonal import Identity, RealInput
from resolvent.operators.function_operator import require_true_adjoints
from resolvent.operators.linear import LinearOperator, find_unmatched
from resolvent.operators.selection import Layout, find_layout

# Below this tolerance, or outside these magnitudes, single-precision data is processed in double precision.
_SINGLE_TOL = 1e-5
_SINGLE_RANGE = 1e-10, 1e10
# The floor is the objective of an error of this fraction of the data; a smooth term costs the square of that.
_FLOOR_ERROR = 1e-5
_NONSMOOTH_FLOOR_RATIO = 1e-6
# Rounding a solution to float32 changes a smooth term by about 1e-14 of its value at zero, which the floor must cover.
_SINGLE_SMOOTH_FLOOR_RATIO = 1e-6


@dataclass(frozen=True)
class VariableSpec:
    """The shape, array library and precision of a sum's unknown, and the sum's terms."""

    shape: Shape
    terms: Sequence[Term]
    output_template: Array
    """An array with the library, device and dtype in which the solution is returned."""
    compute_template: Array
    """An array with the library, device and dtype on which the iteration runs."""
    layout: Layout | None
    """How the unknown divides into several."""
    is_tracked: bool = False
    """Whether autograd follows anything that the solution depends on."""

    @classmethod
    def from_function(
        cls, function: Function, x0: Array, tol: float, real: bool, allow_unmatched: bool = False
    ) -> "VariableSpec":
        """Derive the specification from `function` and the initial point `x0`, which may be None."""
        shape = function.shape or (None if x0 is None else tuple(x0.shape))
        if not shape:
            raise ValueError(f"nothing in {function!r} shows the unknown's shape: pass x0=")
        if x0 is not None and x0.shape != shape:
            raise ValueError(f"x0 has shape {tuple(x0.shape)}, but {function!r} takes {shape}")
        if stale := [constant.name for constant in function.collect_constants() if constant.is_stale]:
            raise ValueError(f"{stale[0]} has changed in place since the problem was written: write the problem again")

        terms = function.terms(shape)
        operators = [node for part in function.walk() for operator in part.operators for node in operator.walk()]
        data = _get_values(_collect_data(function))
        owners: list[Function | LinearOperator] = [*function.walk(), *operators]
        constants = _get_values([constant for owner in owners for constant in owner.constants])
        initial_points = [] if x0 is None else [x0]
        templates = [operator.input_template for operator in operators if operator.input_template is not None]
        # The first of these groups that holds an array decides the precision.
        groups = data, initial_points, templates, constants
        values = [value for group in groups for value in group]
        arrays = ([value for value in group if getattr(value, "shape", ())] for group in groups)
        deciding_arrays = next(filter(None, arrays), [np.zeros(1)])

        has_complex = any(map(is_complex, values)) or any(operator.is_complex for operator in operators)
        if has_complex and real:
            terms = [
                term if _is_real(term) else Term(term.function, term.operator @ RealInput(shape)) for term in terms
            ]
        _reject_complex_input(terms, has_complex and not real)

        tensors = list(filter(is_tensor, values))
        # As in PyTorch, a scalar on the host follows arrays to their device.
        like = next((tensor for tensor in tensors if tensor.ndim), tensors[0] if tensors else deciding_arrays[0])
        double = any(map(is_double, deciding_arrays))
        output_template = cast(zeros((1,), like), double=double, complex_=has_complex and not real)
        # Host tensors share NumPy's memory and so its kernels, unless autograd or a user's code needs tensors.
        is_on_host = is_tensor(output_template) and output_template.device.type == "cpu"
        is_tracked = any(map(is_gradient_tracked, values))
        uses_numpy = is_on_host and function.basis == "proved" and not is_tracked
        compute_template = output_template.numpy() if uses_numpy else output_template
        if not is_in_single_range([*data, *initial_points]) or tol < _SINGLE_TOL:
            compute_template = cast(compute_template, double=True)

        require_true_adjoints(operators, compute_template)
        if (unmatched := find_unmatched(operators)) and not allow_unmatched:
            raise ValueError(f"only rv.solve takes an unmatched adjoint, such as {unmatched[0]!r}")
        if is_tensor(compute_template) and not is_tracked:
            is_tracked = any(_has_hidden_parameters(term, compute_template) for term in terms)
        terms = terms or [Term(Box(), Identity(shape))]
        return cls(shape, terms, output_template, compute_template, find_layout(operators, shape), is_tracked)

    def get_initial_point(self, x0: Array) -> Array:
        """Return `x0`, or else the multiple of the back-projected data that fits the data best."""
        template = self.compute_template
        if x0 is None:
            fits = [(data, L) for f, L in self.terms for data in _collect_data(f) if data.shape]
            x0 = _backproject_data(*fits[0], template) if fits else zeros(self.shape, template)
        return cast(convert_like(x0, template), double=is_double(template), complex_=is_complex(template))

    def convert_to_output(self, x: Array) -> Array:
        """Return an iterate in the form in which the user receives it."""
        x = convert_like(x, self.output_template)
        return self.layout.split(x) if self.layout else x

    def compute_objective_floor(self) -> float:
        """Return the objective that replaces an optimum near zero in the relative error."""
        if all(term.function.is_constraint for term in self.terms):
            return math.inf
        is_single = not is_double(self.output_template) and all(term.function.convex for term in self.terms)
        smooth_ratio = _SINGLE_SMOOTH_FLOOR_RATIO if is_single else _FLOOR_ERROR**2
        floor = 0.0
        for function, operator in self.terms:
            data = [constant for constant in _collect_data(function) if constant.shape == operator.output_shape]
            if function.unit_cost and data and not function.is_constraint:
                # A profile saturates, so its value at zero says nothing about its values near the data.
                floor += function._value((1 - _FLOOR_ERROR) * data[0].to_match(self.compute_template))
            elif not (function.is_constraint or function.get_group_norm(len(operator.output_shape))):
                at_zero = abs(function.evaluate_at_projection(zeros(operator.output_shape, self.compute_template))[0])
                ratio = smooth_ratio if function.has_grad else _NONSMOOTH_FLOOR_RATIO
                floor += ratio * at_zero if math.isfinite(at_zero) else 0.0
        return floor


def as_initial_point(function: Function, x0: object) -> Array:
    """Return `x0` as one array. A sequence with one array per unknown is joined."""
    if x0 is None:
        return None
    operators = [operator for part in function.walk() for operator in part.operators]
    layout = function.shape and find_layout(operators, function.shape)
    if layout and isinstance(x0, tuple | list):
        return layout.join([as_finite(part, "x0") for part in x0])
    return as_finite(x0, "x0")


def is_in_single_range(data: Sequence[Array]) -> bool:
    """Return whether float32 can hold the squares of `data`. Raise ValueError if float64 cannot."""
    size = max((max_abs(value) if hasattr(value, "shape") else abs(value) for value in data), default=0.0)
    require_magnitude(size, "data")
    return not size or _SINGLE_RANGE[0] <= size <= _SINGLE_RANGE[1]


def _has_hidden_parameters(term: Term, like: Array) -> bool:
    """Return whether a user's code in this term uses tensors that autograd follows, such as a network's."""
    function, operator = term
    if function.basis == operator.basis == "proved" or not sys.modules["torch"].is_grad_enabled():
        return False
    Lx = operator(zeros(operator.input_shape, like) + 1)
    probes = [Lx, *([function._prox(Lx, 1.0)] if function.has_prox else [])]
    return any(map(is_gradient_tracked, [*probes, *([function._grad(Lx)] if function.has_grad else [])]))


def _get_values(constants: Sequence[Constant]) -> list[Array]:
    return [constant.original_value for constant in constants]


def _collect_data(function: Function) -> list[Constant]:
    return [constant for part in function.walk() for constant in part.data]


def _is_real(term: Term) -> bool:
    constants = [constant for part in term.function.walk() for constant in (*part.data, *part.constants)]
    operators = [term.operator, *(operator for part in term.function.walk() for operator in part.operators)]
    return not any(map(is_complex, _get_values(constants))) and not any(operator.is_complex for operator in operators)


def _reject_complex_input(terms: Sequence[Term], has_complex_unknown: bool) -> None:
    for term in terms:
        if term.function.real_only and (has_complex_unknown or not _is_real(term)):
            remedy = "; pass real=True to keep the unknown real" if has_complex_unknown else ""
            raise TypeError(f"{term!r} takes real values, but this problem is complex{remedy}")


def _backproject_data(data: Constant, operator: LinearOperator, like: Array) -> Array:
    """Return the multiple of L*y that minimises ‖Lx − y‖."""
    y = data.to_match(like)
    if y.shape != operator.output_shape:
        return zeros(operator.input_shape, like)
    direction = operator.adjoint(y)
    if operator.gram_scale:
        return direction if operator.gram_scale == 1 else direction / operator.gram_scale
    output = operator(direction)
    return direction * (dot(direction, direction) / (dot(output, output) or 1.0))
