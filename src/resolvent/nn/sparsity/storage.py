"""The compact file format for sparse weights: a bit mask and the nonzero values of each tensor."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from resolvent.io.atomic import require_writable, write_atomically
from resolvent.nn.tensor_files import TensorFormat, read_tensors, report_corruption

_FORMAT = TensorFormat("resolvent.sparse", 1)
# No key of a state dict has an empty component, so keys with these suffixes cannot collide with one.
_MASK_SUFFIX = "..mask"
_VALUES_SUFFIX = "..values"
# The approximate size of the additional header entries of a compressed tensor.
_HEADER_BYTES = 256


def encode_sparse(state: Mapping[str, Tensor]) -> bytes:
    """Return the contents of the file. A tensor is stored as a mask and values only if that makes it smaller."""
    stored = dict(state)
    shapes = {}
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            mask = tensor != 0
            if int((~mask).sum()) * tensor.itemsize > tensor.numel() / 8 + _HEADER_BYTES:
                shapes[name] = list(stored.pop(name).shape)
                stored[name + _MASK_SUFFIX] = torch.from_numpy(np.packbits(mask.cpu().numpy()))
                stored[name + _VALUES_SUFFIX] = tensor[mask]
    return _FORMAT.encode_file(stored, {"shapes": json.dumps(shapes)})


def save_sparse(model: torch.nn.Module, path: str | os.PathLike[str]) -> int:
    """Write a model's state dict to a safetensors file that omits the zeros.

    A sparse tensor is stored losslessly as one bit per entry and its nonzero values. `load_sparse` reads the file.

    Parameters
    ----------
    model : torch.nn.Module
        The model to save.
    path : str or path-like
        Output file. It is written atomically.

    Returns
    -------
    int
        The size of the file, in bytes.

    Examples
    --------
    >>> import tempfile
    >>> import torch
    >>> import resolvent as rv
    >>> model = torch.nn.Linear(100, 100)
    >>> _ = torch.nn.init.eye_(model.weight)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     rv.nn.save_sparse(model, f"{directory}/small.safetensors") < model.weight.nbytes / 10
    True
    """
    require_writable([Path(path)], [])
    content = encode_sparse(model.state_dict())
    write_atomically({Path(path): lambda file: file.write(content)})
    return len(content)


def load_sparse(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Read a state dict from a file written by `save_sparse`, or from any other safetensors file.

    Parameters
    ----------
    path : str or path-like
        The file.

    Returns
    -------
    dict of str to torch.Tensor
        Dense CPU tensors, for `torch.nn.Module.load_state_dict`.

    Raises
    ------
    ValueError
        If the file is damaged or not a safetensors file. Pickled weights are never opened.

    Examples
    --------
    >>> import tempfile
    >>> import torch
    >>> import resolvent as rv
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = rv.nn.save_sparse(torch.nn.Linear(4, 2), f"{directory}/small.safetensors")
    ...     sorted(rv.nn.load_sparse(f"{directory}/small.safetensors"))
    ['bias', 'weight']
    """
    state, metadata = read_tensors(Path(path))
    if not _FORMAT.matches_metadata(Path(path), metadata):
        return state
    with report_corruption(Path(path)):
        for name, shape in json.loads(metadata["shapes"]).items():
            bits = state.pop(name + _MASK_SUFFIX)
            values = state.pop(name + _VALUES_SUFFIX)
            if len(bits) != math.ceil(math.prod(shape) / 8):
                raise ValueError(f"the mask of {name} has {len(bits)} bytes, which does not match the shape {shape}")
            mask = torch.from_numpy(np.unpackbits(bits.numpy(), count=math.prod(shape))).bool().view(shape)
            if len(values) != mask.sum():
                raise ValueError(f"{name} has {len(values)} values, but its mask selects {int(mask.sum())}")
            state[name] = values.new_zeros(shape).masked_scatter_(mask, values)
    return state
