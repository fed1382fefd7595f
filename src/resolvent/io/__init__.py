"""File readers and writers. They exchange plain arrays and metadata with the rest of the package."""
