"""An ONNX node with its attributes as Python values, and the table of the operators that run on a device."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import NodeProto, OperatorSetIdProto, TensorProto, defs, helper, numpy_helper

from clserve.graph.graph import Value
from clserve.graph.primitives import Convolve
from clserve.ops.spec import FLOAT32, FLOAT64

FIRST_OPSET = 7
OPSET_KEY = "clserve.opset"  # in the metadata of a node that has another opset than its model
_STANDARD = "", "ai.onnx"


def standard_opset(imports: Iterable[OperatorSetIdProto]) -> int:
    return next((entry.version for entry in imports if entry.domain in _STANDARD), FIRST_OPSET)


def version_of(proto: NodeProto, opset: int) -> int | None:
    """The version of the standard's definition that holds for the node, or None if the standard has none.

    An operator that is newer than the opset gets its first version, as when ONNX Runtime writes
    LayerNormalization into opset 14.
    """
    versions = _versions().get(proto.op_type, []) if proto.domain in _STANDARD else []
    return max((version for version in versions if version <= opset), default=min(versions, default=None))


@functools.cache
def _versions() -> dict[str, list[int]]:
    versions: dict[str, list[int]] = {}
    for schema in defs.get_all_schemas_with_history():
        if schema.domain == "":
            versions.setdefault(schema.name, []).append(schema.since_version)
    return versions


class Guard(NamedTuple):
    """A node in a branch of an If runs only if the condition has this value."""

    condition: str
    value: bool


class WeightScales(NamedTuple):
    """Of an 8-bit weight: one of each, or one for each output channel."""

    scales: np.ndarray
    zeros: np.ndarray

    def applied(self, conv: Convolve) -> Convolve:
        """The groups of a transposed convolution share them."""
        scales, zeros = (np.resize(each, conv.out_channels) for each in self)
        return replace(conv, scale=conv.scale * scales, weight_zeros=tuple(zeros.tolist()))


class OnnxNode:
    weight_scales: WeightScales | None = None  # then its weight is the codes
    is_exact = False  # an integer or a comparison depends on it, so its doubles stay doubles
    feeds_wide_integer = False

    def __init__(self, proto: NodeProto, opset: int, guards: tuple[Guard, ...] = ()) -> None:
        self.proto, self.guards = proto, guards
        opset = next((int(entry.value) for entry in proto.metadata_props if entry.key == OPSET_KEY), opset)
        self.version = version_of(proto, opset)
        self.opset = max(opset, self.version or opset)
        self.kind = proto.op_type if proto.domain in _STANDARD else f"{proto.domain}.{proto.op_type}"
        self.inputs = list(proto.input)
        self.outputs = list(proto.output)
        self.data_inputs = self.inputs[:1] if self.kind == "CastLike" else self.inputs  # its second gives only a type

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    @property
    def name(self) -> str:
        return self.proto.name or next(iter(self.outputs), "")

    @functools.cached_property
    def _attributes(self) -> dict[str, Any]:
        return {attribute.name: _plain(helper.get_attribute_value(attribute)) for attribute in self.proto.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        return self._attributes.get(name, default)

    def listed(self, name: str, operand: Value | None, default: Any = None) -> Any:
        """A list that is an input in newer opsets, and the attribute `name` in older ones."""
        return self.get(name, default) if operand is None else known(operand).reshape(-1).tolist()

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def computed(self, declared: np.dtype) -> np.dtype:
        """The dtype in which to compute a result that the model declares as `declared`."""
        return FLOAT32 if declared == FLOAT64 and not self.is_exact else declared


def _plain(value: object) -> object:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def known(x: Value) -> np.ndarray:
    """The data of an input that its operator lists as `static`."""
    assert x.data is not None
    return x.data


Trace = Callable[..., Value | Sequence[Value]]
T = TypeVar("T", bound=Trace)


class Operator(NamedTuple):
    trace: Trace  # takes a Tracer, the node and its inputs, with None for one that is left out
    static: Sequence[int]  # the inputs whose data must be known when a plan is made
    refuse: Callable[[OnnxNode], str | None]  # what is unsupported about a node's attributes
    moves_only: bool  # it takes tensors of any dtype
    float32_only: bool  # its kernel has no form for float64


OPERATORS: dict[str, Operator] = {}


def operator(
    *kinds: str,
    static: Sequence[int] = (),
    refuse: Callable[[OnnxNode], str | None] = lambda node: None,
    moves_only: bool = False,
    float32_only: bool = False,
) -> Callable[[T], T]:
    def register(trace: T) -> T:
        OPERATORS.update(dict.fromkeys(kinds, Operator(trace, static, refuse, moves_only, float32_only)))
        return trace

    return register
