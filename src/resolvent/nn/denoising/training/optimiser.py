"""The optimiser: Muon for the hidden convolutions and Adam for the other parameters."""

import torch
from torch import Tensor, nn

_WARM_UP_STEPS = 30
_MIN_MUON_CHANNELS = 16


class Optimiser:
    """Muon and Adam with one learning-rate schedule, and a state that consists only of tensors.

    On these small networks, Muon's orthogonalised updates reach Adam's error in a fraction of the steps.
    """

    def __init__(self, network: nn.Module, learning_rate: float, step_count: int) -> None:
        self._network = network
        self._learning_rate = learning_rate
        self._step_count = step_count
        parameters = list(network.parameters())
        self._kernels = list(filter(_is_hidden_kernel, parameters))
        # Muon accepts only matrices, so it receives flattened views of the kernels.
        self._kernel_views = [nn.Parameter(kernel.data.flatten(1)) for kernel in self._kernels]
        other_parameters = [parameter for parameter in parameters if not _is_hidden_kernel(parameter)]
        self._optimisers = {"adam": torch.optim.Adam(other_parameters, betas=(0.9, 0.99))}
        if self._kernel_views:
            self._optimisers["muon"] = torch.optim.Muon(self._kernel_views, weight_decay=0.02)

    def take_step(self, loss: Tensor, step: int) -> None:
        """Update the parameters along the clipped gradient of `loss`; `step` counts from 0."""
        self._network.zero_grad()
        loss.backward()
        if not torch.isfinite(nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)):
            raise ValueError(f"training diverged at step {step + 1} with rate={self._learning_rate:g}; reduce rate")
        for view, kernel in zip(self._kernel_views, self._kernels):
            view.grad = kernel.grad.flatten(1)
        learning_rate = self._learning_rate * min((step + 1) / _WARM_UP_STEPS, 1 - step / self._step_count)
        for name, optimiser in self._optimisers.items():
            optimiser.param_groups[0]["lr"] = learning_rate if name == "muon" else learning_rate / 2
            optimiser.step()

    def get_state(self) -> dict[str, Tensor]:
        """Return the state, with keys of the form "optimiser.parameter_index.field"."""
        return {
            f"{name}.{index}.{field}": tensor
            for name, optimiser in self._optimisers.items()
            for index, state in optimiser.state_dict()["state"].items()
            for field, tensor in state.items()
        }

    def restore_state(self, tensors: dict[str, Tensor]) -> None:
        states = {name: optimiser.state_dict() for name, optimiser in self._optimisers.items()}
        for key, tensor in tensors.items():
            name, index, field = key.split(".")
            states[name]["state"].setdefault(int(index), {})[field] = tensor
        for name, optimiser in self._optimisers.items():
            optimiser.load_state_dict(states[name])


def _is_hidden_kernel(parameter: Tensor) -> bool:
    return parameter.ndim == 4 and min(parameter.shape[:2]) >= _MIN_MUON_CHANNELS
