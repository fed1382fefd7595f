"""Time to equal accuracy, compared with other libraries (the peers). See `python -m benchmarks --help`."""
