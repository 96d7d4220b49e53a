"""Each family's characteristic block, node for node as its exporter writes it, against ONNX Runtime.

The blocks share their widths where they can, since each distinct layer is a program to compile.
"""

import numpy as np
import onnx
import pytest

import clserve
from tests.support.graphs import GraphBuilder, relative_error, run_onnx_runtime

C = 16
HEADS = 2
END = np.iinfo(np.int64).max
SHAPES = (3, C, 8, 12), (1, C, 12, 12)


def size_of(g, x, axis):
    return g.Unsqueeze(g.Gather(g.Shape(x), axis), [0])


def shape_from(g, *sizes):
    """Of numbers and of sizes that the graph measures."""
    return g.Concat(*(size if isinstance(size, str) else [size] for size in sizes), axis=0)


def silu(g, x):
    return g.Mul(x, g.Sigmoid(x))


def relu6(g, x):
    return g.Clip(x, 0.0, 6.0)


def conv_relu(g, x, inputs=C, size=1, **window):
    return g.Relu(g.conv(x, inputs, C, size, **window))


def depthwise(g, x, **window):
    return g.conv(x, C, C, 3, groups=C, **window)


def doubled(g, x):
    scales = np.float32([1, 1, 2, 2])
    return g.Resize(x, "", scales, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def resized_like(g, x, other):
    sides = g.Cast(shape_from(g, size_of(g, other, 2), size_of(g, other, 3)), to=onnx.TensorProto.INT64)
    return g.Resize(x, "", "", g.Concat(g.Slice(g.Shape(x), [0], [2], [0]), sides, axis=0), mode="linear")


def halved(g, x):
    return g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def dense(g, x):
    return g.Gemm(x, g.normal(C, C), g.normal(C), transB=1)


def layer_norm(g, x):
    return g.LayerNormalization(x, g.positive(C), g.normal(C), epsilon=1e-6)


def attend(g, query, key, value):
    """`scaled_dot_product_attention`, which works out its scale from the shape."""
    width = g.Cast(g.Slice(g.Shape(query), [-1], [END]), to=onnx.TensorProto.FLOAT)
    root = g.Sqrt(g.Div([1.0], g.Sqrt(width)))
    scores = g.MatMul(g.Mul(query, root), g.Mul(g.Transpose(key, perm=[0, 1, 3, 2]), root))
    return g.MatMul(g.Softmax(scores, axis=-1), value)


def self_attention(g, x):
    rows, tokens = size_of(g, x, 0), size_of(g, x, 1)
    heads = g.Reshape(g.linear(x, C, 3 * C), shape_from(g, rows, tokens, 3, HEADS, C // HEADS))
    parts = g.Split(g.Transpose(heads, perm=[2, 0, 3, 1, 4]), [1, 1, 1], axis=0, outputs=3)
    y = g.Transpose(attend(g, *(g.Squeeze(part, [0]) for part in parts)), perm=[0, 2, 1, 3])
    return g.linear(g.Reshape(y, shape_from(g, rows, tokens, C)), C, C)


def resnet(g, x):
    x = halved(g, g.Relu(g.batch_norm(g.conv(x, C, C, 3), C)))
    y = g.batch_norm(g.conv(conv_relu(g, x, size=3), C, C), C)
    return dense(g, g.Flatten(g.GlobalAveragePool(g.Relu(g.Add(y, x)))))


def mobilenet_v2(g, x):
    return g.Add(x, g.conv(relu6(g, depthwise(g, relu6(g, g.conv(x, C, C)))), C, C))


def mobilenet_v3(g, x):
    y = g.HardSwish(depthwise(g, x))
    gate = g.HardSigmoid(g.conv(conv_relu(g, g.GlobalAveragePool(y)), C, C), alpha=1 / 6)
    return g.Add(g.conv(g.Mul(gate, y), C, C), x)


def efficientnet(g, x):
    y = depthwise(g, silu(g, g.conv(x, C, C)))
    gate = g.Sigmoid(g.conv(silu(g, g.conv(g.ReduceMean(y, [2, 3]), C, C)), C, C))
    return g.Add(g.conv(g.Mul(gate, y), C, C), x)


def densenet(g, x):
    grown = g.conv(conv_relu(g, g.Relu(g.batch_norm(g.Concat(x, axis=1), C))), C, C, 3)
    y = g.conv(g.Relu(g.batch_norm(g.Concat(x, grown, axis=1), 2 * C)), 2 * C, C)
    return g.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2], count_include_pad=1)


def convnext(g, x):
    y = layer_norm(g, g.Transpose(depthwise(g, x), perm=[0, 2, 3, 1]))
    y = g.Transpose(g.linear(g.Gelu(g.linear(y, C, C)), C, C), perm=[0, 3, 1, 2])
    return g.Add(g.Mul(y, g.positive(1, C, 1, 1)), x)


def convnext_head(g, x):
    """The dynamo exporter writes a change of strides after the pooling as a Gather over the whole batch."""
    starts = g.Unsqueeze(g.Mul(g.Range(0, g.Squeeze(g.Shape(x, end=1)), 1), C), [1, 2, 3])
    pooled = g.Gather(g.Reshape(g.ReduceMean(x, [-1, -2]), [-1]), g.Add(starts, np.arange(C).reshape(1, C, 1, 1)))
    y = g.Transpose(layer_norm(g, g.Transpose(pooled, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])
    return dense(g, g.Reshape(y, [-1, C]))


def with_class_token(g, tokens, rows):
    wanted = shape_from(g, rows, -1, -1)
    ones = g.ConstantOfShape(g.Shape(wanted), value=onnx.numpy_helper.from_array(np.ones(1, np.int64)))
    token = g.Expand(g.normal(1, 1, C), g.Where(g.Equal(wanted, g.Mul(ones, -1)), ones, wanted))
    return g.Concat(token, tokens, axis=1)


def vit(g, x):
    patches = g.conv(x, C, C, 4, stride=4, padding=0)
    flat = g.Reshape(patches, g.Concat(g.Slice(g.Shape(patches), [0], [2], [0]), [-1], axis=0))
    x = with_class_token(g, g.Transpose(flat, perm=[0, 2, 1]), size_of(g, patches, 0))
    x = g.Add(x, self_attention(g, layer_norm(g, x)))
    x = g.Add(x, g.linear(g.Gelu(g.linear(layer_norm(g, x), C, C)), C, C))
    return dense(g, g.Gather(layer_norm(g, x), 0, axis=1))


def vit_for_one_row(g, x):
    """`nn.MultiheadAttention`, which puts the batch second, with a batch of 1 written into every reshape."""
    patches = g.Reshape(g.conv(x, C, C, 4, stride=4, padding=0), [1, C, 6])
    x = g.Add(with_class_token(g, g.Transpose(patches, perm=[0, 2, 1]), 1), g.normal(1, 7, C))
    packed = g.Reshape(g.linear(g.Transpose(layer_norm(g, x), perm=[1, 0, 2]), C, 3 * C), [7, 1, 3, C])
    packed = g.Squeeze(g.Transpose(g.Unsqueeze(packed, [0]), perm=[3, 1, 2, 0, 4]), [3])
    parts = (g.Transpose(g.Reshape(g.Gather(packed, part), [7, HEADS, -1]), perm=[1, 0, 2]) for part in range(3))
    y = g.Transpose(attend(g, *(g.Reshape(part, [1, HEADS, 7, -1]) for part in parts)), perm=[2, 0, 1, 3])
    y = g.Transpose(g.Reshape(dense(g, g.Reshape(y, [7, C])), [7, 1, C]), perm=[1, 0, 2])
    return dense(g, g.Gather(g.Add(y, x), 0, axis=1))


def unet(g, x):
    skip = conv_relu(g, x, size=3)
    return conv_relu(g, g.Concat(doubled(g, conv_relu(g, halved(g, skip), size=3)), skip, axis=1), 2 * C)


def fcn(g, x):
    """With its auxiliary head."""
    early = conv_relu(g, halved(g, x))
    late = conv_relu(g, early, size=3, dilation=2)
    return [resized_like(g, g.conv(features, C, C), x) for features in (late, early)]


def deeplab(g, x):
    y = halved(g, x)
    whole_image = resized_like(g, conv_relu(g, g.GlobalAveragePool(y)), y)
    pyramid = g.Concat(conv_relu(g, y, size=3, dilation=2), whole_image, axis=1)
    return resized_like(g, conv_relu(g, pyramid, 2 * C), x)


def element_centres(g, x):
    """`meshgrid` over the sides of `x`, as (1, 2, elements)."""
    down, across = (
        g.Add(g.Cast(g.Range(0, g.Gather(g.Shape(x), axis), 1), to=onnx.TensorProto.FLOAT), 0.5) for axis in (2, 3)
    )
    sides = g.Concat(g.Shape(down), g.Shape(across), axis=0)
    grids = g.Expand(g.Reshape(across, [1, -1]), sides), g.Expand(g.Reshape(down, [-1, 1]), sides)
    centres = g.Reshape(g.Concat(*(g.Unsqueeze(grid, [-1]) for grid in grids), axis=-1), [-1, 2])
    return g.Unsqueeze(g.Transpose(centres, perm=[1, 0]), [0])


def yolo(g, x):
    """A split block, and a head that decodes boxes from a distribution over four distances for each side."""
    kept, changed = g.Split(g.conv(x, C, 2 * C), [C, C], axis=1, outputs=2)
    fine = g.conv(g.Concat(kept, g.Add(changed, silu(g, g.conv(changed, C, C))), axis=1), 2 * C, C)
    levels, rows = (fine, halved(g, fine)), size_of(g, x, 0)
    elements = g.Concat(*(g.Reshape(level, shape_from(g, rows, C, -1)) for level in levels), axis=-1)
    bins = g.Softmax(g.Transpose(g.Reshape(elements, shape_from(g, rows, 4, 4, -1)), perm=[0, 2, 1, 3]), axis=1)
    distances = g.Reshape(g.Conv(bins, np.arange(4.0).reshape(1, 4, 1, 1)), shape_from(g, rows, 4, -1))
    half = g.Div(g.Add(g.Gather(g.Shape(distances), [1]), [1]), [2])
    centres = g.Concat(*(element_centres(g, level) for level in levels), axis=2)
    first = g.Sub(centres, g.Slice(distances, [0], half, [1]))
    last = g.Add(centres, g.Slice(distances, half, g.Mul(half, [2]), [1]))
    return g.Concat(g.Div(g.Add(first, last), 2.0), g.Sub(last, first), g.Sigmoid(elements), axis=1)


def dbnet(g, x):
    """Paddle writes hard swish out, and a deconvolution's bias as a node of its own."""
    y = g.Add(g.Mul([0.8], g.conv(x, C, C)), [0.1])
    fine = g.Div(g.Mul(y, relu6(g, g.Add(y, 3.0))), 6.0)
    y = g.Add(fine, doubled(g, g.conv(halved(g, fine), C, C)))
    y = g.Add(g.ConvTranspose(y, g.normal(C, C, 2, 2), strides=[2, 2]), g.Reshape(g.normal(C), [1, C, 1, 1]))
    y = g.ConvTranspose(g.Relu(g.batch_norm(y, C)), g.normal(C, 1, 2, 2), strides=[2, 2])
    return g.Sigmoid(g.Add(y, g.normal(1, 1, 1, 1)))


def super_resolution(g, x):
    return g.DepthToSpace(g.conv(conv_relu(g, x, size=3), C, C, 3), blocksize=2, mode="CRD")


def style_transfer(g, x):
    """The exporter turns PyTorch's order of pads into ONNX's inside the graph."""
    zeros = g.ConstantOfShape([4], value=onnx.numpy_helper.from_array(np.zeros(1, np.int64)))
    pairs = g.Slice(g.Reshape(g.Concat([1] * 4, zeros, axis=0), [-1, 2]), [-1], [-END], [0], [-1])
    padded = g.Pad(x, g.Reshape(g.Transpose(pairs, perm=[1, 0]), [-1]), mode="reflect")
    y = g.InstanceNormalization(g.conv(padded, C, C, 3, padding=0), g.positive(C), g.normal(C))
    return doubled(g, g.Add(x, g.Relu(y)))


def text_recognition(g, x):
    """Columns become a sequence. Paddle writes layer norm out."""
    columns = g.Reshape(g.ReduceMean(conv_relu(g, x), [2]), [0, C, -1])
    x = g.Transpose(columns, perm=[0, 2, 1])
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    y = g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-5)))
    x = g.Add(x, self_attention(g, g.Add(g.Mul(y, g.positive(C)), g.normal(C))))
    return g.Softmax(g.linear(x, C, C), axis=2)


