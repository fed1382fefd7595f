"""Rules that build functions from other functions."""
