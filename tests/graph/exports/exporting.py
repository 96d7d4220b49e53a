"""Exports a PyTorch module to ONNX as a user would, and runs it in PyTorch."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


class Exportable(NamedTuple):
    module: torch.nn.Module
    inputs: Callable  # `inputs(rows, length)` gives the module's keyword arguments. Only text has a length
    outputs: tuple = ("last_hidden_state",)


class _Positional(torch.nn.Module):
    """Takes and returns tuples of tensors, as the TorchScript exporter requires."""

    def __init__(self, module, inputs, outputs):
        super().__init__()
        self.module, self.inputs, self.outputs = module, inputs, outputs

    def forward(self, *tensors):
        result = self.module(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def export(model, exporter, path):
    """From a batch of 2, with 9 tokens if it is text. The batch size and the length are free."""
    example = model.inputs(2, 9)
    axes = {name: {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for name, x in example.items()}
    free = {"dynamo": {"dynamic_shapes": (tuple(axes.values()),)}, "script": {"dynamic_axes": axes}}[exporter]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Positional(model.module, list(example), model.outputs).eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=list(model.outputs),
            dynamo=exporter == "dynamo",
            verbose=False,
            **free,
        )
    return path


def run_torch(model, inputs):
    with torch.no_grad():
        result = model.module.eval()(**{name: torch.from_numpy(x) for name, x in inputs.items()})
    return {name: np.asarray(result[name]) for name in model.outputs}
