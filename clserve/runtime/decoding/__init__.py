"""Decodes JPEGs on the device, into the buffer that a plan then reads as its input."""
