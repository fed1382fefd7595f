"""The commands that sparsify and train neural networks."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from resolvent.cli.exit_status import ExitStatus
from resolvent.cli.garbage_collection import suspend_garbage_collection
from resolvent.cli.scaling import MemoryLimit, Scheduler, Workers, report_interruption


@report_interruption()
def sparsify(
    model: Annotated[str, Argument(metavar="MODEL", help="module:factory, file.py:factory or timm:NAME.")],
    data: Annotated[
        Path, Argument(metavar="DATA", help="Unlabelled inputs: a directory of images, or an .npz or .npy file.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.safetensors", help="File for the sparse model's weights.")
    ],
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="Trained weights, as safetensors.  [default: those that MODEL loads]")
    ] = None,
    sparsity: Annotated[float | None, Option(help="Fraction of the weights to set to zero.  [default: 0.9]")] = None,
    eta: Annotated[float | None, Option(help="Maximum error tolerance of a layer; replaces --sparsity.")] = None,
    method: Annotated[
        str, Option(help="auto, sis (the published method) or convex (a faster solver for it).")
    ] = "auto",
    skip: Annotated[
        list[str] | None, Option(metavar="NAME", help="Module to leave dense; * is a wildcard. May be repeated.")
    ] = None,
    distill: Annotated[
        int, Option(metavar="EPOCHS", help="Epochs of distillation from the dense model, with the zeros fixed.")
    ] = 0,
    samples: Annotated[int | None, Option(help="Number of inputs to use.  [default: up to 4096]")] = None,
    batch_size: Annotated[int, Option(help="Number of inputs per mini-batch.")] = 64,
    key: Annotated[
        str | None, Option(help="Array to read from an .npz file.  [default: images, inputs, x, data]")
    ] = None,
    size: Annotated[
        str | None,
        Option(metavar="H[,W]", help="Resize and crop the images to this size.  [default: timm's, or unchanged]"),
    ] = None,
    mean: Annotated[
        str | None,
        Option(metavar="R,G,B", help="Mean to subtract from images scaled to [0, 1].  [default: timm's, or 0]"),
    ] = None,
    std: Annotated[
        str | None,
        Option(metavar="R,G,B", help="Standard deviation by which images are then divided.  [default: timm's, or 1]"),
    ] = None,
    device: Annotated[str, Option(help="PyTorch device.")] = "cpu",
    export: Annotated[
        Path | None,
        Option(metavar="FILE.safetensors", help="Also write the weights in a compact format that omits zeros."),
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.json", help="Also write the statistics of each layer.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory_limit: MemoryLimit = None,
) -> None:
    """Make a trained PyTorch network sparse. After an interruption, the same command resumes."""
    with suspend_garbage_collection():
        from resolvent.distributed.cluster import connect_cluster
        from resolvent.jobs.option_parsing import parse_integer_list, parse_number_list
        from resolvent.jobs.sparsify_job import SparsifyPaths, sparsify_files

    option_parsers = (
        ("size", size, parse_integer_list),
        ("mean", mean, parse_number_list),
        ("std", std, parse_number_list),
    )
    preprocessing_options = {name: tuple(parse(text, name)) for name, text, parse in option_parsers if text is not None}
    with connect_cluster(workers, scheduler, memory_limit) as client:
        result = sparsify_files(
            model,
            SparsifyPaths(data, weights, output, export, report),
            sparsity,
            key=key,
            preprocessing_options=preprocessing_options,
            batch_size=batch_size,
            device=device,
            eta=eta,
            method=method,
            skip=skip or (),
            samples=samples,
            distill=distill,
            client=client,
            progress=sys.stderr.isatty(),
        )
    print(json.dumps(result.as_dict() | {"output": str(output)}) if as_json else f"{result}\nWrote {output}")
    for note in result.notes:
        print(f"warning: {note}", file=sys.stderr)
    if not result.report.converged:
        raise typer.Exit(ExitStatus.NOT_CONVERGED)


def train(
    directories: Annotated[
        list[Path], Argument(metavar="FOLDER...", help="Directories of noise-free training images.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.safetensors", help="File for the trained denoiser.")],
    method: Annotated[
        str, Option(help="jacobian (Jacobian penalty), realsn (real spectral normalisation), convex or plain.")
    ] = "jacobian",
    network: Annotated[
        str | None, Option(help="adaptive, ridge, dncnn or simplecnn.  [default: depends on --method]")
    ] = None,
    start: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Initialise from this denoiser, such as learned.")
    ] = None,
    steps: Annotated[int, Option(help="Number of training steps.")] = 6000,
    depth: Annotated[int | None, Option(help="Number of convolution layers.  [default: depends on --network]")] = None,
    width: Annotated[int | None, Option(help="Channels per convolution layer.  [default: 64]")] = None,
    filters: Annotated[int | None, Option(help="Number of filters.  [default: 32 for adaptive, 12 for ridge]")] = None,
    size: Annotated[int | None, Option(help="Filter size in pixels.  [default: 5 for adaptive, 7 for ridge]")] = None,
    noise: Annotated[
        float | None,
        Option(help="For dncnn and simplecnn: noise standard deviation, for values in [0, 1].  [default: 0.04]"),
    ] = None,
    bound: Annotated[float, Option(help="For realsn: the Lipschitz constant of the residual.")] = 0.9,
    penalty: Annotated[
        float | None, Option(help="Weight of the Jacobian penalty.  [default: 1 for jacobian, otherwise none]")
    ] = None,
    patch: Annotated[int, Option(help="Patch size in pixels.")] = 48,
    batch: Annotated[int, Option(help="Number of patches per step.")] = 6,
    rate: Annotated[float | None, Option(help="Peak learning rate.  [default: depends on --network]")] = None,
    grey: Annotated[bool, Option("--grey", help="Convert colour images to greyscale.")] = False,
    bfloat16: Annotated[
        bool, Option("--bfloat16", help="Train in bfloat16; faster on hardware that supports it.")
    ] = False,
    seed: Annotated[int, Option(help="Random seed for the initial weights, the patches and the noise.")] = 0,
    device: Annotated[str, Option(help="PyTorch device.")] = "cpu",
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Train a denoiser on your own images, for use with --prior. After an interruption, the same command resumes."""
    with suspend_garbage_collection():
        from resolvent.backend.progress import show_training_progress
        from resolvent.nn.denoising.training.loop import train

    with report_interruption(), show_training_progress() as update_progress:
        denoiser = train(
            directories,
            output,
            method=method.lower(),
            network=network and network.lower(),
            start=start,
            steps=steps,
            depth=depth,
            width=width,
            filters=filters,
            size=size,
            noise=noise,
            bound=bound,
            penalty=penalty,
            patch=patch,
            batch=batch,
            rate=rate,
            grey=grey,
            bfloat16=bfloat16,
            seed=seed,
            device=device,
            callback=update_progress,
        )
    certificate = denoiser.certificate
    summary = {"output": str(output), "network": denoiser.kind, "channels": denoiser.channels, "noise": denoiser.noise}
    print(
        json.dumps(summary | {"certificate": str(certificate)})
        if as_json
        else f"Wrote {output}; certificate: {certificate}"
    )
    if denoiser.evidence and not certificate.firmness:
        print(
            f"warning: the Jacobian of 2J - I has a norm of {denoiser.evidence[1]:.3f} on the training "
            "images, so convergence is not guaranteed; train for longer or raise --penalty",
            file=sys.stderr,
        )
        raise typer.Exit(ExitStatus.NOT_CONVERGED)


COMMANDS = (sparsify, train)
