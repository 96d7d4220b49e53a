"""Runs a planned job: read tasks, the pool's workers and write tasks, with backpressure and retries."""
