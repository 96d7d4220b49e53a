"""Exports a user's `torch.nn.Module`, with a free batch axis."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clserve.errors import InputError, UnsupportedModel
from clserve.models.export.exporters import Attempt, Exportable, Tensors, capture, export, summary, trace

_BATCH_SIZES = 2, 3  # not 1, which `torch.export` takes for a constant


def export_module(module: Any, example: object, folder: Path) -> None:
    positional, keywords = _arguments(module, example)
    arguments = {name: _as_tensor(value, module) for name, value in (positional | keywords).items()}
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    if not (rows := next((len(x) for x in tensors.values() if x.ndim), 0)):
        raise InputError("`example` must be a batch for the module: a tensor or array, or a tuple or dict of them")
    axes = {name: {0: "batch"} if x.shape[:1] == (rows,) else {} for name, x in tensors.items()}

    def call(inputs: Tensors) -> Tensors:
        given = arguments | inputs
        result = module(*(given[name] for name in positional), **{name: given[name] for name in keywords})
        return {f"{name}_output" if name in inputs else name: y for name, y in _named(result, "output").items()}

    def batch(size: int) -> Tensors:
        return {name: x[torch.arange(size) % rows] if axes[name] else x for name, x in tensors.items()}

    modes = [(each, each.training) for each in module.modules()]
    try:
        exportable = Exportable(module, call, list(tensors))
        try:
            probes = [exportable.probe(batch(size)) for size in _BATCH_SIZES]
        except Exception as error:
            raise InputError(f"the module fails on `example`, repeated to a few rows: {summary(error)}") from error
        if not probes[0].outputs:
            raise InputError("the module returns no tensor")
        export(exportable, [Attempt(exporter, axes, probes) for exporter in (capture, trace)], folder)
    except UnsupportedModel as error:
        raise UnsupportedModel(f"{type(module).__name__} cannot be exported: {error}") from None
    finally:
        for each, is_training in modes:
            each.training = is_training


def _arguments(module: Any, example: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """The positional and the keyword arguments, both by name."""
    if isinstance(example, Mapping):
        return {}, dict(example)
    values = example if isinstance(example, tuple | list) else (example,)
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # a TorchScript module
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{position}" for position in range(len(names), len(values))]
    return dict(zip(names, values, strict=False)), {}


def _as_tensor(value: Any, module: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value.detach() if torch.is_tensor(value) else value
    weight = next((each for each in module.parameters() if each.is_floating_point()), torch.zeros(()))
    return torch.tensor(value.copy(), dtype=weight.dtype if value.dtype.kind == "f" else None, device=weight.device)


def _named(result: Any, name: str) -> Tensors:
    """The tensors in a result, by their keys. Those in a sequence are numbered."""
    if torch.is_tensor(result):
        return {name: result}
    result = result._asdict() if hasattr(result, "_asdict") else result
    if isinstance(result, Mapping):
        items = [(str(key) if name == "output" else f"{name}_{key}", value) for key, value in result.items()]
    else:
        items = [(f"{name}_{n}", value) for n, value in enumerate(result)] if isinstance(result, tuple | list) else []
    return {key: y for prefix, value in items for key, y in _named(value, prefix).items()}
