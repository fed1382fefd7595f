"""Convolutions, finite differences, padding and resampling."""
