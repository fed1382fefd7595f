"""Saving and loading of denoisers."""

import json

import pytest
import safetensors.torch
import torch

import resolvent as rv
from resolvent.nn.denoising.weights import SHIPPED_DIRECTORY
from resolvent.nn.tensor_files import read_tensors

SHIPPED_NAMES = sorted(path.stem for path in SHIPPED_DIRECTORY.glob("*.safetensors"))


def test_shipped_weights_are_small_and_match_their_certificates():
    assert sum(path.stat().st_size for path in SHIPPED_DIRECTORY.iterdir()) < 10e6
    certificates = {name: str(rv.nn.load_denoiser(name).certificate) for name in SHIPPED_NAMES}
    assert certificates == {
        name: read_tensors(SHIPPED_DIRECTORY / f"{name}.safetensors")[1]["certificate"] for name in SHIPPED_NAMES
    }
    assert certificates["learned"] == certificates["learned-colour"] == "firmly nonexpansive (estimated)"
    assert certificates["certified"] == certificates["certified-colour"] == "firmly nonexpansive (proved)"
    assert certificates["realsn"].endswith("(proved)")
    assert rv.nn.lipschitz_bound(rv.nn.load_denoiser("realsn").residual) < 1
    assert rv.nn.load_denoiser("learned", channels=3).channels == 3


@pytest.mark.parametrize(
    ("options", "weight_count"), [({"batch_norm": True}, 556_097), ({"depth": 20, "leaky": True}, 665_921)]
)
def test_published_dncnn_architectures_have_expected_size_and_round_trip(options, weight_count, tmp_path):
    network = rv.nn.DnCNN(**options).eval()
    assert sum(parameter.numel() for parameter in network.parameters()) == weight_count
    small = rv.nn.DnCNN(**options, width=2).eval()
    rv.nn.save_denoiser(small, tmp_path / "d.safetensors")
    assert torch.equal(small(x := torch.rand(1, 1, 9, 9)), rv.nn.load_denoiser(tmp_path / "d.safetensors")(x))


def test_proved_bound_is_recomputed_from_weights(tmp_path):
    tensors, metadata = read_tensors(SHIPPED_DIRECTORY / "realsn.safetensors")
    tensors["residual.0.weight"] *= 10
    safetensors.torch.save_file(tensors, tmp_path / "d.safetensors", metadata)
    assert rv.nn.load_denoiser(tmp_path / "d.safetensors").certificate.residual.value > 5


def corrupt_file(modify):
    tensors, metadata = read_tensors(SHIPPED_DIRECTORY / "certified.safetensors")
    modify(tensors, metadata)
    return safetensors.torch.save(tensors, metadata)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: (SHIPPED_DIRECTORY / "certified.safetensors").read_bytes()[:-9], "cannot read .* as safetensors"),
        (lambda: b"", "cannot read"),
        (lambda: b"PK\x03\x04" + bytes(99), "pickled weights are never opened"),
        (lambda: safetensors.torch.save({"weight": torch.ones(2)}), "not a denoiser"),
        (lambda: corrupt_file(lambda t, m: m.update(version="2")), "format version 2"),
        (lambda: corrupt_file(lambda t, m: t.pop("filters")), "damaged.*filters"),
        (lambda: corrupt_file(lambda t, m: t["filters"].fill_(torch.nan)), "NaN"),
        (
            lambda: corrupt_file(lambda t, m: m.update(arguments=json.dumps({"filters": 10**9}))),
            "declares a larger network",
        ),
    ],
)
def test_invalid_file_is_rejected(content, message, tmp_path):
    (tmp_path / "d.safetensors").write_bytes(content())
    with pytest.raises(ValueError, match=message):
        rv.nn.load_denoiser(tmp_path / "d.safetensors")


def test_unknown_name_error_lists_shipped_names():
    with pytest.raises(ValueError, match=r"'certified'.*'learned'.*not 'lerned'"):
        rv.nn.load_denoiser("lerned")