def keras_mobilenet(g, x):
    """tf2onnx wraps the network in transposes, and writes a depthwise layer's batch norm as arithmetic."""
    y = relu6(g, g.conv(g.Transpose(x, perm=[0, 3, 1, 2]), C, C))
    y = depthwise(g, g.Pad(y, [0, 0, 0, 0, 0, 0, 1, 1]), stride=2, padding=0)
    y = relu6(g, g.Add(g.Mul(y, g.positive(1, C, 1, 1)), g.normal(1, C, 1, 1)))
    return g.Transpose(y, perm=[0, 2, 3, 1]), g.Squeeze(g.GlobalAveragePool(y), [2, 3])


FAMILIES = [
    *(resnet, mobilenet_v2, mobilenet_v3, efficientnet, densenet, convnext, convnext_head, vit),
    *(unet, fcn, deeplab, yolo, dbnet, super_resolution, style_transfer, text_recognition),
]


def build(family, sizes=("batch", C, "height", "width"), dtype=np.float32):
    g = GraphBuilder(opset=20, dtype=dtype)
    outputs = family(g, g.input(*sizes))
    return g.model(outputs) if isinstance(outputs, str) else g.model(*outputs)


def batch(shape, dtype=np.float32):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def assert_matches(results, expected, limit=1e-4):
    for result, wanted in zip(results.values() if isinstance(results, dict) else [results], expected, strict=True):
        assert relative_error(result, wanted) < limit


