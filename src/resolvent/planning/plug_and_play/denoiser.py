"""Adapting a user's denoiser, a function on arrays or a PyTorch module, to a term of an objective."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from resolvent.backend.arrays import Array, Shape, convert_like, is_complex, is_tensor
from resolvent.backend.autograd import disable_gradients
from resolvent.backend.constant import Constant
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.bounds import Bound, declare_bound, derive_bound, select_tightest_bound
from resolvent.fixedpoint.maps import Map
from resolvent.schemes.plug_and_play import DenoiseFunction, DenoiserBounds, DenoiserTerm

# A last axis up to this length may be a colour axis.
_MAX_COLOUR_CHANNELS = 4


class Denoiser:
    """A denoiser D together with declared properties, which determine the guarantee of a plug-and-play run.

    Pass it as `denoiser` to `solve`, or as `prior` to an imaging task. The properties are not verified.

    Parameters
    ----------
    fn : callable or torch.nn.Module
        The denoiser, called as `fn(x)` or `fn(x, noise)`. A function takes and returns an array of the unknown's
        shape. A module takes and returns a batch of shape (batch, channels, rows, columns).
    firmly_nonexpansive : bool, default False
        Declare that 2D − I is nonexpansive.
    residual_lipschitz : float, optional
        A constant ε such that ‖(D − I)x − (D − I)y‖ ≤ ε‖x − y‖. `rv.nn.lipschitz_bound` computes one for a module.
    noise : float, optional
        Noise standard deviation to pass as the second argument of `fn`, in the units of the unknown.

    References
    ----------
    E. K. Ryu et al., "Plug-and-play methods provably converge with properly trained denoisers", ICML, 2019.

    Examples
    --------
    >>> import resolvent as rv
    >>> denoiser = rv.Denoiser(lambda x: x / 2, firmly_nonexpansive=True)
    >>> result = rv.solve(rv.SquaredL2([2.0, 4.0]), denoiser=denoiser)
    >>> result.x.round(2), result.guarantee.basis
    (array([1., 2.]), 'declared')
    """

    def __init__(
        self,
        fn: Callable[..., Array],
        *,
        firmly_nonexpansive: bool = False,
        residual_lipschitz: float | Bound | None = None,
        noise: float | None = None,
    ) -> None:
        if not callable(fn):
            hint = "; use rv.nn.load_denoiser to load a name or a file" if isinstance(fn, str) else ""
            raise TypeError(f"a denoiser must be a function or a PyTorch module, not {type(fn).__name__}{hint}")
        residual = declare_bound(residual_lipschitz)
        averaged = Bound(0.5, "declared") if firmly_nonexpansive else None
        if residual:
            as_positive(residual.value, "residual_lipschitz", or_zero=True)
        averaged = select_tightest_bound(averaged, fn.averaged if isinstance(fn, Map) and not fn.metric else None)
        self.fn: Any = fn
        self.noise = None if noise is None else as_positive(noise, "noise")
        residual = select_tightest_bound(residual, derive_bound(lambda alpha: 2 * alpha, averaged))
        self.facts = DenoiserBounds(averaged, residual)

    @classmethod
    def from_callable(cls, denoiser: Any) -> "Denoiser":
        """Return `denoiser` if it is a `Denoiser`, and otherwise wrap it without declared properties."""
        return denoiser if isinstance(denoiser, cls) else cls(denoiser)

    @property
    def is_module(self) -> bool:
        """Whether `fn` is a PyTorch module."""
        return "torch" in sys.modules and isinstance(self.fn, sys.modules["torch"].nn.Module)

    @property
    def is_network(self) -> bool:
        """Whether `fn` is a network of `rv.nn`, which provides its own bounds and noise level."""
        return self.is_module and hasattr(self.fn, "create_term")

    @property
    def requires_noise(self) -> bool:
        """Whether `fn` has a required second parameter and no `noise` was given for it."""
        try:
            parameters = list(inspect.signature(getattr(self.fn, "forward", self.fn)).parameters.values())
        except ValueError:
            return False
        if self.noise is not None or len(parameters) < 2:
            return False
        second = parameters[1]
        return second.default is second.empty and second.kind <= second.POSITIONAL_OR_KEYWORD

    def create_term(
        self, layout: "BatchLayout | None" = None, step: float | None = None, noise: float | None = None
    ) -> DenoiserTerm:
        """Return the term of an objective whose prox is this denoiser.

        Parameters
        ----------
        layout : BatchLayout, optional
            Axes of the unknown, for a module. Default: inferred from the shape.
        step : float, optional
            Step size for which the denoiser is calibrated. Default: selected by the planner.
        noise : float, optional
            Noise standard deviation to remove, in the units of the unknown. The constructor's `noise` overrides it.

        Returns
        -------
        DenoiserTerm
            The term, which can be added to a data-fidelity function.
        """
        fn = self.fn
        noise = self.noise or noise
        if self.is_network:
            return fn.create_term(layout, step, noise, self.facts)
        name = getattr(fn, "__name__", type(fn).__name__)
        if noise is None and self.requires_noise:
            raise TypeError(f"the denoiser {name} takes a second argument: pass rv.Denoiser({name}, noise=...)")
        extra_args = (noise,) if self.noise or self.requires_noise else ()
        if not self.is_module:
            return DenoiserTerm(lambda x: fn(x, *extra_args), self.facts, name, step)
        denoise = adapt_to_arrays(fn, lambda x: fn(x, *extra_args), layout)
        return DenoiserTerm(denoise, self.facts, name, step, like=get_module_template(fn))


@dataclass(frozen=True)
class BatchLayout:
    """The row, column and channel axes of an array. The other axes, and real and imaginary parts, form the batch."""

    plane: tuple[int, int] = (-2, -1)
    channel_axis: int | None = None
    offset: complex = 0.0
    """A typical pixel value, after multiplication by `phase_rotation`."""
    phase_rotation: Constant | None = None
    """Factors of modulus 1 applied to a complex image. They are unitary, so they preserve Lipschitz constants."""

    @classmethod
    def from_shape(cls, shape: Shape) -> "BatchLayout":
        """Return channels-last for a shape such as (rows, columns, 3), and otherwise (..., channels, rows, columns)."""
        if len(shape) == 3 and shape[-1] <= _MAX_COLOUR_CHANNELS < shape[0]:
            return cls((0, 1), 2)
        return cls(channel_axis=-3 if len(shape) > 2 else None)

    def _get_axis_permutation(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the source and destination arguments of `movedim` that move channels, rows and columns last."""
        axes = (*([] if self.channel_axis is None else [self.channel_axis]), *self.plane)
        return axes, tuple(range(-len(axes), 0))

    def as_batch(self, x: Array) -> Array:
        """Convert the tensor `x` to a real batch of shape (batch, channels, rows, columns)."""
        x = (x * self.phase_rotation.to_match(x) if self.phase_rotation else x).movedim(*self._get_axis_permutation())
        x = x.reshape(-1, 1 if self.channel_axis is None else x.shape[-3], *x.shape[-2:])
        return sys.modules["torch"].cat([x.real, x.imag]) if is_complex(x) else x

    def from_batch(self, batch: Array, like: Array) -> Array:
        """Invert `as_batch`, for an original tensor with the shape and dtype of `like`."""
        batch = sys.modules["torch"].complex(*batch.chunk(2)) if is_complex(like) else batch
        x = batch.reshape(like.movedim(*self._get_axis_permutation()).shape).movedim(
            *reversed(self._get_axis_permutation())
        )
        return x * self.phase_rotation.to_match(x).conj() if self.phase_rotation else x

    def subtract_offset(self, x: Array) -> Array:
        return x - (self.offset * self.phase_rotation.to_match(x).conj() if self.phase_rotation else self.offset)


