"""Exports PyTorch models to ONNX. Only `cache` can be imported without PyTorch."""
