"""Array operations, transforms, threads and compiled kernels: the only layer that depends on where data is stored."""
