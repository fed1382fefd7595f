"""The `resolvent` command. Each subcommand imports its dependencies when it runs, so that `--help` is fast."""

import io
import logging
import sys
import traceback
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import resolvent
from resolvent.cli import imaging, learning, networks
from resolvent.cli.exit_status import ExitStatus
from resolvent.cli.garbage_collection import suspend_garbage_collection
from resolvent.jobs.errors import describe_input_error, is_input_error

app = typer.Typer(
    help="Fast inverse problems and sparse learning, with a true statement of what is guaranteed.\n\n"
    "Exit status: 0 solved, 1 internal error, 2 bad input, 3 written but not converged, 130 interrupted.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (*imaging.COMMANDS, *learning.COMMANDS, *networks.COMMANDS):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"resolvent {resolvent.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="Output directory.")] = Path("demo"),
) -> None:
    """Restore three sample photographs, and write the images and an HTML report."""
    with suspend_garbage_collection():
        from resolvent.jobs.demo import write_demo
        from resolvent.report.summary import describe_guarantee

    for entry in write_demo(output, progress=sys.stderr.isatty()):
        print(f"{entry.title}; {entry.result.iterations} iterations, guarantee: {describe_guarantee(entry.result)}")
    print(f"Open {output / 'report.html'}")


def _configure_output() -> None:
    # A file name may not be representable in the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    # Informational messages go only to a terminal, so that a script finds an error on the first line of stderr.
    logging.getLogger("resolvent").setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    logging.getLogger("imagecodecs").setLevel(logging.ERROR)


def _report_error(error: Exception) -> ExitStatus:
    """Print one line for invalid input, or the traceback for a bug."""
    if isinstance(error, typer.TyperException):
        print("error:", *error.format_message().split(), file=sys.stderr)
        return ExitStatus.INVALID_INPUT
    if is_input_error(error):
        print("error:", describe_input_error(error), file=sys.stderr)
        return ExitStatus.INVALID_INPUT
    traceback.print_exception(error)
    print(
        f"internal error: unexpected {type(error).__name__} in Resolvent {resolvent.__version__}. "
        "Please report it with the traceback above.",
        file=sys.stderr,
    )
    return ExitStatus.INTERNAL_ERROR


def main() -> NoReturn:
    _configure_output()
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="resolvent", standalone_mode=False)
    except typer.Abort:
        status = ExitStatus.INTERRUPTED
    except Exception as error:
        status = _report_error(error)
    sys.exit(status)
