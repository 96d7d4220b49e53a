"""The steps that follow a model, between guard regions, with the kernels of a CPU and of a GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clserve
from clserve.graph.head import WithHead
from tests.support.guarded import LAYOUTS, assert_matches, examples, guarded_session, in_layout, random_array
from tests.support.text import parse

pytestmark = [pytest.mark.full, pytest.mark.parametrize("style", ["native", "gpu"])]

COPY = clserve.load(parse("(float[] x) => (y) { y = Identity(x) }"))
SHAPES = st.tuples(st.integers(1, 3), st.lists(st.sampled_from([2, 3, 17, 33]), min_size=1, max_size=3))


@pytest.mark.parametrize("step", [{"softmax": ("y",)}, {"normalize": True}, {"argmax": True}])
@examples(6)
@given(SHAPES, st.sampled_from(LAYOUTS))
def test_each_step_equals_its_reference(style, step, shape, layout):
    op = WithHead(op=COPY, outputs=("y",), layout=layout, **step)
    x = in_layout(random_array(0, (shape[0], *shape[1])), layout)
    result, right = guarded_session(style).run(op, x, layout)["y"], op.reference(x, layout)["y"]
    assert_matches(result, right.astype(result.dtype))


def test_extreme_values(style):
    def run(rows, **step):
        return guarded_session(style).run(WithHead(op=COPY, outputs=("y",), **step), np.float32(rows))["y"]

    np.testing.assert_array_equal(
        run([[1e4, 1e4, -1e4], [0, -np.inf, 0]], softmax=("y",)), [[0.5, 0.5, 0], [0.5, 0, 0.5]]
    )
    normalized = run([[0, 0], [3e-8, 4e-8], [3e15, -4e15]], normalize=True)
    np.testing.assert_allclose(normalized, [[0, 0], [0.6, 0.8], [0.6, -0.8]], rtol=1e-6)
    assert run([[1, 2, 2], [-np.inf] * 3], argmax=True).tolist() == [1, 0]
    assert run([[np.nan, -np.inf, 0.2, np.inf]], image_range=(0, 1)).tolist() == [[0, 0, 51, 255]]
