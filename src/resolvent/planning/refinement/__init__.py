"""Verification and refinement of small convex problems by a dense second-order method."""
