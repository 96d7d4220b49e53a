"""Kernels are checked against each op's reference. Here the references are checked against ONNX Runtime."""

from typing import get_args

import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from onnx import helper

from clserve import InputError, ops
from clserve.bench.as_onnx import INPUT, as_onnx
from clserve.ops.activation import Kind

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
layouts = st.sampled_from(["NCHW", "NHWC"])
NAMED_ACTIVATIONS = [kind for kind in get_args(Kind) if kind != "clip"]
ACTIVATIONS = [
    *NAMED_ACTIVATIONS,
    ops.Activation(kind="leaky_relu", slope=0.3),
    ops.Activation(kind="clip", min=-0.5, max=2),
    ops.Activation(kind="clip", min=-1),
    ops.Activation(kind="clip", max=1),
]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def run_model(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {INPUT: x})


def run_op(op, x, layout="NCHW"):
    return run_model(as_onnx(op, x.shape, x.dtype, layout), x)[0]


def reference(op, x, layout="NCHW"):
    try:
        return op.reference(x, layout)
    except InputError:  # the image is too small for the window
        reject()


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def draw_batch(draw, channels, layout="NCHW", sizes=(1, 12)):
    rows, (height, width) = draw(st.integers(1, 3)), draw(pairs(*sizes))
    shape = (rows, height, width, channels) if layout == "NHWC" else (rows, channels, height, width)
    return draw(generators).standard_normal(shape, np.float32)


def draw_convolution(draw, transposed=False):
    """The arguments of a convolution, and its input and output channels."""
    rng, groups, (inputs, outputs) = draw(generators), draw(st.integers(1, 3)), draw(pairs(1, 4))
    shape = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight = rng.standard_normal((*shape, *draw(pairs(1, 4))), np.float32)
    arguments = {
        "weight": weight / (inputs * weight[0, 0].size) ** 0.5,
        "bias": rng.standard_normal(groups * outputs, np.float32) if draw(st.booleans()) else None,
        "stride": draw(pairs(1, 3)),
        "dilation": draw(st.just((1, 1)) | pairs(1, 3)),
        "padding": draw(st.just("same") | st.tuples(pairs(0, 3), pairs(0, 3))),
        "groups": groups,
    }
    return arguments, groups * inputs, groups * outputs


def spans(kernel, dilation):
    return (np.array(kernel) - 1) * dilation + 1


def undilated(arguments, gap=0):
    """ONNX Runtime refuses "same" with dilation, but takes the same window as a larger weight with gaps."""
    if arguments["padding"] != "same":
        return arguments
    weight, (down, across) = arguments["weight"], arguments["dilation"]
    spread = np.full((*weight.shape[:2], *spans(weight.shape[2:], (down, across))), gap, weight.dtype)
    spread[:, :, ::down, ::across] = weight
    return arguments | {"weight": spread, "dilation": 1}


@settings(max_examples=200)
@given(st.data(), layouts)
def test_conv(data, layout):
    arguments, channels, _ = draw_convolution(data.draw)
    x = draw_batch(data.draw, channels, layout)
    assert_close(reference(ops.Conv(**arguments), x, layout), run_op(ops.Conv(**undilated(arguments)), x, layout))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("layer", [ops.Conv, ops.Deconv])
def test_activation(layer, activation):
    op = layer(weight=np.full((2, 2, 1, 1), 0.5), bias=[0, 1], activation=activation)
    x = np.linspace(-12, 12, 2 * 97, dtype=np.float32).reshape(1, 1, 97, 2)
    assert_close(op.reference(x, "NHWC"), run_op(op, x, "NHWC"))


def draw_scale_and_shift(draw, channels):
    gamma, beta = draw(generators).standard_normal((2, channels), np.float32)
    arguments = {"gamma": gamma, "beta": beta, "activation": draw(st.sampled_from(ACTIVATIONS))}
    return {name: value for name, value in arguments.items() if draw(st.booleans())}


@given(st.data(), layouts, generators, st.sampled_from([0, 1e-5, 0.1]))
def test_conv_bn_with_stored_statistics(data, layout, rng, eps):
    arguments, channels, filters = draw_convolution(data.draw)
    arguments |= draw_scale_and_shift(data.draw, filters)
    arguments |= {"mean": rng.standard_normal(filters), "var": rng.uniform(0.5, 2, filters), "eps": eps}
    x = draw_batch(data.draw, channels, layout)
    assert_close(reference(ops.ConvBN(**arguments), x, layout), run_op(ops.ConvBN(**undilated(arguments)), x, layout))


