"""The priors that the tasks accept by name."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations
from pathlib import Path
from typing import Any, NamedTuple

from resolvent.backend.arrays import Array, Shape
from resolvent.functions.function import Function
from resolvent.functions.penalties.norms import L1
from resolvent.functions.penalties.total_variation import TV
from resolvent.functions.profiles.catalogue import LogSum, Lp
from resolvent.functions.profiles.profiled import Profiled
from resolvent.imaging.measurements import resolve_spacing
from resolvent.operators.filters.gradient import Spacing
from resolvent.operators.transforms.wavelet import Wavelet
from resolvent.planning.plug_and_play.denoiser import Denoiser

type PriorChoice = str | Path | Function | Denoiser | Callable[..., Array]


@dataclass(frozen=True)
class BuiltinPrior:
    """A convex prior that can be built for any image shape."""

    build: Callable[[Shape, int | None, dict[int, float]], Function]
    """Takes the shape of the padded image, its channel axis, and the pixel size along each regularised axis."""


class _NonconvexTV(NamedTuple):
    """Total variation with a non-convex scalar penalty."""

    create_penalty: Callable[..., Profiled]
    relative_scale: float
    """The penalty's scale parameter `delta`, as a fraction of the image's contrast."""
    is_isotropic: bool
    weight_factor: float
    """Makes the derivative about 1 at typical differences, so that `weight` means the same as for convex TV."""


def _build_tv_prior(shape: Shape, channel_axis: int | None, spacing: dict[int, float], **options: Any) -> Function:
    return TV(channel_axis=channel_axis, axes=list(spacing), spacing=list(spacing.values()), **options)


def _build_wavelet_prior(shape: Shape, channel_axis: int | None, spacing: dict[int, float]) -> Function:
    # The approximation band is not penalised. A larger one would be undetermined in a missing region or in k-space.
    level_count = max(1, max((shape[axis] for axis in spacing), default=1).bit_length() - 2)
    transform = Wavelet(shape, levels=level_count, axes=list(spacing))
    return L1(weights=transform.by_level(0.5**0.5)) @ transform


_CONVEX_PRIORS = {"tv": BuiltinPrior(_build_tv_prior), "wavelet": BuiltinPrior(_build_wavelet_prior)}
_NONCONVEX_TV_PRIORS = {
    "invex-tv": _NonconvexTV(LogSum, relative_scale=0.6, is_isotropic=True, weight_factor=1.15),
    "quasi-invex-tv": _NonconvexTV(LogSum, relative_scale=0.6, is_isotropic=False, weight_factor=1.15 * 0.85),
    "lp-tv": _NonconvexTV(partial(Lp, p=0.85), relative_scale=0.1, is_isotropic=True, weight_factor=1.0),
}
_LEARNED_PRIORS = "learned", "certified", "realsn"
_PRIOR_NAMES = (*_CONVEX_PRIORS, *_NONCONVEX_TV_PRIORS, *_LEARNED_PRIORS)


def is_denoiser(choice: object) -> bool:
    """Return whether the `prior` option is a denoiser: a shipped network, a weights file or a callable."""
    if isinstance(choice, str | Path):
        return choice in _LEARNED_PRIORS or Path(choice).suffix.lower() == ".safetensors"
    return isinstance(choice, Denoiser) or (callable(choice) and not isinstance(choice, Function | type))


def is_nonconvex_tv(choice: object) -> bool:
    return isinstance(choice, str) and choice in _NONCONVEX_TV_PRIORS


def get_solver_defaults(choice: object) -> dict[str, Any]:
    """Return the defaults of a task's solver options for the prior `choice`.

    With a denoiser, `tol` is a relative distance. A relative objective error of 1e-4 corresponds to about 1e-2.
    """
    return {"tol": 5e-3, "max_iter": 2000} if is_denoiser(choice) else {"tol": 1e-4}


@dataclass(frozen=True)
class Prior:
    """The `prior` option of a task, with the parameters needed to build it for an image of any shape."""

    choice: PriorChoice | BuiltinPrior
    spacing: Spacing = None
    channel_axis: int | None = None
    contrast: float = 1.0
    """The range of the image's values."""
    blurred_axes: tuple[int, ...] = ()
    """The axes along which the forward model mixes pixels."""

    def __post_init__(self) -> None:
        choice = self.choice
        is_known = choice in _PRIOR_NAMES if isinstance(choice, str) else isinstance(choice, Function | BuiltinPrior)
        if not (is_known or is_denoiser(choice)):
            names = ", ".join(map(repr, _PRIOR_NAMES))
            raise ValueError(f"prior must be {names}, a .safetensors file, a function or a denoiser, got {choice!r}")
        if not self.is_named and self.spacing is not None:
            raise ValueError(
                f"spacing={self.spacing!r} applies only to a prior selected by name; pass it to your own prior instead"
            )

    @property
    def is_named(self) -> bool:
        """Whether the library builds the prior, rather than the user passing a function or a denoiser object."""
        return isinstance(self.choice, str | Path | BuiltinPrior)

    def _get_axis_spacing(self, shape: Shape) -> dict[int, float]:
        return resolve_spacing(self.spacing, len(shape), self.channel_axis)

    def get_plane_weights(self, shape: Shape) -> dict[tuple[int, int], float]:
        """Return the pairs of axes on which a network is applied, with weights proportional to their pixel density.

        A user's network has no `spacing`. It treats a volume as a stack of images, unless a blur couples them.
        """
        spacing = self._get_axis_spacing(shape)
        if len(spacing) < 2:
            raise ValueError(f"a network prior needs two spatial axes, but the image of shape {shape} has fewer")
        axes = sorted(spacing, key=lambda axis: (shape[axis] == 1, spacing[axis], -axis))
        is_volume = len(axes) > 2 and shape[axes[2]] > 1 and (self.is_named or axes[2] in self.blurred_axes)
        planes = combinations(sorted(axes[: 3 if is_volume else 2]), 2)
        densities = {(first, second): 1 / (spacing[first] * spacing[second]) for first, second in planes}
        return {plane: density / sum(densities.values()) for plane, density in densities.items()}

    def create_penalty(self, shape: Shape) -> Function:
        """Return the prior as a function of images of `shape`. It must not be a denoiser."""
        if isinstance(self.choice, Function):
            return self.choice
        spacing = self._get_axis_spacing(shape)
        if isinstance(self.choice, BuiltinPrior):
            return self.choice.build(shape, self.channel_axis, spacing)
        assert isinstance(self.choice, str)
        if self.choice in _CONVEX_PRIORS:
            return _CONVEX_PRIORS[self.choice].build(shape, self.channel_axis, spacing)
        variant = _NONCONVEX_TV_PRIORS[self.choice]
        delta = variant.relative_scale * self.contrast / min(spacing.values(), default=1.0)
        profile = variant.weight_factor * delta * variant.create_penalty(delta=delta).profile
        return _build_tv_prior(shape, self.channel_axis, spacing, profile=profile, isotropic=variant.is_isotropic)

    def get_convex_surrogate(self, shape: Shape) -> "Prior":
        """Return the convex prior that replaces this one in the weight search; `self` if it is already convex."""
        if is_denoiser(self.choice):
            return replace(self, choice="tv", spacing=self._get_surrogate_spacing(shape))
        if not isinstance(self.choice, Function):
            return replace(self, choice="tv") if is_nonconvex_tv(self.choice) else self
        return self if self.choice.convex else replace(self, choice=self.choice.get_convex_surrogate() or self.choice)

    def _get_surrogate_spacing(self, shape: Shape) -> list[float]:
        """Return the spacing with which TV regularises the same axes as the denoiser, relative to the finest axis."""
        spatial_axes = [axis for axis in range(len(shape)) if axis != self.channel_axis]
        denoised_axes = set(chain(*self.get_plane_weights(shape)) if len(spatial_axes) > 1 else spatial_axes)
        spacing = self._get_axis_spacing(shape)
        relative_spacing = dict.fromkeys(denoised_axes, 1.0)
        if len(denoised_axes) > 2:
            finest = min(spacing[axis] for axis in denoised_axes)
            relative_spacing = {axis: spacing[axis] / finest for axis in denoised_axes}
        return [relative_spacing.get(axis, math.inf) for axis in spatial_axes]
