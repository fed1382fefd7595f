"""Operators and design matrices distributed by rows."""
