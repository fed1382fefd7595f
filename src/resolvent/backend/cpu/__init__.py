"""Kernel compilation, the thread pool and buffer reuse."""