def get_module_template(module: Any) -> Array:
    """Return a tensor with the dtype and device of `module`, or None if it has no floating-point tensors."""
    tensors = (*module.parameters(), *module.buffers())
    first_float = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    return None if first_float is None else first_float.new_zeros(1)


# For every module that must return to training mode, the number of active `use_eval_mode` contexts.
_eval_mode_counts: dict[Any, int] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def use_eval_mode(module: Any) -> Iterator[None]:
    """Put `module` in evaluation mode. Training mode is restored when the last concurrent context exits."""
    with _lock:
        training_modules = [
            submodule for submodule in module.modules() if submodule.training or submodule in _eval_mode_counts
        ]
        for submodule in training_modules:
            _eval_mode_counts[submodule] = _eval_mode_counts.get(submodule, 0) + 1
        module.eval()
    try:
        yield
    finally:
        with _lock:
            for submodule in training_modules:
                _eval_mode_counts[submodule] -= 1
                if not _eval_mode_counts[submodule]:
                    del _eval_mode_counts[submodule]
                    submodule.training = True


@contextmanager
def prepare_batch(
    module: Any, x: Array, layout: BatchLayout | None
) -> Iterator[tuple[Array, Callable[[Array], Array]]]:
    """Yield `x` as an input batch for `module`, and a function that converts the output batch back like `x`.

    Inside the context the module is in evaluation mode, and gradients are disabled unless `x` is a tensor.
    """
    like = get_module_template(module)
    tensor = x if is_tensor(x) else sys.modules["torch"].asarray(x)
    layout = layout or (BatchLayout.from_shape(tuple(x.shape)) if x.ndim > 1 else None)
    batch = layout.as_batch(tensor) if layout else tensor

    def convert_output(result: Array) -> Array:
        if not is_tensor(result) or result.shape != batch.shape:
            actual = tuple(result.shape) if is_tensor(result) else type(result).__name__
            raise ValueError(f"the denoiser turns a batch of shape {tuple(batch.shape)} into {actual}")
        return convert_like(layout.from_batch(result.to(batch), tensor) if layout else result, x)

    with nullcontext() if is_tensor(x) else disable_gradients(), use_eval_mode(module):
        yield batch if like is None else batch.to(like), convert_output


def adapt_to_arrays(module: Any, apply: DenoiseFunction, layout: BatchLayout | None) -> DenoiseFunction:
    """Wrap `apply`, which runs `module` on a batch, to accept arrays of any library, layout, precision and device."""

    def denoise_array(x: Array) -> Array:
        with prepare_batch(module, x, layout) as (batch, convert_output):
            return convert_output(apply(batch))

    return denoise_array
