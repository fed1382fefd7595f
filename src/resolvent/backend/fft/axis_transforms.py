"""Fourier and cosine transforms along one axis of a NumPy array.

If the length has a large prime factor, SciPy's transforms take three to eight times longer, and are no faster for real
data than for complex data. Short lines of such a length are instead multiplied by the transform's matrix, whose mirror
symmetry halves the work. Long real lines are packed in pairs into complex lines.
"""

from functools import cache, lru_cache
from typing import Literal, NamedTuple

import numpy as np
import scipy.fft

TransformName = Literal["fft", "ifft", "rfft", "irfft", "dct", "idct"]

# For real lines, a matrix product is faster up to this length, and up to this multiple of the largest prime factor.
_MAX_MATRIX_LENGTH = 700
_MAX_LENGTH_PER_FACTOR = 8
# The smallest prime factor that slows SciPy down, and the factor above which it uses Bluestein's algorithm.
_MIN_SLOW_FACTOR = 17
_BLUESTEIN_FACTOR = 150
# BLAS stays single-threaded up to this many multiplications.
_MAX_SERIAL_MULTIPLICATIONS = 2**17
# With fewer entries or lines than these, the overhead of the alternative algorithms exceeds their gain.
MIN_LARGE_ARRAY_SIZE = 2**13
_MIN_LINE_COUNT = 16


@cache
def find_largest_prime_factor(length: int) -> int:
    factor = 2
    while factor * factor <= length:
        if length % factor:
            factor += 1
        else:
            length //= factor
    return length


