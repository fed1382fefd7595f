"""Total variation and its variants."""

from collections.abc import Sequence

from resolvent.backend.arrays import Array, Shape
from resolvent.backend.validation import as_positive
from resolvent.fixedpoint.bounds import Provenance
from resolvent.functions.function import Function, Term
from resolvent.functions.penalties.norms import L1, L21
from resolvent.functions.profiles.profile import Profile
from resolvent.functions.profiles.profiled import ProfiledGroups, as_profile, compute_surrogate_weight
from resolvent.functions.prox_solvers.iterative_prox import compute_iterative_prox
from resolvent.operators.filters.gradient import Gradient, Spacing, as_axes
from resolvent.operators.filters.symmetrised_gradient import SymmetrisedGradient
from resolvent.operators.linear import LinearOperator


class TV(Function):
    """The total variation Σ‖∇x‖ over all pixels, with forward differences that are zero at the last index.

    The prox is computed iteratively.

    Parameters
    ----------
    isotropic : bool, default True
        Whether to take the Euclidean norm of the differences at each pixel. If False, sum their absolute values.
    channel_axis : int, optional
        The axis of the colour channels. It is not differenced, and the isotropic norm spans it, so that the
        channels have common edges. Default: no channels.
    spacing : float or sequence of float, optional
        The pixel size along each differenced axis. Default: 1.
    axes : sequence of int, optional
        The axes along which to take differences. Default: all axes except `channel_axis`.
    profile : Profile or Function, optional
        A profile s, such as `rv.LogSum(delta=0.1)`, which replaces each norm t by s(t). Default: s(t) = t.

    References
    ----------
    L. I. Rudin, S. Osher and E. Fatemi, "Nonlinear total variation based noise removal algorithms", Physica D, 1992.

    Examples
    --------
    >>> TV()([[0.0, 3.0], [4.0, 4.0]])
    6.0
    """

    has_prox = False

    def __init__(
        self,
        *,
        isotropic: bool = True,
        channel_axis: int | None = None,
        spacing: Spacing = None,
        axes: Sequence[int] | None = None,
        profile: Profile | Function | None = None,
    ) -> None:
        self.profile = None if profile is None else as_profile(profile)
        self.convex = self.profile is None or not self.profile.weak_convexity
        self.isotropic = isotropic
        self.channel_axis = channel_axis
        self.spacing = spacing
        self.axes = axes

    def terms(self, shape: Shape) -> list[Term]:
        channels = () if self.channel_axis is None else as_axes(self.channel_axis, len(shape), "channel_axis")
        axes = range(len(shape)) if self.axes is None else as_axes(self.axes, len(shape), "axes")
        gradient = Gradient(shape, self.spacing, [axis for axis in axes if axis not in channels])
        group_axes = (0, *(axis + 1 for axis in channels))
        if self.profile is None:
            return [Term(L21(group_axes) if self.isotropic else L1(), gradient)]
        return [Term(ProfiledGroups(self.profile, group_axes if self.isotropic else ()), gradient)]

    def get_convex_surrogate(self) -> Function:
        if self.profile is None:
            return self
        convex_tv = TV(isotropic=self.isotropic, channel_axis=self.channel_axis, spacing=self.spacing, axes=self.axes)
        return compute_surrogate_weight(self.profile) * convex_tv

    @property
    def own_basis(self) -> Provenance:
        return self.profile.basis if self.profile else "proved"

    def _value(self, x: Array) -> float:
        ((penalty, gradient),) = self.terms(tuple(x.shape))
        return penalty._value(gradient(x))

    def _prox(self, x: Array, step: float) -> Array:
        return compute_iterative_prox(self, x, step)


class HuberTV(TV):
    """Smoothed total variation: `TV` with each norm t replaced by t²/(2·delta) below `delta` and t − delta/2 above.

    Parameters
    ----------
    delta : float
        The positive gradient magnitude below which the penalty is quadratic, in the units of `x` per unit of
        `spacing`.
    isotropic : bool, default True
        Whether t is the Euclidean norm of the differences at a pixel. If False, each difference is penalised alone.
    channel_axis : int, optional
        The axis of the colour channels, as for `TV`. Default: no channels.
    spacing : float or sequence of float, optional
        The pixel size along each differenced axis. Default: 1.
    axes : sequence of int, optional
        The axes along which to take differences. Default: all axes except `channel_axis`.
    profile : Profile or Function, optional
        A convex profile s, whose Moreau envelope is then applied to each norm. Default: s(t) = t.

    Examples
    --------
    >>> HuberTV(delta=1.0)([0.0, 0.5, 3.5])
    2.625
    """

    def __init__(
        self,
        *,
        delta: float,
        isotropic: bool = True,
        channel_axis: int | None = None,
        spacing: Spacing = None,
        axes: Sequence[int] | None = None,
        profile: Profile | Function | None = None,
    ) -> None:
        super().__init__(isotropic=isotropic, channel_axis=channel_axis, spacing=spacing, axes=axes, profile=profile)
        self.delta = as_positive(delta, "delta")

    def terms(self, shape: Shape) -> list[Term]:
        return [Term(penalty.envelope(self.delta), gradient) for penalty, gradient in super().terms(shape)]

    def _grad(self, x: Array) -> Array:
        ((penalty, gradient),) = self.terms(tuple(x.shape))
        return gradient.adjoint(penalty._grad(gradient(x)))


def TGV(image: LinearOperator, slope: LinearOperator, ratio: float = 2.0, spacing: Spacing = None) -> Function:
    """Second-order total generalised variation, ‖∇x − w‖₂,₁ + ratio·‖sym ∇w‖₂,₁.

    Unlike `TV`, it preserves linear ramps. The vector field w is a second unknown:
    ``image, slope = rv.unknowns(shape, (len(shape), *shape))``.

    Parameters
    ----------
    image : LinearOperator
        The unknown x, from `rv.unknowns`.
    slope : LinearOperator
        The unknown w, with one component per axis of x along its first axis.
    ratio : float, default 2
        The positive weight of the second-order term relative to the first, in the units of `spacing`.
    spacing : float or sequence of float, optional
        The pixel size along each axis. Default: 1.

    Returns
    -------
    Function
        The penalty, as a function of both unknowns.

    References
    ----------
    K. Bredies, K. Kunisch and T. Pock, "Total generalized variation", SIAM Journal on Imaging Sciences, 2010.

    Examples
    --------
    >>> import resolvent as rv
    >>> image, slope = rv.unknowns((4, 4), (2, 4, 4))
    >>> objective = rv.SquaredL2(y=1.0) @ image + 0.1 * rv.TGV(image, slope)
    >>> objective.shape
    (48,)
    """
    if not (isinstance(image, LinearOperator) and isinstance(slope, LinearOperator)):
        raise TypeError(
            f"TGV takes two unknowns, got {type(image).__name__} and {type(slope).__name__}: "
            "write image, slope = rv.unknowns(shape, (len(shape), *shape))"
        )
    first_order = L21() @ (Gradient(image.output_shape, spacing) @ image - slope)
    slope_gradient = SymmetrisedGradient(slope.output_shape, spacing) @ slope
    return first_order + as_positive(ratio, "ratio") * L21((0, 1)) @ slope_gradient
