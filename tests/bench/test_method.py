import numpy as np
import onnx
import onnxruntime
import pytest

from clserve.bench.as_onnx import as_onnx
from clserve.bench.peers.onnx_runtime import OnnxRuntime
from clserve.bench.sides import QUICK, Side, interleaved_medians
from clserve.bench.suites import SUITES, select_layers


def test_sides_are_interleaved_in_a_rotating_order():
    order = []

    def side(name, seconds):
        return Side(np.empty(0), lambda: order.append(name) or seconds)

    medians = interleaved_medians({"a": side("a", [1, 2, 90]), "b": side("b", [4]), "c": side("c", [5])}, rounds=3)
    assert "".join(order) == "abcbcacab"
    assert medians == {"a": 2, "b": 4, "c": 5}


@pytest.mark.parametrize(("suite", "count"), [("conv", 23), ("depthwise", 10)])
def test_a_models_suite_has_each_distinct_layer_once(suite, count):
    assert len(select_layers(suite)) == count


@pytest.mark.parametrize("suite", SUITES)
def test_quick_is_three_different_layers(suite):
    assert len({layer.name for layer in select_layers(suite, quick=True)}) == 3


@pytest.mark.parametrize("suite", ["conv", "depthwise"])
def test_onnx_runtime_folds_batch_norm_and_fuses_the_activation(suite, tmp_path):
    layer = select_layers(suite)[1]
    options = OnnxRuntime(threads=1, effort=QUICK)._options
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    model = as_onnx(layer.make_op(), (1, *layer.image), np.dtype(np.float32))
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    operators = {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}
    assert operators - {"ReorderInput", "ReorderOutput"} in ({"Conv"}, {"FusedConv"})
