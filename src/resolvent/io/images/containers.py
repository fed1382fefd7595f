"""Files that contain several named arrays: HDF5, MATLAB and .npz."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from resolvent.io.headers import read_npz_headers
from resolvent.io.images.image import Image, require_loadable, require_within_limit

_NUMERIC_CLASSES = {"double", "single", "logical", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
# MATLAB variables with fewer elements than this are treated as metadata and copied to the output.
_METADATA_SIZE_LIMIT = 1000
_MAX_LISTED_ARRAYS = 12


def select_array_name(shapes: Mapping[str, tuple[int, ...]], name: str | None) -> str:
    """Return the key of the array `name`, or of the only image if `name` is None.

    An image is an array with two or more non-singleton axes. If there is none, vectors are considered, then scalars.
    """
    if name is None:
        images = [key for key, shape in shapes.items() if sum(size > 1 for size in shape) > 1]
        candidates = images or [key for key, shape in shapes.items() if max(shape, default=1) > 1] or list(shapes)
    else:
        candidates = [key for key in shapes if key == name.strip("/")]
    if len(candidates) != 1:
        listing = ", ".join(f"{key} {shape}" for key, shape in list(shapes.items())[:_MAX_LISTED_ARRAYS]) or "none"
        cause = "it does not contain exactly one image" if name is None else f"it has no array {name!r}"
        raise ValueError(f"{cause}; select one as FILE:NAME. Its arrays: {listing}")
    return candidates[0]


def select_loadable_array_name(shapes: Mapping[str, tuple[int, ...]], name: str | None) -> str:
    """Call `select_array_name`, and check that the array is small enough to load into memory."""
    name = select_array_name(shapes, name)
    require_within_limit(shapes[name])
    return name


def find_numeric_datasets(file: Any) -> dict[str, Any]:
    """Return the non-scalar real and complex datasets of an open HDF5 file, by path."""
    nodes: dict[str, Any] = {}
    file.visititems(nodes.__setitem__)
    return {
        name: node
        for name, node in nodes.items()
        if getattr(node, "shape", None) and (node.dtype.kind in "biufc" or node.dtype.names == ("real", "imag"))
    }


def read_dataset(dataset: Any, index: Any = ()) -> np.ndarray:
    """Return `dataset[index]`, converting the (real, imag) records of MATLAB and ISMRMRD to complex numbers."""
    data = dataset[index]
    return data["real"] + 1j * data["imag"] if data.dtype.names else data


def read_portable_attributes(node: Any) -> dict[str, Any]:
    """Return the attributes of an HDF5 node, except object references, which are valid only in their own file."""
    attributes = {key: node.attrs[key] for key in node.attrs}
    return {
        key: value for key, value in attributes.items() if isinstance(value, str) or np.asarray(value).dtype.kind != "O"
    }


def write_hdf5(file: IO[bytes], image: Image) -> None:
    import h5py

    name, attributes_by_node = image.metadata.get("hdf5", ("data", {}))
    with h5py.File(file, "w") as root:
        root[name] = image.with_alpha()
        for node_name, attributes in attributes_by_node.items():
            root[node_name].attrs.update(attributes)


def _read_hdf5_mat_variables(path: Path, name: str | None) -> tuple[str, dict[str, Any]]:
    """Return the name of the image in a version 7.3 file, and that variable together with the small ones."""
    import h5py

    with h5py.File(path, "r") as file:
        datasets = {
            key: dataset
            for key, dataset in find_numeric_datasets(file).items()
            if not key.startswith("#") and dataset.attrs.get("MATLAB_class") not in (b"char", "char")
        }
        # Version 7.3 stores the axes in reverse order.
        name = select_loadable_array_name({key: dataset.shape[::-1] for key, dataset in datasets.items()}, name)
        return name, {
            key: read_dataset(dataset).T
            for key, dataset in datasets.items()
            if key == name or dataset.size < _METADATA_SIZE_LIMIT
        }


def _read_classic_mat_variables(path: Path, name: str | None) -> tuple[str, dict[str, Any]]:
    """Return the name of the image in a file before version 7.3, and that variable together with the small ones."""
    import scipy.io

    listing = scipy.io.whosmat(path)
    name = select_loadable_array_name({key: shape for key, shape, kind in listing if kind in _NUMERIC_CLASSES}, name)
    small_names = [
        key
        for key, shape, kind in listing
        if np.prod(shape) < _METADATA_SIZE_LIMIT and kind in {*_NUMERIC_CLASSES, "char"}
    ]
    variables = scipy.io.loadmat(path, variable_names=[name, *small_names], spmatrix=False)
    # MATLAB stores integer-valued doubles in the narrowest integer type that represents them.
    if (name, "double") in [(key, kind) for key, _, kind in listing] and variables[name].dtype.kind in "iu":
        variables[name] = variables[name].astype(float)
    return name, variables


def read_mat(path: Path, name: str | None) -> Image:
    import h5py

    read_variables = _read_hdf5_mat_variables if h5py.is_hdf5(path) else _read_classic_mat_variables
    name, variables = read_variables(path, name)
    data = variables.pop(name)
    other_variables = {key: value for key, value in variables.items() if key.isidentifier() and not key.startswith("_")}
    return Image(data, None, metadata={"mat": (name.rpartition("/")[2], other_variables)})


def write_mat(file: IO[bytes], image: Image) -> None:
    import scipy.io

    name, other_variables = image.metadata.get("mat", ("x", {}))
    scipy.io.savemat(file, other_variables | {name: image.with_alpha()})


def read_npz(path: Path, name: str | None) -> Image:
    headers = read_npz_headers(path)
    name = select_array_name({key: header.shape for key, header in headers.items()}, name)
    require_loadable(*headers[name])
    with np.load(path, allow_pickle=False) as file:
        return Image(file[name], None, metadata={"npz": name})


def write_npz(file: IO[bytes], image: Image) -> None:
    arrays: dict[str, Any] = {image.metadata.get("npz", "x"): image.with_alpha()}
    np.savez(file, **arrays)
