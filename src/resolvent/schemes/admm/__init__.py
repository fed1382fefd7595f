"""The alternating direction method of multipliers (ADMM)."""
