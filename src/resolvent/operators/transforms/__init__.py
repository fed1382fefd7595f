"""Fourier, wavelet and random transforms."""
