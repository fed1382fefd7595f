"""Embedding of convolutions and gradients with any boundary condition in one periodic domain.

On that domain, each becomes a periodic operator of which only some outputs are used, so the Fourier basis diagonalises
all of them. The embedded problem has exactly the solutions of the original.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from resolvent.backend.arrays import Shape, Window
from resolvent.backend.fft.bases import find_fast_length
from resolvent.operators.diagonal import Identity
from resolvent.operators.filters.convolution import Convolution
from resolvent.operators.filters.downsample import Downsample
from resolvent.operators.filters.gradient import Gradient
from resolvent.operators.filters.padding import Extension
from resolvent.operators.linear import LinearOperator, ScaledOperator


@dataclass(frozen=True)
class EmbeddedOperator:
    """A periodic `operator` whose outputs at `window`, set to zero where `mask` is False, are the original outputs."""

    operator: LinearOperator
    window: Window
    mask: np.ndarray | None = None


@dataclass(frozen=True)
class PeriodicEmbedding:
    """A periodic domain, and the embedding of each operator in it."""

    domain: Shape
    window: Window
    """The position of the original unknown in the domain."""
    operators: list[EmbeddedOperator]
    extension: Extension | None
    """If set, the embedded unknown must lie in its range. Otherwise it is unconstrained outside the window."""


def _strip_scaling(operator: LinearOperator) -> LinearOperator:
    return _strip_scaling(operator.operator) if isinstance(operator, ScaledOperator) else operator


def embed_periodically(operators: Sequence[LinearOperator]) -> PeriodicEmbedding | None:
    """Return a common periodic embedding of `operators`, or None if there is none."""
    unscaled_operators = list(map(_strip_scaling, operators))
    if not all(isinstance(unscaled, Identity | Gradient | Convolution | Downsample) for unscaled in unscaled_operators):
        return None
    shape = unscaled_operators[0].input_shape
    axes = tuple({axis for unscaled in unscaled_operators for axis in unscaled.mixed_axes or ()})
    decimated = [unscaled for unscaled in unscaled_operators if isinstance(unscaled, Downsample)]
    filters = [unscaled for unscaled in unscaled_operators if isinstance(unscaled, Convolution)] + [
        unscaled.blur for unscaled in decimated
    ]
    has_periodic_gradient = any(isinstance(unscaled, Gradient) and unscaled.periodic for unscaled in unscaled_operators)
    requirements = [(convolution.boundary, convolution.find_periodic_domain(axes)) for convolution in filters]
    if any(requirement != requirements[0] for requirement in requirements):
        return None
    if filters:
        domain, window = filters[0].find_periodic_domain(axes, decimated[0].factors if decimated else None)
    else:
        domain = tuple(
            find_fast_length(n) if axis in axes and not has_periodic_gradient else n for axis, n in enumerate(shape)
        )
        window = tuple(slice(0, n) for n in shape)
    if has_periodic_gradient and domain != shape:
        return None
    needs_extension = filters and filters[0].boundary in ("zero", "reflect")
    extension = Extension(domain, window, filters[0].boundary == "reflect") if needs_extension else None
    return PeriodicEmbedding(
        domain, window, [_embed_operator(operator, domain, window) for operator in operators], extension
    )


def _embed_operator(operator: LinearOperator, domain: Shape, window: Window) -> EmbeddedOperator:
    if isinstance(operator, ScaledOperator):
        embedded = _embed_operator(operator.operator, domain, window)
        return EmbeddedOperator(operator.factor * embedded.operator, embedded.window, embedded.mask)
    if isinstance(operator, Convolution):
        return EmbeddedOperator(operator.to_periodic(domain), operator.get_output_window(window))
    if isinstance(operator, Downsample):
        starts = [axis_slice.start for axis_slice in operator.blur.get_output_window(window)]
        return EmbeddedOperator(operator.to_periodic(domain, starts), tuple(slice(0, n) for n in operator.output_shape))
    if not isinstance(operator, Gradient):
        return EmbeddedOperator(Identity(domain), window)
    periodic = Gradient(domain, operator.spacing, operator.axes, "periodic")
    output_window = (slice(0, len(operator.axes)), *window)
    if operator.periodic:
        return EmbeddedOperator(periodic, output_window)
    mask = np.ones(operator.output_shape, bool)
    for component, axis in enumerate(operator.axes):
        np.moveaxis(mask[component], axis, 0)[-1] = False
    return EmbeddedOperator(periodic, output_window, mask)
