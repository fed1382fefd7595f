"""The safeguard that preserves the convergence theorem of an accelerated iteration."""

from resolvent.backend.scalars import Scalar, select_where

# The first extrapolation may be this many times as long as the first residual.
_INITIAL_LIMIT_FACTOR = 1e6
# The limit decays with this power of the number of accepted extrapolations. Any power above 1 is summable.
_DECAY_EXPONENT = 1.1


class SummabilitySafeguard:
    """Accepts only extrapolations whose lengths form a summable sequence. An averaged map tolerates such errors."""

    def __init__(self) -> None:
        self.initial_limit: Scalar = 0.0
        self.accepted_count: Scalar = 0.0

    def accept_extrapolation(self, length: Scalar, residual: Scalar) -> Scalar:
        """Return whether an extrapolation of this `length` is accepted, and count it if so."""
        self.initial_limit = select_where(self.initial_limit == 0, _INITIAL_LIMIT_FACTOR * residual, self.initial_limit)
        is_accepted = length <= self.initial_limit / (1 + self.accepted_count) ** _DECAY_EXPONENT
        self.accepted_count = select_where(is_accepted, self.accepted_count + 1, self.accepted_count)
        return is_accepted
