"""Least-squares solvers that exploit the structure of operators."""
