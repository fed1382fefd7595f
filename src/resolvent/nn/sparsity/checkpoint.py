"""A directory with the plan and each finished layer, from which an interrupted sparsification resumes."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from resolvent.nn.sparsity.report import LayerReport
from resolvent.nn.sparsity.tracing.layers import Layer
from resolvent.nn.sparsity.tracing.tape import NamedTensors
from resolvent.nn.tensor_files import TensorFormat, read_tensors, report_corruption

_FORMAT = TensorFormat("resolvent.sparsify.checkpoint", 1)


class Plan(NamedTuple):
    """The allocation of the budget. Each field has one entry per layer."""

    unit_importances: list[Tensor]
    nonzero_counts: list[int]
    etas: list[float] | None
    """None if the target is a sparsity."""


class CheckpointDirectory:
    """The checkpoint files in `directory`. If that is None, nothing is written and nothing is restored."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self._directory = None if directory is None else Path(directory)
        self._run_identity: dict[str, str] = {}
        if self._directory and (self._directory.is_file() or not self._directory.absolute().parent.is_dir()):
            raise ValueError(f"the checkpoint {self._directory} must be a directory, or a new name in an existing one")

    def require_match(self, **run_identity: object) -> None:
        """Add these values to the identity of the run, and reject a checkpoint that was written with other values."""
        self._run_identity |= {name: str(value) for name, value in run_identity.items()}
        self._read_file("plan")

    def _read_file(self, stem: str) -> tuple[list[Tensor], Any] | None:
        """Return the tensors and the JSON record of a file, or None if it does not exist."""
        if not self._directory or not (path := self._directory / f"{stem}.safetensors").exists():
            return None
        tensors, metadata = read_tensors(path)
        if not _FORMAT.matches_metadata(path, metadata):
            raise ValueError(f"{path} is not part of a checkpoint; choose another directory")
        for name, value in self._run_identity.items():
            if metadata.get(name, value) != value:
                raise ValueError(
                    f"the checkpoint {self._directory} differs in `{name}` from this run; "
                    "delete it or choose another directory"
                )
        with report_corruption(path):
            return [tensors[str(index)] for index in range(len(tensors))], json.loads(metadata["figures"])

    def _write_file(self, stem: str, tensors: list[Tensor], record: object) -> None:
        if self._directory:
            self._directory.mkdir(exist_ok=True)
            named_tensors = {str(index): tensor for index, tensor in enumerate(tensors)}
            metadata = {"figures": json.dumps(record), **self._run_identity}
            _FORMAT.write_file(self._directory / f"{stem}.safetensors", named_tensors, metadata)

    def load_plan(self) -> Plan | None:
        if not (content := self._read_file("plan")):
            return None
        unit_importances, (nonzero_counts, etas) = content
        return Plan(unit_importances, nonzero_counts, etas)

    def save_plan(self, plan: Plan) -> None:
        self._write_file("plan", plan.unit_importances, [plan.nonzero_counts, plan.etas])

    def restore_layer(self, index: int, layer: Layer, tensors: NamedTensors) -> LayerReport | None:
        """Copy the stored layer `index` into `tensors` and return its report, or return None if it is not stored."""
        if not (content := self._read_file(f"layer{index}")):
            return None
        stored_tensors, report_fields = content
        for view, tensor in zip(layer.owned_views, stored_tensors, strict=True):
            view.get_tensor(tensors).copy_(tensor)
        return LayerReport(**report_fields)

    def save_layer(self, index: int, layer: Layer, tensors: NamedTensors, report: LayerReport) -> None:
        self._write_file(f"layer{index}", [view.get_tensor(tensors) for view in layer.owned_views], asdict(report))

    def remove_files(self, layer_count: int) -> None:
        """Delete the files of this run, and the directory if it is then empty."""
        if self._directory:
            for stem in "plan", *(f"layer{index}" for index in range(layer_count)):
                (self._directory / f"{stem}.safetensors").unlink(missing_ok=True)
            if not any(self._directory.iterdir()):
                self._directory.rmdir()
