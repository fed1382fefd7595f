"""Versioned safetensors files: denoisers, sparse weights and checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from resolvent.io.atomic import write_atomically
from resolvent.io.images.image import require_file

_MAX_CAUSE_LENGTH = 300


def encode_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return the contents of a safetensors file. A tied tensor is stored once under each of its names."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only tensors can be stored, but {name} is of type {type(tensor).__name__}")
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, metadata)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of any safetensors file."""
    require_file(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot read {path} as safetensors ({error}); pickled weights are never opened") from error


@dataclass(frozen=True)
class TensorFormat:
    """A file format, identified by the metadata keys "format" and "version" of a safetensors file."""

    name: str
    version: int

    def encode_file(self, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
        return encode_tensors(tensors, {"format": self.name, "version": str(self.version), **metadata})

    def write_file(self, path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
        content = self.encode_file(tensors, metadata)
        write_atomically({path: lambda file: file.write(content)})

    def matches_metadata(self, path: Path, metadata: Mapping[str, str]) -> bool:
        """Return whether the file has this format. Raise ValueError if it does but its version is unsupported."""
        if metadata.get("format") != self.name:
            return False
        version = metadata.get("version")
        if version not in [str(number) for number in range(1, self.version + 1)]:
            raise ValueError(f"{path} has format version {version}; this release reads version {self.version}")
        return True


@contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    """Convert errors raised while interpreting the contents of `path` to a ValueError that names the file."""
    try:
        yield
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise ValueError(f"{path} is damaged: {cause}") from error
