"""Rewrites each operator on quantized tensors as DequantizeLinear, the float operator and QuantizeLinear."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from onnx import TensorProto, helper

from clserve.errors import InputError
from clserve.graph.onnx.node import OnnxNode

_OPSET = 21  # of the nodes that quantize and dequantize
_MS = "com.microsoft."


class _Rewriter:
    """Its methods add nodes, and give their outputs' names. Numbers are positions among the old node's inputs."""

    def __init__(self, node: OnnxNode) -> None:
        self.node, self.nodes = node, list[OnnxNode]()
        self.inputs = defaultdict[int, str](str, enumerate(node.inputs))

    def __getitem__(self, position: int) -> str:
        return self.inputs[position]

    def add(self, kind: str, *inputs: str, opset: int = _OPSET, outputs: int = 1, **attributes: object) -> str:
        names = [f"{self.node.outputs[0]}\0{len(self.nodes)}.{index}" for index in range(outputs)]
        domain, _, name = kind.rpartition(".")
        proto = helper.make_node(name, inputs, names, self.node.name, None, domain, None, **attributes)
        self.nodes.append(OnnxNode(proto, opset, self.node.guards))
        return names[0]

    def dequantized(self, codes: int, scale: int | None = None, zero: int | None = None, axis: int = 1) -> str:
        """By default, the scale and zero point follow the codes."""
        inputs = self[codes], self[scale or codes + 1], self[zero or codes + 2]
        return self[codes] and self.add("DequantizeLinear", *inputs, axis=axis)

    def bias(self, codes: int, first_scale: int, second_scale: int, axis: int) -> str:
        scale = self[codes] and self.add("Mul", self[first_scale], self[second_scale])
        return scale and self.add("DequantizeLinear", self[codes], scale, axis=axis)

    def as_float(self, kind: str, *inputs: str, **attributes: object) -> str:
        """With the old node's attributes."""
        attributes = {each.name: each for each in self.node.proto.attribute} | attributes
        if not isinstance(opset := self.node.get("opset", self.node.opset), int):
            raise InputError(f"it is not valid ONNX: {self.node}: its opset is not an integer")
        y = self.add(kind, *inputs, opset=opset, outputs=len(self.node.outputs))
        self.nodes[-1].proto.attribute.extend(
            value if hasattr(value, "DESCRIPTOR") else helper.make_attribute(name, value)
            for name, value in attributes.items()
            if name not in ("channels_last", "opset")
        )
        return y

    def quantized(self, y: str, scale: int, like: int) -> None:
        """Without a zero point, the result has the type of the input `like`."""
        zero = self[scale + 1] or self.add("CastLike", self.add("Constant", value_int=0), self[like])
        self.add("QuantizeLinear", y, self[scale], zero)

    def dynamic(self, x: int) -> str:
        self.add("DynamicQuantizeLinear", self[x], outputs=3)
        return self.add("DequantizeLinear", *self.nodes[-1].outputs)

    def finish(self) -> list[OnnxNode]:
        self.nodes[-1].outputs[:] = self.node.outputs
        return self.nodes


def _unary(r: _Rewriter) -> None:
    x, is_nhwc = r.dequantized(0), r.node.get("channels_last")
    # ONNX Runtime's default, even for opsets in which that of Softmax is 1.
    axis = {"axis": r.node.get("axis", -1)} if _float_kind(r) == "Softmax" else {}
    y = r.as_float(_float_kind(r), r.add("Transpose", x, perm=[0, 3, 1, 2]) if is_nhwc else x, **axis)
    r.quantized(r.add("Transpose", y, perm=[0, 2, 3, 1]) if is_nhwc else y, 3, like=0)


def _binary(r: _Rewriter) -> None:
    for scale in (1, 4, 6):  # even with float16 scales, the product is exact
        r.inputs[scale] = r.add("Cast", r[scale], to=TensorProto.FLOAT)
    r.quantized(r.as_float(_float_kind(r), r.dequantized(0, axis=-2), r.dequantized(3, axis=-1)), 6, like=0)


def _float_kind(r: _Rewriter) -> str:
    return r.node.proto.op_type.removeprefix("QLinear")


def _conv(r: _Rewriter) -> None:
    r.quantized(r.as_float("Conv", r.dequantized(0), r.dequantized(3, axis=0), r.bias(8, 1, 4, axis=0)), 6, like=0)


def _gemm(r: _Rewriter) -> None:
    a, b = r.dequantized(0), r.dequantized(3, axis=int(not r.node.get("transB")))
    y = r.as_float("Gemm", a, b, r.bias(6, 1, 4, axis=-1), beta=r.node.get("alpha", 1.0))
    if r[7]:
        r.quantized(y, 7, like=0)


def _concat(r: _Rewriter) -> None:
    r.quantized(r.as_float("Concat", *map(r.dequantized, range(2, len(r.node.inputs), 3))), 0, like=2)


def _where(r: _Rewriter) -> None:
    r.quantized(r.as_float("Where", r[0], r.dequantized(1), r.dequantized(4)), 7, like=1)


def _dense(r: _Rewriter, x: str, weight: str, bias: int) -> None:
    y = r.as_float("MatMul", x, weight)
    if r[bias]:
        r.add("Add", y, r[bias])


def _attention(r: _Rewriter) -> None:
    r.as_float(f"{_MS}Attention", r.dequantized(0, 3, 6), r.dequantized(1, 4, 7), r[2], r[5], r[8])


def _embed(r: _Rewriter) -> None:
    tables = (r.dequantized(codes, codes + 6, codes + 11) for codes in range(2, 7))
    r.as_float(f"{_MS}EmbedLayerNormalization", r[0], r[1], *tables, r[7])


def _standard(r: _Rewriter) -> None:
    r.add(r.node.proto.op_type, *r.node.inputs, axis=r.node.get("axis", 1))


_UNARY = "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"
REWRITTEN: dict[str, Callable[[_Rewriter], None]] = {
    "QLinearConv": _conv,
    **dict.fromkeys(("QLinearMatMul", f"{_MS}QLinearAdd", f"{_MS}QLinearMul"), _binary),
    **{f"{_MS}QLinear{kind}": _unary for kind in _UNARY},
    f"{_MS}QLinearConcat": _concat,
    f"{_MS}QLinearWhere": _where,
    f"{_MS}QGemm": _gemm,
    f"{_MS}QAttention": _attention,
    f"{_MS}QEmbedLayerNormalization": _embed,
    f"{_MS}DynamicQuantizeMatMul": lambda r: _dense(r, r.dynamic(0), r.dequantized(1, axis=-1), 4),
    f"{_MS}MatMulIntegerToFloat": lambda r: _dense(r, r.dequantized(0, 2, 4), r.dequantized(1, 3, 5, axis=-1), 6),
    **dict.fromkeys((f"{_MS}QuantizeLinear", f"{_MS}DequantizeLinear"), _standard),
}


def rewrite_quantized(nodes: Sequence[OnnxNode]) -> list[OnnxNode]:
    rewritten = list[OnnxNode]()
    for node in nodes:
        if node.kind in REWRITTEN:
            REWRITTEN[node.kind](rewriter := _Rewriter(node))
            rewritten += rewriter.finish()
        else:
            rewritten.append(node)
    return rewritten
