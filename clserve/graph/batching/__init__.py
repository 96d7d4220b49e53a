"""Whether a graph's batches may be split and merged, and running a graph on another batch size than its own."""
