"""Solvers of the layer-wise sparsification problem."""
