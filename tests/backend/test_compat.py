"""The private PyTorch and Numba APIs behave as their wrappers assume. These tests fail first after an upgrade."""

import subprocess
import sys

import torch
from numba.core.codegen import get_host_cpu_features

from resolvent.backend import torch_compat
from resolvent.backend.cpu.numba_compat import has_cpu_feature


def test_torch_is_imported_lazily_and_without_its_compiler():
    code = """
import sys
from resolvent.backend import torch_compat
assert "torch" not in sys.modules
import torch
calls = []
class Recorder(torch_compat.TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        calls.append(operation)
        return operation(*args, **(kwargs or {}))
with Recorder():
    torch.ones(2)
assert calls
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


def test_tensor_version_and_view_base():
    tensor = torch.zeros(3)
    version = torch_compat.get_tensor_version(tensor)
    tensor.add_(1)
    assert torch_compat.get_tensor_version(tensor) > version
    assert torch_compat.get_view_base(tensor) is None
    assert torch_compat.get_view_base(tensor[1:]) is tensor


def test_vmap_argument_is_wrapped():
    def check_wrapped(row):
        assert torch_compat.is_functorch_wrapped(row)
        return row

    tensor = torch.zeros(2, 3)
    assert not torch_compat.is_functorch_wrapped(tensor)
    torch.vmap(check_wrapped)(tensor)


def test_tree_leaves_and_schema_arguments():
    assert torch_compat.get_tree_leaves([1, {"a": (2, 3)}]) == [1, 2, 3]
    arguments = torch_compat.get_schema_arguments(torch.ops.aten.add.Tensor)
    assert [argument.name for argument in arguments] == ["self", "other", "alpha"]
    assert arguments[2].default_value == 1


def test_module_inspection():
    layer = torch.nn.BatchNorm2d(2)
    model = torch.nn.Sequential(layer, layer)
    assert list(torch_compat.get_child_modules(model).values()) == [layer, layer]
    assert torch_compat.is_batch_norm(layer)
    assert not torch_compat.is_batch_norm(model)
    assert not torch_compat.has_forward_hooks(layer)
    layer.register_forward_pre_hook(lambda *_: None)
    assert torch_compat.has_forward_hooks(layer)


def test_cpu_features_match_numba():
    assert not has_cpu_feature("no-such-feature")
    for feature in filter(None, get_host_cpu_features().split(",")):
        assert has_cpu_feature(feature[1:]) == feature.startswith("+")
