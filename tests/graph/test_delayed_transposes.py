"""Arithmetic that reads a convolution through a transpose. Arrays are NHWC, so that no kernel only changes layout."""

import pytest

from tests.support import text
from tests.support.text import parse

X = (2, 16, 6, 7)
DENSE = "p = Transpose<perm=[0,2,3,1]>(x) m = MatMul(p, w) d = Add(b, m) t = Transpose<perm=[0,3,1,2]>(d)"
WEIGHTS = {"w": (16, 16), "b": (16,), "channels": (16, 1, 1), "elements": (16, 6, 7)}


def launches(body, outputs="float[] y"):
    model = parse(f"(float[N,16,6,7] x) => ({outputs}) {{{DENSE} {body}}}", **WEIGHTS)
    return len(text.check(model, X, layout="NHWC"))


def test_a_layer_scale_and_a_residual_join_the_dense_layer():
    assert launches("s = Mul(t, channels) y = Add(s, x)") == 1


@pytest.mark.parametrize("body", ["y = Sub(elements, t)", "y = Mul(t, t)", "s = Mul(x, t) y = Greater(s, channels)"])
def test_other_operands_are_turned_with_it(body):
    assert launches(body, "bool[] y" if "Greater" in body else "float[] y") <= 2


def test_a_transpose_with_a_second_reader_stays():
    assert launches("y = Mul(t, channels)", "float[] y, float[] t") == 2
