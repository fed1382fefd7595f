"""Norms and other regularisers."""
