"""`TaskSpec`: the description of an imaging task that the Python call, the command line and tiling all consume."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self, TypedDict

from resolvent.backend.arrays import Array, detach_array
from resolvent.backend.scalars import Scalar, as_weight
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_scale
from resolvent.fixedpoint.implicit import GradientMode
from resolvent.fixedpoint.iteration import Acceleration
from resolvent.fixedpoint.loop import Callback
from resolvent.fixedpoint.relaxation import Relaxation
from resolvent.fixedpoint.result import Result
from resolvent.imaging.forward_model import ForwardModel
from resolvent.imaging.priors import PriorChoice, get_solver_defaults
from resolvent.imaging.result import Restoration
from resolvent.operators.filters.gradient import Spacing
from resolvent.planning.solve import SolveOptions
from resolvent.planning.solver import Solver
from resolvent.schemes.scheme import Scheme


class MethodOptions(TypedDict, total=False):
    """The options of `solve` that select the algorithm, and therefore also apply to every tile of a tiled run."""

    method: str | Scheme
    real: bool
    gradient: GradientMode
    relaxation: Relaxation | None
    acceleration: Acceleration


class SolverOptions(MethodOptions, total=False):
    """The options of `solve` that are not explicit keywords of the tasks."""

    x0: ArrayLike | None
    resume: Result | None
    callback: Callback | None
    progress: bool
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: float


@dataclass(frozen=True)
class TaskOptions:
    """The options that all tasks share; `denoise` documents them."""

    prior: PriorChoice = "tv"
    weight: Scalar | None = None
    loss: str = "gaussian"
    noise: float | None = None
    background: Array = None
    spacing: Spacing = None
    channel_axis: int | None = None
    nonnegative: bool | None = None
    contrast: float | None = None

    def __post_init__(self) -> None:
        if self.weight is not None:
            as_scale(float(detach_array(as_weight(self.weight, "weight"))), "weight", or_zero=True)
        if self.noise is not None:
            as_scale(self.noise, "noise", or_zero=True)
        if self.contrast is not None:
            as_scale(self.contrast, "contrast")


SHARED_OPTION_NAMES = tuple(option.name for option in fields(TaskOptions))
_SOLVER_OPTION_NAMES = tuple(sorted(SolveOptions.__optional_keys__))


def parse_options(options: Mapping[str, Any]) -> tuple[TaskOptions, Solver]:
    """Extract the shared task options, and the configuration of the final solve, from the options of a spec."""
    task_options = TaskOptions(**{name: options[name] for name in SHARED_OPTION_NAMES if name in options})
    solver_options = {name: options[name] for name in _SOLVER_OPTION_NAMES if name in options}
    for name in "tol", "max_iter":
        if solver_options.get(name) is None:
            solver_options.pop(name, None)
    return task_options, Solver(**get_solver_defaults(task_options.prior) | solver_options)


@dataclass(frozen=True)
class TaskInput:
    """The preprocessed measurements of a task, and their forward model."""

    y: Array
    model: ForwardModel
    options: Mapping[str, Any]
    """The options of the spec, adjusted for the preprocessing."""
    result_type: type[Restoration] = Restoration
    result_fields: Mapping[str, Any] = field(default_factory=dict)
    """The values of the fields that `result_type` adds to `Restoration`."""


@dataclass(frozen=True)
class TaskSpec:
    """One call of an imaging task: its measurements and its options. Each task defines a subclass.

    Creating a spec reads no data, so `y` may be an on-disk array. A spec can be pickled to a worker.
    """

    y: Any
    options: Mapping[str, Any]
    """All other arguments of the call, by name. An absent option has its default value."""

    name: ClassVar[str]
    """The name of the public function and of the command. Tile checkpoints store it."""
    data_name: ClassVar[str] = "y"
    """The name of the public function's first parameter."""
    positional_names: ClassVar[tuple[str, ...]] = ()
    """The task-specific parameters that may follow the measurements positionally."""
    keyword_names: ClassVar[tuple[str, ...]] = ()
    """The task-specific keyword-only parameters."""
    required_names: ClassVar[tuple[str, ...]] = ()
    partition: ClassVar[Literal["tiles", "slabs"] | None] = "tiles"
    """How a tiled run splits the measurements; None if the task cannot be tiled."""
    has_image_input: ClassVar[bool] = True
    """Whether the measurements are an image, whose axes and file metadata also describe the solution."""

    def __post_init__(self) -> None:
        valid_names = self.get_option_names()
        if unknown_names := self.options.keys() - valid_names:
            raise TypeError(f"unknown option {min(unknown_names)!r}; {self.name}() takes {', '.join(valid_names)}")
        if missing_names := [name for name in self.required_names if name not in self.options]:
            raise TypeError(f"{self.name}() is missing the required argument {missing_names[0]!r}")

    @classmethod
    def get_option_names(cls) -> tuple[str, ...]:
        return (*cls.positional_names, *cls.keyword_names, *SHARED_OPTION_NAMES, *_SOLVER_OPTION_NAMES)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Create the spec from `locals()` at the entry of the task's public function."""
        options = dict(arguments)
        y = options.pop(cls.data_name)
        solver_options = options.pop("solver_options")
        return cls(y, options | solver_options)

    def with_options(self, **options: Any) -> Self:
        """Return a copy in which `options` are added or replaced."""
        return replace(self, options={**self.options, **options})

    def create_forward_model(self) -> ForwardModel:
        """Create the forward model from the options alone. Tasks whose model depends on the data do not use it."""
        return ForwardModel()

    def prepare_input(self) -> TaskInput:
        """Apply the task's preprocessing to the measurements, and create their forward model."""
        return TaskInput(self.y, self.create_forward_model(), self.options)
