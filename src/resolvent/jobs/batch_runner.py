"""Running an imaging job on a command's inputs: output checks, scheduling and the isolation of failures."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from resolvent.backend.cpu.thread_pool import THREAD_COUNT
from resolvent.backend.dask_executor import Client, iterate_completed
from resolvent.io.atomic import get_file_identity, require_writable, write_atomically
from resolvent.io.batch import BatchItem, plan_batch_items
from resolvent.io.images.chunked_input import is_zarr
from resolvent.io.images.chunked_output import require_volume_writable
from resolvent.io.images.formats import split_member
from resolvent.jobs.errors import is_input_error
from resolvent.jobs.imaging_job import ImagingJob, JobResult, PendingOutput, create_report_writers
from resolvent.jobs.process_pool import prefetch_map

_PATH_OPTIONS = "psf", "known", "missing", "angles", "flat", "dark", "mask", "coils", "noise_scan"
# A solve that takes longer than this already uses all cores, so it gains nothing from more processes.
_MAX_PREFETCH_JOB_SECONDS = 0.5
# One process is started per this much remaining work. Starting it takes about half as long.
_MIN_SECONDS_PER_PROCESS = 1.5
# The duration of a job is estimated from at least, and at most, this many recent jobs.
_MIN_TIMED_JOBS = 3
_MAX_TIMED_JOBS = 9


@dataclass(frozen=True)
class JobFailure:
    """An input of a batch that was rejected."""

    source: str
    error: Exception


@dataclass
class _OutputRegistry:
    """The output paths in use, so that no job overwrites an input or the output of another job."""

    inputs: dict[object, Path]
    """The input paths by file identity, so that each output is checked in constant time."""
    report: Path | None
    reserved: set[Path] = field(default_factory=set)

    def reserve_outputs(self, item: BatchItem, checkpoint: Path | None) -> None:
        """Reserve the outputs of `item`, or raise ValueError if they cannot be written safely."""
        outputs = item.outputs
        resolved_outputs = set(map(Path.resolve, outputs))
        if conflicts := self.reserved & resolved_outputs:
            raise ValueError(f"{min(conflicts)} is already the output of another input")
        reports = [self.report] if self.report else []
        if checkpoint and get_file_identity(checkpoint) in map(get_file_identity, [item.output, *reports]):
            raise ValueError(f"{checkpoint} cannot be both the checkpoint and an output")
        # The directory of a series may not exist yet. It then contains nothing that could be overwritten.
        paths = [path for path in outputs if len(outputs) == 1 or path.parent.exists()]
        if is_zarr(item.output):
            require_volume_writable(paths.pop(), list(self.inputs.values()))
        paths += reports
        require_writable(paths, [self.inputs[key] for key in map(get_file_identity, paths) if key in self.inputs])
        self.reserved |= resolved_outputs

    def release_outputs(self, item: BatchItem) -> None:
        self.reserved.difference_update(map(Path.resolve, item.outputs))


def _get_checkpoint_path(item: BatchItem, checkpoint_directory: Path | None) -> Path | None:
    return checkpoint_directory and checkpoint_directory.absolute() / f"{item.output.name}.checkpoint"


def _call_or_return_failure[T](source: str, function: Callable[[], T]) -> T | JobFailure:
    """Return `function()`, or a `JobFailure` for invalid input. A bug or a lost cluster stops the batch."""
    try:
        return function()
    except ConnectionError:
        raise
    except Exception as error:
        if is_input_error(error):
            return JobFailure(source, error)
        error.add_note(f"The batch stopped at {source}.")
        raise


def _get_path_options(options: dict[str, Any]) -> dict[str, Path]:
    """Return the options whose values may be paths of input files."""
    names = list(_PATH_OPTIONS)
    if options.get("prior", "").lower().endswith(".safetensors"):
        names.append("prior")
    return {name: Path(options[name]) for name in names if name in options}


def _adapt_for_workers(job: ImagingJob) -> ImagingJob:
    """Make paths absolute and disable the progress bar: a worker has another working directory and no terminal."""
    paths = _get_path_options(job.options)
    absolute_paths = {name: str(path.absolute()) for name, path in paths.items() if split_member(path)[0].exists()}
    return replace(job, options=job.options | absolute_paths | {"progress": False})


def _select_process_count(durations: Sequence[float], remaining_count: int) -> int:
    """Return the number of processes that the remaining jobs justify, from the `durations` of recent jobs."""
    if len(durations) < _MIN_TIMED_JOBS:
        return 0
    # The median ignores the first job, which also loads the kernels.
    typical_seconds = statistics.median(durations)
    if typical_seconds > _MAX_PREFETCH_JOB_SECONDS:
        return 0
    return min(THREAD_COUNT, int(typical_seconds * remaining_count / _MIN_SECONDS_PER_PROCESS))


def _run_in_order(
    job: ImagingJob,
    items: list[BatchItem],
    registry: _OutputRegistry,
    checkpoint_directory: Path | None,
    client: Client,
) -> Iterator[tuple[int, JobResult | JobFailure]]:
    """Yield (index, outcome) in input order.

    A small problem uses only one core, so if many remain, other processes solve them in advance. This process writes
    all outputs, and solves any item for which it receives no result.
    """

    def run_item(item: BatchItem, pending_output: PendingOutput | None) -> JobResult:
        checkpoint = _get_checkpoint_path(item, checkpoint_directory)
        registry.reserve_outputs(item, checkpoint)
        try:
            return pending_output.write_files(item) if pending_output else job.run_item(item, checkpoint, client)
        except Exception:
            registry.release_outputs(item)
            raise

    can_prefetch = not (client or checkpoint_directory or job.device or job.has_tiling_options)
    prefetched = None
    durations = deque[float](maxlen=_MAX_TIMED_JOBS)
    with ExitStack() as stack:
        for index, item in enumerate(items):
            if can_prefetch and prefetched is None:
                process_count = _select_process_count(durations, len(items) - index)
                if process_count > 1:
                    solve = replace(job, options=job.options | {"progress": False}).solve_if_small
                    prefetched = stack.enter_context(closing(prefetch_map(solve, items[index:], process_count)))
            start_time = time.perf_counter()
            pending_output = None if prefetched is None else next(prefetched)
            outcome = _call_or_return_failure(item.name, partial(run_item, item, pending_output))
            durations.append(time.perf_counter() - start_time)
            yield index, outcome


def _run_on_workers(
    job: ImagingJob,
    items: list[BatchItem],
    registry: _OutputRegistry,
    checkpoint_directory: Path | None,
    client: Client,
) -> Iterator[tuple[int, JobResult | JobFailure]]:
    """Yield (index, outcome) in order of completion. Each Dask task reads, solves and writes one item."""
    worker_job = _adapt_for_workers(job)
    reserved_indices = set[int]()

    def create_task(index: int, item: BatchItem) -> Callable[[], Any]:
        checkpoint = _get_checkpoint_path(item, checkpoint_directory)
        if failure := _call_or_return_failure(item.name, partial(registry.reserve_outputs, item, checkpoint)):
            return partial(JobFailure, item.name, failure.error)
        reserved_indices.add(index)
        absolute_item = BatchItem([path.absolute() for path in item.files], item.output.absolute())
        return partial(worker_job.run_item, absolute_item, checkpoint)

    for index, get_result in iterate_completed(client, (create_task(index, item) for index, item in enumerate(items))):
        item = items[index]
        outcome = _call_or_return_failure(item.name, get_result)
        if isinstance(outcome, JobResult):
            # Report the path as the user spelled it, not the absolute one.
            outcome = replace(outcome, output=item.output.with_name(outcome.output.name))
        elif index in reserved_indices:
            registry.release_outputs(item)
        yield index, outcome


def _create_directory(directory: Path) -> None:
    if not directory.parent.is_dir() or directory.is_file():
        raise ValueError(f"cannot create {directory}: it is a file, or the directory {directory.parent} does not exist")
    directory.mkdir(exist_ok=True)


def run_files(
    job: ImagingJob,
    sources: Sequence[Path],
    output: Path,
    *,
    report: Path | None,
    suffix: str | None,
    stack: bool,
    checkpoint: Path | None,
    cluster: AbstractContextManager[Client],
) -> Iterator[JobResult | JobFailure]:
    """Run `job` on `sources`, and yield one outcome per input.

    In a batch, `output` and `checkpoint` are directories, and an invalid input yields a `JobFailure` without stopping
    the others. A single invalid input raises its exception.
    """
    if job.spec_type.partition is None and job.has_tiling_options:
        raise ValueError("k-space cannot be cut into tiles; use --slices to reconstruct a subset of the slices")
    job = replace(job, has_report=bool(report))
    suffix = suffix or (None if job.spec_type.has_image_input else ".tif")
    auxiliary_inputs = [split_member(path)[0] for path in _get_path_options(job.options).values()]
    items, is_batch = plan_batch_items(sources, output, suffix, stack, auxiliary_inputs)
    inputs = [*auxiliary_inputs, *(split_member(file)[0] for item in items for file in item.files)]
    registry = _OutputRegistry({get_file_identity(path): path for path in inputs}, report)
    if not is_batch:
        registry.reserve_outputs(items[0], checkpoint)
        with cluster as client:
            yield job.run_item(items[0], checkpoint, client, report)
        return
    _create_directory(output)
    if checkpoint:
        _create_directory(checkpoint)
    require_writable([report] if report else [], inputs)
    sections: dict[int, Any] = {}
    finished_count = 0
    try:
        with cluster as client:
            uses_workers = client and len(items) > 1 and not job.has_tiling_options
            run_batch = _run_on_workers if uses_workers else _run_in_order
            for index, outcome in run_batch(job, items, registry, checkpoint, client):
                finished_count += 1
                if isinstance(outcome, JobResult):
                    sections[index] = outcome.section
                yield outcome
                if isinstance(outcome, JobResult) and outcome.result.interrupted and finished_count < len(items):
                    raise KeyboardInterrupt
    except KeyboardInterrupt as interruption:
        interruption.add_note(
            f"{finished_count} of {len(items)} inputs are reported above, and their outputs are kept."
        )
        raise
    finally:
        write_atomically(create_report_writers(report, [sections[index] for index in sorted(sections)]))
