"""The training images of a denoiser, and random patches of them."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from resolvent.io.batch import list_image_files
from resolvent.io.images.formats import read_image
from resolvent.io.images.image import LUMA_WEIGHTS

_LUMA_WEIGHTS = np.array(LUMA_WEIGHTS, np.float32)
MAX_VALUE_COUNT = 2**31


def _read_planes(path: Path, grey: bool) -> list[np.ndarray]:
    """Read each plane of an image or a stack as a float32 array (channels, height, width) with values in [0, 1]."""
    image = read_image(path)
    data = image.data
    channel_axis = image.channel_axis
    if data.dtype.kind == "c" or data.ndim - (channel_axis is not None) < 2:
        raise ValueError(f"{path} must be a real image with two spatial axes, got {data.dtype} of shape {data.shape}")
    if not np.isfinite(data).all():
        raise ValueError(f"{path} contains NaN or infinity")
    if image.axes is None and data.ndim == 3 and data.shape[-1] == 3:
        channel_axis = -1
    data = np.moveaxis(data, channel_axis, -3) if channel_axis is not None else data[..., None, :, :]
    # Integer types wider than 8 bits seldom use their full range, and floats may be in any units.
    values = (data / 255 if data.dtype == np.uint8 else _rescale_to_unit_range(data.astype(float))).astype(np.float32)
    if values.shape[-3] == 3 and grey:
        values = np.tensordot(_LUMA_WEIGHTS, values, (0, -3))[..., None, :, :]
    return list(values.reshape(-1, 3 if values.shape[-3] == 3 else 1, *values.shape[-2:]))


def _rescale_to_unit_range(data: np.ndarray) -> np.ndarray:
    return (data - data.min()) / (np.ptp(data) or 1.0)


def _compute_mean_gradient(plane: np.ndarray) -> float:
    return float(np.hypot(np.diff(plane, axis=1)[:, :, 1:], np.diff(plane, axis=2)[:, 1:]).mean())


class PatchDataset:
    """The images in `directories`, in memory. They stay in colour only if all are in colour and `grey` is False."""

    def __init__(self, directories: Sequence[Path], patch_side: int, grey: bool = False) -> None:
        for directory in directories:
            if not directory.is_dir():
                raise ValueError(f"{directory} is not a directory")
        self.files = list_image_files(directories)
        planes: list[np.ndarray] = []
        value_count = 0
        for path in self.files:
            file_planes = _read_planes(path, grey)
            planes += file_planes
            value_count += sum(plane.size for plane in file_planes)
            if value_count > MAX_VALUE_COUNT:
                raise ValueError(f"the images exceed the limit of {MAX_VALUE_COUNT:,} values; use fewer images")
        self.channels = min(map(len, planes))
        planes = [
            plane if len(plane) == self.channels else np.tensordot(_LUMA_WEIGHTS, plane, 1)[None] for plane in planes
        ]
        self.planes = [plane for plane in planes if min(plane.shape[1:]) >= patch_side]
        if not self.planes:
            raise ValueError(f"no image is as large as a patch, {patch_side} x {patch_side}; choose a smaller patch")
        self.patch_side = patch_side
        areas = np.array([plane[0].size for plane in self.planes], float)
        self._probabilities = areas / areas.sum()
        self._mean_gradients = np.array([_compute_mean_gradient(plane) for plane in self.planes], np.float32)

    def sample_patches(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return `count` randomly rotated and mirrored patches, and the mean gradient magnitude of their images."""
        indices = rng.choice(len(self.planes), count, p=self._probabilities)
        side = self.patch_side
        patches = []
        for index in indices:
            plane = self.planes[index]
            top, left = (rng.integers(size - side + 1) for size in plane.shape[1:])
            patch = np.rot90(plane[:, top : top + side, left : left + side], int(rng.integers(4)), (1, 2))
            patches.append(patch[:, ::-1] if rng.random() < 0.5 else patch)
        return torch.from_numpy(np.stack(patches)), torch.from_numpy(self._mean_gradients[indices]).reshape(-1, 1, 1, 1)

    def compute_digest(self) -> str:
        """Return the SHA-256 digest of the pixel values."""
        digest = hashlib.sha256()
        for plane in self.planes:
            digest.update(plane.tobytes())
        return digest.hexdigest()