@pytest.fixture(scope="module")
def session():
    return clserve.Session()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_onnx_runtime_at_any_batch_and_image_size(session, family):
    model = build(family)
    op = clserve.load(model)
    assert op.rows_independent
    for x in map(batch, SHAPES):
        assert_matches(session.run(op, x), run_onnx_runtime(model, x))


@pytest.mark.parametrize("family", [resnet, vit_for_one_row, yolo])
def test_a_model_exported_for_one_row_takes_three(session, family):
    x = batch(SHAPES[0])
    model = build(family, (1, *x.shape[1:]))
    op, by_row = clserve.load(model), [run_onnx_runtime(model, row[None]) for row in x]
    assert op.rows_independent
    assert_matches(session.run(op, x), map(np.concatenate, zip(*by_row, strict=True)))


def test_a_model_from_tensorflow_takes_either_layout(session):
    model, x = build(keras_mobilenet, ("batch", "height", "width", C)), batch((3, 8, 12, C))
    op, (features, pooled) = clserve.load(model, layout="NHWC"), run_onnx_runtime(model, x)
    assert op.rows_independent
    assert_matches(session.run(op, x, layout="NHWC"), [features, pooled])
    assert_matches(session.run(op, x.transpose(0, 3, 1, 2)), [features.transpose(0, 3, 1, 2), pooled])


