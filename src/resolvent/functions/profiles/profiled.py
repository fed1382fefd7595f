"""Functions that apply a profile to the magnitude of each entry, or to the norm of each group."""

from collections.abc import Callable

import numpy as np

from resolvent.backend.arrays import (
    Array,
    convert_like,
    detach_array,
    is_complex,
    is_gradient_tracked,
    is_on_device,
    to_numpy,
)
from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.backend.vectors import sum_entries
from resolvent.fixedpoint.bounds import Provenance
from resolvent.functions.function import Function
from resolvent.functions.losses.classical import Huber
from resolvent.functions.losses.data_fidelity import DataFidelity
from resolvent.functions.manifolds import CurvedSigns, Manifold
from resolvent.functions.penalties.group_kernels import reshape_to_groups
from resolvent.functions.penalties.norms import L1, L21
from resolvent.functions.profiles.builtin import BuiltinProfile
from resolvent.functions.profiles.profile import Profile


def _compute_magnitudes(x: Array, axes: tuple[int, ...]) -> Array:
    return L21(axes)._compute_norms(x) if axes else abs(x)


def _compute_profile_prox(profile: Profile, x: Array, step: Array, axes: tuple[int, ...] = ()) -> Array:
    """Return the prox for groups that span `axes`. A user-defined profile needs NumPy arrays on the host."""
    stays_on_device = is_on_device(x) and isinstance(profile, BuiltinProfile)
    if stays_on_device or is_gradient_tracked(x) or is_gradient_tracked(step) or is_complex(x):
        magnitudes = _compute_magnitudes(x, axes)
        if stays_on_device and isinstance(profile, BuiltinProfile):
            shrunk = profile.shrink_on_device(detach_array(magnitudes), detach_array(step))
        else:
            shrunk = _compute_profile_prox(profile, detach_array(magnitudes), detach_array(step))
        if is_gradient_tracked(magnitudes) or is_gradient_tracked(step):
            # A Newton step from the root leaves the value unchanged and supplies the implicit derivative.
            w = shrunk + (shrunk == 0)
            residual = w + step * profile.slope(w) - magnitudes
            shrunk = shrunk - (shrunk > 0) * residual / detach_array(1 + step * profile.curvature(w))
        return x * (shrunk / (magnitudes + (magnitudes == 0)))
    leading_axes = tuple(range(len(axes)))
    transposed = to_numpy(x) if axes == leading_axes else np.moveaxis(to_numpy(x), axes, leading_axes)
    groups = np.require(reshape_to_groups(transposed, len(axes)), requirements=["C", "W"])
    if np.ndim(step) == 0:
        steps = np.array([float(step)])
    else:
        steps = np.broadcast_to(to_numpy(step), x.shape).astype(float).ravel()
    shrunk = profile.shrink(groups, steps).reshape(transposed.shape)
    return convert_like(shrunk if axes == leading_axes else np.moveaxis(shrunk, leading_axes, axes), x)


def compute_surrogate_weight(profile: Profile) -> float:
    """Return s(scale)/scale, the weight of the norm that is the convex surrogate of a profile with a kink."""
    return float(profile(np.array([profile.scale]))[0] / profile.scale)


class _ProfileFunction(Function):
    """Base class of the functions whose constants derive from a profile."""

    profile: Profile
    never_negative = True

    def _set_profile(self, profile: Profile, max_weight: float = 1.0) -> None:
        self.profile = profile
        self.weak_convexity = max_weight and max_weight * profile.weak_convexity
        self.convex = not self.weak_convexity
        self.smoothness = profile.smoothness and max_weight * profile.smoothness
        self.unit_cost = float(profile(np.array([profile.scale]))[0])

    @property
    def own_basis(self) -> Provenance:
        return self.profile.basis


