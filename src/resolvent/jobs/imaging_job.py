"""One imaging task from its input files to its output file. A job runs in this process or on a worker."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from resolvent.backend.arrays import to_numpy
from resolvent.backend.cuda.devices import to_device
from resolvent.backend.dask_executor import Client
from resolvent.backend.optional_dependencies import import_optional
from resolvent.fixedpoint.loop import suppress_convergence_warning
from resolvent.imaging.registry import SPEC_TYPES_BY_NAME
from resolvent.imaging.spec import TaskSpec
from resolvent.imaging.task import solve_task
from resolvent.io.atomic import find_unused_path, write_atomically
from resolvent.io.batch import BatchItem
from resolvent.io.images.chunked_output import write_zarr
from resolvent.io.images.dicom import create_dicom_writers
from resolvent.io.images.dtype_conversion import convert_for_storage, require_storable
from resolvent.io.images.formats import ZARR, get_format_suffix, is_chunked_format, split_member
from resolvent.io.images.image import Image
from resolvent.jobs.imaging_inputs import (
    PreparedTask,
    prepare_deblur,
    prepare_denoise,
    prepare_inpaint,
    prepare_upscale,
)
from resolvent.jobs.scan_inputs import prepare_ct, prepare_mri

type Writers = dict[Path, Callable[[IO[bytes]], object]]

_PREPARE_FUNCTIONS: dict[str, Callable[..., PreparedTask]] = {
    "denoise": prepare_denoise,
    "deblur": prepare_deblur,
    "inpaint": prepare_inpaint,
    "upscale": prepare_upscale,
    "ct": prepare_ct,
    "mri": prepare_mri,
}
# If input and output are Zarr or HDF5, a problem with more measurements than this is tiled automatically.
_MAX_UNTILED_SAMPLES = 2**27
# A problem up to this size needs so little memory that every core can solve one.
_MAX_PREFETCH_SAMPLES = 2**21
_MAX_PREFETCH_BYTES = 8 * _MAX_PREFETCH_SAMPLES
# The fields of a solver result that reference large arrays.
_ARRAY_FIELDS = {"x", "state", "_fit", "coils"}


@dataclass(frozen=True)
class JobResult:
    """What the command prints about one job."""

    output: Path
    result: Any
    """The solver's result without its arrays, so that it is cheap to send between processes and to retain."""
    seconds: float
    notes: list[str]
    """Assumptions made when reading the input, the solver's warnings, and lossy conversions of the output."""
    section: dict[str, Any] | None = None
    """The job's section of the HTML report."""


@dataclass(frozen=True)
class PendingOutput:
    """A solved job whose output has not been written yet."""

    job_result: JobResult
    image: Image | None
    """The solution in the output's dtype. None if a tiled run has already written it."""

    def write_files(self, item: BatchItem, report: Path | None = None) -> JobResult:
        """Write the output and the report. An interrupted run never overwrites an existing output."""
        job_result = self.job_result
        image = self.image
        if image is None:
            return job_result
        output = item.output
        if job_result.result.interrupted and not job_result.result.converged and output.exists():
            suffix = get_format_suffix(output)
            output = find_unused_path(
                output.with_name(f"{output.name.removesuffix(suffix)}.interrupted{suffix}"), suffix
            )
            note = f"{item.output} is left as it was, because the run was interrupted."
            job_result = replace(job_result, output=output, notes=[*job_result.notes, note])
        writers: Writers = {}
        if item.format is ZARR:
            write_zarr(output, image)
        elif item.is_series:
            output.mkdir(exist_ok=True)
            writers = {output / name: write for name, write in create_dicom_writers(image).items()}
        else:
            writers = {output: lambda file: item.format.write(file, image)}
        write_atomically(writers | create_report_writers(report, [job_result.section]))
        return job_result


