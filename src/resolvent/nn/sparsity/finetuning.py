"""Fine-tuning and distillation that preserve the zero weights."""

import math
import operator
from collections.abc import Callable, Iterable, Sized
from typing import Any

import torch
from torch import Tensor, nn

from resolvent.backend.progress import track_progress
from resolvent.backend.torch_compat import is_batch_norm
from resolvent.backend.validation import as_positive
from resolvent.nn.sparsity.data.batches import extract_input, report_batch_errors, require_batch_iterable
from resolvent.nn.sparsity.tracing.copying import copy_model
from resolvent.nn.sparsity.tracing.tape import get_float_outputs

Loss = Callable[[Any, Any], Tensor]
# On a smaller batch, batch normalisation uses its running statistics. A layer without affine parameters always does,
# because `sparsify` stores the fitted bias in those statistics.
_MIN_BATCH_STATISTICS_SAMPLES = 8


def _compute_distillation_loss(output: Any, target: Any) -> Tensor:
    outputs = get_float_outputs(output)
    targets = get_float_outputs(target)
    output_shapes, target_shapes = ([tuple(tensor.shape) for tensor in tensors] for tensors in (outputs, targets))
    if output_shapes != target_shapes:
        raise ValueError(f"the teacher's outputs have shapes {target_shapes}, but the model's have {output_shapes}")
    return sum(map(nn.functional.mse_loss, outputs, targets))


def _compute_classification_loss(output: Tensor, target: Tensor) -> Tensor:
    if target.is_floating_point():
        raise ValueError(
            f"the default loss needs class indices, got targets of type {target.dtype}; "
            "pass a loss, as in loss=torch.nn.MSELoss()"
        )
    return nn.functional.cross_entropy(output, target.long())


def _extract_target(batch: Any, batch_index: int, device: torch.device) -> Tensor:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise ValueError(f"batch {batch_index} has no targets: yield (inputs, targets), or pass teacher= to distill")
    return torch.as_tensor(batch[1], device=device)


def require_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that require a gradient. Raise ValueError if there are none or they are half precision."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("the model has no parameter that requires a gradient")
    if any(parameter.itemsize < 4 for parameter in parameters):
        raise ValueError("the model is in half precision, which rounds small updates to zero; fine-tune model.float()")
    return parameters


def finetune(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    epochs: int = 1,
    teacher: nn.Module | None = None,
    loss: Loss | None = None,
    learning_rate: float = 0.04,
    progress: bool = False,
) -> nn.Module:
    """Train a copy of a model with Adam, keeping its zero weights at zero.

    Parameters
    ----------
    model : torch.nn.Module
        The model, in at least single precision. It is not modified.
    batches : sized iterable
        Yields (inputs, targets) in each epoch, as a list or a DataLoader does. With a `teacher`, inputs suffice.
    epochs : int, default 1
        Number of passes over `batches`.
    teacher : torch.nn.Module, optional
        A model whose outputs are the targets (distillation).
    loss : callable, optional
        Called as ``loss(output, target)``. Default: the cross-entropy for class indices, or the mean squared error
        with a `teacher`.
    learning_rate : float, default 0.04
        Peak step size, relative to the mean magnitude of each parameter's nonzero entries. The step rises to it
        during the first tenth of the training and decays linearly to zero.
    progress : bool, default False
        Whether to show a progress bar.

    Returns
    -------
    torch.nn.Module
        The trained copy, in the same training or evaluation mode as `model`.

    Raises
    ------
    ValueError
        If a batch is invalid, or the loss is not finite.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> dense, batches = torch.nn.Linear(8, 4), torch.randn(64, 8).split(16)
    >>> sparse = rv.nn.sparsify(dense, batches, sparsity=0.5)
    >>> tuned = rv.nn.finetune(sparse, batches, teacher=dense)
    >>> torch.equal(tuned.weight == 0, sparse.weight == 0)
    True
    """
    require_batch_iterable(batches)
    if not isinstance(batches, Sized):
        raise TypeError(
            "batches must have a length and support being read again, as a list or a DataLoader does; "
            f"got {type(batches).__name__}"
        )
    if not len(batches):
        raise ValueError("batches is empty")
    step_count = int(as_positive(operator.index(epochs), "epochs")) * len(batches)
    learning_rate = as_positive(learning_rate, "learning_rate")
    loss = loss or (_compute_classification_loss if teacher is None else _compute_distillation_loss)
    with torch.inference_mode(False), torch.enable_grad():
        student = copy_model(model).train()
        teacher = None if teacher is None else copy_model(teacher).eval()
        parameters = require_trainable_parameters(student)
        zero_masks = [(parameter, parameter == 0) for parameter in parameters if parameter.ndim > 1]
        batch_norms = list(filter(is_batch_norm, student.modules()))
        optimiser, schedule = _create_optimiser(parameters, learning_rate, step_count)
        for epoch in range(epochs):
            for batch_index, batch in enumerate(track_progress(batches, f"Epoch {epoch + 1} of {epochs}", progress)):
                inputs = extract_input(batch, batch_index, student)
                for norm in batch_norms:
                    norm.train(norm.affine and len(inputs) >= _MIN_BATCH_STATISTICS_SAMPLES)
                _compute_batch_loss(student, teacher, loss, batch, inputs, batch_index).backward()
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
                for parameter, zero_mask in zero_masks:
                    parameter.detach().masked_fill_(zero_mask, 0)
    for original, copy in zip(model.modules(), student.modules()):
        copy.training = original.training
    return student


def _compute_batch_loss(
    student: nn.Module, teacher: nn.Module | None, loss: Loss, batch: Any, inputs: Tensor, batch_index: int
) -> Tensor:
    # The inputs are cloned because a model may modify them in place.
    with report_batch_errors("the model", batch_index, inputs):
        output = student(inputs.clone())
    if teacher is None:
        target = _extract_target(batch, batch_index, inputs.device)
    else:
        with torch.no_grad(), report_batch_errors("the teacher", batch_index, inputs):
            target = teacher(inputs.clone())
    with report_batch_errors("the loss", batch_index, output, target):
        value = loss(output, target)
    if not math.isfinite(value.item()):
        raise ValueError(f"the loss became {value.item()} at batch {batch_index}; try a lower learning_rate")
    return value


def _create_optimiser(
    parameters: list[nn.Parameter], learning_rate: float, step_count: int
) -> tuple[torch.optim.Adam, torch.optim.lr_scheduler.LambdaLR]:
    """Return Adam with a step size proportional to each parameter's magnitude, and its warm-up and decay schedule."""
    magnitudes = _compute_mean_magnitudes(parameters)
    groups = [{"params": [parameter], "lr": learning_rate * size} for parameter, size in zip(parameters, magnitudes)]
    optimiser = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (0.1 * step_count + 1), max(1 - step / step_count, 0.0))
    )
    return optimiser, schedule


def _compute_mean_magnitudes(parameters: list[nn.Parameter]) -> list[float]:
    """Return the mean magnitude of each parameter's nonzero entries. An all-zero one gets the smallest other value."""
    magnitudes = [
        float(parameter.detach().abs().sum()) / max(int(parameter.count_nonzero()), 1) for parameter in parameters
    ]
    fallback = min(filter(None, magnitudes), default=1.0)
    return [magnitude or fallback for magnitude in magnitudes]
