"""The `Image` record and the checks that all image readers use."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

MAX_SAMPLES = 2**30
# The weights of red, green and blue in the luma (ITU-R BT.601).
LUMA_WEIGHTS = 0.299, 0.587, 0.114


@dataclass(frozen=True)
class Image:
    """An array with the axes, pixel sizes and metadata of its file."""

    data: np.ndarray
    """The samples in the file's dtype, without alpha."""
    axes: str | None
    """One letter per axis: C for channels, T for time, any other for space. None if the file does not name its axes."""
    alpha: np.ndarray | None = None
    """The alpha samples. They have the axes of `data`, plus a last axis of length 1 if `data` has no channel axis."""
    spacing: dict[str, float] = field(default_factory=dict)
    """The pixel size by axis letter, for the axes where the file specifies one."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Arguments for the writer of each format, by format name."""

    @property
    def channel_axis(self) -> int | None:
        return self.axes.index("C") if self.axes and "C" in self.axes else None

    def with_alpha(self) -> np.ndarray:
        """Return `data` with `alpha` appended as the last channel."""
        if self.alpha is None:
            return self.data
        data = self.data[..., None] if self.channel_axis is None else self.data
        return np.concatenate([data, self.alpha], axis=-1 if self.channel_axis is None else self.channel_axis)


def get_spatial_axes(image: Image) -> str:
    """Return the letters of all axes except the channel axis. Time is included."""
    return (image.axes or "").replace("C", "")


def compute_relative_spacing(image: Image) -> list[float]:
    """Return the pixel size along each spatial axis, divided by the smallest one.

    With relative sizes, a regularisation weight does not depend on the unit of length. The time axis gets infinity,
    which disables smoothing along it. The file's sizes are ignored unless every other axis has one.
    """
    axes = get_spatial_axes(image)
    is_complete = all(image.spacing.get(axis) for axis in axes if axis != "T")
    sizes = {axis: size for axis, size in image.spacing.items() if is_complete and 0 < size < math.inf}
    min_size = min(sizes.values(), default=1.0)
    return [math.inf if axis == "T" else sizes.get(axis, min_size) / min_size for axis in axes]


@contextmanager
def wrap_read_errors(path: object, format_name: str) -> Iterator[None]:
    """Convert a decoder's exception to a ValueError that names `path`, and silence the decoder's warnings."""
    try:
        # Warning filters are process-wide, and two threads that swap them can leave all warnings disabled.
        is_main_thread = threading.current_thread() is threading.main_thread()
        with warnings.catch_warnings(action="ignore") if is_main_thread else nullcontext():
            yield
    except (ImportError, MemoryError):
        raise
    # Decoders report a corrupt file with arbitrary exception types.
    except Exception as error:
        raise ValueError(f"cannot read {path} as {format_name}: {str(error) or type(error).__name__}") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"{path} is a directory, not a file" if path.is_dir() else f"{path} does not exist")


def require_loadable(shape: tuple[int, ...], dtype: np.dtype, subject: str = "it declares") -> None:
    """Raise ValueError unless `dtype` is numeric and `shape` is within the limit. `subject` starts the message.

    Strings and records can have any item size, so the sample count alone would not limit the memory.
    """
    if dtype.hasobject:
        raise ValueError(f"{subject} Python objects, which are never unpickled")
    if dtype.kind not in "biufc":
        raise ValueError(f"{subject} {dtype} of shape {shape}, which is not a numeric image")
    require_within_limit(shape, subject)


def require_within_limit(shape: tuple[int, ...], subject: str = "it declares") -> None:
    """Raise ValueError if `shape` has more than `MAX_SAMPLES` elements. `subject` starts the message."""
    if math.prod(shape) > MAX_SAMPLES:
        raise ValueError(f"{subject} {' x '.join(map(str, shape))} samples; the limit is {MAX_SAMPLES:,}")
