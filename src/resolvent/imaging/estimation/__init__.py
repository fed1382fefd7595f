"""Estimation of the noise level and the regularisation weight."""
