"""Array operations that accept both NumPy arrays and PyTorch tensors."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import array_api_compat
import numpy as np

type Array = Any
"""A NumPy array or a PyTorch tensor, in internal code. Public signatures use `resolvent.backend.types`."""
type Shape = tuple[int, ...]
type Window = tuple[slice, ...]

_NUMPY_TYPES = np.ndarray, np.generic
WORKING_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "complex64", "complex128")))


def is_tensor(x: object) -> bool:
    return not isinstance(x, np.ndarray) and array_api_compat.is_torch_array(x)


def get_namespace(x: Array) -> Any:
    """Return the array API namespace of `x`."""
    return np if isinstance(x, _NUMPY_TYPES) else array_api_compat.array_namespace(x)


def is_complex(x: Array) -> bool:
    if type(x) is np.ndarray:
        return x.dtype.kind == "c"
    return bool(x.is_complex()) if is_tensor(x) else bool(np.iscomplexobj(x))


def is_double(x: Array) -> bool:
    if type(x) is np.ndarray:
        return x.dtype.char in "dD"
    return bool(x.dtype.itemsize == (16 if is_complex(x) else 8))


def get_epsilon(x: Array) -> float:
    """Return the machine epsilon of the precision of `x`."""
    return 2.0**-52 if is_double(x) else 2.0**-23


def is_on_device(x: object) -> bool:
    """Return whether `x` is a tensor outside host memory, so that reading it requires a synchronising copy."""
    return type(x) is not np.ndarray and not getattr(x, "is_cpu", True)


def needs_gradient(x: Array) -> bool:
    return bool(getattr(x, "requires_grad", False))


def is_gradient_tracked(x: Array) -> bool:
    """Return whether `x` requires a gradient and gradient recording is enabled."""
    return needs_gradient(x) and sys.modules["torch"].is_grad_enabled()


def max_abs(x: Array) -> float:
    """Return max |x|, or NaN if any entry is NaN."""
    x = detach_array(x)
    return float(abs(x).max()) if is_complex(x) else max(float(x.max()), -float(x.min()))


def detach_array(x: Array) -> Array:
    return x.detach() if needs_gradient(x) else x


def to_numpy(x: Array) -> np.ndarray:
    if type(x) is np.ndarray:
        return x
    return x.numpy(force=True) if is_tensor(x) else np.asarray(x)


def copy(x: Array) -> Array:
    """Return a C-contiguous copy of `x`."""
    return x.contiguous().clone() if is_tensor(x) else np.array(x, order="C")


def cast(x: Array, *, double: bool, complex_: bool | None = None) -> Array:
    """Return `x` in double or single precision. `complex_` forces a complex dtype if True, the real part if False."""
    xp = get_namespace(x)
    if is_complex(x) if complex_ is None else complex_:
        return xp.astype(x, xp.complex128 if double else xp.complex64, copy=False)
    return xp.astype(xp.real(x) if is_complex(x) else x, xp.float64 if double else xp.float32, copy=False)


def convert_like(x: Array, like: Array) -> Array:
    """Convert `x` to the library, device and precision of `like`. It stays real or complex."""
    if type(x) is type(like) is np.ndarray and x.dtype == like.dtype and x.flags.carray:
        return x
    if not is_tensor(like):
        return np.require(cast(to_numpy(x), double=is_double(like)), requirements=["C", "W", "A"])
    torch = sys.modules["torch"]
    with disable_inference_mode():
        x = x if is_tensor(x) else torch.from_numpy(np.require(x, requirements=["C", "W"]))
        return cast(x, double=is_double(like)).to(like.device)


def disable_inference_mode() -> AbstractContextManager:
    """Return a context for creating tensors that may be cached. Autograd cannot use those made in inference mode."""
    torch = sys.modules["torch"]
    if not torch.is_inference_mode_enabled():
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    return stack


def zeros(shape: Shape, like: Array) -> Array:
    """Return zeros with the library, device and dtype of `like`."""
    return get_namespace(like).zeros(shape, dtype=like.dtype, device=like.device)


def embed_in_zeros(x: Array, shape: Shape, window: Window) -> Array:
    """Return a zero array of `shape` with `x` at `window`, or `x` itself if it already has that shape."""
    if tuple(x.shape) == shape:
        return x
    padded = zeros(shape, x)
    padded[window] = x
    return padded


def pad_edges(x: Array, widths: Sequence[tuple[int, int]]) -> Array:
    """Pad `x` like `np.pad` with mode "edge". `widths` has one pair (before, after) per axis."""
    if not is_tensor(x):
        return np.pad(x, widths, "edge")
    for axis, (before, after) in enumerate(widths):
        indices = get_namespace(x).arange(-before, x.shape[axis] + after, device=x.device)
        x = x.index_select(axis, indices.clamp(0, x.shape[axis] - 1))
    return x


def clip(x: Array, lower: Array = None, upper: Array = None) -> Array:
    """Clip `x` like `np.clip`. A bound is a number, an array or None."""
    if is_tensor(x):
        if type(lower) is type(upper) is float:
            return x.clamp(lower, upper)
        x = x if lower is None else x.clamp(min=lower)
        return x if upper is None else x.clamp(max=upper)
    x = x if lower is None else np.maximum(x, lower)
    return x if upper is None else np.minimum(x, upper)


def compute_squared_modulus(x: Array) -> Array:
    return x.real**2 + x.imag**2 if is_complex(x) else x * x


def conjugate(x: Array) -> Array:
    if isinstance(x, complex):
        return x.conjugate()
    return x.conj() if is_complex(x) else x


def sample_normal_like(shape: Shape, like: Array, seed: int | np.random.Generator = 0) -> Array:
    """Return standard normal samples of the same type as `like`. Real and imaginary parts are independent."""
    generator = np.random.default_rng(seed)
    values = generator.standard_normal(shape)
    return convert_like(values + 1j * generator.standard_normal(shape) if is_complex(like) else values, like)
