"""Convolution in any number of dimensions."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal, get_args

import numpy as np
import scipy.fft

from resolvent.backend.arrays import (
    Array,
    Shape,
    Window,
    cast,
    conjugate,
    convert_like,
    embed_in_zeros,
    get_namespace,
    is_complex,
    is_double,
    is_gradient_tracked,
    is_tensor,
    needs_gradient,
    to_numpy,
    zeros,
)
from resolvent.backend.constant import Constant
from resolvent.backend.fft.axis_transforms import find_largest_prime_factor
from resolvent.backend.fft.bases import CosineBasis, FourierBasis, SpectralBasis, find_fast_length
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_finite, as_shape
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.filters.direct_convolution import Correlation
from resolvent.operators.filters.padding import Extension
from resolvent.operators.linear import LinearOperator

Boundary = Literal["periodic", "reflect", "zero", "valid"]
_PAD_MODES = {"periodic": "wrap", "reflect": "symmetric", "zero": "constant", "valid": "constant"}
# The FFT is slow on an axis whose length has a prime factor above this value.
_MAX_FAST_PRIME = 100
# Padding avoids such a length only if it enlarges the array by at most this factor.
_MAX_PADDING_RATIO = 1.6


def _correlate_and_fold(extension: Extension, full_correlation: Correlation, y: np.ndarray) -> np.ndarray:
    return extension.fold_margins(full_correlation(y)).copy()


class Convolution(LinearOperator):
    """Convolution with a point-spread function (PSF), in any number of dimensions.

    Kernels with few non-zero entries are applied to NumPy arrays by direct summation, and all others by FFT.

    Parameters
    ----------
    psf : array_like
        Kernel, with its origin at index ``size // 2`` on each axis. It is not normalised. It must have as many axes as
        the input, with length 1 on axes that it does not couple, such as a colour axis.
    shape : int or tuple of int
        Shape of the input.
    boundary : {"periodic", "reflect", "zero", "valid"}, default "periodic"
        How the input is extended beyond its edges; "reflect" is the mode of `scipy.ndimage`. "valid" keeps only the
        outputs that need no extension, so each axis shrinks by the kernel size minus 1.

    Examples
    --------
    >>> Convolution([1.0, 2.0, 1.0], 4, "zero")([0.0, 1.0, 0.0, 1.0]).round(9)
    array([1., 2., 2., 2.])
    """

    mixed_axes: tuple[int, ...]

    def __init__(self, psf: ArrayLike, shape: Shape | int, boundary: Boundary = "periodic") -> None:
        kernel = as_finite(psf, "the PSF")
        self.psf = to_numpy(kernel).copy()
        self.kernel = Constant(kernel if needs_gradient(kernel) else self.psf, "the PSF")
        self.input_shape = shape = as_shape(shape)
        if boundary not in get_args(Boundary):
            raise ValueError(f"boundary must be one of {', '.join(get_args(Boundary))}, got {boundary!r}")
        if self.psf.ndim != len(shape):
            raise ValueError(
                f"the PSF, of shape {self.psf.shape}, must have as many axes as the image, of shape {shape}"
            )
        if boundary == "valid" and any(k > n for k, n in zip(self.psf.shape, shape)):
            raise ValueError(
                f"boundary='valid' requires an image at least as large as the PSF, "
                f"got image shape {shape} and PSF shape {self.psf.shape}"
            )
        self.boundary = boundary
        self.constants = (self.kernel,)
        self.mixed_axes = tuple(axis for axis, size in enumerate(self.psf.shape) if size > 1)
        self._leading_margins = [size - 1 - size // 2 for size in self.psf.shape]
        self._margins = [(margin, size // 2) for margin, size in zip(self._leading_margins, self.psf.shape)]
        self.output_shape = tuple(n - (k - 1) * (boundary == "valid") for n, k in zip(shape, self.psf.shape))
        self._spectra: dict[object, Array] = {}
        self._periodic_by_domain: dict[Shape, Convolution] = {}

    def find_periodic_domain(
        self, padded_axes: tuple[int, ...], multiples: Shape | None = None
    ) -> tuple[Shape, Window]:
        """Find a domain on which a periodic convolution reproduces this operator's outputs.

        Parameters
        ----------
        padded_axes : tuple of int
            Axes that may be padded to a fast FFT length.
        multiples : tuple of int, optional
            Number that must divide the padded length, for each axis.

        Returns
        -------
        domain : tuple of int
            Shape of the domain.
        window : tuple of slice
            Position of the input in the domain.
        """
        is_extended = self.boundary in ("zero", "reflect")
        domain = []
        window = []
        for axis, (n, k) in enumerate(zip(self.input_shape, self.psf.shape)):
            is_padded = axis in padded_axes and self.boundary != "periodic"
            multiple = multiples[axis] if multiples else 1
            domain.append(multiple * find_fast_length(-(-(n + (k - 1) * is_extended) // multiple)) if is_padded else n)
            window.append(
                slice(self._leading_margins[axis] * is_extended, self._leading_margins[axis] * is_extended + n)
            )
        return tuple(domain), tuple(window)

    def get_output_window(self, window: Window) -> Window:
        """Return the position of this operator's outputs in a periodic domain.

        Parameters
        ----------
        window : tuple of slice
            Position of the input, from `find_periodic_domain`.

        Returns
        -------
        tuple of slice
            Position of the outputs.
        """
        starts = [
            axis_slice.start + margin * (self.boundary == "valid")
            for axis_slice, margin in zip(window, self._leading_margins)
        ]
        return tuple(slice(start, start + size) for start, size in zip(starts, self.output_shape))

    def to_periodic(self, domain: Shape) -> "Convolution":
        """Return the periodic convolution with the same kernel on another domain.

        Parameters
        ----------
        domain : tuple of int
            Input shape of the periodic convolution.

        Returns
        -------
        Convolution
            The periodic convolution, which is cached.
        """
        if self.boundary == "periodic" and domain == self.input_shape:
            return self
        if domain not in self._periodic_by_domain:
            self._periodic_by_domain[domain] = Convolution(self.kernel.original_value, domain)
        return self._periodic_by_domain[domain]

    @cached_property
    def _periodic_stages(self) -> tuple[Extension, "Convolution", Window]:
        """The factors of this operator: an extension, a periodic convolution and a crop."""
        domain, window = self.find_periodic_domain(self.mixed_axes)
        extension = Extension(domain, window, reflect=self.boundary == "reflect")
        return extension, self.to_periodic(domain), self.get_output_window(window)

    @cached_property
    def _has_few_taps(self) -> list[bool]:
        """Whether direct summation applies, in single precision (index 0) and in double precision (index 1)."""
        return [Correlation.supports_kernel(self.psf, double) for double in (False, True)]

    @cached_property
    def _direct_correlations(self) -> tuple[Correlation, Callable[[Array], Array]]:
        """The implementations of this operator and of its adjoint by direct summation."""
        shape = self.input_shape
        full_margins = [(size - 1, size - 1) for size in self.psf.shape]
        margins = [(0, 0)] * len(shape) if self.boundary == "valid" else self._margins
        mode = _PAD_MODES[self.boundary]
        forward = Correlation(np.flip(self.psf), shape, margins, mode)
        if self.boundary != "reflect":
            adjoint_margins = full_margins if self.boundary == "valid" else [pair[::-1] for pair in margins]
            return forward, Correlation(self.psf, self.output_shape, adjoint_margins, mode)
        if self._is_symmetric:
            return forward, forward
        full_correlation = Correlation(self.psf, shape, full_margins, "constant")
        domain = tuple(n + size - 1 for n, size in zip(shape, self.psf.shape))
        extension = Extension(
            domain, tuple(slice(start, start + n) for start, n in zip(self._leading_margins, shape)), reflect=True
        )
        return forward, partial(_correlate_and_fold, extension, full_correlation)

    @cached_property
    def _padded_convolutions(self) -> tuple["Convolution", "Convolution"] | None:
        """Valid convolutions that implement this periodic one and its adjoint on padded input.

        They are used only if a large prime factor makes the FFT of the unpadded input slow; otherwise this is None.
        """
        domain = tuple(n + size - 1 for n, size in zip(self.input_shape, self.psf.shape))
        is_slow = any(find_largest_prime_factor(self.input_shape[axis]) > _MAX_FAST_PRIME for axis in self.mixed_axes)
        if not is_slow or math.prod(domain) > _MAX_PADDING_RATIO * math.prod(self.input_shape):
            return None
        return Convolution(self.psf, domain, "valid"), Convolution(np.flip(self.psf).conj(), domain, "valid")

    def _forward(self, x: Array) -> Array:
        if Correlation.supports_input(x) and self._has_few_taps[is_double(x)]:
            return self._direct_correlations[0](x)
        if self.boundary == "periodic":
            return self._apply_fft_filter(x, adjoint=False)
        extension, periodic, output_window = self._periodic_stages
        return periodic._forward(extension._forward(x))[output_window] + 0

    def _adjoint(self, y: Array) -> Array:
        if Correlation.supports_input(y) and self._has_few_taps[is_double(y)]:
            return self._direct_correlations[1](y)
        if self.boundary == "periodic":
            return self._apply_fft_filter(y, adjoint=True)
        extension, periodic, output_window = self._periodic_stages
        return extension.fold_margins(periodic._adjoint(embed_in_zeros(y, periodic.output_shape, output_window))) + 0

    def _apply_fft_filter(self, x: Array, adjoint: bool) -> Array:
        if not is_tensor(x) and self._padded_convolutions:
            margins = [pair[::-1] for pair in self._margins] if adjoint else self._margins
            return self._padded_convolutions[adjoint]._forward(np.pad(x, margins, "wrap"))
        if is_complex(self.psf):
            x = cast(x, double=is_double(x), complex_=True)
        basis = FourierBasis(self.input_shape, self.mixed_axes, real=not is_complex(x))
        response = self.get_spectrum(basis, x)
        spectrum = basis.forward(x)
        if is_tensor(x):
            return basis.inverse(spectrum * (conjugate(response) if adjoint else response))
        spectrum *= conjugate(response) if adjoint else response
        return basis.inverse(spectrum)

    @cached_property
    def _is_symmetric(self) -> bool:
        # A learned kernel is never treated as symmetric, because its gradient has asymmetric components.
        is_eligible = all(size % 2 for size in self.psf.shape) and not (is_complex(self.psf) or self.kernel.is_learned)
        tolerance = 1e-14 * np.abs(self.psf).max()
        return is_eligible and all(np.abs(self.psf - np.flip(self.psf, a)).max() <= tolerance for a in self.mixed_axes)

    def get_spectrum(self, basis: SpectralBasis, like: Array) -> Array | None:
        is_cosine = isinstance(basis, CosineBasis)
        is_diagonal = (self.boundary == "reflect" and self._is_symmetric) if is_cosine else self.boundary == "periodic"
        if not is_diagonal:
            return None
        if is_tensor(like) and is_gradient_tracked(self.kernel.original_value):
            return self._compute_tracked_response(basis, like)
        key = basis, like.device, is_double(like)
        if key not in self._spectra:
            self._spectra[key] = convert_like(self._compute_response(basis, is_double(like)), like)
        return self._spectra[key]

    def _compute_tracked_response(self, basis: SpectralBasis, like: Array) -> Array:
        """Compute the frequency response with tensor operations, so that autograd reaches the kernel."""
        wrapped = self.kernel.to_match(like)
        for axis in basis.axes:
            size = self.psf.shape[axis]
            period = self.input_shape[axis]
            indices = (get_namespace(like).arange(size, device=like.device) - size // 2) % period
            periodic_kernel = zeros((*wrapped.shape[:axis], period, *wrapped.shape[axis + 1 :]), wrapped)
            wrapped = periodic_kernel.index_add(axis, indices, wrapped)
        return basis.forward(wrapped)

    def _compute_response(self, basis: SpectralBasis, double: bool) -> np.ndarray:
        # Padding each axis just before its transform avoids transforming lines of zeros.
        response = cast(self.psf, double=double)
        is_cosine = isinstance(basis, CosineBasis)
        for axis in reversed(basis.axes):
            period = self.input_shape[axis] * (2 if is_cosine else 1)
            count = basis.get_frequencies(axis).size
            lines = np.moveaxis(response, axis, 0)
            wrapped = np.zeros((period, *lines.shape[1:]), lines.dtype)
            for index, line in enumerate(lines):
                wrapped[(index - len(lines) // 2) % period] += line
            transform = scipy.fft.rfft if count < period and not is_complex(wrapped) else scipy.fft.fft
            lines = transform(wrapped, axis=0, overwrite_x=True)[:count]
            response = np.moveaxis(lines.real if is_cosine else lines, 0, axis)
        return response

    @cached_property
    def _singular_value_range(self) -> tuple[float, float] | None:
        """The smallest and largest singular values, or None if no spectral basis diagonalises the operator."""
        shape = self.input_shape
        axes = self.mixed_axes
        like = np.zeros(1)
        for basis in FourierBasis(shape, axes, real=not is_complex(self.psf)), CosineBasis(shape, axes):
            if (spectrum := self.get_spectrum(basis, like)) is not None:
                magnitudes = np.abs(spectrum)
                return float(magnitudes.min()), float(magnitudes.max())
        return None

    @cached_property
    def exact_norm(self) -> Bound | None:  # type: ignore[override]
        return Bound(self._singular_value_range[1]) if self._singular_value_range else None

    @cached_property
    def min_singular_value_bound(self) -> float:  # type: ignore[override]
        if math.prod(self.input_shape) > 16 * max(self.psf.size, 1000):
            # For most blurs, a coarse spectrum already shows that the smallest singular value is too small to be
            # useful.
            coarse = np.abs(scipy.fft.fftn(self.psf, [2 * size for size in self.psf.shape]))
            if coarse.min() < 0.03 * coarse.max():
                return 0.0
        return (
            max(self._singular_value_range[0] - 1e-14 * self._singular_value_range[1], 0.0)
            if self._singular_value_range
            else 0.0
        )

    def get_analytic_norm_bound(self) -> Bound | None:
        if self.exact_norm or self.boundary != "reflect":
            return self.exact_norm or self._periodic_stages[1].exact_norm
        # Schur's test: the squared norm is at most the product of the largest absolute row sum and column sum.
        magnitudes = Convolution(np.abs(self.psf), self.input_shape, "reflect")
        return Bound(
            float(np.sqrt(magnitudes.psf.sum(dtype=float) * magnitudes.adjoint(np.ones(self.input_shape)).max()))
        )

    def __repr__(self) -> str:
        return f"Convolution({' x '.join(map(str, self.psf.shape))}, {self.boundary})"
