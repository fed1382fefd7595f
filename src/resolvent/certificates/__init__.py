"""Duality gaps for convex sums, from dual-feasible points that are recovered from the iterates."""
