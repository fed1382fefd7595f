"""Tracing of a network's layers and of their inputs and outputs."""
