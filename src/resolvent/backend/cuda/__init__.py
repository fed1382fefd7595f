"""Device selection, CUDA graphs and CUDA kernels."""
