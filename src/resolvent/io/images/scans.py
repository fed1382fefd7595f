"""Raw scans in HDF5: Data Exchange for CT, fastMRI for MRI."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resolvent.io.images.chunked_input import Volume
from resolvent.io.images.containers import read_portable_attributes
from resolvent.io.images.image import require_within_limit, wrap_read_errors

_RECONSTRUCTION_SIZE_PATTERN = r"reconSpace>\s*<\S*matrixSize>\s*<\S*x>(\d+)</\S*x>\s*<\S*y>(\d+)<"


class Projections(NamedTuple):
    """A CT scan. `data` and the flat and dark fields have the axes (row, frame, detector)."""

    data: np.ndarray
    flat: np.ndarray | None = None
    dark: np.ndarray | None = None
    angles: np.ndarray | None = None
    unit: str = ""
    """The unit of `angles` as the file spells it; empty if the file has none."""


class KSpace(NamedTuple):
    """An MRI scan."""

    data: np.ndarray
    """The samples, with the axes (slice, coil, row, column)."""
    size: tuple[int, ...] | None
    """The shape of the reconstructed image without oversampling, if the header specifies it."""
    attributes: dict[str, Any]


def _decode_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _load_dataset(dataset: Any) -> Any:
    require_within_limit(dataset.shape, f"{dataset.name} declares")
    return dataset[()]


def has_dataset(path: Path, dataset_name: str) -> bool:
    """Return whether `path` is an HDF5 file, other than a MATLAB one, that contains `dataset_name`."""
    import h5py

    if not (path.is_file() and h5py.is_hdf5(path)) or path.suffix.lower() == ".mat":
        return False
    with wrap_read_errors(path, "HDF5"), h5py.File(path, "r") as file:
        return dataset_name in file


def _select_slices(path: Path, dataset: Any, axis: int, selection: slice, lazily: bool = False) -> Any:
    """Return `selection` along `axis` of `dataset`, as a `Volume` if `lazily` is set and otherwise as an array."""
    indices = range(dataset.shape[axis])[selection]
    if not indices or indices.step < 0:
        raise ValueError(f"the selection contains none of its {dataset.shape[axis]} slices, or has a negative step")
    view = Volume.from_array(path, dataset.name, dataset)[(slice(None),) * axis + (selection,)]
    if lazily:
        return view
    require_within_limit(view.shape)
    return np.asarray(view)


def read_exchange(path: Path, rows: slice, lazily: bool = False) -> Projections:
    """Read the detector rows `rows` of a Data Exchange file. If `lazily` is set, 3-D datasets are `Volume` views."""
    import h5py

    def read_frames(name: str) -> Any:
        if name not in group or not group[name].size:
            return None
        dataset = group[name]
        if dataset.ndim == 2 and name != "data":
            return _load_dataset(dataset)[rows, None]
        if dataset.ndim != 3:
            raise ValueError(f"exchange/{name} has shape {dataset.shape}, expected (angle, row, detector)")
        if _decode_text(dataset.attrs.get("axes", "")).startswith("y:"):
            return _select_slices(path, dataset, 0, rows, lazily)
        return _select_slices(path, dataset, 1, rows, lazily).swapaxes(0, 1)

    with wrap_read_errors(path, "Data Exchange"), h5py.File(path, "r") as file:
        group = file["exchange"]
        theta = group.get("theta")
        has_angles = theta is not None and theta.size
        angles = _load_dataset(theta) if has_angles else None
        unit = _decode_text(theta.attrs.get("units", "")) if has_angles else ""
        return Projections(read_frames("data"), read_frames("data_white"), read_frames("data_dark"), angles, unit)


def read_fastmri(path: Path, slices: slice) -> KSpace:
    """Read the slices `slices` of a single-coil or multi-coil fastMRI file."""
    import h5py

    with wrap_read_errors(path, "fastMRI"), h5py.File(path, "r") as file:
        if file["kspace"].ndim not in (3, 4):
            raise ValueError(f"kspace has shape {file['kspace'].shape}, expected (slice, [coil,] row, column)")
        data = _select_slices(path, file["kspace"], 0, slices)
        header = file.get("ismrmrd_header")
        match = None if header is None else re.search(_RECONSTRUCTION_SIZE_PATTERN, _decode_text(_load_dataset(header)))
        size = tuple(map(int, match.groups())) if match else None
        return KSpace(data if data.ndim == 4 else data[:, None], size, read_portable_attributes(file))
