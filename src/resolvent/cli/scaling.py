"""What the long-running commands have in common: the cluster options and the message on Ctrl-C."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Option

Workers = Annotated[int | None, Option(metavar="N", min=1, help="Start N worker processes on this machine.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use the workers of this Dask scheduler.")]
MemoryLimit = Annotated[
    str | None,
    Option(metavar="SIZE", help="Memory limit per process of --workers, such as 2GB.  [default: divided equally]"),
]


@contextmanager
def report_interruption() -> Iterator[None]:
    """If Ctrl-C ends the command, print which results were kept. The exception's notes contain that information."""
    try:
        yield
    except KeyboardInterrupt as interruption:
        notes = getattr(interruption, "__notes__", ["No result was kept."])
        print("interrupted:", *notes, file=sys.stderr)
        raise
