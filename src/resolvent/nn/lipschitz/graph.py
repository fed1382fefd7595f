"""Tracing of a module's `forward` into a `torch.fx` graph.

`torch.fx.Tracer` patches methods of `nn.Module` while it traces, which affects every other thread. Here the proxies
pass through a shallow copy of the module instead, whose layers record their calls.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from resolvent.backend.torch_compat import copy_module_shallow, get_child_modules, get_tree_leaves
from resolvent.nn.lipschitz.layers import is_library_network


class _InPlaceProxy(fx.Proxy):
    """A proxy that records in-place operators. `fx.Proxy` records `x += y` as `x + y`, hiding it from aliases of x."""

    def _record_operator(self, function: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    def __iadd__(self, other: Any) -> fx.Proxy:
        return self._record_operator(operator.iadd, other)

    def __isub__(self, other: Any) -> fx.Proxy:
        return self._record_operator(operator.isub, other)

    def __imul__(self, other: Any) -> fx.Proxy:
        return self._record_operator(operator.imul, other)

    def __itruediv__(self, other: Any) -> fx.Proxy:
        return self._record_operator(operator.itruediv, other)


def _is_leaf_module(module: nn.Module) -> bool:
    """Return whether a call of `module` becomes one node of the graph, instead of being traced into."""
    is_torch = type(module).__module__.startswith(("torch.nn", "torch.ao.nn")) and not isinstance(module, nn.Sequential)
    return (is_torch or is_library_network(module)) and "forward" not in vars(module)


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.root = nn.ModuleDict({"model": module})

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _InPlaceProxy(node, self)

    def create_arg(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return super().create_arg(value)
        name = f"constant{len(self.graph.nodes)}"
        setattr(self.root, name, value.clone())
        return self.create_node("get_attr", name, (), {})

    def create_recording_copy(self, module: nn.Module, path: str) -> nn.Module:
        """Return a copy of `module` that shares its weights, and whose leaf modules record their calls."""
        children = {
            name: None if child is None else self.create_recording_copy(child, f"{path}.{name}")
            for name, child in get_child_modules(module).items()
        }
        duplicate = copy_module_shallow(module, children)
        if _is_leaf_module(module):
            vars(duplicate)["forward"] = partial(self._call_layer, module, path)
        return duplicate

    def _call_layer(self, layer: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """Record the call if an argument depends on the input, and otherwise evaluate it."""
        if any(isinstance(leaf, fx.Proxy) for leaf in get_tree_leaves((args, kwargs))):
            return self.create_proxy("call_module", path, args, kwargs)
        return layer(*args, **kwargs)


def trace_graph(module: nn.Module) -> tuple[nn.Module, fx.Graph]:
    """Return the root module that holds the layers and constants of the graph, and the graph."""
    tracer = _Tracer(module)
    output = tracer.create_recording_copy(module, "model")(tracer.create_proxy("placeholder", "x", (), {}))
    tracer.graph.output(tracer.create_arg(output))
    return tracer.root, tracer.graph
