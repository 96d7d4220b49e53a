"""The workers: the Ray actor, and the code in the driver that places, starts, watches and replaces it."""
