"""Workarounds for pip's build of PoCL, the CPU driver. None of them loads OpenCL."""
