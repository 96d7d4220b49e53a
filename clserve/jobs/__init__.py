"""Batch jobs: files in, files out, and resuming."""
