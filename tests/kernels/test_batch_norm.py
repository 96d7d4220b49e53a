import numpy as np
import pytest

from clserve import ops
from tests.support.guarded import LAYOUTS, assert_matches, guarded_session, random_array

PRECISIONS = ["fp32", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("tf32", "fp16"))]


def layer(channels=16, **arguments):
    bias, gamma, beta, mean, deviation = random_array(0, (5, channels))
    if not arguments.get("batch_stats"):
        arguments = {"mean": mean, "var": deviation**2 + 0.1} | arguments
    weight = random_array(1, (channels, 8, 3, 3)) / 8
    return ops.ConvBN(weight=weight, bias=bias, gamma=gamma, beta=beta, padding=1, activation="relu", **arguments)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_stored_statistics_are_one_launch(precision):
    x = random_array(2, (2, 8, 9, 7), np.float16 if precision == "fp16" else np.float32)
    guarded_session(precision=precision).check(layer(), x, "NHWC")
    assert len(guarded_session(precision=precision).kernels(layer(), x.transpose(0, 2, 3, 1), "NHWC")) == 1


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", [(1, 8, 2, 3), (1, 8, 8, 8), (1, 8, 5, 13), (3, 8, 37, 37), (70, 8, 61, 63)], ids=str)
def test_batch_statistics_at_any_size(precision, shape):
    guarded_session(precision=precision).check(layer(batch_stats=True), random_array(2, shape))


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("batch_stats", [False, True])
@pytest.mark.parametrize(("style", "channels", "layout"), [("native", 17, "NCHW"), ("gpu", 16, "NHWC")])
def test_training_outputs(style, channels, layout, batch_stats, dtype):
    op = layer(channels, batch_stats=batch_stats, training_outputs=True)
    result = guarded_session(style).check(op, random_array(2, (3, 8, 11, 9), dtype), layout)
    assert {name: str(array.dtype) for name, array in result.items()} == (
        dict.fromkeys(("output", "conv_output", "bn_output"), dtype) | dict.fromkeys(("mean", "inv_std"), "float32")
    )


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("rows", [1, 17, 300_000])
def test_a_large_mean_costs_no_accuracy(rows, precision):
    x = np.tile(np.float32([10001, 10002, 10003, 10004]), (rows, 1, 1, 1))
    y = guarded_session(precision=precision).run(ops.ConvBN(weight=np.ones((1, 1, 1, 1)), batch_stats=True), x)
    np.testing.assert_allclose(y, np.broadcast_to([-1.3416, -0.4472, 0.4472, 1.3416], x.shape), atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_value_for_each_channel_gives_beta(layout):
    op = layer(batch_stats=True)
    y = guarded_session().run(op, random_array(2, (1, 8, 1, 1) if layout == "NCHW" else (1, 1, 1, 8)), layout)
    np.testing.assert_array_equal(y.ravel(), np.maximum(op.beta, 0))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_zero_variance_with_float16_weights_gives_no_infinity(precision):
    op = ops.ConvBN(weight=np.full((1, 1, 1, 1), 1000, np.float16), mean=np.float16([0]), var=np.float16([0]))
    x = np.float16([1e-3, -2e-3]).reshape(1, 1, 1, 2)
    assert_matches(guarded_session(precision=precision).run(op, x), op.reference(x), 2e-3)
