"""Any op as a graph, for inputs of given shapes. A single layer is a graph of one node."""

import numpy as np

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.expression import NO_EPILOGUE, epilogue_of
from clserve.graph.graph import Graph, Value, Values, constant, values_of
from clserve.graph.model import Model
from clserve.graph.tracer import Tracer
from clserve.ops import ConvBN, Deconv, Normalize, Op, Pad, Sequential
from clserve.ops.batches import Given, each
from clserve.ops.convolution import Convolution
from clserve.ops.pooling import Pooling
from clserve.ops.quantization import multipliers, output_range
from clserve.ops.spec import FLOAT32, Spec


def graph_of(op: Op, given: Given) -> Graph:
    """Its inputs are those that go to the device, and its outputs are in the order of the op's results."""
    tracer, inputs = Tracer(), values_of(given)
    outputs = inputs
    for layer in op._leaves() if isinstance(op, Sequential) else [op]:
        with tracer.naming(layer.label):
            outputs = _trace(tracer, layer, outputs)
    return tracer.graph((x for x in each(inputs) if x.data is None), each(outputs))


def _trace(tracer: Tracer, op: Op, x: Values) -> Values:
    if isinstance(op, Model):
        return op._trace(tracer, x)
    assert isinstance(x, Value)
    match op:
        case ConvBN() if op.batch_stats or op.training_outputs:
            return _convolve_and_normalize(tracer, op, x)
        case Convolution():
            return _convolve(tracer, op, x)
        case Pad() | Pooling() | Normalize():
            return tracer.layer(op, x)
    raise InputError(f"clserve has no kernel for {type(op).__name__}. Use the ops in clserve.ops")


def _convolve(tracer: Tracer, op: Convolution, x: Value, sums_only: bool = False) -> Value:
    y = each(op._infer(x.spec))[0]
    down, across = op._axes((x.shape[2], x.shape[3]))
    scale, bias, epilogue = np.ones(y.shape[1]), op._offsets(), epilogue_of(op.activation)
    if sums_only:
        y, epilogue = Spec(y.shape, FLOAT32), NO_EPILOGUE
    elif isinstance(op, ConvBN):
        scale, bias = op._as_affine()
    elif quantization := op._quantization:
        scale = scale * multipliers(quantization)
        low, high = (
            float(bound - quantization.output[1]) for bound in output_range(quantization, op.activation, y.dtype)
        )
        epilogue = epilogue._replace(operands=("sum", low, high))
    primitive = p.Convolve(
        (1, 2, 3),
        weight=constant(op.weight, key=op.fingerprint),
        scale=scale,
        bias=bias,
        window=p.Window(op._kernel_size, op.stride, op.dilation, (down.before, across.before), isinstance(op, Deconv)),
        groups=op.groups,
        epilogue=epilogue,
        quantization=op._quantization,
    )
    return tracer.add(primitive, [x], y)[0]


def _convolve_and_normalize(tracer: Tracer, op: ConvBN, x: Value) -> Values:
    specs, sums = op._infer(x.spec), _convolve(tracer, op, x, sums_only=True)
    primitive = p.BatchNorm((0, 1, 2, 3), op=op)
    if isinstance(specs, Spec):
        return tracer.add(primitive, [sums], specs)[0]
    if x.spec.size == 0:
        return {name: constant(np.full(spec.shape, np.nan), spec.dtype) for name, spec in specs.items()}
    names = "output", "bn_output", "mean", "inv_std"
    outputs = dict(zip(names, tracer.add(primitive, [sums], *(specs[name] for name in names)), strict=True))
    outputs["conv_output"] = tracer.cast(sums, specs["conv_output"].dtype)
    return {name: outputs[name] for name in specs}
