"""The self-contained HTML report."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from resolvent.backend.arrays import to_numpy
from resolvent.imaging.result import Restoration
from resolvent.report.figures import downsample_for_display, plot_convergence, render_plane
from resolvent.report.summary import describe_guarantee

_DISPLAY_PERCENTILES = 0.05, 99.95
# The input gets its own display range if the solution's range is wider by more than this factor.
_MAX_RANGE_RATIO = 3


@dataclass(frozen=True)
class ReportEntry:
    """One restored image of a report."""

    title: str
    measured: np.ndarray
    """The image that is shown before restoration. It has the shape of the solution."""
    result: Restoration
    channel_axis: int | None = None
    tol: float = 1e-4


def _convert_for_display(image: np.ndarray, channel_axis: int | None) -> np.ndarray:
    """Return real float32 values. Three channels are moved to the last axis as RGB; any others are averaged."""
    image = (np.abs(image) if np.iscomplexobj(image) else image).astype(np.float32, copy=False)
    if channel_axis is None:
        return image
    image = np.moveaxis(image, channel_axis, -1)
    return image if image.shape[-1] == 3 and image.ndim > 2 else image.mean(axis=-1)


def _find_brightest_plane(volume: np.ndarray, stack_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the index, along the leading axes `stack_shape`, of the plane with the largest sum of squares."""
    energies = np.square(volume, dtype=float).reshape(*stack_shape, -1).sum(axis=-1)
    return tuple(map(int, np.unravel_index(energies.argmax(), energies.shape)))


def _select_residual_plane(
    residual: np.ndarray, plane_index: tuple[int, ...], stack_shape: tuple[int, ...]
) -> np.ndarray:
    """Return the plane of the data residual that corresponds to `plane_index` in the solution."""
    if residual.ndim <= 2:
        return residual
    # Coil axes precede the slice axes, and are averaged.
    residual = residual.mean(axis=tuple(range(residual.ndim - 2 - len(stack_shape))))
    # An upscaled volume has more planes than its measurements.
    return residual[
        tuple(index * size // total for index, size, total in zip(plane_index, residual.shape, stack_shape))
    ]


def _render_panels(entry: ReportEntry) -> list[tuple[str, bytes]]:
    """Return the caption and PNG of the input, the solution and the data residual."""
    before, after, residual = (
        _convert_for_display(to_numpy(array), entry.channel_axis)
        for array in (entry.measured, entry.result.x, entry.result.misfit())
    )
    is_colour = entry.channel_axis is not None and after.ndim == entry.measured.ndim
    if is_colour:
        residual = residual.mean(axis=-1)
    stack_shape = after.shape[: -3 if is_colour else -2]
    plane_index = _find_brightest_plane(after, stack_shape) if stack_shape else ()
    plane_label = f", plane {', '.join(map(str, plane_index))}" if stack_shape else ""
    before = downsample_for_display(before[plane_index])
    after = downsample_for_display(after[plane_index])
    residual = downsample_for_display(_select_residual_plane(residual, plane_index, stack_shape))
    before_range, after_range = (np.percentile(np.nan_to_num(x), _DISPLAY_PERCENTILES) for x in (before, after))
    # A common range makes the two comparable, unless deconvolved peaks would make the input look black.
    if not np.ptp(after_range) > _MAX_RANGE_RATIO * np.ptp(before_range):
        before_range = after_range
    panels = [
        (f"{name}{plane_label}: {low:.4g} to {high:.4g}", render_plane(plane, low, high))
        for name, plane, (low, high) in (("Before", before, before_range), ("After", after, after_range))
    ]
    limit = 3 * float(np.sqrt(np.mean(np.square(residual, dtype=float))))
    caption = f"Residual y − Ax{plane_label}: blue to red is ±{limit:.3g}"
    return [*panels, (caption, render_plane(residual, -limit, limit, "RdBu_r"))]


def build_section(entry: ReportEntry) -> dict[str, Any]:
    """Return the template variables of one entry. They contain no arrays, so a long batch can retain all of them."""
    result = entry.result
    return {
        "title": entry.title,
        "converged": result.converged,
        "guarantee": describe_guarantee(result),
        "method": result.method,
        "iterations": result.iterations,
        "weight": result.weight,
        "panels": _render_panels(entry),
        "curve": plot_convergence(result, entry.tol),
        "lines": result.explain().splitlines(),
    }


def render_report(entries: Sequence[ReportEntry]) -> bytes:
    return render_sections(list(map(build_section, entries)))


def render_sections(sections: Sequence[dict[str, Any]]) -> bytes:
    """Return the HTML page for the results of `build_section`, with the images embedded as data URLs."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("resolvent.report", "."), autoescape=True)
    environment.filters["inline"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    return environment.get_template("page.html").render(sections=sections).encode(errors="replace")
