"""Indicator functions of convex sets."""