class Profiled(DataFidelity, _ProfileFunction):
    """The function Σ weights·s(|x − y|) for a profile s."""

    def __init__(self, profile: Profile, data: Array, y: Array, weights: Array) -> None:
        super().__init__(data, y=y, weights=weights)
        self._set_profile(profile, float(self.weights.host.max()))
        self.sign_symmetric = self.y.is_zero

    @property
    def has_grad(self) -> bool:
        return self.profile.smoothness is not None

    def _evaluate_penalty(self, residual: Array) -> Array:
        return self.profile(abs(residual))

    def _shrink_residual(self, residual: Array, step: Array) -> Array:
        return _compute_profile_prox(self.profile, residual, step)

    def derivative(self, x: ArrayLike) -> Array:
        """Return the gradient at the entries where x ≠ y, and zero at the others, even if the profile has a kink."""
        residual = self._compute_residual(self._validate_input(x))
        magnitudes = abs(residual) + (residual == 0)
        return self._apply_weights(residual * (self.profile.slope(magnitudes) / magnitudes))

    def _grad(self, x: Array) -> Array:
        return self.derivative(x) if self.has_grad else super()._grad(x)

    def _curvature(self, x: Array) -> Array | None:
        return None if is_complex(x) else self._apply_weights(self.profile.curvature(abs(self._compute_residual(x))))

    def manifold(self, point: Array) -> Manifold | None:
        if is_complex(point):
            return None
        magnitudes = abs(self._compute_residual(point))
        curvatures = self._apply_weights(self.profile.curvature(magnitudes + (magnitudes == 0)))
        weights, centre = self.weights.to_match(point), self.y.to_match(point)
        return CurvedSigns(point, weights, centre, self.derivative(point), curvatures)

    def get_convex_surrogate(self) -> Function:
        y, weights = self.y.value, self.weights.value
        if self.profile.has_kink:
            return compute_surrogate_weight(self.profile) * L1(y=y, weights=weights)
        # Huber's loss with the same curvature at zero and the same maximum slope.
        magnitudes = self.profile.scale * np.geomspace(1e-3, 10, 40)
        slopes = self.profile.slope(magnitudes)
        delta = float(slopes.max() * magnitudes[0] / slopes[0])
        return float(slopes[0] / magnitudes[0]) * Huber(delta=delta, y=y, weights=weights)


class Admissible(Profiled):
    """The function Σ weights·s(|x − y|) for a user-defined profile s.

    The profile must be admissible: s(0) = 0, s is increasing, and s(w)/w² is non-increasing. These conditions are
    tested on a grid of eight decades around the profile's scale.

    Parameters
    ----------
    profile : Profile or callable
        The profile s. A callable is wrapped in a `Profile` with the default options.
    y : float or array_like, optional
        The centre (the measurements, for a loss): a scalar, or an array with the shape of `x`. Default: 0.
    weights : float or array_like, optional
        Non-negative weights: a scalar, or an array with the shape of `x`. Default: 1.

    Raises
    ------
    ValueError
        If the profile is not admissible.

    Examples
    --------
    >>> round(Admissible(np.arctan)([1.0, -1.0]), 4)
    1.5708
    """

    def __init__(
        self,
        profile: Profile | Callable[[Array], Array],
        /,
        y: ScalarOrArray | None = None,
        *,
        weights: ScalarOrArray | None = None,
    ) -> None:
        profile = profile if isinstance(profile, Profile) else Profile(profile)
        if profile.violation:
            raise ValueError(f"the profile is not admissible: {profile.violation}")
        super().__init__(profile, None, y, weights)


class ProfiledGroups(_ProfileFunction):
    """The function Σ s(‖group‖₂), where each group spans the axes in `axis`."""

    sign_symmetric = True

    def __init__(self, profile: Profile, axis: tuple[int, ...]) -> None:
        self._set_profile(profile)
        self._axes = axis
        self.smoothness = None

    def _value(self, x: Array) -> float:
        return sum_entries(self.profile(_compute_magnitudes(x, self._axes)))

    def _prox(self, x: Array, step: float) -> Array:
        return _compute_profile_prox(self.profile, x, step, self._axes)

    def __repr__(self) -> str:
        return "a profile"


def as_profile(profile: object) -> Profile:
    """Return a `Profile` unchanged, or extract the profile of a function such as `rv.LogSum()`."""
    if isinstance(profile, Profiled) and profile.y.is_zero and profile.weights.scalar_value is not None:
        return profile.weights.value * profile.profile
    if not isinstance(profile, Profile):
        raise TypeError(
            f"a profile is an rv.Profile, or a robust function without y, such as rv.LogSum(); got {profile!r}"
        )
    return profile
