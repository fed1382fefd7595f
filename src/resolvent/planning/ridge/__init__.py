"""Tikhonov regularisation, which is also ridge regression: its linear systems and the rules for its weight."""
