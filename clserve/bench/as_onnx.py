"""An op as an ONNX model. It is written from the op's arguments alone, so that it can check the op's meaning."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from clserve import ops
from clserve.errors import Error
from clserve.ops.convolution import Convolution
from clserve.ops.interface import layers_of, pad_pairs, quantization_of
from clserve.ops.pooling import GlobalPooling, WindowPooling
from clserve.ops.spec import FLOAT32, Layout

INPUT = "input"

_OPSET = 18  # from 19 on, ONNX Runtime's AveragePool is a far slower one
_OPSET_OF_WRAP_AND_DILATED_AVERAGE = 19
_IR_VERSION = 9


class NoOnnxForm(Error):
    """ONNX has no operator for this op."""


def as_onnx(op: ops.Op, shape: Sequence[int], dtype: np.dtype, layout: Layout = "NCHW") -> ModelProto:
    """A model with one input of this shape, dtype and layout, and one output. Its weights are float32."""
    graph = _GraphBuilder()
    output = _layer(graph, op, INPUT, len(shape), dtype, layout)
    inputs = [helper.make_tensor_value_info(INPUT, helper.np_dtype_to_tensor_dtype(dtype), shape)]
    outputs = [helper.make_empty_tensor_value_info(output)]
    return helper.make_model(
        helper.make_graph(graph.nodes, op.label, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", graph.opset)],
        ir_version=_IR_VERSION,
    )


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.opset = _OPSET

    def add(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """Returns the name of the node's first output. An input is a name, None, or the value of a constant."""
        names = [f"{operator}_{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, list(map(self._name, inputs)), names, **attributes))
        return names[0]

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value)
        array = array.astype(FLOAT32) if array.dtype.kind == "f" else array
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name


def _layer(graph: _GraphBuilder, op: ops.Op, x: str, rank: int, dtype: np.dtype, layout: Layout) -> str:
    match op:
        case ops.Sequential():
            for layer in layers_of(op):
                x = _layer(graph, layer, x, rank, dtype, layout)
                dtype = FLOAT32 if isinstance(layer, ops.Normalize) else dtype
            return x
        case ops.Pad():
            return _pad(graph, op, x, rank, dtype, layout)
        case ops.Normalize():
            mean, std = (np.reshape(values, -1 if layout == "NHWC" else (-1, 1, 1)) for values in (op.mean, op.std))
            scaled = graph.add("Mul", graph.add("Cast", x, to=TensorProto.FLOAT), op.scale)
            return graph.add("Div", graph.add("Sub", scaled, mean), std)
        case GlobalPooling():
            return _global_pool(graph, op, x, layout)
        case Convolution() | WindowPooling():
            x = graph.add("Transpose", x, perm=[0, 3, 1, 2]) if layout == "NHWC" else x
            y = _convolution(graph, op, x, dtype) if isinstance(op, Convolution) else _window_pool(graph, op, x)
            return graph.add("Transpose", y, perm=[0, 2, 3, 1]) if layout == "NHWC" else y
    raise NoOnnxForm(f"{type(op).__name__} has no translation to ONNX")


def _pad(graph: _GraphBuilder, op: ops.Pad, x: str, rank: int, dtype: np.dtype, layout: Layout) -> str:
    if op.mode == "symmetric":
        raise NoOnnxForm("ONNX has no symmetric padding")
    if op.mode == "wrap":
        graph.opset = _OPSET_OF_WRAP_AND_DILATED_AVERAGE
    pairs = np.array(pad_pairs(op, rank), np.int64)
    pairs = pairs[["NCHW".index(axis) for axis in layout]] if rank == 4 else pairs
    return graph.add("Pad", x, pairs.T.ravel(), np.array(op.value, dtype), mode=op.mode)


def _window(op: Convolution | WindowPooling) -> dict[str, Any]:
    window: dict[str, Any] = {"strides": op.stride} | ({"dilations": op.dilation} if max(op.dilation) > 1 else {})
    if op.padding == "same":
        return window | {"auto_pad": "SAME_UPPER"}
    (top, bottom), (left, right) = op.padding
    return window | {"pads": [top, left, bottom, right]}


