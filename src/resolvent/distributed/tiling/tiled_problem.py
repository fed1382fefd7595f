"""An imaging task on its full data: how it can be divided, and the options that all its tiles share."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from resolvent.backend.arrays import Shape, detach_array, is_tensor, to_numpy
from resolvent.backend.validation import as_float
from resolvent.distributed.tiling.grid import Grid, Segments, TiledAxis, get_total_length, to_segments
from resolvent.distributed.tiling.tile_task import ArraySlices, TileTask, compute_denoiser_checksum
from resolvent.fixedpoint.notes import Note, NoteKind, select_notes
from resolvent.imaging.checkpoint_upgrade import upgrade_checkpoint
from resolvent.imaging.estimation.weight_selection import select_patch_indices
from resolvent.imaging.forward_model import ForwardModel, resolve_nonnegativity
from resolvent.imaging.measurements import as_channel_axis, resolve_spacing
from resolvent.imaging.priors import is_denoiser, is_nonconvex_tv
from resolvent.imaging.spec import TaskSpec
from resolvent.imaging.task import prepare_problem, select_parameters
from resolvent.io.images.chunked_input import Volume
from resolvent.io.images.formats import open_image

# The weight is selected on this many measurements, or on all of them if there are at most twice as many.
WEIGHT_SAMPLE_SIZE = 2**21
# By the number of regularised axes: the overlap in addition to the PSF's extent, and the alignment for wavelets.
_PRIOR_OVERLAPS = {1: 256, 2: 24, 3: 8}
_WAVELET_ALIGNMENTS = {1: 128, 2: 32, 3: 8}
# A shorter axis is not counted as regularised, because a thin stack behaves like a single image.
_MIN_COUNTED_LENGTH = 16
# A solve was measured to hold up to 35 arrays of the padded image's size. A network's activations need more.
_ARRAYS_PER_SOLVE = 40
_ARRAYS_PER_DENOISER_SOLVE = 200


def _as_sliceable(array: Any) -> Any:
    """Convert tensors, lists and data frames to NumPy; on-disk arrays are left unread."""
    return to_numpy(array) if is_tensor(array) or not hasattr(array, "dtype") or hasattr(array, "iloc") else array


class TiledProblem:
    """Denoising, deblurring, inpainting or upscaling, divided into overlapping tiles."""

    _auxiliary_names: tuple[str, ...] = ("known", "background")
    """The options that can be arrays, which are then cut together with the measurements."""

    def __init__(self, spec: TaskSpec) -> None:
        self.y = _as_sliceable(spec.y)
        self.shape: Shape = tuple(self.y.shape)
        if not self.shape or 0 in self.shape:
            raise ValueError(f"the image is empty or a single number: its shape is {self.shape}")
        self.dtype = as_float(np.zeros(1, self.y.dtype), "the image").dtype

        self._prior = spec.options.get("prior", "tv")
        self.has_denoiser = is_denoiser(self._prior)
        self.has_builtin_prior = isinstance(self._prior, str) and not self.has_denoiser
        self.denoiser_checksum = compute_denoiser_checksum(self._prior)
        self._channel_axis = as_channel_axis(spec.options.get("channel_axis"), len(self.shape))

        options = dict(spec.options)
        self._auxiliary_arrays: dict[str, tuple[Any, list[int | None]]] = {}
        for name in self._auxiliary_names:
            if isinstance(options.get(name), str | os.PathLike):
                options[name] = open_image(Path(options[name])).data
            if math.prod(np.shape(options.get(name, 0))) > 1:
                array = _as_sliceable(options.pop(name))
                self._auxiliary_arrays[name] = array, self._match_axes(name, tuple(array.shape))
        self.spec = replace(spec, y=self.y, options=options)
        """The task without its auxiliary arrays."""

    @property
    def options(self) -> Mapping[str, Any]:
        return self.spec.options

    @property
    def on_disk_inputs(self) -> list[Volume]:
        arrays = [self.y, *(array for array, _ in self._auxiliary_arrays.values())]
        return [array for array in arrays if isinstance(array, Volume)]

    def _match_axes(self, name: str, shape: Shape) -> list[int | None]:
        """Return the axis of the measurements that each axis of an auxiliary array is cut with; None if it is not."""
        axes = [axis for axis in range(len(self.shape)) if len(shape) == len(self.shape) or axis != self._channel_axis]
        if len(axes) != len(shape) or any(size not in (1, self.shape[axis]) for size, axis in zip(shape, axes)):
            raise ValueError(f"{name} has shape {shape}, but the image has shape {self.shape}")
        return [axis if size > 1 else None for size, axis in zip(shape, axes)]

    def create_tile_task(self, segments: Sequence[Segments], shared_options: Mapping[str, Any]) -> TileTask:
        """Return the task on the measurements that `segments` select, with `shared_options` overriding the user's."""
        auxiliary_arrays = {}
        for name, (array, axes) in self._auxiliary_arrays.items():
            selection = [[slice(0, size)] if axis is None else segments[axis] for axis, size in zip(axes, array.shape)]
            auxiliary_arrays[name] = ArraySlices.from_segments(array, selection)
        options = {**self.options, **shared_options}
        if self.denoiser_checksum is not None:
            # A worker has its own working directory.
            options["prior"] = Path(self._prior).absolute()
        spec = replace(self.spec, y=ArraySlices.from_segments(self.y, segments), options=options)
        return TileTask(spec, auxiliary_arrays, self.denoiser_checksum)

    def upgrade_options(self, plan: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that reproduce the prior of the checkpoint with this `plan`."""
        return upgrade_checkpoint(plan, self._prior, self.shape, self.options.get("spacing"), self._channel_axis)

    @cached_property
    def _spacing(self) -> dict[int, float]:
        """The pixel size along each regularised axis."""
        return resolve_spacing(self.options.get("spacing"), len(self.shape), self._channel_axis)

    @cached_property
    def _model(self) -> ForwardModel:
        model = self.spec.create_forward_model()
        # The full shape may exceed the size limit for arrays in memory, and only the fit of the PSF matters here.
        return model.bind_shape(tuple(min(size, model.max_psf_length) for size in self.shape), self._channel_axis)

    @cached_property
    def base_grid(self) -> Grid:
        """The grid with a single tile, and with the default overlap for when it is divided."""
        ndim = len(self.shape)
        extents, factors = self._model.get_psf_extent(ndim), self._model.get_upscaling_factors(ndim)
        boundary = self.options.get("boundary", "unknown")
        is_wavelet = self._prior == "wavelet"
        spacings = [spacing for axis, spacing in self._spacing.items() if self.shape[axis] > 1]
        dimension = min(max(sum(self.shape[axis] >= _MIN_COUNTED_LENGTH for axis in self._spacing), 1), 3)
        axes = []
        for axis, (length, extent, factor) in enumerate(zip(self.shape, extents, factors)):
            overlap = 3 * extent
            alignment = 1
            if (spacing := self._spacing.get(axis)) is not None:
                # The prior couples fewer pixels along an axis with coarser spacing.
                relative_overlap = 2 if is_wavelet else min(spacings, default=spacing) / spacing
                overlap = extent + max(2, math.ceil(_PRIOR_OVERLAPS[dimension] * relative_overlap))
                alignment = _WAVELET_ALIGNMENTS[dimension] if is_wavelet else 1
            tiled_axis = TiledAxis(
                length,
                tile=length,
                overlap=overlap,
                padding=(extent // alignment + 1) * alignment if extent and boundary != "unknown" else 0,
                is_periodic=boundary == "periodic" if extent else alignment > 1,
                output_length=length * factor,
                is_divisible=axis != self._channel_axis,
                alignment=alignment,
            )
            axes.append(tiled_axis)
        return Grid(tuple(axes))

    def is_separable(self, grid: Grid) -> bool:
        """Return whether no term of the objective couples two tiles of `grid`."""
        extents = self._model.get_psf_extent(len(self.shape))
        divided_axes = [axis for axis, tiled_axis in enumerate(grid.axes) if tiled_axis.tile_count > 1]
        is_named = isinstance(self._prior, str)
        return all(is_named and axis not in self._spacing and not extents[axis] for axis in divided_axes)

    def estimate_bytes_per_pixel(self) -> int:
        """Return the peak memory of a solve, per pixel of its solution."""
        # Below this tolerance, single-precision data is solved in double precision.
        is_promoted = self.options.get("tol", 1e-4) < 1e-5 and self.dtype.char in "fF"
        array_count = _ARRAYS_PER_DENOISER_SOLVE if self.has_denoiser else _ARRAYS_PER_SOLVE
        return array_count * self.dtype.itemsize * (2 if is_promoted else 1)

    def get_fill_value(self, data_mean: complex) -> complex:
        """Return the solution's value in a tile without any measurement."""
        return data_mean

    def resolve_shared_options(self, data_minimum: float) -> tuple[dict[str, Any], list[Note]]:
        """Determine, from the full data, the options that each tile would otherwise derive from its own."""
        shared_options: dict[str, Any] = {}
        notes: list[Note] = []
        if self._model.preserves_sign and self.options.get("nonnegative") is None:
            # The constraint depends only on the minimum and the dtype of the data.
            minimum = np.array([data_minimum], self.dtype)
            shared_options["nonnegative"], notes = resolve_nonnegativity(None, self._model, minimum)
        segments = self._select_sample_segments()
        sample_options = dict(shared_options)
        if "boundary" in self.options and tuple(map(get_total_length, segments)) != self.shape:
            sample_options["boundary"] = "unknown"
        parameters, parameter_notes = self._select_shared_parameters(segments, sample_options)
        return shared_options | parameters, notes + parameter_notes

    @property
    def _needs_parameter_selection(self) -> bool:
        """Whether the weight, the noise level or the contrast may be estimated from the data."""
        is_robust = self.options.get("loss", "gaussian") not in ("gaussian", "poisson")
        return self.has_denoiser or is_nonconvex_tv(self._prior) or is_robust or self.options.get("weight") is None

    def _select_sample_segments(self) -> list[Segments]:
        """Select the measurements from which the parameters are estimated: all of them, or evenly spaced patches."""
        segments: list[Segments] = [[slice(0, length)] for length in self.shape]
        if math.prod(self.shape) > 2 * WEIGHT_SAMPLE_SIZE and self._needs_parameter_selection:
            spatial_ndim = len(self.shape) - (self._channel_axis is not None)
            min_side = 128 if spatial_ndim < 3 else 48
            extents = self._model.get_psf_extent(len(self.shape))
            patches = select_patch_indices(self.shape, extents, self._channel_axis, WEIGHT_SAMPLE_SIZE, min_side)
            for axis, indices in patches.items():
                segments[axis] = to_segments(indices)
        return segments

    def _select_shared_parameters(
        self, segments: Sequence[Segments], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[Note]]:
        """Select the weight, the noise level and the contrast on the measurements that `segments` select."""
        if not self._needs_parameter_selection:
            return {}, []
        spec = self.create_tile_task(segments, options).load_spec()
        if np.isnan(spec.y).all():
            raise ValueError("the sample on which the weight is selected has no measurement; pass weight=")
        parameters = select_parameters(prepare_problem(spec))
        fraction = "all" if spec.y.shape == self.shape else f"{100 * spec.y.size / math.prod(self.shape):.2g} %"
        notes = [
            replace(note, text=f"{note.text} All tiles use this weight, which comes from {fraction} of the data.")
            for note in select_notes(parameters.notes, NoteKind.WEIGHT)
        ]
        weight = float(detach_array(parameters.weight))
        return {"weight": weight, "noise": parameters.noise, "contrast": parameters.problem.prior.contrast}, notes
