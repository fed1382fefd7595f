"""The stages that solve every imaging task. Tiling calls the first two to make the choices that its tiles share."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from resolvent.backend.arrays import Array, convert_like, detach_array, needs_gradient
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.scalars import Scalar
from resolvent.backend.validation import as_finite
from resolvent.fixedpoint.loop import warn_unless_converged
from resolvent.fixedpoint.notes import Note, NoteKind, get_caution_texts, get_note_texts
from resolvent.fixedpoint.result import Result
from resolvent.functions.function import Function
from resolvent.imaging.checkpoint_upgrade import get_prior_revision, upgrade_checkpoint
from resolvent.imaging.denoiser_prior import create_regulariser
from resolvent.imaging.estimation.convex_surrogate import build_convex_surrogate, convert_weight, scale_problem
from resolvent.imaging.estimation.weight_selection import select_weight
from resolvent.imaging.forward_model import InverseProblem, resolve_nonnegativity
from resolvent.imaging.measurements import ChannelLayout, as_channel_axis, as_measurements
from resolvent.imaging.priors import Prior
from resolvent.imaging.regulariser import Regulariser
from resolvent.imaging.result import FittedProblem, Restoration
from resolvent.imaging.spec import TaskInput, TaskOptions, TaskSpec, parse_options
from resolvent.planning.checkpointing import read_task_metadata, solve_with_checkpointing
from resolvent.planning.solver import Solver

_WARM_START_TOL = 1e-2
_WARM_START_MAX_ITER = 300


@dataclass(frozen=True)
class PreparedProblem:
    """A validated task, before its weight is selected."""

    task_input: TaskInput
    options: TaskOptions
    solver: Solver
    """The configuration of the final solve. The weight search and the warm start use only its `real`."""
    checkpoint_metadata: dict[str, Any]
    """The task's entry in the checkpoint that is being resumed; empty if there is none."""
    y: Array
    """The measurements as floats, in the user's channel layout and with their background."""
    layout: ChannelLayout
    problem: InverseProblem
    notes: tuple[Note, ...]

    @property
    def requested_levels(self) -> list[float | None]:
        """The weight and the noise level that the user passed, in the form that checkpoints store."""
        weight = self.options.weight
        return [None if weight is None else float(detach_array(weight)), self.options.noise]

    def to_user_image(self, padded_x: Array) -> Array:
        """Crop an iterate, and move its channels to the user's layout."""
        return self.layout.to_user(self.problem.model.crop_image(padded_x))


@dataclass(frozen=True)
class TaskParameters:
    """The weight and the noise level, and the problem whose loss and prior are scaled to them."""

    weight: Scalar
    noise: float | None
    is_weight_automatic: bool
    problem: InverseProblem
    regulariser: Regulariser
    notes: tuple[Note, ...]


def solve_task(spec: TaskSpec) -> Restoration:
    """Solve an imaging task, and warn if it does not converge."""
    prepared = prepare_problem(spec)
    parameters = select_parameters(prepared)
    objective, objective_notes = build_objective(parameters)
    x0, initial_point_notes = select_initial_point(prepared, parameters, objective)
    result = _minimise_objective(prepared, parameters, objective, x0)
    notes = [*prepared.notes, *parameters.notes, *objective_notes, *initial_point_notes]
    restoration = build_result(prepared, parameters, result, notes)
    warn_unless_converged(restoration)
    return restoration


def prepare_problem(spec: TaskSpec) -> PreparedProblem:
    """Preprocess and validate the measurements, and assemble everything in the objective except the weight."""
    task_input = spec.prepare_input()
    options, solver = parse_options(task_input.options)
    checkpoint_metadata = read_task_metadata(solver)
    options = replace(options, **upgrade_checkpoint(checkpoint_metadata, options.prior))
    prior = Prior(options.prior, options.spacing)
    y, has_missing = as_measurements(task_input.y)

    user_axis = as_channel_axis(options.channel_axis, y.ndim)
    # The kernels of the built-in priors need the channels first; a user's prior sees the user's layout.
    layout = ChannelLayout(user_axis, solver_axis=0 if user_axis is not None and prior.is_named else user_axis)
    measurements = layout.to_solver(y)
    background = _as_background(options.background, y, layout)
    model = task_input.model.bind_shape(tuple(measurements.shape), layout.solver_axis)
    loss = model.create_loss(options.loss, background)
    loss.validate_measurements(measurements)

    nonnegative, nonnegativity_notes = resolve_nonnegativity(options.nonnegative, model, y)
    notes = [*model.notes, *nonnegativity_notes]
    blurred_axes = tuple(axis for axis, extent in enumerate(model.get_psf_extent(y.ndim)) if extent)
    prior = replace(prior, channel_axis=layout.solver_axis, blurred_axes=blurred_axes)
    signal = measurements if options.background is None else measurements - background
    problem = InverseProblem.from_measurements(signal, has_missing, model, prior, loss, nonnegative)
    if has_missing:
        missing_count = math.prod(y.shape) - problem.measurement_count
        text = f"{missing_count} missing measurements (NaN) are excluded from the fit."
        notes.append(Note(NoteKind.MISSING_DATA, text))
    return PreparedProblem(task_input, options, solver, checkpoint_metadata, y, layout, problem, tuple(notes))


