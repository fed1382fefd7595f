"""Splitting schemes. Each one converts a `Problem` into a fixed-point `Iteration`."""
