"""The stages of `sparsify`: calibration, planning of the budget, the layer solves, and distillation."""

import hashlib
import math
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from resolvent.backend.dask_executor import Client, Job, count_worker_threads, iterate_results, list_workers, run_jobs
from resolvent.backend.progress import track_progress
from resolvent.backend.validation import as_positive
from resolvent.nn.sparsity.budget import (
    allocate_tolerances,
    allocate_weight_budget,
    fill_zero_sensitivities,
    measure_curve,
)
from resolvent.nn.sparsity.checkpoint import CheckpointDirectory, Plan
from resolvent.nn.sparsity.data.calibration import Calibration, ShuffledBatches, add_to_digest
from resolvent.nn.sparsity.finetuning import finetune, require_trainable_parameters
from resolvent.nn.sparsity.recipe import Recipe, SparsityTarget, as_recipe
from resolvent.nn.sparsity.report import LayerReport, SparsityReport
from resolvent.nn.sparsity.sensitivity import PROBE_COUNT, measure_sensitivities
from resolvent.nn.sparsity.solvers.layer_solver import LayerFit, fit_layer
from resolvent.nn.sparsity.tracing.batch_norm_folding import store_folded_layer
from resolvent.nn.sparsity.tracing.copying import copy_model
from resolvent.nn.sparsity.tracing.layers import Layer
from resolvent.nn.sparsity.tracing.layerwise_forward import LayerwiseForward
from resolvent.nn.sparsity.tracing.selection import LayerSelection
from resolvent.nn.sparsity.tracing.tape import get_float_outputs, get_named_tensors

_PLANNING_ROWS = 2**12


@dataclass(frozen=True)
class SparsifyConfig:
    """The options of `sparsify`, which documents them."""

    method: str | Recipe
    skip: str | Sequence[str]
    samples: int | None
    distill: int
    checkpoint: str | os.PathLike[str] | None
    client: Client
    progress: bool

    def __post_init__(self) -> None:
        as_positive(operator.index(self.distill), "distill", or_zero=True)
        # This call validates the client.
        count_worker_threads(self.client)
        if self.samples is not None:
            as_positive(operator.index(self.samples), "samples")


