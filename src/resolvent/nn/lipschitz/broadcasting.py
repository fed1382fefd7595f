"""The number of times that broadcasting repeats an operand of a sum or product, which a graph does not record."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from resolvent.backend.arrays import Shape
from resolvent.nn.lipschitz.layers import CannotBoundError
from resolvent.planning.plug_and_play.denoiser import get_module_template

_TRIAL_SIDES = 32, 48


def _generate_candidate_shapes(module: nn.Module) -> Iterator[list[Shape]]:
    """Yield groups of plausible input shapes. The shapes of a group differ only in their spatial size."""
    first_layer: Any = next(
        (layer for layer in module.modules() if hasattr(layer, "in_channels") or hasattr(layer, "in_features")), None
    )
    if hasattr(first_layer, "in_features"):
        yield [(2, 1)]
        yield [(2, first_layer.in_features)]
        return
    in_channels = getattr(first_layer, "in_channels", 3)
    spatial_ndim = len(getattr(first_layer, "kernel_size", (3, 3)))
    for channels in {1, 3, in_channels, max(in_channels // 4, 1)}:
        yield [(2, channels, *[side] * spatial_ndim) for side in _TRIAL_SIDES]


def _measure_node_sizes(module: nn.Module, graph: fx.Graph, shape: Shape) -> dict[fx.Node, int]:
    """Run `graph` on zeros of this `shape`, and return the number of entries of each tensor."""
    template = get_module_template(module)
    interpreter = fx.Interpreter(module, graph=graph, garbage_collect_values=False)
    interpreter.run(torch.zeros(shape) if template is None else template.new_zeros(shape))
    return {node: value.numel() for node, value in interpreter.env.items() if isinstance(value, Tensor)}


class BroadcastCounter:
    """Tensor sizes from running `graph` on `shape` or, if that is None, on every candidate shape that it accepts."""

    def __init__(self, module: nn.Module, graph: fx.Graph, shape: Shape | None) -> None:
        self._size_groups: list[list[dict[fx.Node, int]]] = []
        for shapes in [[shape]] if shape else _generate_candidate_shapes(module):
            with suppress(RuntimeError, ValueError, IndexError):
                self._size_groups.append([_measure_node_sizes(module, graph, trial_shape) for trial_shape in shapes])
        if not self._size_groups:
            cause = f"the module does not accept shape={shape}" if shape else "pass the shape of one batch as shape="
            raise CannotBoundError(f"a sum or product that may repeat an operand: {cause}")

    def count_repeats(self, result: fx.Node, operand: fx.Node) -> float:
        """Return the largest number of copies of `operand` in `result`, which must not depend on the image size."""
        counts_by_group = [{sizes[result] / sizes[operand] for sizes in group} for group in self._size_groups]
        if any(len(counts) > 1 for counts in counts_by_group):
            raise CannotBoundError("a sum or product that repeats an operand over the image, whose size is unbounded")
        return max(map(max, counts_by_group))
