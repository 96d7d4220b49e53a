"""A user's functions: loading them, sending them to other nodes, and telling whether they have changed."""
