"""Robust losses and invex penalties: sums of a scalar profile s over the magnitudes of entries or groups."""
