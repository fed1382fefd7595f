"""The result of a tiled run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from resolvent.backend.arrays import Array, Shape
from resolvent.distributed.tiling.checkpoint import TileMetrics
from resolvent.distributed.tiling.grid import Grid
from resolvent.fixedpoint.bounds import get_weakest_provenance
from resolvent.fixedpoint.result import Checkpoint, Guarantee, History, Kind, Result

# A seam above this fraction of the solution's range, about one 8-bit grey level, may be visible.
_VISIBLE_SEAM_FRACTION = 0.005
_MAX_TILE_CAUTIONS = 10


@dataclass(frozen=True, kw_only=True)
class TiledResult(Result):
    """The result of `tiled`: a `Result` for a solution that was blended from tiles.

    `converged`, `iterations` and `residual` describe the worst tile. `objective` and `gap` are None, so
    ``guarantee.accuracy`` is always "estimated".

    Parameters
    ----------
    x, converged, iterations, objective, gap, residual, method, guarantee, history, state : object
        See `Result`.
    outcome, notes, weight, error_bound, feasible, points, interrupted, missing_gap_reason : object
        See `Result`.
    tiles : int
        The number of tiles.
    tile : tuple of int
        The size of a tile along each axis, in measurements.
    overlap : tuple of int
        The overlap on each side of a tile along each axis, in measurements.
    seam : float
        The largest root-mean-square difference between two adjacent tiles in their blending region, in the units of
        the solution.
    noise : float or None
        The noise level that all tiles used, if one was passed or needed.
    center : float or None
        The centre of rotation that all slabs used, for CT.
    cautions : tuple of str
        The notes that a user should read even without calling `explain()`.

    Examples
    --------
    >>> import numpy as np
    >>> import resolvent as rv
    >>> result = rv.distributed.tiled(rv.denoise, np.repeat([0.0, 1.0], 40), weight=0.1, tile=30, overlap=8)
    >>> result.tiles, result.tile, result.overlap
    (3, (30,), (8,))
    """

    tiles: int
    tile: Shape
    overlap: Shape
    seam: float
    noise: float | None = None
    center: float | None = None
    cautions: tuple[str, ...] = field(default=(), repr=False)


def _describe_tiling(grid: Grid, seam: float, is_separable: bool) -> str:
    if grid.tile_count == 1:
        return "Tiled: one tile contains all the data, so it solves the full problem."
    tiles = f"Tiled: {grid.tile_count} tiles of {' x '.join(map(str, grid.tile))}"
    if is_separable:
        return f"{tiles}. The objective does not couple them, so together they solve the full problem."
    return (
        f"{tiles}, solved separately with an overlap of {' x '.join(map(str, grid.overlap))} and blended. Adjacent "
        f"tiles differ by at most {seam:.2g} (rms). The blend is not proved to minimise the full objective."
    )


def build_tiled_result(
    x: Array,
    grid: Grid,
    plan: Mapping[str, Any],
    options: Mapping[str, Any],
    metrics: Sequence[TileMetrics],
    seam: float,
    is_separable: bool,
) -> TiledResult:
    """Combine the `metrics` of all tiles. `options` are those that the tiles were solved with."""
    solved = [tile for tile in metrics if tile.method]
    unconverged = [tile for tile in solved if not tile.converged]
    description = _describe_tiling(grid, seam, is_separable)

    tile_cautions = dict.fromkeys(caution for tile in solved for caution in tile.cautions)
    cautions = [*plan["cautions"], *tile_cautions][:_MAX_TILE_CAUTIONS]
    if not is_separable:
        cautions.append(description)
    value_range = max(tile.highest for tile in metrics) - min(tile.lowest for tile in metrics)
    if seam > _VISIBLE_SEAM_FRACTION * value_range > 0:
        cautions.append(
            f"Adjacent tiles differ by {100 * seam / value_range:.2g} % of the solution's range, which may be visible; "
            "increase the overlap."
        )
    if empty_count := len(metrics) - len(solved):
        cautions.append(f"Tiles without any measurement, filled with a constant: {empty_count}.")

    missing_gap_reason = None
    if options.get("certify"):
        missing_gap_reason = "No duality gap is reported for a tiled run; certify=True applies to each tile separately."
        cautions.append(missing_gap_reason)

    kind: Any = "none"
    if is_separable and not empty_count:
        # `Kind` lists the guarantees from strongest to weakest.
        kind = max((tile.kind for tile in solved), key=get_args(Kind).index)
    worst = max(unconverged or solved, key=lambda tile: tile.residual)
    status = f"Not converged in {len(unconverged)} of {len(solved)} tiles" if unconverged else "Every tile converged"
    return TiledResult(
        x=x,
        converged=not unconverged,
        iterations=max(tile.iterations for tile in solved),
        objective=None,
        gap=None,
        residual=worst.residual,
        method=worst.method,
        guarantee=Guarantee(kind, get_weakest_provenance(*(tile.basis for tile in solved)), accuracy="estimated"),
        history=History(),
        state=Checkpoint("tiles", (), (), 0),
        outcome=f"{status}. The worst tile: {worst.outcome}",
        notes=tuple(dict.fromkeys([*plan["notes"], description, *cautions])),
        missing_gap_reason=missing_gap_reason,
        tiles=grid.tile_count,
        tile=grid.tile,
        overlap=grid.overlap,
        seam=seam,
        cautions=tuple(cautions),
        weight=options.get("weight"),
        noise=options.get("noise"),
        center=options.get("center"),
    )
