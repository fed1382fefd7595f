"""Reading and writing of PNG and JPEG files."""

import threading
from io import BytesIO
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
import PIL.Image
import PIL.PngImagePlugin

from resolvent.io.images.image import Image, require_within_limit

_EXIF_ORIENTATION_TAG = 0x0112
# By EXIF orientation: whether to transpose, and then which axes to flip, to make the image upright.
_ORIENTATION_TRANSFORMS: dict[int, tuple[bool, int | tuple[int, ...]]] = {
    2: (False, 1),
    3: (False, (0, 1)),
    4: (False, 0),
    5: (True, ()),
    6: (True, 1),
    7: (True, (0, 1)),
    8: (True, 0),
}
# The PNG signature and the IHDR chunk.
_PNG_HEADER_BYTES = 33
_pixel_limit_lock = threading.Lock()


def _open_without_pixel_limit(path: Path) -> PIL.Image.Image:
    """Open a file with Pillow's size limit disabled, because `require_within_limit` applies instead.

    Pillow's limit is process-wide, so it is restored as soon as the header has been read.
    """
    with _pixel_limit_lock:
        limit = PIL.Image.MAX_IMAGE_PIXELS
        PIL.Image.MAX_IMAGE_PIXELS = None
        try:
            return PIL.Image.open(path, formats=["PNG", "JPEG"])
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = limit


def read_png_or_jpeg(path: Path) -> Image:
    """Read a grey or RGB image and apply its EXIF orientation."""
    with _open_without_pixel_limit(path) as file:
        require_within_limit((file.height, file.width, len(file.getbands())))
        if file.format == "PNG":
            if getattr(file, "n_frames", 1) > 1:
                raise ValueError("it is an animation; save its frames as a TIFF stack")
            # Pillow would truncate 16-bit colour to 8 bits.
            data = imagecodecs.png_decode(path.read_bytes())
        else:
            data = np.asarray(file.convert("RGB") if file.mode == "CMYK" else file)
        exif = file.getexif()
        text = dict(getattr(file, "text", {}))
        preserved_keys = ("dpi",) if file.mode == "CMYK" else ("dpi", "icc_profile")
        save_options = {key: file.info[key] for key in preserved_keys if file.info.get(key)}
        has_grey_palette = file.mode == "P" and np.all(data[..., :3] == data[..., :1])
    transpose, flipped_axes = _ORIENTATION_TRANSFORMS.get(exif.pop(_EXIF_ORIENTATION_TAG, 1), (False, ()))
    data = np.flip(data.swapaxes(0, 1) if transpose else data, flipped_axes)
    if len(exif):
        save_options["exif"] = exif.tobytes()
    alpha = None
    if data.ndim == 3 and data.shape[2] in (2, 4):
        data, alpha = data[..., :-1], data[..., -1:]
    if data.ndim == 3 and (data.shape[2] == 1 or has_grey_palette):
        data = data[..., 0]
    return Image(data, "YXC"[: data.ndim], alpha, metadata={"pillow": save_options, "text": text})


def _move_channels_last(data: np.ndarray, channel_axis: int | None) -> np.ndarray:
    data = data if channel_axis is None else np.moveaxis(data, channel_axis, -1)
    return np.ascontiguousarray(data[..., 0] if data.shape[2:] == (1,) else data)


def write_png(file: IO[bytes], image: Image) -> None:
    # On restored images, zlib's default strategy takes three times as long as run-length coding and compresses less.
    encoded = imagecodecs.png_encode(
        _move_channels_last(image.with_alpha(), image.channel_axis),
        filter=imagecodecs.PNG.FILTER.PAETH,
        strategy=imagecodecs.PNG.STRATEGY.RLE,
    )
    text = PIL.PngImagePlugin.PngInfo()
    for key, value in image.metadata.get("text", {}).items():
        text.add_text(key, value)
    # Pillow cannot write 16-bit colour. It writes a one-pixel file, whose metadata chunks are copied after the header.
    buffer = BytesIO()
    PIL.Image.new("L", (1, 1)).save(buffer, "PNG", pnginfo=text, **image.metadata.get("pillow", {}))
    metadata_chunks = buffer.getvalue()[_PNG_HEADER_BYTES : buffer.getvalue().rindex(b"IDAT") - 4]
    file.write(encoded[:_PNG_HEADER_BYTES] + metadata_chunks + encoded[_PNG_HEADER_BYTES:])


def write_jpeg(file: IO[bytes], image: Image) -> None:
    pillow_image = PIL.Image.fromarray(_move_channels_last(image.data, image.channel_axis))
    pillow_image.save(file, "JPEG", quality=95, subsampling=0, **image.metadata.get("pillow", {}))
