"""Data-fidelity terms."""
