"""The checkpoint file from which an interrupted training run resumes."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from resolvent.nn.denoising.training.optimiser import Optimiser
from resolvent.nn.tensor_files import TensorFormat, read_tensors, report_corruption

_FORMAT = TensorFormat("resolvent.train.checkpoint", 1)


class TrainingCheckpoint:
    """The state of `network` and `optimiser` in the file `path`.

    `run_identity` holds the options and input digests of the run. A file with other values is rejected.
    """

    def __init__(self, path: Path, run_identity: dict[str, Any], network: nn.Module, optimiser: Optimiser) -> None:
        self.path = path
        self._run_identity = run_identity
        self._network = network
        self._optimiser = optimiser

    def save_state(self, completed_steps: int) -> None:
        states = {"network": self._network.state_dict(), "optimiser": self._optimiser.get_state()}
        tensors = {f"{prefix}/{name}": tensor for prefix, state in states.items() for name, tensor in state.items()}
        metadata = {"steps": str(completed_steps), "origin": json.dumps(self._run_identity)}
        _FORMAT.write_file(self.path, tensors, metadata)

    def restore_state(self) -> int:
        """Load the file if it exists, and return the number of completed steps."""
        if not self.path.exists():
            return 0
        tensors, metadata = read_tensors(self.path)
        if not _FORMAT.matches_metadata(self.path, metadata):
            raise ValueError(f"{self.path} exists but is not a training checkpoint; move it or choose another output")

        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        with report_corruption(self.path):
            stored = json.loads(metadata["origin"])
            mismatches = [name for name, value in self._run_identity.items() if stored.get(name, value) != value]
            if not mismatches:
                self._network.load_state_dict(select_tensors("network/"))
                self._optimiser.restore_state(select_tensors("optimiser/"))
                return int(metadata["steps"])
        name = mismatches[0]
        raise ValueError(
            f"the checkpoint {self.path} differs in `{name}` (stored {stored[name]!r}, "
            f"got {self._run_identity[name]!r}); delete it or choose another output"
        )
