"""Phantoms made of ellipses, their exact projections, and simulated coil maps."""

import numpy as np

from resolvent.operators.tomography.projection import Projector

Ellipses = list[tuple[float, float, float, float, float, float]]
"""Each ellipse is (added value, semi-axis a, semi-axis b, centre x, centre y, angle in degrees), within [−1, 1]²."""

# The Shepp-Logan head phantom, with Toft's contrasts.
SHEPP_LOGAN_ELLIPSES: Ellipses = [
    (1.0, 0.69, 0.92, 0, 0, 0),
    (-0.8, 0.6624, 0.874, 0, -0.0184, 0),
    (-0.2, 0.11, 0.31, 0.22, 0, -18),
    (-0.2, 0.16, 0.41, -0.22, 0, 18),
    (0.1, 0.21, 0.25, 0, 0.35, 0),
    (0.1, 0.046, 0.046, 0, 0.1, 0),
    (0.1, 0.046, 0.046, 0, -0.1, 0),
    (0.1, 0.046, 0.023, -0.08, -0.605, 0),
    (0.1, 0.023, 0.023, 0, -0.606, 0),
    (0.1, 0.023, 0.046, 0.06, -0.605, 0),
]


def ellipses(size: int, shapes: Ellipses = SHEPP_LOGAN_ELLIPSES) -> np.ndarray:
    """Render `shapes` as a float32 image of `size` x `size` pixels, each the mean of 3 x 3 samples."""
    coordinates = (np.arange(3 * size, dtype=np.float32) + 0.5) / (1.5 * size) - 1
    image = np.zeros((3 * size, 3 * size), np.float32)
    for value, a, b, center_x, center_y, degrees in shapes:
        cosine, sine = float(np.cos(np.radians(degrees))), float(np.sin(np.radians(degrees)))
        x, y = coordinates - center_x, -coordinates[:, None] - center_y
        image[((x * cosine + y * sine) / a) ** 2 + ((y * cosine - x * sine) / b) ** 2 <= 1] += value
    return image.reshape(size, 3, size, 3).mean(axis=(1, 3))


def project_ellipses(projector: Projector, shapes: Ellipses = SHEPP_LOGAN_ELLIPSES) -> np.ndarray:
    """Return the exact line integrals of `shapes` along the rays of `projector`, whose images must be square."""
    half_size = projector.input_shape[-1] / 2
    fan_angles = np.arctan(projector.offsets * projector.inverse_source_distance)
    angles = projector.angles[:, None] - fan_angles
    offsets = projector.offsets * np.cos(fan_angles) / half_size
    sinogram = np.zeros(angles.shape)
    for value, a, b, center_x, center_y, degrees in shapes:
        relative_angles = angles - np.radians(degrees)
        squared_half_width = (a * np.cos(relative_angles)) ** 2 + (b * np.sin(relative_angles)) ** 2
        distance = offsets - center_x * np.cos(angles) - center_y * np.sin(angles)
        amplitude = 2 * half_size * value * a * b / squared_half_width
        sinogram += amplitude * np.sqrt(np.maximum(squared_half_width - distance**2, 0))
    return sinogram.astype(np.float32)


def ring_of_coils(size: int, count: int) -> np.ndarray:
    """Return the maps, (coil, row, column), of `count` coils in a ring around the image, with unit norm per pixel."""
    positions = np.add.outer(1j * np.linspace(-1, 1, size), np.linspace(-1, 1, size))
    offsets = positions - 1.5 * np.exp(2j * np.pi * np.arange(count) / count)[:, None, None]
    maps = 1 / (offsets * abs(offsets))
    return (maps / np.linalg.norm(maps, axis=0)).astype(np.complex64)
