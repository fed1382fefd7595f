"""Tomographic projectors and back-projection."""