@contextmanager
def _limit_torch_threads(client: Client) -> Iterator[None]:
    """Halve PyTorch's thread count if `client` has several local workers, which its spinning threads would starve."""
    thread_count = torch.get_num_threads()
    if not client or sum("//127." in worker["address"] for worker in list_workers(client)) < 2:
        yield
        return
    torch.set_num_threads(max(thread_count // 2, 1))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class Sparsifier:
    """One sparsification of `model`, with its activations in `scratch_directory`."""

    def __init__(
        self, model: nn.Module, target: SparsityTarget, config: SparsifyConfig, scratch_directory: Path
    ) -> None:
        self._target = target
        self._config = config
        self._recipe = as_recipe(config.method)
        skip = [config.skip] if isinstance(config.skip, str) else list(config.skip)
        self._selection = LayerSelection(model, skip)
        if config.distill:
            require_trainable_parameters(model)
        # Even a forward pass may modify a model, so only copies are called.
        self._dense = copy_model(model).eval()
        self._sparse = copy_model(model)
        self._dense_tensors = get_named_tensors(self._dense)
        self._sparse_tensors = get_named_tensors(self._sparse)
        self._calibration = Calibration(self._dense, scratch_directory)
        self._checkpoint = CheckpointDirectory(config.checkpoint)
        digest = hashlib.sha256()
        for tensor in self._dense_tensors.values():
            add_to_digest(digest, tensor)
        options = {**target._asdict(), **asdict(self._recipe), "skip": skip, "samples": config.samples}
        self._checkpoint.require_match(weights=digest.hexdigest(), **options)

    def run_stages(self, stream: Iterable[Any]) -> tuple[nn.Module, SparsityReport]:
        """Return the sparse model and its report, for the calibration batches in `stream`."""
        layers = self._calibrate_model(stream)
        plan = self._checkpoint.load_plan()
        if plan is None:
            plan = self._create_plan(layers)
            self._checkpoint.save_plan(plan)
        reports = self._solve_layers(layers, plan)
        sparse = self._sparse
        output_error = self._measure_output_error(sparse)
        if self._config.distill and output_error:
            sparse, output_error = self._run_distillation(output_error)
        return sparse, SparsityReport(tuple(reports), self._calibration.sample_count, output_error)

    def _calibrate_model(self, stream: Iterable[Any]) -> list[Layer]:
        """Sample `stream`, record the dense model on every retained batch, and return the layers to sparsify."""
        calibration = self._calibration
        stream = track_progress(stream, "Reading", self._config.progress)
        calibration.read_stream(stream, self._config.samples, self._selection.select_layers)
        self._checkpoint.require_match(data=calibration.digest.hexdigest())
        for batch in track_progress(calibration.batches, "Recording", self._config.progress):
            calibration.record_batch(batch)
        layers = self._selection.select_layers(calibration.tapes)
        self._selection.warn_about_unused_modules(layers)
        self._checkpoint.require_match(layers=[(layer.name, *layer.activation) for layer in layers])
        return layers

    def _create_plan(self, layers: list[Layer]) -> Plan:
        batches = self._calibration.select_planning_batches()
        sensitivities = measure_sensitivities(self._calibration, batches[:PROBE_COUNT], layers, self._dense_tensors)
        forward = LayerwiseForward(self._calibration, batches, layers, [self._dense_tensors])
        jobs = (
            partial(measure_curve, forward.build_problem(index, _PLANNING_ROWS), sensitivity)
            for index, sensitivity in track_progress(list(enumerate(sensitivities)), "Planning", self._config.progress)
        )
        with _limit_torch_threads(self._config.client):
            curves = fill_zero_sensitivities(run_jobs(self._config.client, jobs))
        importances = [sensitivity.unit_importance for sensitivity in sensitivities]
        if self._target.eta:
            return Plan(importances, *allocate_tolerances(curves, self._target.eta))
        total_nonzeros = self._target.count_nonzeros(sum(layer.size for layer in layers))
        return Plan(importances, allocate_weight_budget(curves, total_nonzeros), None)

    def _solve_layers(self, layers: list[Layer], plan: Plan) -> list[LayerReport]:
        """Solve the layers on the client's workers, or locally if each one depends on the earlier ones."""
        recipe = self._recipe
        client = None if recipe.sequential else self._config.client
        weight_sets = [self._dense_tensors, self._sparse_tensors] if recipe.sequential else [self._dense_tensors]
        forward = LayerwiseForward(self._calibration, self._calibration.batches, layers, weight_sets)
        reports: dict[int, LayerReport] = {}
        submitted_indices: list[int] = []

        def generate_jobs() -> Iterator[Job]:
            for index, layer in track_progress(list(enumerate(layers)), "Sparsifying", self._config.progress):
                if report := self._checkpoint.restore_layer(index, layer, self._sparse_tensors):
                    reports[index] = report
                    continue
                # Without a client all earlier layers have finished, so this layer can use their unused budget.
                unused_budget = 0 if client else sum(plan.nonzero_counts[i] - reports[i].nonzeros for i in reports)
                submitted_indices.append(index)
                yield partial(
                    fit_layer,
                    forward.build_problem(index, recipe.rows),
                    recipe,
                    plan.unit_importances[index],
                    plan.nonzero_counts[index],
                    plan.etas[index] if plan.etas else None,
                    unused_budget,
                )

        try:
            with _limit_torch_threads(client):
                for job_index, fit in iterate_results(client, generate_jobs()):
                    index = submitted_indices[job_index]
                    layer = layers[index]
                    store_folded_layer(layer, self._sparse_tensors, fit.weight, fit.bias, fit.mean, fit.variance)
                    reports[index] = self._create_report(layer, fit, forward.count_rows_per_sample(layer))
                    self._checkpoint.save_layer(index, layer, self._sparse_tensors, reports[index])
        except KeyboardInterrupt as interruption:
            if directory := self._config.checkpoint:
                interruption.add_note(
                    f"{len(reports)} of {len(layers)} layers are saved in {directory}; the same call resumes."
                )
            raise
        return [reports[index] for index in range(len(layers))]

    def _create_report(self, layer: Layer, fit: LayerFit, rows_per_sample: float) -> LayerReport:
        dense_nonzeros = int(layer.weight.get_tensor(self._dense_tensors).count_nonzero())
        sparse_nonzeros = int(layer.weight.get_tensor(self._sparse_tensors).count_nonzero())
        return LayerReport(
            name=layer.name,
            activation=layer.activation.name,
            weights=layer.size,
            nonzeros=sparse_nonzeros,
            eta=fit.solution.eta,
            violation=fit.solution.violation,
            output_error=fit.output_error,
            flops_before=round(2 * rows_per_sample * dense_nonzeros),
            flops_after=round(2 * rows_per_sample * sparse_nonzeros),
            converged=fit.solution.converged,
        )

    def _run_distillation(self, output_error: float) -> tuple[nn.Module, float]:
        """Return the distilled model and its error, or the undistilled ones if `output_error` does not decrease."""
        distilled = finetune(
            self._sparse,
            ShuffledBatches(self._calibration.batches),
            epochs=self._config.distill,
            teacher=self._dense,
            # The smaller the error already is, the less a large step can gain.
            learning_rate=0.08 * min(output_error, 0.5),
            progress=self._config.progress,
        )
        if (distilled_error := self._measure_output_error(distilled)) < output_error:
            return distilled, distilled_error
        warnings.warn(
            f"distillation did not reduce the output error ({output_error:.3g} before, {distilled_error:.3g} after), "
            "so it was undone",
            stacklevel=4,
        )
        return self._sparse, output_error

    def _measure_output_error(self, sparse: nn.Module) -> float:
        """Return the relative output error of `sparse`, by calling both models and so independently of the tapes."""
        sparse = copy_model(sparse).eval()
        squared_error = 0.0
        squared_norm = 0.0
        for batch in self._calibration.select_planning_batches():
            dense_outputs = get_float_outputs(self._dense(batch.load_input()))
            sparse_outputs = get_float_outputs(sparse(batch.load_input()))
            for expected, actual in zip(dense_outputs, sparse_outputs):
                # The shapes can differ if the model filters its results by their values.
                if expected.shape == actual.shape:
                    is_finite = expected.isfinite()
                    expected, actual = (output.double()[is_finite] for output in (expected, actual))
                    squared_error += float((actual - expected).square().sum())
                    squared_norm += float(expected.square().sum())
        if not math.isfinite(squared_error):
            raise ValueError("the sparse model returns NaN or infinity; try a lower sparsity, or single precision")
        return math.sqrt(squared_error / (squared_norm or 1.0))
