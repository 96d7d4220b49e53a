"""Small models written in ONNX's text syntax, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime

import clserve
from clserve.ops.batches import each
from tests.support.guarded import FP32_LIMIT, REDUCED_LIMIT, assert_matches, guarded_session, in_layout, random_array


def parse(graph, opset=18, **weights):
    """A tuple stands for random floats of that shape, and a list for int64s."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {graph}')
    for seed, (name, given) in enumerate(weights.items()):
        if isinstance(given, tuple):
            given = random_array(seed, given) / np.float32(np.prod(given[1:]) ** 0.5)
        given = np.float32(given) if isinstance(given, float) else given
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(given), name))
    return proto


def model_of(text, inputs, opset=18, **weights):
    """For "nodes => outputs" and a dict of example arrays, whose first axes are left free."""
    body, _, outputs = text.rpartition("=>")
    proto = parse(f"() => () {{{body}}}", opset, **weights)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    for name, x in inputs.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, element, [None, *x.shape[1:]][: x.ndim]))
    proto.graph.output.extend(onnx.ValueInfoProto(name=name.strip()) for name in outputs.split(","))
    return proto


def expected(proto, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    peer = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return peer.run(None, {port.name: x for port, x in zip(peer.get_inputs(), inputs, strict=True)})


def check(proto, *inputs, layout="NCHW", runner=None):
    """Returns the kernels that ran. A tuple stands for a random batch of that shape."""
    runner, model = runner or guarded_session(), clserve.load(proto)
    inputs = [random_array(seed, x) if isinstance(x, tuple) else x for seed, x in enumerate(inputs, 100)]
    batch = {name: in_layout(x, layout) for name, x in zip(model._inputs, inputs, strict=True)}
    limit = FP32_LIMIT if runner.session.precision == "fp32" else REDUCED_LIMIT
    for result, right in zip(each(runner.run(model, batch, layout)), expected(proto, *inputs), strict=True):
        assert result.dtype == right.dtype
        assert_matches(result, in_layout(right, layout), limit)
    return runner.kernels(model, batch, layout)
