"""Turns records into batches for the model, and the model's outputs into columns."""
