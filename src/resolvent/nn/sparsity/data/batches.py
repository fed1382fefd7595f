"""Validation of the batches that a user passes, and error context for calls of the user's code on them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from resolvent.backend.torch_compat import get_tree_leaves


def require_batch_iterable(batches: object) -> None:
    if isinstance(batches, Tensor | np.ndarray):
        raise TypeError("batches must be an iterable of batches, got one array; pass torch.as_tensor(inputs).split(64)")
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be an iterable of tensors, got {type(batches).__name__}")


def extract_input(batch: Any, batch_index: int, model: torch.nn.Module) -> Tensor:
    """Return the validated input tensor of `batch`, on the device and in the precision of `model`."""
    array = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if isinstance(array, Tensor):
        tensor = array.detach()
    elif isinstance(array, np.ndarray):
        tensor = torch.from_numpy(array.astype(array.dtype.type, order="C"))
    else:
        raise TypeError(
            f"batch {batch_index} must be a tensor or a tuple that starts with one, got {type(array).__name__}"
        )
    if not tensor.ndim or not tensor.numel():
        raise ValueError(f"batch {batch_index} is empty: its shape is {tuple(tensor.shape)}")
    template = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), tensor)
    tensor = tensor.to(template.device, template.dtype if tensor.is_floating_point() else None)
    if not tensor.isfinite().all():
        raise ValueError(f"batch {batch_index} contains NaN or infinity")
    return tensor


@contextmanager
def report_batch_errors(subject: str, batch_index: int, *arguments: Any) -> Iterator[None]:
    """Convert an error in the user's code to a ValueError that names the batch and the shapes of `arguments`."""
    try:
        yield
    except (RuntimeError, IndexError, AssertionError, TypeError, ValueError) as error:
        tensors = [leaf for leaf in get_tree_leaves(arguments) if isinstance(leaf, Tensor)]
        description = " against ".join(f"{tensor.dtype} of shape {tuple(tensor.shape)}" for tensor in tensors)
        raise ValueError(f"{subject} fails on batch {batch_index}, {description}: {error}") from error
