"""File-to-file jobs: option parsing, batches and the process pool."""
