"""How ops, batches and results travel between the driver and the workers."""
