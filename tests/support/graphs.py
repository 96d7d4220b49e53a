"""Builds small ONNX models with seeded weights, and runs them in ONNX Runtime."""

import math

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class GraphBuilder:
    """`g.Relu(x)` adds a node and gives its output's name. Inputs that are not names become initializers."""

    def __init__(self, opset=17, dtype=np.float32):
        self.opset, self.dtype = opset, np.dtype(dtype)
        self._random = np.random.default_rng(0)
        self._nodes, self._inputs, self._initializers = [], [], []

    def __getattr__(self, kind):
        if not kind[0].isupper():
            raise AttributeError(kind)

        def add(*inputs, outputs=1, **attributes):
            names = [f"{kind.lower()}{len(self._nodes)}_{index}" for index in range(outputs)]
            inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self._nodes.append(helper.make_node(kind, inputs, names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def input(self, *shape, name="x"):
        self._inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype), shape))
        return name

    def constant(self, values):
        """float64, and so Python's floats, become the model's dtype."""
        array, name = np.asarray(values), f"constant{len(self._initializers)}"
        array = array.astype(self.dtype) if array.dtype == np.float64 else array
        self._initializers.append(numpy_helper.from_array(array, name))
        return name

    def normal(self, *shape, deviation=0.3):
        return self._random.normal(0, deviation, shape)

    def positive(self, *shape):
        return self._random.uniform(0.5, 1.5, shape)

    def conv(self, x, inputs, outputs, size=1, stride=1, dilation=1, groups=1, padding=None):
        shape = outputs, inputs // groups, size, size
        padding = dilation * (size // 2) if padding is None else padding
        weight = self.normal(*shape, deviation=math.prod(shape[1:]) ** -0.5)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "dilations": [dilation] * 2}
        return self.Conv(x, weight, self.normal(outputs), pads=[padding] * 4, group=groups, **window)

    def batch_norm(self, x, channels):
        gamma, var = self.positive(2, channels)
        beta, mean = self.normal(2, channels)
        return self.BatchNormalization(x, gamma, beta, mean, var)

    def linear(self, x, inputs, outputs):
        """As exporters write it for more than two axes."""
        return self.Add(self.normal(outputs), self.MatMul(x, self.normal(inputs, outputs, deviation=inputs**-0.5)))

    def model(self, *outputs):
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self._nodes, "test", self._inputs, declared, self._initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def run_onnx_runtime(model: onnx.ModelProto, *inputs, optimised=True):
    options = onnxruntime.SessionOptions()
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def relative_error(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    expected = expected.astype(np.float64)
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)