def test_a_float16_model_gives_float16(session):
    model, x = build(mobilenet_v2, dtype=np.float16), batch(SHAPES[0], np.float16)
    assert_matches(session.run(clserve.load(model), x), run_onnx_runtime(model, x), limit=2e-3)


def test_weights_in_a_file_beside_the_model_are_found(session, tmp_path):
    model, x = build(resnet), batch(SHAPES[0])
    expected = run_onnx_runtime(model, x)
    onnx.save(model, tmp_path / "resnet.onnx", save_as_external_data=True, location="resnet.onnx.data")
    assert (tmp_path / "resnet.onnx.data").stat().st_size > (tmp_path / "resnet.onnx").stat().st_size
    assert_matches(session.run(clserve.load(tmp_path / "resnet.onnx"), x), expected)


def test_a_dense_block_does_not_copy_its_first_feature_map(session):
    """It starts by joining a list of one."""
    profile = session.profile(clserve.load(build(densenet)), batch(SHAPES[0]))
    assert len({layer for launch in profile for layer in launch.layers if layer.startswith("Concat")}) == 1


def test_a_gather_that_reverses_the_batch_mixes_rows(session):
    model = build(lambda g, x: g.Gather(x, g.Range(g.Sub(g.Gather(g.Shape(x), 0), 1), -1, -1)))
    op, x = clserve.load(model), batch(SHAPES[0])
    assert not op.rows_independent
    np.testing.assert_array_equal(session.run(op, x), x[::-1])
