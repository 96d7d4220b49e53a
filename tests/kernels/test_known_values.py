"""Cases that engines often get wrong, with their values written out. Each runs along both spatial axes."""

import numpy as np
import pytest

from clserve import ops
from tests.support.guarded import LAYOUTS, guarded_session, random_array

nan, inf = np.nan, np.inf


def pool(kind, k, s=None, p=0, **others):
    return lambda axis: kind(kernel_size=axis(k, 1), stride=axis(s or k, 1), padding=axis(p, 0), **others)


def pad(before, after, mode):
    return lambda axis: ops.Pad(pads=axis((before, after), (0, 0)), mode=mode)


def convolution(kind, weight, s=1, p=0, extra=None, **others):
    def make(axis):
        more = {} if extra is None else {"output_padding": axis(extra, 0)}
        shaped = np.float32(weight).reshape(1, 1, *axis(-1, 1))
        return kind(weight=shaped, stride=axis(s, 1), padding=p if p == "same" else axis(p, 0), **more, **others)

    return make


CASES = {
    "overhang never counts": (pool(ops.AvgPool, 2, ceil_mode=True), [1, 2, 3, 4, 5], [1.5, 3.5, 5]),
    "padding counts": (pool(ops.AvgPool, 3, 2, 1, ceil_mode=True), [1, 2, 3, 4, 5, 6], [1, 3, 5, 3]),
    "padding left out": (
        pool(ops.AvgPool, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        [1, 2, 3, 4, 5, 6],
        [1.5, 3, 5, 6],
    ),
    "no window starts in padding": (pool(ops.MaxPool, 2, 2, 1, ceil_mode=True), [1, 2, 3, 4, 5], [1, 3, 5]),
    "padding never wins": (pool(ops.MaxPool, 3, 1, 1), [-3, -2, -5], [-2, -2, -2]),
    "max keeps nan": (pool(ops.MaxPool, 2), [1, nan, -inf, -inf], [nan, -inf]),
    "relu keeps nan": (convolution(ops.Conv, [1], activation="relu"), [nan, -1], [nan, 0]),
    "root of the mean": (pool(ops.L2Pool, 2), [3, 4], [12.5**0.5]),
    "long reflect": (pad(4, 1, "reflect"), [1, 2, 3], [1, 2, 3, 2, 1, 2, 3, 2]),
    "long symmetric": (pad(4, 1, "symmetric"), [1, 2, 3], [3, 3, 2, 1, 1, 2, 3, 3]),
    "long wrap": (pad(4, 1, "wrap"), [1, 2, 3], [3, 1, 2, 3, 1, 2, 3, 1]),
    "crop, then pad": (pad(-1, 3, "reflect"), [1, 2, 3, 4], [2, 3, 4, 3, 2, 3]),
    "one element repeats": (pad(2, 1, "reflect"), [5], [5, 5, 5, 5]),
    "same puts the odd element last": (convolution(ops.Conv, [1, 1, 1], 2, "same"), [1, 2, 3, 4], [6, 7]),
    "window larger than the image": (convolution(ops.Conv, [1, 10, 100, 1000, 0], p=2), [1, 2], [2100, 210]),
    "deconv": (convolution(ops.Deconv, [1, 10, 100], 2), [1, 2, 3], [1, 10, 102, 20, 203, 30, 300]),
    "output padding": (convolution(ops.Deconv, [1, 10, 100], 2, 1, 1), [1, 2, 3], [10, 102, 20, 203, 30, 300]),
    "gaps get the bias": (convolution(ops.Deconv, [2], 3, bias=[0.5]), [1, 2], [2.5, 0.5, 0.5, 4.5]),
    "infinity stays in its window": (convolution(ops.Conv, [1, 1], p=1), [1, 2, inf, 3, 4], [1, 3, inf, inf, 7, 4]),
    "infinity stays in its phase": (convolution(ops.Deconv, [2], 2), [inf, 1], [inf, 0, 2]),
}
AXES = {"across": lambda along, other: (other, along), "down": lambda along, other: (along, other)}


@pytest.mark.parametrize(
    ("style", "axis"),
    [
        ("native", "across"),
        pytest.param("gpu", "across", marks=pytest.mark.full),
        pytest.param("native", "down", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_one_line_of_elements(case, style, axis):
    make, given, expected = CASES[case]
    op, x = make(AXES[axis]), np.float32(given).reshape(1, 1, *AXES[axis](-1, 1))
    np.testing.assert_allclose(op.reference(x).ravel(), expected, rtol=1e-12)
    np.testing.assert_allclose(guarded_session(style).run(op, x).ravel(), expected, rtol=1e-6)


def test_the_activation_sees_only_the_final_sum():
    weight = np.float32([-1] * 64 + [2] * 64).reshape(128, 1, 1, 1)
    y = guarded_session().run(
        ops.Deconv(weight=weight, stride=(1, 2), activation="relu"), np.ones((1, 128, 1, 2), np.float32)
    )
    assert y.ravel().tolist() == [64, 0, 64]


def test_each_group_of_a_deconvolution_has_its_own_bias():
    op = ops.Deconv(weight=np.ones((4, 1, 1, 1)), bias=[10, 20], groups=2, stride=(1, 2))
    assert guarded_session().run(op, np.ones((1, 4, 1, 2), np.float32)).reshape(2, 3).tolist() == [
        [12, 10, 12],
        [22, 20, 22],
    ]


def test_the_gaps_of_a_quantized_deconvolution_count_as_the_zero_point():
    quantization = ops.Quantization(input=(1, 100), weight=(1, 0), output=(1, 50))
    op = ops.Deconv(weight=np.int8([2, 3]).reshape(1, 1, 1, 2), stride=(1, 3), quantization=quantization)
    assert guarded_session().run(op, np.uint8([101, 98]).reshape(1, 1, 1, 2)).ravel().tolist() == [52, 53, 50, 46, 44]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_float16_average_does_not_overflow(precision, layout):
    x = np.full((1, 8, 256, 256) if layout == "NCHW" else (1, 256, 256, 8), 100, np.float16)
    assert guarded_session(precision=precision).run(ops.GlobalAvgPool(), x, layout).ravel().tolist() == [100] * 8


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("channels", [1, 3, 17, 33])
def test_awkward_channels_and_sizes(channels, size):
    weight = random_array(0, (channels, channels, 9, 9))
    for op in ops.Conv(weight=weight, padding=4), ops.Deconv(weight=weight, stride=2, padding=4):
        guarded_session().check(op, random_array(1, (8, channels, size, size)))
