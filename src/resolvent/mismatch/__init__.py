"""Solving with a back-projector K that is not the adjoint of H: when that converges, and how far off it ends."""

from resolvent.mismatch.analysis import Analysis, analyze
from resolvent.mismatch.forward_backward import Preconditioned

__all__ = ["Analysis", "Preconditioned", "analyze"]
