"""Any op as a graph, for inputs of given shapes. A single layer is a graph of one node."""

from dataclasses import replace

import numpy as np

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.expression import NO_EPILOGUE, epilogue_of, requantizing
from clserve.graph.graph import Graph, Value, Values, constant, values_of
from clserve.graph.head import WithHead
from clserve.graph.model import Model, trace_model
from clserve.graph.pixel_mask import WithPixelMask
from clserve.graph.tracer import Tracer
from clserve.ops import ConvBN, DecodeImage, Deconv, Normalize, Op, Pad
from clserve.ops.batches import Given, each
from clserve.ops.convolution import Convolution
from clserve.ops.interface import infer, layers_of, quantization_of, scale_and_bias, window_axes
from clserve.ops.pooling import Pooling
from clserve.ops.quantization import multipliers, output_range
from clserve.ops.spec import FLOAT32, Spec


def graph_of(op: Op, given: Given) -> Graph:
    """Its inputs are those that go to the device, and its outputs are in the order of the op's results."""
    tracer, inputs = Tracer(), values_of(given)
    outputs = _trace_layers(tracer, op, inputs)
    graph = tracer.graph((x for x in each(inputs) if x.data is None), each(outputs))
    return graph._replace(output_names=tuple(outputs)) if isinstance(outputs, dict) else graph


def _trace_layers(tracer: Tracer, op: Op, x: Values) -> Values:
    for layer in layers_of(op):
        with tracer.naming(layer.label):
            x = _trace(tracer, layer, x)
    return x


def _trace(tracer: Tracer, op: Op, x: Values) -> Values:
    if isinstance(op, WithHead):
        return op.trace_head(tracer, x, _trace_layers(tracer, op.op, x))
    if isinstance(op, Model):
        return trace_model(op, tracer, x)
    assert isinstance(x, Value)
    match op:
        case DecodeImage():  # the engine decodes into the graph's input
            return x
        case WithPixelMask():
            return trace_model(op.op, tracer, op.trace_inputs(tracer, x))
        case ConvBN() if op.batch_stats or op.training_outputs:
            return _convolve_and_normalize(tracer, op, x)
        case Convolution():
            return _convolve(tracer, op, x)
        case Pad() | Pooling() | Normalize():
            return tracer.layer(op, x)
    raise InputError(f"clserve has no kernel for {type(op).__name__}. Use the ops in clserve.ops")


def _convolve(tracer: Tracer, op: Convolution, x: Value, sums_only: bool = False) -> Value:
    y = each(infer(op, x.spec))[0]
    down, across = window_axes(op, (x.shape[2], x.shape[3]))
    (scale, bias), epilogue = scale_and_bias(op, fold_batch_norm=not sums_only), epilogue_of(op.activation)
    if sums_only:  # statistics are never measured on rounded values
        y, epilogue = Spec(y.shape, FLOAT32), NO_EPILOGUE._replace(dtype=FLOAT32)
    size, before = (down.kernel, across.kernel), (down.before, across.before)
    primitive = p.Convolve(
        (1, 2, 3),
        weight=constant(op.weight, key=op.fingerprint),
        scale=scale,
        bias=bias,
        window=p.Window(size, op.stride, op.dilation, before, isinstance(op, Deconv)),
        groups=op.groups,
        epilogue=epilogue,
    )
    if quantization := quantization_of(op):
        low, high = output_range(quantization, op.activation, y.dtype)
        primitive = replace(
            primitive,
            scale=scale * multipliers(quantization),
            bias=np.zeros_like(bias),
            epilogue=requantizing(low, high, quantization.output[1], y.dtype),
            weight_zeros=quantization.weight[1],
            input_zero=quantization.input[1],
            integer_bias=bias.astype(np.int32),
        )
    return tracer.add(primitive, [x], y)[0]


def _convolve_and_normalize(tracer: Tracer, op: ConvBN, x: Value) -> Values:
    specs, sums = infer(op, x.spec), _convolve(tracer, op, x, sums_only=True)
    primitive = p.BatchNorm(
        (0, 1, 2, 3),
        gamma=op.gamma,
        beta=op.beta,
        statistics=None if op.mean is None or op.var is None else (op.mean, op.var),
        epsilon=op.eps,
        epilogue=epilogue_of(op.activation),
    )
    if isinstance(specs, Spec):
        return tracer.add(primitive, [sums], specs)[0]
    if x.spec.size == 0:
        return {name: constant(np.full(spec.shape, np.nan), spec.dtype) for name, spec in specs.items()}
    names = "output", "bn_output", "mean", "inv_std"
    outputs = dict(zip(names, tracer.add(primitive, [sums], *(specs[name] for name in names)), strict=True))
    outputs["conv_output"] = tracer.cast(sums, specs["conv_output"].dtype)
    return {name: outputs[name] for name in specs}
