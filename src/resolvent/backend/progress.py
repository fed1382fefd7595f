"""Progress bars on standard error, which are erased on completion. Rich is imported only when a bar is shown."""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.progress import Progress

_TRAINING_LOG_LINES = 20
# The training error shown is the mean over this many steps.
_TRAINING_AVERAGE_WINDOW = 200


def _get_display_options() -> dict[str, Any]:
    from rich.console import Console

    return {"console": Console(stderr=True), "transient": True}


def _create_progress_bar(*columns: Any, disable: bool = False) -> "Progress":
    from rich.progress import Progress

    return Progress(*columns, disable=disable, **_get_display_options())


def track_progress[Item](items: Iterable[Item], title: str, enabled: bool, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, showing a progress bar if `enabled`. `total` defaults to `len(items)`."""
    if enabled:
        from rich.progress import track

        items = track(items, title, total, **_get_display_options())
    yield from items


@contextmanager
def show_convergence_progress(title: str, tol: float, enabled: bool) -> Iterator[Callable[[int, float], None]]:
    """Yield `update(iteration, error)` for a bar that shows log(error) as a fraction of log(tol)."""
    if not enabled:
        yield lambda iteration, error: None
        return
    from rich.progress import BarColumn, TimeElapsedColumn

    with _create_progress_bar("{task.description}", BarColumn(), "{task.fields[status]}", TimeElapsedColumn()) as bar:
        task = bar.add_task(title, total=-math.log(min(max(tol, 1e-16), 0.5)), status="")

        def update_bar(iteration: int, error: float) -> None:
            log_reduction = -math.log(min(max(error, 1e-16), 1.0))
            bar.update(task, completed=log_reduction, status=f"step {iteration}, error {error:.1e} of {tol:g}")

        yield update_bar


@contextmanager
def show_training_progress() -> Iterator[Callable[[int, int, float], None]]:
    """Yield `update(step, step_count, error)` for a bar, or for about 20 log lines if stderr is not a terminal."""
    recent_errors = deque[float](maxlen=_TRAINING_AVERAGE_WINDOW)
    with _create_progress_bar(disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Reading the images", total=None)

        def update_bar(step: int, step_count: int, error: float) -> None:
            recent_errors.append(error)
            status = f"step {step} of {step_count}, error {sum(recent_errors) / len(recent_errors):.3f}"
            bar.update(task, completed=step, total=step_count, description=status)
            if bar.disable and step % max(step_count // _TRAINING_LOG_LINES, 1) == 0:
                print(status, file=sys.stderr, flush=True)

        yield update_bar
