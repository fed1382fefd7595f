"""Base class of operators whose CPU implementation needs NumPy arrays."""

import numpy as np

from resolvent.backend.arrays import Array, convert_like, is_complex, is_on_device, is_tensor, to_numpy
from resolvent.backend.autograd import apply_linear
from resolvent.operators.linear import LinearOperator


class HostOperator(LinearOperator):
    """An operator with separate implementations for NumPy arrays and for device tensors.

    A subclass implements `_apply_host_forward` and `_apply_host_adjoint` for contiguous NumPy arrays, and optionally
    `_apply_on_device`. Autograd uses the adjoint as the derivative, and does not trace these methods.
    """

    supports_complex = False
    """Whether the implementation accepts complex input. If not, it is applied to the real and imaginary parts."""

    def _apply_host_forward(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _apply_host_adjoint(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _apply_on_device(self, x: Array, adjoint: bool) -> Array:
        """Apply the operator or its adjoint to a tensor. The default converts it to NumPy and back."""
        return convert_like(self._apply_untracked(to_numpy(x), adjoint), x)

    def _forward(self, x: Array) -> Array:
        return self._apply_tracked(x, False)

    def _adjoint(self, y: Array) -> Array:
        return self._apply_tracked(y, True)

    def _apply_tracked(self, x: Array, adjoint: bool) -> Array:
        if not is_tensor(x):
            return self._apply_untracked(x, adjoint)
        return apply_linear(
            lambda v: self._apply_untracked(v, adjoint), lambda v: self._apply_untracked(v, not adjoint), x
        )

    def _apply_untracked(self, x: Array, adjoint: bool) -> Array:
        """Dispatch `x` to the host or the device implementation, outside autograd."""
        if is_complex(x) and not self.supports_complex:
            return self._apply_untracked(x.real, adjoint) + 1j * self._apply_untracked(x.imag, adjoint)
        if is_tensor(x):
            if is_on_device(x):
                return self._apply_on_device(x, adjoint)
            return HostOperator._apply_on_device(self, x, adjoint)
        if not x.flags.carray:
            x = np.array(x, order="C")
        return self._apply_host_adjoint(x) if adjoint else self._apply_host_forward(x)
