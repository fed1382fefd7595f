"""Planning of runs whose prior is a denoiser."""
