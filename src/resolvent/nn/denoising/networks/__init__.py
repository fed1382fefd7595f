"""Architectures of the denoising networks."""
