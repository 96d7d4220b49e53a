"""Layer norm and RMS norm are one launch, however they are written."""

import pytest

from tests.support.guarded import guarded_session
from tests.support.text import check, parse

VARIANCE = "q = Pow(d, two) v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e)"
FORMS = {
    "layer": "y = LayerNormalization(x, g, b)",
    "rms": "y = RMSNormalization(x, g)",
    "spelt layer": f"m = ReduceMean(x, last) d = Sub(x, m) {VARIANCE} n = Div(d, r) s = Mul(n, g) y = Add(s, b)",
    "spelt rms": f"d = Identity(x) {VARIANCE} i = Reciprocal(r) n = Mul(d, i) y = Mul(g, n)",
}


def launches(body, length, style="native", rows=7):
    numbers = {"g": (length,), "b": (length,), "last": [-1], "first": [1], "two": 2.0, "eps": 1e-5}
    proto = parse(f"(float[N,L,C] x) => (float[] y) {{{body}}}", 23, **numbers)
    return check(proto, (3, rows, length), runner=guarded_session(style))


@pytest.mark.parametrize("form", FORMS)
def test_each_form(form):
    assert launches(FORMS[form], 96) == ["normalize_rows"]


@pytest.mark.parametrize("length", [100, *(pytest.param(n, marks=pytest.mark.full) for n in (3, 33, 768, 4100))])
@pytest.mark.parametrize("style", ["native", "gpu"])
def test_any_length(style, length):
    assert launches(FORMS["layer"], length, style) == ["normalize_rows"]


def test_a_mean_along_another_axis_is_no_layer_norm():
    assert len(launches(FORMS["spelt layer"].replace("ReduceMean(x, last)", "ReduceMean(x, first)"), 96)) > 1
