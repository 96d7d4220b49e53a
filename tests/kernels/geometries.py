"""Hypothesis strategies for layers, each with a batch that fits it."""

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from clserve import InputError, ops
from clserve.ops.spec import Spec
from tests.support.guarded import LAYOUTS, random_array

layouts = st.sampled_from(LAYOUTS)
seeds = st.integers(0, 2**16)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def fitting_batch(draw, op, channels, dtype, largest=19):
    shape = draw(st.integers(1, 3)), channels, *draw(pairs(1, largest))
    try:
        op._infer(Spec(shape, np.dtype(dtype)))
    except InputError:
        assume(False)
    return random_array(draw(seeds), shape, dtype)


@st.composite
def convolutions(
    draw, dtype, inputs=(1, 3, 4, 8, 17, 33, 64), outputs=(1, 2, 3, 16, 17, 33, 64, 128), groups=(1, 1, 2, 3)
):
    """`inputs` and `outputs` are the channels of one group."""
    kind = draw(st.sampled_from([ops.Conv, ops.Deconv]))
    group_in, group_out, groups = (draw(st.sampled_from(choices)) for choices in (inputs, outputs, groups))
    window, stride, dilation, seed = draw(pairs(1, 5)), draw(pairs(1, 3)), draw(pairs(1, 2)), draw(seeds)
    arguments = {"stride": stride, "dilation": dilation, "groups": groups}
    arguments["padding"] = draw(st.sampled_from(["same", "valid"]) | st.tuples(pairs(0, 4), pairs(0, 4)))
    shape = (groups * group_out, group_in, *window)
    if kind is ops.Deconv:
        shape = (groups * group_in, group_out, *window)
        arguments["output_padding"] = [
            draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
        ]
    products = group_in * window[0] * window[1]
    if np.dtype(dtype).kind == "f":
        arguments |= {"weight": random_array(seed, shape) / products**0.5}
        bias = random_array(seed + 1, groups * group_out)
    else:
        arguments |= _quantized(draw, dtype, shape, groups * group_out, products)
        bias = random_array(seed + 1, groups * group_out, np.int16).astype(np.int32)
    op = kind(**arguments, bias=draw(st.sampled_from([bias, None])), activation=draw(st.sampled_from([None, "relu"])))
    return op, fitting_batch(draw, op, groups * group_in, dtype)


def _quantized(draw, dtype, shape, outputs, products):
    weight_dtype, seed = draw(st.sampled_from([np.uint8, np.int8])), draw(seeds)
    count = draw(st.sampled_from([1, outputs]))
    input_zero, output_zero = random_array(seed, 2, dtype)
    quantization = ops.Quantization(
        input=(0.02, input_zero),
        weight=(np.linspace(0.01, 0.03, count), random_array(seed + 1, count, weight_dtype)),
        output=(0.05 * products**0.5, output_zero),
    )
    return {"weight": random_array(seed + 2, shape, weight_dtype), "quantization": quantization}


@st.composite
def window_pools(draw, dtype):
    kind = draw(st.sampled_from([ops.MaxPool, ops.AvgPool, ops.L2Pool]))
    window = draw(pairs(1, 4))
    arguments = {
        "kernel_size": window,
        "stride": draw(st.none() | pairs(1, 3)),
        "padding": draw(st.just("same") | st.tuples(pairs(0, window[0] - 1), pairs(0, window[1] - 1))),
        "dilation": draw(st.just(1) | pairs(1, 3)),
        "ceil_mode": draw(st.booleans()),
    }
    if kind is not ops.MaxPool:
        arguments["count_include_pad"] = draw(st.booleans())
    if np.dtype(dtype).kind != "f":
        arguments["zero_point"] = random_array(draw(seeds), (), dtype)
    op = kind(**arguments)
    return op, fitting_batch(draw, op, draw(st.sampled_from([3, 1, 8, 17, 32])), dtype, largest=41)


@st.composite
def global_pools(draw, dtype):
    op = draw(st.sampled_from([ops.GlobalAvgPool, ops.GlobalMaxPool, ops.GlobalL2Pool]))()
    return op, fitting_batch(draw, op, draw(st.sampled_from([3, 1, 8, 17, 32])), dtype, largest=90)


@st.composite
def pads(draw):
    dtype = np.dtype(draw(st.sampled_from(["f4", "u1", "f2", "?", "i2", "i8", "f8", "c8", "c16", "longdouble"])))
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=5) | st.tuples(*[st.integers(1, 18)] * 4))
    mode = draw(st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]))
    sides = [draw(st.just((0, 0)) | pairs(-2, 11 if len(shape) < 4 else 4)) for _ in shape]
    op = ops.Pad(pads=sides, mode=mode, value=draw(st.integers(0, 1)) if mode == "constant" else 0)
    try:
        op._infer(Spec(tuple(shape), dtype))
    except InputError:
        assume(False)
    # Random bits, so that NaN payloads and subnormals must survive too.
    bits = random_array(draw(seeds), int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return op, (bits % 2 if dtype.kind == "b" else bits).view(dtype).reshape(shape)