@given(st.data(), layouts)
def test_conv_bn_with_batch_statistics(data, layout):
    arguments, channels, filters = draw_convolution(data.draw)
    # A large `eps` keeps a channel of almost equal values from magnifying ONNX Runtime's float32 rounding.
    arguments |= draw_scale_and_shift(data.draw, filters) | {"batch_stats": True, "eps": 0.05}
    x = draw_batch(data.draw, channels, layout)
    assert_close(reference(ops.ConvBN(**arguments), x, layout), run_op(ops.ConvBN(**undilated(arguments)), x, layout))


@given(st.data())
def test_conv_bn_training_outputs(data):
    arguments, channels, filters = draw_convolution(data.draw)
    normalised = arguments | {"batch_stats": True, "eps": 0.05}
    complete = normalised | draw_scale_and_shift(data.draw, filters)
    x = draw_batch(data.draw, channels)
    actual = reference(ops.ConvBN(**complete, training_outputs=True), x)

    model = as_onnx(ops.ConvBN(**undilated(normalised)), x.shape, x.dtype)
    batch_norm = model.graph.node[-1]
    batch_norm.attribute.append(helper.make_attribute("momentum", 0.0))  # the running statistics become the batch's
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, [batch_norm.input[0], *batch_norm.output[1:]]))
    bn_output, conv_output, mean, variance = run_model(model, x)

    assert_close(actual["output"], run_op(ops.ConvBN(**undilated(complete)), x))
    assert_close(actual["conv_output"], conv_output)
    assert_close(actual["bn_output"], bn_output)
    assert_close(actual["mean"], mean)
    assert_close(actual["inv_std"], (variance + 0.05) ** -0.5)


@settings(max_examples=200)
@given(st.data(), layouts)
def test_deconv(data, layout):
    arguments, channels, _ = draw_convolution(data.draw, transposed=True)
    # ONNX Runtime refuses an output padding that only the dilation allows.
    extra = [data.draw(st.integers(0, stride - 1)) for stride in arguments["stride"]]
    op = ops.Deconv(**arguments, output_padding=extra)
    x = draw_batch(data.draw, channels, layout, sizes=(1, 7))
    actual = reference(op, x, layout)
    if op.padding == "same":  # ONNX Runtime stops short of size * stride unless output padding fills it up
        shortfall = op.stride - spans(op.weight.shape[2:], op.dilation)
        op = op.model_copy(update={"output_padding": np.maximum(extra, shortfall)})
    assert_close(actual, run_op(op, x, layout))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@given(st.data(), layouts, generators, st.booleans(), st.sampled_from([None, "relu", "relu6"]))
def test_quantized_conv(dtype, data, layout, rng, per_channel, activation):
    def integers(shape=None):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    arguments, channels, filters = draw_convolution(data.draw)
    weight_zero = integers()
    weight_scale = rng.uniform(0.001, 0.01, filters if per_channel else 1).astype(np.float32)
    # With powers of two for the other scales, ONNX Runtime's float32 product of all three is exact.
    quantization = ops.Quantization(
        input=(2**-5, integers()), weight=(weight_scale, weight_zero), output=(2**-4, integers())
    )
    arguments |= {
        "weight": integers(arguments["weight"].shape),
        "bias": None if arguments["bias"] is None else rng.integers(-5000, 5000, filters),
        "quantization": quantization,
        "activation": activation,
    }
    x = integers(draw_batch(data.draw, channels, layout).shape)
    actual = reference(ops.Conv(**arguments), x, layout)
    np.testing.assert_array_equal(actual, run_op(ops.Conv(**undilated(arguments, weight_zero)), x, layout), strict=True)