class AxisTransform(NamedTuple):
    """The function `name` of `scipy.fft` along `axis`. Lines are zero-padded to the spatial length `size`."""

    name: TransformName
    axis: int
    size: int
    norm: str = "backward"
    centred: bool = False
    """Whether a complex transform has its origin and its zero frequency at index `size // 2`."""

    @property
    def output_length(self) -> int:
        return self.size // 2 + 1 if self.name == "rfft" else self.size

    def get_output_dtype(self, input_dtype: np.dtype) -> np.dtype:
        if self.name in ("dct", "idct"):
            return input_dtype
        return np.dtype(input_dtype.char.lower() if self.name == "irfft" else input_dtype.char.upper())

    def compute_half_sample_phases(self) -> np.ndarray:
        """Return the factors that relate a cosine transform to the Fourier transform of the mirrored line."""
        indices = np.arange(self.size)
        scales = np.sqrt(np.where(indices, 0.5, 0.25) / self.size) if self.norm == "ortho" else 1.0
        phases = scales * np.exp(-0.5j * np.pi / self.size * indices)
        return phases if self.name == "dct" else 1 / phases

    def uses_full_matrix(self, x: np.ndarray) -> bool:
        """Return whether `x` is so small that one product with the full matrix is faster than calling SciPy."""
        if x.ndim < 2 or x.size >= MIN_LARGE_ARRAY_SIZE or self.name == "irfft" or self.size != x.shape[self.axis]:
            return False
        line_count = x.shape[-2 if self.axis == x.ndim - 1 else -1]
        return (
            line_count * self.size**2 <= _MAX_SERIAL_MULTIPLICATIONS
            and find_largest_prime_factor(self.size) >= _MIN_SLOW_FACTOR
        )

    def uses_matrices(self, x: np.ndarray) -> bool:
        """Return whether products with the two half-size matrices are faster than SciPy for the large array `x`."""
        if x.size < max(MIN_LARGE_ARRAY_SIZE, _MIN_LINE_COUNT * self.size):
            return False
        if (factor := find_largest_prime_factor(self.size)) < _MIN_SLOW_FACTOR:
            return False
        max_length = _MAX_MATRIX_LENGTH // (2 if self.name in ("fft", "ifft") else 1)
        return self.size <= min(_MAX_LENGTH_PER_FACTOR * factor, max_length)

    def __call__(self, x: np.ndarray, overwrite: bool = False, workspace: np.ndarray | None = None) -> np.ndarray:
        """Transform `x`. The result may have any memory order, and may be stored in `workspace`, which may be `x`."""
        if self.uses_full_matrix(x):
            matrix = _build_full_matrix(self, x.dtype)
            if self.axis == x.ndim - 1:
                return x @ matrix.T
            if self.axis == x.ndim - 2:
                return matrix @ x
            return (matrix @ x.swapaxes(self.axis, -2)).swapaxes(self.axis, -2)
        return self._transform_lines(x, overwrite, workspace)

    def _transform_lines(self, x: np.ndarray, overwrite: bool, workspace: np.ndarray | None = None) -> np.ndarray:
        if not self.centred:
            return self._transform_uncentred(x, overwrite)
        transformed = self._transform_uncentred(self._shift_cyclically(x, self.size // 2), True)
        return self._shift_cyclically(transformed, -(self.size // 2), workspace)

    def _shift_cyclically(self, x: np.ndarray, start: int, out: np.ndarray | None = None) -> np.ndarray:
        """Move index `start` to index 0. `np.roll` would take longer than a small transform."""
        leading = (slice(None),) * self.axis
        return np.concatenate([x[*leading, start:], x[*leading, :start]], self.axis, out)

    def _transform_uncentred(self, x: np.ndarray, overwrite: bool) -> np.ndarray:
        if self.uses_matrices(x) and (x.shape[self.axis] == self.size or self.name == "irfft"):
            algorithm = _transform_by_matrices
        elif (
            self.name in ("dct", "idct")
            and x.size >= MIN_LARGE_ARRAY_SIZE
            and find_largest_prime_factor(self.size) > _BLUESTEIN_FACTOR
        ):
            algorithm = _transform_in_pairs
        else:
            return getattr(scipy.fft, self.name)(x, n=self.size, axis=self.axis, norm=self.norm, overwrite_x=overwrite)
        swapped = x.swapaxes(0, self.axis)
        columns = np.ascontiguousarray(swapped).reshape(len(swapped), -1)
        columns = algorithm(self._replace(axis=0, centred=False), columns)
        return columns.reshape(-1, *swapped.shape[1:]).swapaxes(0, self.axis)


@lru_cache(32)
def _build_full_matrix(transform: AxisTransform, input_dtype: np.dtype) -> np.ndarray:
    matrix = transform._replace(axis=1)._transform_lines(np.eye(transform.size), True).T
    return matrix.astype(transform.get_output_dtype(input_dtype))


@lru_cache(16)
def _build_half_matrices(transform: AxisTransform, dtype_code: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the real matrices that transform the even part and the odd part of a line."""
    size = transform.size
    pair_count = (size - 1) // 2
    function = getattr(scipy.fft, "ifft" if transform.name == "irfft" else transform.name)
    matrix = function(np.eye(size), axis=0, norm=transform.norm)
    if transform.name == "dct":
        even, odd = matrix[::2, : pair_count + 1], matrix[1::2, : size // 2]
    elif transform.name == "idct":
        even, odd = matrix[: pair_count + 1, ::2], matrix[: size // 2, 1::2]
    else:
        even = matrix.real[: size // 2 + 1, : size // 2 + 1]
        odd = matrix.imag[1 : pair_count + 1, 1 : pair_count + 1]
    if transform.name == "irfft":
        # A stored frequency also represents its conjugate at the negative frequency.
        even[:, 1 : pair_count + 1] *= 2
        odd[...] *= -2
    return even.astype(dtype_code, order="C"), odd.astype(dtype_code, order="C")


def _transform_by_matrices(transform: AxisTransform, x: np.ndarray) -> np.ndarray:
    """Transform the columns of the 2-D array `x` by splitting them into even and odd parts.

    A Fourier transform is symmetric about index 0, and a cosine transform about the middle of the line.
    """
    first_paired = int(transform.name not in ("dct", "idct"))
    pair_count = (transform.size - first_paired) // 2
    first_half = slice(transform.size - pair_count)
    paired = slice(first_paired, first_paired + pair_count)
    mirrored = slice(None, -pair_count - 1, -1)
    if transform.name == "idct":
        even, odd = x[::2], x[1::2]
    elif transform.name == "irfft":
        even, odd = x.real.copy(), x[paired].imag.copy()
    else:
        even, odd = x[first_half].copy(), x[paired] - x[mirrored]
        even[paired] += x[mirrored]
    real_code = x.dtype.char.lower()
    even_matrix, odd_matrix = _build_half_matrices(transform, real_code)
    even = (even_matrix @ even.view(real_code)).view(even.dtype)
    odd = (odd_matrix @ odd.view(real_code)).view(odd.dtype)
    out = np.empty((transform.output_length, x.shape[1]), transform.get_output_dtype(x.dtype))
    if transform.name == "dct":
        out[::2], out[1::2] = even, odd
        return out
    out[first_half] = even
    odd = odd * 1j if out.dtype.kind == "c" and first_paired else odd
    if transform.name != "rfft":
        np.subtract(even[paired], odd, out=out[mirrored])
    out[paired] += odd
    return out


@lru_cache(16)
def _compute_twiddle_factors(transform: AxisTransform, dtype_code: str) -> np.ndarray:
    return (transform.compute_half_sample_phases()[:, None] * (1 if transform.name == "dct" else 0.5)).astype(
        dtype_code
    )


def _transform_in_pairs(transform: AxisTransform, x: np.ndarray) -> np.ndarray:
    """Apply Makhoul's cosine transform to the columns of `x`, packing two real columns into one complex column."""
    if x.dtype.kind == "f" and x.shape[1] % 2:
        last_column = getattr(scipy.fft, transform.name)(x[:, -1:], axis=0, norm=transform.norm)
        return last_column if x.shape[1] == 1 else np.hstack([_transform_in_pairs(transform, x[:, :-1]), last_column])
    z = x.view(x.dtype.char.upper())
    twiddles = _compute_twiddle_factors(transform, z.dtype.char)
    if transform.name == "dct":
        spectrum = scipy.fft.fft(np.concatenate([z[::2], z[1::2][::-1]]), axis=0, overwrite_x=True)
        out = spectrum * twiddles
        out[0] *= 2
        out[1:] += spectrum[:0:-1] * twiddles[1:].conj()
    else:
        spectrum = z * twiddles
        out = np.empty(z.shape, z.dtype)
        spectrum[1:] += z[:0:-1] * (-1j * twiddles[1:])
        permuted = scipy.fft.ifft(spectrum, axis=0, overwrite_x=True)
        even_count = (transform.size + 1) // 2
        out[::2], out[1::2] = permuted[:even_count], permuted[even_count:][::-1]
    return out.view(x.dtype)
