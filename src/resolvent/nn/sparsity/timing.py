"""Measurement of the inference latency of models."""

import statistics
import time
from collections.abc import Sequence

import torch

from resolvent.backend.types import ArrayLike
from resolvent.nn.sparsity.data.batches import extract_input, report_batch_errors
from resolvent.nn.sparsity.tracing.copying import copy_model
from resolvent.nn.sparsity.tracing.tape import get_float_outputs

_MIN_ROUNDS = 3


def measure_latency(models: Sequence[torch.nn.Module], batch: ArrayLike, seconds: float = 1.0) -> list[float]:
    """Measure the median time that each model takes for one batch.

    Copies of the models are called alternately in evaluation mode, at least three times after one warm-up call.

    Parameters
    ----------
    models : sequence of torch.nn.Module
        The models to compare.
    batch : torch.Tensor or ndarray or tuple
        The input, or a tuple that starts with it.
    seconds : float, default 1.0
        Minimum total duration of the timed calls.

    Returns
    -------
    list of float
        The median latency of each model, in seconds.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> (latency,) = rv.nn.measure_latency([torch.nn.Linear(4, 2)], torch.ones(8, 4), seconds=0)
    >>> latency > 0
    True
    """
    models = [copy_model(model).eval() for model in models]
    inputs = [extract_input(batch, 0, model) for model in models]
    rounds: list[list[float]] = []
    with torch.inference_mode():
        for model, tensor in zip(models, inputs):
            _time_forward_pass(model, tensor)
        while len(rounds) < _MIN_ROUNDS or sum(map(sum, rounds)) < seconds:
            rounds.append(list(map(_time_forward_pass, models, inputs)))
    return [statistics.median(durations) for durations in zip(*rounds)]


def _time_forward_pass(model: torch.nn.Module, inputs: torch.Tensor) -> float:
    inputs = inputs.clone()
    start_time = time.perf_counter()
    with report_batch_errors("the model", 0, inputs):
        # Reading a value synchronises with an accelerator.
        get_float_outputs(model(inputs))[0].sum().item()
    return time.perf_counter() - start_time
