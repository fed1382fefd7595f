"""Selection of the layers to sparsify, and rejection of unsupported ones."""

import warnings
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from resolvent.nn.sparsity.tracing.layers import Layer, find_layers
from resolvent.nn.sparsity.tracing.tape import Tape

_SUPPORTED = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_UNSUPPORTED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase, nn.RNNCellBase, nn.Bilinear


def _reject_layers(causes: dict[str, str]) -> None:
    """Raise ValueError if `causes`, which maps module names to reasons, is not empty."""
    if causes:
        listing = "; ".join(f"{name or 'the model'} ({cause})" for name, cause in causes.items())
        raise ValueError(f"unsupported layers: {listing}. Name them in `skip` to leave them dense")


def _find_skipped_modules(modules: dict[str, nn.Module], skip: Sequence[str]) -> set[nn.Module]:
    """Return the modules whose names match a pattern in `skip`, and their submodules."""
    skipped: set[nn.Module] = set()
    for pattern in skip:
        matches = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"`skip` contains {pattern!r}, which matches no module of the model")
        skipped.update(submodule for module in matches for submodule in module.modules())
    return skipped


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"the parameter {name} has no values yet; load the trained weights first")
        if parameter.is_complex() or not parameter.isfinite().all():
            raise ValueError(f"the parameter {name} must be real, without NaN or infinity")


class LayerSelection:
    """The parameters of `model` outside the modules in `skip`. The constructor runs every check that needs no data."""

    def __init__(self, model: nn.Module, skip: Sequence[str]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        modules = dict(model.named_modules(remove_duplicate=False))
        skipped = _find_skipped_modules(modules, skip)
        modules = {name: module for name, module in modules.items() if module not in skipped}
        supported = {name: module for name, module in modules.items() if isinstance(module, _SUPPORTED)}
        causes = {name: type(module).__name__ for name, module in modules.items() if isinstance(module, _UNSUPPORTED)}
        for name, module in supported.items():
            if not isinstance(module.weight, nn.Parameter):
                causes[name] = "its weight is computed: remove the parametrization or pruning hook"
        _reject_layers(causes)
        _check_parameters(model)
        names = {parameter: name for name, parameter in model.named_parameters()}
        skipped_parameters = {parameter for module in skipped for parameter in module.parameters(recurse=False)}
        self._parameter_sizes = {
            name: parameter.numel() for parameter, name in names.items() if parameter not in skipped_parameters
        }
        self._module_by_weight = {
            names[module.weight]: name for name, module in supported.items() if module.weight not in skipped_parameters
        }

    def select_layers(self, tapes: Sequence[Tape]) -> list[Layer]:
        """Return the layers on `tapes` that are to be sparsified. Raise ValueError if one is unsupported."""
        layers, other_readers = find_layers(tapes, set(self._parameter_sizes))
        covered_sizes: Counter[str] = Counter()
        for layer in layers:
            covered_sizes[layer.weight.name] += layer.size
        owners = {name: name.rpartition(".")[0] for name in covered_sizes} | self._module_by_weight
        causes = {
            owner: f"its weight is read by {other_readers[name]}"
            for name, owner in owners.items()
            if name in other_readers
        }
        for name, size in covered_sizes.items():
            if size > self._parameter_sizes[name]:
                causes[owners[name]] = "its weight is used in two shapes"
        _reject_layers(causes)
        if not layers:
            raise ValueError("the model calls no linear or convolution layer that could be sparsified")
        return layers

    def warn_about_unused_modules(self, layers: Sequence[Layer]) -> None:
        called = {layer.weight.name for layer in layers}
        if unused := [module for weight, module in self._module_by_weight.items() if weight not in called]:
            warnings.warn(f"no batch reached {', '.join(unused)}: left dense, and not counted", stacklevel=2)
