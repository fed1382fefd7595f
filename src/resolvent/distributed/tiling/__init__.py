"""Solving an image larger than memory in overlapping tiles."""
