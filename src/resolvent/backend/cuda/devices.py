"""Moving arrays to a PyTorch device, and enabling and validating the CUDA fast paths."""

import logging
import os
from typing import Any

import numpy as np

from resolvent.backend.arrays import Array, get_epsilon, is_tensor, max_abs
from resolvent.backend.optional_dependencies import import_optional
from resolvent.backend.validation import as_float


def to_device(array: Array, device: str | None) -> Array:
    """Return `array` as a floating-point tensor on `device`, such as "cpu" or "cuda:1"; unchanged if that is None."""
    if device is None:
        return array
    torch = import_optional("torch", "torch")
    values = as_float(array, "the array")
    target = _resolve_device(torch, device)
    tensor = values if is_tensor(values) else torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.to(target)


def _resolve_device(torch: Any, name: str) -> Any:
    """Return the `torch.device` called `name`, or raise ValueError with the reason why it cannot be used."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"{name!r} is not a PyTorch device; use cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        cause = f"PyTorch finds {count} CUDA GPUs" if torch.backends.cuda.is_built() else "this PyTorch has no CUDA"
        raise ValueError(f"the device {name!r} is not available: {cause}")
    try:
        # Stopping tests sum in double precision, which some devices lack.
        torch.ones(1, dtype=torch.float64, device=device).item()
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        first_sentence = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"the device {name!r} is not available: {first_sentence}") from None
    return device


def is_cuda_fast_path_enabled() -> bool:
    """Return whether CUDA graphs and kernels may replace ordinary PyTorch operations."""
    return os.environ.get("RESOLVENT_CUDA") != "plain"


def matches_reference(result: Array, expected: Array) -> bool:
    """Return whether a fast path's `result` equals `expected`, up to the rounding error of reordered sums."""
    return max_abs(result - expected) <= 1e3 * get_epsilon(expected) * max_abs(expected)


def report_fallback(feature: str, cause: object) -> None:
    """Log a warning that the fast path `feature` is disabled."""
    logging.getLogger("resolvent").warning("%s cannot be used (%s); falling back to plain PyTorch.", feature, cause)
