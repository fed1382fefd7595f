"""A proved Lipschitz constant of a module, derived from the graph of its `forward`."""

import math
import numbers
import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from resolvent.backend.arrays import Shape
from resolvent.backend.torch_compat import has_forward_hooks
from resolvent.backend.validation import as_shape
from resolvent.nn.lipschitz.broadcasting import BroadcastCounter
from resolvent.nn.lipschitz.graph import trace_graph
from resolvent.nn.lipschitz.layers import CannotBoundError, compute_function_bound, compute_layer_bound
from resolvent.planning.plug_and_play.denoiser import use_eval_mode

_SUMS = {operator.add, operator.sub, operator.iadd, operator.isub, torch.add, torch.sub, "add", "sub", "add_", "sub_"}
_PRODUCTS = {operator.mul, operator.imul, torch.mul, "mul", "mul_"}
_QUOTIENTS = {operator.truediv, operator.itruediv, torch.div, "div", "div_"}
_CONCATENATIONS = {torch.cat, torch.concat, torch.stack}
_SHAPE_QUERIES = {"size", "dim", getattr}


class _DependentTensor:
    """A placeholder for a tensor that depends on the input with Lipschitz constant `bound`.

    `aliases` is the list, shared among them, of all placeholders that may refer to the same memory.
    """

    def __init__(self, bound: float, aliases: list["_DependentTensor"] | None = None) -> None:
        self.bound = bound
        self.aliases = [] if aliases is None else aliases
        self.aliases.append(self)

    def update_in_place(self, bound: float) -> "_DependentTensor":
        """Record an in-place operation with this resulting `bound`, which also affects every alias."""
        for alias in self.aliases:
            alias.bound = bound if alias is self else max(alias.bound, bound)
        return self


class _SymbolicSize:
    """A shape, or the result of arithmetic on one. It may enter a reshape, but no operation that changes values."""

    def _return_self(self, *_: Any) -> "_SymbolicSize":
        return self

    __getitem__ = __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __floordiv__ = _return_self


class _BoundInterpreter(fx.Interpreter):
    """An interpreter that evaluates constants, and propagates a `_DependentTensor` for every other value."""

    def __init__(self, module: nn.Module, graph: fx.Graph, shape: Shape | None) -> None:
        super().__init__(module, graph=graph, garbage_collect_values=False)
        self.extra_traceback = False
        self._shape = shape

    @cached_property
    def _broadcast_counter(self) -> BroadcastCounter:
        return BroadcastCounter(self.module, self.graph, self._shape)

    def run_node(self, node: fx.Node) -> Any:
        self._node = node
        return super().run_node(node)

    def _compute_operand_bounds(self) -> list[float]:
        """Return the bounds, after broadcasting, of the input-dependent operands of the current sum or product."""
        operands = [argument for argument in self._node.args if isinstance(argument, fx.Node)]
        may_broadcast = sum(isinstance(self.env[operand], _DependentTensor | Tensor) for operand in operands) > 1
        bounds = []
        for operand in operands:
            if isinstance(self.env[operand], _DependentTensor):
                repeats = self._broadcast_counter.count_repeats(self._node, operand) if may_broadcast else 1
                bounds.append(self.env[operand].bound * math.sqrt(repeats))
        return bounds

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _DependentTensor(1.0)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        layer = self.fetch_attr(target)
        if len(args) != 1 or kwargs or not isinstance(args[0], _DependentTensor):
            raise CannotBoundError(f"{type(layer).__name__} with several arguments")
        return _compose_bound(args[0], compute_layer_bound(layer), getattr(layer, "inplace", False))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if _find_dependent_tensors((args, kwargs)):
            return _propagate_bound(target, args, kwargs, self._compute_operand_bounds)
        return target(*args, **kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if _find_dependent_tensors((args, kwargs)):
            return self.call_function(target, args, kwargs)
        return super().call_method(target, args, kwargs)


def _find_dependent_tensors(arguments: Any) -> list[_DependentTensor]:
    leaves: list[Any] = []
    fx.node.map_aggregate(arguments, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, _DependentTensor)]


