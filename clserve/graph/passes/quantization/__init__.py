"""Passes for the `Quantize` and `Dequantize` nodes, in the order that they run. None is left after the last."""
