"""A job's output folder. docs/job-output.md describes the format."""

MANIFEST = "_job.json"
FAILED = "_failed.jsonl"
IMAGES = "_images"
RUNS = "_runs"
DAMAGED = "_damaged"
VERIFIED = "_verified"