def _convolution(graph: _GraphBuilder, op: Convolution, x: str, dtype: np.dtype) -> str:
    if quantization := quantization_of(op):
        return _quantized_convolution(graph, op, quantization, x, dtype)
    inputs = [x, op.weight] if op.bias is None else [x, op.weight, op.bias]
    if isinstance(op, ops.Deconv):
        y = graph.add("ConvTranspose", *inputs, group=op.groups, output_padding=op.output_padding, **_window(op))
    else:
        y = graph.add("Conv", *inputs, group=op.groups, **_window(op))
    if isinstance(op, ops.ConvBN):
        y = _batch_norm(graph, op, y)
    return _activation(graph, op.activation, y) if op.activation else y


def _quantized_convolution(
    graph: _GraphBuilder, op: Convolution, scales: ops.Quantization, x: str, dtype: np.dtype
) -> str:
    if isinstance(op, ops.Deconv):
        raise NoOnnxForm("ONNX has no quantized transposed convolution")
    weight_scale, weight_zero = np.broadcast_arrays(scales.weight[0], np.array(scales.weight[1], op.weight.dtype))
    source, result = ((scale, np.array(zero, dtype)) for scale, zero in (scales.input, scales.output))
    inputs = [x, *source, op.weight, weight_scale, weight_zero, *result, op.bias]
    y = graph.add("QLinearConv", *inputs, group=op.groups, **_window(op))
    if not op.activation:
        return y
    clamped = _activation(graph, op.activation, graph.add("DequantizeLinear", y, *result))
    return graph.add("QuantizeLinear", clamped, *result)


def _batch_norm(graph: _GraphBuilder, op: ops.ConvBN, x: str) -> str:
    if op.training_outputs:
        raise NoOnnxForm("ONNX has no operator with ConvBN's training outputs")
    statistics = (0.0, 1.0) if op.mean is None or op.var is None else (op.mean, op.var)
    inputs = [np.broadcast_to(values, len(op.weight)) for values in (op.gamma, op.beta, *statistics)]
    if op.batch_stats:
        return graph.add("BatchNormalization", x, *inputs, epsilon=op.eps, training_mode=1, outputs=3)
    return graph.add("BatchNormalization", x, *inputs, epsilon=op.eps)


def _activation(graph: _GraphBuilder, activation: ops.Activation, x: str) -> str:
    match activation.kind:
        case "relu6":
            return graph.add("Clip", x, 0.0, 6.0)
        case "clip":
            return graph.add("Clip", x, activation.min, activation.max)
        case "leaky_relu":
            return graph.add("LeakyRelu", x, alpha=activation.slope)
        case "silu":
            return graph.add("Mul", x, graph.add("Sigmoid", x))
        case "gelu":
            gate = graph.add("Add", graph.add("Erf", graph.add("Div", x, math.sqrt(2))), 1.0)
            return graph.add("Mul", graph.add("Mul", x, gate), 0.5)
        case kind:
            return graph.add({"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "hardswish": "HardSwish"}[kind], x)


def _window_pool(graph: _GraphBuilder, op: WindowPooling, x: str) -> str:
    window: dict[str, Any] = _window(op) | {"kernel_shape": op.kernel_size, "ceil_mode": op.ceil_mode}
    if not isinstance(op, ops.AvgPool | ops.L2Pool):
        return graph.add("MaxPool", x, **window)
    if "dilations" in window:
        graph.opset = _OPSET_OF_WRAP_AND_DILATED_AVERAGE
    terms = graph.add("Mul", x, x) if isinstance(op, ops.L2Pool) else x
    mean = graph.add("AveragePool", terms, count_include_pad=op.count_include_pad, **window)
    return graph.add("Sqrt", mean) if isinstance(op, ops.L2Pool) else mean


def _global_pool(graph: _GraphBuilder, op: GlobalPooling, x: str, layout: Layout) -> str:
    is_max = isinstance(op, ops.GlobalMaxPool)
    terms = graph.add("Mul", x, x) if isinstance(op, ops.GlobalL2Pool) else x
    if layout == "NHWC":
        y = graph.add("ReduceMax" if is_max else "ReduceMean", terms, np.array([1, 2], np.int64))
    else:
        y = graph.add("GlobalMaxPool" if is_max else "GlobalAveragePool", terms)
    return graph.add("Sqrt", y) if isinstance(op, ops.GlobalL2Pool) else y
