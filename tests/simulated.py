"""A simulated device with the restrictions of a GPU, for testing the device path on any machine.

Its tensors report the device "meta" and store their values in a CPU tensor that only this module reads. As on a GPU,
they cannot be mixed with host arrays. Every transfer between the host and the device is recorded.
"""

import contextlib
import inspect
import traceback
from unittest import mock

import torch

from resolvent.backend.cuda import graphs
from resolvent.backend.torch_compat import TorchDispatchMode, get_tree_leaves

DEVICE = "meta"
_COPY_OPERATIONS = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=cpu_tensor.dtype, device=DEVICE)
        torch._C._set_conj(tensor, cpu_tensor.is_conj())
        torch._C._set_neg(tensor, cpu_tensor.is_neg())
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.detach().resolve_conj().resolve_neg().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"SimulatedTensor({self.cpu_tensor!r})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError("this tensor outlived its simulation")


def _is_simulated_device(device):
    return device is not None and torch.device(device).type == DEVICE


def _wrap_tensors(result):
    if isinstance(result, list | tuple):
        return type(result)(map(_wrap_tensors, result))
    return SimulatedTensor(result) if isinstance(result, torch.Tensor) else result


class Simulation(TorchDispatchMode):
    """Context that runs operations on simulated tensors on their CPU storage."""

    def __init__(self):
        super().__init__()
        self.transfers = []
        """The operation and call site of every transfer between the host and the device."""
        self.recorded_operations = None
        """The operation list of the graph that is being recorded, if any."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        target = kwargs.get("device")
        tensors = []

        def unwrap_tensors(value):
            if isinstance(value, list | tuple):
                return type(value)(map(unwrap_tensors, value))
            if isinstance(value, torch.Tensor):
                tensors.append(value)
            return value.cpu_tensor if type(value) is SimulatedTensor else value

        cpu_args = unwrap_tensors(args)
        cpu_kwargs = {name: unwrap_tensors(value) for name, value in kwargs.items()}
        if not (_is_simulated_device(target) or any(type(tensor) is SimulatedTensor for tensor in tensors)):
            return operation(*args, **kwargs)
        has_host_array = any(type(x) is not SimulatedTensor and (x.is_meta or x.ndim) for x in tensors)
        if has_host_array and operation not in _COPY_OPERATIONS:
            raise RuntimeError(f"{operation} mixes a host array with tensors on the device")
        if graphs.is_host_device_transfer(operation, args, kwargs):
            frames = [frame for frame, _ in traceback.walk_stack(None) if "resolvent" in frame.f_code.co_filename]
            self.transfers.append(f"{operation} in " + " < ".join(frame.f_code.co_qualname for frame in frames[:4]))
            if self.recorded_operations is not None:
                raise RuntimeError("operation not permitted when stream is capturing")
        if target is not None:
            cpu_kwargs["device"] = torch.device("cpu")
        result = operation(*cpu_args, **cpu_kwargs)
        if self.recorded_operations is not None:
            self.recorded_operations.append((operation, cpu_args, cpu_kwargs, result))
        if operation._schema.is_mutable and result is cpu_args[0]:
            return args[0]
        return _wrap_tensors(result) if target is None or _is_simulated_device(target) else result


class SimulatedGraph:
    """A fake CUDA graph. It replays the recorded operations on the same memory, without running the step's code."""

    def __init__(self):
        self.operations = []

    def replay(self):
        for operation, args, kwargs, recorded_result in self.operations:
            if not operation.is_view:
                result = operation(*args, **kwargs)
                for destination, source in zip(get_tree_leaves(recorded_result), get_tree_leaves(result)):
                    destination.copy_(source)


def simulate_graphs(simulation, monkeypatch):
    """Replace the parts of `torch.cuda` that recording a step uses by fakes with the same signatures."""
    signature = inspect.signature(torch.cuda.graph)

    @contextlib.contextmanager
    def record_graph(graph, **options):
        signature.bind(graph, **options)
        simulation.recorded_operations = graph.operations
        try:
            yield
        finally:
            simulation.recorded_operations = None

    for name in "device", "stream", "current_stream", "Stream":
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", record_graph)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", {DEVICE})
