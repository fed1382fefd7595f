"""Loading of a trained model from its name and a file of weights."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from resolvent.nn.sparsity.storage import load_sparse

StateDict = dict[str, Tensor]
_MAX_LISTED_MISMATCHES = 3


def load_model(name: str, weights_path: Path | None) -> nn.Module:
    """Return a model in evaluation mode. `name` is module:factory, file.py:factory, timm:NAME or a bare timm NAME."""
    state = load_sparse(weights_path) if weights_path else None
    if name.startswith("timm:") or ":" not in name:
        model = _create_timm_model(name.removeprefix("timm:").removeprefix("timm/"), state)
    else:
        model = _create_from_factory(name, state)
    if state is not None:
        _load_state(model, state, f"{weights_path} does not fit {name}")
    return model.eval()


def _create_timm_model(name: str, state: StateDict | None) -> nn.Module:
    try:
        import timm
    except ModuleNotFoundError:
        raise ValueError(f"{name!r} is not module:factory, and a timm model needs: pip install timm") from None
    try:
        model = timm.create_model(name, pretrained=state is None)
    except RuntimeError as error:
        raise ValueError(f"timm cannot create {name!r}: {error}") from error
    # A fine-tuned model may have a different number of classes.
    head = (state or {}).get(f"{model.pretrained_cfg.get('classifier')}.weight")
    return model if head is None or len(head) == model.num_classes else timm.create_model(name, num_classes=len(head))


def _import_factory(name: str) -> Callable[[], object]:
    source, _, attribute = name.rpartition(":")
    is_file = source.endswith(".py")
    # Extend the import path as `python file.py` and `python -m module` do.
    sys.path.insert(0, str(Path(source).resolve().parent) if is_file else os.getcwd())
    namespace = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    if not callable(namespace.get(attribute)) or isinstance(namespace[attribute], nn.Module):
        raise LookupError(f"{source} has no function or class {attribute!r}")
    return namespace[attribute]


def _create_from_factory(name: str, state: StateDict | None) -> nn.Module:
    """Call the factory `name`. Without a `state` to load, call it twice to detect untrained, random weights."""
    try:
        factory = _import_factory(name)
        model = factory()
        second_model = factory() if state is None else None
    # The user's code may raise any exception.
    except Exception as error:
        raise ValueError(f"cannot build {name}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must return a torch.nn.Module, got {type(model).__name__}")
    if isinstance(second_model, nn.Module) and not all(map(torch.equal, model.parameters(), second_model.parameters())):
        raise ValueError(f"{name} returns new random weights each time; pass the trained ones with --weights")
    return model


def _load_state(model: nn.Module, state: StateDict, error_prefix: str) -> None:
    """Load `state` into `model`, or raise a ValueError that lists the mismatches after `error_prefix`."""
    expected = model.state_dict(keep_vars=True)
    # DataParallel and torch.compile add these prefixes.
    for prefix in "module.", "_orig_mod.":
        if not state.keys() & expected.keys():
            state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    # A file may store tied weights under only one of their names.
    provided_ids = {id(expected[name]) for name in state if name in expected}
    mismatches = [
        *(
            f"it lacks {name}"
            for name, tensor in expected.items()
            if id(tensor) not in provided_ids and "num_batches_tracked" not in name
        ),
        *(f"the model has no {name}" for name in state if name not in expected),
        *(
            f"its {name} has shape {tuple(tensor.shape)}, expected {tuple(expected[name].shape)}"
            for name, tensor in state.items()
            if name in expected and tensor.shape != expected[name].shape
        ),
    ]
    if len(mismatches) > _MAX_LISTED_MISMATCHES:
        mismatches[_MAX_LISTED_MISMATCHES:] = [f"and {len(mismatches) - _MAX_LISTED_MISMATCHES} more"]
    if mismatches:
        raise ValueError(f"{error_prefix}: {'; '.join(mismatches)}")
    model.load_state_dict(state, strict=False)
