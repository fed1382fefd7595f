"""Reading and writing of NIfTI files."""

import gzip
from pathlib import Path
from typing import IO

import numpy as np

from resolvent.backend.optional_dependencies import import_optional
from resolvent.io.images.image import Image, require_within_limit

_AXIS_ORDER = "XYZTC"


def read_nifti(path: Path) -> Image:
    volume = import_optional("nibabel", "formats").load(path, mmap=False)
    require_within_limit(volume.shape)
    if len(volume.shape) > len(_AXIS_ORDER):
        raise ValueError(f"it has {len(volume.shape)} axes, but only 5 are supported: space, time and components")
    data = np.asarray(volume.dataobj)
    stored_dtype = volume.get_data_dtype()
    if data.dtype.itemsize != stored_dtype.itemsize:
        # nibabel applies the slope and intercept in float64, but float32 suffices for 16-bit data.
        data = data.astype(np.result_type(stored_dtype, np.float32))
    spacing = dict(zip("XYZ", map(float, volume.header.get_zooms())))
    return Image(data, _AXIS_ORDER[: data.ndim], None, spacing, {"nifti": volume.header, "affine": volume.affine})


def _encode_nifti(image: Image) -> bytes:
    nibabel = import_optional("nibabel", "formats")
    data = image.data
    axes = image.axes or ""
    if axes and set(axes) <= set(_AXIS_ORDER) and (len(axes) > 2 or "affine" in image.metadata):
        output_axes = _AXIS_ORDER[: max(map(_AXIS_ORDER.index, axes)) + 1]
        data = data.transpose([axes.index(letter) for letter in output_axes if letter in axes])
        data = np.expand_dims(data, tuple(index for index, letter in enumerate(output_axes) if letter not in axes))
    affine = image.metadata.get("affine", np.diag([*(image.spacing.get(axis, 1.0) for axis in "XYZ"), 1.0]))
    header = image.metadata.get("nifti")
    image_class = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    return bytes(image_class(data, affine, header, dtype=data.dtype).to_bytes())


def write_nifti(file: IO[bytes], image: Image) -> None:
    file.write(_encode_nifti(image))


def write_compressed_nifti(file: IO[bytes], image: Image) -> None:
    file.write(gzip.compress(_encode_nifti(image), compresslevel=1, mtime=0))
