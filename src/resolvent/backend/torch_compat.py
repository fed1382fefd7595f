"""Wrappers for every private PyTorch API that the package uses.

PyTorch may change these APIs in any release, so check this module first after an upgrade. Importing it does not
import PyTorch.
"""

import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from resolvent.backend.arrays import Array

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:

    def __getattr__(name: str) -> type:
        """Provide the base class `TorchDispatchMode`, which imports PyTorch, on first access."""
        if name == "TorchDispatchMode":
            return _create_dispatch_mode_base()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@cache
def _create_dispatch_mode_base() -> type:
    from torch.utils import _python_dispatch

    class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
        """Base class of context managers whose `__torch_dispatch__` intercepts every ATen operation."""

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Returning True makes PyTorch import its compiler at the first operation, which takes seconds.
            return False

    return TorchDispatchMode


def get_tree_leaves(tree: Any) -> list[Any]:
    """Return the leaves of nested tuples, lists, dicts and other registered containers, in depth-first order."""
    from torch.utils._pytree import tree_leaves

    return tree_leaves(tree)


def get_schema_arguments(operation: Any) -> Sequence[Any]:
    """Return the formal arguments of an ATen operation in order. Each has a `name` and a `default_value`."""
    return operation._schema.arguments


def get_tensor_version(tensor: Array) -> int:
    """Return the counter that every in-place modification of `tensor` increments."""
    return tensor._version


def get_view_base(tensor: Array) -> Array:
    """Return the tensor of which `tensor` is a view, or None if it owns its memory."""
    return tensor._base


def is_functorch_wrapped(tensor: Array) -> bool:
    """Return whether `tensor` is a wrapper made by a `torch.func` transform such as `vmap`, and so has no storage."""
    return sys.modules["torch"].func.debug_unwrap(tensor) is not tensor


def has_forward_hooks(module: Any) -> bool:
    """Return whether a forward hook or a forward pre-hook is registered on `module` itself."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def get_child_modules(module: Any) -> dict[str, Any]:
    """Return the registry of direct submodules. Unlike `named_children`, it keeps None and repeated entries."""
    return module._modules


def is_batch_norm(module: Any) -> bool:
    """Return whether `module` is a batch normalisation layer of any dimension, including lazy and synchronised ones."""
    from torch.nn.modules.batchnorm import _BatchNorm

    return isinstance(module, _BatchNorm)


def copy_module_shallow(module: Any, children: dict[str, Any]) -> Any:
    """Return an uncompiled copy of `module` that shares its attributes but has the submodules `children`.

    `copy.copy` rejects a module with parametrisations.
    """
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module), _modules=children, _compiled_call_impl=None)
    return duplicate


def has_nonzero_padding(convolution: Any) -> bool:
    """Return whether a convolution layer pads any side of its input, also if its `padding` is a string."""
    return any(convolution._reversed_padding_repeated_twice)


def disable_dynamo(function: Any) -> Any:
    """Exclude `function` from `torch.compile`. Unlike `torch.compiler.disable`, import the compiler only on a call."""
    return sys.modules["torch"]._disable_dynamo(function)
