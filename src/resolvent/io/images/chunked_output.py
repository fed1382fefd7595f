"""Writing of Zarr and HDF5 arrays chunk by chunk, to a temporary path that is renamed on success."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resolvent.backend.arrays import Shape, Window
from resolvent.backend.optional_dependencies import import_optional
from resolvent.io.atomic import create_temporary_file, make_temporary_path, require_writable, wrap_write_errors
from resolvent.io.images.chunked_input import is_zarr
from resolvent.io.images.formats import is_chunked_format
from resolvent.io.images.image import Image


class ChunkWriter(NamedTuple):
    write: Callable[[Window, np.ndarray], None]
    """Writes a block to a window of the array."""
    supports_parallel_writes: bool = False
    """Whether several processes may call `write` concurrently, on disjoint chunks."""


def require_volume_writable(path: Path, inputs: Sequence[Path]) -> None:
    """Raise ValueError unless a chunked array can be written to `path` without destroying other data."""
    if not is_chunked_format(path):
        raise ValueError(f"{path}: an output that is written in chunks must be .zarr, .h5, .hdf5 or .hdf")
    for input_path in inputs:
        if input_path.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"{path} is or contains an input, which writing would destroy; choose another name")
        if path.resolve().is_relative_to(input_path.resolve()):
            raise ValueError(
                f"{path} is inside the input {input_path}, which writing would modify; choose another name"
            )
    if not is_zarr(path):
        require_writable([path], inputs)
        return
    zarr = import_optional("zarr", "formats")
    require_writable([make_temporary_path(path)], [])
    if path.is_file() or (path.is_dir() and any(path.iterdir()) and not _is_single_zarr_array(zarr, path)):
        raise ValueError(f"{path} contains more than one Zarr array, or other files, which writing would destroy")


def _is_single_zarr_array(zarr: Any, path: Path) -> bool:
    """Return whether the directory contains only the metadata and chunks of one array."""
    try:
        zarr.open_array(path, mode="r")
    except (ValueError, OSError):
        return False
    reserved_names = "zarr.json", ".zarray", ".zattrs", "c"
    return all(
        entry.name in reserved_names or entry.name.replace(".", "").lstrip("c").isdecimal() for entry in path.iterdir()
    )


def _write_zarr_block(path: Path, window: Window, block: np.ndarray) -> None:
    import_optional("zarr", "formats").open_array(path, mode="r+")[window] = block


def _create_zarr_array(path: Path, shape: Shape, dtype: np.dtype, chunks: Shape | str, template: Image) -> None:
    axis_names, attributes = template.metadata.get("zarr", (None, {}))
    if not axis_names and template.axes and "Q" not in template.axes:
        axis_names = list(template.axes.lower())
    if not axis_names or len(axis_names) != len(shape):
        axis_names = None
    import_optional("zarr", "formats").create_array(
        path, shape=shape, dtype=dtype, chunks=chunks, dimension_names=axis_names, attributes=attributes
    )


@contextmanager
def open_chunked_output(
    path: Path, shape: Shape, dtype: np.dtype, chunks: Shape | str, template: Image
) -> Iterator[ChunkWriter]:
    """Create an array with the metadata of `template`. It replaces `path` if the block ends without an exception."""
    import h5py

    target = path.resolve()
    temporary_path = make_temporary_path(path)
    try:
        with wrap_write_errors(path):
            if is_zarr(path):
                _create_zarr_array(temporary_path, shape, dtype, chunks, template)
                yield ChunkWriter(partial(_write_zarr_block, temporary_path), supports_parallel_writes=True)
                _replace_directory(temporary_path, target)
            else:
                name, attributes_by_node = template.metadata.get("hdf5", ("data", {}))
                # On a full disk, HDF5 crashes when it flushes its chunk cache, and its own file driver hides the cause.
                with (
                    create_temporary_file(temporary_path, target) as stream,
                    h5py.File(stream, "w", rdcc_nbytes=0) as file,
                ):
                    dataset = file.create_dataset(name, shape, dtype, chunks=chunks)
                    for node_name, attributes in attributes_by_node.items():
                        file[node_name].attrs.update(attributes)
                    yield ChunkWriter(dataset.__setitem__)
                temporary_path.replace(target)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path, ignore_errors=True)
        else:
            temporary_path.unlink(missing_ok=True)


def write_zarr(path: Path, image: Image) -> None:
    with open_chunked_output(path, image.data.shape, image.data.dtype, "auto", image) as writer:
        writer.write((), image.data)


def _replace_directory(source: Path, target: Path) -> None:
    """Rename `source` to `target`. A rename cannot overwrite a directory, so the old one is first moved to a backup."""
    backup = target.with_name(f"{target.name}.{secrets.token_hex(4)}.old")
    if target.exists():
        shutil.copymode(target, source)
        target.rename(backup)
    source.rename(target)
    shutil.rmtree(backup, ignore_errors=True)
