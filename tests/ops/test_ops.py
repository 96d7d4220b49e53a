import copy
import pickle

import numpy as np
import pytest
from pydantic import ValidationError

from clserve import InputError, ops

W = np.ones((4, 2, 3, 3), np.float32)
QUANTIZATION = ops.Quantization(input=(0.1, 0), weight=(0.1, 0), output=(0.1, 0))
QUANTIZED = {"weight": W.astype(np.int8), "quantization": QUANTIZATION}
TRAINING = ops.ConvBN(weight=W, batch_stats=True, training_outputs=True)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (ops.Conv, {"weight": W, "strides": 2}, "strides"),
        (ops.Conv, {"weight": W[0]}, "4-D array"),
        (ops.Conv, {"weight": W * np.nan}, "NaN"),
        (ops.Conv, {"weight": W, "bias": [1, 2]}, r"shape \(4,\)"),
        (ops.Conv, {"weight": W, "groups": 3}, "must divide"),
        (ops.Conv, {"weight": W, "stride": 0}, "greater than or equal to 1"),
        (ops.Conv, {"weight": W, "stride": 1.5}, "an int or"),
        (ops.Conv, {"weight": W, "padding": -1}, "from 0"),
        (ops.Conv, {"weight": W, "padding": "full"}, "'valid' or 'same'"),
        (ops.Conv, {"weight": W, "activation": "swish"}, "'silu'"),
        (ops.Conv, {"weight": W, "activation": "clip"}, "needs a bound"),
        (ops.Conv, {"weight": W, "dilation": 60_000}, "the limit is 65536"),
        (ops.Conv, {"weight": W.astype(np.int8)}, "give its `quantization`"),
        (ops.Conv, {"weight": W, "quantization": QUANTIZATION}, "uint8 or int8 weight"),
        (ops.Conv, QUANTIZED | {"bias": np.zeros(4)}, "int32"),
        (ops.Conv, QUANTIZED | {"activation": "tanh"}, "combine with quantization"),
        (ops.Conv, QUANTIZED | {"bias": np.full(4, 2**31 - 1)}, "32 bits"),
        (ops.ConvBN, {"weight": W}, "both `mean` and `var`"),
        (ops.ConvBN, {"weight": W, "mean": 0, "var": 1, "batch_stats": True}, "not both"),
        (ops.ConvBN, {"weight": W, "mean": 0, "var": -1}, "negative"),
        (ops.ConvBN, {"weight": W, "mean": [0, 0], "var": 1}, r"mean must have shape \(4,\)"),
        (ops.Deconv, {"weight": W, "stride": 2, "output_padding": 2}, "smaller than stride"),
        (ops.Deconv, {"weight": W, "stride": 257}, "the limit is 256"),
        (ops.MaxPool, {"kernel_size": 2, "padding": 2}, "no real element"),
        (ops.MaxPool, {"kernel_size": 2, "count_include_pad": True}, "count_include_pad"),
        (ops.AvgPool, {"kernel_size": 5000}, "the limit is 16777216"),
        (ops.Pad, {"pads": (1, 2)}, "pair for each axis"),
        (ops.Pad, {"pads": [(0, 0)] * 9}, "1 to 8 axes"),
        (ops.Pad, {"pads": 1, "mode": "edge", "value": 1}, "belongs to mode='constant'"),
        (ops.Normalize, {"mean": 0, "std": (1, 0)}, "zero"),
        (ops.Normalize, {"mean": (0, 0), "std": (1, 1, 1)}, "2 values"),
        (ops.Activation, {"kind": "clip", "min": 1, "max": 0}, "no greater"),
        (ops.Sequential, {}, "layers"),
        (ops.Sequential, {"layers": [TRAINING, TRAINING]}, "must come last"),
    ],
)
def test_an_impossible_argument_is_named(kind, arguments, message):
    with pytest.raises(ValidationError, match=message):
        kind(**arguments)


