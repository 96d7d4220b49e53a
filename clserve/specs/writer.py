"""Serializes an op as plain data in its shortest form, plus the tensors that the data refers to."""

import hashlib
import math
from typing import Any

import numpy as np

from clserve.errors import SpecError
from clserve.ops import Activation, Op, Quantization, Sequential
from clserve.ops.frozen import Frozen, given_fields
from clserve.specs.problems import layer_location
from clserve.specs.schema import OPS, PAIR_FIELDS


class SerializedOp:
    def __init__(self, op: Op) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._names_by_content: dict[object, str] = {}
        self.layer = self._layer(op, ())

    def _layer(self, op: Op, position: tuple[int, ...]) -> dict[str, Any]:
        kind = type(op).__name__
        if OPS.get(kind) is not type(op):
            raise SpecError(
                f"{layer_location(position, kind, op.name)}: a spec holds only the classes in clserve.ops, no models"
            )
        layer: dict[str, Any] = {"op": kind}
        for field, value in sorted(_given(op).items(), key=lambda item: item[0] == "quantization"):
            if isinstance(op, Sequential) and field == "layers":
                layer[field] = [self._layer(member, (*position, index)) for index, member in enumerate(op.layers)]
            elif isinstance(value, np.ndarray) and value.ndim:
                layer[field] = self._tensor("".join(f"layers.{index}." for index in position) + field, value)
            else:
                layer[field] = _plain(_shortest_pair(value) if field in PAIR_FIELDS else value)
        return layer

    def _tensor(self, name: str, array: np.ndarray) -> str:
        """Equal arrays are stored once, under the name of the first."""
        array = np.ascontiguousarray(array)
        name = self._names_by_content.setdefault((array.dtype, array.shape, hashlib.sha256(array.data).digest()), name)
        self.tensors.setdefault(name, array)
        return name


def _given(model: Frozen) -> dict[str, Any]:
    """Only explicitly set fields, so that a default (such as a pooling's stride) is derived again on loading."""
    return {field: value for field, value in given_fields(model).items() if value is not None}


def _shortest_pair(value: object) -> object:
    if not isinstance(value, tuple):
        return value
    first, second = map(_shortest_pair, value)
    if isinstance(first, int) and isinstance(second, int):
        return first if first == second else (first, second)
    return value


def _plain(value: object) -> object:
    match value:
        case Activation() if list(_given(value)) == ["kind"]:
            return value.kind
        case Quantization():
            weight = tuple(values[0] if len(values) == 1 else values for values in value.weight)
            return {field: _plain(pair) for field, pair in (_given(value) | {"weight": weight}).items()}
        case Frozen():
            return {field: _plain(item) for field, item in _given(value).items()}
        case np.ndarray():
            return value.item()
        case tuple():
            return [_plain(item) for item in value]
        case complex():
            return {"real": _plain(value.real), "imag": _plain(value.imag)}
        case float() if not math.isfinite(value):
            return "-" * (math.copysign(1, value) < 0) + str(abs(value))
    return value