def select_parameters(prepared: PreparedProblem) -> TaskParameters:
    """Determine the weight, the noise level and the contrast, estimating those that the user did not pass."""
    surrogate = build_convex_surrogate(prepared.problem)
    regulariser, problem = create_regulariser(prepared.problem, surrogate)
    weight, noise = _get_known_levels(prepared)
    if weight is None:
        weight = regulariser.get_default_weight(problem)

    is_robust = surrogate.loss is not problem.loss
    if noise is None and (weight is None or is_robust or regulariser.needs_noise):
        y, layout = prepared.y, prepared.layout
        if is_robust:
            # The surrogate's measurements have had their outliers removed.
            y = layout.to_user(convert_like(surrogate.get_masked_measurements(), y))
        noise = problem.model.estimate_noise(y, layout.user_axis)

    if weight is not None:
        problem = scale_problem(problem, surrogate, noise, prepared.options.contrast)
        return TaskParameters(weight, noise, False, problem, regulariser, notes=())
    with disable_gradients():
        selection = select_weight(surrogate, noise or 0.0, prepared.solver.real)
    problem = scale_problem(problem, surrogate, selection.noise, prepared.options.contrast)
    weight = convert_weight(selection.weight, problem)
    note = Note(NoteKind.WEIGHT, f"Weight: {weight:.4g}, chosen because {selection.reason}.")
    return TaskParameters(weight, selection.noise, True, problem, regulariser, notes=(note,))


def build_objective(parameters: TaskParameters) -> tuple[Function, list[Note]]:
    """Return the sum of the loss, the weighted prior and the constraints, with notes on it."""
    return parameters.regulariser.build_objective(
        parameters.problem, parameters.weight, parameters.noise or 0.0, parameters.is_weight_automatic
    )


def select_initial_point(
    prepared: PreparedProblem, parameters: TaskParameters, objective: Function
) -> tuple[Array, list[Note]]:
    """Return the user's `x0`, a convex warm start if the result depends on the start, or else the naive estimate."""
    solver, regulariser = prepared.solver, parameters.regulariser
    estimate = regulariser.surrogate.initial_estimate
    if solver.x0 is not None:
        x0 = _as_initial_image(solver.x0, like=prepared.to_user_image(estimate))
        return prepared.problem.model.pad_image(prepared.layout.to_solver(x0)), []
    if solver.resume is not None:
        return estimate, []
    warm_start_objective = regulariser.get_warm_start_objective(objective, parameters.weight)
    if warm_start_objective is None:
        return estimate, []
    warm_start_solver = Solver(
        tol=_WARM_START_TOL,
        max_iter=_WARM_START_MAX_ITER,
        x0=estimate,
        x0_is_from_data=True,
        is_trial=True,
        real=solver.real,
    )
    with disable_gradients():
        x0 = warm_start_solver.minimise_objective(warm_start_objective).x
    return x0, [Note(NoteKind.INITIAL_POINT, "Start: a low-accuracy solution with a convex loss and prior.")]


def build_result(
    prepared: PreparedProblem, parameters: TaskParameters, result: Result, notes: list[Note]
) -> Restoration:
    """Convert the solver's `result` to the task's result type, with `x` cropped and in the user's layout."""
    cautions = (*get_caution_texts(notes), *filter(None, [result.missing_gap_reason]))
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    values |= {
        "x": prepared.to_user_image(result.x),
        "weight": float(detach_array(parameters.weight)),
        "noise": parameters.noise,
        "notes": (*get_note_texts(notes), *result.notes),
        "cautions": cautions,
        "_fit": FittedProblem(parameters.problem, result.x, prepared.layout),
    }
    return prepared.task_input.result_type(**values, **prepared.task_input.result_fields)


def _minimise_objective(
    prepared: PreparedProblem, parameters: TaskParameters, objective: Function, x0: Array
) -> Result:
    """Run the final solve, which alone receives the user's solver options."""
    callback = prepared.solver.callback
    solver = replace(
        prepared.solver,
        x0=x0,
        x0_is_from_data=prepared.solver.x0 is None,
        callback=callback and (lambda snapshot: callback(replace(snapshot, x=prepared.to_user_image(snapshot.x)))),
    )
    checkpoint_metadata = {
        "asked": prepared.requested_levels,
        "used": [float(detach_array(parameters.weight)), parameters.noise],
        "priors": get_prior_revision(prepared.checkpoint_metadata),
    }
    return solve_with_checkpointing(solver, objective, checkpoint_metadata)


def _get_known_levels(prepared: PreparedProblem) -> tuple[Scalar | None, float | None]:
    """Return the weight and the noise level that the user passed, or else those of the run that is resumed."""
    metadata, requested = prepared.checkpoint_metadata, prepared.requested_levels
    weight, noise = metadata["used"] if metadata.get("asked") == requested else requested
    if (previous_result := prepared.solver.resume) is not None:
        weight = previous_result.weight if weight is None else weight
        noise = getattr(previous_result, "noise", None) if noise is None else noise
    # The user's weight may be a tensor that tracks a gradient, so it takes precedence over its stored value.
    return weight if prepared.options.weight is None else prepared.options.weight, noise


def _as_background(background: Array, y: Array, layout: ChannelLayout) -> Array:
    """Validate `background`, and return it as a scalar or as an array like `y` in the solver's layout."""
    background = as_finite(0.0 if background is None else background, "background")
    if math.prod(background.shape) == 1:
        return background.reshape(()) if needs_gradient(background) else background.item()
    if background.shape != y.shape:
        raise ValueError(f"background must be a number or of shape {tuple(y.shape)}, got {tuple(background.shape)}")
    return layout.to_solver(convert_like(background, y))


def _as_initial_image(x0: Array, like: Array) -> Array:
    x0 = as_finite(x0, "x0")
    if x0.shape != like.shape:
        raise ValueError(f"x0 has shape {tuple(x0.shape)}, but the image has shape {tuple(like.shape)}")
    return convert_like(x0, like)
