"""Rendering of image planes and convergence curves as PNG bytes."""

from io import BytesIO

import matplotlib
import numpy as np
import PIL.Image
from matplotlib.figure import Figure

from resolvent.fixedpoint.result import Result
from resolvent.io.images.image import Image
from resolvent.io.images.png_jpeg import write_png

_MAX_DISPLAY_SIZE = 1600
# Errors are clipped to this value, because a logarithmic axis cannot show zero.
_MIN_PLOTTED_ERROR = 1e-17


def _encode_figure(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def downsample_for_display(plane: np.ndarray) -> np.ndarray:
    """Average blocks of a grey or RGB plane until no side exceeds `_MAX_DISPLAY_SIZE`. NaN counts as zero."""
    factor = -(-max(plane.shape[:2]) // _MAX_DISPLAY_SIZE)
    if plane.ndim == 1 or factor == 1:
        return plane
    channels = np.moveaxis(np.atleast_3d(plane), -1, 0)
    means = [np.asarray(PIL.Image.fromarray(np.nan_to_num(channel)).reduce(factor)) for channel in channels]
    return np.stack(means, axis=-1) if plane.ndim == 3 else means[0]


def render_plane(plane: np.ndarray, black: float, white: float, colour_map: str | None = None) -> bytes:
    """Render a grey or RGB plane with the display range [black, white]. A 1-D signal is plotted as a curve."""
    if plane.ndim == 1:
        figure = Figure(figsize=(5, 3), layout="constrained")
        figure.subplots().plot(plane, linewidth=1)
        return _encode_figure(figure)
    normalised = np.clip(np.nan_to_num((plane - black) / (white - black or 1.0), nan=0.0), 0, 1)
    if colour_map:
        levels = matplotlib.colormaps[colour_map](normalised, bytes=True)[..., :3]
    else:
        levels = np.rint(255 * normalised).astype(np.uint8)
    buffer = BytesIO()
    write_png(buffer, Image(levels, "YXC"[: levels.ndim]))
    return buffer.getvalue()


def plot_convergence(result: Result, tol: float) -> bytes:
    """Plot the error at each convergence check. The axis label says whether it is a duality gap or an estimate."""
    # Automatic layout and mathtext tick labels would take four times as long, for every file of a batch.
    figure = Figure(figsize=(6, 3.2))
    axes = figure.add_axes((0.17, 0.15, 0.8, 0.82))
    errors = np.maximum(result.history.residual, _MIN_PLOTTED_ERROR)
    axes.semilogy(result.history.iteration, errors, marker="o", markersize=4)
    axes.axhline(max(tol, _MIN_PLOTTED_ERROR), color="grey", linestyle="--", label=f"tol = {tol:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    quantity = "distance to the limit" if result.objective is None else "objective error"
    measure = "estimated" if result.gap is None else "duality gap"
    axes.set(xlabel="iteration", ylabel=f"relative {quantity}\n({measure})")
    axes.legend()
    return _encode_figure(figure)
