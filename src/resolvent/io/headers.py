"""The shapes and dtypes that .npy and .npz files declare, read without loading the arrays."""

import math
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZipFile, is_zipfile

import numpy as np


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_npy_header(stream: IO[bytes]) -> ArrayHeader:
    """Read the header of a .npy stream, and leave the stream at the first byte of the data."""
    version = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return ArrayHeader(shape, dtype)


def read_npz_headers(path: Path) -> dict[str, ArrayHeader]:
    """Return the header of every array in an .npz file, by name."""
    if not is_zipfile(path):
        raise ValueError("it is truncated or damaged")
    headers = {}
    with ZipFile(path) as archive:
        for member in archive.namelist():
            if not member.endswith(".npy"):
                raise ValueError("it is a ZIP archive but not an .npz file; save a workbook as CSV")
            with archive.open(member) as stream:
                headers[member.removesuffix(".npy")] = read_npy_header(stream)
    return headers
