"""The imaging commands."""

import inspect
import json
import math
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from resolvent.backend.optional_dependencies import import_optional
from resolvent.cli.exit_status import ExitStatus
from resolvent.cli.garbage_collection import suspend_garbage_collection
from resolvent.cli.scaling import MemoryLimit, Scheduler, Workers, report_interruption
from resolvent.jobs.errors import describe_input_error

if TYPE_CHECKING:
    from resolvent.jobs.batch_runner import JobFailure
    from resolvent.jobs.imaging_job import JobResult

ChannelAxis = Annotated[
    str | None, Option(metavar="N|none", help="Index of the channel (colour) axis.  [default: from the file]")
]
Boundary = Annotated[str, Option(help="Boundary condition: unknown, periodic, reflect or zero.")]
PsfOrigin = Annotated[str | None, Option(metavar="Z,Y,X", help="Origin of the PSF, in pixels.  [default: size // 2]")]
_PSF_METAVAR = "FILE|gaussian:WIDTH|motion:LENGTH,DEGREES"
_SLICE_METAVAR = "START:STOP:STEP"
# The attributes of a result that --json prints, if the result has them.
_JSON_FIELDS = (
    *("converged", "iterations", "objective", "gap", "residual", "method", "weight", "noise", "center"),
    *("interrupted", "tiles", "tile", "overlap", "seam"),
)


@report_interruption()
def _run_task(
    task: str,
    sources: Annotated[
        list[Path], Argument(metavar="IN...", help="Input files or directories. FILE:NAME selects one array of a file.")
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="OUT", help="Output file, whose suffix sets the format, or output directory."),
    ],
    weight: Annotated[
        float | None, Option(help="Regularisation weight, in the file's units.  [default: from the data]")
    ] = None,
    noise: Annotated[
        float | None, Option(help="Noise standard deviation, used to select the weight.  [default: estimated]")
    ] = None,
    prior: Annotated[
        str,
        Option(help="tv, wavelet, invex-tv, quasi-invex-tv, lp-tv; learned, certified, realsn; or FILE.safetensors."),
    ] = "tv",
    loss: Annotated[
        str, Option(help="gaussian; poisson for counts; cauchy, welsch, geman-mcclure, l1 and others for outliers.")
    ] = "gaussian",
    background: Annotated[float | None, Option(help="Constant offset in the measurements.")] = None,
    nonnegative: Annotated[
        bool | None, Option("--nonnegative/--no-nonnegative", help="Whether to constrain x ≥ 0.")
    ] = None,
    spacing: Annotated[
        str | None, Option(metavar="Z,Y,X", help="Pixel size along each axis.  [default: from the file]")
    ] = None,
    tol: Annotated[
        float | None,
        Option(
            help="Tolerance on the relative objective error or, with a denoiser, on the relative distance "
            "to the fixed point.  [default: 1e-4; with a denoiser 5e-3]"
        ),
    ] = None,
    max_iter: Annotated[
        int | None, Option(help="Maximum number of iterations.  [default: 20000; with a denoiser 2000]")
    ] = None,
    certify: Annotated[
        bool, Option("--certify", help="Stop on a duality gap, which proves the accuracy. May take more iterations.")
    ] = False,
    stack: Annotated[bool, Option("--stack", help="Join the inputs, in natural order, into one volume.")] = False,
    suffix: Annotated[str | None, Option(metavar=".tif", help="Output format of a batch.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a self-contained HTML report.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON, one line per input.")] = False,
    explain: Annotated[
        bool, Option("--explain", help="Print the splitting, the step sizes and the guarantee.")
    ] = False,
    device: Annotated[str | None, Option(help="Solve on this PyTorch device, such as cuda.  [default: NumPy]")] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="PATH", help="Save a checkpoint here every minute; repeat the command to resume.")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory_limit: MemoryLimit = None,
    tile: Annotated[str | None, Option(metavar="auto|N|Z,Y,X", help="Solve in overlapping tiles of this size.")] = None,
    overlap: Annotated[
        str | None, Option(metavar="N|Z,Y,X", help="Overlap between tiles, in pixels.  [default: from the PSF]")
    ] = None,
    **task_options: Any,
) -> None:
    """Run the imaging command `task`. The other named parameters are the options common to all imaging commands."""
    with suspend_garbage_collection():
        from resolvent.distributed.cluster import connect_cluster
        from resolvent.imaging.priors import get_solver_defaults, is_denoiser
        from resolvent.jobs.batch_runner import JobFailure, run_files
        from resolvent.jobs.imaging_job import ImagingJob

        prior = prior if Path(prior).suffix else prior.lower()
        if device or is_denoiser(prior):
            import_optional("torch", "torch")
        if report:
            import resolvent.report.page  # noqa: F401

    common_options = {
        "weight": weight,
        "noise": noise,
        "prior": prior,
        "loss": loss,
        "background": background,
        "nonnegative": nonnegative,
        "spacing": spacing,
        "tol": tol,
        "max_iter": max_iter,
        # Without --certify, the solver decides whether to compute a gap.
        "certify": certify or None,
        "progress": sys.stderr.isatty(),
    }
    options = get_solver_defaults(prior) | _parse_options(task_options | common_options)
    job = ImagingJob(task, options, device, *_parse_tiling_options(tile, overlap))
    cluster = connect_cluster(workers, scheduler, memory_limit)
    status = ExitStatus.SUCCESS
    for outcome in run_files(
        job, sources, output, report=report, suffix=suffix, stack=stack, checkpoint=checkpoint, cluster=cluster
    ):
        if isinstance(outcome, JobFailure):
            _print_failure(outcome, as_json)
            status = ExitStatus.INVALID_INPUT
        else:
            _print_result(outcome, as_json, explain)
            if not outcome.result.converged and status == ExitStatus.SUCCESS:
                status = ExitStatus.NOT_CONVERGED
    raise typer.Exit(status)


