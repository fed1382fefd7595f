"""Scalars that may be stored on a device.

Reading a device scalar synchronises the host with the device, so iteration steps compute with them and never branch.
"""

import math
from contextvars import ContextVar
from typing import Any

from resolvent.backend.arrays import Array, get_namespace, is_on_device, is_tensor, max_abs, needs_gradient
from resolvent.backend.validation import as_positive

type Scalar = Any
"""A Python number or a zero-dimensional tensor."""

_is_sync_deferred = ContextVar("is_sync_deferred", default=False)


class defer_host_sync:
    """Context in which `dot`, `norm` and `sum_entries` of tensors return tensors, which also keep their gradients."""

    # This is a class because `contextlib.contextmanager` would add 5 % to the step time of a small problem.
    def __enter__(self) -> None:
        self._token = _is_sync_deferred.set(True)

    def __exit__(self, *_: object) -> None:
        _is_sync_deferred.reset(self._token)


def to_python_scalar(tensor: Array) -> Scalar:
    """Convert a one-element tensor to a float, or return it unchanged inside `defer_host_sync`."""
    return tensor if _is_sync_deferred.get() else float(tensor.detach())


def select_where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    """Return `if_true if condition else if_false`, without synchronising if `condition` is a tensor."""
    if isinstance(condition, bool) or not is_tensor(condition):
        return if_true if condition else if_false
    xp = get_namespace(condition)
    if not (is_tensor(if_true) or is_tensor(if_false)):
        if_true = xp.full((), if_true, dtype=xp.float64, device=condition.device)
    return xp.where(condition, if_true, if_false)


def get_newton_iterations(x: Array, step: Array, max_weight: float) -> range:
    """Return the iteration range for a prox that solves an equation with an exponential by Newton's method.

    On the host the caller stops at convergence, so the range is only a limit. On a device every iteration runs, without
    a test. Far from the root an iteration advances by about 1, so about log(step·max_weight) of them are needed.
    """
    if not is_on_device(x):
        return range(100)
    return range(40 if is_tensor(step) else 7 + math.ceil(math.log1p(step * max_weight)))


def is_known_below(x: Array, limit: float) -> bool:
    """Return whether no entry of |x| exceeds `limit`. Always False on a device, where the test would synchronise."""
    return not (is_on_device(x) or max_abs(x) > limit)


def as_weight(weight: object, name: str) -> Scalar:
    """Validate a nonnegative scalar. Return a float, or a zero-dimensional tensor if it requires a gradient."""
    if not is_tensor(weight):
        return as_positive(weight, name, or_zero=True)
    tensor: Array = weight
    if tensor.numel() != 1:
        raise TypeError(f"{name} must be one number, not a tensor of shape {tuple(tensor.shape)}")
    number = as_positive(tensor.item(), name, or_zero=True)
    if not needs_gradient(tensor):
        return number
    return tensor.reshape(()) if tensor.ndim else tensor
