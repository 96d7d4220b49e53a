"""Brings the forms in which a model can be quantized to one: float operators, with 8-bit weights, between
QuantizeLinear and DequantizeLinear."""
