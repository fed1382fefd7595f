"""Recording an iteration step as a CUDA graph, so that the entire step takes one launch."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from resolvent.backend.arrays import Array
from resolvent.backend.cuda.devices import matches_reference, report_fallback
from resolvent.backend.torch_compat import TorchDispatchMode, get_view_base

Tensors = tuple[Array, ...]

GRAPH_DEVICES = {"cuda"}
# PyTorch can record only one graph at a time in a process.
_recording_lock = threading.Lock()
# These operations copy a value, a size or a status code to the host, although their results stay on the device.
_SYNCHRONISING_OPERATIONS = {
    "nonzero",
    "masked_select",
    "bincount",
    "_linalg_svd",
    "_linalg_eigh",
    "_linalg_check_errors",
}


def is_host_device_transfer(operation: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Return whether the ATen call `operation(*args, **kwargs)` transfers data between the host and a device."""
    name = operation.overloadpacket.__name__
    if name == "_to_copy":
        return torch.device(kwargs.get("device") or args[0].device).type != args[0].device.type
    if name == "copy_":
        return args[0].device != args[1].device
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    return name in _SYNCHRONISING_OPERATIONS or torch.Tag.data_dependent_output in operation.tags


class _TransferDetector(TorchDispatchMode):
    """Context that sets `has_transfer` if any operation transfers data between the host and a device."""

    has_transfer = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.has_transfer |= is_host_device_transfer(operation, args, kwargs or {})
        return operation(*args, **(kwargs or {}))


class StepGraph:
    """A CUDA graph of `step`. It operates on static buffers shaped like `example`, which every call overwrites."""

    def __init__(self, step: Callable[[Tensors], Tensors], example: Tensors) -> None:
        self._buffers = tuple(tensor.clone() for tensor in example)
        self._graph = torch.cuda.CUDAGraph()

        def step_in_place() -> None:
            results = step(self._buffers)
            # A result may be a view of a buffer that is about to be overwritten.
            results = tuple(result.clone() if self._is_buffer_view(result) else result for result in results)
            for buffer, result in zip(self._buffers, results, strict=True):
                buffer.copy_(result)

        with _recording_lock, torch.cuda.device(example[0].device):
            capture_stream = torch.cuda.Stream()
            capture_stream.wait_stream(torch.cuda.current_stream())
            # Warm up: libraries allocate a stream's workspace at its first use, and that cannot be recorded.
            with torch.cuda.stream(capture_stream):
                step_in_place()
            with torch.cuda.graph(self._graph, stream=capture_stream, capture_error_mode="thread_local"):
                step_in_place()
            torch.cuda.current_stream().wait_stream(capture_stream)

    def _is_buffer_view(self, tensor: Array) -> bool:
        return any(buffer is tensor or buffer is get_view_base(tensor) for buffer in self._buffers)

    def __call__(self, inputs: Tensors) -> Tensors:
        for buffer, tensor in zip(self._buffers, inputs, strict=True):
            if buffer is not tensor:
                buffer.copy_(tensor)
        self._graph.replay()
        return self._buffers


def step_and_record(
    step: Callable[[Tensors], Tensors], inputs: Tensors, compared_count: int
) -> tuple[Tensors, StepGraph | None]:
    """Return `step(inputs)` and a graph of the step, or None in place of the graph if it cannot be used.

    A graph is used only if the step makes no host transfer and preserves shapes and dtypes, and if a replay reproduces
    the first `compared_count` results.
    """
    with _TransferDetector() as detector:
        expected = step(tuple(tensor.clone() for tensor in inputs))
    if detector.has_transfer or [(a.shape, a.dtype) for a in inputs] != [(a.shape, a.dtype) for a in expected]:
        return expected, None
    try:
        graph = StepGraph(step, inputs)
        if all(map(matches_reference, graph(inputs), expected[:compared_count])):
            return expected, graph
        report_fallback("A CUDA graph", "its result differs from the reference")
    except RuntimeError as error:
        report_fallback("A CUDA graph", error)
    return expected, None
