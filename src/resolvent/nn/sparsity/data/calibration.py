"""The calibration data: a uniform random sample, stored on disk, of a stream that is read once."""

import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import serialization

from resolvent.nn.sparsity.data.batches import extract_input, report_batch_errors
from resolvent.nn.sparsity.tracing.tape import SlotValues, Tape, record_tape

# The run time grows with the number of samples, but above this number the accuracy barely improves.
DEFAULT_MAX_SAMPLES = 4096
# Limits on the number of activation entries: stored on disk, in one backward pass, and in the planning subset.
_MAX_DISK_ENTRIES = 2**30
_MAX_MEMORY_ENTRIES = 2**28
_MAX_PLANNING_ENTRIES = 2**27
_MIN_PLANNING_SAMPLES = 128
_BATCHES_PER_SHUFFLE = 16


def save_scratch(value: object, path: Path) -> None:
    """Write `value` to a temporary file, preserving strides and shared storage, on which a tape relies."""
    # Overwriting would make the file system flush the file, and the checksum takes longer than the write.
    path.unlink(missing_ok=True)
    with serialization.config.patch({"save.compute_crc32": False}):
        try:
            torch.save(value, path)
        except RuntimeError as error:
            raise OSError(f"cannot write {path}: if its disk is full, set TMPDIR to another directory") from error


def load_scratch(path: Path) -> Any:
    return torch.load(path, weights_only=True)


def add_to_digest(digest: Any, tensor: Tensor) -> None:
    """Update a `hashlib` object with the dtype, shape and values of `tensor`."""
    digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    digest.update(tensor.to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())


@dataclass
class Batch:
    """A mini-batch whose input is stored in the file `path`."""

    path: Path
    stream_index: int
    """The index of its source batch in the user's stream."""
    sample_count: int
    tape_index: int = -1

    def load_input(self) -> Tensor:
        return load_scratch(self.path)

    @property
    def initial_values_path(self) -> Path:
        """The file that holds the initial values of its tape."""
        return self.path.with_suffix(".start")


class Calibration:
    """Mini-batches sampled uniformly from a stream of any length, and the distinct tapes of `model` on them."""

    def __init__(self, model: torch.nn.Module, directory: Path) -> None:
        self._model = model
        self.directory = directory
        self.batches: list[Batch] = []
        self.tapes: list[Tape] = []
        self.digest = hashlib.sha256()

    @property
    def sample_count(self) -> int:
        return sum(batch.sample_count for batch in self.batches)

    def read_stream(
        self, stream: Iterable[Any], max_samples: int | None, check_tapes: Callable[[list[Tape]], object]
    ) -> None:
        """Retain about `max_samples` samples by reservoir sampling: the batches with the smallest random keys.

        `check_tapes` receives the tape of the first batch before the rest of `stream` is read.
        """
        reservoir: dict[float, Batch] = {}
        rng = random.Random(0)
        max_batch_size = 0
        sample_count = 0
        for stream_index, item in enumerate(stream):
            inputs = extract_input(item, stream_index, self._model)
            if stream_index == 0:
                tape = self._record_checked(inputs, stream_index)[0]
                check_tapes([tape])
                # Between layers, each of the two networks stores about two of the largest activations.
                disk_limit = _MAX_DISK_ENTRIES * len(inputs) // (4 * max(tape.activation_sizes))
                max_samples = max_samples or max(1, min(DEFAULT_MAX_SAMPLES, disk_limit))
                max_batch_size = max(1, _MAX_MEMORY_ENTRIES * len(inputs) // sum(tape.activation_sizes))
            for tensor in inputs.tensor_split(math.ceil(len(inputs) / max_batch_size)):
                add_to_digest(self.digest, tensor)
                key = rng.random()
                reservoir[key] = Batch(self.directory / f"{int(key * 2**53)}.input", stream_index, len(tensor))
                save_scratch(tensor.clone(), reservoir[key].path)
                sample_count += len(tensor)
                while sample_count - reservoir[largest_key := max(reservoir)].sample_count >= (max_samples or 0):
                    evicted = reservoir.pop(largest_key)
                    sample_count -= evicted.sample_count
                    evicted.path.unlink()
        if not reservoir:
            raise ValueError("batches is empty: calibration needs at least one batch (is it an exhausted iterator?)")
        # In the order of the keys, every prefix is also a uniform sample.
        self.batches = [reservoir[key] for key in sorted(reservoir)]

    def record_batch(self, batch: Batch) -> None:
        """Record the model's tape on `batch`, set `batch.tape_index`, and save the tape's initial values."""
        tape, initial_values = self._record_checked(batch.load_input(), batch.stream_index)
        if tape not in self.tapes:
            self.tapes.append(tape)
        batch.tape_index = self.tapes.index(tape)
        save_scratch(initial_values, batch.initial_values_path)

    def _record_checked(self, inputs: Tensor, stream_index: int) -> tuple[Tape, SlotValues]:
        with report_batch_errors("the model", stream_index, inputs):
            tape, initial_values, outputs = record_tape(self._model, inputs)
        if any(output.isnan().any() or output.isposinf().any() for output in outputs):
            raise ValueError(f"the model returns NaN or infinity for batch {stream_index}")
        return tape, initial_values

    def select_planning_batches(self) -> list[Batch]:
        """Return the batches on which the weight budget is planned. A model with smaller activations gets more."""
        first = self.batches[0]
        entry_count = sum(self.tapes[first.tape_index].activation_sizes)
        remaining = max(_MIN_PLANNING_SAMPLES, _MAX_PLANNING_ENTRIES * first.sample_count // entry_count)
        selected = []
        for batch in self.batches:
            if remaining <= 0:
                break
            selected.append(batch)
            remaining -= batch.sample_count
        return selected


class ShuffledBatches:
    """The samples of `batches`, reshuffled in every iteration: batch statistics need a mixture of the classes."""

    def __init__(self, batches: list[Batch]) -> None:
        self._batches = batches
        self._generator = torch.Generator().manual_seed(0)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        for indices in torch.randperm(len(self), generator=self._generator).split(_BATCHES_PER_SHUFFLE):
            tensors_by_shape: dict[torch.Size, list[Tensor]] = {}
            for tensor in (self._batches[index].load_input() for index in indices):
                tensors_by_shape.setdefault(tensor.shape[1:], []).append(tensor)
            for tensors in tensors_by_shape.values():
                samples = torch.cat(tensors)
                yield from samples[torch.randperm(len(samples), generator=self._generator)].tensor_split(len(tensors))