@dataclass(frozen=True)
class ImagingJob:
    """The task and options that a command applies to each of its inputs."""

    task: str
    options: dict[str, Any]
    """The keyword arguments of the task's `prepare_*` function."""
    device: str | None = None
    tile: list[int] | None = None
    """The tile size. An empty list selects it automatically."""
    overlap: list[int] | None = None
    has_report: bool = False

    @property
    def spec_type(self) -> type[TaskSpec]:
        return SPEC_TYPES_BY_NAME[self.task]

    @property
    def has_tiling_options(self) -> bool:
        return self.tile is not None or self.overlap is not None

    def run_item(
        self, item: BatchItem, checkpoint: Path | None, client: Client = None, report: Path | None = None
    ) -> JobResult:
        """Read, solve and write one item. Inputs and the output format are validated before the solve."""
        prepared, is_tiled = self._prepare_task(item, client)
        return self._solve_prepared(item, prepared, is_tiled, checkpoint, client).write_files(item, report)

    def solve_if_small(self, item: BatchItem) -> PendingOutput | None:
        """Solve `item` without writing anything, or return None if it is too large to solve on every core at once."""
        if len(item.files) > 1 or split_member(item.files[0])[0].stat().st_size > _MAX_PREFETCH_BYTES:
            return None
        prepared, is_tiled = self._prepare_task(item, None)
        if is_tiled or prepared.spec.y.size > _MAX_PREFETCH_SAMPLES:
            return None
        return self._solve_prepared(item, prepared)

    def _prepare_task(self, item: BatchItem, client: Client) -> tuple[PreparedTask, bool]:
        """Read the inputs, and return the task and whether to solve it in tiles."""
        if item.format.library:
            import_optional(item.format.library, "formats")
        prepare = partial(_PREPARE_FUNCTIONS[self.task], item.files, **self.options)
        is_tiling_requested = self.has_tiling_options or client is not None
        can_stream = (
            len(item.files) == 1
            and is_chunked_format(split_member(item.files[0])[0])
            and is_chunked_format(item.output)
            and not self.has_report
        )
        if self.spec_type.partition is None or not (is_tiling_requested or can_stream):
            return prepare(), False
        if self.has_report:
            raise ValueError("--report needs the entire problem in one process; omit it, or omit --tile and --workers")
        lazy_task = prepare(lazily=True)
        if is_tiling_requested or lazy_task.spec.y.size > _MAX_UNTILED_SAMPLES:
            return lazy_task, True
        return prepare(), False

    def _solve_prepared(
        self,
        item: BatchItem,
        prepared: PreparedTask,
        is_tiled: bool = False,
        checkpoint: Path | None = None,
        client: Client = None,
    ) -> PendingOutput:
        require_storable(prepared.output_template, item.format, item.is_series)
        if item.is_series and (item.output.is_file() or not item.output.parent.is_dir()):
            raise ValueError(f"cannot create the directory {item.output}: it is a file, or its parent does not exist")
        streamed_output = item.output if is_tiled and is_chunked_format(item.output) else None
        start_time = time.perf_counter()
        with suppress_convergence_warning():
            if is_tiled:
                result: Any = self._solve_in_tiles(prepared, streamed_output, checkpoint, client)
            else:
                spec = replace(prepared.spec, y=to_device(prepared.spec.y, self.device))
                result = solve_task(spec.with_options(checkpoint=checkpoint))
        seconds = time.perf_counter() - start_time
        notes = [*prepared.notes, *result.cautions]
        if client is not None and not is_tiled:
            notes.append("A k-space file cannot be tiled, so it was solved without the workers.")
        section = self._build_report_section(item, prepared, result) if self.has_report else None
        x = result.x
        # Release the solver's state before the conversion allocates more arrays.
        result = _drop_arrays(result)
        image = None
        if not streamed_output:
            solution = prepared.postprocess(to_numpy(x))
            image, conversion_notes = convert_for_storage(solution, prepared.output_template, item.format)
            notes += conversion_notes
        return PendingOutput(JobResult(item.output, result, seconds, notes, section), image)

    def _solve_in_tiles(
        self, prepared: PreparedTask, output: Path | None, checkpoint: Path | None, client: Client
    ) -> Any:
        from resolvent.distributed.tiling.runner import TileRunner

        options = dict(prepared.spec.options)
        # The progress bar counts tiles, not the iterations of each tile.
        progress = options.pop("progress")
        runner = TileRunner(output, checkpoint, client, self.tile or None, self.overlap, self.device, progress)
        return runner.solve(replace(prepared.spec, options=options), prepared.output_template)

    def _build_report_section(self, item: BatchItem, prepared: PreparedTask, result: Any) -> dict[str, Any]:
        from resolvent.report.page import ReportEntry, build_section

        template = prepared.output_template
        initial_estimate = result.naive()
        before = template.data if template.data.shape == initial_estimate.shape else initial_estimate
        title = f"{item.files[0].name}, {prepared.label}"
        return build_section(ReportEntry(title, before, result, template.channel_axis, self.options["tol"]))


def _drop_arrays(result: Any) -> Any:
    return replace(result, **dict.fromkeys(vars(result).keys() & _ARRAY_FIELDS))


def create_report_writers(report: Path | None, sections: list[Any]) -> Writers:
    """Return the argument of `write_atomically` for the report. It is empty if there is no path or no section."""
    if not (report and sections):
        return {}
    from resolvent.report.page import render_sections

    return {report: lambda file: file.write(render_sections(sections))}
