"""Array parameters of functions and operators, with cached conversions to other devices and precisions."""

import numpy as np

from resolvent.backend.arrays import (
    Array,
    Shape,
    convert_like,
    detach_array,
    disable_inference_mode,
    get_namespace,
    is_double,
    is_gradient_tracked,
    is_tensor,
    needs_gradient,
    to_numpy,
)
from resolvent.backend.torch_compat import get_tensor_version
from resolvent.backend.validation import as_finite, as_float


class Constant:
    """A validated scalar or array that is converted on demand to the library, device and precision of an argument.

    `shape` is None for a scalar. `is_learned` is True for a tensor that requires a gradient.
    """

    def __init__(self, value: object, name: str, *, finite: bool = True) -> None:
        array = as_finite(value, name) if finite else as_float(value, name)
        self.name = name
        self.is_learned = needs_gradient(array)
        self.shape: Shape | None = tuple(array.shape) or None
        self.value: Array = array if self.shape else array.item()
        self.original_value: Array = array if self.is_learned else self.value
        """The same as `value`, except that a scalar stays a tensor if it requires a gradient."""
        self._version = get_tensor_version(array) if self.is_learned else None
        self._converted: dict[object, Array] = {}

    def to_match(self, x: Array) -> Array:
        """Return the value converted like `x`. A scalar stays a Python number unless autograd tracks it."""
        if self.is_learned and is_gradient_tracked(self.original_value) and is_tensor(x):
            return convert_like(self.original_value, x)
        if self.shape is None:
            return self.value
        key = (x.device, is_double(x))
        if key not in self._converted:
            self._converted[key] = convert_like(detach_array(self.value), x)
        return self._converted[key]

    @property
    def is_stale(self) -> bool:
        """Whether a learned tensor was modified in place since construction, which invalidates derived bounds."""
        return self.is_learned and get_tensor_version(self.original_value) != self._version

    @property
    def host(self) -> np.ndarray:
        """The value as a NumPy array."""
        return to_numpy(self.value)

    @property
    def is_zero(self) -> bool:
        return self.shape is None and self.value == 0 and not self.is_learned

    @property
    def scalar_value(self) -> float | None:
        """The value if it is a scalar that requires no gradient, and otherwise None."""
        return None if self.shape or self.is_learned else self.value


class DeviceCachedArray:
    """An array of fixed dtype, such as indices, that is copied once to every device on which it is used."""

    def __init__(self, host: np.ndarray) -> None:
        self.host = host
        self._device_copies: dict[object, Array] = {}

    def to_match(self, x: Array) -> Array:
        """Return the array in the library and on the device of `x`."""
        if not is_tensor(x):
            return self.host
        if x.device not in self._device_copies:
            with disable_inference_mode():
                self._device_copies[x.device] = get_namespace(x).from_numpy(np.array(self.host, order="C")).to(x.device)
        return self._device_copies[x.device]
