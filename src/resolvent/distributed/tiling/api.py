"""`tiled`: an imaging task in overlapping tiles, for many workers or for data larger than memory."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from resolvent.backend.arrays import convert_like, is_tensor
from resolvent.backend.cuda.devices import to_device
from resolvent.backend.dask_executor import Client
from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.distributed.tiling.plan import Sizes
from resolvent.distributed.tiling.result import TiledResult
from resolvent.distributed.tiling.runner import TileRunner
from resolvent.fixedpoint.loop import warn_unless_converged
from resolvent.imaging.deblurring import Boundary
from resolvent.imaging.priors import PriorChoice
from resolvent.imaging.registry import SPEC_TYPES_BY_FUNCTION
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import SHARED_OPTION_NAMES, MethodOptions, TaskSpec
from resolvent.io.images.formats import open_image
from resolvent.io.images.image import Image, compute_relative_spacing
from resolvent.operators.filters.gradient import Spacing

type PathLike = str | os.PathLike[str]

_UNSUPPORTED_OPTIONS = "x0", "resume", "callback", "checkpoint_every"
_LAYOUT_OPTIONS = "spacing", "channel_axis"
_TILEABLE_TASKS = {function: spec_type for function, spec_type in SPEC_TYPES_BY_FUNCTION.items() if spec_type.partition}
# The keywords of `tiled` that are passed on to the task.
_TASK_OPTION_NAMES = (
    *dict.fromkeys(
        name for spec_type in _TILEABLE_TASKS.values() for name in spec_type.positional_names + spec_type.keyword_names
    ),
    *SHARED_OPTION_NAMES,
    *("tol", "max_iter", "certify"),
)


def tiled(
    task: Callable[..., Restoration],
    y: ArrayLike | PathLike,
    *arguments: ScalarOrArray | PathLike | None,
    output: PathLike | None = None,
    client: Client = None,
    tile: Sizes = None,
    overlap: Sizes = None,
    checkpoint: PathLike | None = None,
    device: str | None = None,
    progress: bool = False,
    psf: ArrayLike | None = None,
    boundary: Boundary | None = None,
    psf_origin: Sequence[float] | None = None,
    known: ArrayLike | PathLike | None = None,
    factor: int | Sequence[int] | None = None,
    angles: ArrayLike | None = None,
    center: float | None = None,
    flat: ScalarOrArray | PathLike | None = None,
    dark: ScalarOrArray | PathLike | None = None,
    remove_stripes: bool | None = None,
    size: int | None = None,
    wide: bool | None = None,
    margin: int | None = None,
    source_distance: float | None = None,
    detector_distance: float | None = None,
    bin_width: float | None = None,
    prior: PriorChoice = "tv",
    weight: float | None = None,
    loss: str = "gaussian",
    noise: float | None = None,
    background: ScalarOrArray | PathLike | None = None,
    spacing: Spacing | Literal["auto"] = "auto",
    channel_axis: int | Literal["auto"] | None = "auto",
    nonnegative: bool | None = None,
    contrast: float | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    certify: bool | None = None,
    **solver_options: Unpack[MethodOptions],
) -> TiledResult:
    """Run an imaging task in overlapping tiles that share one weight; CT is divided into slabs of slices.

    The tiles are solved separately and blended. Unless the objective does not couple them, the blend is not proved to
    minimise the full objective, and its guarantee is "none".

    Parameters
    ----------
    task : callable
        `rv.denoise`, `rv.deblur`, `rv.inpaint`, `rv.upscale` or `rv.ct`.
    y : array_like, str or Path
        The measurements, or the path of a Zarr or HDF5 file, followed by ``:NAME`` if the file has several arrays.
        Each worker reads only its own tiles from a file.
    *arguments
        The positional arguments of `task` that follow the measurements, such as the PSF.
    output : str or Path, optional
        A .zarr or .h5 path, from which ``result.x`` is then read lazily. Default: the solution stays in memory.
    client : distributed.Client, optional
        The Dask client whose workers solve the tiles. Default: they are solved sequentially in this process.
    tile : int or sequence of int, optional
        Tile size in measurements, for all axes or for each. Default: from the number of workers and their memory.
    overlap : int or sequence of int, optional
        Extra measurements on each side of a tile. Default: from the PSF and the prior.
    checkpoint : str or Path, optional
        Directory that stores the finished tiles, from which the same call resumes. Default: a directory next to
        `output`, which is deleted once the output is written.
    device : str, optional
        The PyTorch device on which each tile is solved. Default: that of `y` if it is a tensor, and otherwise NumPy.
    progress : bool, default False
        Show progress bars.
    psf, boundary, psf_origin : optional
        For `deblur` and `upscale`. For all task options, None selects the task's default.
    known : array_like, str or Path, optional
        For `inpaint`. It may be a path, like `y`.
    factor : int or sequence of int, optional
        For `upscale`.
    angles, center, flat, dark, remove_stripes, size, wide, margin : optional
        For `ct`. `flat` and `dark` may be paths, like `y`.
    source_distance, detector_distance, bin_width : float, optional
        The geometry for `ct`, in pixels.
    prior, weight, loss, noise, background : optional
        As in `denoise`. `background` may be a path, like `y`. By default one weight is selected for all tiles.
    spacing, channel_axis : default "auto"
        As in `denoise`. "auto" takes them from the metadata if `y` is a file that names its axes, and is otherwise
        equivalent to None.
    nonnegative, contrast : optional
        As in `task`. By default they are determined once, for all tiles.
    tol, max_iter, certify : optional
        Stopping criteria of each tile's solve, as in `denoise`.
    **solver_options
        The options of `solve` that select the algorithm, such as `method`. `x0`, `resume`, `callback` and
        `checkpoint_every` are not supported.

    Returns
    -------
    TiledResult
        ``result.x`` is the blended solution, and ``result.seam`` measures the disagreement of adjacent tiles.

    Warns
    -----
    ConvergenceWarning
        If any tile stops before it reaches `tol`.

    Examples
    --------
    >>> import resolvent as rv
    >>> result = tiled(rv.denoise, np.repeat([0.0, 1.0], 400), weight=0.1, tile=300)
    >>> result.tiles, str(result.guarantee), result.x[[0, -1]].round(2)
    (3, 'none', array([0., 1.]))
    """
    keywords = dict(locals())
    spec_type = _get_spec_type(task)
    if unsupported := [name for name in _UNSUPPORTED_OPTIONS if name in solver_options]:
        raise ValueError(
            f"tiled() does not support {unsupported[0]}: each tile is solved separately. "
            f"Unsupported options: {', '.join(_UNSUPPORTED_OPTIONS)}"
        )
    options = {name: keywords[name] for name in _TASK_OPTION_NAMES if keywords[name] is not None}
    options |= {**solver_options, **_bind_positional_arguments(spec_type, arguments, options)}

    output_template = Image(np.zeros(1), None)
    if isinstance(y, str | os.PathLike):
        image = open_image(Path(y))
        y = image.data
        if spec_type.has_image_input:
            output_template = replace(image, data=np.zeros(1))
            options |= _read_layout_options(image, options)
    options = {name: value for name, value in options.items() if not (name in _LAYOUT_OPTIONS and _is_auto(value))}

    tensor: Any = y if is_tensor(y) else None
    if tensor is not None and device is None:
        device = str(tensor.device)
    output_path, checkpoint_path = (None if path is None else Path(path) for path in (output, checkpoint))
    runner = TileRunner(output_path, checkpoint_path, client, tile, overlap, device, progress)
    result = runner.solve(spec_type(y, options), output_template)
    warn_unless_converged(result)
    if tensor is not None and output is None:
        return replace(result, x=convert_like(result.x, to_device(tensor[:0], str(tensor.device))))
    return result


def _get_spec_type(task: object) -> type[TaskSpec]:
    for function, spec_type in _TILEABLE_TASKS.items():
        if task is function:
            return spec_type
    names = ", ".join(f"rv.{spec_type.name}" for spec_type in _TILEABLE_TASKS.values())
    raise TypeError(f"task must be one of {names}, got {task!r}")


def _bind_positional_arguments(
    spec_type: type[TaskSpec], arguments: Sequence[Any], options: dict[str, Any]
) -> dict[str, Any]:
    """Return the positional `arguments` of the task by name, checking that they do not repeat its keyword `options`."""
    names = spec_type.positional_names
    if len(arguments) > len(names):
        raise TypeError(
            f"{spec_type.name}() takes at most {len(names)} positional arguments after the data, got {len(arguments)}"
        )
    if repeated := [name for name in names[: len(arguments)] if name in options]:
        raise TypeError(f"{spec_type.name}() got multiple values for argument {repeated[0]!r}")
    return dict(zip(names, arguments))


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _read_layout_options(image: Image, options: dict[str, Any]) -> dict[str, Any]:
    """Return the values of the "auto" options from the metadata of `image`.

    An explicit `channel_axis` overrides the file's axes, so the file's spacing then does not apply either.
    """
    if not (image.axes and _is_auto(options.get("channel_axis"))):
        return {}
    if _is_auto(options.get("spacing")) and isinstance(options.get("prior", "tv"), str):
        return {"channel_axis": image.channel_axis, "spacing": compute_relative_spacing(image)}
    return {"channel_axis": image.channel_axis}
