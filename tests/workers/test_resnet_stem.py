"""The trained stem of ResNet-18, over real photos and through a pool, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from clserve import Pool, ops
from tests.support.hub import model_file
from tests.support.photos import NAMES, crops, photo

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("shared_ray")]

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TENSORS = ("conv1.weight", "bn1.weight", "bn1.bias", "bn1.running_mean", "bn1.running_var")

# Batches at the size that the network was trained on, then whole photos, whose sizes are odd and even.
PHOTOS = [crops(name) for name in NAMES] + [photo(name)[None] for name in NAMES]


def normalized(pixels):
    """uint8 NHWC to float32 NCHW, as PyTorch's users prepare it."""
    return np.ascontiguousarray(((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2), dtype=np.float32)


@pytest.fixture(scope="module")
def weights():
    tensors = load_file(model_file("timm/resnet18.a1_in1k", "model.safetensors"))
    return {name: tensors[name] for name in TENSORS}


@pytest.fixture(scope="module")
def stem(weights):
    weight, gamma, beta, mean, var = weights.values()
    return ops.Sequential(
        ops.Pad(pads=3),
        ops.ConvBN(weight=weight, gamma=gamma, beta=beta, mean=mean, var=var, stride=2, activation="relu"),
        ops.MaxPool(kernel_size=3, stride=2, padding=1),
    )


@pytest.fixture(scope="module")
def expected(weights):
    """From a graph that shares nothing with the op but its weights."""
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["x", TENSORS[0]], ["conv"], strides=[2, 2], pads=[3, 3, 3, 3]),
            helper.make_node("BatchNormalization", ["conv", *TENSORS[1:]], ["bn"], epsilon=1e-5),
            helper.make_node("Relu", ["bn"], ["relu"]),
            helper.make_node("MaxPool", ["relu"], ["y"], kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        ],
        "stem",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, "h", "w"])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 64, None, None])],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return [session.run(None, {"x": normalized(pixels)})[0] for pixels in PHOTOS]


def worst_error(results, expected):
    """The largest relative L2 error of any one photo."""
    errors = []
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        for row, wanted_row in zip(result, wanted.astype(np.float64), strict=True):
            errors.append(np.linalg.norm(row - wanted_row) / np.linalg.norm(wanted_row))
    return np.max(errors)  # unlike max(), it keeps a NaN


@pytest.mark.parametrize(
    ("device", "precision", "limit"),
    [
        ("cpu", "fp32", 1e-5),
        pytest.param("gpu", "fp32", 1e-5, marks=pytest.mark.gpu),
        pytest.param("gpu", "tf32", 2e-3, marks=pytest.mark.gpu),
        pytest.param("gpu", "fp16", 2e-3, marks=pytest.mark.gpu),
    ],
)
def test_the_stem_matches_onnx_runtime(stem, expected, capsys, device, precision, limit):
    with Pool(device=device, precision=precision, address="local") as pool:
        name = pool.workers[0].device.name
        from_floats = pool.map(stem, map(normalized, PHOTOS))
        from_bytes = pool.map(ops.Sequential(ops.Normalize(mean=MEAN, std=STD), stem), PHOTOS, layout="NHWC")
    float_error = worst_error(from_floats, expected)
    byte_error = worst_error([result.transpose(0, 3, 1, 2) for result in from_bytes], expected)
    with capsys.disabled():
        print(f"\n{name}, {precision}: error {float_error:.2e} from float32 NCHW, {byte_error:.2e} from uint8 NHWC")
    assert float_error < limit
    assert byte_error < limit
