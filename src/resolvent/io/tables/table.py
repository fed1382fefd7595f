"""The `Table` record, size-limited file access, and column lookup by name."""

import bz2
import gzip
import io
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

MAX_TABLE_BYTES = 2**33
_MAX_LISTED_COLUMNS = 20


@dataclass
class Table:
    """The features and the target that were read from a file."""

    X: Any
    """A dense or sparse matrix of shape (n_samples, n_features)."""
    y: np.ndarray
    """Floats or string labels, of shape (n_samples,)."""
    names: list[str]
    """The name of each column of `X`."""
    target: str
    """The name of the column `y`."""
    notes: list[str] = field(default_factory=list)
    """Assumptions of the reader that are shown to the user."""


def require_table_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise ValueError(f"{path} contains at least {byte_count:,} bytes; the limit is {MAX_TABLE_BYTES / 2**30:g} GiB")


class _SizeLimitedStream(io.RawIOBase):
    """A decompressed stream. A compressed file does not declare its size, so the limit is checked at each read."""

    def __init__(self, path: Path, stream: Any) -> None:
        self._path = path
        self._stream = stream

    def readinto(self, buffer: Any) -> int:
        require_table_size(self._path, self._stream.tell())
        try:
            return self._stream.readinto(buffer)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{self._path} is truncated or damaged: {error}") from None

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._stream.close()
        super().close()


def open_bytes(path: Path) -> IO[bytes]:
    """Open `path` for binary reading, and decompress it if its suffix is .gz or .bz2."""
    open_compressed: Any = {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix.lower())
    if open_compressed is None:
        return path.open("rb")
    return io.BufferedReader(_SizeLimitedStream(path, open_compressed(path)), 2**16)


def escape_unprintable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def normalise_column_name(name: str) -> str:
    """Normalise the Unicode form, whitespace and letter case of `name`, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def find_column_index(column_name: str, names: Sequence[str], path: Path) -> int:
    """Return the index of `column_name` in `names`. Case and spacing are ignored unless there is an exact match."""
    matches = [index for index, name in enumerate(names) if name == column_name]
    if not matches:
        normalised = normalise_column_name(column_name)
        matches = [index for index, name in enumerate(names) if normalise_column_name(name) == normalised]
    if len(matches) == 1:
        return matches[0]
    listing = ", ".join(map(repr, names[:_MAX_LISTED_COLUMNS])) + (", ..." if len(names) > _MAX_LISTED_COLUMNS else "")
    raise ValueError(
        f"{path} has {'several columns' if matches else 'no column'} named {column_name!r}; it has {listing}"
    )
