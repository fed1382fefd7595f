"""Array types of the public signatures."""

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class ShapedArray(Protocol):
    """An indexable array with a shape: a NumPy array, a tensor, a data frame or an on-disk dataset."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Any: ...


type ArrayLike = ShapedArray | list[Any] | tuple[Any, ...]
"""An input array. Unlike `numpy.typing.ArrayLike`, it excludes strings."""

type ScalarOrArray = complex | np.number[Any] | ArrayLike
"""An input that is one number, or one number per entry."""

type NumericArray = np.ndarray[Any, np.dtype[Any]] | Tensor
"""An output array, of the same library as the input."""
