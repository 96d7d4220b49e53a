"""A job's output folder. docs/job-output.md describes the format."""