def same_padding(op, sizes):
    """The ONNX standard's formula for SAME_UPPER."""
    total = np.maximum((-(-sizes // op.stride) - 1) * op.stride + spans(op.kernel_size, op.dilation) - sizes, 0)
    return np.stack([total // 2, total - total // 2], axis=1)


@pytest.mark.parametrize("pool", [ops.MaxPool, ops.AvgPool, ops.L2Pool])
@settings(max_examples=200)
@given(st.data(), layouts, pairs(1, 4), st.booleans())
def test_window_pool(pool, data, layout, kernel, ceil_mode):
    # ONNX Runtime wants padding smaller than the kernel, even where dilation widens the window.
    paddings = st.just("same") | st.tuples(*(pairs(0, size - 1) for size in kernel))
    op = pool(
        kernel_size=kernel,
        stride=data.draw(st.none() | pairs(1, 3)),
        padding=data.draw(paddings),
        dilation=data.draw(st.just(1) | pairs(1, 3)),
        ceil_mode=ceil_mode,
        **{} if pool is ops.MaxPool else {"count_include_pad": data.draw(st.booleans())},
    )
    x = draw_batch(data.draw, data.draw(st.integers(1, 3)), layout)
    actual = reference(op, x, layout)
    # For "same", ONNX Runtime ignores dilation, and crops where the stride is past the kernel.
    if op.padding == "same" and (max(op.dilation) > 1 or np.greater(op.stride, kernel).any()):
        padding = same_padding(op, np.array(x.shape[1:3] if layout == "NHWC" else x.shape[2:]))
        assume((padding[:, 1] < kernel).all())
        op = op.model_copy(update={"padding": padding})
    assert_close(actual, run_op(op, x, layout))


@pytest.mark.parametrize("pool", [ops.GlobalMaxPool, ops.GlobalAvgPool, ops.GlobalL2Pool])
@given(st.data(), layouts, st.integers(1, 5))
def test_global_pool(pool, data, layout, channels):
    x = draw_batch(data.draw, channels, layout)
    assert_close(pool().reference(x, layout), run_op(pool(), x, layout))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@settings(max_examples=200)
@given(st.data(), layouts, generators, st.lists(st.integers(1, 6), min_size=1, max_size=5))
def test_pad(mode, data, layout, rng, shape):
    pads = []
    for size in shape:
        before = data.draw(st.integers(1 - size, 7))
        after = data.draw(st.integers(1 - size - min(before, 0), 7))
        kept = size + min(before, 0) + min(after, 0)
        # ONNX Runtime refuses to reflect more than once. The next test covers that.
        pads.append(np.minimum((before, after), kept - 1) if mode == "reflect" else (before, after))
    x = rng.standard_normal(shape, np.float32)
    x = np.ascontiguousarray(np.moveaxis(x, 1, 3)) if layout == "NHWC" and x.ndim == 4 else x
    op = ops.Pad(pads=pads, mode=mode, value=1.5 if mode == "constant" else 0)
    np.testing.assert_array_equal(op.reference(x, layout), run_op(op, x, layout), strict=True)


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
@given(generators, st.integers(1, 6), pairs(0, 14))
def test_mirroring_pads_wrap_the_row_and_its_mirror_image(mode, rng, size, sides):
    x = rng.standard_normal(size, np.float32)
    period = np.concatenate([x, x[::-1] if mode == "symmetric" else x[-2:0:-1]])
    expected = run_op(ops.Pad(pads=[sides], mode="wrap"), period)[: size + sum(sides)]
    np.testing.assert_array_equal(ops.Pad(pads=[sides], mode=mode).reference(x), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@given(st.data(), layouts, generators, st.integers(1, 4), st.booleans())
def test_normalize(dtype, data, layout, rng, channels, per_channel):
    mean, std = rng.uniform(0.2, 0.8, (2, channels if per_channel else 1))
    op = ops.Normalize(mean=mean, std=std, **data.draw(st.sampled_from([{}, {"scale": 1 / 128}])))
    x = rng.integers(0, 256, draw_batch(data.draw, channels, layout).shape).astype(dtype)
    assert_close(op.reference(x, layout), run_op(op, x, layout))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_sequential(layout):
    rng = np.random.default_rng(0)
    op = ops.Sequential(
        ops.Normalize(mean=[0.4, 0.5, 0.6], std=0.25),
        ops.Sequential(ops.Pad(pads=2, mode="reflect"), ops.Conv(weight=rng.normal(0, 0.1, (4, 3, 5, 5)), stride=2)),
        ops.MaxPool(kernel_size=3, stride=2, padding=1),
        ops.Deconv(weight=rng.normal(0, 0.3, (4, 2, 2, 2)), stride=2, activation="silu"),
    )
    x = rng.integers(0, 256, (2, 15, 18, 3) if layout == "NHWC" else (2, 3, 15, 18), np.uint8)
    assert_close(op.reference(x, layout), run_op(op, x, layout))
