"""Small images, and file access that is independent of `resolvent.io`."""

from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import skimage.data
import tifffile

RGB = skimage.data.astronaut()[80:128, 190:246]
GREY = RGB[..., 1].copy()


def save_image(name, data):
    if name.lower().endswith("png"):
        Path(name).write_bytes(imagecodecs.png_encode(data))
    elif name.lower().endswith("npy"):
        np.save(name, data)
    elif name.lower().endswith("jpg"):
        PIL.Image.fromarray(data).save(name, quality=95)
    else:
        tifffile.imwrite(name, data, compression="lzw", photometric="rgb" if data.shape[-1] == 3 else "minisblack")


def load_image(name):
    return np.load(name) if name.endswith("npy") else imagecodecs.imread(name)
