import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clserve
from tests.support.guarded import examples, guarded_session, random_array
from tests.support.text import model_of

styles = pytest.mark.parametrize("style", ["native", "gpu"])


def top_k_model(x, k, axis=-1, largest=True):
    return model_of(f"v, i = TopK<axis={axis}, largest={int(largest)}>(x, k) => v, i", {"x": x}, k=[k])


def check(style, x, k, axis=-1, largest=True):
    y = guarded_session(style).run(clserve.load(top_k_model(x, k, axis, largest)), x)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN is last, and -0 equals 0
    indices = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    np.testing.assert_array_equal(y["i"], indices, strict=True)
    assert y["v"].tobytes() == np.take_along_axis(x, indices, axis).tobytes()


@styles
@pytest.mark.parametrize(("length", "k"), [(8400, 300), (70_001, 300), (1100, 1100), (9, 1), (9, 0)])
def test_rows_with_many_ties(style, length, k):
    x = random_array(0, (3, length))
    x[1], x[2] = x[1].round(1), 0.5
    check(style, x, k)


@styles
@pytest.mark.parametrize("largest", [False, True])
def test_nan_is_largest_and_zeros_of_either_sign_tie(style, largest):
    x = np.float32([[1, np.nan, -0.0, 3, -np.inf, np.inf, -np.nan, 0, -0.0, -2]])
    order = [1, 6, 5, 3, 0, 2, 7, 8, 9, 4] if largest else [4, 9, 2, 7, 8, 0, 3, 5, 1, 6]
    for k in (1, 4, 10):
        proto = top_k_model(x, k, largest=largest)
        np.testing.assert_array_equal(guarded_session(style).run(clserve.load(proto), x)["i"], [order[:k]])


@pytest.mark.full
@styles
def test_the_scores_of_a_detection_head(style):
    check(style, np.stack([random_array(0, (672_000,)), np.arange(672_000, dtype=np.float32)]), 300)


@pytest.mark.full
@styles
@examples(60)
@given(st.data(), st.sampled_from(["f4", "f2", "i8", "u8", "i4", "i1", "u1"]), st.booleans(), st.booleans())
def test_any_dtype_along_any_axis(style, data, dtype, largest, has_ties):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    axis, seed = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.integers(0, 1000))
    shape[axis] = data.draw(st.integers(1, 1500))
    x = random_array(seed, shape, dtype)
    x = np.random.default_rng(seed).choice(x.reshape(-1)[:5], shape) if has_ties else x
    check(style, x, data.draw(st.integers(1, shape[axis])), axis, largest)
