"""Decides which worker runs which batch, when a batch is retried, and how many workers there are."""
