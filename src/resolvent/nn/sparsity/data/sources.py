"""Calibration batches from a directory of images or an array file, read one batch at a time in random order."""

import glob
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from resolvent.io.atomic import require_free_space
from resolvent.io.headers import read_npy_header
from resolvent.io.images.formats import read_image
from resolvent.io.images.image import require_within_limit, wrap_read_errors
from resolvent.nn.sparsity.data.preprocessing import Preprocessing

_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".tif", ".tiff"
_DEFAULT_KEYS = {"images", "inputs", "x", "data"}

BatchReader = Callable[[np.ndarray], Tensor]
"""A function that returns the samples at an array of indices as one batch."""


class BatchLoader:
    """Batches of up to `max_samples` random samples. Shuffling prevents bias from data that is sorted by class."""

    def __init__(self, read_batch: BatchReader, sample_count: int, max_samples: int, batch_size: int) -> None:
        indices = np.random.default_rng(0).permutation(sample_count)[:max_samples]
        self._read_batch = read_batch
        self._batch_indices = np.array_split(indices, -(-len(indices) // batch_size))

    def __len__(self) -> int:
        return len(self._batch_indices)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._read_batch, self._batch_indices)


@contextmanager
def open_batches(
    path: Path,
    key: str | None,
    preprocess: Preprocessing,
    force_preprocessing: bool,
    max_samples: int,
    batch_size: int,
) -> Iterator[BatchLoader]:
    """Yield the batches in a directory of images, an .npy file, or the array `key` of an .npz file.

    `preprocess` is applied to images, and to other arrays only if `force_preprocessing` is True.
    """
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if path.is_dir():
        files = _find_image_files(path)
        yield BatchLoader(_create_file_reader(files, preprocess), len(files), max_samples, batch_size)
        return
    with tempfile.TemporaryDirectory(prefix="resolvent-") as scratch_directory:
        array = _open_memory_map(path, key, scratch_directory)
        read_batch = _create_array_reader(path, array, preprocess, force_preprocessing)
        yield BatchLoader(read_batch, len(array), max_samples, batch_size)


def _find_image_files(directory: Path) -> list[Path]:
    files = [
        Path(path)
        # Unlike Path.rglob, this follows symbolic links and omits hidden files.
        for path in sorted(glob.glob(f"{glob.escape(str(directory))}/**", recursive=True))
        if path.lower().endswith(_IMAGE_SUFFIXES) and os.path.isfile(path)
    ]
    if not files:
        raise ValueError(f"{directory} holds no images; their suffix must be one of {', '.join(_IMAGE_SUFFIXES)}")
    return files


def _create_file_reader(files: list[Path], preprocess: Preprocessing) -> BatchReader:
    first_path_by_shape: dict[torch.Size, Path] = {}

    def read_sample(path: Path) -> Tensor:
        image = read_image(path)
        data = image.data if image.channel_axis is None else np.moveaxis(image.data, image.channel_axis, -1)
        if data.ndim != 2 + (image.channel_axis is not None) or data.dtype.kind == "c":
            raise ValueError(f"{path} must be a single real 2-D image, got {data.dtype} of shape {data.shape}")
        tensor = preprocess(data, path)
        first_path_by_shape.setdefault(tensor.shape, path)
        if len(first_path_by_shape) > 1:
            shapes = [f"{name} is {' x '.join(map(str, shape))}" for shape, name in first_path_by_shape.items()]
            raise ValueError(f"the images must have one shape, but {' and '.join(shapes)}; --size resizes them")
        return tensor

    return lambda indices: torch.stack([read_sample(files[index]) for index in indices])


def _open_memory_map(path: Path, key: str | None, scratch_directory: str) -> np.ndarray:
    """Memory-map the samples, extracting them to `scratch_directory` first if `path` is an archive.

    A memory map reads only the samples that are used, and rejects pickled objects.
    """
    if path.suffix.lower() not in (".npz", ".npy"):
        raise ValueError(f"{path} must be a directory of images, an .npz or an .npy file")
    with wrap_read_errors(path, "samples"), path.open("rb") as file:
        npy_path = path
        if path.suffix.lower() == ".npy":
            require_within_limit(read_npy_header(file).shape[1:], "each sample has")
        else:
            archive = zipfile.ZipFile(file)
            member = _select_member(archive.namelist(), key)
            header = read_npy_header(archive.open(member))
            require_within_limit(header.shape[1:], "each sample has")
            require_free_space(Path(scratch_directory), header.nbytes, "unpacking it")
            npy_path = Path(archive.extract(member, scratch_directory))
        array = np.lib.format.open_memmap(npy_path, mode="r")
    if array.dtype.kind not in "biuf" or array.ndim < 2 or not array.size:
        raise ValueError(
            f"{path} must hold real samples along its first axis, got {array.dtype} of shape {array.shape}"
        )
    return array


def _select_member(members: list[str], key: str | None) -> str:
    """Return the archive member named `key` or, without a key, the only member or the one with a default name."""
    names = [member.removesuffix(".npy") for member in members]
    matches = [name for name in names if (name == key if key else len(names) == 1 or name.lower() in _DEFAULT_KEYS)]
    if len(matches) != 1:
        raise ValueError(f"--key must name the inputs among its arrays: {', '.join(names) or 'it has none'}")
    return members[names.index(matches[0])]


def _create_array_reader(
    path: Path, array: np.ndarray, preprocess: Preprocessing, force_preprocessing: bool
) -> BatchReader:
    has_image_shape = array.ndim in (3, 4)
    if force_preprocessing and not has_image_shape:
        raise ValueError(f"--size, --mean and --std apply to images, but {path} has shape {array.shape}")
    if force_preprocessing or (has_image_shape and array.dtype.kind == "u" and array.itemsize <= 2):
        # The channel axis is the shorter of axes 1 and 3.
        images = np.moveaxis(array, 1, -1) if array.ndim == 4 and array.shape[1] < array.shape[3] else array
        return lambda indices: torch.stack([preprocess(images[i], f"sample {i} of {path}") for i in indices])

    def read_batch(indices: np.ndarray) -> Tensor:
        batch = array[indices]
        nonfinite_indices = indices[~np.isfinite(batch).reshape(len(batch), -1).all(1)]
        if len(nonfinite_indices):
            raise ValueError(f"sample {nonfinite_indices[0]} of {path} contains NaN or infinity")
        return torch.from_numpy(batch.astype(np.int64 if batch.dtype.kind in "iu" else batch.dtype.type, order="C"))

    return read_batch
