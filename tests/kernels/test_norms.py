"""Layer norm and RMS norm are one launch, however they are written."""

import numpy as np
import pytest

import clserve
from tests.support.guarded import guarded_session, random_array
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


@pytest.mark.parametrize("style", ["native", "gpu"])
def test_a_constant_row_gives_zeros_however_small_the_epsilon(style):
    body = "y = LayerNormalization<epsilon=1e-12>(x, g, b)"
    model = clserve.load(parse(f"(float[N,C] x) => (float[] y) {{{body}}}", g=(100,), b=np.zeros(100, np.float32)))
    assert not guarded_session(style).run(model, np.float32([[0.1] * 100, [3.3] * 100])).any()


def test_a_models_own_rounding_to_float16_is_kept():
    body = "h = Cast<to=10>(z) x = Cast<to=1>(h) " + FORMS["spelt layer"]
    numbers = {"g": (96,), "b": (96,), "last": [-1], "two": 2.0, "eps": 1e-5}
    model = clserve.load(parse(f"(float[N,C] z) => (float[] y) {{{body}}}", **numbers))
    z = random_array(0, (3, 96)) + 300
    rounded = z.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(guarded_session().run(model, z), guarded_session().run(model, rounded))
