"""The compact file format for sparse weights."""

import json

import pytest
import safetensors.torch
import torch
from networks import Residual, build_model, has_same_state
from torch import nn

import resolvent as rv

METADATA = {"format": "resolvent.sparse", "version": "1", "shapes": json.dumps({"w": [3, 3]})}
STORED_TENSORS = {
    "w..mask": torch.tensor([0b10000001, 0b10000000], dtype=torch.uint8),
    "w..values": torch.tensor([1.0, 2, 3]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_export_is_small_and_lossless(tmp_path, dtype):
    def create_model():
        return nn.Sequential(build_model(Residual), nn.Conv2d(64, 63, 3)).to(dtype, memory_format=torch.channels_last)

    model = create_model()
    reloaded = create_model()
    weight = model[1].weight.detach()
    weight *= torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)) < 0.1
    size = rv.nn.save_sparse(model, tmp_path / "sparse.safetensors")
    reloaded.load_state_dict(rv.nn.load_sparse(tmp_path / "sparse.safetensors"))
    assert has_same_state(model, reloaded)
    assert size == (tmp_path / "sparse.safetensors").stat().st_size < 0.3 * weight.nbytes


def test_version_1_file_loads(tmp_path):
    safetensors.torch.save_file(STORED_TENSORS, tmp_path / "file", METADATA)
    assert rv.nn.load_sparse(tmp_path / "file")["w"].tolist() == [[1, 0, 0], [0, 0, 0], [0, 2, 3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (safetensors.torch.save(STORED_TENSORS, METADATA)[:-3], "cannot read"),
        (safetensors.torch.save(STORED_TENSORS, METADATA | {"version": "2"}), "format version 2"),
        (safetensors.torch.save(STORED_TENSORS | {"w..values": torch.ones(2)}, METADATA), "damaged"),
        (safetensors.torch.save(STORED_TENSORS, METADATA | {"shapes": '{"w": [1000000, 1000000]}'}), "damaged"),
        (b"PK\x03\x04 as torch.save writes", "pickled"),
    ],
    ids=range(5),
)
def test_invalid_file_is_rejected(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        rv.nn.load_sparse(tmp_path / "file")
