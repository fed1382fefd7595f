"""Primal-dual schemes."""
