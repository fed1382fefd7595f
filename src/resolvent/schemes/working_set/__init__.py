"""Proximal Newton method for sparse regression: working sets, coordinate descent and Newton steps on the support."""