def _parse_options(raw_options: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that are None, parse lists of numbers, and convert choices to lower case."""
    from resolvent.jobs.option_parsing import parse_number_list

    options = {name: value for name, value in raw_options.items() if value is not None}
    options |= {name: parse_number_list(options[name], name) for name in ("spacing", "psf_origin") if name in options}
    options |= {name: options[name].lower() for name in ("loss", "boundary", "layout") if name in options}
    return options


def _parse_tiling_options(tile: str | None, overlap: str | None) -> tuple[list[int] | None, list[int] | None]:
    """Return the tile size, which is empty for "auto", and the overlap."""
    from resolvent.jobs.option_parsing import parse_integer_list

    tile_size = None
    if tile is not None:
        tile_size = [] if tile.lower() == "auto" else parse_integer_list(tile, "tile")
    return tile_size, None if overlap is None else parse_integer_list(overlap, "overlap")


def _print_failure(failure: "JobFailure", as_json: bool) -> None:
    message = describe_input_error(failure.error)
    print("error:", message if failure.source in message else f"{failure.source}: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"input": failure.source, "error": message}))


def _format_json(job_result: "JobResult") -> str:
    result = job_result.result
    summary = {name: getattr(result, name) for name in _JSON_FIELDS if hasattr(result, name)}
    # JSON cannot represent infinity.
    summary = {name: None if value == math.inf else value for name, value in summary.items()}
    summary |= {
        "guarantee": vars(result.guarantee),
        "seconds": job_result.seconds,
        "output": str(job_result.output),
        "notes": job_result.notes,
    }
    return json.dumps(summary)


def _format_line(job_result: "JobResult") -> str:
    from resolvent.report.summary import describe_guarantee

    result = job_result.result
    center = f"centre {result.center:.2f}, " if getattr(result, "center", None) is not None else ""
    return (
        f"{job_result.output}: {center}weight {result.weight:.4g}, {result.iterations} iterations of {result.method} "
        f"in {job_result.seconds:.2f} s; guarantee: {describe_guarantee(result)}"
    )


def _print_result(job_result: "JobResult", as_json: bool, explain: bool) -> None:
    result = job_result.result
    print(_format_json(job_result) if as_json else _format_line(job_result), flush=True)
    if explain:
        print(result.explain(), file=sys.stderr if as_json else sys.stdout)
    for note in job_result.notes:
        print(f"note: {note}", file=sys.stderr)
    if not result.converged:
        print(f"warning: {result.outcome}", file=sys.stderr)


def _create_command(declaration: Callable[..., None]) -> Callable[..., None]:
    """Return a command with the name, help text and options of `declaration`, plus the options of `_run_task`."""

    @wraps(declaration)
    def run_command(**arguments: Any) -> None:
        _run_task(declaration.__name__, **arguments)

    # Typer reads the options from the signature. `task` and `**task_options` are not options.
    _, sources, output, *common_parameters, _ = inspect.signature(_run_task).parameters.values()
    parameters = [sources, output, *inspect.signature(declaration).parameters.values(), *common_parameters]
    keyword_parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run_command.__signature__ = inspect.Signature(keyword_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


@_create_command
def denoise(channel_axis: ChannelAxis = None) -> None:
    """Remove noise from an image or a volume."""


@_create_command
def deblur(
    psf: Annotated[str, Option(metavar=_PSF_METAVAR, help="Point-spread function (PSF) of the blur.")],
    boundary: Boundary = "unknown",
    psf_origin: PsfOrigin = None,
    channel_axis: ChannelAxis = None,
) -> None:
    """Deconvolve an image with a known PSF. If no measurement is negative, the result is non-negative."""


@_create_command
def inpaint(
    missing: Annotated[str | None, Option(metavar="FILE", help="Mask that is white at the missing pixels.")] = None,
    known: Annotated[str | None, Option(metavar="FILE", help="Mask that is white at the valid pixels.")] = None,
    channel_axis: ChannelAxis = None,
) -> None:
    """Fill in the pixels that a mask marks as missing or, without a mask, the transparent or NaN pixels."""


@_create_command
def upscale(
    factor: Annotated[str, Option(metavar="N|Z,Y,X", help="Integer upscaling factor.")] = "2",
    psf: Annotated[
        str | None, Option(metavar=_PSF_METAVAR, help="PSF, sampled on the fine grid.  [default: block mean]")
    ] = None,
    boundary: Boundary = "unknown",
    psf_origin: PsfOrigin = None,
    channel_axis: ChannelAxis = None,
) -> None:
    """Enlarge an image by inverting its blur and downsampling."""


@_create_command
def ct(
    angles: Annotated[
        str | None,
        Option(
            metavar="FILE|START:STOP",
            help="View angles in degrees; STOP is excluded.  [default: from the file, or 0:180]",
        ),
    ] = None,
    center: Annotated[
        float | None, Option(help="Centre of rotation, in detector bins.  [default: from the data]")
    ] = None,
    rows: Annotated[
        str | None, Option(metavar=_SLICE_METAVAR, help="Detector rows to reconstruct; each gives one slice.")
    ] = None,
    views: Annotated[str | None, Option(metavar=_SLICE_METAVAR, help="Views to use.")] = None,
    layout: Annotated[
        str | None,
        Option(metavar="sinograms|projections", help="Whether a 3-D array is a stack of sinograms or of projections."),
    ] = None,
    flat: Annotated[
        str | None,
        Option(
            metavar="FILE|NUMBER", help="Flat field. With it, the input is read as counts; use 1 for transmissions."
        ),
    ] = None,
    dark: Annotated[str | None, Option(metavar="FILE|NUMBER", help="Dark field.")] = None,
    remove_stripes: Annotated[
        bool | None,
        Option(
            "--remove-stripes/--keep-stripes",
            help="Remove sinogram stripes, which cause ring artefacts.  [default: on for counts]",
        ),
    ] = None,
    size: Annotated[int | None, Option(help="Image width and height, in pixels.  [default: detector width]")] = None,
    wide: Annotated[
        bool | None,
        Option(
            "--wide/--no-wide", help="Whether the object extends beyond the field of view.  [default: from the data]"
        ),
    ] = None,
    source_distance: Annotated[
        float | None, Option(help="Fan beam: distance from source to rotation axis, in pixels.")
    ] = None,
    detector_distance: Annotated[
        float | None, Option(help="Fan beam: distance from rotation axis to detector, in pixels.")
    ] = None,
    bin_width: Annotated[
        float | None, Option(help="Width of a detector bin, in pixels.  [default: one pixel, magnified]")
    ] = None,
) -> None:
    """Reconstruct slices from a Data Exchange file of raw counts, or from sinograms."""


@_create_command
def mri(
    mask: Annotated[str | None, Option(metavar="FILE", help="Sampling mask.  [default: the non-zero samples]")] = None,
    coils: Annotated[
        str | None, Option(metavar="FILE", help="Coil sensitivity maps.  [default: estimated by ESPIRiT]")
    ] = None,
    coil_axis: Annotated[int | None, Option(help="Index of the coil axis of an array.  [default: -3]")] = None,
    slices: Annotated[str | None, Option(metavar=_SLICE_METAVAR, help="Slices to reconstruct.")] = None,
    whiten: Annotated[
        bool | None,
        Option("--whiten/--no-whiten", help="Decorrelate the noise between coils.  [default: on without --coils]"),
    ] = None,
    noise_scan: Annotated[
        str | None, Option(metavar="FILE", help="Noise-only scan of shape (coil, sample), for whitening.")
    ] = None,
    keep_phase: Annotated[bool, Option("--complex", help="Write the complex image, not its magnitude.")] = False,
) -> None:
    """Reconstruct images from a fastMRI file or an array of centred k-space."""


COMMANDS = (denoise, deblur, inpaint, upscale, ct, mri)
