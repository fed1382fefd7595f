"""The registry of image formats, and readers that select a format by file suffix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from resolvent.io.headers import read_npy_header
from resolvent.io.images import containers
from resolvent.io.images.chunked_input import is_zarr, open_volume
from resolvent.io.images.dicom import is_dicom, read_dicom, write_dicom
from resolvent.io.images.fits import read_fits, write_fits
from resolvent.io.images.image import Image, require_file, require_loadable, require_within_limit, wrap_read_errors
from resolvent.io.images.nifti import read_nifti, write_compressed_nifti, write_nifti
from resolvent.io.images.png_jpeg import read_png_or_jpeg, write_jpeg, write_png
from resolvent.io.images.tiff import read_tiff, write_tiff


def _read_npy(path: Path) -> Image:
    with path.open("rb") as file:
        require_loadable(*read_npy_header(file))
    return Image(np.load(path, allow_pickle=False), None)


def _write_npy(file: IO[bytes], image: Image) -> None:
    np.save(file, image.with_alpha(), allow_pickle=False)


def _read_volume(path: Path, name: str | None) -> Image:
    image = open_volume(path, name)
    require_loadable(image.data.shape, image.data.dtype, f"{path} declares")
    return replace(image, data=np.asarray(image.data))


@dataclass(frozen=True)
class Format:
    """The reader, writer and capabilities of a file format."""

    name: str
    read: Callable[..., Image]
    write: Any
    """A function of an open binary file and an `Image`. None for Zarr, which is a directory."""
    widest_dtype: type | None = None
    """For PNG and JPEG, the widest dtype that the format stores. None if it stores any array."""
    supports_alpha: bool = True
    supports_complex: bool = True
    has_members: bool = False
    """Whether a file can contain several arrays, so that `read` also takes the name of one."""
    library: str | None = None
    """The module from the extra `formats` that the format requires."""


DICOM = Format("DICOM", read_dicom, write_dicom, supports_alpha=False, supports_complex=False, library="pydicom")
ZARR = Format("Zarr", _read_volume, None, supports_alpha=False, has_members=True, library="zarr")
_HDF5 = Format("HDF5", _read_volume, containers.write_hdf5, has_members=True)
_NIFTI = Format("NIfTI", read_nifti, write_nifti, supports_alpha=False, library="nibabel")
_FORMAT_TABLE = {
    (".png",): Format("PNG", read_png_or_jpeg, write_png, np.uint16),
    (".jpg", ".jpeg"): Format("JPEG", read_png_or_jpeg, write_jpeg, np.uint8, supports_alpha=False),
    (".tif", ".tiff"): Format("TIFF", read_tiff, write_tiff),
    (".npy",): Format("NumPy", _read_npy, _write_npy),
    (".npz",): Format("NumPy", containers.read_npz, containers.write_npz, has_members=True),
    (".h5", ".hdf5", ".hdf"): _HDF5,
    (".zarr",): ZARR,
    (".mat",): Format("MATLAB", containers.read_mat, containers.write_mat, has_members=True),
    (".fits", ".fit", ".fts"): Format(
        "FITS", read_fits, write_fits, supports_complex=False, has_members=True, library="astropy"
    ),
    (".nii",): _NIFTI,
    (".nii.gz",): replace(_NIFTI, write=write_compressed_nifti),
    (".dcm", ".ima"): DICOM,
}
_FORMATS_BY_SUFFIX = {suffix: file_format for suffixes, file_format in _FORMAT_TABLE.items() for suffix in suffixes}


def get_format_suffix(path: Path) -> str:
    """Return the suffix that identifies the format, in the letter case of `path`, or "" if no format matches."""
    return next((path.name[-len(suffix) :] for suffix in _FORMATS_BY_SUFFIX if path.name.lower().endswith(suffix)), "")


def get_format(path: Path) -> Format:
    if is_zarr(path):
        return ZARR
    suffix = get_format_suffix(path)
    if not suffix:
        raise ValueError(f"{path}: the suffix must be one of {', '.join(_FORMATS_BY_SUFFIX)}")
    return _FORMATS_BY_SUFFIX[suffix.lower()]


def split_member(spec: Path) -> tuple[Path, str | None]:
    """Split FILE:NAME into the file and the name of an array in it. Any other path gives (spec, None)."""
    prefix, colon, name = str(spec).rpartition(":")
    file = Path(prefix)
    is_member = colon and not spec.exists() and (file.is_file() or (file.is_dir() and is_zarr(file)))
    return (file, name) if is_member else (spec, None)


def is_chunked_format(path: Path) -> bool:
    """Return whether `path` is Zarr or HDF5, which can be read and written chunk by chunk."""
    return is_zarr(path) or _FORMATS_BY_SUFFIX.get(get_format_suffix(path).lower()) is _HDF5


def open_image(spec: Path) -> Image:
    """Like `read_image`, but the data of a Zarr or HDF5 file is a lazy `Volume`."""
    path, member = split_member(spec)
    return _validate_image(open_volume(path, member), path) if is_chunked_format(path) else read_image(spec)


def read_image(spec: Path) -> Image:
    """Load the image `spec`, a path or FILE:NAME, into memory."""
    path, member = split_member(spec)
    if is_chunked_format(path) and (path.is_dir() if is_zarr(path) else path.is_file() and path.stat().st_size):
        return _validate_image(_read_volume(path, member), path)
    require_file(path)
    file_format = DICOM if not get_format_suffix(path) and is_dicom(path) else get_format(path)
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    if member is not None and not file_format.has_members:
        raise ValueError(f"{path} contains a single image, so the array {member!r} cannot be selected")
    with wrap_read_errors(path, file_format.name):
        image = file_format.read(path, member) if file_format.has_members else file_format.read(path)
    return _validate_image(image, path)


def _validate_image(image: Image, path: Path) -> Image:
    if image.data.dtype.kind not in "biufc" or not image.data.size or not image.data.ndim:
        raise ValueError(f"{path} contains no image, but {image.data.dtype} of shape {image.data.shape}")
    return image


def read_stack(specs: Sequence[Path], lazily: bool = False) -> Image:
    """Read one file, or several as the slices of a volume. `lazily` applies `open_image` to a single file.

    DICOM slices are sorted by position. Other files are stacked in the order of `specs`.
    """
    if len(specs) == 1:
        return open_image(specs[0]) if lazily else read_image(specs[0])
    if all(spec.is_file() and is_dicom(spec) for spec in specs):
        with wrap_read_errors(specs[0].parent, "a DICOM series"):
            return read_dicom(*specs)
    first = read_image(specs[0])
    require_within_limit((len(specs), *first.data.shape), "the stack would have")
    data = np.empty((len(specs), *first.data.shape), first.data.dtype)
    for index, spec in enumerate(specs):
        plane = read_image(spec).data
        if (plane.shape, plane.dtype) != (first.data.shape, first.data.dtype):
            raise ValueError(
                f"cannot stack {spec} ({plane.dtype} of shape {plane.shape}) "
                f"with {specs[0]} ({first.data.dtype} of shape {first.data.shape})"
            )
        data[index] = plane
    axes = first.axes and ("T" if "Z" in first.axes else "Z") + first.axes
    metadata = {"tiff": first.metadata["tiff"]} if "tiff" in first.metadata else {}
    return Image(data, axes, None, first.spacing, metadata)
