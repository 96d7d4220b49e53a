"""If, whose condition is worked out when a plan is made."""

import numpy as np
import onnx
import pytest

import clserve
from clserve import UnsupportedModel
from tests.support.guarded import assert_matches, session
from tests.support.text import check, parse

NUMBERS = {"zero": [0], "one": [1], "two": [2], "thousands": [5000], "yes": np.True_}


def branch(condition, then, otherwise, result="y"):
    return f"""{result} = If({condition}) <then_branch = a () => (float[] r) {{{then}}},
                                          else_branch = b () => (float[] r) {{{otherwise}}}>"""


def model_of(body):
    sizes = "s = Shape(x) rows = Gather(s, zero) n = Gather(s, two) is_one = Equal(n, one) is_two = Equal(n, two)"
    return parse(f"(float[N,3,K] x) => (float[] y) {{{sizes} {body}}}", **NUMBERS)


SQUEEZE = branch("is_one", "k = Constant<value=int64[1]{2}>() r = Squeeze(x, k)", "r = Identity(x)")


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_squeeze_of_an_axis_that_may_have_any_size(size):
    check(model_of(SQUEEZE), (2, 3, size))
    assert clserve.load(model_of(SQUEEZE)).rows_independent


@pytest.mark.parametrize("size", [1, 2, 3])
def test_branches_within_a_branch(size):
    inner = """r = If(is_two) <then_branch = c () => (float[] u) {u = Add(t, x)},
                               else_branch = d () => (float[] u) {u = Sqrt(t)}>"""
    proto = model_of(branch("is_one", "t = Relu(x) r = Neg(t)", f"t = Abs(x) {inner}"))
    check(proto, (2, 3, size))
    x = np.ones((2, 3, size), np.float32)
    assert_matches(session().run(clserve.load(proto), x), clserve.load(proto).reference(x))


@pytest.mark.parametrize("size", [1, 2])
def test_a_branch_may_give_a_shape(size):
    choice = branch("is_one", "m = Neg(one) r = Concat<axis=0>(rows, m)", "r = Identity(s)", "to")
    check(model_of(f"{choice.replace('float[]', 'int64[]')} y = Reshape(x, to)"), (2, 3, size))


def test_a_branch_that_is_never_taken_may_hold_anything():
    check(model_of(branch("yes", "r = Relu(x)", "r = Det(x)")), (2, 3, 3))


def test_a_branch_may_keep_its_weights_in_an_external_file(tmp_path):
    proto = model_of(branch("is_one", "r = Add(x, w)", "r = Identity(x)"))
    proto.graph.node[-1].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(np.float32([5]), "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert session().run(clserve.load(tmp_path / "m.onnx"), np.ones((1, 3, 1))).tolist() == [[[6]] * 3]


@pytest.mark.parametrize("limit", ["two", "thousands"])
def test_a_branch_on_the_batch_size_mixes_rows(limit):
    body = f"many = Greater(rows, {limit}) {branch('many', 'r = Neg(x)', 'r = Abs(x)')}"
    assert not clserve.load(model_of(body)).rows_independent


def test_a_condition_on_the_data_is_refused():
    body = f"m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m) {branch('c', 'r = Neg(x)', 'r = Det(x)')}"
    with pytest.raises(UnsupportedModel, match=r"(?s)Det is not supported.*a condition depends on a batch's data: If"):
        clserve.load(model_of(body))
