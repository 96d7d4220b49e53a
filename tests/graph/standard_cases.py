"""The ONNX standard's own node tests, for the operators that clserve runs."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import clserve
from clserve.graph.onnx.operators import OPERATORS
from clserve.graph.onnx.quantized.rewriting import REWRITTEN
from tests.support.guarded import session

SUPPORTED = {*OPERATORS, *REWRITTEN}


@functools.cache
def cases():
    """By name. An "expanded" case is another operator's definition, not a test of these."""
    with warnings.catch_warnings(action="ignore"):
        every = load_model_tests(kind="node")
    return {
        case.name: case
        for case in every
        if "_expanded" not in case.name and len(case.model.graph.node) == 1 and operator_of(case) in SUPPORTED
    }


def operator_of(case):
    return case.model.graph.node[0].op_type


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case):
    """At the case's own tolerances. float64 is computed and returned as float32."""
    model, graph = clserve.load(case.model), case.model.graph
    for inputs, outputs in case.data_sets:
        results = session().run(model, {port.name: as_array(x) for port, x in zip(graph.input, inputs, strict=True)})
        for port, expected in zip(graph.output, map(as_array, outputs), strict=True):
            result = results[port.name] if len(outputs) > 1 else results
            assert result.shape == expected.shape
            assert result.dtype == (np.float32 if expected.dtype == np.float64 else expected.dtype)
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(result, expected)
            else:
                np.testing.assert_allclose(result.astype(float), expected.astype(float), case.rtol, case.atol)
