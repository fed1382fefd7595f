"""Thresholding and radial projections, for real and complex arrays and tensors."""

import numpy as np

from resolvent.backend.arrays import (
    Array,
    clip,
    compute_squared_modulus,
    get_namespace,
    is_complex,
    is_gradient_tracked,
    is_tensor,
)
from resolvent.backend.elementwise import move_towards_clipped, subtract_clipped
from resolvent.backend.vectors import norm


def safe_sqrt(squares: Array) -> Array:
    """Return the square root, with an autograd derivative of zero rather than NaN at zero."""
    if isinstance(squares, np.ndarray | np.generic):
        return np.sqrt(squares)
    if not is_gradient_tracked(squares):
        return squares.sqrt()
    return (squares + (squares == 0)).sqrt() * (squares > 0)


def compute_ball_scaling(norms: Array, radius: Array) -> Array:
    """Return min(1, radius/norms), the factors that project vectors with these norms onto a ball."""
    if is_tensor(norms) and isinstance(radius, float) and radius > 1e-30:
        return radius / norms.clamp(min=radius)
    xp = get_namespace(norms)
    is_outside = norms > radius
    return xp.where(is_outside, radius / xp.where(is_outside, norms, 1.0), 1.0)


def compute_l2_ball_scaling(x: Array, radius: Array) -> Array:
    """Return min(1, radius/‖x‖₂), the factor that projects the full array onto a ball."""
    if is_tensor(x):
        return compute_ball_scaling(safe_sqrt(compute_squared_modulus(x).sum()), radius)
    return radius / length if (length := norm(x)) > radius else 1.0


def clip_modulus(x: Array, radius: Array) -> Array:
    """Limit the modulus of each entry to `radius`, preserving its sign or phase."""
    return x * compute_ball_scaling(abs(x), radius) if is_complex(x) else move_towards_clipped(x, -radius, radius)


def soft_threshold(x: Array, threshold: Array) -> Array:
    """Reduce the modulus of each entry by `threshold`, but not below zero."""
    if is_complex(x):
        moduli = abs(x)
        return x * (clip(moduli - threshold, lower=0.0) / (moduli + (moduli == 0)))
    return subtract_clipped(x, -threshold, threshold)
