"""What runs in the caller's thread: checking and copying a batch, and backpressure."""
