"""WebDataset shards: tar files in which the members with one name, up to its first dot, are a sample."""
