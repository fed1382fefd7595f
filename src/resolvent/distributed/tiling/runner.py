"""Execution of a tiled run: planning, solving the tiles, and blending them into the output."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resolvent.backend.arrays import Window, to_numpy
from resolvent.backend.cuda.devices import to_device
from resolvent.backend.dask_executor import Client, Job, count_worker_threads, iterate_results, run_jobs
from resolvent.backend.progress import track_progress
from resolvent.distributed.tiling.checkpoint import CheckpointMismatchError, TileCheckpoint, TileMetrics
from resolvent.distributed.tiling.ct_slabs import SlabProblem
from resolvent.distributed.tiling.grid import Grid, TiledAxis, TileIndex
from resolvent.distributed.tiling.plan import Sizes, TilingConfig, TilingPlan
from resolvent.distributed.tiling.result import TiledResult, build_tiled_result
from resolvent.distributed.tiling.tile_task import TileTask
from resolvent.distributed.tiling.tiled_problem import TiledProblem
from resolvent.imaging.spec import TaskSpec
from resolvent.io.images.chunked_input import Volume
from resolvent.io.images.chunked_output import ChunkWriter, open_chunked_output, require_volume_writable
from resolvent.io.images.dtype_conversion import convert_for_storage, round_to_dtype
from resolvent.io.images.formats import ZARR, open_image
from resolvent.io.images.image import Image, require_within_limit

_PROBLEM_TYPES: dict[str | None, type[TiledProblem]] = {"tiles": TiledProblem, "slabs": SlabProblem}
# A tile that is solved again, possibly on another machine, may differ by this fraction of its variation.
_REPRODUCTION_TOLERANCE = 1e-3


class _TileSolution(NamedTuple):
    x: np.ndarray | None
    """The stored window of the solution; None if the worker has already written it to the checkpoint."""
    metrics: TileMetrics
    parameters: dict[str, Any]
    """The weight, noise level and centre of rotation that the task used."""


def _solve_tile(task: TileTask, stored_window: Window, fill_value: complex, device: str | None) -> _TileSolution:
    spec = task.load_spec()
    y = spec.y
    if np.isnan(y.flat[0]) and np.isnan(y).all():
        x = np.full([part.stop - part.start for part in stored_window], fill_value, y.dtype)
        return _TileSolution(x, TileMetrics(fill_value.real, fill_value.real), {})
    result = task.solve(replace(spec, y=to_device(y, device)))
    if result.interrupted:
        raise KeyboardInterrupt
    x = np.ascontiguousarray(to_numpy(result.x)[stored_window])
    metrics = TileMetrics(
        lowest=x.real.min(),
        highest=x.real.max(),
        converged=result.converged,
        iterations=result.iterations,
        residual=result.residual,
        method=result.method,
        kind=result.guarantee.kind,
        basis=result.guarantee.basis,
        outcome=result.outcome,
        cautions=result.cautions,
    )
    parameters = {name: getattr(result, name) for name in ("weight", "noise", "center") if hasattr(result, name)}
    return _TileSolution(x, metrics, parameters)


def _solve_and_store_tile(solve: Job, checkpoint: TileCheckpoint, index: TileIndex) -> _TileSolution:
    solution = solve()
    checkpoint.write_tile(index, solution.x, solution.metrics)
    return solution._replace(x=None)


def _blend_tile(
    checkpoint: TileCheckpoint, grid: Grid, index: TileIndex, dtype: np.dtype, writer: ChunkWriter | None
) -> tuple[np.ndarray | None, float]:
    """Return the blended core of a tile, or None after writing it if `writer` is passed; and its seam."""
    block, seam = checkpoint.blend_tile(grid, index)
    block = round_to_dtype(block, dtype)
    if writer is None:
        return block, seam
    writer.write(grid.get_core_window(index), block)
    return None, seam


@dataclass(frozen=True)
class TileRunner:
    """Solves a task in tiles. The fields are the options of `tiled` that do not belong to the task."""

    output: Path | None
    checkpoint: Path | None
    client: Client
    tile: Sizes
    overlap: Sizes
    device: str | None
    progress: bool

    def solve(self, spec: TaskSpec, output_template: Image) -> TiledResult:
        """Solve `spec`. An output file gets the metadata of `output_template`, and its dtype if the solution fits."""
        problem = _PROBLEM_TYPES[spec.partition](spec)
        if self.output:
            require_volume_writable(self.output, [volume.path for volume in problem.on_disk_inputs])
        else:
            require_within_limit(problem.base_grid.output_shape, "in memory, x would have")
        # If the workers read the input from disk, they share a file system with this process and can write too.
        writing_client = self.client if isinstance(problem.y, Volume) and self.output else None

        with ExitStack() as stack:
            persistent_directory = self._get_checkpoint_directory()
            directory = persistent_directory or stack.enter_context(tempfile.TemporaryDirectory(prefix="resolvent-"))
            checkpoint = TileCheckpoint(Path(directory).absolute())
            plan = TilingConfig(self.client, self.tile, self.overlap, self.device).create_plan(problem, checkpoint)
            grid = plan.grid
            try:
                metrics = self._solve_tiles(problem, plan, checkpoint, workers_write=writing_client is not None)
                dtype, cautions = self._select_output_dtype(problem, metrics, output_template)
                x, seam = self._blend_tiles(grid, checkpoint, dtype, output_template, writing_client)
            except BaseException as error:
                finished_count = sum(checkpoint.read_metrics(index) is not None for index in grid.list_indices())
                if not finished_count:
                    checkpoint.remove_files()
                elif persistent_directory and not isinstance(error, CheckpointMismatchError):
                    error.add_note(
                        f"{finished_count} of {grid.tile_count} tiles are kept in {persistent_directory}; "
                        "repeat the call to resume."
                    )
                raise
            if self.checkpoint is None:
                checkpoint.remove_files()

        options = {**problem.options, **plan.shared_options}
        result = build_tiled_result(x, grid, plan.header, options, metrics, seam, problem.is_separable(grid))
        if grid.tile_count < count_worker_threads(self.client):
            cautions.append(f"There were fewer tiles ({grid.tile_count}) than workers; a smaller tile size makes more.")
        return replace(result, cautions=(*result.cautions, *cautions))

    def _get_checkpoint_directory(self) -> Path | None:
        """Return the directory that outlasts an interrupted run: the user's, or else one next to the output."""
        if self.output is None:
            return self.checkpoint
        directory = self.checkpoint or self.output.with_name(self.output.name + ".checkpoint")
        if directory.resolve().is_relative_to(self.output.resolve()):
            raise ValueError(f"the checkpoint {directory} cannot be the output, or inside it")
        return directory

    def _run_tile_jobs(
        self, client: Client, jobs: Iterator[Job], indices: list[TileIndex], title: str
    ) -> Iterator[tuple[TileIndex, Any]]:
        """Run one job per index, and yield each index with its job's result in order of completion."""
        for job_number, result in track_progress(iterate_results(client, jobs), title, self.progress, len(indices)):
            yield indices[job_number], result

    def _create_solve_job(self, problem: TiledProblem, plan: TilingPlan, index: TileIndex) -> Job:
        segments, stored_window = zip(*map(TiledAxis.get_problem_segments, plan.grid.axes, index))
        task = problem.create_tile_task(segments, plan.shared_options)
        return partial(_solve_tile, task, stored_window, plan.fill_value, self.device)

    def _solve_tiles(
        self, problem: TiledProblem, plan: TilingPlan, checkpoint: TileCheckpoint, workers_write: bool
    ) -> list[TileMetrics]:
        """Solve and store each tile that `checkpoint` does not hold converged, and return the metrics of all tiles."""
        indices = plan.grid.list_indices()
        finished = {index: tile for index in indices if (tile := checkpoint.read_metrics(index)) and tile.converged}
        remaining = [index for index in indices if index not in finished]
        if finished:
            note = f"Resumed with {len(finished)} finished tiles from {checkpoint.directory}."
            plan.header["notes"] = [*plan.header["notes"], note]
            if not problem.has_builtin_prior and plan.header.get("denoiser") is None:
                self._verify_prior(problem, plan, checkpoint, finished)

        def create_job(index: TileIndex) -> Job:
            solve = self._create_solve_job(problem, plan, index)
            return partial(_solve_and_store_tile, solve, checkpoint, index) if workers_write else solve

        for index, solution in self._run_tile_jobs(self.client, map(create_job, remaining), remaining, "Solving tiles"):
            finished[index] = solution.metrics
            if solution.x is not None:
                checkpoint.write_tile(index, solution.x, solution.metrics)
            if plan.grid.tile_count == 1:
                # A single tile selects its own parameters, which are stored for the result of a resumed run.
                plan.shared_options = plan.header["agreed"] = solution.parameters
                checkpoint.write_plan(plan.header)
        return list(finished.values())

    def _verify_prior(
        self,
        problem: TiledProblem,
        plan: TilingPlan,
        checkpoint: TileCheckpoint,
        finished: dict[TileIndex, TileMetrics],
    ) -> None:
        """Verify a prior that has no checksum, by solving again the finished tile with the largest range of values."""
        index = max(finished, key=lambda index: finished[index].highest - finished[index].lowest)
        (solution,) = run_jobs(self.client, [self._create_solve_job(problem, plan, index)])
        stored = checkpoint.open_tile(index)
        if np.linalg.norm(solution.x - stored) > _REPRODUCTION_TOLERANCE * np.linalg.norm(stored - stored.mean()):
            raise CheckpointMismatchError.from_difference(checkpoint.directory, "prior")

    def _select_output_dtype(
        self, problem: TiledProblem, metrics: list[TileMetrics], output_template: Image
    ) -> tuple[np.dtype, list[str]]:
        """Return the dtype of the output, which depends on the solution's range, and notes on the conversion."""
        if not self.output:
            return problem.dtype, []
        extremes = [min(tile.lowest for tile in metrics), max(tile.highest for tile in metrics)]
        file_format = replace(ZARR, name="An output in tiles")
        converted, notes = convert_for_storage(np.array(extremes, problem.dtype), output_template, file_format)
        return converted.data.dtype, notes

    def _blend_tiles(
        self, grid: Grid, checkpoint: TileCheckpoint, dtype: np.dtype, output_template: Image, writing_client: Client
    ) -> tuple[Any, float]:
        """Blend all tiles into the output, and return it with the largest seam."""
        indices = grid.list_indices()
        max_seam = 0.0
        with ExitStack() as stack:
            if self.output:
                chunks = tuple(part.stop for part in grid.get_core_window(indices[0]))
                writer = stack.enter_context(
                    open_chunked_output(self.output, grid.output_shape, dtype, chunks, output_template)
                )
            else:
                x = np.empty(grid.output_shape, dtype)
                writer = ChunkWriter(x.__setitem__)
            job_writer, client = (writer, writing_client) if writer.supports_parallel_writes else (None, None)
            jobs = (partial(_blend_tile, checkpoint, grid, index, dtype, job_writer) for index in indices)
            for index, (block, seam) in self._run_tile_jobs(client, jobs, indices, "Blending"):
                max_seam = max(max_seam, seam)
                if block is not None:
                    writer.write(grid.get_core_window(index), block)
        return open_image(self.output).data if self.output else x, max_seam
