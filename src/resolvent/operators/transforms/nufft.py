"""The non-uniform fast Fourier transform."""

import math
import operator
from functools import cached_property, reduce
from typing import Any

import numpy as np
import scipy.fft

from resolvent.backend.arrays import Array, Shape, cast, embed_in_zeros, is_complex, is_double
from resolvent.backend.constant import Constant
from resolvent.backend.cpu.thread_pool import THREAD_COUNT, run_parallel, split_range
from resolvent.backend.fft.bases import CosineBasis, SpectralBasis
from resolvent.backend.optional_dependencies import import_optional
from resolvent.backend.types import ArrayLike
from resolvent.backend.validation import as_constant_numpy, as_shape
from resolvent.fixedpoint.bounds import Bound
from resolvent.operators.host import HostOperator
from resolvent.operators.norms import estimate_envelope_scale
from resolvent.operators.transforms.fourier import filter_coil_images, map_coil_ranges, sum_over_coils
from resolvent.operators.transforms.gridding import Gridding


class NUFFT(HostOperator):
    """The Fourier transform sampled at arbitrary frequencies.

    At integer `points` it equals the entries of `Fourier`. ``A* A`` is applied as one zero-padded FFT convolution. This
    class needs the extra ``resolvent[nufft]``.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of the input, with 1 to 3 axes.
    points : array_like
        Frequencies in cycles per field of view, of shape ``(..., len(shape))``; for one axis, a vector is also
        accepted. The output has shape ``points.shape[:-1]``.
    coils : array_like, optional
        Coil sensitivity maps, of shape ``(n_coils, *shape)``. If given, ``coil * x`` is sampled for each coil, and the
        output has a leading coil axis.

    References
    ----------
    A. H. Barnett, J. Magland and L. af Klinteberg, "A parallel nonuniform fast Fourier transform library based on an
    'exponential of semicircle' kernel", SIAM Journal on Scientific Computing 41(5), 2019.

    Examples
    --------
    >>> abs(NUFFT(4, [0.0, 1.0])(np.ones(4))).round(6)
    array([2., 0.])
    """

    supports_complex = _makes_complex = has_fast_normal = True

    def __init__(self, shape: Shape | int, points: ArrayLike, coils: ArrayLike | None = None) -> None:
        import_optional("finufft", "nufft")
        self.input_shape = as_shape(shape)
        shape = self.input_shape
        points = as_constant_numpy(points, "points")
        if points.ndim == 1 == len(shape):
            points = points[:, None]
        if len(shape) > 3 or points.ndim < 2 or points.shape[-1] != len(shape) or is_complex(points):
            raise ValueError(
                f"shape must have 1 to 3 axes and points must be real, of shape (..., {len(shape)}); "
                f"got shape={shape} and {points.dtype} points of shape {points.shape}"
            )
        self._maps = Constant(np.ones((1, *shape)) if coils is None else as_constant_numpy(coils, "coils"), "coils")
        if self._maps.host.shape[1:] != shape:
            raise ValueError(f"coils must have shape (coil, *{shape}), got {self._maps.shape}")
        self.output_shape = self._maps.host.shape[: coils is not None] + points.shape[:-1]
        cycles = points.reshape(-1, len(shape)).T / np.array(shape, float)[:, None]
        self._radians = np.ascontiguousarray(2 * np.pi * (cycles - np.rint(cycles)))
        self.constants = () if coils is None else (self._maps,)
        self._griddings: dict[bool, Gridding] = {}
        self._idle_plans: dict[tuple, list] = {}
        self.cost_per_apply = 40 * self._maps.host.size
        self.envelope_axes = tuple(range(len(shape)))
        self._envelope_scales = dict[SpectralBasis, Bound]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_plans": {}}

    def _create_plan(self, nufft_type: int, shape: Shape, double: bool, start: int = 0, stop: int | None = None) -> Any:
        """Create a finufft plan for points `start` to `stop`. Type 2 samples the spectrum, and type 1 is its adjoint.

        `double` only sets the accuracy. The plan always computes in double precision, because single precision cannot
        represent the points finely enough on a long axis.
        """
        eps = max(1e-12 if double else 1e-6, 1e-15 * max(shape))
        sign = 1 if nufft_type == 1 else -1
        # Each plan uses one thread, because finufft's OpenMP threads do not survive a fork.
        finufft = import_optional("finufft", "nufft")
        plan = finufft.Plan(nufft_type, shape, eps=eps, isign=sign, dtype="complex128", nthreads=1)
        plan.setpts(*self._radians[:, start:stop])
        return plan

    def _transform_point_range(self, start: int, stop: int, nufft_type: int, values: np.ndarray) -> np.ndarray:
        """Apply the transform for points `start` to `stop`. Plans are pooled, since they are not thread-safe."""
        idle_plans = self._idle_plans.setdefault((nufft_type, is_double(values), start, stop), [])
        try:
            plan = idle_plans.pop()
        except IndexError:
            plan = self._create_plan(nufft_type, self.input_shape, is_double(values), start, stop)
        result = plan.execute(np.ascontiguousarray(values[start:stop] if nufft_type == 1 else values, complex))
        idle_plans.append(plan)
        return np.multiply(result, math.prod(self.input_shape) ** -0.5, dtype=values.dtype.char.upper())

    def _transform_in_parallel(self, nufft_type: int, values: np.ndarray) -> list[np.ndarray]:
        """Return the transforms of consecutive ranges of points, using several threads if the coils do not."""
        count = self._radians.shape[1]
        ranges = split_range(count, 100 * count if len(self._maps.host) < THREAD_COUNT else 0)
        return run_parallel(self._transform_point_range, ranges, nufft_type, values)

    def _apply_host_forward(self, x: np.ndarray) -> np.ndarray:
        maps = self._maps.to_match(x)

        def sample_coil_range(start: int, stop: int) -> list[np.ndarray]:
            return [
                samples
                for coil in maps[start:stop]
                for samples in self._transform_in_parallel(2, coil * x if self.constants else x)
            ]

        return np.concatenate(
            [samples for sample_blocks in map_coil_ranges(sample_coil_range, maps) for samples in sample_blocks]
        ).reshape(self.output_shape)

    def _apply_host_adjoint(self, y: np.ndarray) -> np.ndarray:
        def compute_coil_image(coil_index: int) -> np.ndarray:
            return reduce(
                operator.iadd, self._transform_in_parallel(1, y.reshape(-1, self._radians.shape[1])[coil_index])
            )

        return sum_over_coils(self._maps.to_match(y), compute_coil_image) if self.constants else compute_coil_image(0)

    def _apply_on_device(self, x: Array, adjoint: bool) -> Array:
        if (double := is_double(x)) not in self._griddings:
            self._griddings[double] = Gridding(self.input_shape, self._radians, double)
        gridding = self._griddings[double]
        maps = self._maps.to_match(x)
        if adjoint:
            return (maps.conj() * gridding.adjoint(x.reshape(len(maps), -1))).sum(0)
        return gridding.forward(maps * x).view(self.output_shape)

    @cached_property
    def _normal_psf(self) -> np.ndarray:
        """The point-spread function of ``A* A`` without coils, at offsets -n to n - 1 on each axis."""
        ones = np.ones(self._radians.shape[1], complex)
        return self._create_plan(1, tuple(2 * n for n in self.input_shape), True).execute(ones) / math.prod(
            self.input_shape
        )

    @cached_property
    def _response(self) -> Constant:
        # Any period of at least 2n − 1 gives the same filter, and 2n itself may have a large prime factor.
        periods = tuple(scipy.fft.next_fast_len(2 * n) for n in self.input_shape)
        window = tuple(slice(p // 2 - n, p // 2 + n) for n, p in zip(self.input_shape, periods))
        padded = embed_in_zeros(self._normal_psf, periods, window)
        return Constant(scipy.fft.fftn(np.fft.ifftshift(padded)).real, "the response")

    def normal(self, x: Array) -> Array:
        return filter_coil_images(x, self._maps.to_match(x), self._response.to_match(x), tuple(range(x.ndim)))

    def get_normal_envelope(self, basis: SpectralBasis, like: Array) -> tuple[Array, Bound] | None:
        if not isinstance(basis, CosineBasis):
            return None
        # The envelope is the smoothed sampling density. A cosine contains both signs of its frequency, so the larger of
        # the two densities is used.
        psf = self._normal_psf
        for axis, n in enumerate(self.input_shape):
            taper = np.exp(-((np.arange(-n, n) / (n / 4)) ** 2))
            psf = np.moveaxis(np.moveaxis(psf, axis, -1) * taper, -1, axis)
        density = scipy.fft.fftn(np.fft.ifftshift(psf)).real
        for axis, n in enumerate(self.input_shape):
            density = np.maximum(density.take(range(n), axis), density.take(-np.arange(n), axis))
        envelope = density.clip(0) + 1
        if basis not in self._envelope_scales:
            self._envelope_scales[basis] = estimate_envelope_scale(
                self, basis, envelope, cast(like, double=False, complex_=True)
            )
        return envelope, self._envelope_scales[basis]

    def __repr__(self) -> str:
        return f"NUFFT({self._radians.shape[1]} points)"
