"""The job of `resolvent sparsify`: read a model and calibration data, and write the sparse weights."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch

from resolvent.backend.cuda.devices import to_device
from resolvent.backend.dask_executor import Client
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.result import ConvergenceWarning
from resolvent.io.atomic import require_writable, write_atomically
from resolvent.nn.sparsity.checkpoint import CheckpointDirectory
from resolvent.nn.sparsity.data.calibration import DEFAULT_MAX_SAMPLES
from resolvent.nn.sparsity.data.model_loading import load_model
from resolvent.nn.sparsity.data.preprocessing import Preprocessing
from resolvent.nn.sparsity.data.sources import open_batches
from resolvent.nn.sparsity.network import sparsify_with_report
from resolvent.nn.sparsity.report import SparsityReport
from resolvent.nn.sparsity.storage import encode_sparse
from resolvent.nn.sparsity.timing import measure_latency
from resolvent.nn.tensor_files import encode_tensors


@dataclass(frozen=True)
class SparsifyPaths:
    """The inputs `data` and `weights`, and the outputs: dense state dict, compact export and JSON report."""

    data: Path
    weights: Path | None
    output: Path
    export: Path | None
    report: Path | None

    def require_writable(self) -> None:
        for path in self.output, self.export:
            if path and path.suffix.lower() != ".safetensors":
                raise ValueError(f"{path}: weights are written as safetensors, so the suffix must be .safetensors")
        outputs = [path for path in (self.output, self.export, self.report) if path]
        require_writable(outputs, [path for path in (self.data, self.weights) if path])


@dataclass(frozen=True)
class SparsifyJobResult:
    """The report, the file sizes, and each model's median latency for one batch. The field names are JSON keys."""

    report: SparsityReport
    dense_bytes: int
    export_bytes: int
    dense_seconds: float
    sparse_seconds: float
    batch_size: int
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "report"} | self.report.as_dict()

    def __str__(self) -> str:
        return (
            f"{self.report}\n"
            f"Size: {self.dense_bytes:,} bytes as plain weights, {self.export_bytes:,} without the zeros (--export).\n"
            f"Latency of {self.batch_size} samples: {1e3 * self.dense_seconds:.3g} ms before, "
            f"{1e3 * self.sparse_seconds:.3g} ms after. PyTorch's dense kernels do not skip zeros."
        )


def sparsify_files(
    model_name: str,
    paths: SparsifyPaths,
    sparsity: float | None,
    *,
    key: str | None,
    preprocessing_options: dict[str, tuple],
    batch_size: int,
    device: str,
    eta: float | None,
    method: str,
    skip: Sequence[str],
    samples: int | None,
    distill: int,
    client: Client,
    progress: bool,
) -> SparsifyJobResult:
    """Sparsify the model `model_name` on `paths.data`, and write all outputs atomically.

    `key` selects the array of an .npz file, and `preprocessing_options` overrides fields of `Preprocessing`. The
    arguments from `eta` on are those of `rv.nn.sparsify`. Finished layers are stored in the directory
    `paths.output` + ".checkpoint" until the outputs are written.
    """
    paths.require_writable()
    max_samples = DEFAULT_MAX_SAMPLES if samples is None else samples
    as_positive(max_samples, "--samples")
    as_positive(batch_size, "--batch-size")
    model = load_model(model_name, paths.weights).to(to_device(torch.zeros(1), device).device)
    checkpoint_directory = paths.output.with_name(paths.output.name + ".checkpoint")
    preprocess = Preprocessing.from_model(model, **preprocessing_options)
    with (
        open_batches(paths.data, key, preprocess, bool(preprocessing_options), max_samples, batch_size) as batches,
        warnings.catch_warnings(record=True) as caught_warnings,
    ):
        warnings.simplefilter("always", ConvergenceWarning)
        sparse, report = sparsify_with_report(
            model,
            batches,
            sparsity,
            eta=eta,
            method=method,
            skip=skip,
            samples=samples,
            distill=distill,
            checkpoint=checkpoint_directory,
            client=client,
            progress=progress,
        )
        timing_batch = next(iter(batches))
    dense_content = encode_tensors(sparse.state_dict())
    export_content = encode_sparse(sparse.state_dict())
    dense_seconds, sparse_seconds = measure_latency([model, sparse], timing_batch)
    notes = [str(warning.message) for warning in caught_warnings]
    result = SparsifyJobResult(
        report, len(dense_content), len(export_content), dense_seconds, sparse_seconds, len(timing_batch), notes
    )
    contents = {
        paths.output: dense_content,
        paths.export: export_content,
        paths.report: json.dumps(result.as_dict()).encode(),
    }
    write_atomically({path: methodcaller("write", content) for path, content in contents.items() if path})
    CheckpointDirectory(checkpoint_directory).remove_files(len(report.layers))
    return result