def _compose_bound(x: _DependentTensor, constant: float, in_place: bool) -> _DependentTensor:
    """Return the result of applying a map with this Lipschitz `constant` to `x`."""
    if in_place:
        return x.update_in_place(constant * x.bound)
    # An operation with constant 1 may return a view of `x`, or `x` itself.
    return _DependentTensor(constant * x.bound, x.aliases if constant == 1 else None)


def _propagate_bound(
    target: Any, args: tuple, kwargs: dict[str, Any], compute_operand_bounds: Callable[[], list[float]]
) -> _DependentTensor | _SymbolicSize:
    """Return the placeholder for the result of the function or method `target` on input-dependent arguments."""
    name = target if isinstance(target, str) else target.__name__
    in_place = name.endswith("_") or name in ("iadd", "isub", "imul", "itruediv") or bool(kwargs.get("inplace"))
    dependent = _find_dependent_tensors((args, kwargs))
    first = args[0] if args else None
    if target in _SHAPE_QUERIES and (target is not getattr or args[1] == "shape"):
        return _SymbolicSize()
    if "out" in kwargs or (in_place and not isinstance(first, _DependentTensor)):
        raise CannotBoundError(f"{name}, which writes into another tensor")
    if target in _CONCATENATIONS:
        return _DependentTensor(math.hypot(*(tensor.bound for tensor in dependent)))
    if target in _SUMS and not kwargs:
        bound = sum(compute_operand_bounds())
    elif target in _PRODUCTS | _QUOTIENTS and not kwargs and len(dependent) == 1:
        factor = args[1] if first is dependent[0] else first
        if not isinstance(factor, Tensor | numbers.Number) or (target in _QUOTIENTS and first is not dependent[0]):
            raise CannotBoundError(f"{name} by a value that depends on the input")
        magnitudes = torch.as_tensor(factor, dtype=torch.complex128).abs()
        bound = compute_operand_bounds()[0] * float((1 / magnitudes if target in _QUOTIENTS else magnitudes).max())
    elif dependent == [first]:
        return _compose_bound(dependent[0], compute_function_bound(target, name, args[1:], kwargs), in_place)
    else:
        raise CannotBoundError(f"{name} of two tensors that depend on the input")
    return dependent[0].update_in_place(bound) if in_place else _DependentTensor(bound)


def lipschitz_bound(module: nn.Module, shape: Shape | None = None) -> float:
    """Compute a proved upper bound on a module's Lipschitz constant, valid for inputs of every size.

    The module is traced in evaluation mode. The bounds of consecutive layers are multiplied and those of parallel
    branches are added, so the result is loose for deep networks.

    Parameters
    ----------
    module : torch.nn.Module
        A module whose `forward` takes one tensor.
    shape : tuple of int, optional
        Shape of one input batch. It is needed only if the module has skip connections and accepts only one size.

    Returns
    -------
    float
        The bound, with respect to the Euclidean norm.

    Raises
    ------
    ValueError
        If the module contains a layer or function without a known bound, which the message names; has a forward hook;
        or cannot be traced.

    Examples
    --------
    >>> from torch import nn
    >>> import resolvent as rv
    >>> box = nn.Conv2d(1, 1, 3, padding=1, bias=False)
    >>> _ = nn.init.ones_(box.weight)
    >>> round(rv.nn.lipschitz_bound(nn.Sequential(box, nn.ReLU())))
    9
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    with use_eval_mode(module), torch.no_grad():
        for submodule in module.modules():
            if has_forward_hooks(submodule):
                raise CannotBoundError(f"{type(submodule).__name__} with a hook; use a parametrisation instead")
        try:
            root, graph = trace_graph(module)
        except (fx.proxy.TraceError, TypeError, RuntimeError) as error:
            raise CannotBoundError(f"{type(module).__name__}, whose forward cannot be traced ({error})") from error
        outputs = _BoundInterpreter(root, graph, shape and as_shape(shape)).run()
        bound = math.hypot(*(output.bound for output in _find_dependent_tensors(outputs)))
    if not math.isfinite(bound):
        raise CannotBoundError(f"{type(module).__name__}, whose weights or bound are not finite")
    return bound
