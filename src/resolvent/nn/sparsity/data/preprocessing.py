"""Conversion of an image to the input that a model expects."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from resolvent.io.images.image import LUMA_WEIGHTS, require_within_limit


@dataclass(frozen=True)
class Preprocessing:
    """Channel conversion, central cropping, resizing and normalisation. None leaves `channels` or `size` unchanged."""

    channels: int | None = None
    size: tuple[int, ...] | None = None
    """Height and width in pixels, or one number for both."""
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    crop: float = 1.0
    """The fraction of the resized image's side length that is retained."""

    def __post_init__(self) -> None:
        if self.size is not None:
            if len(self.size) > 2 or min(self.size) < 1:
                raise ValueError(f"--size takes one or two integers above 0, as in 224 or 240,320; got {self.size}")
            require_within_limit(self.size if len(self.size) == 2 else self.size * 2, "--size requests")
        if not np.isfinite([*self.mean, *self.std]).all() or min(self.std) <= 0:
            raise ValueError(f"--mean and --std must be finite, and --std above 0; got {self.mean} and {self.std}")

    @classmethod
    def from_model(cls, model: nn.Module, **overrides: Any) -> "Preprocessing":
        """Infer the fields from the model's first layer and its timm configuration, then apply `overrides`."""
        first_layer = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)), None)
        channels = first_layer.in_channels if isinstance(first_layer, nn.Conv2d) else None
        if config := getattr(model, "pretrained_cfg", None):
            inferred = cls(channels, tuple(config["input_size"][1:]), config["mean"], config["std"], config["crop_pct"])
        else:
            inferred = cls(channels)
        return replace(inferred, **overrides)

    def __call__(self, image: np.ndarray, name: object) -> Tensor:
        """Convert a channels-last `image` to (channels, height, width). Unsigned integers are scaled to [0, 1].

        `name` identifies the image in error messages.
        """
        max_value = np.iinfo(image.dtype).max if image.dtype.kind == "u" else 1
        tensor = torch.from_numpy(np.atleast_3d(image).astype(np.float32, order="C")).movedim(-1, 0) / max_value
        if not tensor.isfinite().all():
            raise ValueError(f"{name} contains NaN or infinity")
        tensor = self._crop_and_resize(self._convert_channels(tensor, name))
        if {len(self.mean), len(self.std)} - {1, len(tensor)}:
            raise ValueError(
                f"--mean and --std take one number, or one for each of the {len(tensor)} channels; "
                f"got {len(self.mean)} and {len(self.std)}"
            )
        return (tensor - torch.tensor(self.mean)[:, None, None]) / torch.tensor(self.std)[:, None, None]

    def _convert_channels(self, tensor: Tensor, name: object) -> Tensor:
        match len(tensor), self.channels or len(tensor):
            case 1, expected:
                return tensor.expand(expected, -1, -1)
            case 3, 1:
                return torch.tensordot(torch.tensor([LUMA_WEIGHTS]), tensor, 1)
            case actual, expected if actual != expected:
                raise ValueError(f"{name} has {actual} channels, but the model takes {expected}")
        return tensor

    def _crop_and_resize(self, tensor: Tensor) -> Tensor:
        """Crop the largest central window with the aspect ratio of `size`, shrunk by `crop`, and resize it."""
        if self.size is None:
            return tensor
        output_size = np.broadcast_to(self.size, 2)
        input_size = np.array(tensor.shape[1:])
        window = np.rint(output_size * self.crop / (output_size / input_size).max()).clip(1, input_size).astype(int)
        top, left = (input_size - window) // 2
        height, width = window
        cropped = tensor[None, :, top : top + height, left : left + width]
        return nn.functional.interpolate(cropped, output_size.tolist(), mode="bicubic", antialias=True)[0]
