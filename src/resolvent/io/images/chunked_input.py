"""Lazy reading of Zarr and HDF5 arrays."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from resolvent.backend.optional_dependencies import import_optional
from resolvent.io.images.containers import (
    find_numeric_datasets,
    read_dataset,
    read_portable_attributes,
    select_array_name,
)
from resolvent.io.images.image import Image, require_within_limit, wrap_read_errors

_ZARR_METADATA_FILES = "zarr.json", ".zarray", ".zgroup"
_AXIS_LETTERS = {"t": "T", "time": "T", "c": "C", "channel": "C", "band": "C", "z": "Z", "y": "Y", "x": "X"}


def is_zarr(path: Path) -> bool:
    """Return whether `path` is a Zarr store or has the suffix .zarr."""
    return path.suffix.lower() == ".zarr" or any((path / name).is_file() for name in _ZARR_METADATA_FILES)


@contextmanager
def _open_root(path: Path) -> Iterator[Any]:
    """Open the root node of a Zarr store or an HDF5 file for reading."""
    import h5py

    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if is_zarr(path):
        zarr = import_optional("zarr", "formats")
        with wrap_read_errors(path, "Zarr"):
            yield zarr.open(path, mode="r")
    else:
        with wrap_read_errors(path, "HDF5"), h5py.File(path, "r") as file:
            yield file


@dataclass(frozen=True)
class Volume:
    """A lazy view of an array in a Zarr store or an HDF5 file.

    Slicing returns another view, and `np.asarray` reads the data. A view keeps no file open, so it can be pickled and
    sent to a worker.
    """

    path: Path
    name: str
    """The path of the array inside the file; empty if the root is the array."""
    dtype: np.dtype
    selection: tuple[range | int, ...]
    """The selected indices along each stored axis."""
    axis_order: tuple[int, ...]
    """The stored axis that corresponds to each axis of the view."""

    @classmethod
    def from_array(cls, path: Path, name: str, array: Any) -> "Volume":
        """Return a view of all of `array`, an open Zarr array or HDF5 dataset."""
        # Reading one sample decompresses its entire chunk.
        require_within_limit(array.chunks or (), "each of its chunks has")
        dtype = np.result_type(array.dtype["real"], np.complex64) if array.dtype.names else array.dtype
        return cls(path.absolute(), name, dtype, tuple(map(range, array.shape)), tuple(range(array.ndim)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(indices) for axis in self.axis_order if isinstance(indices := self.selection[axis], range))

    @property
    def ndim(self) -> int:
        return len(self.axis_order)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Volume":
        selection: list[Any] = list(self.selection)
        for axis, axis_index in zip(self.axis_order, index if isinstance(index, tuple) else (index,)):
            selection[axis] = selection[axis][axis_index]
            if isinstance(selection[axis], range) and selection[axis].step < 0:
                raise ValueError("a stored array is read forwards, with a positive step; reverse it after np.asarray")
        axis_order = tuple(axis for axis in self.axis_order if isinstance(selection[axis], range))
        return replace(self, selection=tuple(selection), axis_order=axis_order)

    def swapaxes(self, axis1: int, axis2: int) -> "Volume":
        axis_order = list(self.axis_order)
        axis_order[axis1], axis_order[axis2] = axis_order[axis2], axis_order[axis1]
        return replace(self, axis_order=tuple(axis_order))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        index = tuple(
            slice(indices.start, indices.stop, indices.step) if isinstance(indices, range) else indices
            for indices in self.selection
        )
        with _open_root(self.path) as root:
            data = read_dataset(root[self.name] if self.name else root, index)
        # The double argsort renumbers the stored axes that remain after integer indexing.
        return np.asarray(np.transpose(data, np.argsort(np.argsort(self.axis_order))), dtype)


def open_volume(path: Path, name: str | None) -> Image:
    """Open the array `name`, or the only image in the file. The result's `data` is a `Volume` of any size."""
    with _open_root(path) as root:
        if is_zarr(path):
            return _open_zarr_image(path, root, name)
        datasets = find_numeric_datasets(root)
        name = select_array_name({key: dataset.shape for key, dataset in datasets.items()}, name)
        attributes = {"/": read_portable_attributes(root), name: read_portable_attributes(datasets[name])}
        data: Any = Volume.from_array(path, name, datasets[name])
        return Image(data, None, metadata={"hdf5": (name, attributes)})


def _open_zarr_image(path: Path, root: Any, name: str | None) -> Image:
    is_array = hasattr(root, "shape")
    arrays = {"": root} if is_array else {key: node for key, node in root.members(None) if hasattr(node, "shape")}
    # OME-Zarr lists the levels of its pyramid from finest to coarsest.
    pyramid = (root.attrs.get("ome", root.attrs).get("multiscales") or [{}])[0]
    levels = {level["path"]: level for level in pyramid.get("datasets", ())}
    name = select_array_name({key: array.shape for key, array in arrays.items()}, name or next(iter(levels), None))
    array = arrays[name]
    if "pickle" in str([getattr(array.metadata, key, ()) for key in ("filters", "compressor", "codecs")]).lower():
        raise ValueError("its chunks are pickled, and unpickling can execute arbitrary code")
    axis_names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    if name in levels:
        axis_names = [axis if isinstance(axis, str) else axis["name"] for axis in pyramid.get("axes", "tczyx")]
    axes = _parse_axis_names(axis_names, array.ndim)
    spacing: dict[str, float] = {}
    for transform in levels.get(name, {}).get("coordinateTransformations", ()):
        spacing |= {axis: size for axis, size in zip(axes or "", transform.get("scale", ())) if axis in "ZYX"}
    data: Any = Volume.from_array(path, name, array)
    return Image(data, axes, None, spacing, {"zarr": (axis_names, dict(array.attrs))})


def _parse_axis_names(axis_names: Any, ndim: int) -> str | None:
    """Return the axis letters, or None unless there are `ndim` distinct, recognised names."""
    letters = [_AXIS_LETTERS.get(str(name).lower()) for name in axis_names or ()]
    return "".join(filter(None, letters)) if len(set(letters) - {None}) == len(letters) == ndim else None