@pytest.mark.parametrize(("width", "message"), [(1, "nested 33 deep"), (10, "100000 layers")])
def test_nesting_is_limited(width, message):
    def nest(op, depth):
        return nest(ops.Sequential(*[op] * width), depth - 1) if depth else op

    with pytest.raises(ValidationError, match=message):
        nest(ops.GlobalAvgPool(), 40)


def test_an_op_keeps_a_read_only_copy():
    weight = W.copy()
    op = ops.Conv(weight=weight)
    weight[:] = 2
    assert (op.weight == 1).all()
    with pytest.raises(ValueError, match="WRITEABLE"):
        op.weight.setflags(write=True)
    with pytest.raises(ValidationError, match="frozen"):
        op.stride = 2


def test_ops_compare_and_hash_by_content():
    op = ops.Conv(weight=W, stride=2, activation="relu")
    same = ops.Conv(weight=W.tolist(), stride=(2, 2), padding="valid", activation=ops.Activation(kind="relu"))
    assert len({op, same, copy.deepcopy(op), pickle.loads(pickle.dumps(op))}) == 1
    others = [{"weight": W * 2}, {"weight": W.reshape(2, 4, 3, 3)}, {"stride": 1}, {"name": "first"}]
    assert len({op, *(op.model_copy(update=change) for change in others)}) == 5
    assert ops.MaxPool(kernel_size=2) != ops.AvgPool(kernel_size=2)
    assert ops.Pad(pads=1, mode="replicate") == ops.Pad(pads=1, mode="edge")


def test_a_copy_with_changes_is_validated_afresh():
    with pytest.raises(ValidationError, match="must divide"):
        ops.Conv(weight=W).model_copy(update={"groups": 3})
    assert ops.MaxPool(kernel_size=2).model_copy(update={"kernel_size": 3}).stride == (3, 3)


def test_none_is_the_default_gamma_and_beta():
    assert ops.ConvBN(weight=W, gamma=None, beta=None, mean=0, var=1) == ops.ConvBN(weight=W, mean=0, var=1)


def test_a_sequential_shows_its_layers_and_explains_a_list():
    assert ops.Sequential(ops.Pad(pads=2)).model_dump()["layers"][0]["pads"] == 2
    with pytest.raises(ValidationError, match=r"Sequential\(\*layers\)"):
        ops.Sequential([ops.Pad(pads=2)])


def test_which_ops_keep_rows_apart():
    batch_pad = ops.Pad(pads=[(0, 1), (0, 0), (0, 0), (0, 0)])
    assert ops.Sequential(ops.Pad(pads=[(1, 1), (1, 1)]), ops.ConvBN(weight=W, mean=0, var=1)).rows_independent
    assert not any(op.rows_independent for op in (TRAINING, batch_pad, ops.Sequential(ops.Conv(weight=W), batch_pad)))


@pytest.mark.parametrize(
    ("op", "x", "message"),
    [
        (ops.Pad(pads=-3), np.ones((1, 1, 5, 9)), "axis H has 5 elements, too few to crop 6"),
        (ops.Pad(pads=1, value=300), np.ones((1, 1, 1, 1), np.uint8), "does not fit in uint8"),
        (ops.MaxPool(kernel_size=2, dilation=3, padding=1), np.ones((1, 1, 2, 2)), "no real element"),
        (ops.MaxPool(kernel_size=2), np.ones((1, 1, 2, 2), np.int32), "int8, uint8 or int16"),
        (ops.Conv(**QUANTIZED), np.ones((1, 2, 3, 3)), "takes uint8 or int8"),
        (ops.Sequential(ops.Conv(weight=W), ops.Conv(weight=W, name="second")), np.ones((1, 2, 9, 9)), r"1 \(second\)"),
        (ops.Pad(pads=[(0, 0)]), np.ones((1,) * 9), "1 to 8 axes"),
    ],
)
def test_a_batch_that_does_not_fit_is_explained(op, x, message):
    with pytest.raises(InputError, match=message):
        op.reference(x)
