"""Autotuning: the search for a layer's fastest tile, and the stored results."""
