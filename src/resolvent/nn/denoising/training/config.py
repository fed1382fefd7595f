"""The options of a training run, their validation and their defaults."""

from dataclasses import dataclass, replace
from typing import Any

from resolvent.backend.validation import as_positive
from resolvent.nn.denoising.networks.base import DenoisingNetwork
from resolvent.nn.denoising.networks.ridge import RidgeNetwork
from resolvent.nn.denoising.weights import NETWORKS

# The architectures that each method can train; the first is its default.
METHODS = {
    "jacobian": ("adaptive", "dncnn", "simplecnn"),
    "realsn": ("simplecnn", "dncnn"),
    "convex": ("ridge",),
    "plain": ("dncnn", "simplecnn"),
}
_ARCHITECTURE_OPTIONS = "depth", "width", "filters", "size", "noise"
_NUMERIC_OPTIONS = "steps", *_ARCHITECTURE_OPTIONS, "bound", "penalty", "patch", "batch", "rate", "seed"
_INAPPLICABLE_OPTIONS = {
    "adaptive": ("noise",),
    "ridge": ("noise", "depth", "width", "penalty"),
    "dncnn": ("filters", "size"),
    "simplecnn": ("filters", "size"),
}
_MAX_VALUES = {"depth": 200, "width": 1024, "filters": 1024, "size": 31, "patch": 1024, "batch": 4096}
_DEFAULT_MAX_VALUE = 1e12
_MIN_PATCH_SIDE = 16


@dataclass(frozen=True)
class TrainingConfig:
    """The options of `train`, which documents them. The field names are stored in checkpoints and denoiser files."""

    method: str
    network: str | None
    steps: int
    depth: int | None
    width: int | None
    filters: int | None
    size: int | None
    noise: float | None
    bound: float
    penalty: float | None
    patch: int
    batch: int
    rate: float | None
    grey: bool
    bfloat16: bool
    seed: int

    def resolve_defaults(self, pretrained_kind: str | None = None) -> "TrainingConfig":
        """Validate the options, and return a copy with `network`, `penalty` and `rate` filled in.

        `pretrained_kind` is the architecture of the denoiser that is fine-tuned, if any.
        """
        if pretrained_kind and (name := self._find_set_option((*_ARCHITECTURE_OPTIONS, "network"))):
            raise ValueError(f"{name} cannot be combined with start: it is taken from the initial denoiser")
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}")
        network = pretrained_kind or self.network or METHODS[self.method][0]
        if network not in METHODS[self.method]:
            raise ValueError(f"the method {self.method} trains {' or '.join(METHODS[self.method])}, not {network!r}")
        self._check_ranges()
        if name := self._find_set_option(_INAPPLICABLE_OPTIONS[network]):
            raise ValueError(f"{name} does not apply to the network {network}")
        penalty = self.penalty or (1.0 if self.method == "jacobian" else None)
        default_rate = 0.02 if issubclass(NETWORKS[network], RidgeNetwork) else 0.005
        rate = self.rate or default_rate / (4 if pretrained_kind else 1)
        return replace(self, network=network, penalty=penalty, rate=rate)

    def _find_set_option(self, names: tuple[str, ...]) -> str | None:
        """Return the first of `names` whose value is not None."""
        return next((name for name in names if getattr(self, name) is not None), None)

    def _check_ranges(self) -> None:
        for name in _NUMERIC_OPTIONS:
            value = getattr(self, name)
            limit = _MAX_VALUES.get(name, _DEFAULT_MAX_VALUE)
            if value is not None and as_positive(value, name, or_zero=name == "seed") > limit:
                raise ValueError(f"{name} is {value}; the limit is {limit:g}")
        if self.patch < _MIN_PATCH_SIDE:
            raise ValueError(f"patch must be at least {_MIN_PATCH_SIDE}, got {self.patch}")

    def build_network(self, channels: int) -> DenoisingNetwork:
        """Create the network with random weights."""
        arguments: dict[str, Any] = {name: value for name in _ARCHITECTURE_OPTIONS if (value := getattr(self, name))}
        return NETWORKS[str(self.network)](channels, **arguments)
