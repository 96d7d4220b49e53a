"""Device buffers, host arrays, and the transfers between them."""
