"""Building OpenCL programs, and their cache in memory and on disk."""
