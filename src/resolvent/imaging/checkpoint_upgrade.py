"""The named priors as earlier releases defined them, so that a stored run finishes with the prior it started with."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resolvent.backend.arrays import Shape
from resolvent.functions.function import Function
from resolvent.functions.penalties.norms import L1
from resolvent.imaging.priors import BuiltinPrior, Prior, PriorChoice, is_denoiser
from resolvent.operators.filters.gradient import Spacing
from resolvent.operators.transforms.wavelet import Wavelet

# Increase this whenever a prior's name changes its meaning, and extend `upgrade_checkpoint`.
PRIOR_REVISION = 2


def get_prior_revision(metadata: Mapping[str, Any]) -> int:
    """Return the revision that a checkpoint's `metadata` records, or the current one if `metadata` is empty."""
    # Checkpoints of revision 1 have no "priors" key.
    return metadata.get("priors", 1) if metadata else PRIOR_REVISION


def upgrade_checkpoint(
    metadata: Mapping[str, Any],
    prior: PriorChoice,
    tiled_shape: Shape | None = None,
    spacing: Spacing = None,
    channel_axis: int | None = None,
) -> dict[str, Any]:
    """Return the task options that reproduce `prior` as it was defined when the checkpoint was written.

    `metadata` is the task entry of a solve checkpoint or the plan of a tile checkpoint. A tiled run also passes the
    shape of its full input, its `spacing` and its non-negative `channel_axis`.
    """
    if get_prior_revision(metadata) != 1:
        return {}
    if prior == "wavelet":
        return {"prior": BuiltinPrior(_build_revision_1_wavelet_prior)}
    if tiled_shape is None or not (is_denoiser(prior) and isinstance(prior, str | Path)):
        return {}
    # In revision 1, a network was applied only to the planes of a volume that have the finest pixels.
    plane_weights = Prior(prior, spacing, channel_axis).get_plane_weights(tiled_shape)
    finest_plane = max(reversed(plane_weights), key=plane_weights.__getitem__)
    spatial_axes = [axis for axis in range(len(tiled_shape)) if axis != channel_axis]
    return {"spacing": [1.0 if axis in finest_plane else math.inf for axis in spatial_axes]}


def _build_revision_1_wavelet_prior(shape: Shape, channel_axis: int | None, spacing: dict[int, float]) -> Function:
    transform = Wavelet(shape, axes=list(spacing))
    return L1(weights=transform.details) @ transform
