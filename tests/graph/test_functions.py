"""A model's local functions."""

import numpy as np
import onnx
import pytest

import clserve
from clserve import SpecError, UnsupportedModel
from tests.support.guarded import assert_matches, random_array, session

X = random_array(0, (2, 3, 4))
ACT = "Act <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"


def model_of(body, *functions, opset=18, imports='"": 18, '):
    header = f'<domain: "mine", opset_import: ["": {opset}, "mine": 1]>'
    graph = f'<ir_version: 10, opset_import: [{imports}"mine": 1]> g (float[N,3,4] x) => (float[] y) {{{body}}}'
    return clserve.load(onnx.parser.parse_model(f"\n{header}\n".join([graph, *functions])))


@pytest.mark.parametrize(
    ("call", "outer", "slope"),
    [
        ("Act(x)", "", 0.5),
        ("Act <slope = 0.25> (x)", "", 0.25),
        ("Outer(x)", "Outer (a) => (b) { b = mine.Act(a) }", 0.5),
        ("Outer(x)", "Outer <s> (a) => (b) { b = mine.Act <slope: float = @s> (a) }", 0.5),
        ("Outer(x)", "Outer <s: float = 2.0> (a) => (b) { b = mine.Act <slope: float = @s> (a) }", 2),
        ("Outer <s = 3.0> (x)", "Outer <s: float = 2.0> (a) => (b) { b = mine.Act <slope: float = @s> (a) }", 3),
    ],
)
def test_an_attribute_that_a_call_leaves_out_has_its_default(call, outer, slope):
    model = model_of(f"y = mine.{call}", ACT, *filter(None, [outer]))
    assert_matches(session().run(model, X), np.where(X < 0, X * slope, X))


@pytest.mark.parametrize("imports", ['"": 18, ', ""])
def test_a_function_may_have_another_opset(imports):
    model = model_of("y = mine.Act(x)", "Act (a) => (b) { b = Relu(a) }", opset=17, imports=imports)
    assert_matches(session().run(model, X), np.maximum(X, 0))
    assert_matches(model.reference(X), np.maximum(X, 0))


def test_a_functions_nodes_mean_what_its_own_opset_says():
    old = "Old (a) => (b) { s = Softmax(a) b = ReduceMax <axes = [1]> (s) }"
    model = model_of("o = mine.Old(x) y = Softmax(o)", old, opset=11)
    inner = np.exp((np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)).max(1, keepdims=True))
    assert_matches(session().run(model, X), inner / inner.sum(-1, keepdims=True))
    with pytest.raises(UnsupportedModel, match="another opset"):
        model.reference(X)


@pytest.mark.parametrize("attributes", ["", "<k: float = 1.0>"])
def test_a_function_that_calls_itself_is_refused(attributes):
    with pytest.raises(SpecError, match=r"function"):
        model_of("y = mine.Loop(x)", f"Loop {attributes} (a) => (b) {{ b = mine.Loop(a) }}")
