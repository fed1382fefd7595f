"""Copying of a user's model, so that the original is never called or modified."""

import copy

from torch import Tensor, nn

from resolvent.backend.torch_compat import get_tree_leaves


def copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy of `model`.

    `deepcopy` alone fails on a module that stores a non-leaf tensor from its last call, as `weight_norm` does.
    """
    attributes = get_tree_leaves([vars(module) for module in model.modules()])
    memo = {
        id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, memo)
