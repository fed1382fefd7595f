import numpy as np
import pytest
import torch

from resolvent.backend.cuda.devices import to_device


def test_device_none_returns_input_unchanged():
    array = np.arange(3)
    assert to_device(array, None) is array


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"), [(">u2", torch.float32), (">f8", torch.float64), ("c8", torch.complex64)]
)
def test_values_and_precision_are_preserved(input_dtype, expected_dtype):
    array = np.array([1, 2, 1000], input_dtype)[::-1]
    array.flags.writeable = False
    tensor = to_device(array, "cpu")
    assert tensor.dtype == expected_dtype
    assert tensor.tolist() == [1000, 2, 1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gpu", "not a PyTorch device"), ("", "not a PyTorch"), ("cuda:99", "CUDA"), ("meta", "not available")],
)
def test_unavailable_device_raises_with_its_name(name, cause):
    with pytest.raises(ValueError, match=f"{name!r}.*{cause}"):
        to_device(np.ones(2), name)
