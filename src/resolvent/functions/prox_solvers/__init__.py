"""Splittings of a sum, and iterative evaluation of its prox."""
