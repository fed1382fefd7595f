"""Atomic file output: a failed write leaves no partial file and does not modify the existing one."""

import io
import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def get_file_identity(path: Path) -> object:
    """Return a hashable key that is equal for all names of one file, including hard and symbolic links."""
    if not path.exists():
        return path.resolve()
    status = path.stat()
    return status.st_dev, status.st_ino


def require_writable(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Raise ValueError if an output is not writable or would overwrite an input or another output."""
    roles = dict.fromkeys(map(get_file_identity, inputs), "an input")
    for path in outputs:
        identity = get_file_identity(path)
        if role := roles.get(identity):
            raise ValueError(f"{path} is also {role}, which writing would destroy; choose another name")
        roles[identity] = "another output"
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is a directory or a device, not a regular file")
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: the directory {path.parent} does not exist")
        if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise ValueError(f"cannot write {path}: permission denied")


def require_free_space(directory: Path, byte_count: int, purpose: str) -> None:
    """Raise ValueError unless `directory` has `byte_count` bytes free. `purpose` is the subject of the message."""
    free_bytes = shutil.disk_usage(directory).free
    if byte_count > free_bytes:
        raise ValueError(
            f"{purpose} needs {byte_count / 1e9:.3g} GB, and {directory} has {free_bytes / 1e9:.3g} GB free"
        )


def make_temporary_path(path: Path) -> Path:
    """Return a random hidden name in the directory of `path`, so that renaming it to `path` is atomic."""
    return path.resolve().with_name(f".{secrets.token_hex(8)}.part")


def find_unused_path(path: Path, suffix: str | None = None) -> Path:
    """Return `path`, or the first of NAME-2, NAME-3, ... that does not exist.

    Use it for names that the user did not specify, which must never overwrite a file. The number is inserted before
    `suffix`, which defaults to `path.suffix`.
    """
    suffix = path.suffix if suffix is None else suffix
    stem = path.name.removesuffix(suffix)
    numbered_paths = (path.with_name(f"{stem}-{number}{suffix}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered_paths) if not candidate.exists())


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError with `path` in its message. The original names no file, or only the temporary one."""
    try:
        yield
    except (ConnectionError, ChildProcessError):
        # These come from a cluster, not from the file system.
        raise
    except OSError as error:
        raise OSError(f"cannot write {path}: {os.strerror(error.errno) if error.errno else error}") from error


class _FileWithoutDescriptor(io.BufferedRandom):
    """A file that hides its descriptor.

    If they obtain the descriptor, NumPy and Pillow bypass Python's I/O and miss a full disk in their last block.
    """

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextmanager
def create_temporary_file(temporary_path: Path, target: Path) -> Iterator[IO[bytes]]:
    """Create `temporary_path` with the permissions of `target`, and sync it to disk when the block ends."""
    with _FileWithoutDescriptor(io.FileIO(temporary_path, "x+")) as file:
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield file
        file.flush()
        os.fsync(file.raw.fileno())


def write_atomically(writers: Mapping[Path, Callable[[IO[bytes]], object]]) -> None:
    """Call each writer on a temporary file, and rename the files to their paths once all writers have succeeded."""
    temporary_paths = {path: make_temporary_path(path) for path in writers}
    try:
        for path, write in writers.items():
            with wrap_write_errors(path), create_temporary_file(temporary_paths[path], path) as file:
                write(file)
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path.resolve())
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)
