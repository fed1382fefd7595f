"""Imaging tasks in one call."""
